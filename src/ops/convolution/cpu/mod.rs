//! Convolutions on the CPU, straight from the channels as they lie.
//!
//! Vectors run along the outputs or, in a thin pass, along the places. One thread finds the whole of
//! each sum, in an order that depends on the shapes alone.

mod products;
mod tiling;
mod weights;

use std::ops::Range;

use candle_core::Storage;

use super::{Pass, Passes};
use crate::dispatch::simd::vector::with_vectors;
use crate::dispatch::simd::{self, vectorised};
use crate::dispatch::{Float, View, cpu_storage};
use crate::error::Result;
use products::{Ahead, PANEL, Scattered, Turn, WithFactors, WithPanel};
use tiling::{Buffer, Tile, Tiling};
pub(super) use weights::weigh;

/// Below this many multiplications, waking other threads costs more than they save.
const PARALLEL_FROM: usize = 1 << 18;

impl Pass {
    /// The outputs that are summed side by side.
    fn width(&self) -> usize {
        if self.is_thin() { 1 } else { PANEL }
    }

    fn threads(&self) -> usize {
        let products =
            (self.batch * self.groups * self.outputs * self.places()).saturating_mul(self.terms());
        if products >= PARALLEL_FROM {
            simd::threads()
        } else {
            1
        }
    }
}

pub(super) fn convolve<T: Float>(
    passes: Passes,
    widens: bool,
    source: View,
    weight: View,
    bias: Option<View>,
) -> Result<Storage> {
    let (source, weight, bias) = (
        source.values::<T>()?,
        weight.values::<T>()?,
        bias.map(View::values::<f32>).transpose()?,
    );
    match widens {
        true => run_all::<T, f32>(passes, &source, &weight, bias.as_deref()),
        false => run_all::<T, T>(passes, &source, &weight, bias.as_deref()),
    }
}

fn run_all<T: Float, Out: Float>(
    passes: Passes,
    source: &[T],
    weight: &[T],
    bias: Option<&[f32]>,
) -> Result<Storage> {
    let len = passes.target_len();
    let mut values = simd::allocate::<Out>(len)?;
    let target = Target {
        first: values.as_mut_ptr(),
        len,
        bias,
    };
    for pass in passes.all() {
        run(&Tiling::new(pass), source, &panels(pass, weight)?, &target)?;
    }
    // SAFETY: the passes of a geometry fill its target.
    unsafe { values.set_len(len) };
    Ok(cpu_storage(values))
}

/// For each group and each [`Pass::width`] of its outputs, a row of weights for each term.
fn panels<T: Float>(pass: Pass, weight: &[T]) -> Result<Buffer> {
    let (offsets, width) = (pass.weights(), pass.width());
    let (per_group, len) = (pass.outputs.div_ceil(width), offsets.len() * width);
    let mut panels = Buffer::zeros(pass.groups * per_group * len)?;
    simd::for_each_chunk(&mut panels, len, |start, chunk| {
        for (panel, index) in chunk.chunks_exact_mut(len).zip(start / len..) {
            let outputs = (index % per_group * width..pass.outputs).take(width);
            let firsts =
                Vec::from_iter(outputs.map(|output| pass.first_weight(index / per_group, output)));
            for (row, offset) in panel.chunks_exact_mut(width).zip(&offsets) {
                for (value, first) in row.iter_mut().zip(&firsts) {
                    *value = weight[first + offset].widen();
                }
            }
        }
    });
    Ok(panels)
}

