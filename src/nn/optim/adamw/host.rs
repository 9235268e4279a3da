//! AdamW with its counts on the host: for the CPU, and from candle's ops for F64 and for Metal.

use candle_core::Tensor;
use candle_nn::ParamsAdamW;

use super::{Counts, Engine, MAX_SKIPPED, Slot, Work, cpu};
use crate::dispatch::is_fused;
use crate::error::Result;
use crate::ops::gradients::overwrite;
use crate::runtime::{Finding, refuse_in_capture};

#[derive(Debug)]
pub(super) struct HostEngine {
    params: ParamsAdamW,
    counts: Counts,
}

impl HostEngine {
    pub(super) fn new(slots: usize) -> Self {
        Self {
            params: ParamsAdamW::default(),
            counts: Counts {
                steps: vec![0; slots],
                ..Counts::default()
            },
        }
    }
}

impl Engine for HostEngine {
    fn prepare(&mut self) -> Result<()> {
        refuse_in_capture("AdamW on an F64 parameter, or on one on the CPU")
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
                true => cpu::update(&self.params, *steps, slot, gradient)?,
                false => composed(&self.params, *steps, slot, gradient)?,
            }
        }
        Ok(())
    }

    fn configure(&mut self, params: &ParamsAdamW) {
        self.params = params.clone();
    }

    fn counts(&self) -> Result<Counts> {
        Ok(self.counts.clone())
    }

    fn set_counts(&mut self, counts: Counts) -> Result<()> {
        self.counts = counts;
        Ok(())
    }
}

fn composed(
    params: &ParamsAdamW,
    steps: u64,
    slot: &Slot,
    gradient: &Tensor,
) -> candle_core::Result<()> {
    // Moves a moment towards a value in place, and gives it without its bias towards zero.
    let average = |moment: &Tensor, value: &Tensor, beta: f64| {
        let moved = ((moment * beta)? + (value * (1.0 - beta))?)?;
        overwrite(moment, &moved)?;
        moved / (1.0 - beta.powf(steps as f64))
    };
    let (parts, parameter) = (slot.parts()?, slot.parameter.as_detached_tensor());
    let gradient = gradient.to_dtype(parts[0].dtype())?;
    let first = average(&parts[0], &gradient, params.beta1)?;
    let second = average(&parts[1], &gradient.sqr()?, params.beta2)?;
    let direction = (first / (second.sqrt()? + params.eps)?)?;

    let mut before = parameter.to_dtype(direction.dtype())?;
    if let Some(master) = parts.get(2) {
        before = master
            .to_dtype(parameter.dtype())?
            .eq(&parameter)?
            .where_cond(master, &before)?;
    }
    let after = ((before * (1.0 - params.lr * params.weight_decay))? - (direction * params.lr)?)?;
    parts
        .get(2)
        .map_or(Ok(()), |master| overwrite(master, &after))?;
    slot.parameter.set(&after.to_dtype(parameter.dtype())?)
}
