//! The fused update on the CPU.

use candle_core::{DType, Tensor};

use super::settings::Settings;
use super::{OP, Rule, Slot};
use crate::dispatch::simd::{self, vectorised};
use crate::dispatch::{Float, edit_values, read_values, with_narrow_float};
use crate::error::Result;

/// The parameter is not empty.
pub(super) fn update(rule: &Rule, steps: u64, slot: &Slot, gradient: &Tensor) -> Result<()> {
    let (settings, pitch) = (Settings::new(rule), slot.state.dim(1)?);
    let step = (settings, settings.corrections(steps));
    with_narrow_float!(gradient.dtype(), OP, T => read_values(gradient, |gradients: &[T]| {
        edit_values(OP, &slot.parameter, |parameters| {
            edit_values(OP, &slot.state, |state| {
                in_chunks(step, parameters, gradients, state.chunks_mut(pitch));
                Ok(())
            })
        })
    }))
}

/// With the corrections of this step.
type Step = (Settings, [f32; 2]);

fn in_chunks<'a, T: Float>(
    step: Step,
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
        |((parameters, gradients), state)| match step.0.moments {
            0 => vectorised!(update_chunk::<T, 0>(step, parameters, gradients, state)),
            1 => vectorised!(update_chunk::<T, 1>(step, parameters, gradients, state)),
            _ => vectorised!(update_chunk::<T, 2>(step, parameters, gradients, state)),
        },
    );
}

/// `state` has `N` moments and then, unless the parameters are F32, their master copies.
#[inline(always)]
fn update_chunk<T: Float, const N: usize>(
    (settings, corrections): Step,
    parameters: &mut [T],
    gradients: &[T],
    state: [&mut [f32]; 3],
) {
    let (len, has_master, [first, second, third]) =
        (parameters.len(), T::DTYPE != DType::F32, state);
    // With lengths that the compiler knows, it drops the checks and vectorises the loop.
    let used = |row: usize| {
        if row < N + usize::from(has_master) {
            len
        } else {
            0
        }
    };
    let (gradients, rows) = (
        &gradients[..len],
        [
            &mut first[..used(0)],
            &mut second[..used(1)],
            &mut third[..used(2)],
        ],
    );
    for index in 0..len {
        let (mut before, mut moments) = (parameters[index].widen(), [0.0; N]);
        if has_master && T::narrow(rows[N][index]).widen() == before {
            before = rows[N][index];
        }
        for row in 0..N {
            moments[row] = rows[row][index];
        }
        let after = settings.update(corrections, before, gradients[index].widen(), &mut moments);
        for row in 0..N {
            rows[row][index] = moments[row];
        }
        if has_master {
            rows[N][index] = after;
        }
        parameters[index] = T::narrow(after);
    }
}
