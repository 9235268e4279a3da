//! The truncated normal, by rejection from whichever of three proposals suits the range.
//!
//! The proposals are those of Robert (1995). More than half of the attempts succeed for any range,
//! however narrow or far out.

use std::ops::RangeInclusive;

use candle_core::WithDType;

use super::cpu::fill_by_rejection;
use super::{Distribution, Normal};
use crate::dispatch::simd::Sink;
use crate::error::{Error, Result};
use crate::random::math::{Real, Sample, clamp, exponential, normal_pair};
use crate::random::philox::blocks_for;
use crate::runtime::{Position, must_repeat};

/// Further from the mean than this many standard deviations, squares would overflow.
const FURTHEST: f64 = 1e100;

#[derive(Clone, Copy)]
#[repr(u32)]
enum Proposal {
    /// For a wide range around the mean.
    Normal,
    /// For a narrow range.
    Uniform,
    /// For a tail.
    Exponential,
}

/// A proposal gives a number `t` of order one, and the value is `origin + step * t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(in crate::random) struct TruncatedNormal<T: Sample> {
    step: T::Real,
    origin: T::Real,
    /// The range of `t`.
    limits: [T::Real; 2],
    /// A quadratic in `t`, lowest power first: -2 ln of the chance to accept it.
    cost: [T::Real; 3],
    /// The least and the greatest `T` in the range.
    bounds: [T::Real; 2],
    proposal: Proposal,
}

impl<T: Sample> TruncatedNormal<T> {
    pub(in crate::random) fn new(mean: f64, std: f64, range: RangeInclusive<f64>) -> Result<Self> {
        let refuse = |reason: String| Err(Error::argument(Self::NAME, reason));
        Normal::<T>::check(Self::NAME, mean, std)?;
        if std == 0.0 {
            return refuse(format!("std must be positive, but is {std:?}"));
        }
        let (low, high) = (*range.start(), *range.end());
        must_repeat([mean, std, low, high].map(f64::to_bits));
        let bounds = [T::at_least(low), T::at_most(high)];
        if range.is_empty() || low > T::MAX || high < -T::MAX || bounds[0] > bounds[1] {
            return refuse(format!(
                "the range {range:?} holds no finite {:?} value",
                T::DTYPE
            ));
        }

        // In standard deviations, mirrored if need be so that the range does not end below zero.
        let (edge, sign) = if high <= mean {
            (high, -1.0)
        } else {
            (low, 1.0)
        };
        let (near, width) = (sign * (edge - mean) / std, (high - low) / std);
        if near > FURTHEST {
            return refuse(format!(
                "the range {range:?} is {near:e} times std from the mean"
            ));
        }
        let rate = (near + (near * near + 4.0).sqrt()) / 2.0;
        let narrow = if near < 0.0 {
            width < 2.0
        } else {
            width * rate < 1.25
        };
        let (proposal, step, origin, limits, cost) = if narrow {
            let above_peak = near.min(0.0) * near.min(0.0);
            let cost = [above_peak, 2.0 * near * width, width * width];
            (
                Proposal::Uniform,
                sign * (high - low),
                edge,
                [0.0, 1.0],
                cost,
            )
        } else if near < 0.0 {
            (
                Proposal::Normal,
                std,
                mean,
                [near, (high - mean) / std],
                [0.0; 3],
            )
        } else {
            let cost = [1.0, -1.0, 0.25].map(|term| term / (rate * rate));
            let limits = [0.0, 2.0 * rate * width];
            (
                Proposal::Exponential,
                sign * std / (2.0 * rate),
                edge,
                limits,
                cost,
            )
        };
        if !T::Real::of(step).to_f64().is_finite() {
            return refuse(format!(
                "the width of the range {range:?} overflows {:?}",
                T::DTYPE
            ));
        }
        Ok(Self {
            step: Real::of(step),
            origin: Real::of(origin),
            limits: limits.map(Real::of),
            cost: cost.map(Real::of),
            bounds: bounds.map(Real::of),
            proposal,
        })
    }

    #[inline(always)]
    fn allows(self, t: T::Real) -> bool {
        (self.limits[0] <= t) & (t <= self.limits[1])
    }

    #[inline(always)]
    fn value(self, t: T::Real) -> T {
        T::from_real(clamp(t.fma(self.step, self.origin), self.bounds))
    }

    #[inline(always)]
    fn judge(self, t: T::Real, word: <T::Real as Real>::Bits) -> (T, bool) {
        let cost = self.cost[2].fma(t, self.cost[1]).fma(t, self.cost[0]);
        (self.value(t), self.allows(t) & (cost <= exponential(word)))
    }
}

impl<T: Sample> Distribution for TruncatedNormal<T> {
    type Value = T;
    const NAME: &'static str = "truncated_normal";

    fn blocks(self, len: usize) -> u64 {
        blocks_for::<[<T::Real as Real>::Bits; 2]>(len)
    }

    #[inline(always)]
    fn fill(self, position: Position, start: usize, sink: &mut Sink<T>) {
        match self.proposal {
            Proposal::Normal => fill_by_rejection(
                position,
                start,
                sink,
                #[inline(always)]
                |[first, second]: &[_; 2]| {
                    let (x, y) = normal_pair(*first, *second);
                    let t = if self.allows(x) { x } else { y };
                    (self.value(t), self.allows(t))
                },
            ),
            Proposal::Uniform => fill_by_rejection(
                position,
                start,
                sink,
                #[inline(always)]
                |[first, second]: &[_; 2]| self.judge(Real::unit(*first), *second),
            ),
            Proposal::Exponential => fill_by_rejection(
                position,
                start,
                sink,
                #[inline(always)]
                |[first, second]: &[_; 2]| self.judge(exponential(*first), *second),
            ),
        }
    }
}
