//! Choosing tokens on the CPU.

use candle_core::Storage;

use super::{Choice, Settings};
use crate::dispatch::simd::math::exp;
use crate::dispatch::simd::{self, reduce, vectorised};
use crate::dispatch::{Float, View, cpu_storage};
use crate::error::Result;
use crate::random::philox::word_at;
use crate::runtime::Finding;

pub(super) fn choose<T: Float>(choice: &Choice, logits: View) -> Result<Storage> {
    let (logits, rows) = (logits.rows::<T>()?, 0..choice.rows);
    let largest = |row| {
        let mut buffer = Vec::new();
        vectorised!({
            let values = reduce::wide(logits.row(row), &mut buffer);
            let has_nan = values.iter().fold(false, |any, value| any | value.is_nan());
            if has_nan {
                f32::NAN
            } else {
                reduce::largest(values)
            }
        })
    };
    let largest = simd::map(rows.clone(), choice.rows > 1, largest);
    if let Some(row) = largest.iter().position(|largest| !largest.is_finite()) {
        return Err(Finding::BadLogits.error(row as i64, choice.count));
    }
    let position = choice.generator.reserve(choice.blocks());
    let token = |row: usize| match (logits.row(row), largest[row]) {
        (logits, largest) if choice.settings.coldness == 0.0 => logits
            .iter()
            .take_while(|logit| logit.widen() < largest)
            .count() as u32,
        (logits, largest) => draw(choice.settings, logits, largest, word_at(position, 0, row)),
    };
    Ok(cpu_storage(simd::map(rows, choice.rows > 1, token)))
}

#[derive(Clone, Copy)]
struct Candidate {
    token: u32,
    /// It orders as the logits do.
    rank: u32,
    weight: u32,
}

fn draw<T: Float>(settings: Settings, logits: &[T], largest: f32, word: u64) -> u32 {
    let mut weights = vec![0f32; logits.len()];
    vectorised!(for (weight, logit) in weights.iter_mut().zip(logits) {
        *weight = exp((logit.widen() - largest) * settings.coldness) * (1 << 30) as f32;
    });
    let candidate = |(token, (logit, weight)): (u32, (&T, f32))| {
        let bits = (logit.widen() + 0.0).to_bits();
        let rank = if bits >> 31 == 1 {
            !bits
        } else {
            bits | 1 << 31
        };
        (weight >= 1.0).then_some(Candidate {
            token,
            rank,
            weight: weight as u32,
        })
    };
    let mut candidates =
        Vec::from_iter((0..).zip(logits.iter().zip(weights)).filter_map(candidate));
    let total = |candidates: &[Candidate]| {
        candidates
            .iter()
            .map(|one| u64::from(one.weight))
            .sum::<u64>()
    };

    if (settings.top_k as usize) < candidates.len() {
        keep(&mut candidates, settings.top_k.into(), |_| 1);
    }
    if settings.top_p < 1.0 {
        let needed = (total(&candidates) as f64 * settings.top_p).ceil() as u64;
        keep(&mut candidates, needed, |one| one.weight);
    }
    let ((_, point), mut sum) = (word.carrying_mul(total(&candidates), 0), 0);
    let passed = candidates.iter().take_while(|one| {
        sum += u64::from(one.weight);
        sum <= point
    });
    candidates[passed.count()].token
}

/// Keeps the fewest top ranks whose measures reach `needed`. It finds the least a byte at a time.
fn keep(candidates: &mut Vec<Candidate>, mut needed: u64, measure: impl Fn(&Candidate) -> u32) {
    let mut least = 0;
    for shift in [24, 16, 8, 0] {
        let mut of_digit = [0u64; 256];
        for one in &*candidates {
            if let Some(sum) = of_digit.get_mut(((one.rank ^ least) >> shift) as usize) {
                *sum += u64::from(measure(one));
            }
        }
        let mut digit = of_digit.len() - 1;
        while digit > 0 && of_digit[digit] < needed {
            needed -= of_digit[digit];
            digit -= 1;
        }
        least |= (digit as u32) << shift;
        candidates.retain(|one| one.rank >= least);
    }
}
