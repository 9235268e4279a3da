//! What the optimisers share: all but the rule by which a parameter moves.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod host;
pub(crate) mod rates;
mod rule;
mod settings;
mod slot;

use std::collections::HashSet;
use std::fmt::Debug;

use candle_core::backprop::GradStore;
use candle_core::{Device, StorageRef, Tensor, Var};

use super::gradients::{gradients_of, trainable};
use crate::dispatch::is_fused;
use crate::error::{Error, Result};
use crate::exec::{GradientUse, detached_copy, moved};
use crate::ops::gradients::norm;
use crate::runtime::{Finding, is_capturing, spoils_capture};
use rates::Rates;
pub(crate) use rule::Rule;
pub(crate) use slot::Slot;

const OP: &str = Finding::SkippedSteps.op();
/// So many skipped steps in a row are an error.
const MAX_SKIPPED: u64 = 50;
const TORN: &str =
    "a step failed after it had updated some parameters; restore a TrainingState, or start again";

/// What [`AdamW`](super::AdamW) and [`SGD`](super::SGD) keep from step to step, and lend to a
/// [`TrainingState`](crate::nn::TrainingState).
#[derive(Debug)]
pub struct OptimizerState {
    rates: Rates,
    /// The first also keeps the [`Tally`].
    shards: Vec<Shard>,
    /// Whether a step failed after it had begun to change the parameters.
    is_torn: bool,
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
    fn configure(&mut self, rule: &Rule);
    fn counts(&self) -> Result<Counts>;
    fn set_counts(&mut self, counts: Counts) -> Result<()>;

    fn is_in_graph(&self) -> bool {
        false
    }
}

/// `Tally` in `optimiser.cu`.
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

impl OptimizerState {
    pub(super) fn new(vars: Vec<Var>, rule: Rule) -> Result<Self> {
        let mut state = Self {
            rates: Rates::default(),
            shards: Vec::new(),
            is_torn: false,
        };
        state.add_group(vars, rule)?;
        Ok(state)
    }

    pub(super) fn add_group(&mut self, vars: Vec<Var>, rule: Rule) -> Result<()> {
        rule.check()?;
        self.add(vars, self.rates.groups.len(), &rule)?;
        self.rates.add(rule);
        self.configure();
        Ok(())
    }

    pub(super) fn add(&mut self, vars: Vec<Var>, group: usize, rule: &Rule) -> Result<()> {
        if self.shards.iter().any(|shard| shard.engine.is_in_graph()) {
            Err(Error::argument(
                rule.name(),
                "a graph has captured its step, and would leave a new group out",
            ))?;
        }
        let known: HashSet<_> = self.slots().map(|(_, slot)| slot.parameter.id()).collect();
        if let Some(var) = vars.iter().find(|var| known.contains(&var.id())) {
            Err(Error::argument(
                rule.name(),
                format!("the parameter {var:?} is in another group already"),
            ))?;
        }
        let mut parts: Vec<Vec<Slot>> = Vec::new();
        let statistics = crate::nn::statistics::ids();
        for var in trainable(vars)
            .into_iter()
            .filter(|var| !statistics.contains(&var.id()))
        {
            let slot = Slot::new(var, rule)?;
            match parts
                .iter_mut()
                .find(|part| share_an_engine(&part[0].parameter, &slot.parameter))
            {
                Some(part) => part.push(slot),
                None => parts.push(vec![slot]),
            }
        }
        let shard = |slots: Vec<Slot>| {
            Ok(Shard {
                group,
                engine: engine_for(&slots, rule)?,
                slots,
            })
        };
        self.shards
            .extend(parts.into_iter().map(shard).collect::<Result<Vec<_>>>()?);
        Ok(())
    }

    /// The first group's rule.
    pub(crate) fn first(&self) -> &Rule {
        &self.rates.groups[0]
    }

    /// The other groups' rates follow its rate.
    pub(super) fn set_first(&mut self, rule: Rule) {
        // A replay would not make the change again.
        if !spoils_capture("set_learning_rate") {
            self.rates.set_first(rule.rate());
            self.rates.groups[0] = rule;
            self.configure();
        }
    }

    pub(super) fn tally(&self) -> Result<Tally> {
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
        self.ensure_whole()?;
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
        (self.rates, self.is_torn) = (rates, false);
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
            let (indices, mut found) = gradients_of(
                self.first().name(),
                shard.slots.iter().map(|slot| &slot.parameter),
                store,
            )?;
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

    fn ensure_whole(&self) -> Result<()> {
        match self.is_torn {
            true => Err(Error::argument(self.first().name(), TORN)),
            false => Ok(()),
        }
    }

    /// The fused updates allocate nothing, so whatever can fail in ordinary use comes before them.
    pub(super) fn step(&mut self, gradients: &GradStore) -> Result<()> {
        crate::runtime::aborted::refuse("an optimiser's step")?;
        self.ensure_whole()?;
        self.rates.groups.iter().try_for_each(Rule::check)?;
        let found = self.gradients(gradients)?;
        let all = Vec::from_iter(found.iter().flat_map(|(_, gradients)| gradients).cloned());
        if all.is_empty() {
            let reason = format!(
                "none of its {} parameters has a gradient; make it after the model, from the model's \
                 variables, and compute the loss outside `no_grad`",
                self.slots().count()
            );
            return Err(Error::argument(self.first().name(), reason));
        }
        self.shards
            .iter_mut()
            .try_for_each(|shard| shard.engine.prepare())?;

        let norm = norm(&all, self.shards[0].device())?;
        let copies = self.shards.iter().map(|shard| moved(&norm, shard.device()));
        let copies = copies.collect::<Result<Vec<_>>>()?;
        self.shards[0].engine.count(&norm)?;
        GradientUse::Applied.note();
        for ((shard, (indices, gradients)), norm) in self.shards.iter_mut().zip(found).zip(copies) {
            let work = |(index, gradient): (usize, Tensor)| (index, &shard.slots[index], gradient);
            let work = Vec::from_iter(indices.into_iter().zip(gradients).map(work));
            match shard.engine.update(&work, &norm) {
                // A capture that fails runs none of its work.
                Err(error) if !is_capturing() => {
                    self.is_torn = true;
                    let name = self.rates.groups[0].name();
                    return Err(Error::argument(name, format!("{TORN}: {error}")));
                }
                outcome => outcome?,
            }
        }
        Ok(())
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

fn engine_for(slots: &[Slot], rule: &Rule) -> Result<Box<dyn Engine>> {
    #[cfg(feature = "cuda")]
    if let Device::Cuda(device) = slots[0].parameter.device()
        && is_fused(&slots[0].parameter)
    {
        return Ok(Box::new(cuda::CudaEngine::new(device, slots.len(), rule)?));
    }
    Ok(Box::new(host::HostEngine::new(slots.len(), rule)))
}
