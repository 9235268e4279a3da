//! Normal floats: two words give two values.

use super::Distribution;
use crate::dispatch::simd::Sink;
use crate::error::{Error, Result};
use crate::random::math::{Real, Sample, exponential, point_at};
use crate::random::philox::{TILE_BYTES, Words, blocks_for};
use crate::runtime::{Position, must_repeat};

#[derive(Clone, Copy)]
#[repr(C)]
pub(in crate::random) struct Normal<T: Sample> {
    std: T::Real,
    mean: T::Real,
}

impl<T: Sample> Normal<T> {
    pub(in crate::random) fn new(mean: f64, std: f64) -> Result<Self> {
        Self::check(Self::NAME, mean, std)?;
        must_repeat([mean, std].map(f64::to_bits));
        Ok(Self {
            std: Real::of(std),
            mean: Real::of(mean),
        })
    }

    pub(in crate::random) fn check(op: &'static str, mean: f64, std: f64) -> Result<()> {
        let dtype = T::DTYPE;
        let reason = if !(-T::MAX..=T::MAX).contains(&mean) {
            format!("the mean must be finite in {dtype:?}, but is {mean:?}")
        } else if !(0.0..=T::MAX).contains(&std) {
            format!("std must be finite in {dtype:?} and not negative, but is {std:?}")
        } else {
            return Ok(());
        };
        Err(Error::argument(op, reason))
    }
}

impl<T: Sample> Distribution for Normal<T> {
    type Value = T;
    const NAME: &'static str = "normal";

    fn blocks(self, len: usize) -> u64 {
        blocks_for::<<T::Real as Real>::Bits>(len)
    }

    #[inline(always)]
    fn fill(self, position: Position, start: usize, sink: &mut Sink<T>) {
        let mut words = Words::new(position, start, sink.remaining().next_multiple_of(2));
        let mut squares = [T::Real::of(0.0); TILE_BYTES / 8];
        while let Some(tile) = words.next_tile() {
            // Two short loops overlap their iterations better than one long one.
            let pairs = tile.as_chunks_mut().0;
            for (square, [first, _]) in squares.iter_mut().zip(&*pairs) {
                *square = exponential(*first);
            }
            for (&square, [first, second]) in squares.iter().zip(pairs) {
                let (x, y) = point_at(square, *first, *second);
                (*first, *second) = (x.to_bits(), y.to_bits());
            }
            sink.map(
                &tile[..tile.len().min(sink.remaining())],
                #[inline(always)]
                |bits| T::from_real(T::Real::from_bits(bits).fma(self.std, self.mean)),
            );
        }
    }
}
