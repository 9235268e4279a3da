//! Refusing what candle's ops cannot hold.

use std::hint::black_box;

use candle_core::{DType, Device, Shape};

use super::OP;
use crate::dispatch::{checked_len, simd};
use crate::error::{Error, Result};

/// Less than this is not worth asking the allocator about.
const LARGE: usize = 1 << 28;

/// Checks that candle's ops can make `what`, of `shape`, at a peak of `bytes` for each element.
///
/// On the CPU they abort if an allocation fails. On a GPU that is an error, but they count elements
/// in 32 bits, and give wrong results beyond that.
pub(crate) fn ensure_room(what: &str, shape: &Shape, bytes: usize, device: &Device) -> Result<()> {
    let len = checked_len(shape, DType::F64)?;
    let peak = len.saturating_mul(bytes);
    if device.is_cpu() && peak >= LARGE {
        // An allocation that nothing sees may be optimised away.
        black_box(simd::allocate::<u8>(peak)?);
    } else if !device.is_cpu() && len > i32::MAX as usize {
        let reason = format!(
            "{what} would have the shape {shape:?}, but candle's GPU kernels take fewer than 2^31 \
             elements; split the batch or the queries"
        );
        return Err(Error::unsupported(OP, reason));
    }
    Ok(())
}
