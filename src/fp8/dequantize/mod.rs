//! From codes and scales back to values.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{DType, Tensor};

use super::Quantized;
use crate::Result;
use crate::dispatch::{kernel, tensor_from};

pub(super) fn dequantize(source: &Quantized, dtype: DType) -> Result<Tensor> {
    let (codes, scales) = (&source.codes, &source.scale_inv);
    let values = kernel!("fp8::dequantize", with_float(dtype), dequantize(source; codes, scales))?;
    Ok(tensor_from(values, codes.shape()))
}
