//! Batch normalisation.

use std::sync::Arc;

pub use candle_nn::batch_norm::BatchNormConfig;

use candle_core::{ModuleT, Result, Tensor};
use candle_nn::{Init, VarBuilder};

use super::statistics::{NAMES, Statistics};
use crate::dispatch::{as_recorded, ensure_same_location, sum_dtype, wants_gradient};
use crate::error::Error;
use crate::exec::{HoldsTensors, detached_copy};
use crate::ops::channel_norm::{ChannelNorm, Sets};
use crate::runtime::Tape;
use crate::tensor::converted;

const OP: &str = "BatchNorm";

/// Normalises each channel of `[batch, channels, ...]`: in training by the batch's statistics, and else
/// by running ones, which its clones share.
///
/// Those get no gradient. Wherever they came from, a [`TrainingState`](super::TrainingState) keeps them
/// and [`average_gradients`](crate::distributed::Communicator::average_gradients) makes them equal on all ranks.
///
/// Each constructor fails if a tensor is not `[num_features]`, `eps` is negative, or the momentum is
/// not from 0 to 1.
#[derive(Clone, Debug)]
pub struct BatchNorm {
    statistics: Arc<Statistics>,
    affine: Option<(Tensor, Tensor)>,
    config: BatchNormConfig,
}

impl HoldsTensors for BatchNorm {
    fn visit_tensors(&mut self, visit: &mut dyn FnMut(&mut Tensor)) {
        self.affine.visit_tensors(visit);
        let weight = self.affine.as_ref().map(|(weight, _)| weight);
        self.statistics = self.statistics.visited(weight, visit);
    }
}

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
        Self::of(
            num_features,
            [running_mean, running_var],
            Some((weight, bias)),
            eps.into(),
            None,
        )
    }

    /// With a momentum of 0.1, and neither a weight nor a bias.
    pub fn new_no_bias(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        eps: f64,
    ) -> Result<Self> {
        Self::of(
            num_features,
            [running_mean, running_var],
            None,
            eps.into(),
            None,
        )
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
        let config = BatchNormConfig {
            momentum,
            ..eps.into()
        };
        Self::of(
            num_features,
            [running_mean, running_var],
            Some((weight, bias)),
            config,
            None,
        )
    }

    /// With neither a weight nor a bias.
    pub fn new_no_bias_with_momentum(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        eps: f64,
        momentum: f64,
    ) -> Result<Self> {
        let config = BatchNormConfig {
            momentum,
            ..eps.into()
        };
        Self::of(
            num_features,
            [running_mean, running_var],
            None,
            config,
            None,
        )
    }

    fn of(
        channels: usize,
        running: [Tensor; 2],
        affine: Option<(Tensor, Tensor)>,
        config: BatchNormConfig,
        path: Option<String>,
    ) -> Result<Self> {
        let BatchNormConfig { eps, momentum, .. } = config;
        if !(0.0..).contains(&eps) || !(0.0..=1.0).contains(&momentum) {
            let reason = format!(
                "eps must not be negative and the momentum must be from 0 to 1, but they are {eps} and {momentum}"
            );
            Err(Error::argument(OP, reason))?;
        }
        let parameters = affine.iter().flat_map(|(weight, bias)| [weight, bias]);
        let misfits = |tensor: &&Tensor| tensor.dims() != [channels] || !tensor.dtype().is_float();
        if let Some(other) = running.iter().chain(parameters).find(misfits) {
            Err(Error::argument(
                OP,
                format!("each of its tensors must be floats of [{channels}], but one is {other:?}"),
            ))?;
        }
        let prefix = path.map(|path| if path.is_empty() { path } else { path + "." });
        let statistics = Statistics::new(
            running.each_ref(),
            affine.as_ref().map(|(weight, _)| weight),
            prefix,
        )?;
        Ok(Self {
            statistics,
            affine,
            config,
        })
    }

    /// The mean of each channel over the batches so far.
    pub fn running_mean(&self) -> &Tensor {
        &self.statistics.values[0]
    }

    /// The variance of each channel over the batches so far.
    pub fn running_var(&self) -> &Tensor {
        &self.statistics.values[1]
    }

    /// What is added to the variance.
    pub fn eps(&self) -> f64 {
        self.config.eps
    }

    /// The weight and the bias, if it has them.
    pub fn weight_and_bias(&self) -> Option<(&Tensor, &Tensor)> {
        self.affine.as_ref().map(|(weight, bias)| (weight, bias))
    }

    /// The share that each batch has in the running statistics.
    pub fn momentum(&self) -> f64 {
        self.config.momentum
    }

    /// Normalises by the batch's own statistics, and updates the running ones. An empty batch leaves
    /// them alone, as does a channel whose values are not finite.
    ///
    /// # Errors
    /// If the shape does not fit, or each channel has only one value. Nothing has changed then.
    pub fn forward_train(&self, x: &Tensor) -> Result<Tensor> {
        self.forward_t(x, true)
    }

    fn trained(&self, x: &Tensor, sets: Sets) -> Result<Tensor> {
        let BatchNormConfig {
            momentum,
            remove_mean,
            ..
        } = self.config;
        let norm = ChannelNorm::by_own_statistics(OP, sets.centring(remove_mean), x)?;
        let [mean, variance] = norm.statistics.clone();
        let output = norm.apply(x, self.weight_and_bias())?;
        self.statistics.note_training();
        // Under `recompute` a batch comes by twice.
        if x.elem_count() > 0 && !Tape::is_replaying() {
            let (keep, size) = (1.0 - momentum, sets.size() as f64);
            if remove_mean {
                self.statistics.update(0, &mean, [keep, momentum])?;
            }
            self.statistics
                .update(1, &variance, [keep, momentum * size / (size - 1.0)])?;
        }
        Ok(output)
    }

    fn evaluated(&self, x: &Tensor, sets: Sets) -> Result<Tensor> {
        let is_tracked =
            wants_gradient(x) || self.affine.iter().any(|(weight, _)| wants_gradient(weight));
        let statistic = |running: &Tensor| -> Result<Tensor> {
            let wide = converted(&running.detach(), sum_dtype(x.dtype()))?;
            // Training may move it before the backward pass reads it.
            Ok(if is_tracked {
                detached_copy(&wide)?
            } else {
                wide
            })
        };
        let statistics = [
            statistic(self.running_mean())?,
            statistic(self.running_var())?,
        ];
        ChannelNorm {
            name: OP,
            sets,
            statistics,
            are_own: false,
        }
        .apply(x, self.weight_and_bias())
    }
}

