//! `multinomial` on the CPU.

use candle_core::{Storage, WithDType};

use super::{Multinomial, Summary};
use crate::dispatch::simd::{self, vectorised};
use crate::dispatch::{View, cpu_storage};
use crate::error::Result;
use crate::random::math::{Sample, exponential};
use crate::random::philox::Words;

pub(super) fn sample<T: Sample>(op: &Multinomial, weights: View) -> Result<Storage> {
    let weights = weights.values::<T>()?;
    let mut summaries = simd::allocate(op.rows)?;
    vectorised!({
        for row in weights.chunks_exact(op.categories) {
            summaries.push(summarise(row));
        }
    });
    op.check(&summaries)?;
    let indices = if op.races {
        first_arrivals(op, &arrival_times(op, &weights, &summaries)?)
    } else {
        search(op, &running_sums(op, &weights, &summaries)?)
    };
    indices.map(cpu_storage)
}

/// Exact, except that adding zero turns -0 into 0.
#[inline(always)]
fn widen<T: Sample>(weight: T) -> f64 {
    weight.to_real().to_f64() + 0.0
}

#[inline(always)]
fn summarise<T: Sample>(row: &[T]) -> Summary {
    let (mut largest, mut positives) = (0, 0);
    for &weight in row {
        let bits = widen(weight).to_bits();
        largest = largest.max(bits);
        positives += u64::from(bits != 0);
    }
    Summary {
        largest: f64::from_bits(largest),
        positives,
    }
}

fn running_sums<T: Sample>(
    op: &Multinomial,
    weights: &[T],
    summaries: &[Summary],
) -> Result<Vec<u64>> {
    /// Adding this rounds a smaller number to an integer, and leaves it in the low bits.
    const ROUNDER: f64 = (1u64 << 52) as f64;
    let (categories, full_scale) = (op.categories, op.full_scale());
    simd::collect(weights.len(), categories, |start, sink| {
        let rows = weights[start..][..sink.remaining()].chunks_exact(categories);
        let mut shares = [0; 256];
        vectorised!({
            for (row, &Summary { largest, .. }) in rows.zip(&summaries[start / categories..]) {
                let mut sum = 0;
                for part in row.chunks(shares.len()) {
                    for (share, &weight) in shares.iter_mut().zip(part) {
                        let rounded = (widen(weight) / largest).mul_add(full_scale, ROUNDER);
                        *share = rounded.to_bits() - ROUNDER.to_bits();
                    }
                    sink.map(&shares[..part.len()], |share| {
                        sum += share;
                        sum
                    });
                }
            }
        });
    })
}

fn search(op: &Multinomial, sums: &[u64]) -> Result<Vec<u32>> {
    let reserve = || op.generator.reserve(op.blocks());
    simd::collect_after(op.rows * op.samples, 1, reserve, |position, start, sink| {
        let (mut row, mut sample) = (start / op.samples, start % op.samples);
        let mut words = Words::<u64>::new(position, start, sink.remaining());
        while let Some(tile) = words.next_tile() {
            sink.map(tile, |word| {
                let sums = &sums[row * op.categories..][..op.categories];
                sample += 1;
                if sample == op.samples {
                    (row, sample) = (row + 1, 0);
                }
                let (_, point) = word.carrying_mul(sums[sums.len() - 1], 0);
                sums.partition_point(|&sum| sum <= point) as u32
            });
        }
    })
}

/// As bits, which order as the times do. A weight of zero arrives after all others.
fn arrival_times<T: Sample>(
    op: &Multinomial,
    weights: &[T],
    summaries: &[Summary],
) -> Result<Vec<u64>> {
    let reserve = || op.generator.reserve(op.blocks());
    simd::collect_after(weights.len(), 1, reserve, |position, mut at, sink| {
        let mut words = Words::<u64>::new(position, at, sink.remaining());
        vectorised!({
            while let Some(tile) = words.next_tile() {
                for word in tile.iter_mut() {
                    // Zero times an overflowed ratio would be NaN.
                    *word = (exponential::<f64>(*word) + f64::MIN_POSITIVE).to_bits();
                }
                let mut waits = &*tile;
                while !waits.is_empty() {
                    let largest = summaries[at / op.categories].largest;
                    let len = waits.len().min(op.categories - at % op.categories);
                    let (part, weights) = (&waits[..len], &weights[at..][..len]);
                    sink.generate(
                        len,
                        #[inline(always)]
                        |index| {
                            let weight = widen(weights[index]);
                            let time = f64::from_bits(part[index]) * (largest / weight);
                            if weight > 0.0 {
                                time.to_bits()
                            } else {
                                u64::MAX
                            }
                        },
                    );
                    (waits, at) = (&waits[len..], at + len);
                }
            }
        });
    })
}

fn first_arrivals(op: &Multinomial, times: &[u64]) -> Result<Vec<u32>> {
    let samples = op.samples;
    simd::collect(op.rows * samples, samples, |start, sink| {
        let rows = times.chunks_exact(op.categories).skip(start / samples);
        // The leaders so far. Cutting them back only when they have doubled keeps the work linear.
        let mut leaders = Vec::new();
        for row in rows.take(sink.remaining() / samples) {
            let mut cutoff = u64::MAX;
            leaders.clear();
            for (index, &time) in row.iter().enumerate() {
                if time < cutoff {
                    leaders.push(u128::from(time) << 32 | index as u128);
                    if leaders.len() == 2 * samples {
                        cutoff = (*leaders.select_nth_unstable(samples - 1).1 >> 32) as u64;
                        leaders.truncate(samples);
                    }
                }
            }
            leaders.sort_unstable();
            sink.map(&leaders[..samples], |leader| leader as u32);
        }
    })
}
