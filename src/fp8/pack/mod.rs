//! Two four-bit codes to a byte.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::Tensor;

use crate::Result;
use crate::dispatch::{kernel, tensor_from};

/// The shape of the bytes that hold codes of shape `dims`. A scalar counts as a row of one.
pub(crate) fn packed_dims(dims: &[usize]) -> Vec<usize> {
    [
        &dims[..dims.len().saturating_sub(1)],
        &[row_len(dims).div_ceil(2)],
    ]
    .concat()
}

fn row_len(dims: &[usize]) -> usize {
    dims.last().copied().unwrap_or(1)
}

/// The codes of shape `dims` that `bytes` hold.
pub(crate) fn unpack(bytes: &[u8], dims: &[usize]) -> Result<Vec<u8>> {
    cpu::unpack(bytes, row_len(dims))
}

pub(super) fn pack(codes: &Tensor) -> Result<Tensor> {
    let dims = packed_dims(codes.dims());
    let bytes = kernel!("fp8::packed_codes", pack(; codes))?;
    Ok(tensor_from(bytes, dims))
}
