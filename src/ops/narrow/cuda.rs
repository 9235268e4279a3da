//! Reading a narrow matrix on a GPU.

use std::ops::Range;

use candle_core::{CudaDevice, Storage};
use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaSlice, DeviceRepr};

use super::pack::Arrangement;
use crate::dispatch::{Float, View, gpu, simd};
use crate::error::Result;
use crate::ops::embedding::Embedding;
use crate::ops::indices::{Indices, OnGpu};
use crate::ops::product::cuda::{self as products, FewRows, MAX_ROWS, Matrix, PIECE};
use crate::ops::product::{Form, Job};
use crate::runtime::{self, Grid, Module, module};

static MODULE: Module = module!("narrow");

/// The weights that are wide at once: few enough for the second-level cache of a large card.
const PANEL: usize = 1 << 23;

pub(super) fn widen<T: Float>(
    device: &CudaDevice,
    shape: &Arrangement,
    codes: View,
    scales: View,
    picks: Option<View>,
) -> Result<Storage> {
    let values = Narrow::new(shape, codes, scales, picks)?.widen::<T>(
        device,
        0..shape.rows,
        0..shape.cols,
        None,
    )?;
    Ok(gpu::storage(values, device))
}

pub(super) fn look_up<T: Float>(
    device: &CudaDevice,
    shape: &Arrangement,
    op: Embedding,
    codes: View,
    scales: View,
    picks: Option<View>,
    indices: View,
) -> Result<Storage> {
    let (count, indices) = (indices.elem_count(), OnGpu::new(indices)?);
    let matrix = Narrow::new(shape, codes, scales, picks)?;
    let rows = matrix.widen::<T>(
        device,
        0..count,
        0..shape.cols,
        Some((indices.from(0), op.padding)),
    )?;
    Ok(gpu::storage(rows, device))
}

#[expect(clippy::too_many_arguments, reason = "each input of `kernel!` is one")]
pub(super) fn product<T: Float>(
    device: &CudaDevice,
    job: Job,
    shape: &Arrangement,
    x: View,
    codes: View,
    scales: View,
    picks: Option<View>,
    bias: Option<View>,
) -> Result<Storage> {
    let (matrix, transposed) = (
        Narrow::new(shape, codes, scales, picks)?,
        job.form == Form::RightTransposed,
    );
    let rows = x.elem_count() / if transposed { shape.cols } else { shape.rows };
    if transposed && shape.is_regular != 0 && rows <= MAX_ROWS && shape.cols.is_multiple_of(PIECE) {
        let (name, chunk) = match shape.is_packed {
            0 => ("narrow_bytes", 16),
            _ => ("narrow_nibbles", 32),
        };
        let kernel = FewRows {
            module: &MODULE,
            name,
            chunk,
        };
        return kernel.product(
            device,
            job.widens,
            &Matrix::<T>::in_pieces(x)?,
            (&matrix, shape.rows),
            bias,
        );
    }
    match job.widens {
        true => matrix.by_panels::<T, f32>(device, &Matrix::of(x)?, transposed, bias),
        false => matrix.by_panels::<T, T>(device, &Matrix::of(x)?, transposed, bias),
    }
}

/// `Narrow` in `narrow.cu`.
#[repr(C)]
struct Narrow {
    codes: CUdeviceptr,
    scales: CUdeviceptr,
    picks: CUdeviceptr,
    shape: Arrangement,
}

/// `Part` in `narrow.cu`: the first row and the rows, then the same of the columns.
#[repr(C)]
struct Part([usize; 4]);

const _: () = assert!(size_of::<Narrow>() == 136 && size_of::<Part>() == 32);

// SAFETY: it is `repr(C)` and plain data.
unsafe impl DeviceRepr for Narrow {}
// SAFETY: as above.
unsafe impl DeviceRepr for Part {}

impl Narrow {
    fn new(shape: &Arrangement, codes: View, scales: View, picks: Option<View>) -> Result<Self> {
        Ok(Self {
            codes: codes.address::<u8>()?,
            scales: scales.address::<f32>()?,
            picks: picks.map_or(Ok(0), View::address::<u8>)?,
            shape: *shape,
        })
    }

    /// The columns start on a group. With `indices` and their padding, `rows` only counts them.
    fn widen<T: Float>(
        &self,
        device: &CudaDevice,
        rows: Range<usize>,
        cols: Range<usize>,
        indices: Option<(Indices, i64)>,
    ) -> Result<CudaSlice<T>> {
        let fault = indices.map_or(Ok(0), |_| runtime::fault_address(device))?;
        let (indices, padding) = indices.unwrap_or_default();
        let mut values = runtime::alloc::<T>(device, rows.len() * cols.len())?;
        MODULE
            .kernel_for(device, "narrow_widen", T::DTYPE)?
            .arg(self)
            .arg(&Part([rows.start, rows.len(), cols.start, cols.len()]))
            .arg(&indices)
            .arg(&padding)
            .arg(&fault)
            .arg(&mut values)
            .launch(Grid::threads(rows.len() * cols.len().div_ceil(PIECE)))?;
        Ok(values)
    }

    /// Each panel gives whole sums for some columns of the result.
    fn by_panels<T: Float, Out: Float>(
        &self,
        device: &CudaDevice,
        x: &Matrix<T>,
        transposed: bool,
        bias: Option<View>,
    ) -> Result<Storage> {
        let (depth, outputs) = (
            x.layout.cols,
            if transposed {
                self.shape.rows
            } else {
                self.shape.cols
            },
        );
        let panels = (depth * outputs).div_ceil(PANEL);
        let width = outputs.div_ceil(panels).next_multiple_of(128);
        products::product::<Out>(
            device,
            None,
            [x.layout.rows, outputs],
            bias,
            |sums, adds| {
                simd::split(0..outputs, width).try_for_each(|part| {
                    let (rows, cols) = if transposed {
                        (part.clone(), 0..depth)
                    } else {
                        (0..depth, part.clone())
                    };
                    let values = self.widen::<T>(device, rows.clone(), cols.clone(), None)?;
                    let panel =
                        Matrix::owning(values, rows.len(), cols.len()).transposed_if(transposed);
                    products::product_into(device, &sums.columns(part), adds, x, &panel)
                })
            },
        )
    }
}
