//! A transposed copy. FP8 products sum along rows only, so the backward pass needs three.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::Tensor;

use crate::dispatch::{kernel, tensor_from};
use crate::error::Result;

/// `matrix.t()?.contiguous()` without a gradient, in tiles that keep reads and writes in order.
pub(super) fn transposed(matrix: &Tensor) -> Result<Tensor> {
    let (rows, cols) = matrix.dims2()?;
    let values = kernel!("transpose", with_element, transpose(rows, cols; matrix))?;
    Ok(tensor_from(values, (cols, rows)))
}
