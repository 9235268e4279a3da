//! Cutting a pass into tiles, and copying what a tile reads into a patch that has its padding.
//!
//! In a patch, what a place reads for a term is at the sum of two offsets, one for each. So the
//! products need no tests, and no window is copied out.

use std::ops::{Deref, DerefMut};

use crate::dispatch::Float;
use crate::dispatch::simd::vector::LANES;
use crate::dispatch::simd::{self, vectorised};
use crate::error::Result;
use crate::ops::convolution::geometry::{Pass, Sweep};

/// The values in a patch, roughly: few enough for the second-level cache.
const PATCH: usize = 1 << 17;

/// F32 values that start on a cache line.
pub(super) struct Buffer {
    values: Vec<f32>,
    start: usize,
}

impl Buffer {
    pub(super) fn zeros(len: usize) -> Result<Self> {
        let values = simd::filled(0f32, len.saturating_add(LANES))?;
        let start = values.as_ptr().addr().wrapping_neg() / size_of::<f32>() % LANES;
        Ok(Self { values, start })
    }
}

impl Deref for Buffer {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.values[self.start..][..self.values.len() - LANES]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [f32] {
        let len = self.len();
        &mut self.values[self.start..][..len]
    }
}

/// Room for `len` values and a vector more, such that neighbours fall into different cache sets.
pub(super) fn spaced(len: usize) -> usize {
    len.next_multiple_of(2 * LANES) + LANES
}

/// Some rows and columns of places.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Tile {
    pub origin: [usize; 2],
    pub size: [usize; 2],
}

/// One axis of a patch. Taps whose reads overlap share a run of them.
struct Runs {
    /// The tap that starts each run, and its length.
    runs: Vec<(usize, usize)>,
    /// Where each tap's reads start.
    offsets: Vec<usize>,
    len: usize,
}

impl Runs {
    fn new(sweep: Sweep, places: usize) -> Self {
        let step = sweep.step as isize;
        let mut taps = Vec::from_iter(0..sweep.taps);
        taps.sort_by_key(|&tap| (sweep.read(0, tap).rem_euclid(step), sweep.read(0, tap)));
        let mut axis = Self {
            runs: Vec::new(),
            offsets: vec![0; sweep.taps],
            len: 0,
        };
        for tap in taps {
            let ahead = |first| sweep.read(0, tap) - sweep.read(0, first);
            match axis.runs.last_mut() {
                Some((first, len))
                    if ahead(*first) % step == 0 && ahead(*first) / step <= *len as isize =>
                {
                    let grown = (ahead(*first) / step) as usize + places;
                    axis.len += grown - std::mem::replace(len, grown);
                }
                _ => {
                    axis.runs.push((tap, places));
                    axis.len += places;
                }
            }
            axis.offsets[tap] = axis.len - places;
        }
        axis
    }

    /// What is not padding: where each part is in the patch and in the source, and its length.
    fn parts(&self, sweep: Sweep, origin: usize) -> Vec<[usize; 3]> {
        let (mut parts, mut start) = (Vec::new(), 0);
        for &(tap, len) in &self.runs {
            let before = |end: isize| {
                ((end - sweep.read(origin, tap)).max(0) as usize)
                    .div_ceil(sweep.step)
                    .min(len)
            };
            let (first, end) = (before(0), before(sweep.source as isize));
            if first < end {
                parts.push([
                    start + first,
                    sweep.read(origin + first, tap) as usize,
                    end - first,
                ]);
            }
            start += len;
        }
        parts
    }
}

pub(super) struct Tiling {
    pub pass: Pass,
    pub tiles: Vec<Tile>,
    axes: [Runs; 2],
    /// From one channel of a patch to the next.
    plane: usize,
}

/// What a tile reads of some channels, in F32.
pub(super) struct Patch {
    pub values: Buffer,
    tile: Option<Tile>,
    parts: [Vec<[usize; 3]>; 2],
    /// Where each of the tile's places is or, in a thin pass, each vector of them.
    pub places: Vec<usize>,
}

