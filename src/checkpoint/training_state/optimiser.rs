//! The optimiser in a training state.

use std::collections::{BTreeMap, HashMap};

use candle_core::{DType, Tensor, Var};
use candle_nn::ParamsAdamW;

use super::records::{Records, invalid};
use crate::error::{Error, Result};
use crate::nn::AdamW;
use crate::nn::optim::adamw::rates::{Rates, check};
use crate::nn::optim::adamw::{Counts, Tally};

/// Each is followed by a parameter's name. They are in the order of a slot's parts.
pub(super) const TENSORS: [&str; 3] = [
    "training.optimizer.first_moment.",
    "training.optimizer.second_moment.",
    "training.optimizer.master.",
];
const STEPS: &str = "training.optimizer.steps";
/// In all, and in a row.
const SKIPPED: &str = "training.optimizer.skipped";
const STEPS_OF: &str = "training.optimizer.steps_of.";
const GROUP_OF: &str = "training.optimizer.group_of.";
/// Followed by its number. Six F64: the rate that it was made with, and then a `ParamsAdamW`.
const GROUP: &str = "training.optimizer.group.";

/// The name of each slot's parameter.
pub(super) struct Names(Vec<String>);

impl Names {
    /// `variables` are sorted, so one with two names always goes by the same.
    pub(super) fn new(variables: &[(String, Var)], optimiser: &AdamW) -> Result<Self> {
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
    pub(super) fn tensors(&self, optimiser: &AdamW) -> Result<BTreeMap<String, Tensor>> {
        let mut tensors = BTreeMap::new();
        for (name, (_, slot)) in self.0.iter().zip(optimiser.slots()) {
            tensors.extend(
                TENSORS
                    .map(|kind| format!("{kind}{name}"))
                    .into_iter()
                    .zip(slot.parts()?),
            );
        }
        Ok(tensors)
    }

    pub(super) fn store(&self, records: &mut Records, optimiser: &AdamW) -> Result<()> {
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
        for (number, (params, &base)) in rates.groups.iter().zip(&rates.base).enumerate() {
            check(params)?;
            let ParamsAdamW {
                lr,
                beta1,
                beta2,
                eps,
                weight_decay,
            } = *params;
            let values = [base, lr, beta1, beta2, eps, weight_decay];
            records.set(
                format!("{GROUP}{number}"),
                values.map(f64::to_le_bytes).concat(),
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
    pub(super) fn rates(&self, records: &Records, optimiser: &AdamW) -> Result<Rates> {
        let (saved, wanted) = (records.after(GROUP).count(), optimiser.groups().len());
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
            let [base, lr, beta1, beta2, eps, weight_decay] = records
                .words(&format!("{GROUP}{number}"))?
                .map(f64::from_bits);
            let params = ParamsAdamW {
                lr,
                beta1,
                beta2,
                eps,
                weight_decay,
            };
            check(&params).map(|()| (params, base))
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
        .filter_map(|key| key.strip_prefix(TENSORS[0]));
    for name in Vec::from_iter(names.map(str::to_owned)) {
        records.set_number(format!("{STEPS_OF}{name}"), steps);
        if let Some(weight) = tensors
            .get(&name)
            .filter(|weight| matches!(weight.dtype(), DType::F16 | DType::BF16))
        {
            tensors.insert(
                format!("{}{name}", TENSORS[2]),
                weight.to_dtype(DType::F32)?,
            );
        }
    }
    Ok(())
}
