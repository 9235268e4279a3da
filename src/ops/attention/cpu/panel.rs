//! The CPU's arithmetic, on panels: sixteen rows of a matrix, transposed so that each has a SIMD
//! lane. A row's maximum and sum then never cross lanes, and the other operand needs no packing.

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};

use std::f32::consts::LOG2_E;

use crate::dispatch::simd::math::{power_of_two, tanh};
use crate::dispatch::simd::vectorised;

pub(super) const LANES: usize = 16;

/// One column of a panel.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C, align(64))]
pub(super) struct Lanes(pub [f32; LANES]);

impl Lanes {
    #[inline(always)]
    fn multiply(&mut self, factors: &Self) {
        for lane in 0..LANES {
            self.0[lane] *= factors.0[lane];
        }
        // Or the compiler vectorises the caller's loop over columns instead, with slow shuffles.
        std::hint::black_box(());
    }

    #[inline(always)]
    fn add_scaled(&mut self, factor: f32, other: &Self) {
        for lane in 0..LANES {
            self.0[lane] = factor.mul_add(other.0[lane], self.0[lane]);
        }
    }
}

/// Sets `dots[i]` to the dot products of row `i` of `tile` with the rows of `panel`, or adds them to
/// it if `ADD`.
pub(super) fn dots<const ADD: bool>(dots: &mut [Lanes], tile: &[f32], panel: &[Lanes]) {
    #[inline(always)]
    fn block<const N: usize, const ADD: bool>(
        dots: &mut [Lanes; N],
        tile: &[f32],
        panel: &[Lanes],
    ) {
        let size = panel.len();
        let mut rows = [&tile[..size]; N];
        for (index, row) in rows.iter_mut().enumerate() {
            *row = &tile[index * size..][..size];
        }
        let mut sums = if ADD { *dots } else { [Lanes::default(); N] };
        for index in 0..size {
            let column = panel[index];
            for row in 0..N {
                sums[row].add_scaled(rows[row][index], &column);
            }
        }
        *dots = sums;
    }

    vectorised!({
        // Six columns and the operands fill AVX2's sixteen registers.
        let (blocks, rest) = dots.as_chunks_mut::<6>();
        let mut tile = tile;
        for dots in blocks {
            block::<6, ADD>(dots, tile, panel);
            tile = &tile[6 * panel.len()..];
        }
        for dots in rest {
            block::<1, ADD>(std::array::from_mut(dots), tile, panel);
            tile = &tile[panel.len()..];
        }
    })
}

/// Adds each row `i` of `tile`, times `weights[i]`, to the rows of `panel`, whose length is a
/// multiple of four.
pub(super) fn add_weighted(panel: &mut [Lanes], tile: &[f32], weights: &[Lanes]) {
    #[inline(always)]
    fn blocks<const N: usize>(
        columns: &mut [Lanes],
        first: usize,
        rows: std::slice::ChunksExact<f32>,
        weights: &[Lanes],
    ) {
        for (index, columns) in columns.as_chunks_mut::<N>().0.iter_mut().enumerate() {
            let mut sums = *columns;
            for (row, weights) in rows.clone().zip(weights) {
                let values = &row[first + index * N..][..N];
                for column in 0..N {
                    sums[column].add_scaled(values[column], weights);
                }
            }
            *columns = sums;
        }
    }

    let rows = tile.chunks_exact(panel.len());
    let split = panel.len() / 12 * 12;
    let (sixes, fours) = panel.split_at_mut(split);
    vectorised!({
        blocks::<6>(sixes, 0, rows.clone(), weights);
        blocks::<4>(fours, split, rows, weights);
    })
}

pub(super) fn scale(columns: &mut [Lanes], factor: f32) {
    vectorised!(for column in columns {
        column.multiply(&Lanes([factor; LANES]));
    })
}

/// Makes NaN of the scores that are not hidden, for a key whose value was not finite.
pub(super) fn spoil(scores: &mut Lanes) {
    for score in scores
        .0
        .iter_mut()
        .filter(|score| **score != f32::NEG_INFINITY)
    {
        *score = f32::NAN;
    }
}

