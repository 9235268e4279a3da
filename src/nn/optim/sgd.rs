//! Stochastic gradient descent.

use candle_core::Var;
use candle_core::backprop::GradStore;
use candle_nn::Optimizer;

use super::OptimizerState;
use super::state::Rule;
use crate::error::{Error, Result};

/// The settings of [`SGD`], with the names and the defaults of PyTorch's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ParamsSGD {
    /// The learning rate.
    pub lr: f64,
    /// The share of the last step's velocity that carries over, below 1.
    pub momentum: f64,
    /// Whether to look ahead along the velocity. It needs a momentum.
    pub nesterov: bool,
    /// This times a parameter is added to its gradient.
    pub weight_decay: f64,
}

impl Default for ParamsSGD {
    fn default() -> Self {
        Self {
            lr: 1e-3,
            momentum: 0.0,
            nesterov: false,
            weight_decay: 0.0,
        }
    }
}

/// `candle_nn::SGD` with momentum and weight decay. `SGD::new` takes only a learning rate.
///
/// In all but its rule it is as [`AdamW`](super::AdamW): in its groups, its master weights and its
/// skipped steps, in a graph and in a training state. Without momentum it keeps nothing for an F32 parameter.
///
/// ```
/// use candle_accelerator::candle_core::{Device, Var};
/// use candle_accelerator::nn::{Optimizer, ParamsSGD, SGD};
///
/// let x = Var::new(4f32, &Device::Cpu)?;
/// let mut optimiser = SGD::with_params(vec![x.clone()], ParamsSGD { lr: 1.0, momentum: 0.5, ..Default::default() })?;
/// optimiser.backward_step(&x)?;
/// optimiser.backward_step(&x)?;
/// assert_eq!(x.to_scalar::<f32>()?, 1.5);
/// # Ok::<(), candle_accelerator::Error>(())
/// ```
#[derive(Debug)]
pub struct SGD {
    state: OptimizerState,
    /// `push` cannot return it.
    refusal: Option<Error>,
}

impl SGD {
    /// With these settings for its first group.
    ///
    /// # Errors
    /// If a setting is out of range, a parameter is FP8, or memory runs out.
    pub fn with_params(vars: Vec<Var>, params: ParamsSGD) -> candle_core::Result<Self> {
        Ok(Self {
            state: OptimizerState::new(vars, Rule::Sgd(params))?,
            refusal: None,
        })
    }

    /// As [`AdamW::add_group`](super::AdamW::add_group).
    ///
    /// # Errors
    /// As there.
    pub fn add_group(&mut self, vars: Vec<Var>, params: ParamsSGD) -> candle_core::Result<()> {
        Ok(self.state.add_group(vars, Rule::Sgd(params))?)
    }

    /// Adds a parameter to the first group. If [`add_group`](Self::add_group) would refuse it, the next step fails.
    pub fn push(&mut self, var: &Var) {
        let outcome = self
            .state
            .add(vec![var.clone()], 0, &self.state.first().clone());
        self.refusal = self.refusal.take().or(outcome.err());
    }

    /// Its parameters.
    pub fn into_inner(self) -> Vec<Var> {
        self.state
            .slots()
            .map(|(_, slot)| slot.parameter.clone())
            .collect()
    }

    /// Each group's settings, with the rate of its next step.
    pub fn groups(&self) -> Vec<&ParamsSGD> {
        self.state
            .rates()
            .groups
            .iter()
            .filter_map(Rule::sgd)
            .collect()
    }

    /// As [`AdamW::steps`](super::AdamW::steps).
    ///
    /// # Errors
    /// As there.
    pub fn steps(&self) -> Result<u64> {
        Ok(self.state.tally()?.taken)
    }

    /// As [`AdamW::skipped_steps`](super::AdamW::skipped_steps).
    ///
    /// # Errors
    /// As there.
    pub fn skipped_steps(&self) -> Result<u64> {
        Ok(self.state.tally()?.skipped)
    }
}

impl Optimizer for SGD {
    type Config = f64;

    fn new(vars: Vec<Var>, lr: f64) -> candle_core::Result<Self> {
        Self::with_params(
            vars,
            ParamsSGD {
                lr,
                ..ParamsSGD::default()
            },
        )
    }

    fn step(&mut self, gradients: &GradStore) -> candle_core::Result<()> {
        Ok(self
            .refusal
            .take()
            .map_or_else(|| self.state.step(gradients), Err)?)
    }

    fn learning_rate(&self) -> f64 {
        self.state.first().rate()
    }

    fn set_learning_rate(&mut self, learning_rate: f64) {
        self.state
            .set_first(self.state.first().at_rate(learning_rate));
    }
}

impl AsRef<OptimizerState> for SGD {
    fn as_ref(&self) -> &OptimizerState {
        &self.state
    }
}

impl AsMut<OptimizerState> for SGD {
    fn as_mut(&mut self) -> &mut OptimizerState {
        &mut self.state
    }
}
