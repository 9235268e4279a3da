//! Transposing on the CPU.

use candle_core::Storage;

use crate::dispatch::simd;
use crate::dispatch::{Element, View, cpu_storage};
use crate::error::Result;

/// The side of a tile. Its rows stay cached even when they all fall into one cache set.
const SIDE: usize = 8;
/// The columns that one thread takes at a time, so that it uses whole cache lines.
const BAND: usize = 64;

pub(super) fn transpose<T: Element>(rows: usize, cols: usize, source: View) -> Result<Storage> {
    let source = source.values::<T>()?;
    let mut target = simd::allocate(source.len())?;
    let Some(&filler) = source.first() else {
        return Ok(cpu_storage(target));
    };
    target.resize(source.len(), filler);
    simd::for_each_chunk(&mut target, BAND * rows, |start, chunk| {
        for (band, left) in chunk
            .chunks_mut(BAND * rows)
            .zip((start / rows..).step_by(BAND))
        {
            for (strip, top) in source.chunks(SIDE * cols).zip((0..).step_by(SIDE)) {
                copy_strip(
                    strip,
                    cols,
                    left,
                    band.chunks_exact_mut(rows).map(|line| &mut line[top..]),
                );
            }
        }
    });
    Ok(cpu_storage(target))
}

/// Writes the columns of up to `SIDE` rows, from column `left` on, to the starts of `lines`.
#[inline(always)]
fn copy_strip<'a, T: Element>(
    strip: &[T],
    cols: usize,
    left: usize,
    lines: impl ExactSizeIterator<Item = &'a mut [T]>,
) {
    if strip.len() == SIDE * cols {
        let rows: [&[T]; SIDE] =
            std::array::from_fn(|row| &strip[row * cols + left..][..lines.len()]);
        for (col, line) in lines.enumerate() {
            line[..SIDE].copy_from_slice(&rows.map(|row| row[col]));
        }
    } else {
        for (col, line) in lines.enumerate() {
            for (value, row) in line.iter_mut().zip(strip.chunks_exact(cols)) {
                *value = row[left + col];
            }
        }
    }
}
