//! The CPU's inner loops, each over part of one row.
//!
//! Rounding goes in runs of a constant length. `black_box(())` emits nothing, but stops the compiler
//! from vectorising across runs, with gathers, rather than within them.

use std::hint::black_box;
use std::mem::{self, MaybeUninit};

use super::input::Input;
use super::scale::{Kind, ScaleRule, Scales};
use super::{Direction, Recipe, STREAM};
use crate::dispatch::simd::{prefetch, vectorised};
use crate::fp8::codec::{self, Codec, scale_back};
use crate::fp8::report::Tally;
use crate::fp8::scaling::{MX_BLOCK, NVFP4_BLOCK};
use crate::random::philox;

/// The most elements that are rounded at a time: with their results, they fit the L1 cache.
pub(super) const TILE: usize = 4096;
/// The most blocks in a tile.
pub(super) const MAX_BLOCKS: usize = TILE / NVFP4_BLOCK;
/// How many elements ahead to prefetch. Whole tiles of both would overflow the L1 cache.
const INPUT_LEAD: usize = TILE * 3 / 4;
const OUTPUT_LEAD: usize = TILE / 4;

/// The scales of a strip's blocks.
pub(super) struct BlockScales {
    scale: [f32; MAX_BLOCKS],
    pub(super) inverse: [f32; MAX_BLOCKS],
    /// The largest magnitude in `inverse`, or NaN if it has one.
    largest_inverse: f32,
}

impl BlockScales {
    pub(super) fn new() -> Self {
        Self {
            scale: [0.0; MAX_BLOCKS],
            inverse: [0.0; MAX_BLOCKS],
            largest_inverse: 0.0,
        }
    }

    /// Leaves `amax` zero, ready for the next strip.
    pub(super) fn set(&mut self, rule: &ScaleRule, amax: &mut [u32], tensor_scale: f32) {
        vectorised!({
            // Without copies, the compiler fears the writes and gathers these for each block.
            let (rule, tensor_scale) = (*rule, tensor_scale);
            match rule.kind {
                Kind::Fixed => self.fill(amax, |_| rule.fixed()),
                Kind::Amax => self.fill(amax, |amax| rule.amax(amax)),
                Kind::MxFloor => self.fill(amax, |amax| rule.mx_floor(amax)),
                Kind::MxRceil => self.fill(amax, |amax| rule.mx_rceil(amax)),
                Kind::Nvfp4 => self.fill(amax, |amax| rule.nvfp4(amax, tensor_scale)),
            }
        })
    }

    #[inline(always)]
    fn fill(&mut self, amax: &mut [u32], scales: impl Fn(f32) -> Scales) {
        let mut largest = 0;
        for ((scale, inverse), amax) in self.scale.iter_mut().zip(&mut self.inverse).zip(amax) {
            (*scale, *inverse) = scales(f32::from_bits(mem::take(amax)));
            largest = inverse.abs().to_bits().max(largest);
        }
        self.largest_inverse = f32::from_bits(largest);
    }

    #[inline(always)]
    fn get(&self, block: usize) -> Scales {
        (self.scale[block], self.inverse[block])
    }
}

/// How to round up to [`TILE`] elements of a row.
pub(super) struct Tile<'a> {
    pub(super) recipe: &'a Recipe,
    pub(super) scales: &'a BlockScales,
    /// The index of the first element in the tensor.
    pub(super) start: usize,
    /// The elements that each scale covers.
    pub(super) width: usize,
}

