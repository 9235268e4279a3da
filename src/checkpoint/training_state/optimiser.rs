//! The optimiser in a training state.

use std::collections::{BTreeMap, HashMap};

use candle_core::{DType, Tensor, Var};
use candle_nn::ParamsAdamW;

use super::records::{Records, invalid};
use crate::error::{Error, Result};
use crate::nn::ParamsSGD;
use crate::nn::optim::OptimizerState;
use crate::nn::optim::state::rates::Rates;
use crate::nn::optim::state::{Counts, Rule, Tally};

// Each is followed by a parameter's name.
const FIRST_MOMENT: &str = "training.optimizer.first_moment.";
const SECOND_MOMENT: &str = "training.optimizer.second_moment.";
const VELOCITY: &str = "training.optimizer.velocity.";
const MASTER: &str = "training.optimizer.master.";
pub(super) const TENSORS: [&str; 4] = [FIRST_MOMENT, SECOND_MOMENT, VELOCITY, MASTER];
const STEPS: &str = "training.optimizer.steps";
/// In all, and in a row.
const SKIPPED: &str = "training.optimizer.skipped";
const STEPS_OF: &str = "training.optimizer.steps_of.";
const GROUP_OF: &str = "training.optimizer.group_of.";
/// Followed by its number. Six F64: the rate that it was made with, and then a `ParamsAdamW`. For SGD
/// five, with a `ParamsSGD`.
const GROUP: &str = "training.optimizer.group.";

/// The name of each slot's parameter.
pub(super) struct Names(Vec<String>);

impl Names {
    /// `variables` are sorted, so one with two names always goes by the same.
    pub(super) fn new(variables: &[(String, Var)], optimiser: &OptimizerState) -> Result<Self> {
        let names: HashMap<_, _> = variables
            .iter()
            .map(|(name, variable)| (variable.id(), name))
            .collect();
        let name = |parameter: &Var| {
            let reason = || format!("the optimiser's {parameter:?} is not in the VarMap");
            let name = names
                .get(&parameter.id())
                .ok_or_else(|| Error::argument(super::OP, reason()))?;
            Ok(String::clone(name))
        };
        optimiser
            .slots()
            .map(|(_, slot)| name(&slot.parameter))
            .collect::<Result<_>>()
            .map(Self)
    }

    /// Views of the moments and the master copies, by their names in the file.
    pub(super) fn tensors(&self, optimiser: &OptimizerState) -> Result<BTreeMap<String, Tensor>> {
        let mut tensors = BTreeMap::new();
        for (name, (group, slot)) in self.0.iter().zip(optimiser.slots()) {
            let kinds: &[_] = match optimiser.rates().groups[group].moments() {
                0 => &[MASTER],
                1 => &[VELOCITY, MASTER],
                _ => &[FIRST_MOMENT, SECOND_MOMENT, MASTER],
            };
            tensors.extend(
                kinds
                    .iter()
                    .map(|kind| format!("{kind}{name}"))
                    .zip(slot.parts()?),
            );
        }
        Ok(tensors)
    }

    pub(super) fn store(&self, records: &mut Records, optimiser: &OptimizerState) -> Result<()> {
        let (Counts { tally, steps }, rates) = (optimiser.counts()?, optimiser.rates());
        records.set_number(STEPS, tally.taken);
        records.set(
            SKIPPED,
            [tally.skipped, tally.skipped_in_a_row]
                .map(u64::to_le_bytes)
                .concat(),
        );
        for ((name, (group, _)), steps) in self.0.iter().zip(optimiser.slots()).zip(steps) {
            records.set_number(format!("{STEPS_OF}{name}"), steps);
            records.set_number(format!("{GROUP_OF}{name}"), group as u64);
        }
        for (number, (rule, &base)) in rates.groups.iter().zip(&rates.base).enumerate() {
            rule.check()?;
            let values = match *rule {
                Rule::AdamW(ParamsAdamW {
                    lr,
                    beta1,
                    beta2,
                    eps,
                    weight_decay,
                }) => vec![base, lr, beta1, beta2, eps, weight_decay],
                Rule::Sgd(ParamsSGD {
                    lr,
                    momentum,
                    nesterov,
                    weight_decay,
                }) => vec![base, lr, momentum, nesterov.into(), weight_decay],
            };
            records.set(
                format!("{GROUP}{number}"),
                Vec::from_iter(values.into_iter().flat_map(f64::to_le_bytes)),
            );
        }
        Ok(())
    }

