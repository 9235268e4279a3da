//! NVIDIA's matrix products: cuBLASLt for FP8, and cuBLAS for the rest.

mod gemm;
pub(crate) mod lt;
mod plan;

use candle_core::DType;
use cudarc::cublaslt::sys::cudaDataType;

pub(crate) use gemm::{Matrix, gemm};
pub(crate) use plan::ALIGNMENT;

pub(crate) fn float_type(dtype: DType) -> Option<cudaDataType> {
    match dtype {
        DType::F32 => Some(cudaDataType::CUDA_R_32F),
        DType::F16 => Some(cudaDataType::CUDA_R_16F),
        DType::BF16 => Some(cudaDataType::CUDA_R_16BF),
        _ => None,
    }
}
