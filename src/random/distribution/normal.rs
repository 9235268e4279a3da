//! Normal floats: two words give two values.

use super::Distribution;
use crate::dispatch::simd::Sink;
use crate::error::{Error, Result};
use crate::random::math::{Real, Sample, exponential, normal_pair, point_at};
use crate::random::philox::{Words, blocks_for};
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

    /// Appends as many of these standard values as fit, scaled and shifted.
    #[inline(always)]
    fn write(self, pairs: &[[<T::Real as Real>::Bits; 2]], sink: &mut Sink<T>) {
        let standard = pairs.as_flattened();
        sink.map(
            &standard[..standard.len().min(sink.remaining())],
            #[inline(always)]
            |bits| T::from_real(T::Real::from_bits(bits).fma(self.std, self.mean)),
        );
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
        while let Some(tile) = words.next_tile() {
            let (runs, rest) = tile.as_chunks_mut().0.as_chunks_mut();
            for run in runs {
                make_normal_run::<T::Real>(run);
                self.write(run, sink);
            }
            for [first, second] in &mut *rest {
                let (x, y) = normal_pair::<T::Real>(*first, *second);
                (*first, *second) = (x.to_bits(), y.to_bits());
            }
            self.write(rest, sink);
        }
    }
}

/// The pairs that are worked on together, so that their long chains of arithmetic overlap.
const RUN: usize = 128;

/// Replaces each pair of words by the bits of its [`normal_pair`].
#[inline(always)]
fn make_normal_run<R: Real>(run: &mut [[R::Bits; 2]; RUN]) {
    let [mut firsts, mut seconds] = [[R::Bits::default(); RUN]; 2];
    let mut squares = [R::default(); RUN];
    for lane in 0..RUN {
        [firsts[lane], seconds[lane]] = run[lane];
    }
    for lane in 0..RUN {
        squares[lane] = exponential(firsts[lane]);
    }
    for lane in 0..RUN {
        let (x, y) = point_at(squares[lane], firsts[lane], seconds[lane]);
        run[lane] = [x.to_bits(), y.to_bits()];
    }
}
