//! The linear layer.

use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;

use crate::ops::linear::Rounding;

/// `x weightᵀ + bias`, from `[..., in]` to `[..., out]`.
///
/// A frozen weight costs no work in the backward pass.
///
/// ```
/// use candle_accelerator::candle_core::{Device, Module, Tensor};
/// use candle_accelerator::nn::Linear;
///
/// let weight = Tensor::new(&[[1f32, 2.], [0., -1.]], &Device::Cpu)?;
/// let y = Linear::new(weight, None).forward(&Tensor::new(&[[3f32, 4.]], &Device::Cpu)?)?;
/// assert_eq!(y.to_vec2::<f32>()?, [[11., -4.]]);
/// # Ok::<(), candle_accelerator::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Linear {
    weight: Tensor,
    bias: Option<Tensor>,
}

impl Linear {
    /// A layer with a weight of `[out, in]` and a bias of `[out]`.
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> Self {
        Self { weight, bias }
    }

    /// The weight.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// The bias, if there is one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }

    pub(super) fn forward_rounded(&self, x: &Tensor, rounding: Option<Rounding>) -> Result<Tensor> {
        crate::ops::linear::linear(x, &self.weight, self.bias(), rounding)
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.forward_rounded(x, None)
    }
}

impl From<candle_nn::Linear> for Linear {
    /// Shares the layer's weight and bias.
    fn from(stock: candle_nn::Linear) -> Self {
        Self::new(stock.weight().clone(), stock.bias().cloned())
    }
}

/// A layer of `vb`'s `weight` and `bias`, with candle-nn's initial values.
///
/// # Errors
/// If `vb` cannot give them in these sizes.
pub fn linear(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(in_dim, out_dim, true, vb)
}

/// As [`linear()`], with no bias.
///
/// # Errors
/// If `vb` cannot give `weight` in this size.
pub fn linear_no_bias(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(in_dim, out_dim, false, vb)
}

/// As [`linear()`], with a bias only if `bias` is set.
///
/// # Errors
/// If `vb` cannot give the tensors in these sizes.
pub fn linear_b(in_dim: usize, out_dim: usize, bias: bool, vb: VarBuilder) -> Result<Linear> {
    candle_nn::linear_b(in_dim, out_dim, bias, vb).map(Into::into)
}
