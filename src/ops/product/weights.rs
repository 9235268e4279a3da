//! The weights of a linear layer on the CPU, as the products that widen them in registers see them.

use candle_core::{DType, Storage};

use super::cpu::Matrix;
use super::few_rows;
use crate::dispatch::simd::prefetch;
use crate::dispatch::simd::vector::{LANES, Vector};
use crate::dispatch::{Float, View};
use crate::error::Result;

/// The weights of a row that are read at once.
pub(in crate::ops) const GROUP: usize = 2 * LANES;
/// How many bytes ahead of its use a weight is fetched.
pub(in crate::ops) const AHEAD: usize = 1024;

/// `x wᵀ + bias`, unless a general product would be faster. `x` lies by rows, and nothing is empty.
/// The result is F32 if it `widens`.
pub(in crate::ops) fn product<T: Float>(
    widens: bool,
    x: &Matrix<T>,
    weights: &impl Weights,
    bias: Option<View>,
) -> Option<Result<Storage>> {
    if x.layout.rows <= few_rows::MAX_ROWS {
        return Some(few_rows::product(widens, x, weights, bias));
    }
    #[cfg(all(target_arch = "x86_64", target_os = "linux"))]
    if T::DTYPE != DType::F16 && weights.are_bf16() {
        return Some(super::amx::Amx::find()?.product(widens, x, weights, bias));
    }
    None
}

/// A matrix, however it is stored.
pub(in crate::ops) trait Weights: Sync {
    type Row: Copy;

    /// The rows and the columns.
    fn sides(&self) -> [usize; 2];

    /// Whether a BF16 holds every value of every group.
    #[cfg_attr(
        not(all(target_arch = "x86_64", target_os = "linux")),
        expect(dead_code)
    )]
    fn are_bf16(&self) -> bool;

    fn row(&self, index: usize) -> Self::Row;

    /// A group of a row, less its [`factor`](Self::factor). Past the last column it holds zeros.
    ///
    /// # Safety
    /// The group starts within the row.
    unsafe fn group<V: Vector>(&self, row: Self::Row, index: usize) -> [V; 2];

    #[inline(always)]
    fn factor(&self, _row: Self::Row) -> f32 {
        1.0
    }
}

/// The matrix lies by rows.
impl<'a, T: Float> Weights for &'a Matrix<'_, T> {
    type Row = &'a [T];

    fn sides(&self) -> [usize; 2] {
        [self.layout.rows, self.layout.cols]
    }

    fn are_bf16(&self) -> bool {
        T::DTYPE == DType::BF16
    }

    #[inline(always)]
    fn row(&self, index: usize) -> &'a [T] {
        self.line(index)
    }

    #[inline(always)]
    unsafe fn group<V: Vector>(&self, row: &[T], index: usize) -> [V; 2] {
        let rest = &row[index * GROUP..];
        prefetch(rest.as_ptr().wrapping_byte_add(AHEAD), GROUP);
        match rest.first_chunk::<GROUP>() {
            Some(whole) => [V::load_padded(whole), V::load_padded(&whole[LANES..])],
            None => [
                V::load_padded(rest),
                V::load_padded(&rest[rest.len().min(LANES)..]),
            ],
        }
    }
}