fn run<T: Float, Out: Float>(
    tiling: &Tiling,
    source: &[T],
    panels: &[f32],
    target: &Target<Out>,
) -> Result<()> {
    let (pass, tiles, room) = (tiling.pass, &tiling.tiles, tiling.room());
    let (width, threads, terms) = (pass.width(), pass.threads(), tiling.terms(pass.inputs));
    let (per_group, patches) = (
        pass.outputs.div_ceil(width),
        pass.batch * pass.groups * tiles.len(),
    );
    // A job is one panel with one patch. A task's neighbouring jobs share theirs.
    let task = |jobs: Range<usize>| {
        let mut patch = tiling.patch(pass.inputs)?;
        let (mut sums, mut turned) = (Buffer::zeros(room * width)?, Buffer::zeros(room * width)?);
        for job in jobs.clone() {
            let (block, tile, panel) = (
                job / per_group / tiles.len(),
                tiles[job / per_group % tiles.len()],
                job % per_group,
            );
            if panel == 0 || job == jobs.start {
                let len = pass.inputs * pass.source_area();
                tiling.fill(&mut patch, tile, &source[block * len..][..len]);
            }
            let (matrix, len) = (
                Scattered::new(&patch.values, &patch.places, &terms),
                terms.len() * width,
            );
            let factors = &panels[(block % pass.groups * per_group + panel) * len..][..len];
            let outputs = panel * width..pass.outputs.min((panel + 1) * width);
            if pass.is_thin() {
                with_vectors(WithFactors {
                    matrix,
                    factors,
                    sums: &mut turned,
                });
            } else {
                sums.fill(0.0);
                let (share, area) = (
                    pass.inputs * pass.source_area() / per_group,
                    pass.target_area(),
                );
                let ahead = [
                    Ahead::new(tiling, source.as_ptr(), (job + per_group) * share, share),
                    Ahead::new(
                        tiling,
                        target.first,
                        (block * pass.outputs + outputs.start) * area,
                        outputs.len() * area,
                    ),
                ];
                with_vectors(WithPanel {
                    matrix,
                    panel: factors,
                    width: outputs.len(),
                    sums: &mut sums,
                    ahead,
                });
                with_vectors(Turn {
                    sides: [patch.places.len(), outputs.len()],
                    source: (&sums, PANEL),
                    target: (&mut turned, room),
                });
            }
            for (output, sums) in outputs.zip(turned.chunks_exact(room)) {
                // SAFETY: no other job has this output and this tile.
                unsafe { target.write(tiling, block * pass.outputs + output, tile, sums) };
            }
        }
        Ok(())
    };
    // With spare tasks, a thread that is held up does not hold up the rest.
    let jobs = patches * per_group;
    let tasks = simd::split(
        0..jobs,
        jobs.div_ceil(if threads > 1 { 8 * threads } else { 1 }),
    );
    simd::map(tasks, threads > 1, task).into_iter().collect()
}

/// An output that all threads write, each to places of its own.
struct Target<'a, Out> {
    first: *mut Out,
    len: usize,
    bias: Option<&'a [f32]>,
}

// SAFETY: `write` makes its callers keep apart.
unsafe impl<Out: Send> Sync for Target<'_, Out> {}

impl<Out: Float> Target<'_, Out> {
    /// # Safety
    /// No other thread writes this tile of this channel, which is counted over the whole batch.
    unsafe fn write(&self, tiling: &Tiling, channel: usize, tile: Tile, sums: &[f32]) {
        let [down, across] = tiling.pass.sweeps;
        let bias = self.bias.map_or(0.0, |bias| bias[channel % bias.len()]);
        let ([rows, cols], pitch) = (tile.size, tiling.pitch(tile));
        let is_one_run = pitch == across.target && cols == pitch && down.place_step == 1;
        let (rows, cols) = if is_one_run {
            (1, rows * cols)
        } else {
            (rows, cols)
        };
        vectorised!(for row in 0..rows {
            let start = (channel * down.target + down.place(tile.origin[0] + row)) * across.target
                + across.place(tile.origin[1]);
            let step = if is_one_run { 1 } else { across.place_step };
            assert!(start + (cols - 1) * step < self.len);
            let (first, sums) = (self.first.wrapping_add(start), &sums[row * pitch..][..cols]);
            for (col, sum) in sums.iter().enumerate() {
                // SAFETY: the assertion keeps it within the output, and the caller answers for the rest.
                unsafe {
                    first
                        .add(if step == 1 { col } else { col * step })
                        .write(Out::narrow(sum + bias))
                };
            }
        });
    }
}
