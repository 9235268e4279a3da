//! The sum over all axes but the last, in F32: the gradient of whatever is added to each row.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{DType, Tensor};

use crate::dispatch::{kernel, tensor_from};
use crate::error::Result;

/// The result has `dtype`, and no gradient history. `matrix` is not empty.
pub(super) fn column_sums(matrix: &Tensor, dtype: DType) -> Result<Tensor> {
    let width = matrix.dim(candle_core::D::Minus1)?;
    if matrix.dtype() == DType::F64 {
        return Ok(matrix
            .detach()
            .reshape(((), width))?
            .sum(0)?
            .to_dtype(dtype)?);
    }
    let sums = kernel!("column_sums", with_narrow_float, sum(dtype; matrix))?;
    Ok(tensor_from(sums, width))
}
