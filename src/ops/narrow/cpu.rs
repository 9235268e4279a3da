//! Reading a narrow matrix on the CPU.

use std::marker::PhantomData;
use std::ops::Range;

use candle_core::{DType, Storage};

use super::pack::Arrangement;
use crate::dispatch::simd::vector::{LANES, Vector, VectorWork, with_vectors};
use crate::dispatch::simd::{self, vectorised};
use crate::dispatch::{Float, View, cpu_storage};
use crate::error::Result;
use crate::fp8::codec::scale_back;
use crate::ops::embedding::Embedding;
use crate::ops::indices;
use crate::ops::product::cpu::{Matrix, Panels, of_panels};
use crate::ops::product::weights::{self, AHEAD, GROUP, Weights};
use crate::ops::product::{Form, Job};

/// Evaluates `$body` with `$weights` as the [`Weights`] of a regular matrix, rounded to `$t`.
macro_rules! with_weights {
    ($stored:expr, $t:ty, $weights:ident => $body:expr) => {{
        let stored: Stored = $stored;
        match (stored.shape.is_packed != 0, !stored.picks.is_empty()) {
            (false, _) if stored.shape.blocks_per_row == 1 => with_weights!(@ ByRows::<$t>(stored, PhantomData), $weights => $body),
            (false, false) => with_weights!(@ ByBlocks::<$t, false, 0>(stored, PhantomData), $weights => $body),
            (false, true) => with_weights!(@ ByBlocks::<$t, false, 1>(stored, PhantomData), $weights => $body),
            (true, false) => with_weights!(@ ByBlocks::<$t, true, 0>(stored, PhantomData), $weights => $body),
            (true, true) if stored.shape.block_cols < GROUP => with_weights!(@ ByBlocks::<$t, true, 2>(stored, PhantomData), $weights => $body),
            (true, true) => with_weights!(@ ByBlocks::<$t, true, 1>(stored, PhantomData), $weights => $body),
        }
    }};
    (@ $value:expr, $weights:ident => $body:expr) => {{
        let $weights = &$value;
        $body
    }};
}

pub(super) fn widen<T: Float>(
    shape: &Arrangement,
    codes: View,
    scales: View,
    picks: Option<View>,
) -> Result<Storage> {
    Stored::new(shape, codes, scales, picks)?.rows::<T>(shape.rows, Some)
}

pub(super) fn look_up<T: Float>(
    shape: &Arrangement,
    op: Embedding,
    codes: View,
    scales: View,
    picks: Option<View>,
    indices: View,
) -> Result<Storage> {
    let indices = indices::on_cpu(indices)?;
    op.check(&indices)?;
    let row = |place: usize| (indices[place] != op.padding).then_some(indices[place] as usize);
    Stored::new(shape, codes, scales, picks)?.rows::<T>(indices.len(), row)
}

pub(super) fn product<T: Float>(
    job: Job,
    shape: &Arrangement,
    x: View,
    codes: View,
    scales: View,
    picks: Option<View>,
    bias: Option<View>,
) -> Result<Storage> {
    let (stored, transposed) = (
        Stored::new(shape, codes, scales, picks)?,
        job.form == Form::RightTransposed,
    );
    let (depth, values) = (
        if transposed { shape.cols } else { shape.rows },
        x.values::<T>()?,
    );
    let x = Matrix::dense(&values, values.len() / depth, depth);
    if transposed
        && shape.is_regular != 0
        && let Some(result) =
            with_weights!(stored, T, matrix => weights::product(job.widens, &x, matrix, bias))
    {
        return result;
    }
    of_panels(job, &x, &Operand { stored, transposed }, bias)
}

#[derive(Clone, Copy)]
struct Stored<'a> {
    shape: Arrangement,
    codes: &'a [u8],
    scales: &'a [f32],
    /// Empty if each block has a scale of its own.
    picks: &'a [u8],
}

#[derive(Clone, Copy)]
struct Row<'a> {
    codes: &'a [u8],
    first_block: usize,
}

impl<'a> Stored<'a> {
    fn new(
        shape: &Arrangement,
        codes: View<'a>,
        scales: View<'a>,
        picks: Option<View<'a>>,
    ) -> Result<Self> {
        Ok(Self {
            shape: *shape,
            codes: codes.onwards()?,
            scales: scales.onwards()?,
            picks: picks.map(View::onwards).transpose()?.unwrap_or_default(),
        })
    }

