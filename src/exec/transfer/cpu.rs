//! Copies within the host.

use std::borrow::Cow;

use candle_core::{Device, Storage};

use crate::dispatch::{Element, View, cpu_storage, simd};
use crate::error::Result;

pub(super) fn copy<T: Element>(_target: &Device, source: View) -> Result<Storage> {
    to_host::<T>(source)
}

pub(super) fn to_host<T: Element>(source: View) -> Result<Storage> {
    Ok(cpu_storage(match source.values::<T>()? {
        Cow::Owned(values) => values,
        // `to_vec` would abort if memory ran out.
        Cow::Borrowed(values) => simd::collect(values.len(), 1, |start, sink| {
            sink.copy(&values[start..][..sink.remaining()]);
        })?,
    }))
}
