//! Indices drawn in proportion to weights.
//!
//! With replacement, the weights become integers, whose running sums do not depend on the order of
//! addition. Without it, each category gets an exponential arrival time with its weight as the
//! rate, and the first to arrive win.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{DType, DeviceLocation, Shape, Tensor};

use super::Generator;
use super::philox::blocks_for;
use crate::dispatch::{checked_len, kernel, tensor_from};
use crate::error::{Error, Result};
use crate::runtime::{outside_capture, refuse_in_capture};

const OP: &str = "multinomial";

pub(super) fn sample(
    weights: &Tensor,
    samples: usize,
    replacement: bool,
    generator: &Generator,
) -> candle_core::Result<Tensor> {
    refuse_in_capture(OP)?;
    let _pass = match weights.device().location() {
        DeviceLocation::Cuda { gpu_id } => Some(outside_capture(OP, gpu_id)?),
        _ => None,
    };
    let Some((&categories @ 1..=0xffff_ffff, outer)) = weights.dims().split_last() else {
        let reason = format!(
            "the last axis must hold 1 to {} weights, but the shape is {:?}",
            u32::MAX,
            weights.dims()
        );
        return Err(Error::argument(OP, reason).into());
    };
    if !replacement && samples > categories {
        let reason =
            format!("cannot draw {samples} of {categories} categories without replacement");
        return Err(Error::argument(OP, reason).into());
    }
    let shape = Shape::from([outer, &[samples]].concat());
    checked_len(&shape, DType::U32)?;
    // A broadcast view can be far larger than its storage.
    let rows = checked_len(weights.shape(), DType::F64)? / categories;
    let op = Multinomial {
        generator,
        rows,
        categories,
        samples,
        races: !replacement && samples > 1,
    };
    Ok(tensor_from(
        kernel!(OP, with_float, sample(&op; weights))?,
        shape,
    ))
}

struct Multinomial<'a> {
    generator: &'a Generator,
    rows: usize,
    categories: usize,
    samples: usize,
    /// False for a single sample too: it cannot repeat, and running sums are quicker.
    races: bool,
}

/// What one pass over a row finds. `Summary` in `random_multinomial.cu` is the same.
#[derive(Clone, Copy)]
#[repr(C)]
struct Summary {
    /// The weight whose bits are the greatest: one that is negative or not finite if there is any,
    /// and otherwise the largest.
    largest: f64,
    positives: u64,
}

const _: () = assert!(size_of::<Summary>() == 16);

impl Multinomial<'_> {
    fn check(&self, summaries: &[Summary]) -> Result<()> {
        for (row, &Summary { largest, positives }) in summaries.iter().enumerate() {
            let reason = if !(0.0..=f64::MAX).contains(&largest) {
                format!("weights must be finite and not negative, but row {row} holds {largest:?}")
            } else if positives == 0 {
                format!("all weights of row {row} are zero")
            } else if self.races && positives < self.samples as u64 {
                format!(
                    "cannot draw {} samples without replacement: row {row} has only {positives} \
                     positive weights",
                    self.samples
                )
            } else {
                continue;
            };
            return Err(Error::argument(OP, reason));
        }
        Ok(())
    }

    /// Each weight in a race takes 64 bits, and otherwise each sample does.
    fn blocks(&self) -> u64 {
        blocks_for::<u64>(
            self.rows
                * if self.races {
                    self.categories
                } else {
                    self.samples
                },
        )
    }

    /// The integer that a row's largest weight becomes: a power of two at which sums cannot overflow.
    fn full_scale(&self) -> f64 {
        (1u64 << (63 - self.categories.ilog2()).min(51)) as f64
    }
}
