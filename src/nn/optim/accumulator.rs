//! Summing gradients over micro-batches.

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, Var};

use super::gradients::{gradients_of, trainable};
use crate::dispatch::sum_dtype;
use crate::exec::{GradientUse, detached_copy};
use crate::ops::gradients::add_to;
use crate::runtime::is_capturing;
use crate::tensor::{converted, zeros_on};

/// Sums the gradients of micro-batches in F32, and keeps none of their graphs alive.
///
/// The sums stay in one place, so a [`Graph`](crate::Graph) may hold one [`add`](Self::add), or a
/// whole step.
///
/// ```
/// use candle_accelerator::candle_core::{Device, Var};
/// use candle_accelerator::nn::optim::Accumulator;
///
/// let x = Var::new(1f32, &Device::Cpu)?;
/// let mut accumulator = Accumulator::new(vec![x.clone()])?;
/// for slope in [2.0, 4.0] {
///     let loss = (x.as_tensor() * slope)?;
///     accumulator.add(&(loss / 2.0)?.backward()?)?;
/// }
/// assert_eq!(accumulator.take()?.get(&x).unwrap().to_scalar::<f32>()?, 3.0);
/// # Ok::<(), candle_accelerator::Error>(())
/// ```
#[derive(Debug)]
pub struct Accumulator {
    vars: Vec<Var>,
    sums: Vec<Tensor>,
    presence: Vec<Presence>,
}

/// Whether a variable has had a gradient.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Presence {
    Absent,
    SinceLastTake,
    /// A graph's replays add to it unseen.
    Always,
}

impl Accumulator {
    /// Empty sums for these variables.
    ///
    /// # Errors
    /// If memory runs out.
    pub fn new(vars: Vec<Var>) -> Result<Self> {
        let vars = trainable(vars);
        let zeros = |var: &Var| zeros_on(var.device(), var.shape().clone(), sum_dtype(var.dtype()));
        Ok(Self {
            sums: vars.iter().map(zeros).collect::<Result<_>>()?,
            presence: vec![Presence::Absent; vars.len()],
            vars,
        })
    }

    /// Adds one micro-batch's gradients. For a mean, divide each loss by their number first.
    ///
    /// # Errors
    /// If a gradient does not fit its variable.
    pub fn add(&mut self, gradients: &GradStore) -> Result<()> {
        let (indices, found) = gradients_of("Accumulator", &self.vars, gradients)?;
        add_to(
            &Vec::from_iter(indices.iter().map(|&index| self.sums[index].clone())),
            &found,
        )?;
        GradientUse::Applied.note();
        let now = if is_capturing() {
            Presence::Always
        } else {
            Presence::SinceLastTake
        };
        for index in indices {
            self.presence[index] = self.presence[index].max(now);
        }
        Ok(())
    }

    /// Gives the sums, each rounded once to its variable's dtype, and starts again. A variable that
    /// has had no gradient gets none.
    ///
    /// # Errors
    /// If memory runs out. The sums are then kept.
    pub fn take(&mut self) -> Result<GradStore> {
        let mut gradients = GradStore::default();
        let present = Vec::from_iter(
            (0..self.vars.len()).filter(|&index| self.presence[index] != Presence::Absent),
        );
        for &index in &present {
            let (var, sum) = (&self.vars[index], &self.sums[index]);
            let gradient = match var.dtype() == sum.dtype() {
                true => detached_copy(sum)?,
                false => converted(sum, var.dtype())?,
            };
            gradients.insert(var, gradient);
        }
        for index in present {
            if self.sums[index].elem_count() > 0 {
                self.sums[index].zero_set()?;
            }
            if self.presence[index] == Presence::SinceLastTake {
                self.presence[index] = Presence::Absent;
            }
        }
        Ok(gradients)
    }
}
