//! AdamW on the CPU.

use candle_core::Tensor;
use candle_nn::ParamsAdamW;

use super::rule::{Constants, Schedule};
use super::{Engine, OP, Slot};
use crate::dispatch::simd::{self, vectorised};
use crate::dispatch::{self, Float, Target, with_narrow_float};
use crate::error::Result;

#[derive(Debug, Default)]
pub(super) struct CpuEngine {
    steps: u64,
}

impl Engine for CpuEngine {
    fn step(&mut self, params: &ParamsAdamW, work: &[(&Slot, &Tensor)]) -> Result<()> {
        self.steps += 1;
        let rule = (Constants::new(params), Schedule::new(params, self.steps));
        work.iter().try_for_each(|&(slot, gradient)| {
            with_narrow_float!(gradient.dtype(), OP, T => step_tensor::<T>(rule, slot, gradient))
        })
    }

    fn steps(&self) -> Result<u64> {
        Ok(self.steps)
    }

    fn set_steps(&mut self, steps: u64) -> Result<()> {
        self.steps = steps;
        Ok(())
    }
}

type Rule = (Constants, Schedule);

fn step_tensor<T: Float>(rule: Rule, slot: &Slot, gradient: &Tensor) -> Result<()> {
    let (storage, layout) = gradient.storage_and_layout();
    let gradient = dispatch::cpu_values::<T>(dispatch::as_cpu(&storage)?, layout)?;
    edit(&slot.parameter, |parameter| {
        edit(&slot.moments[0], |first| {
            edit(&slot.moments[1], |second| {
                let chunk = simd::parallel_chunk(gradient.len(), 1);
                let len = chunk.unwrap_or(usize::MAX);
                let values = parameter.chunks_mut(len).zip(gradient.chunks(len));
                let parts = values.zip(first.chunks_mut(len).zip(second.chunks_mut(len)));
                simd::map(
                    parts,
                    chunk.is_some(),
                    |((parameter, gradient), (first, second))| {
                        update(rule, (parameter, gradient, first, second));
                    },
                );
                Ok(())
            })
        })
    })
}

fn update<T: Float>(
    (constants, schedule): Rule,
    (parameters, gradients, firsts, seconds): (&mut [T], &[T], &mut [f32], &mut [f32]),
) {
    vectorised!({
        let (constants, schedule) = (constants, schedule);
        let moments = firsts.iter_mut().zip(seconds);
        for ((parameter, gradient), (first, second)) in
            parameters.iter_mut().zip(gradients).zip(moments)
        {
            let updated = constants.update(
                &schedule,
                parameter.widen(),
                gradient.widen(),
                first,
                second,
            );
            *parameter = T::narrow(updated);
        }
    });
}

fn edit<T: Float>(tensor: &Tensor, body: impl FnOnce(&mut [T]) -> Result<()>) -> Result<()> {
    dispatch::edit(OP, tensor, |target| match target {
        Target::Cpu(storage) => body(dispatch::cpu_values_mut(storage, tensor.layout())?),
        #[cfg(feature = "cuda")]
        Target::Cuda(_) => Err(crate::Error::argument(OP, "expected a tensor on the CPU")),
    })
}