impl Tiling {
    pub(super) fn new(pass: Pass) -> Self {
        let (places, counts) = (
            (PATCH / pass.inputs).clamp(128, 1024),
            pass.sweeps.map(|sweep| sweep.count),
        );
        let evenly = |count: usize, most: usize| count.div_ceil(count.div_ceil(most));
        let cols = evenly(counts[1], (places / counts[0]).max(64));
        let size = [evenly(counts[0], places / cols), cols];
        let tiles = simd::split(0..counts[0], size[0]).flat_map(|rows| {
            simd::split(0..counts[1], size[1]).map(move |cols| Tile {
                origin: [rows.start, cols.start],
                size: [rows.len(), cols.len()],
            })
        });
        let axes = [0, 1].map(|axis| Runs::new(pass.sweeps[axis], size[axis]));
        Self {
            pass,
            tiles: tiles.collect(),
            plane: spaced(axes[0].len * axes[1].len),
            axes,
        }
    }

    /// From one row of a tile's sums to the next.
    pub(super) fn pitch(&self, tile: Tile) -> usize {
        tile.size[1].next_multiple_of(if self.pass.is_thin() { LANES } else { 1 })
    }

    /// Room for one channel of any tile's sums.
    pub(super) fn room(&self) -> usize {
        spaced(self.tiles[0].size[0] * self.pitch(self.tiles[0]))
    }

    /// Where each term is, in a patch of so many channels.
    pub(super) fn terms(&self, channels: usize) -> Vec<usize> {
        let [down, across] = &self.axes;
        let rows = (0..channels).flat_map(|channel| {
            down.offsets
                .iter()
                .map(move |y| channel * self.plane + y * across.len)
        });
        rows.flat_map(|row| across.offsets.iter().map(move |x| row + x))
            .collect()
    }

    pub(super) fn patch(&self, channels: usize) -> Result<Patch> {
        let values = Buffer::zeros(channels.saturating_mul(self.plane))?;
        Ok(Patch {
            values,
            tile: None,
            parts: Default::default(),
            places: Vec::new(),
        })
    }

    /// `source` has whole channels.
    pub(super) fn fill<T: Float>(&self, patch: &mut Patch, tile: Tile, source: &[T]) {
        let ([down, across], pitch) = (self.pass.sweeps, self.axes[1].len);
        if patch.tile.replace(tile) != Some(tile) {
            patch.values.fill(0.0);
            patch.parts =
                [0, 1].map(|axis| self.axes[axis].parts(self.pass.sweeps[axis], tile.origin[axis]));
            let cols = (0..tile.size[1]).step_by(if self.pass.is_thin() { LANES } else { 1 });
            patch.places = (0..tile.size[0])
                .flat_map(|y| cols.clone().map(move |x| y * pitch + x))
                .collect();
        }
        let planes = patch
            .values
            .chunks_exact_mut(self.plane)
            .zip(source.chunks_exact(self.pass.source_area()));
        vectorised!(for (plane, source) in planes {
            for &[top, first_row, rows] in &patch.parts[0] {
                for &[left, first_col, cols] in &patch.parts[1] {
                    for row in 0..rows {
                        let from = (first_row + row * down.step) * across.source + first_col;
                        widen_every(
                            across.step,
                            &source[from..],
                            &mut plane[(top + row) * pitch + left..][..cols],
                        );
                    }
                }
            }
        });
    }
}

#[inline(always)]
pub(super) fn widen_every<T: Float>(step: usize, source: &[T], target: &mut [f32]) {
    /// Rows are short, and the compiler's own vector loops start only at 64 values.
    #[inline(always)]
    fn in_eights<T: Float>(step: usize, source: &[T], target: &mut [f32]) {
        let mut done = 0;
        while let (Some(eight), Some(from)) = (
            target[done..].first_chunk_mut::<8>(),
            source.get(done * step..(done + 8) * step),
        ) {
            *eight = std::array::from_fn(
                #[inline(always)]
                |lane| from[lane * step].widen(),
            );
            done += 8;
        }
        for (index, value) in target.iter_mut().enumerate().skip(done) {
            *value = source[index * step].widen();
        }
    }
    match step {
        1 => in_eights(1, source, target),
        2 => in_eights(2, source, target),
        _ => in_eights(step, source, target),
    }
}
