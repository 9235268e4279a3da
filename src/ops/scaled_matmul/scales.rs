//! From our scales, one per block of any shape, to the tables that cuBLASLt reads.

use cudarc::driver::DeviceRepr;

use crate::fp8::Quantized;
use crate::runtime::blas::lt::ScaleMode;

/// The side of cuBLASLt's blocks.
const SIDE: usize = 128;

/// How an operand's stack of matrices is cut into blocks. `Blocks` in `matmul.cu`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Blocks {
    /// Of the whole stack.
    pub rows: usize,
    pub cols: usize,
    /// No block crosses from one matrix into the next.
    matrix_rows: usize,
    block_rows: usize,
    block_cols: usize,
}

const _: () = assert!(size_of::<Blocks>() == 40);

// SAFETY: it is `repr(C)` and plain data.
unsafe impl DeviceRepr for Blocks {}

impl Blocks {
    /// The operand must have an axis, and elements.
    pub(super) fn of(operand: &Quantized) -> Self {
        let mut dims = operand.codes().dims().iter().rev().copied();
        let (cols, matrix_rows) = (dims.next().unwrap_or(1), dims.next().unwrap_or(1));
        let rows = operand.codes().elem_count() / cols;
        let (matrix_rows, (block_rows, block_cols)) = match operand.scale_inv().elem_count() {
            1 => (rows, (rows, cols)),
            _ => (matrix_rows, operand.block()),
        };
        Self {
            rows,
            cols,
            matrix_rows,
            block_rows: block_rows.min(matrix_rows),
            block_cols: block_cols.min(cols),
        }
    }

    fn has_whole_rows(&self) -> bool {
        self.block_cols == self.cols
    }

    fn is_one_block(&self) -> bool {
        self.has_whole_rows() && self.block_rows == self.rows
    }

    fn fits_vectors(&self) -> bool {
        self.has_whole_rows() || self.block_cols.is_multiple_of(SIDE)
    }
}

/// The coarsest modes that can hold the scales of `w` and `x`, in that order.
///
/// A scale that covers more than a mode's block is repeated. `x` never gets square blocks, since
/// only one operand may have them.
pub(super) fn modes(w: &Blocks, x: &Blocks) -> Option<[ScaleMode; 2]> {
    if w.is_one_block() && x.is_one_block() {
        Some([ScaleMode::Scalar; 2])
    } else if w.has_whole_rows() && x.has_whole_rows() {
        Some([ScaleMode::OuterVector; 2])
    } else if !(w.fits_vectors() && x.fits_vectors()) {
        None
    } else if w.block_rows.is_multiple_of(SIDE) {
        Some([ScaleMode::Block128x128, ScaleMode::Vector128])
    } else {
        Some([ScaleMode::Vector128; 2])
    }
}

/// The layout of one mode's scales. `Table` in `matmul.cu`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Table {
    /// The scales along the outer axis, each for `line_rows` rows.
    lines: usize,
    /// The scales along the inner axis, each for 128 columns unless there is only one.
    depth: usize,
    line_rows: usize,
    line_stride: usize,
    depth_stride: usize,
}

const _: () = assert!(size_of::<Table>() == 40);

// SAFETY: it is `repr(C)` and plain data.
unsafe impl DeviceRepr for Table {}

impl Table {
    /// For an operand of `rows` by `cols` after padding, as the cuBLAS manual gives it under
    /// "Scaling factors layouts".
    pub(super) fn new(mode: ScaleMode, rows: usize, cols: usize) -> Self {
        let line_by_line = |lines, depth, line_rows| Self {
            lines,
            depth,
            line_rows,
            line_stride: depth,
            depth_stride: 1,
        };
        let depth = cols.div_ceil(SIDE);
        match mode {
            ScaleMode::Scalar => line_by_line(1, 1, rows),
            ScaleMode::OuterVector => line_by_line(rows, 1, 1),
            ScaleMode::Block128x128 => {
                line_by_line(rows.div_ceil(SIDE), depth.next_multiple_of(4), SIDE)
            }
            ScaleMode::Vector128 => Self {
                line_stride: 1,
                depth_stride: rows,
                ..line_by_line(rows, depth, 1)
            },
        }
    }

    pub(super) fn len(&self) -> usize {
        self.lines * self.depth
    }

    /// Whether the operand's own `count` scales already are this table.
    pub(super) fn equals(&self, blocks: &Blocks, count: usize) -> bool {
        let same_columns = self.depth == 1 || (self.depth_stride == 1 && blocks.block_cols == SIDE);
        count == self.len() && blocks.block_rows == self.line_rows && same_columns
    }
}