    pub(super) fn counts(&self, records: &Records) -> Result<Counts> {
        let [skipped, skipped_in_a_row] = records.words(SKIPPED)?;
        let steps = self
            .0
            .iter()
            .map(|name| records.number(&format!("{STEPS_OF}{name}")));
        Ok(Counts {
            tally: Tally {
                taken: records.number(STEPS)?,
                skipped,
                skipped_in_a_row,
            },
            steps: steps.collect::<Result<_>>()?,
        })
    }

    /// Those of `optimiser` itself, for a state of version 1.
    pub(super) fn rates(&self, records: &Records, optimiser: &OptimizerState) -> Result<Rates> {
        let (saved, wanted) = (records.after(GROUP).count(), optimiser.rates().groups.len());
        if saved == 0 {
            return Ok(optimiser.rates().clone());
        } else if saved != wanted {
            return Err(invalid(format!(
                "the optimiser has {saved} groups there, but {wanted} in this run"
            )));
        }
        for (name, (wanted, _)) in self.0.iter().zip(optimiser.slots()) {
            let saved = records.number(&format!("{GROUP_OF}{name}"))?;
            if saved != wanted as u64 {
                return Err(invalid(format!(
                    "{name:?} is in group {saved} there, but in group {wanted} in this run"
                )));
            }
        }
        let group = |number: usize| {
            let (key, own) = (
                format!("{GROUP}{number}"),
                &optimiser.rates().groups[number],
            );
            let (rule, base) = if own.adamw().is_some() {
                let [base, lr, beta1, beta2, eps, weight_decay] =
                    records.words(&key)?.map(f64::from_bits);
                (
                    Rule::AdamW(ParamsAdamW {
                        lr,
                        beta1,
                        beta2,
                        eps,
                        weight_decay,
                    }),
                    base,
                )
            } else {
                let [base, lr, momentum, nesterov, weight_decay] =
                    records.words(&key)?.map(f64::from_bits);
                (
                    Rule::Sgd(ParamsSGD {
                        lr,
                        momentum,
                        nesterov: nesterov != 0.0,
                        weight_decay,
                    }),
                    base,
                )
            };
            if rule.moments() != own.moments() {
                return Err(invalid(format!(
                    "group {number} has a momentum in only one of the two runs"
                )));
            }
            rule.check().map(|()| (rule, base))
        };
        let (groups, base) = (0..saved).map(group).collect::<Result<_>>()?;
        Ok(Rates { groups, base })
    }
}

/// In version 1 all parameters shared one step count, no step was skipped, and none had a master copy.
pub(super) fn migrate_version_1(
    tensors: &mut BTreeMap<String, Tensor>,
    records: &mut Records,
) -> Result<()> {
    let steps = records.number(STEPS)?;
    records.set(SKIPPED, [0; 16]);
    let names = tensors
        .keys()
        .filter_map(|key| key.strip_prefix(FIRST_MOMENT));
    for name in Vec::from_iter(names.map(str::to_owned)) {
        records.set_number(format!("{STEPS_OF}{name}"), steps);
        if let Some(weight) = tensors
            .get(&name)
            .filter(|weight| matches!(weight.dtype(), DType::F16 | DType::BF16))
        {
            tensors.insert(format!("{MASTER}{name}"), weight.to_dtype(DType::F32)?);
        }
    }
    Ok(())
}
