//! Activation functions as layers.

use candle_core::{Module, Result, Tensor};
pub use candle_nn::activation::{PReLU, prelu};
use serde::{Deserialize, Serialize};

use crate::exec::holds_tensors;
use crate::ops::activation::{Curve, activate};

/// An activation function, with PyTorch's slope at each kink. In a model's configuration it has its
/// name in lower case.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Activation {
    /// `x` times the normal distribution function of `x`.
    #[default]
    Gelu,
    /// GELU's approximation with a tanh. Also `gelu_new` in a configuration.
    #[serde(alias = "gelu_new")]
    NewGelu,
    /// `max(x, 0)`.
    Relu,
    /// The square of [`Relu`](Self::Relu).
    Relu2,
    /// `x`, held between 0 and 6.
    Relu6,
    /// `x sigmoid(x)`.
    Silu,
    /// `1 / (1 + e^-x)`.
    Sigmoid,
    /// `(x + 3) / 6`, held between 0 and 1.
    HardSigmoid,
    /// [`swiglu`](super::ops::swiglu), which halves the last axis.
    Swiglu,
    /// The same as [`Silu`](Self::Silu).
    Swish,
    /// `x tanh(ln(1 + e^x))`.
    Mish,
    /// `x` times [`HardSigmoid`](Self::HardSigmoid).
    HardSwish,
    /// `x` above zero, and this times `e^x - 1` below.
    Elu(f64),
    /// `x` above zero, and this times `x` below.
    LeakyRelu(f64),
    /// The same as [`NewGelu`](Self::NewGelu). Also `gelu_pytorch_tanh` in a configuration.
    #[serde(alias = "gelu_pytorch_tanh")]
    GeluPytorchTanh,
}

holds_tensors!(Activation {});

impl Module for Activation {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let curve = match *self {
            Self::Swiglu => return super::ops::swiglu(x),
            Self::Gelu => Curve::Gelu,
            Self::NewGelu | Self::GeluPytorchTanh => Curve::GeluTanh,
            Self::Relu => Curve::Relu,
            Self::Relu2 => Curve::ReluSquared,
            Self::Relu6 => Curve::Relu6,
            Self::Silu | Self::Swish => Curve::Silu,
            Self::Sigmoid => Curve::Sigmoid,
            Self::HardSigmoid => Curve::HardSigmoid,
            Self::HardSwish => Curve::HardSwish,
            Self::Mish => Curve::Mish,
            Self::Elu(alpha) => Curve::Elu(alpha),
            Self::LeakyRelu(slope) => Curve::LeakyRelu(slope),
        };
        activate(curve, x)
    }
}
