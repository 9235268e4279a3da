//! Attention on the CPU, from `(batch, length, heads, size)` to `(batch, heads, length, size)`.
//!
//! Each function fails if the shapes do not fit. For one sequence the result is F32.

use candle_core::{DType, Result, Tensor, WithDType};
use candle_nn::attention::cpu_flash as stock;
use num_traits::Float;

use super::AttnMask;
use super::tracked::{Pattern, any_tracked, packed, slopes};

/// [`candle_nn::attention::flash_attn`], with gradients.
pub fn flash_attn<T: WithDType + Float>(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    softmax_scale: f32,
    attn_mask: AttnMask,
    max_bias: Option<f32>,
    softcap: Option<f32>,
) -> Result<Tensor> {
    let mask = match &attn_mask {
        AttnMask::Mask(mask) => Some(mask),
        _ => None,
    };
    match (q.dim(0)?, &attn_mask) {
        (1, &AttnMask::Causal { kv_offset }) => {
            causal::run_causal_attn_cpu::<T>(q, k, v, softmax_scale, kv_offset, max_bias, softcap)
        }
        (1, _) => {
            standard::run_flash_attn_cpu::<T>(q, k, v, mask, softmax_scale, max_bias, softcap)
        }
        _ if !any_tracked([q, k, v].into_iter().chain(mask)) => {
            stock::flash_attn::<T>(q, k, v, softmax_scale, attn_mask, max_bias, softcap)
        }
        // In a batch, candle-nn takes the queries to be the last positions whatever the offset.
        _ => {
            let pattern = Pattern {
                reach: [None, attn_mask.is_causal().then_some(0)],
                slopes: slopes(q, max_bias)?,
                mask: mask.cloned(),
                offset: None,
            };
            pattern.attend([q, k, v], softmax_scale, softcap)
        }
    }
}

/// One causal sequence.
pub mod causal {
    pub use candle_nn::attention::cpu_flash::causal::causal_decode_f32_interleaved;

    use super::*;

    /// Query `i` sees the keys up to `i + kv_offset`.
    pub fn run_causal_attn_cpu<T: WithDType + Float>(
        q: &Tensor,
        k: &Tensor,
        v: &Tensor,
        softmax_scale: f32,
        kv_offset: usize,
        max_bias: Option<f32>,
        softcap: Option<f32>,
    ) -> Result<Tensor> {
        // For a single query with a cap, candle-nn adds ALiBi though none was asked for.
        if !any_tracked([q, k, v]) && (softcap.is_none() || q.dim(1)? > 1) {
            return stock::causal::run_causal_attn_cpu::<T>(
                q,
                k,
                v,
                softmax_scale,
                kv_offset,
                max_bias,
                softcap,
            );
        }
        let pattern = Pattern {
            // For candle-nn a single query is the last position, whatever the offset.
            offset: (q.dim(1)? > 1).then_some(kv_offset),
            reach: [None, Some(0)],
            slopes: slopes(q, max_bias)?,
            mask: None,
        };
        pattern
            .attend([q, k, v], softmax_scale, softcap)?
            .to_dtype(DType::F32)
    }
}

/// One sequence, with a mask.
pub mod standard {
    use super::*;

    /// The mask is added to the scores. ALiBi's slopes multiply it.
    pub fn run_flash_attn_cpu<T: WithDType>(
        q: &Tensor,
        k: &Tensor,
        v: &Tensor,
        mask: Option<&Tensor>,
        softmax_scale: f32,
        max_bias: Option<f32>,
        softcap: Option<f32>,
    ) -> Result<Tensor> {
        if !any_tracked([q, k, v].into_iter().chain(mask)) {
            return stock::standard::run_flash_attn_cpu::<T>(
                q,
                k,
                v,
                mask,
                softmax_scale,
                max_bias,
                softcap,
            );
        }
        let pattern = Pattern {
            slopes: slopes(q, mask.and(max_bias))?,
            mask: mask.cloned(),
            ..Pattern::default()
        };
        pattern
            .attend([q, k, v], softmax_scale, softcap)?
            .to_dtype(DType::F32)
    }
}

/// Sequences that are packed end to end.
pub mod varlen {
    use super::*;

    /// The inputs and the result are `(positions, heads, size)`.
    #[expect(clippy::too_many_arguments, reason = "candle-nn's signature")]
    pub fn flash_attn_varlen_cpu(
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
        window_left: Option<usize>,
        window_right: Option<usize>,
    ) -> Result<Tensor> {
        let window @ [left, right] = [window_left, window_right];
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
        stock::varlen::flash_attn_varlen_cpu(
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
}
