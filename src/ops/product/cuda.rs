//! Products on a GPU.

use std::marker::PhantomData;
use std::ops::Range;

use candle_core::{CudaDevice, Storage};
use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaSlice, DeviceRepr};

use super::{Form, Job, MatrixLayout};
use crate::dispatch::gpu;
use crate::dispatch::{Float, View};
use crate::error::Result;
use crate::runtime::{self, Grid, Module, blas, module};

static MODULE: Module = module!("few_rows");

/// `PIECE` in `few_rows.cuh`: the columns that a thread widens at once.
pub(in crate::ops) const PIECE: usize = 8;
/// `MAX_ROWS` in `few_rows.cuh`.
pub(in crate::ops) const MAX_ROWS: usize = 8;
/// From here on, cuBLAS's tensor cores should beat that kernel on 16-bit weights.
const MAX_PLAIN_ROWS: usize = 4;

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

    /// As [`of`](Self::of), but by rows and [in pieces](Self::is_in_pieces), given that its width allows that.
    pub(in crate::ops) fn in_pieces(view: View<'a>) -> Result<Self> {
        match Self::of(view)? {
            matrix if matrix.is_in_pieces() && !matrix.layout.by_columns => Ok(matrix),
            Self { layout, .. } => Ok(Self::owning(view.gpu_copy()?, layout.rows, layout.cols)),
        }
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

    pub(in crate::ops) fn transposed_if(mut self, transposed: bool) -> Self {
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

    pub(in crate::ops) fn columns(&self, cols: Range<usize>) -> Matrix<'_, T> {
        let turned = self.t();
        let Matrix {
            address, layout, ..
        } = turned.rows(cols);
        Matrix::at(address, layout.transposed())
    }

    /// Whether it lies in lines that start on 16 bytes, and are whole pieces of `few_rows.cuh`.
    fn is_in_pieces(&self) -> bool {
        let MatrixLayout {
            rows,
            cols,
            pitch,
            by_columns,
        } = self.layout;
        let len = if by_columns { rows } else { cols };
        self.address.is_multiple_of(16) && pitch.is_multiple_of(PIECE) && len.is_multiple_of(PIECE)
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
    let has_few_rows = a.layout.rows <= MAX_PLAIN_ROWS
        && a.layout.is_input_to(&b.layout)
        && a.is_in_pieces()
        && b.is_in_pieces();
    if has_few_rows && job.output.is_none() && size_of::<T>() == 2 {
        let weights = Plain {
            address: b.address,
            pitch: b.layout.pitch,
        };
        let kernel = FewRows {
            module: &MODULE,
            name: "few_rows",
            chunk: PIECE,
        };
        return kernel.product(device, job.widens, &a, (&weights, b.layout.cols), bias);
    }
    match job.widens {
        true => product::<f32>(
            device,
            job.output,
            [a.layout.rows, b.layout.cols],
            bias,
            |sums, adds| product_into(device, sums, adds, &a, &b),
        ),
        false => product::<T>(
            device,
            job.output,
            [a.layout.rows, b.layout.cols],
            bias,
            |sums, adds| product_into(device, sums, adds, &a, &b),
        ),
    }
}

/// `multiply` fills the result, or adds to it if it is told to. Adding to rows of the bias rounds once.
pub(in crate::ops) fn product<Out: Float>(
    device: &CudaDevice,
    output: Option<Storage>,
    [rows, cols]: [usize; 2],
    bias: Option<View>,
    multiply: impl FnOnce(&Matrix<Out>, bool) -> Result<()>,
) -> Result<Storage> {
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
    multiply(
        &Matrix::dense(gpu::as_cuda(&result)?.as_cuda_slice()?, rows, cols),
        accumulates,
    )?;
    Ok(result)
}

/// A family of the kernels of `few_rows.cuh`.
pub(in crate::ops) struct FewRows {
    pub module: &'static Module,
    pub name: &'static str,
    /// The weights in 16 bytes.
    pub chunk: usize,
}

/// One kernel of a family, with its constants in `few_rows.cuh`.
struct Variant {
    suffix: &'static str,
    /// The rows of the weights that a block takes.
    band: usize,
    chunks_per_warp: usize,
    max_threads: usize,
}

impl Variant {
    const ONE_ROW: Self = Self {
        suffix: "1",
        band: 4,
        chunks_per_warp: 32,
        max_threads: 128,
    };
    const EIGHT_ROWS: Self = Self {
        suffix: "8",
        ..Self::ONE_ROW
    };
    const TENSOR_CORES: Self = Self {
        suffix: "mma",
        band: 16,
        chunks_per_warp: 8,
        max_threads: 512,
    };
}

/// `Product` in `few_rows.cuh`.
#[repr(C)]
struct Product {
    x: CUdeviceptr,
    bias: CUdeviceptr,
    output: CUdeviceptr,
    pitch: usize,
    depth: usize,
    outputs: usize,
    rows: u32,
    widens: u32,
}

/// `Plain` in `few_rows.cu`.
#[repr(C)]
struct Plain {
    address: CUdeviceptr,
    pitch: usize,
}

const _: () = assert!(size_of::<Product>() == 56 && size_of::<Plain>() == 16);

// SAFETY: it is `repr(C)` and plain data.
unsafe impl DeviceRepr for Product {}
// SAFETY: as above.
unsafe impl DeviceRepr for Plain {}

impl FewRows {
    /// `x` lies by rows and [in pieces](Matrix::is_in_pieces). The weights come with their number of rows.
    pub(in crate::ops) fn product<T: Float>(
        &self,
        device: &CudaDevice,
        widens: bool,
        x: &Matrix<T>,
        weights: (&impl DeviceRepr, usize),
        bias: Option<View>,
    ) -> Result<Storage> {
        match widens {
            true => self.launch::<T, f32>(device, x, weights, bias),
            false => self.launch::<T, T>(device, x, weights, bias),
        }
    }

    fn launch<T: Float, Out: Float>(
        &self,
        device: &CudaDevice,
        x: &Matrix<T>,
        (weights, outputs): (&impl DeviceRepr, usize),
        bias: Option<View>,
    ) -> Result<Storage> {
        let MatrixLayout {
            rows,
            cols: depth,
            pitch,
            ..
        } = x.layout;
        let (bias, output) = (
            gpu::Rows::<Out>::or_null(bias)?,
            runtime::alloc::<Out>(device, rows * outputs)?,
        );
        let product = Product {
            x: x.address,
            bias: bias.address(),
            output: gpu::or_null(Some(&output)),
            pitch,
            depth,
            outputs,
            rows: rows as u32,
            widens: (Out::DTYPE != T::DTYPE).into(),
        };
        let variant = match rows {
            _ if size_of::<T>() == 2 && self.module.is_for(80) => Variant::TENSOR_CORES,
            1 => Variant::ONE_ROW,
            _ => Variant::EIGHT_ROWS,
        };
        let warps = depth.div_ceil(self.chunk * variant.chunks_per_warp).max(1);
        let threads = (32 * warps).min(variant.max_threads);
        (self.module.kernel_for(
            device,
            &format!("{}_{}", self.name, variant.suffix),
            T::DTYPE,
        )?)
        .arg(&product)
        .arg(weights)
        .launch(Grid::new(outputs.div_ceil(variant.band), threads as u32))?;
        Ok(gpu::storage(output, device))
    }
}

/// `result = a b`, or `result += a b`. The result lies by rows, and is of `T` or of `f32`.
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