    #[inline(always)]
    fn row(&self, index: usize) -> Row<'a> {
        let Arrangement {
            pitch,
            block_rows,
            blocks_per_row,
            ..
        } = self.shape;
        let band = if block_rows == 1 {
            index
        } else {
            index / block_rows
        };
        Row {
            codes: &self.codes[index * pitch..][..pitch],
            first_block: band * blocks_per_row,
        }
    }

    /// A matrix of `count` rows, each the one that `index` names or else zeros.
    fn rows<T: Float>(
        &self,
        count: usize,
        index: impl Fn(usize) -> Option<usize> + Sync,
    ) -> Result<Storage> {
        let cols = self.shape.cols;
        let ([values], _) =
            simd::collect_rows(count, simd::band(cols), [cols], |places, [sink]| {
                let mut room = vec![T::zero(); cols.next_multiple_of(GROUP)];
                for place in places {
                    match index(place) {
                        Some(row) => self.widen(row..row + 1, 0, &mut room),
                        None => room.fill(T::zero()),
                    }
                    sink.copy(&room[..cols]);
                }
            })?;
        Ok(cpu_storage(values))
    }

    /// Fills `target` with whole groups of some rows, from `first_group` on.
    fn widen<T: Float>(&self, rows: Range<usize>, first_group: usize, target: &mut [T]) {
        if self.shape.is_regular != 0 {
            return with_weights!(*self, f32, weights => with_vectors(Widening { weights, rows, first_group, target }));
        }
        let Arrangement {
            block_cols,
            is_packed,
            codec,
            ..
        } = self.shape;
        let width = target.len() / rows.len();
        vectorised!(for (row, targets) in rows.zip(target.chunks_mut(width)) {
            let Row { codes, first_block } = self.row(row);
            for (col, target) in (first_group * GROUP..).zip(targets) {
                let code = match is_packed {
                    0 => codes[col],
                    _ => codes[col / GROUP * LANES + col % LANES] >> (col / LANES % 2 * 4),
                };
                let block = first_block + col / block_cols;
                let scale = self.scales[self.picks.get(block).map_or(block, |&pick| pick.into())];
                *target = scale_back(codec.decode(code), scale);
            }
        });
    }
}

struct Widening<'a, W, T> {
    weights: &'a W,
    rows: Range<usize>,
    first_group: usize,
    target: &'a mut [T],
}

impl<W: Weights, T: Float> VectorWork for Widening<'_, W, T> {
    #[inline(always)]
    fn run<V: Vector>(self) {
        let groups = self.target.len() / self.rows.len() / GROUP;
        assert!(self.first_group + groups <= self.weights.sides()[1].div_ceil(GROUP));
        for (row, targets) in self.rows.zip(self.target.chunks_mut(groups * GROUP)) {
            let row = self.weights.row(row);
            let factor = V::splat(self.weights.factor(row));
            for (group, targets) in (self.first_group..).zip(targets.as_chunks_mut::<GROUP>().0) {
                // SAFETY: the groups were just checked.
                let [first, second] = unsafe { self.weights.group::<V>(row, group) };
                let values = [first.mul(factor).to_array(), second.mul(factor).to_array()];
                for (target, &value) in targets.iter_mut().zip(values.as_flattened()) {
                    *target = T::narrow(value);
                }
            }
        }
    }
}

/// The matrix or its transpose, as the right side of a product of many rows.
struct Operand<'a> {
    stored: Stored<'a>,
    transposed: bool,
}

impl<T: Float> Panels<T> for Operand<'_> {
    fn sides(&self) -> [usize; 2] {
        let Arrangement { rows, cols, .. } = self.stored.shape;
        if self.transposed {
            [cols, rows]
        } else {
            [rows, cols]
        }
    }

    fn panel<'a>(
        &'a self,
        rows: Range<usize>,
        cols: Range<usize>,
        room: &'a mut Vec<T>,
    ) -> Matrix<'a, T> {
        let (rows, cols) = if self.transposed {
            (cols, rows)
        } else {
            (rows, cols)
        };
        let (first_group, skipped) = (cols.start / GROUP, cols.start % GROUP);
        let width = (skipped + cols.len()).next_multiple_of(GROUP);
        room.resize(rows.len() * width, T::zero());
        self.stored.widen(rows.clone(), first_group, room);
        Matrix::spaced(&room[skipped..], [rows.len(), cols.len()], width)
            .transposed_if(self.transposed)
    }
}

/// Bytes, with one scale for all of a row.
struct ByRows<'a, T>(Stored<'a>, PhantomData<T>);

