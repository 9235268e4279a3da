//! Matrix products that sum in F32, for the ops that are built on them.

#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
mod amx;
#[cfg(target_arch = "x86_64")]
mod bf16;
pub(super) mod cpu;
#[cfg(feature = "cuda")]
pub(super) mod cuda;
mod few_rows;
pub(super) mod weights;

use std::ops::Range;

use candle_core::{DType, Layout, Storage, Tensor};

use crate::dispatch::{kernel, merged_axes};
use crate::error::Result;

/// The products of a linear layer. Each operand has its leading axes joined.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    /// `a b`
    Plain,
    /// `aᵀ b`
    LeftTransposed,
    /// `a bᵀ`
    RightTransposed,
}

/// What a product is added to, in the result's dtype.
pub(super) enum Addend<'a> {
    /// The same row for each of the result's, or else nothing.
    Bias(Option<&'a Tensor>),
    /// Another op's output, which becomes the result.
    Output(Storage),
}

impl Form {
    /// The operands share a dtype, and `dtype` is that or F32.
    pub(super) fn product(self, [a, b]: [&Tensor; 2], dtype: DType) -> Result<Storage> {
        self.product_plus([a, b], Addend::Bias(None), dtype)
    }

    /// As [`product`](Self::product), with one rounding.
    pub(super) fn product_plus(
        self,
        [a, b]: [&Tensor; 2],
        addend: Addend,
        dtype: DType,
    ) -> Result<Storage> {
        let (bias, output) = match addend {
            Addend::Bias(bias) => (bias, None),
            Addend::Output(output) => (None, Some(output)),
        };
        let job = Job {
            form: self,
            output,
            widens: dtype != a.dtype(),
        };
        kernel!("matrix product", with_narrow_float, of_views(job; a, b, bias))
    }
}

pub(super) struct Job {
    pub form: Form,
    pub output: Option<Storage>,
    /// Whether 16-bit operands have an F32 result.
    pub widens: bool,
}

/// A matrix whose rows, or whose columns, are dense.
#[derive(Clone, Copy, Debug)]
pub(super) struct MatrixLayout {
    pub rows: usize,
    pub cols: usize,
    /// The distance between rows, or between columns if it lies `by_columns`.
    pitch: usize,
    by_columns: bool,
}

impl MatrixLayout {
    pub(super) fn dense(rows: usize, cols: usize) -> Self {
        Self {
            rows,
            cols,
            pitch: cols,
            by_columns: false,
        }
    }

    /// That of a contiguous tensor, with its leading axes joined.
    fn contiguous(dims: &[usize]) -> Self {
        let (&cols, leading) = dims.split_last().unwrap_or((&1, &[]));
        Self::dense(leading.iter().product(), cols)
    }

    /// A view with its leading axes joined, if a product can read that in place.
    fn of(layout: &Layout) -> Option<Self> {
        let dense = Self::contiguous(layout.dims());
        if layout.is_contiguous() || dense.rows * dense.cols == 0 {
            return Some(dense);
        }
        let last = layout.dims().len() - 1;
        let leading = Layout::new(
            layout.dims()[..last].into(),
            layout.stride()[..last].into(),
            0,
        );
        let ([(_, down)], across) = (&merged_axes(&leading)[..], layout.stride()[last]) else {
            return None;
        };
        let (pitch, by_columns) = match (*down, across) {
            (down, 1) if down >= dense.cols => (down, false),
            (1, across) if across >= dense.rows => (across, true),
            _ => return None,
        };
        Some(Self {
            pitch,
            by_columns,
            ..dense
        })
    }

    /// Whether its product with `b` lies as a linear layer's does, and has terms.
    fn is_input_to(&self, b: &Self) -> bool {
        !self.by_columns && b.by_columns && self.rows * b.rows * b.cols > 0
    }

    fn transposed(self) -> Self {
        Self {
            rows: self.cols,
            cols: self.rows,
            by_columns: !self.by_columns,
            ..self
        }
    }

    /// From row to row, and from column to column.
    fn strides(&self) -> [usize; 2] {
        if self.by_columns {
            [1, self.pitch]
        } else {
            [self.pitch, 1]
        }
    }

    /// Where some rows start, and their layout.
    fn narrowed(self, rows: Range<usize>) -> (usize, Self) {
        let part = Self {
            rows: rows.len(),
            ..self
        };
        (rows.start * self.strides()[0], part)
    }
}
