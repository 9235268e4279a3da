//! Dropout on the CPU.

use candle_core::Storage;

use super::{Dropout, blocks};
use crate::dispatch::simd::{self, Sink, vectorised};
use crate::dispatch::{View, cpu_storage};
use crate::error::Result;
use crate::random::math::{Real, Sample};
use crate::random::philox::Words;
use crate::runtime::Position;

pub(super) fn apply<T: Sample>(op: &Dropout, input: View) -> Result<Storage> {
    let input = input.values::<T>()?;
    let reserve = || {
        *op.on_cpu
            .get_or_init(|| op.generator.reserve(blocks(input.len())))
    };
    let output = simd::collect_after(input.len(), 2, reserve, |position, start, sink| {
        let (threshold, scale) = (op.threshold, Real::of(op.scale));
        vectorised!(mask(
            &input[start..][..sink.remaining()],
            start,
            position,
            threshold,
            scale,
            sink
        ));
    })?;
    Ok(cpu_storage(output))
}

#[inline(always)]
fn mask<T: Sample>(
    mut input: &[T],
    start: usize,
    position: Position,
    threshold: u32,
    scale: T::Real,
    sink: &mut Sink<T>,
) {
    let mut words = Words::<u32>::new(position, start / 2, input.len().div_ceil(2));
    while let Some(tile) = words.next_tile() {
        for word in tile.iter_mut() {
            let (even, odd) = (word.rotate_left(16) >= threshold, *word >= threshold);
            *word = u32::from(even) | u32::from(odd) << 16;
        }
        let (values, rest) = input.split_at(input.len().min(2 * tile.len()));
        let kept = &bytemuck::cast_slice::<u32, u16>(tile)[..values.len()];
        // Multiplying by zero, as PyTorch does, keeps a NaN in sight.
        sink.generate(
            values.len(),
            #[inline(always)]
            |index| {
                let factor = if kept[index] != 0 {
                    scale
                } else {
                    Real::of(0.0)
                };
                T::from_real(values[index].to_real() * factor)
            },
        );
        input = rest;
    }
}
