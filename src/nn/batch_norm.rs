//! Batch normalisation.

pub use candle_nn::batch_norm::BatchNormConfig;

use candle_core::{ModuleT, Result, Tensor, Var};
use candle_nn::VarBuilder;

use crate::dispatch::as_recorded;
use crate::runtime::Tape;

/// [`candle_nn::BatchNorm`], whose statistics count a batch once under [`recompute`](super::recompute()).
///
/// Each constructor fails if a tensor is not `[num_features]`, `eps` is negative, or the momentum is
/// not from 0 to 1.
#[derive(Clone, Debug)]
pub struct BatchNorm(candle_nn::BatchNorm);

impl BatchNorm {
    /// With a momentum of 0.1.
    pub fn new(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: f64,
    ) -> Result<Self> {
        candle_nn::BatchNorm::new(num_features, running_mean, running_var, weight, bias, eps)
            .map(Self)
    }

    /// With a momentum of 0.1, and neither a weight nor a bias.
    pub fn new_no_bias(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        eps: f64,
    ) -> Result<Self> {
        candle_nn::BatchNorm::new_no_bias(num_features, running_mean, running_var, eps).map(Self)
    }

    /// `momentum` is the share that each batch has in the running statistics.
    pub fn new_with_momentum(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: f64,
        momentum: f64,
    ) -> Result<Self> {
        let new = candle_nn::BatchNorm::new_with_momentum;
        new(
            num_features,
            running_mean,
            running_var,
            weight,
            bias,
            eps,
            momentum,
        )
        .map(Self)
    }

    /// With neither a weight nor a bias.
    pub fn new_no_bias_with_momentum(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        eps: f64,
        momentum: f64,
    ) -> Result<Self> {
        let new = candle_nn::BatchNorm::new_no_bias_with_momentum;
        new(num_features, running_mean, running_var, eps, momentum).map(Self)
    }

    /// The mean of each channel over the batches so far.
    pub fn running_mean(&self) -> &Tensor {
        self.0.running_mean()
    }

    /// The variance of each channel over the batches so far.
    pub fn running_var(&self) -> &Tensor {
        self.0.running_var()
    }

    /// What is added to the variance.
    pub fn eps(&self) -> f64 {
        self.0.eps()
    }

    /// The weight and the bias, if it has them.
    pub fn weight_and_bias(&self) -> Option<(&Tensor, &Tensor)> {
        self.0.weight_and_bias()
    }

    /// The share that each batch has in the running statistics.
    pub fn momentum(&self) -> f64 {
        self.0.momentum()
    }

    /// Normalises `[batch, channels, ...]` by its own statistics, and updates the running ones.
    ///
    /// # Errors
    /// If the shape does not fit.
    pub fn forward_train(&self, x: &Tensor) -> Result<Tensor> {
        let statistics = [self.running_mean(), self.running_var()];
        let to_keep = statistics.into_iter().filter(|_| Tape::is_replaying());
        let kept = to_keep.map(|live| Ok((Var::from_tensor(live)?, live.detach().copy()?)));
        let kept = kept.collect::<Result<Vec<_>>>()?;
        let output = self.0.forward_train(x);
        kept.iter()
            .try_for_each(|(live, before)| live.set(before))?;
        Ok(as_recorded(&output?))
    }
}

/// For `Conv2d::absorb_bn`, which takes candle-nn's.
impl std::ops::Deref for BatchNorm {
    type Target = candle_nn::BatchNorm;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl ModuleT for BatchNorm {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        match train {
            true => self.forward_train(x),
            false => Ok(as_recorded(&self.0.forward_t(x, false)?)),
        }
    }
}

/// A layer of `vb`'s `running_mean`, `running_var`, `weight` and `bias`.
///
/// # Errors
/// If `vb` cannot give them in this size, or the settings are out of range.
pub fn batch_norm<C: Into<BatchNormConfig>>(
    num_features: usize,
    config: C,
    vb: VarBuilder,
) -> Result<BatchNorm> {
    candle_nn::batch_norm(num_features, config, vb).map(BatchNorm)
}
