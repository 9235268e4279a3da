//! Uniform floats: one block for each 16 bytes of output.

use std::ops::Range;

use candle_core::WithDType;

use super::Distribution;
use crate::dispatch::simd::Sink;
use crate::error::{Error, Result};
use crate::random::math::{Real, Sample, clamp};
use crate::random::philox::{Words, blocks_for};
use crate::runtime::{Position, must_repeat};

#[derive(Clone, Copy)]
#[repr(C)]
pub(in crate::random) struct Uniform<T: Sample> {
    span: T::Real,
    low: T::Real,
    /// The least and the greatest `T` in the range. What lies between them rounds to within them.
    bounds: [T::Real; 2],
}

impl<T: Sample> Uniform<T> {
    pub(in crate::random) fn new(range: Range<f64>) -> Result<Self> {
        Self::check(&range)?;
        must_repeat([range.start, range.end].map(f64::to_bits));
        let Range {
            start: low,
            end: high,
        } = range;
        let bounds = if low == high {
            [low; 2]
        } else {
            [T::at_least(low), T::at_most(high.next_down())]
        };
        if bounds[0] > bounds[1] {
            let reason = format!("the range {range:?} holds no {:?} value", T::DTYPE);
            return Err(Error::argument(Self::NAME, reason));
        }
        Ok(Self {
            span: Real::of(high - low),
            low: Real::of(low),
            bounds: bounds.map(Real::of),
        })
    }

    pub(in crate::random) fn check(range: &Range<f64>) -> Result<()> {
        let span = T::Real::of(range.end - range.start);
        let fits = range.start.abs() <= T::MAX && range.end.abs() <= T::MAX;
        let reason = if !(fits && span.to_f64().is_finite()) {
            format!(
                "the range {range:?} and its width must be finite in {:?}",
                T::DTYPE
            )
        } else if range.start > range.end {
            format!("the range {range:?} is reversed")
        } else {
            return Ok(());
        };
        Err(Error::argument(Self::NAME, reason))
    }
}

impl<T: Sample> Distribution for Uniform<T> {
    type Value = T;
    const NAME: &'static str = "uniform";

    fn blocks(self, len: usize) -> u64 {
        blocks_for::<T::Word>(len)
    }

    #[inline(always)]
    fn fill(self, position: Position, start: usize, sink: &mut Sink<T>) {
        let mut words = Words::new(position, start, sink.remaining());
        while let Some(tile) = words.next_tile() {
            sink.map(
                tile,
                #[inline(always)]
                |word| {
                    T::from_real(clamp(
                        T::uniform(word).fma(self.span, self.low),
                        self.bounds,
                    ))
                },
            );
        }
    }
}
