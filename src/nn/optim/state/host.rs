//! An optimiser with its counts on the host: for the CPU, and from candle's ops for F64 and for Metal.

use candle_core::Tensor;

use super::{Counts, Engine, MAX_SKIPPED, Rule, Slot, Work, cpu};
use crate::dispatch::{is_fused, widened};
use crate::error::Result;
use crate::ops::gradients::overwrite;
use crate::runtime::{Finding, refuse_in_capture};

#[derive(Debug)]
pub(super) struct HostEngine {
    rule: Rule,
    counts: Counts,
}

impl HostEngine {
    pub(super) fn new(slots: usize, rule: &Rule) -> Self {
        Self {
            rule: rule.clone(),
            counts: Counts {
                steps: vec![0; slots],
                ..Counts::default()
            },
        }
    }
}

impl Engine for HostEngine {
    fn prepare(&mut self) -> Result<()> {
        refuse_in_capture("an optimiser's step on an F64 parameter, or on one on the CPU")
    }

    fn count(&mut self, norm: &Tensor) -> Result<()> {
        let tally = &mut self.counts.tally;
        if norm.to_scalar::<f32>()?.is_finite() {
            (tally.taken, tally.skipped_in_a_row) = (tally.taken.saturating_add(1), 0);
            return Ok(());
        }
        tally.skipped = tally.skipped.saturating_add(1);
        tally.skipped_in_a_row = tally.skipped_in_a_row.saturating_add(1);
        match tally.skipped_in_a_row {
            ..MAX_SKIPPED => Ok(()),
            count => Err(Finding::SkippedSteps.error(0, count as usize)),
        }
    }

    fn update(&mut self, work: &[Work], norm: &Tensor) -> Result<()> {
        if !norm.to_scalar::<f32>()?.is_finite() {
            return Ok(());
        }
        for (index, slot, gradient) in work {
            let steps = &mut self.counts.steps[*index];
            *steps = steps.saturating_add(1);
            match is_fused(gradient) {
                _ if gradient.elem_count() == 0 => {}
                true => cpu::update(&self.rule, *steps, slot, gradient)?,
                false => composed(&self.rule, *steps, slot, gradient)?,
            }
        }
        Ok(())
    }

    fn configure(&mut self, rule: &Rule) {
        self.rule = rule.clone();
    }

    fn counts(&self) -> Result<Counts> {
        Ok(self.counts.clone())
    }

    fn set_counts(&mut self, counts: Counts) -> Result<()> {
        self.counts = counts;
        Ok(())
    }
}

fn composed(rule: &Rule, steps: u64, slot: &Slot, gradient: &Tensor) -> candle_core::Result<()> {
    let (parts, parameter) = (slot.parts()?, slot.parameter.as_detached_tensor());
    let (gradient, mut before, master) = (
        widened(gradient)?,
        widened(&parameter)?,
        parts.get(rule.moments()),
    );
    if let Some(master) = master {
        before = master
            .to_dtype(parameter.dtype())?
            .eq(&parameter)?
            .where_cond(master, &before)?;
    }
    // Sets a moment to a share of itself and a term.
    let advance = |moment: &Tensor, share: f64, term: &Tensor| {
        let moved = ((moment * share)? + term)?;
        overwrite(moment, &moved).map(|()| moved)
    };
    let (kept, direction) = match rule {
        Rule::AdamW(params) => {
            let unbiased = |moment, beta: f64, value: &Tensor| {
                advance(moment, beta, &(value * (1.0 - beta))?)? / (1.0 - beta.powf(steps as f64))
            };
            let (first, second) = (
                unbiased(&parts[0], params.beta1, &gradient)?,
                unbiased(&parts[1], params.beta2, &gradient.sqr()?)?,
            );
            (
                (before * (1.0 - params.lr * params.weight_decay))?,
                (first / (second.sqrt()? + params.eps)?)?,
            )
        }
        Rule::Sgd(params) => {
            let gradient = (gradient + (&before * params.weight_decay)?)?;
            let direction = match (rule.moments(), params.nesterov) {
                (0, _) => gradient,
                (_, false) => advance(&parts[0], params.momentum, &gradient)?,
                (_, true) => {
                    ((advance(&parts[0], params.momentum, &gradient)? * params.momentum)?
                        + gradient)?
                }
            };
            (before, direction)
        }
    };
    let after = (kept - (direction * rule.rate())?)?;
    master.map_or(Ok(()), |master| overwrite(master, &after))?;
    slot.parameter.set(&after.to_dtype(parameter.dtype())?)
}
