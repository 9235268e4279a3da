//! A fused AdamW.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod host;
pub(crate) mod rates;
mod rule;
mod slot;

use std::collections::HashSet;
use std::fmt::Debug;

use candle_core::backprop::GradStore;
use candle_core::{Device, StorageRef, Tensor, Var};
use candle_nn::{Optimizer, ParamsAdamW};

use super::gradients::{gradients_of, trainable};
use crate::dispatch::is_fused;
use crate::error::{Error, Result};
use crate::exec::{detached_copy, moved};
use crate::ops::gradients::norm;
use crate::runtime::{Finding, spoils_capture};
use rates::{Rates, check};
pub(crate) use slot::Slot;

const OP: &str = Finding::SkippedSteps.op();
/// So many skipped steps in a row are an error.
const MAX_SKIPPED: u64 = 50;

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
pub struct AdamW {
    rates: Rates,
    /// The first also keeps the [`Tally`].
    shards: Vec<Shard>,
}

/// The parameters of one group that one engine updates.
#[derive(Debug)]
struct Shard {
    group: usize,
    /// At least one.
    slots: Vec<Slot>,
    engine: Box<dyn Engine>,
}

/// A slot's number in its shard, the slot, and its gradient.
type Work<'a> = (usize, &'a Slot, Tensor);

/// Keeps the counts and the settings where the updates run. `norm` is that of all the gradients, on
/// the engine's device.
trait Engine: Debug + Send + Sync {
    /// Refuses a step that it could not take, before any engine starts on it.
    fn prepare(&mut self) -> Result<()>;
    fn count(&mut self, norm: &Tensor) -> Result<()>;
    fn update(&mut self, work: &[Work], norm: &Tensor) -> Result<()>;
    fn configure(&mut self, params: &ParamsAdamW);
    fn counts(&self) -> Result<Counts>;
    fn set_counts(&mut self, counts: Counts) -> Result<()>;

    fn is_in_graph(&self) -> bool {
        false
    }
}

/// `Tally` in `adamw.cu`.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Tally {
    pub taken: u64,
    pub skipped: u64,
    pub skipped_in_a_row: u64,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Counts {
    pub tally: Tally,
    /// The steps that each slot has taken.
    pub steps: Vec<u64>,
}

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
        check(&params)?;
        if self.shards.iter().any(|shard| shard.engine.is_in_graph()) {
            Err(Error::argument(
                OP,
                "a graph has captured its step, and would leave a new group out",
            ))?;
        }
        let known: HashSet<_> = self.slots().map(|(_, slot)| slot.parameter.id()).collect();
        if let Some(var) = vars.iter().find(|var| known.contains(&var.id())) {
            Err(Error::argument(
                OP,
                format!("the parameter {var:?} is in another group already"),
            ))?;
        }
        let mut parts: Vec<Vec<Slot>> = Vec::new();
        for var in trainable(vars) {
            let slot = Slot::new(var)?;
            match parts
                .iter_mut()
                .find(|part| share_an_engine(&part[0].parameter, &slot.parameter))
            {
                Some(part) => part.push(slot),
                None => parts.push(vec![slot]),
            }
        }
        let group = self.rates.groups.len();
        let shard = |slots: Vec<Slot>| {
            Ok(Shard {
                group,
                engine: engine_for(&slots)?,
                slots,
            })
        };
        self.shards
            .extend(parts.into_iter().map(shard).collect::<Result<Vec<_>>>()?);
        self.rates.add(params);
        self.configure();
        Ok(())
    }

    /// The first group's settings.
    pub fn params(&self) -> &ParamsAdamW {
        &self.rates.groups[0]
    }

    /// Each group's settings, with the rate of its next step.
    pub fn groups(&self) -> &[ParamsAdamW] {
        &self.rates.groups
    }

    /// Changes the first group's settings, for replayed steps too. The rate acts as in
    /// `set_learning_rate`, and values that are out of range fail the next step.
    pub fn set_params(&mut self, params: ParamsAdamW) {
        // A replay would not make the change again.
        if !spoils_capture("AdamW::set_learning_rate") {
            self.rates.set_first(params.lr);
            self.rates.groups[0] = params;
            self.configure();
        }
    }

    /// The number of steps taken, with replays and without skipped ones. It waits for the GPU.
    ///
    /// # Errors
    /// If queued work failed, or inside a graph capture.
    pub fn steps(&self) -> Result<u64> {
        Ok(self.tally()?.taken)
    }

    /// The number of steps whose gradients were not finite. It waits for the GPU.
    ///
    /// # Errors
    /// As [`steps`](Self::steps).
    pub fn skipped_steps(&self) -> Result<u64> {
        Ok(self.tally()?.skipped)
    }

    fn tally(&self) -> Result<Tally> {
        let counts = self.shards.first().map(|shard| shard.engine.counts());
        Ok(counts.transpose()?.unwrap_or_default().tally)
    }

    fn configure(&mut self) {
        for shard in &mut self.shards {
            shard.engine.configure(&self.rates.groups[shard.group]);
        }
    }

    /// Each with the number of its group.
    pub(crate) fn slots(&self) -> impl Iterator<Item = (usize, &Slot)> {
        self.shards
            .iter()
            .flat_map(|shard| shard.slots.iter().map(|slot| (shard.group, slot)))
    }

    pub(crate) fn rates(&self) -> &Rates {
        &self.rates
    }

    /// In the order of [`slots`](Self::slots).
    pub(crate) fn counts(&self) -> Result<Counts> {
        let steps = self
            .shards
            .iter()
            .map(|shard| Ok(shard.engine.counts()?.steps));
        Ok(Counts {
            tally: self.tally()?,
            steps: steps.collect::<Result<Vec<_>>>()?.concat(),
        })
    }

    /// There is a count for each slot, and there are rates for each group.
    pub(crate) fn restore(&mut self, Counts { tally, steps }: Counts, rates: Rates) -> Result<()> {
        let mut steps = steps.into_iter();
        for shard in &mut self.shards {
            let steps = steps.by_ref().take(shard.slots.len()).collect();
            shard.engine.set_counts(Counts { tally, steps })?;
        }
        self.rates = rates;
        self.configure();
        Ok(())
    }

    /// For each shard, which slots have a gradient, and those gradients.
    fn gradients(&self, store: &GradStore) -> Result<Vec<(Vec<usize>, Vec<Tensor>)>> {
        let storage = |tensor: &Tensor| {
            std::ptr::from_ref(StorageRef::rwlock(&tensor.storage_and_layout().0))
        };
        let written: HashSet<_> = self
            .slots()
            .map(|(_, slot)| storage(&slot.parameter))
            .collect();
        let of_shard = |shard: &Shard| {
            let (indices, mut found) =
                gradients_of(OP, shard.slots.iter().map(|slot| &slot.parameter), store)?;
            // A gradient may be a view of a parameter, which the step overwrites.
            for gradient in found
                .iter_mut()
                .filter(|gradient| written.contains(&storage(gradient)))
            {
                *gradient = detached_copy(gradient)?;
            }
            Ok((indices, found))
        };
        self.shards.iter().map(of_shard).collect()
    }
}

