//! The CPU's inner loops, each over part of one row.
//!
//! MX and NVFP4 blocks are so short that their loops get a constant length. `black_box(())`
//! emits nothing, but stops the compiler from vectorising across such blocks, with gathers,
//! rather than within them.

use std::hint::black_box;
use std::mem::MaybeUninit;

use half::{bf16, f16};

use super::scale::{Kind, ScaleRule, Scales};
use super::{Direction, Recipe, STREAM};
use crate::dispatch::Float;
use crate::dispatch::simd::vectorised;
use crate::fp8::codec::{self, Codec, SIGN};
use crate::fp8::report::Tally;
use crate::fp8::scaling::{MX_BLOCK, NVFP4_BLOCK};
use crate::random::philox;

/// The most elements that are rounded at a time: with their results, they fit the L1 cache.
pub(super) const TILE: usize = 2048;
/// The most blocks in a tile.
pub(super) const MAX_BLOCKS: usize = TILE / NVFP4_BLOCK;

/// A dtype that can be quantised.
pub(super) trait Input: Float {
    /// `self * scale`, in a form that rounds to a narrow format as the product does.
    #[inline(always)]
    fn scaled(self, scale: f32) -> f32 {
        self.widen() * scale
    }

    /// The bits of the largest magnitude, as an `f32`. As integers, these put NaN above every
    /// number.
    fn amax(block: &[Self]) -> u32;

    #[inline(always)]
    fn exact(self) -> f64 {
        self.widen().into()
    }
}

impl Input for f32 {
    #[inline(always)]
    fn amax(block: &[Self]) -> u32 {
        block.iter().fold(0, |max, x| max.max(x.to_bits() & !SIGN))
    }
}

macro_rules! half_input {
    ($($type:ty),+) => {$(
        impl Input for $type {
            /// Compares in 16 bits, of which a vector holds twice as many.
            #[inline(always)]
            fn amax(block: &[Self]) -> u32 {
                let max = block.iter().fold(0, |max, x| max.max(x.to_bits() & 0x7FFF));
                Self::from_bits(max).widen().to_bits()
            }
        }
    )+};
}
half_input!(f16, bf16);

impl Input for f64 {
    /// Rounds to odd: an inexact result gets its last bit set, so it is never taken for a tie.
    #[inline(always)]
    fn scaled(self, scale: f32) -> f32 {
        let product = self * f64::from(scale);
        let nearest = product as f32;
        let truncated = nearest.to_bits() - u32::from(f64::from(nearest).abs() > product.abs());
        f32::from_bits(truncated | u32::from(f64::from(nearest) != product))
    }

    #[inline(always)]
    fn amax(block: &[Self]) -> u32 {
        let max = block.iter().fold(0, |max, x| max.max(x.abs().to_bits()));
        Self::from_bits(max).scaled(1.0).to_bits() & !SIGN
    }

    #[inline(always)]
    fn exact(self) -> f64 {
        self
    }
}

/// Raises `amax[i]` to the [`Input::amax`] of the `i`th run of `width` elements.
pub(super) fn amax<T: Input>(x: &[T], width: usize, amax: &mut [u32]) {
    #[inline(always)]
    fn whole_blocks<T: Input>(x: &[T], width: usize, amax: &mut [u32]) {
        for (block, amax) in x.chunks_exact(width).zip(amax) {
            black_box(());
            *amax = T::amax(block).max(*amax);
        }
    }
    vectorised!({
        match width {
            MX_BLOCK => whole_blocks(x, MX_BLOCK, amax),
            NVFP4_BLOCK => whole_blocks(x, NVFP4_BLOCK, amax),
            _ => whole_blocks(x, width, amax),
        }
        let (whole, short) = (x.len() / width, x.len() % width);
        if short > 0 {
            whole_blocks(&x[x.len() - short..], short, &mut amax[whole..]);
        }
    })
}

/// The scales of a strip's blocks.
pub(super) struct BlockScales {
    scale: [f32; MAX_BLOCKS],
    pub(super) inverse: [f32; MAX_BLOCKS],
}

impl BlockScales {
    pub(super) fn new() -> Self {
        Self {
            scale: [0.0; MAX_BLOCKS],
            inverse: [0.0; MAX_BLOCKS],
        }
    }

