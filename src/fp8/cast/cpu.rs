//! The order of the work on the CPU.
//!
//! A few neighbouring blocks, a *strip*, are measured and then rounded while they are still in
//! the cache. Threads take whole strips where they can, and share one that is large.

use std::mem::{self, MaybeUninit};
use std::ops::Range;

use candle_core::{CpuStorage, Layout, Storage};
use parking_lot::Mutex;

use super::Cast;
use super::Parts;
use super::amax;
use super::input::Input;
use super::loops::{BlockScales, MAX_BLOCKS, TILE, Tile};
use super::scale::Kind;
use crate::Result;
use crate::dispatch::{self, View, cpu_storage, simd};
use crate::fp8::report::Tally;

pub(super) fn emulated<T: Input>(cast: &Cast, x: View) -> Result<Storage> {
    emulate(cast, &x.values::<T>()?).map(cpu_storage)
}

fn emulate<T: Input>(cast: &Cast, x: &[T]) -> Result<Vec<T>> {
    let mut values = simd::allocate(x.len())?;
    run(
        cast,
        Work::Values(x, &mut values.spare_capacity_mut()[..x.len()]),
        None,
    );
    // SAFETY: `run` visits every element, and `Tile::values` writes each one that it is given.
    unsafe { values.set_len(x.len()) };
    Ok(values)
}

pub(super) fn emulate_in_place<T: Input>(
    cast: &Cast,
    x: &mut CpuStorage,
    layout: &Layout,
) -> Result<()> {
    if layout.is_contiguous() {
        run(
            cast,
            Work::InPlace(dispatch::cpu_values_mut::<T>(x, layout)?),
            None,
        );
        return Ok(());
    }
    let mut values = dispatch::cpu_values::<T>(x, layout)?.into_owned();
    run(cast, Work::InPlace(&mut values), None);
    let axes = dispatch::merged_axes(layout);
    let span = 1 + axes
        .iter()
        .map(|(size, stride)| (size - 1) * stride)
        .sum::<usize>();
    let reach = Layout::contiguous_with_offset(span, layout.start_offset());
    scatter(&values, dispatch::cpu_values_mut::<T>(x, &reach)?, &axes);
    Ok(())
}

/// Stores row-major `values` in a view with these sizes and strides, innermost first.
fn scatter<T: Copy>(values: &[T], target: &mut [T], axes: &[(usize, usize)]) {
    let Some((&(size, stride), inner)) = axes.split_last() else {
        target[0] = values[0];
        return;
    };
    for (index, part) in values.chunks(values.len() / size).enumerate() {
        scatter(part, &mut target[index * stride..], inner);
    }
}

pub(super) fn parts<T: Input>(cast: &Cast, _may_pack: bool, x: View) -> Result<Parts> {
    let (codes, scale_inv, tensor_scale) = quantize(cast, &x.values::<T>()?)?;
    Ok(Parts {
        codes: cpu_storage(codes),
        are_packed: false,
        scale_inv: cpu_storage(scale_inv),
        tensor_scale: tensor_scale.map(|scale| cpu_storage(vec![scale])),
    })
}

fn quantize<T: Input>(cast: &Cast, x: &[T]) -> Result<(Vec<u8>, Vec<f32>, Option<f32>)> {
    let (mut codes, mut scale_inv) = (
        simd::allocate(x.len())?,
        simd::allocate(cast.tiling.blocks)?,
    );
    scale_inv.resize(cast.tiling.blocks, 0.0);
    let work = Work::Codes(x, &mut codes.spare_capacity_mut()[..x.len()]);
    let tensor_scale = run(cast, work, Some(&mut scale_inv));
    // SAFETY: `run` visits every element, and `Tile::codes` writes each one that it is given.
    unsafe { codes.set_len(x.len()) };
    Ok((codes, scale_inv, tensor_scale))
}

pub(super) fn measured<T: Input>(cast: &Cast, x: View) -> Result<Tally> {
    let tally = Mutex::default();
    run(cast, Work::Tally(&x.values::<T>()?, &tally), None);
    Ok(tally.into_inner())
}