impl ModuleT for BatchNorm {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        ensure_same_location(OP, [x, self.running_mean(), self.running_var()])?;
        let channels = self.running_mean().elem_count();
        let sets = Sets::of(OP, x, channels, self.eps())?;
        let batch = x.dim(0)?;
        match train {
            true if sets.size() == 1 => {
                let reason = format!(
                    "training needs more than one value for each channel, but the input is {:?}",
                    x.dims()
                );
                Err(Error::argument(OP, reason).into())
            }
            // The kernels read a channel's values side by side.
            _ if batch > 1 && channels > 0 && sets.size() == batch => {
                let turned = as_recorded(x).flatten_from(1)?.t()?.unsqueeze(0)?;
                self.forward_t(&turned, train)?
                    .squeeze(0)?
                    .t()?
                    .reshape(x.shape())
            }
            true => self.trained(x, sets),
            false => self.evaluated(x, sets),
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
    let config = config.into();
    let constant = |name, value| vb.get_with_hints(num_features, name, Init::Const(value));
    let running = [constant(NAMES[0], 0.0)?, constant(NAMES[1], 1.0)?];
    let affine = match config.affine {
        true => Some((constant("weight", 1.0)?, constant("bias", 0.0)?)),
        false => None,
    };
    BatchNorm::of(num_features, running, affine, config, Some(vb.prefix()))
}
