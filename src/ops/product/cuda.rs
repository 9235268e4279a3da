//! Products on a GPU.

use std::marker::PhantomData;
use std::ops::Range;

use candle_core::{CudaDevice, Storage};
use cudarc::driver::CudaSlice;
use cudarc::driver::sys::CUdeviceptr;

use super::{Form, Job, MatrixLayout};
use crate::dispatch::gpu;
use crate::dispatch::{Float, View};
use crate::error::Result;
use crate::runtime::{self, blas};

pub(in crate::ops) struct Matrix<'a, T> {
    address: CUdeviceptr,
    pub layout: MatrixLayout,
    _copy: Option<CudaSlice<T>>,
    memory: PhantomData<&'a [T]>,
}

impl<'a, T: Float> Matrix<'a, T> {
    /// A tensor with its leading axes joined. It is copied only if it must be.
    pub(in crate::ops) fn of(view: View<'a>) -> Result<Self> {
        if let Some(layout) = MatrixLayout::of(view.layout()) {
            return Ok(Self::at(view.address::<T>()?, layout));
        }
        let MatrixLayout { rows, cols, .. } = MatrixLayout::contiguous(view.dims());
        Ok(Self::owning(view.gpu_copy()?, rows, cols))
    }

    pub(in crate::ops) fn owning(values: CudaSlice<T>, rows: usize, cols: usize) -> Self {
        let Matrix {
            address, layout, ..
        } = Matrix::dense(&values, rows, cols);
        Self {
            _copy: Some(values),
            ..Self::at(address, layout)
        }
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

    fn transposed_if(mut self, transposed: bool) -> Self {
        if transposed {
            self.layout = self.layout.transposed();
        }
        self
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

pub(super) fn of_views<T: Float>(
    device: &CudaDevice,
    job: Job,
    a: View,
    b: View,
    bias: Option<View>,
) -> Result<Storage> {
    let a = Matrix::<T>::of(a)?.transposed_if(job.form == Form::LeftTransposed);
    let b = Matrix::<T>::of(b)?.transposed_if(job.form == Form::RightTransposed);
    match job.widens {
        true => product::<T, f32>(device, job.output, &a, &b, bias),
        false => product::<T, T>(device, job.output, &a, &b, bias),
    }
}

/// The product is added to rows of the bias, so the result is rounded once.
fn product<T: Float, Out: Float>(
    device: &CudaDevice,
    output: Option<Storage>,
    a: &Matrix<T>,
    b: &Matrix<T>,
    bias: Option<View>,
) -> Result<Storage> {
    let (rows, cols) = (a.layout.rows, b.layout.cols);
    let accumulates = output.is_some() || bias.is_some();
    let result = match (output, bias) {
        (Some(output), _) => output,
        (None, Some(bias)) => {
            let repeated = bias.layout().broadcast_as((rows, cols))?;
            let values = gpu::gathered::<Out>(device, gpu::as_cuda(bias.storage())?, &repeated)?;
            gpu::storage(values, device)
        }
        (None, None) => gpu::storage(runtime::alloc::<Out>(device, rows * cols)?, device),
    };
    let sums = Matrix::<Out>::dense(gpu::as_cuda(&result)?.as_cuda_slice()?, rows, cols);
    product_into(device, &sums, accumulates, a, b)?;
    Ok(result)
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
