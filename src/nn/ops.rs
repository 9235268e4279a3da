//! The layers' functions, for use without a layer.
//!
//! Each fails if its inputs are not floats of one dtype on one device, or if their shapes do not fit.

use candle_core::shape::Dim;
use candle_core::{D, Result, Tensor, ToUsize2};
pub use candle_nn::ops::{Identity, pixel_shuffle, pixel_unshuffle, replication_pad2d};

use super::AttentionOptions;
pub use super::dropout::{Dropout, dropout};
use crate::dispatch::wants_gradient;
use crate::ops::activation::{Curve, activate, gate, gate_halves};
use crate::ops::norm::Norm;
use crate::ops::resample::Method;
use crate::ops::softmax::Softmax;
// In candle-nn only these have gradients. Here the fast ones do too.
pub use {layer_norm as layer_norm_slow, rms_norm as rms_norm_slow};

/// `exp(xs)`, scaled so that it sums to one along `dim`.
pub fn softmax<D: Dim>(xs: &Tensor, dim: D) -> Result<Tensor> {
    Softmax { logarithm: false }.along(xs, dim)
}

/// [`softmax`] along the last axis.
pub fn softmax_last_dim(xs: &Tensor) -> Result<Tensor> {
    softmax(xs, D::Minus1)
}

/// The logarithm of [`softmax`].
pub fn log_softmax<D: Dim>(xs: &Tensor, d: D) -> Result<Tensor> {
    Softmax { logarithm: true }.along(xs, d)
}

/// [`RmsNorm`](super::RmsNorm), with the weight `alpha`.
pub fn rms_norm(xs: &Tensor, alpha: &Tensor, eps: f32) -> Result<Tensor> {
    Norm {
        eps: eps.into(),
        centres: false,
    }
    .apply(xs, alpha, None)
}

/// [`LayerNorm`](super::LayerNorm), with the weight `alpha` and the bias `beta`.
pub fn layer_norm(xs: &Tensor, alpha: &Tensor, beta: &Tensor, eps: f32) -> Result<Tensor> {
    Norm {
        eps: eps.into(),
        centres: true,
    }
    .apply(xs, alpha, Some(beta))
}

/// `xs sigmoid(xs)`.
pub fn silu(xs: &Tensor) -> Result<Tensor> {
    activate(Curve::Silu, xs)
}

/// `silu(gate) * up`, for two tensors of one shape, without keeping `silu(gate)`.
///
/// ```
/// use candle_accelerator::candle_core::{Device, Tensor};
/// use candle_accelerator::nn::ops::silu_mul;
///
/// let gate = Tensor::new(&[0f32, 30.], &Device::Cpu)?;
/// let up = Tensor::new(&[5f32, 2.], &Device::Cpu)?;
/// assert_eq!(silu_mul(&gate, &up)?.to_vec1::<f32>()?, [0., 60.]);
/// # Ok::<(), candle_accelerator::Error>(())
/// ```
pub fn silu_mul(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    self::gate(Curve::Silu, gate, up)
}

/// [`silu_mul`] of the first and the second half of the last axis.
pub fn swiglu(xs: &Tensor) -> Result<Tensor> {
    gate_halves(Curve::Silu, xs)
}

/// `1 / (1 + exp(-xs))`.
pub fn sigmoid(xs: &Tensor) -> Result<Tensor> {
    activate(Curve::Sigmoid, xs)
}

/// `(xs + 3) / 6`, held between 0 and 1.
pub fn hard_sigmoid(xs: &Tensor) -> Result<Tensor> {
    activate(Curve::HardSigmoid, xs)
}

/// `xs tanh(ln(1 + exp(xs)))`.
pub fn mish(xs: &Tensor) -> Result<Tensor> {
    activate(Curve::Mish, xs)
}

/// `xs` above zero, and `negative_slope` times it below.
pub fn leaky_relu(xs: &Tensor, negative_slope: f64) -> Result<Tensor> {
    activate(Curve::LeakyRelu(negative_slope), xs)
}

/// `gamma` times the ELU with this `alpha`.
pub fn selu(xs: &Tensor, alpha: f32, gamma: f32) -> Result<Tensor> {
    activate(Curve::Elu(alpha.into()), xs)? * f64::from(gamma)
}

/// The largest value in each window of `[batch, channels, height, width]`. The first of equal ones gets
/// the gradient, and NaN counts as the largest.
///
/// Each setting is a number, or a pair for the height and the width. The padding may be up to half a window.
///
/// ```
/// use candle_accelerator::candle_core::{Device, Tensor};
/// use candle_accelerator::nn::ops::max_pool2d;
///
/// let x = Tensor::arange(0f32, 9., &Device::Cpu)?.reshape((1, 1, 3, 3))?;
/// assert_eq!(max_pool2d(&x, 3, 2, 1)?.flatten_all()?.to_vec1::<f32>()?, [4., 5., 7., 8.]);
/// # Ok::<(), candle_accelerator::Error>(())
/// ```
pub fn max_pool2d(
    xs: &Tensor,
    kernel_size: impl ToUsize2,
    stride: impl ToUsize2,
    padding: impl ToUsize2,
) -> Result<Tensor> {
    Method::Largest.pool(
        xs,
        [
            kernel_size.to_usize2(),
            stride.to_usize2(),
            padding.to_usize2(),
        ],
    )
}

/// As [`max_pool2d`], with each window's mean. Padding counts as zeros.
pub fn avg_pool2d(
    xs: &Tensor,
    kernel_size: impl ToUsize2,
    stride: impl ToUsize2,
    padding: impl ToUsize2,
) -> Result<Tensor> {
    Method::Mean.pool(
        xs,
        [
            kernel_size.to_usize2(),
            stride.to_usize2(),
            padding.to_usize2(),
        ],
    )
}

/// Resizes `[batch, channels, height, width]`, up or down, as PyTorch's `interpolate` does in its mode `nearest`.
pub fn upsample_nearest2d(xs: &Tensor, target_h: usize, target_w: usize) -> Result<Tensor> {
    Method::Nearest.resize(xs, [target_h, target_w])
}

/// As [`upsample_nearest2d`], in the mode `bilinear`. With `align_corners`, the corner pixels keep their values.
pub fn upsample_bilinear2d(
    xs: &Tensor,
    target_h: usize,
    target_w: usize,
    align_corners: bool,
) -> Result<Tensor> {
    let method = if align_corners {
        Method::LinearAligned
    } else {
        Method::Linear
    };
    method.resize(xs, [target_h, target_w])
}

/// [`attention`](super::attention()) under the signature of candle-nn's op, which runs only on Metal.
/// There it is that op, unless an input wants a gradient.
///
/// `mask` holds floats, which are added to the scores. A `softcapping` of 1 means none.
pub fn sdpa(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    mask: Option<&Tensor>,
    do_causal: bool,
    scale: f32,
    softcapping: f32,
) -> Result<Tensor> {
    if q.device().is_metal() && ![q, k, v].into_iter().chain(mask).any(wants_gradient) {
        return candle_nn::ops::sdpa(q, k, v, mask, do_causal, scale, softcapping);
    }
    let cap = (softcapping != 1.0).then_some(f64::from(softcapping));
    let options = AttentionOptions::new()
        .causal(do_causal)
        .scale(scale.into())
        .softcap(cap);
    super::attention(
        q,
        k,
        v,
        &mask.into_iter().fold(options, AttentionOptions::mask),
    )
}
