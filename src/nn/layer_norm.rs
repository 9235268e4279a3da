//! Layers that normalise the last axis.

use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;
pub use candle_nn::layer_norm::LayerNormConfig;

use crate::exec::holds_tensors;
use crate::ops::norm::Norm;

/// Brings each row to a mean of zero and a variance of one, and then applies a weight and a bias.
#[derive(Clone, Debug)]
pub struct LayerNorm {
    norm: Norm,
    weight: Tensor,
    bias: Option<Tensor>,
}

holds_tensors!(LayerNorm { weight, bias });

impl LayerNorm {
    /// `eps` is added to the variance.
    pub fn new(weight: Tensor, bias: Tensor, eps: f64) -> Self {
        let bias = Some(bias);
        Self {
            bias,
            ..Self::new_no_bias(weight, eps)
        }
    }

    /// As [`new`](Self::new), with no bias.
    pub fn new_no_bias(weight: Tensor, eps: f64) -> Self {
        let norm = Norm { eps, centres: true };
        Self {
            norm,
            weight,
            bias: None,
        }
    }

    /// A layer that only divides by the root mean square.
    pub fn rms_norm(weight: Tensor, eps: f64) -> Self {
        let norm = Norm {
            eps,
            centres: false,
        };
        Self {
            norm,
            weight,
            bias: None,
        }
    }

    /// The weight.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// The bias, if there is one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }

    /// What is added to the variance.
    pub fn eps(&self) -> f64 {
        self.norm.eps
    }

    /// Whether the mean is taken out.
    pub fn remove_mean(&self) -> bool {
        self.norm.centres
    }
}

impl Module for LayerNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.norm.apply(x, &self.weight, self.bias())
    }
}

/// Divides each row by its root mean square, and then applies a weight.
#[derive(Clone, Debug)]
pub struct RmsNorm {
    layer: LayerNorm,
}

holds_tensors!(RmsNorm { layer });

impl RmsNorm {
    /// `eps` is added to the mean square.
    pub fn new(weight: Tensor, eps: f64) -> Self {
        let layer = LayerNorm::rms_norm(weight, eps);
        Self { layer }
    }

    /// The same function, as a [`LayerNorm`].
    pub fn into_inner(self) -> LayerNorm {
        self.layer
    }

    /// The weight.
    pub fn weight(&self) -> &Tensor {
        &self.layer.weight
    }

    /// What is added to the mean square.
    pub fn eps(&self) -> f64 {
        self.layer.norm.eps
    }

    /// The same as `forward`, which has a gradient here.
    ///
    /// # Errors
    /// If `xs` does not fit the weight in shape, dtype or device.
    pub fn forward_diff(&self, xs: &Tensor) -> Result<Tensor> {
        self.forward(xs)
    }
}

impl Module for RmsNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.layer.forward(x)
    }
}

/// A layer of `vb`'s `weight` and `bias`, or `gamma` and `beta`, which start as ones and zeros.
///
/// # Errors
/// If `vb` cannot give them in this size.
pub fn layer_norm<C: Into<LayerNormConfig>>(
    size: usize,
    config: C,
    vb: VarBuilder,
) -> Result<LayerNorm> {
    candle_nn::layer_norm(size, config, vb).map(ours)
}

/// As [`layer_norm()`], with no bias.
///
/// # Errors
/// If `vb` cannot give the weight in this size.
pub fn layer_norm_no_bias(size: usize, eps: f64, vb: VarBuilder) -> Result<LayerNorm> {
    candle_nn::layer_norm_no_bias(size, eps, vb).map(ours)
}

/// A layer of `vb`'s `weight`, which starts as ones.
///
/// # Errors
/// If `vb` cannot give it in this size.
pub fn rms_norm(size: usize, eps: f64, vb: VarBuilder) -> Result<RmsNorm> {
    let stock = candle_nn::rms_norm(size, eps, vb)?;
    Ok(RmsNorm::new(stock.weight().clone(), eps))
}

fn ours(stock: candle_nn::LayerNorm) -> LayerNorm {
    LayerNorm {
        norm: Norm {
            eps: stock.eps(),
            centres: stock.remove_mean(),
        },
        weight: stock.weight().clone(),
        bias: stock.bias().cloned(),
    }
}
