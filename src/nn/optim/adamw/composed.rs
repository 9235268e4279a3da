//! AdamW from candle's ops, for F64 and for Metal.

use candle_core::Tensor;
use candle_nn::ParamsAdamW;

use super::{Engine, Slot};
use crate::error::Result;
use crate::runtime::refuse_in_capture;

#[derive(Debug, Default)]
pub(super) struct ComposedEngine {
    steps: u64,
}

impl Engine for ComposedEngine {
    fn step(&mut self, params: &ParamsAdamW, work: &[(&Slot, &Tensor)]) -> Result<()> {
        // The step count is on the host, so a replay would not advance it.
        refuse_in_capture("AdamW on an F64 parameter")?;
        self.steps += 1;
        for (slot, gradient) in work
            .iter()
            .filter(|(_, gradient)| gradient.elem_count() > 0)
        {
            let [first, second] = &slot.moments;
            let gradient = gradient.detach().to_dtype(first.dtype())?;
            let first = self.average(first, &gradient, params.beta1)?;
            let second = self.average(second, &gradient.sqr()?, params.beta2)?;
            let direction = (first / (second.sqrt()? + params.eps)?)?;
            let before = slot
                .parameter
                .as_detached_tensor()
                .to_dtype(direction.dtype())?;
            let after =
                ((before * (1.0 - params.lr * params.weight_decay))? - (direction * params.lr)?)?;
            slot.parameter
                .set(&after.to_dtype(slot.parameter.dtype())?)?;
        }
        Ok(())
    }

    fn steps(&self) -> Result<u64> {
        Ok(self.steps)
    }

    fn set_steps(&mut self, steps: u64) -> Result<()> {
        self.steps = steps;
        Ok(())
    }
}

impl ComposedEngine {
    /// Moves `moment` towards `value` in place, and gives it without its bias towards zero.
    fn average(&self, moment: &Tensor, value: &Tensor, beta: f64) -> candle_core::Result<Tensor> {
        let moved = ((moment * beta)? + (value * (1.0 - beta))?)?;
        moment
            .flatten_all()?
            .slice_set(&moved.flatten_all()?, 0, 0)?;
        moved / (1.0 - beta.powf(self.steps as f64))
    }
}