/// Returns NVFP4's tensor scale.
fn run<T: Input>(cast: &Cast, work: Work<T>, scale_inv: Option<&mut [f32]>) -> Option<f32> {
    let Cast { recipe, tiling } = cast;
    assert_eq!(work.input().len(), tiling.len);
    if tiling.len == 0 {
        return None;
    }
    let tensor_scale = (recipe.rule.kind == Kind::Nvfp4).then(|| {
        let (len, mut amax) = (tiling.len, [0]);
        Strip {
            start: 0,
            rows: 1,
            cols: len,
            stride: len,
            width: len,
        }
        .measure(work.input(), &mut amax);
        recipe.rule.tensor_scale(f32::from_bits(amax[0]))
    });
    Rounder {
        cast,
        tensor_scale: tensor_scale.unwrap_or(1.0),
    }
    .all(work, scale_inv);
    tensor_scale
}

/// A range of the input, and where its results go.
enum Work<'a, T> {
    Values(&'a [T], &'a mut [MaybeUninit<T>]),
    InPlace(&'a mut [T]),
    Codes(&'a [T], &'a mut [MaybeUninit<u8>]),
    Tally(&'a [T], &'a Mutex<Tally>),
}

impl<T> Work<'_, T> {
    fn input(&self) -> &[T] {
        match self {
            Self::Values(x, _) | Self::Codes(x, _) | Self::Tally(x, _) => x,
            Self::InPlace(x) => x,
        }
    }

    fn part(&mut self, start: usize, len: usize) -> Work<'_, T> {
        let range = start..start + len;
        match self {
            Self::Values(x, out) => Work::Values(&x[range.clone()], &mut out[range]),
            Self::InPlace(x) => Work::InPlace(&mut x[range]),
            Self::Codes(x, out) => Work::Codes(&x[range.clone()], &mut out[range]),
            Self::Tally(x, tally) => Work::Tally(&x[range], tally),
        }
    }

    /// Removes the first `len` elements, or all if there are fewer, and returns them.
    fn take(&mut self, len: usize) -> Self {
        fn front<'a, T>(slice: &mut &'a mut [T], len: usize) -> &'a mut [T] {
            let (head, tail) = mem::take(slice).split_at_mut(len);
            *slice = tail;
            head
        }
        fn shared_front<'a, T>(slice: &mut &'a [T], len: usize) -> &'a [T] {
            let (head, tail) = slice.split_at(len);
            *slice = tail;
            head
        }
        let len = len.min(self.input().len());
        match self {
            Self::Values(x, out) => Self::Values(shared_front(x, len), front(out, len)),
            Self::InPlace(x) => Self::InPlace(front(x, len)),
            Self::Codes(x, out) => Self::Codes(shared_front(x, len), front(out, len)),
            Self::Tally(x, tally) => Self::Tally(shared_front(x, len), tally),
        }
    }
}

/// A rectangle of the tensor: part of one block, or blocks side by side that fit in a [`TILE`].
///
/// It is not `Copy`, since copying fields that were just written stalls the processor.
struct Strip {
    /// The index of its first element.
    start: usize,
    rows: usize,
    cols: usize,
    /// The distance between its rows.
    stride: usize,
    /// The width of a block.
    width: usize,
}

impl Strip {
    /// From its first element to its last.
    fn span(&self) -> usize {
        (self.rows - 1) * self.stride + self.cols
    }

    /// Pieces for several threads, if it is large enough, and the distance between their starts.
    #[inline(always)]
    fn pieces(&self) -> Option<(Vec<Self>, usize)> {
        let len = self.rows * self.cols;
        let chunk = simd::parallel_chunk(len, if self.rows > 1 { self.cols } else { TILE })?;
        let (rows, cols, distance) = match self.rows {
            1 => (1, chunk, chunk),
            _ => (
                chunk / self.cols,
                self.cols,
                chunk / self.cols * self.stride,
            ),
        };
        let piece = |(index, elements): (usize, Range<usize>)| Self {
            start: self.start + index * distance,
            rows: rows.min(elements.len().div_ceil(cols)),
            cols: cols.min(elements.len()),
            ..*self
        };
        let pieces = simd::split(0..len, chunk).enumerate().map(piece);
        Some((pieces.collect(), distance))
    }

    /// Raises each block's entry of `amax`. `x` begins where the strip does.
    fn measure<T: Input>(&self, x: &[T], amax: &mut [u32]) {
        let Some((pieces, _)) = self.pieces() else {
            for row in 0..self.rows {
                amax::raise(&x[row * self.stride..][..self.cols], self.width, amax);
            }
            return;
        };
        let of_piece = |piece: Self| {
            let mut amax = [0; MAX_BLOCKS];
            piece.measure(&x[piece.start - self.start..], &mut amax);
            amax
        };
        for part in simd::map(pieces, true, of_piece) {
            for (amax, part) in amax.iter_mut().zip(part) {
                *amax = part.max(*amax);
            }
        }
    }
}

