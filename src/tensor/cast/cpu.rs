//! Conversions between floats on the CPU. The other kinds live only on a GPU.

use std::borrow::Cow;

use candle_core::Storage;

use super::{Cast, OP};
use crate::dispatch::simd::{self, vectorised};
use crate::dispatch::{Float, View, cpu_storage, with_narrow_float};
use crate::error::Result;

pub(super) fn convert(op: &Cast, source: View) -> Result<Storage> {
    with_narrow_float!(op.from.dtype(), OP, S => {
        let source = source.values::<S>()?;
        with_narrow_float!(op.to.dtype(), OP, T => Ok(cpu_storage(rounded::<S, T>(&source)?.into_owned())))
    })
}

/// The values as `T`, borrowed if they are that already.
pub(crate) fn rounded<S: Float, T: Float>(source: &[S]) -> Result<Cow<'_, [T]>> {
    if let Some(same) = S::as_slice_of(source) {
        return Ok(same.into());
    }
    let values = simd::collect(source.len(), 1, |start, sink| {
        let part = &source[start..][..sink.remaining()];
        vectorised!(sink.map(
            part,
            #[inline(always)]
            |value| T::narrow(value.widen())
        ));
    });
    values.map(Cow::Owned)
}
