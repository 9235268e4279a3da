//! The path that candle-nn has deprecated in favour of [`attention`](mod@super::attention).

use candle_core::{Result, Tensor, WithDType};

use super::attention::{AttnMask, flash_attn};

/// [`flash_attn`] with an optional mask.
///
/// # Errors
/// As that does.
#[deprecated(note = "use `attention::flash_attn`")]
pub fn run_flash_attn_cpu<T: WithDType + num_traits::Float>(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    mask: Option<&Tensor>,
    softmax_scale: f32,
    max_bias: Option<f32>,
    softcap: Option<f32>,
) -> Result<Tensor> {
    let mask = mask.cloned().map_or(AttnMask::None, AttnMask::Mask);
    flash_attn::<T>(q, k, v, softmax_scale, mask, max_bias, softcap)
}
