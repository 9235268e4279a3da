//! Attention over sequences that are packed end to end, on any device.

use candle_core::{Result, Tensor};

use super::tracked::{any_tracked, packed};

/// [`candle_nn::attention::flash_attn_varlen_unfused`], with gradients.
///
/// # Errors
/// If the shapes, the lengths or the windows do not fit.
#[expect(clippy::too_many_arguments, reason = "candle-nn's signature")]
pub fn flash_attn_varlen_unfused(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: Option<&Tensor>,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    let window @ [left, right] = [window_size_left, window_size_right];
    if any_tracked([q, k, v].into_iter().chain(alibi_slopes)) {
        return packed(
            [q, k, v],
            [seqlens_q, seqlens_k],
            alibi_slopes,
            softmax_scale,
            causal,
            window,
        );
    }
    candle_nn::attention::flash_attn_varlen_unfused(
        q,
        k,
        v,
        alibi_slopes,
        seqlens_q,
        seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        softmax_scale,
        causal,
        left,
        right,
    )
}