    pub(super) fn set(&mut self, rule: ScaleRule, amax: &[u32], tensor_scale: f32) {
        vectorised!(match rule.kind {
            Kind::Fixed => self.fill(amax, |_| rule.fixed()),
            Kind::Amax => self.fill(amax, |amax| rule.amax(amax)),
            Kind::MxFloor => self.fill(amax, |amax| rule.mx_floor(amax)),
            Kind::MxRceil => self.fill(amax, |amax| rule.mx_rceil(amax)),
            Kind::Nvfp4 => self.fill(amax, |amax| rule.nvfp4(amax, tensor_scale)),
        })
    }

    #[inline(always)]
    fn fill(&mut self, amax: &[u32], scales: impl Fn(f32) -> Scales) {
        for ((scale, inverse), &amax) in self.scale.iter_mut().zip(&mut self.inverse).zip(amax) {
            (*scale, *inverse) = scales(f32::from_bits(amax));
        }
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
        if direction != Direction::Nearest {
            self.map_directed(
                x,
                out,
                #[inline(always)]
                move |x, threshold, (scale, inverse)| {
                    T::narrow(codec.value(codec.directed(x.scaled(scale), threshold)) * inverse)
                },
            );
        } else if codec.is_plain() && keeps_nan {
            self.map(
                x,
                out,
                #[inline(always)]
                move |x, (scale, inverse)| {
                    T::narrow(Codec::plain_value(codec.nearest(x.scaled(scale))) * inverse)
                },
            );
        } else {
            vectorised!(self.map_from(
                0,
                x,
                out,
                #[inline(always)]
                move |x, (scale, inverse)| {
                    T::narrow(codec.value(codec.nearest(x.scaled(scale))) * inverse)
                }
            ));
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
                let saturated = x.scaled(scale).abs() >= self.recipe.codec.overflows_from;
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
        vectorised!({
            let done = match self.width {
                MX_BLOCK => self.map_whole::<T, O, MX_BLOCK>(x, out, f),
                NVFP4_BLOCK => self.map_whole::<T, O, NVFP4_BLOCK>(x, out, f),
                _ => 0,
            };
            self.map_from(done, x, out, f);
        })
    }

    /// Maps the whole blocks, and returns their number.
    #[inline(always)]
    fn map_whole<T: Copy, O, const WIDTH: usize>(
        &self,
        x: &[T],
        out: &mut [MaybeUninit<O>],
        f: impl Fn(T, Scales) -> O,
    ) -> usize {
        let blocks = x
            .as_chunks::<WIDTH>()
            .0
            .iter()
            .zip(out.as_chunks_mut::<WIDTH>().0);
        // Copying a block shows the compiler that the writes cannot change it.
        for (block, (&x, out)) in blocks.enumerate() {
            let scales = self.scales.get(block);
            for lane in 0..WIDTH {
                out[lane].write(f(x[lane], scales));
            }
            black_box(());
        }
        x.len() / WIDTH
    }

    /// Maps the blocks from number `first` on.
    #[inline(always)]
    fn map_from<T: Copy, O>(
        &self,
        first: usize,
        x: &[T],
        out: &mut [MaybeUninit<O>],
        f: impl Fn(T, Scales) -> O,
    ) {
        let (x, out) = (&x[first * self.width..], &mut out[first * self.width..]);
        for (block, (x, out)) in x
            .chunks(self.width)
            .zip(out.chunks_mut(self.width))
            .enumerate()
        {
            let scales = self.scales.get(first + block);
            for (&x, out) in x.iter().zip(out) {
                out.write(f(x, scales));
            }
        }
    }

    /// As [`Self::map`], with each element's threshold for [`Codec::directed`].
    fn map_directed<T: Copy, O>(
        &self,
        x: &[T],
        out: &mut [MaybeUninit<O>],
        f: impl Fn(T, f32, Scales) -> O + Copy,
    ) {
        if self.recipe.direction == Direction::TowardZero {
            return vectorised!(self.map_from(
                0,
                x,
                out,
                #[inline(always)]
                move |x, scales| { f(x, 1.0, scales) }
            ));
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
