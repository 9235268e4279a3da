//! candle-nn's products for a mixture of experts. They are for inference, and refuse an input that
//! wants a gradient, and a GPU of another generation than the build's.

use candle_core::quantized::QTensor;
use candle_core::{DType, DeviceLocation, Result, Tensor};
// With candle-nn's `cutile` feature there is a module of that name too.
#[allow(unused_imports)]
pub use candle_nn::moe::*;

use super::refuse_gradients;
use crate::platform;

/// [`candle_nn::moe::moe_gemm`].
///
/// # Errors
/// As that does, if an input wants a gradient, and if the build is for an earlier generation of GPUs.
pub fn moe_gemm(
    input: &Tensor,
    weights: &Tensor,
    topk_weights: &Option<Tensor>,
    sorted_token_ids: &Tensor,
    experts_ids: &Tensor,
    topk: usize,
    is_prefill: bool,
) -> Result<Tensor> {
    refuse_gradients("moe_gemm", [input, weights].into_iter().chain(topk_weights))?;
    ensure_kernels_run("moe_gemm", input)?;
    candle_nn::moe::moe_gemm(
        input,
        weights,
        topk_weights,
        sorted_token_ids,
        experts_ids,
        topk,
        is_prefill,
    )
}

/// [`candle_nn::moe::moe_gemm_gguf`].
///
/// # Errors
/// As that does, if an input wants a gradient, and if the build is for an earlier generation of GPUs.
#[expect(clippy::too_many_arguments, reason = "candle-nn's signature")]
pub fn moe_gemm_gguf(
    input: &Tensor,
    weights: &QTensor,
    topk_weights: &Option<Tensor>,
    sorted_token_ids: &Tensor,
    experts_ids: &Tensor,
    topk: usize,
    is_prefill: bool,
    dtype: DType,
) -> Result<Tensor> {
    refuse_gradients("moe_gemm_gguf", [input].into_iter().chain(topk_weights))?;
    ensure_kernels_run("moe_gemm_gguf", input)?;
    candle_nn::moe::moe_gemm_gguf(
        input,
        weights,
        topk_weights,
        sorted_token_ids,
        experts_ids,
        topk,
        is_prefill,
        dtype,
    )
}

fn ensure_kernels_run(op: &str, input: &Tensor) -> crate::Result<()> {
    match input.device().location() {
        DeviceLocation::Cuda { gpu_id } if cfg!(feature = "cuda") => {
            platform::machine_code_availability(gpu_id).map_err(|cause| cause.context(op))
        }
        _ => Ok(()),
    }
}
