//! The weight's gradient on the CPU. A task has some of the weights, and goes through the whole batch.

use std::ops::Range;

use candle_core::Storage;

use super::products::{Ahead, PANEL, Scattered, Turn, WithFactors, WithPanel, WithVectors};
use super::tiling::{Buffer, Tile, Tiling, widen_every};
use crate::dispatch::simd::vector::with_vectors;
use crate::dispatch::simd::{self, vectorised};
use crate::dispatch::{Float, View, cpu_storage};
use crate::error::Result;
use crate::ops::convolution::Geometry;

/// The most channels, and the most filters, whose sums a task keeps in the cache.
const SIDE: usize = 128;

/// Some weights of one group.
#[derive(Clone)]
struct Block {
    group: usize,
    filters: Range<usize>,
    channels: Range<usize>,
}

/// In F32.
pub(in crate::ops::convolution) fn weigh<T: Float>(
    geometry: Geometry,
    image: View,
    maps: View,
) -> Result<Storage> {
    let (tiling, image, maps) = (
        Tiling::new(geometry.to_maps()),
        image.values::<T>()?,
        maps.values::<T>()?,
    );
    let (pass, threads) = (tiling.pass, tiling.pass.threads());
    let (mut filters, mut channels) = (pass.outputs.min(SIDE), pass.inputs.min(SIDE));
    while pass.groups * pass.outputs.div_ceil(filters) * pass.inputs.div_ceil(channels) < threads {
        if filters > PANEL {
            filters = filters.div_ceil(2).next_multiple_of(PANEL);
        } else if channels > 1 {
            channels = channels.div_ceil(2);
        } else {
            break;
        }
    }
    let mut blocks = Vec::new();
    for group in 0..pass.groups {
        for filters in simd::split(0..pass.outputs, filters) {
            blocks.extend(simd::split(0..pass.inputs, channels).map(|channels| Block {
                group,
                filters: filters.clone(),
                channels,
            }));
        }
    }
    let all_sums = simd::map(&blocks, threads > 1, |block| {
        sums_of(&tiling, block, &image, &maps)
    });

    let (mut result, width) = (
        simd::filled(0f32, pass.groups * pass.outputs * pass.terms())?,
        pass.width(),
    );
    for (block, sums) in blocks.iter().zip(all_sums) {
        let (sums, terms) = (sums?, block.channels.len() * pass.taps());
        for (index, filter) in block.filters.clone().enumerate() {
            let first = pass.first_weight(block.group, filter) + block.channels.start * pass.taps();
            widen_every(
                width,
                &sums[index / width * terms * width + index % width..],
                &mut result[first..][..terms],
            );
        }
    }
    Ok(cpu_storage(result))
}

/// For each [width](super::Pass::width) of the block's filters, a row of sums for each of its terms.
fn sums_of<T: Float>(tiling: &Tiling, block: &Block, image: &[T], maps: &[T]) -> Result<Buffer> {
    let (pass, room, channels) = (tiling.pass, tiling.room(), block.channels.len());
    let (width, terms, mut patch) = (
        pass.width(),
        tiling.terms(channels),
        tiling.patch(channels)?,
    );
    let mut sums = Buffer::zeros(terms.len() * block.filters.len().next_multiple_of(width))?;
    let (mut rows, mut panel) = (Buffer::zeros(room * width)?, Buffer::zeros(room * width)?);
    for &tile in &tiling.tiles {
        rows.fill(0.0);
        for group in (0..pass.batch).map(|item| item * pass.groups + block.group) {
            let first = (group * pass.inputs + block.channels.start) * pass.source_area();
            tiling.fill(
                &mut patch,
                tile,
                &image[first..][..channels * pass.source_area()],
            );
            let matrix = Scattered::new(&patch.values, &terms, &patch.places);
            for (filters, sums) in simd::split(block.filters.clone(), width)
                .zip(sums.chunks_exact_mut(terms.len() * width))
            {
                let first = (group * pass.outputs + filters.start) * pass.places();
                copy_tile(
                    tiling,
                    tile,
                    &maps[first..][..filters.len() * pass.places()],
                    &mut rows,
                );
                if pass.is_thin() {
                    with_vectors(WithVectors(WithFactors {
                        matrix,
                        factors: &rows,
                        sums,
                    }));
                } else {
                    with_vectors(Turn {
                        sides: [filters.len(), patch.places.len()],
                        source: (&rows, room),
                        target: (&mut panel, PANEL),
                    });
                    let (next, share) = (
                        group + pass.groups,
                        channels * pass.source_area() * filters.len() / block.filters.len(),
                    );
                    let start = (next * pass.inputs + block.channels.start) * pass.source_area()
                        + (filters.start - block.filters.start) / width * share;
                    let ahead = [
                        Ahead::new(tiling, image.as_ptr(), start, share),
                        Ahead::new(
                            tiling,
                            maps.as_ptr(),
                            (next * pass.outputs + filters.start) * pass.places(),
                            filters.len() * pass.places(),
                        ),
                    ];
                    with_vectors(WithPanel {
                        ahead,
                        matrix,
                        panel: &panel,
                        width: filters.len(),
                        sums,
                    });
                }
            }
        }
    }
    Ok(sums)
}

/// Copies a tile of each of some maps to a [room](Tiling::room) of its own.
fn copy_tile<T: Float>(tiling: &Tiling, tile: Tile, maps: &[T], target: &mut [f32]) {
    let (map_width, pitch, [rows, cols]) =
        (tiling.pass.sweeps[1].count, tiling.pitch(tile), tile.size);
    let (rows, cols) = if [pitch, map_width] == [cols; 2] {
        (1, rows * cols)
    } else {
        (rows, cols)
    };
    let pairs = maps
        .chunks_exact(tiling.pass.places())
        .zip(target.chunks_exact_mut(tiling.room()));
    vectorised!(for (map, target) in pairs {
        for row in 0..rows {
            widen_every(
                1,
                &map[(tile.origin[0] + row) * map_width + tile.origin[1]..],
                &mut target[row * pitch..][..cols],
            );
        }
    });
}