impl<'a, T: Float> Weights for ByRows<'a, T> {
    /// The codes, and the scale of what they are read as.
    type Row = (&'a [u8], f32);

    fn sides(&self) -> [usize; 2] {
        [self.0.shape.rows, self.0.shape.cols]
    }

    fn are_bf16(&self) -> bool {
        T::DTYPE != DType::F16
    }

    #[inline(always)]
    fn row(&self, index: usize) -> Self::Row {
        let Row { codes, first_block } = self.0.row(index);
        (codes, self.0.scales[first_block] * self.0.shape.factor)
    }

    #[inline(always)]
    unsafe fn group<V: Vector>(&self, (codes, scale): Self::Row, index: usize) -> [V; 2] {
        // SAFETY: a row is padded to whole groups.
        let [first, second] = V::from_bytes(
            unsafe { fetched::<GROUP>(codes, index) },
            self.0.shape.shift,
        );
        match T::DTYPE {
            DType::F32 => [first, second],
            _ => [
                first.mul(V::splat(scale)).rounded::<T>(),
                second.mul(V::splat(scale)).rounded::<T>(),
            ],
        }
    }

    #[inline(always)]
    fn factor(&self, (_, scale): Self::Row) -> f32 {
        if T::DTYPE == DType::F32 { scale } else { 1.0 }
    }
}

/// A group has so many `PICKS`. With none, it lies in a block that has a scale of its own.
struct ByBlocks<'a, T, const PACKED: bool, const PICKS: usize>(Stored<'a>, PhantomData<T>);

impl<'a, T: Float, const PACKED: bool, const PICKS: usize> Weights
    for ByBlocks<'a, T, PACKED, PICKS>
{
    /// The codes, the picks, and the scales that the row's blocks or picks count from.
    type Row = (&'a [u8], &'a [u8], &'a [f32]);

    fn sides(&self) -> [usize; 2] {
        [self.0.shape.rows, self.0.shape.cols]
    }

    fn are_bf16(&self) -> bool {
        // The least MX scale is subnormal.
        let is_power_of_two = |scale: &f32| scale.to_bits() << 9 == 0 || scale.is_subnormal();
        T::DTYPE == DType::BF16
            || T::DTYPE == DType::F32 && self.0.scales.iter().all(is_power_of_two)
    }

    #[inline(always)]
    fn row(&self, index: usize) -> Self::Row {
        let Row { codes, first_block } = self.0.row(index);
        match PICKS {
            0 => (codes, &[], &self.0.scales[first_block..]),
            _ => (codes, &self.0.picks[first_block..], self.0.scales),
        }
    }

    #[inline(always)]
    unsafe fn group<V: Vector>(&self, (codes, picks, scales): Self::Row, index: usize) -> [V; 2] {
        let shape = &self.0.shape;
        // SAFETY: the blocks cover a padded row, and each pick is a place in the list.
        let scales = unsafe {
            let places = match PICKS {
                0 => [(index * GROUP) >> shape.log2_block_cols; 2],
                1 => {
                    [usize::from(
                        *picks.get_unchecked(index >> (shape.log2_block_cols - GROUP.ilog2())),
                    ); 2]
                }
                _ => [
                    usize::from(*picks.get_unchecked(2 * index)),
                    usize::from(*picks.get_unchecked(2 * index + 1)),
                ],
            };
            [
                *scales.get_unchecked(places[0]),
                *scales.get_unchecked(places[1]),
            ]
        };
        if PACKED {
            // SAFETY: a row is padded to whole groups.
            return V::from_nibbles::<T>(unsafe { fetched::<LANES>(codes, index) }, scales);
        }
        // SAFETY: as above.
        let [first, second] = V::from_bytes(unsafe { fetched::<GROUP>(codes, index) }, shape.shift);
        let scale = V::splat(scales[0]).mul(V::splat(shape.factor));
        [
            first.mul(scale).rounded::<T>(),
            second.mul(scale).rounded::<T>(),
        ]
    }
}

/// One group's `N` bytes. It also asks for those that come later.
///
/// # Safety
/// `codes` holds that group.
#[inline(always)]
unsafe fn fetched<const N: usize>(codes: &[u8], index: usize) -> &[u8; N] {
    simd::prefetch(codes.as_ptr().wrapping_add(index * N + AHEAD), 1);
    // SAFETY: the caller answers for it.
    unsafe { codes.as_chunks().0.get_unchecked(index) }
}
