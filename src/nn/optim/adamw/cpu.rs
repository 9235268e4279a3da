//! The fused update on the CPU.

use candle_core::{DType, Tensor};
use candle_nn::ParamsAdamW;

use super::rule::Settings;
use super::{OP, Slot};
use crate::dispatch::simd::{self, vectorised};
use crate::dispatch::{Float, edit_values, read_values, with_narrow_float};
use crate::error::Result;

/// The parameter is not empty.
pub(super) fn update(
    params: &ParamsAdamW,
    steps: u64,
    slot: &Slot,
    gradient: &Tensor,
) -> Result<()> {
    let (settings, pitch) = (Settings::new(params), slot.state.dim(1)?);
    let rule = (settings, settings.corrections(steps));
    with_narrow_float!(gradient.dtype(), OP, T => read_values(gradient, |gradients: &[T]| {
        edit_values(OP, &slot.parameter, |parameters| {
            edit_values(OP, &slot.state, |state| {
                in_chunks(rule, parameters, gradients, state.chunks_mut(pitch));
                Ok(())
            })
        })
    }))
}

type Rule = (Settings, [f32; 2]);

fn in_chunks<'a, T: Float>(
    rule: Rule,
    parameters: &mut [T],
    gradients: &[T],
    state: impl Iterator<Item = &'a mut [f32]>,
) {
    let chunk = simd::parallel_chunk(gradients.len(), 1);
    let len = chunk.unwrap_or(usize::MAX);
    let mut rows = Vec::from_iter(state.map(|row| row.chunks_mut(len)));
    let parts = parameters
        .chunks_mut(len)
        .zip(gradients.chunks(len))
        .map(|values| {
            let next = |row: usize| {
                rows.get_mut(row)
                    .and_then(Iterator::next)
                    .unwrap_or_default()
            };
            (values, std::array::from_fn(next))
        });
    simd::map(
        parts,
        chunk.is_some(),
        |((parameters, gradients), state)| {
            vectorised!(update_chunk(rule, parameters, gradients, state));
        },
    );
}

/// An F32 parameter has no master copy.
#[inline(always)]
fn update_chunk<T: Float>(
    (settings, corrections): Rule,
    parameters: &mut [T],
    gradients: &[T],
    [firsts, seconds, masters]: [&mut [f32]; 3],
) {
    let all = parameters
        .iter_mut()
        .zip(gradients)
        .zip(firsts.iter_mut().zip(seconds));
    if T::DTYPE == DType::F32 {
        for ((parameter, gradient), (first, second)) in all {
            *parameter = T::narrow(settings.update(
                corrections,
                parameter.widen(),
                gradient.widen(),
                first,
                second,
            ));
        }
        return;
    }
    for (((parameter, gradient), (first, second)), master) in all.zip(masters) {
        let rounded = parameter.widen();
        let before = if T::narrow(*master).widen() == rounded {
            *master
        } else {
            rounded
        };
        *master = settings.update(corrections, before, gradient.widen(), first, second);
        *parameter = T::narrow(*master);
    }
}
