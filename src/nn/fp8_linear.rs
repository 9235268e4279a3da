//! A linear layer whose three products run in FP8.

use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;

use super::{Fp8Recipe, Linear};
use crate::dispatch::Precision;
use crate::ops::linear as op;

/// A [`Linear`] that multiplies in FP8, forward and backward.
///
/// The weight and the bias stay in their own dtype, under the same names, so optimisers and
/// checkpoints do not change. Each call rounds its operands afresh, with scales that never leave
/// the device, and multiplies them with [`ScaledMatmul`](crate::fp8::ScaledMatmul). Where that
/// cannot use FP8 hardware, as on the CPU, the layer gives the same numbers without the speed. A layer
/// that was [pinned](Linear::pinned) keeps its own precision.
///
/// ```
/// use candle_accelerator::candle_core::{DType, Device, Module, Tensor};
/// use candle_accelerator::candle_nn::{VarBuilder, VarMap};
/// use candle_accelerator::nn::{self, Fp8Recipe};
///
/// let variables = VarMap::new();
/// let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
/// let layer = nn::fp8_linear(64, 32, vb.pp("up"))?.recipe(Fp8Recipe::Rowwise);
///
/// let y = layer.forward(&Tensor::ones((2, 5, 64), DType::F32, &Device::Cpu)?)?;
/// let gradients = y.sqr()?.sum_all()?.backward()?;
/// assert_eq!(gradients.get(layer.weight()).unwrap().dims(), [32, 64]);
/// # Ok::<(), candle_accelerator::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Fp8Linear {
    linear: Linear,
    recipe: Fp8Recipe,
    emulated: bool,
}

crate::exec::holds_tensors!(Fp8Linear { linear });

impl Fp8Linear {
    /// A tensorwise layer with a weight of `[out, in]` and a bias of `[out]`.
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> Self {
        Linear::new(weight, bias).into()
    }

    /// Sets how the operands are rounded.
    pub fn recipe(self, recipe: Fp8Recipe) -> Self {
        Self { recipe, ..self }
    }

    /// Sums in F32 even where the GPU has FP8 products, whose sums are less exact.
    pub fn emulated(self, emulated: bool) -> Self {
        Self { emulated, ..self }
    }

    /// The weight, not rounded.
    pub fn weight(&self) -> &Tensor {
        self.linear.weight()
    }

    /// The bias, if there is one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.linear.bias()
    }
}

impl From<Linear> for Fp8Linear {
    /// Shares the layer's weight and bias.
    fn from(linear: Linear) -> Self {
        Self {
            linear,
            recipe: Fp8Recipe::default(),
            emulated: false,
        }
    }
}

impl From<candle_nn::Linear> for Fp8Linear {
    /// Shares the layer's weight and bias.
    fn from(linear: candle_nn::Linear) -> Self {
        Linear::from(linear).into()
    }
}

impl Module for Fp8Linear {
    /// Maps `[..., in]` to `[..., out]`. The input must have the weight's dtype and device.
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let op = op::Linear {
            precision: self.linear.pin().unwrap_or(Precision::Fp8(self.recipe)),
            emulated: self.emulated,
        };
        self.linear.forward_as(op, x)
    }
}

/// As [`linear`](super::linear()), with the same names and initial values.
///
/// # Errors
/// If `vb` cannot give `weight` and `bias` in these sizes.
pub fn fp8_linear(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Fp8Linear> {
    super::linear(in_dim, out_dim, vb).map(Into::into)
}

/// As [`linear_no_bias`](super::linear_no_bias), with the same name and initial values.
///
/// # Errors
/// If `vb` cannot give `weight` in this size.
pub fn fp8_linear_no_bias(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Fp8Linear> {
    super::linear_no_bias(in_dim, out_dim, vb).map(Into::into)
}
