//! Cutting tensors into the blocks of tasks, and moving rows into and out of panels.

use std::ops::Range;

use super::panel::{LANES, Lanes};
use crate::dispatch::simd::{split, vectorised};
use crate::dispatch::{self, Float, View};
use crate::error::Result;
use crate::ops::attention::problem::Problem;

/// The rows that a task owns.
pub(super) const BLOCK: usize = 8 * LANES;
/// Below this many multiplications, waking other threads costs more than they save.
const PARALLEL_FROM: usize = 1 << 21;

#[derive(Clone, Copy)]
pub(super) struct Head {
    pub batch: usize,
    pub index: usize,
}

impl Head {
    /// The key and value head of this query head.
    pub(super) fn shared_by(self, group: usize) -> Self {
        let index = self.index / group;
        Self { index, ..self }
    }
}

/// An input, by head and position.
pub(super) struct Rows<'a, T: Float> {
    rows: dispatch::Rows<'a, T>,
    size: usize,
}

impl<'a, T: Float> Rows<'a, T> {
    pub(super) fn new(input: View<'a>) -> Result<Self> {
        let rows = input.rows()?;
        Ok(Self {
            size: rows.width(),
            rows,
        })
    }

    #[inline(always)]
    pub(super) fn row(&self, head: Head, position: usize) -> &[T] {
        self.rows.at([head.batch, head.index, position])
    }

    /// Some rows, widened and side by side.
    pub(super) fn tile<'b>(
        &self,
        head: Head,
        rows: Range<usize>,
        buffer: &'b mut Vec<f32>,
    ) -> &'b mut [f32] {
        buffer.resize(rows.len() * self.size, 0.0);
        vectorised!(
            for (target, row) in buffer.chunks_exact_mut(self.size).zip(rows) {
                for (target, value) in target.iter_mut().zip(self.row(head, row)) {
                    *target = value.widen();
                }
            }
        );
        buffer
    }

    /// Some rows as panels, the last one filled up with zeros.
    pub(super) fn panels(&self, head: Head, rows: Range<usize>) -> Vec<Lanes> {
        let mut panels = vec![Lanes::default(); rows.len().div_ceil(LANES) * self.size];
        for (index, row) in rows.enumerate() {
            let columns = &mut panels[index / LANES * self.size..];
            for (column, value) in columns.iter_mut().zip(self.row(head, row)) {
                column.0[index % LANES] = value.widen();
            }
        }
        panels
    }
}

/// A product cannot skip a row whose weight is zero, and zero times NaN or infinity is NaN. So this
/// replaces those by zeros in rows of `size`, and tells which rows had any.
pub(super) fn make_finite(tile: &mut [f32], size: usize) -> Vec<usize> {
    let is_finite =
        |values: &[f32]| vectorised!(values.iter().fold(true, |all, x| all & x.is_finite()));
    if is_finite(tile) {
        return Vec::new();
    }
    let rows = tile.chunks_exact_mut(size).enumerate();
    rows.filter(|(_, row)| !is_finite(row))
        .map(|(index, row)| {
            row.iter_mut()
                .filter(|x| !x.is_finite())
                .for_each(|x| *x = 0.0);
            index
        })
        .collect()
}

/// A mean of finite values, which rounding must not carry beyond `T`.
#[inline(always)]
pub(in crate::ops::attention) fn mean_of<T: Float>(sum: f32, factor: f32) -> f32 {
    match sum * factor {
        mean if mean.abs() > T::LARGEST && sum.is_finite() => T::LARGEST.copysign(mean),
        mean => mean,
    }
}

/// Writes `value(row, element)` for each element of the rows of `panels`.
pub(super) fn store<T: Float>(
    target: &mut [T],
    panels: &[Lanes],
    size: usize,
    value: impl Fn(usize, f32) -> f32,
) {
    vectorised!(
        for (row, target) in target.chunks_exact_mut(size).enumerate() {
            for (target, column) in target.iter_mut().zip(&panels[row / LANES * size..]) {
                *target = T::narrow(value(row, column.0[row % LANES]));
            }
        }
    )
}

/// The rows of one task.
pub(super) struct Block {
    pub head: Head,
    pub rows: Range<usize>,
}

impl Block {
    /// Each panel's rows, and its place among the block's columns.
    pub(super) fn panels(&self, size: usize) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        split(self.rows.clone(), LANES)
            .zip((0..).map(move |index| index * size..(index + 1) * size))
    }
}

/// The blocks of `heads` heads of `length` rows, in the order of a contiguous tensor.
pub(super) fn blocks(
    problem: &Problem,
    heads: usize,
    length: usize,
) -> impl Iterator<Item = Block> {
    (0..problem.batch * heads).flat_map(move |matrix| {
        let head = Head {
            batch: matrix / heads,
            index: matrix % heads,
        };
        split(0..length, BLOCK).map(move |rows| Block { head, rows })
    })
}

/// Splits off the part of an output that has `len` values, or nothing if the output is not wanted.
pub(super) fn take<'a, T>(output: &mut &'a mut [T], len: usize) -> &'a mut [T] {
    output.split_off_mut(..len).unwrap_or_default()
}

pub(super) fn is_worth_threads(problem: &Problem) -> bool {
    let rows = problem.batch * problem.heads * problem.queries.next_multiple_of(LANES);
    rows.saturating_mul(problem.keys * problem.head_size) >= PARALLEL_FROM
}

/// The part of `tile` that is also in `wanted`, if there is any.
pub(super) fn overlap(tile: &Range<usize>, wanted: Range<usize>) -> Option<Range<usize>> {
    Some(tile.start.max(wanted.start)..tile.end.min(wanted.end)).filter(|part| !part.is_empty())
}
