//! Writing into a cache whose sequences each have a length on the device.
//!
//! A layer is `[batch, 2 * heads, capacity, size]`, with the keys' heads first. Lengths and positions are U32.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::Tensor;

use crate::dispatch::{edit, kernel, tensor_from};
use crate::error::Result;
use crate::runtime::Finding;

pub(crate) const OP: &str = Finding::FullCache.op();

/// Those of each sequence's next `count` tokens, as `[batch, count]`. If a sequence has no room for them,
/// the CPU fails, and a GPU reports that later and gives positions at which nothing is written.
pub(crate) fn positions(lengths: &Tensor, count: usize, capacity: usize) -> Result<Tensor> {
    let positions = kernel!(OP, positions(count, capacity; lengths))?;
    Ok(tensor_from(positions, (lengths.elem_count(), count)))
}

/// `k` and `v` are `[batch, heads, count, size]`.
pub(crate) fn store(layer: &Tensor, k: &Tensor, v: &Tensor, positions: &Tensor) -> Result<()> {
    edit(
        OP,
        layer,
        |target| kernel!(OP, with_narrow_float(layer.dtype()), store(target, layer.layout(); positions, k, v)),
    )
}

/// Counts the tokens at these positions in.
pub(crate) fn advance(lengths: &Tensor, positions: &Tensor) -> Result<()> {
    edit(
        OP,
        lengths,
        |target| kernel!(OP, advance(target, lengths.layout(); positions)),
    )
}