impl Optimizer for AdamW {
    type Config = ParamsAdamW;

    fn new(vars: Vec<Var>, params: ParamsAdamW) -> candle_core::Result<Self> {
        let rates = Rates {
            groups: Vec::new(),
            base: Vec::new(),
        };
        let mut optimiser = Self {
            rates,
            shards: Vec::new(),
        };
        optimiser.add_group(vars, params)?;
        Ok(optimiser)
    }

    fn step(&mut self, gradients: &GradStore) -> candle_core::Result<()> {
        self.rates.groups.iter().try_for_each(check)?;
        let found = self.gradients(gradients)?;
        let all = Vec::from_iter(found.iter().flat_map(|(_, gradients)| gradients).cloned());
        if all.is_empty() {
            let reason = format!(
                "none of its {} parameters has a gradient; make it after the model, from the model's \
                 variables, and compute the loss outside `no_grad`",
                self.slots().count()
            );
            return Err(Error::argument(OP, reason).into());
        }
        self.shards
            .iter_mut()
            .try_for_each(|shard| shard.engine.prepare())?;

        let norm = norm(&all, self.shards[0].device())?;
        let copies = self.shards.iter().map(|shard| moved(&norm, shard.device()));
        let copies = copies.collect::<Result<Vec<_>>>()?;
        self.shards[0].engine.count(&norm)?;
        for ((shard, (indices, gradients)), norm) in self.shards.iter_mut().zip(found).zip(copies) {
            let work = |(index, gradient): (usize, Tensor)| (index, &shard.slots[index], gradient);
            shard.engine.update(
                &Vec::from_iter(indices.into_iter().zip(gradients).map(work)),
                &norm,
            )?;
        }
        Ok(())
    }

    fn learning_rate(&self) -> f64 {
        self.params().lr
    }

    fn set_learning_rate(&mut self, learning_rate: f64) {
        self.set_params(ParamsAdamW {
            lr: learning_rate,
            ..*self.params()
        });
    }
}

impl Shard {
    fn device(&self) -> &Device {
        self.slots[0].parameter.device()
    }
}

fn share_an_engine(a: &Tensor, b: &Tensor) -> bool {
    a.device().same_device(b.device()) && is_fused(a) == is_fused(b)
}

fn engine_for(slots: &[Slot]) -> Result<Box<dyn Engine>> {
    #[cfg(feature = "cuda")]
    if let Device::Cuda(device) = slots[0].parameter.device()
        && is_fused(&slots[0].parameter)
    {
        return Ok(Box::new(cuda::CudaEngine::new(device, slots.len())?));
    }
    Ok(Box::new(host::HostEngine::new(slots.len())))
}