/// The running softmax of a panel's rows.
#[derive(Clone, Copy)]
pub(super) struct OnlineSoftmax {
    pub shift: Lanes,
    total: Lanes,
}

impl OnlineSoftmax {
    /// Starting finite keeps a row that is all minus infinity from computing `inf - inf`.
    pub(super) const EMPTY: Self = Self {
        shift: Lanes([f32::MIN; LANES]),
        total: Lanes([0.0; LANES]),
    };

    /// Turns `scores` into weights of at most `2^-headroom`, which still lack the
    /// [`factor`](Self::factor), and brings the `sums` of earlier weights to the same shift.
    pub(super) fn absorb(&mut self, scores: &mut [Lanes], sums: &mut [Lanes], headroom: f32) {
        vectorised!({
            let mut shift = self.shift;
            for scores in &*scores {
                for (largest, &score) in shift.0.iter_mut().zip(&scores.0) {
                    *largest = if score > *largest { score } else { *largest };
                }
            }
            let mut decay = self.shift;
            for lane in 0..LANES {
                decay.0[lane] = power_of_two((decay.0[lane] - shift.0[lane]) * LOG2_E);
            }
            let mut total = Lanes::default();
            for scores in scores {
                for lane in 0..LANES {
                    let below = scores.0[lane] - shift.0[lane];
                    scores.0[lane] = power_of_two(below.mul_add(LOG2_E, -headroom));
                    total.0[lane] += scores.0[lane];
                }
            }
            for sums in sums {
                sums.multiply(&decay);
            }
            for lane in 0..LANES {
                total.0[lane] += self.total.0[lane] * decay.0[lane];
            }
            *self = Self { shift, total };
        })
    }

    /// What makes the weights of a row sum to one, or zero if it saw no key.
    pub(super) fn factor(&self, lane: usize) -> f32 {
        match self.total.0[lane] {
            0.0 => 0.0,
            total => total.recip(),
        }
    }
}

/// Turns `scores` into weights, and the gradients of the weights into those of the scores.
///
/// `saved` has each column's shift and factor, and `dots` its dot product of output and gradient.
/// A hidden score gives zeros, whatever those hold.
pub(super) fn softmax_backward(
    scores: &mut [Lanes],
    grads: &mut [Lanes],
    saved: &[[f32; 2]],
    dots: &[f32],
) {
    vectorised!({
        for ((scores, grads), (&[shift, factor], dot)) in
            scores.iter_mut().zip(grads).zip(saved.iter().zip(dots))
        {
            let (mut weights, mut products) = (*scores, *grads);
            for lane in 0..LANES {
                let is_hidden = weights.0[lane] == f32::NEG_INFINITY;
                let weight = power_of_two((weights.0[lane] - shift) * LOG2_E) * factor;
                let product = weight * (products.0[lane] - dot);
                weights.0[lane] = if is_hidden { 0.0 } else { weight };
                products.0[lane] = if is_hidden { 0.0 } else { product };
            }
            (*scores, *grads) = (weights, products);
            std::hint::black_box(());
        }
    })
}

/// Replaces each score by the tanh of it times `factor`, and writes the slopes if there is room.
pub(super) fn cap(scores: &mut [Lanes], factor: f32, slopes: &mut [Lanes]) {
    vectorised!({
        for score in cast_slice_mut::<_, f32>(scores) {
            *score = tanh(*score * factor);
        }
        for (slope, capped) in cast_slice_mut::<_, f32>(slopes)
            .iter_mut()
            .zip(cast_slice::<_, f32>(scores))
        {
            // That of a hidden score must not be NaN.
            *slope = capped.mul_add(-capped, 1.0).max(0.0);
        }
    })
}

pub(super) fn multiply(columns: &mut [Lanes], factors: &[Lanes]) {
    vectorised!(for (column, factors) in columns.iter_mut().zip(factors) {
        column.multiply(factors);
    })
}
