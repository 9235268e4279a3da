//! AdamW.

use candle_core::Var;
use candle_core::backprop::GradStore;
use candle_nn::{Optimizer, ParamsAdamW};

use super::OptimizerState;
use super::state::Rule;
use crate::error::Result;

/// `candle_nn::AdamW` with parameter groups and F32 master weights, in one fused pass.
///
/// Parameters are F32, BF16 or F16, on any mix of devices. Their moments are F32, and a 16-bit one
/// has an F32 copy, so that small updates add up. Each counts its own steps, and one without a
/// gradient is left alone. Integer variables are ignored, as in candle. F64 parameters, and those on
/// Metal, are updated with candle's ops, which wait for the device.
///
/// A step whose gradients are not all finite changes nothing, and [is counted](Self::skipped_steps).
/// The 50th in a row is an error, which on a GPU comes from a later call. So is a step in which no
/// parameter has a gradient.
///
/// The counts and the settings live on the device, so no step waits for a GPU, and a
/// [`Graph`](crate::Graph) replays it correctly. Set the learning rate between runs: a capture
/// refuses that call. A rate that is negative or not finite fails the next step.
///
/// ```
/// use candle_accelerator::candle_core::{Device, Var};
/// use candle_accelerator::nn::{AdamW, Optimizer, ParamsAdamW};
///
/// let (weight, bias) = (Var::new(2f32, &Device::Cpu)?, Var::new(1f32, &Device::Cpu)?);
/// let mut optimiser = AdamW::new_lr(vec![weight.clone()], 0.1)?;
/// optimiser.add_group(vec![bias.clone()], ParamsAdamW { lr: 0.5, weight_decay: 0.0, ..Default::default() })?;
/// optimiser.backward_step(&(weight.as_tensor() + bias.as_tensor())?)?;
/// assert!((bias.to_scalar::<f32>()? - 0.5).abs() < 1e-6);
/// # Ok::<(), candle_accelerator::Error>(())
/// ```
#[derive(Debug)]
pub struct AdamW(OptimizerState);

impl AdamW {
    /// With candle's defaults for all but the learning rate.
    ///
    /// # Errors
    /// If the rate is negative or not finite, a parameter is FP8, or memory runs out.
    pub fn new_lr(vars: Vec<Var>, learning_rate: f64) -> candle_core::Result<Self> {
        Self::new(
            vars,
            ParamsAdamW {
                lr: learning_rate,
                ..ParamsAdamW::default()
            },
        )
    }

    /// Adds parameters with settings of their own. Those given to `new` are the first group.
    ///
    /// `set_learning_rate` sets the first group's rate, and every other keeps the ratio to it that
    /// they were made with. If the first was made with zero, only groups made with zero follow it.
    ///
    /// # Errors
    /// If a setting is out of range, a parameter is FP8 or in another group, a graph has captured a
    /// step, or memory runs out. Nothing has changed then.
    pub fn add_group(&mut self, vars: Vec<Var>, params: ParamsAdamW) -> candle_core::Result<()> {
        Ok(self.0.add_group(vars, Rule::AdamW(params))?)
    }

    /// The first group's settings.
    pub fn params(&self) -> &ParamsAdamW {
        self.groups()[0]
    }

    /// Each group's settings, with the rate of its next step.
    pub fn groups(&self) -> Vec<&ParamsAdamW> {
        self.0
            .rates()
            .groups
            .iter()
            .filter_map(Rule::adamw)
            .collect()
    }

    /// Changes the first group's settings, for replayed steps too. The rate acts as in
    /// `set_learning_rate`, and values that are out of range fail the next step.
    pub fn set_params(&mut self, params: ParamsAdamW) {
        self.0.set_first(Rule::AdamW(params));
    }

    /// The number of steps taken, with replays and without skipped ones. It waits for the GPU.
    ///
    /// # Errors
    /// If queued work failed, or inside a graph capture.
    pub fn steps(&self) -> Result<u64> {
        Ok(self.0.tally()?.taken)
    }

    /// The number of steps whose gradients were not finite. It waits for the GPU.
    ///
    /// # Errors
    /// As [`steps`](Self::steps).
    pub fn skipped_steps(&self) -> Result<u64> {
        Ok(self.0.tally()?.skipped)
    }
}

impl Optimizer for AdamW {
    type Config = ParamsAdamW;

    fn new(vars: Vec<Var>, params: ParamsAdamW) -> candle_core::Result<Self> {
        Ok(Self(OptimizerState::new(vars, Rule::AdamW(params))?))
    }

    fn step(&mut self, gradients: &GradStore) -> candle_core::Result<()> {
        Ok(self.0.step(gradients)?)
    }

    fn learning_rate(&self) -> f64 {
        self.0.first().rate()
    }

    fn set_learning_rate(&mut self, learning_rate: f64) {
        self.0.set_first(self.0.first().at_rate(learning_rate));
    }
}

impl AsRef<OptimizerState> for AdamW {
    fn as_ref(&self) -> &OptimizerState {
        &self.0
    }
}

impl AsMut<OptimizerState> for AdamW {
    fn as_mut(&mut self) -> &mut OptimizerState {
        &mut self.0
    }
}