impl Tile<'_> {
    /// Writes all of `out`, which is as long as `x`.
    pub(super) fn values<T: Input>(&self, x: &[T], out: &mut [MaybeUninit<T>]) {
        let Recipe {
            direction,
            codec,
            rule,
            ..
        } = *self.recipe;
        // Scales that come from the data are NaN wherever an element is.
        let keeps_nan = codec.has_nan() || rule.kind != Kind::Fixed;
        let stays_in_range = codec.stays_in_range::<T>(self.scales.largest_inverse);
        if direction != Direction::Nearest {
            self.map_directed(
                x,
                out,
                #[inline(always)]
                move |x, threshold, (scale, inverse)| {
                    scale_back(
                        codec.value(codec.directed(x.scaled(scale), threshold)),
                        inverse,
                    )
                },
            );
        } else if codec.is_plain() && keeps_nan && stays_in_range {
            self.map(
                x,
                out,
                #[inline(always)]
                move |x, (scale, inverse)| {
                    T::narrow(Codec::plain_value(codec.nearest(x.scaled(scale))) * inverse)
                },
            );
        } else {
            self.map(
                x,
                out,
                #[inline(always)]
                move |x, (scale, inverse)| {
                    scale_back(codec.value(codec.nearest(x.scaled(scale))), inverse)
                },
            );
        }
    }

    /// Writes all of `out`, which is as long as `x`.
    pub(super) fn codes<T: Input>(&self, x: &[T], out: &mut [MaybeUninit<u8>]) {
        let codec = self.recipe.codec;
        if self.recipe.direction == Direction::Nearest {
            self.map(
                x,
                out,
                #[inline(always)]
                move |x, (scale, _)| codec.code(codec.nearest(x.scaled(scale))),
            );
        } else {
            self.map_directed(
                x,
                out,
                #[inline(always)]
                move |x, threshold, (scale, _)| {
                    codec.code(codec.directed(x.scaled(scale), threshold))
                },
            );
        }
    }

    pub(super) fn in_place<T: Input>(&self, x: &mut [T]) {
        x.copy_from_slice(self.values_in(x, &mut [MaybeUninit::uninit(); TILE]));
    }

    pub(super) fn tally<T: Input>(&self, x: &[T]) -> Tally {
        let mut buffer = [MaybeUninit::uninit(); TILE];
        let blocks = x
            .chunks(self.width)
            .zip(self.values_in(x, &mut buffer).chunks(self.width));
        let mut tally = Tally::default();
        for ((inputs, outputs), &scale) in blocks.zip(&self.scales.scale) {
            for (x, y) in inputs.iter().zip(outputs) {
                let saturated = x.scaled(scale).abs() >= self.recipe.codec.overflows_from
                    || y.widen().abs() >= T::LARGEST && x.exact() != y.exact();
                tally.add(x.exact(), y.exact(), saturated);
            }
        }
        tally
    }

    fn values_in<'a, T: Input>(&self, x: &[T], buffer: &'a mut [MaybeUninit<T>; TILE]) -> &'a [T] {
        let out = &mut buffer[..x.len()];
        self.values(x, out);
        // SAFETY: `values` wrote all of `out`.
        unsafe { out.assume_init_ref() }
    }

    fn map<T: Copy, O>(
        &self,
        x: &[T],
        out: &mut [MaybeUninit<O>],
        f: impl Fn(T, Scales) -> O + Copy,
    ) {
        vectorised!(match self.width {
            NVFP4_BLOCK => self.map_short::<T, O, NVFP4_BLOCK>(x, out, f),
            MX_BLOCK => self.map_short::<T, O, MX_BLOCK>(x, out, f),
            width => {
                for (block, (x, out)) in x.chunks(width).zip(out.chunks_mut(width)).enumerate() {
                    let scales = self.scales.get(block);
                    map_runs::<T, O, 64>(
                        x,
                        out,
                        #[inline(always)]
                        |_| scales,
                        f,
                    );
                }
            }
        })
    }

    #[inline(always)]
    fn map_short<T: Copy, O, const WIDTH: usize>(
        &self,
        x: &[T],
        out: &mut [MaybeUninit<O>],
        f: impl Fn(T, Scales) -> O,
    ) {
        map_runs::<T, O, WIDTH>(
            x,
            out,
            #[inline(always)]
            |run| self.scales.get(run),
            f,
        );
    }

    /// As [`Self::map`], with each element's threshold for [`Codec::directed`].
    fn map_directed<T: Copy, O>(
        &self,
        x: &[T],
        out: &mut [MaybeUninit<O>],
        f: impl Fn(T, f32, Scales) -> O + Copy,
    ) {
        if self.recipe.direction == Direction::TowardZero {
            return self.map(
                x,
                out,
                #[inline(always)]
                move |x, scales| f(x, 1.0, scales),
            );
        }
        // Element `i` of the tensor takes word `i` of the stream, and a Philox block has four.
        let skipped = self.start % 4;
        let words = &mut [0; TILE + 3][..skipped + x.len()];
        philox::fill(self.recipe.seed, self.start as u64 / 4, STREAM, words);
        vectorised!(self.map_random(x, &words[skipped..], out, f))
    }

    #[inline(always)]
    fn map_random<T: Copy, O>(
        &self,
        x: &[T],
        words: &[u32],
        out: &mut [MaybeUninit<O>],
        f: impl Fn(T, f32, Scales) -> O,
    ) {
        let inputs = x.chunks(self.width).zip(words.chunks(self.width));
        for (block, ((x, words), out)) in inputs.zip(out.chunks_mut(self.width)).enumerate() {
            let scales = self.scales.get(block);
            for ((&x, &word), out) in x.iter().zip(words).zip(out) {
                out.write(f(x, codec::threshold(word), scales));
            }
        }
    }
}

/// Maps runs of `RUN` elements, of which the last may be short, each with its own scales.
#[inline(always)]
fn map_runs<T: Copy, O, const RUN: usize>(
    x: &[T],
    out: &mut [MaybeUninit<O>],
    scales: impl Fn(usize) -> Scales,
    f: impl Fn(T, Scales) -> O,
) {
    let ((runs, rest), (out, out_rest)) = (x.as_chunks::<RUN>(), out.as_chunks_mut::<RUN>());
    for (index, (run, out)) in runs.iter().zip(out).enumerate() {
        // Measuring and rounding take turns, and memory would otherwise be idle in one or the other.
        prefetch(run.as_ptr().wrapping_add(INPUT_LEAD), RUN);
        prefetch(out.as_ptr().wrapping_add(OUTPUT_LEAD), RUN);
        // The copy shows the compiler that the writes cannot change the run.
        let (run, scales) = (*run, scales(index));
        for lane in 0..RUN {
            out[lane].write(f(run[lane], scales));
        }
        black_box(());
    }
    for (&x, out) in rest.iter().zip(out_rest) {
        out.write(f(x, scales(runs.len())));
    }
}
