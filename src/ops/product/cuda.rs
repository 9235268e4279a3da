//! Products on a GPU.

use std::marker::PhantomData;
use std::ops::Range;

use candle_core::CudaDevice;
use cudarc::driver::CudaSlice;
use cudarc::driver::sys::CUdeviceptr;

use super::MatrixLayout;
use crate::dispatch::gpu::{self, Rows};
use crate::dispatch::{Float, View};
use crate::error::Result;
use crate::runtime::blas;

pub(in crate::ops) struct Matrix<'a, T> {
    address: CUdeviceptr,
    pub layout: MatrixLayout,
    _copy: Option<Rows<T>>,
    memory: PhantomData<&'a [T]>,
}

impl<'a, T: Float> Matrix<'a, T> {
    /// A tensor with its leading axes joined. It is copied only if it must be.
    pub(in crate::ops) fn of(view: View<'a>) -> Result<Self> {
        if let Some(layout) = MatrixLayout::of(view.layout()) {
            return Ok(Self::at(view.address::<T>()?, layout));
        }
        let copy = view.gpu_rows_copied()?;
        let matrix = Self::at(copy.address(), MatrixLayout::contiguous(view.dims()));
        Ok(Self {
            _copy: Some(copy),
            ..matrix
        })
    }

    /// The first elements of `values`.
    pub(in crate::ops) fn dense(values: &'a CudaSlice<T>, rows: usize, cols: usize) -> Self {
        assert!(rows * cols <= values.len());
        Self::at(gpu::or_null(Some(values)), MatrixLayout::dense(rows, cols))
    }

    fn at(address: CUdeviceptr, layout: MatrixLayout) -> Self {
        Self {
            address,
            layout,
            _copy: None,
            memory: PhantomData,
        }
    }

    pub(in crate::ops) fn t(&self) -> Matrix<'_, T> {
        Matrix::at(self.address, self.layout.transposed())
    }

    pub(in crate::ops) fn rows(&self, rows: Range<usize>) -> Matrix<'_, T> {
        assert!(rows.end <= self.layout.rows);
        let (start, layout) = self.layout.narrowed(rows);
        Matrix::at(
            self.address + (start * size_of::<T>()) as CUdeviceptr,
            layout,
        )
    }

    fn described(&self) -> blas::Matrix {
        let MatrixLayout {
            rows,
            cols,
            pitch,
            by_columns,
        } = self.layout;
        blas::Matrix {
            address: self.address,
            dtype: T::DTYPE,
            rows,
            cols,
            pitch,
            by_columns,
        }
    }
}

/// `result = a b`, or `result += a b`. The result is [dense](Matrix::dense), of `T` or of `f32`.
pub(in crate::ops) fn product_into<T: Float, Out: Float>(
    device: &CudaDevice,
    result: &Matrix<Out>,
    accumulate: bool,
    a: &Matrix<T>,
    b: &Matrix<T>,
) -> Result<()> {
    let [a, b, c] = [a.described(), b.described(), result.described()];
    assert_eq!([a.rows, a.cols, b.cols], [c.rows, b.rows, c.cols]);
    // SAFETY: a `Matrix` holds every element of its layout, and memory is freed in stream order.
    unsafe { blas::gemm(device, [a, b, c], accumulate) }
}