/// What every block of a tensor is rounded by.
struct Rounder<'a> {
    cast: &'a Cast,
    tensor_scale: f32,
}

impl Rounder<'_> {
    /// Gives each thread whole bands, unless they are so few that it is better to share each.
    fn all<T: Input>(&self, mut work: Work<T>, mut scale_inv: Option<&mut [f32]>) {
        let tiling = &self.cast.tiling;
        let inseparable = if tiling.block_rows == 1 {
            1
        } else {
            tiling.blocks_per_band
        };
        let bands = tiling.blocks / inseparable;
        let band_len = tiling.len.div_ceil(bands);
        let is_shared = bands < 2 * simd::threads() && simd::parallel_chunk(band_len, 1).is_some();
        let Some(chunk) = simd::parallel_chunk(tiling.len, band_len).filter(|_| !is_shared) else {
            return self.strips(0..tiling.blocks, work, scale_inv);
        };
        let start = |block| match block < tiling.blocks {
            true => tiling.block(block).start,
            false => tiling.len,
        };
        let tasks = simd::split(0..tiling.blocks, chunk / band_len * inseparable).map(|blocks| {
            let scale_inv = (scale_inv.as_mut()).and_then(|all| all.split_off_mut(..blocks.len()));
            let work = work.take(start(blocks.end) - start(blocks.start));
            (blocks, work, scale_inv)
        });
        simd::map(tasks, true, |(blocks, work, scale_inv)| {
            self.strips(blocks, work, scale_inv);
        });
    }

    /// `blocks` cover one range of memory, to which `work` and `scale_inv` are cut.
    fn strips<T: Input>(
        &self,
        blocks: Range<usize>,
        mut work: Work<T>,
        mut scale_inv: Option<&mut [f32]>,
    ) {
        let Cast { recipe, tiling } = self.cast;
        let (origin, width) = (tiling.block(blocks.start).start, tiling.block_cols);
        let most = (TILE / width).clamp(1, MAX_BLOCKS);
        let (mut scales, mut amax) = (BlockScales::new(), [0; MAX_BLOCKS]);
        let mut next = blocks.start;
        while next < blocks.end {
            let block = tiling.block(next);
            let cols = (most.min(blocks.end - next) * width).min(tiling.cols - block.col);
            let strip = Strip {
                start: block.start,
                rows: block.rows,
                cols,
                stride: tiling.cols,
                width,
            };
            let part = work.part(block.start - origin, strip.span());
            let amax = &mut amax[..cols.div_ceil(width)];
            if recipe.rule.kind != Kind::Fixed {
                strip.measure(part.input(), amax);
            }
            scales.set(&recipe.rule, amax, self.tensor_scale);
            if let Some(all) = &mut scale_inv {
                all[next - blocks.start..][..amax.len()]
                    .copy_from_slice(&scales.inverse[..amax.len()]);
            }
            self.round(&strip, &scales, part);
            next += amax.len();
        }
    }

    /// `work` begins where the strip does.
    fn round<T: Input>(&self, strip: &Strip, scales: &BlockScales, mut work: Work<T>) {
        if let Some((pieces, distance)) = strip.pieces() {
            let tasks = pieces.into_iter().map(|piece| (piece, work.take(distance)));
            simd::map(tasks, true, |(piece, work)| {
                self.round(&piece, scales, work);
            });
            return;
        }
        for row in 0..strip.rows {
            for col in (0..strip.cols).step_by(TILE) {
                let at = row * strip.stride + col;
                let recipe = &self.cast.recipe;
                let tile = Tile {
                    recipe,
                    scales,
                    start: strip.start + at,
                    width: strip.width,
                };
                match work.part(at, TILE.min(strip.cols - col)) {
                    Work::Values(x, out) => tile.values(x, out),
                    Work::InPlace(x) => tile.in_place(x),
                    Work::Codes(x, out) => tile.codes(x, out),
                    Work::Tally(x, total) => {
                        let tally = tile.tally(x);
                        total.lock().merge(tally);
                    }
                }
            }
        }
    }
}
