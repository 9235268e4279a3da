//! Column sums on a GPU.

use candle_core::{CudaDevice, DType, Storage};
use cudarc::driver::CudaSlice;

use crate::dispatch::gpu::{self, Rows};
use crate::dispatch::{Float, View, with_narrow_float};
use crate::error::Result;
use crate::runtime::{self, Grid, Module, module};

static MODULE: Module = module!("column_sums");

/// The bytes of each row that a block reads.
const LINE: usize = 128;
/// A taller matrix is summed in parts, by about `BLOCKS` blocks, and then those are summed.
const ROWS_IN_ONE_PASS: usize = 1024;
const BLOCKS: usize = 1024;

pub(super) fn sum<T: Float>(device: &CudaDevice, dtype: DType, matrix: View) -> Result<Storage> {
    let rows = matrix.gpu_rows::<T>()?;
    let (count, width) = (rows.layout.count(), rows.layout.width);
    let parts = count
        .div_ceil(ROWS_IN_ONE_PASS)
        .min(BLOCKS.div_ceil(strips::<T>(width)));
    with_narrow_float!(dtype, "column_sums", Out => {
        let sums = if parts > 1 {
            let partial = launch::<T, f32>(device, &rows, parts)?;
            let rows = Rows::at(gpu::or_null(Some(&partial)), parts, width);
            launch::<f32, Out>(device, &rows, 1)?
        } else {
            launch::<T, Out>(device, &rows, 1)?
        };
        Ok(gpu::storage(sums, device))
    })
}

fn strips<T>(width: usize) -> usize {
    width.div_ceil(LINE / size_of::<T>())
}

fn launch<T: Float, Out: Float>(
    device: &CudaDevice,
    rows: &Rows<T>,
    parts: usize,
) -> Result<CudaSlice<Out>> {
    let width = rows.layout.width;
    let mut sums = runtime::alloc::<Out>(device, parts * width)?;
    MODULE
        .kernel_for(device, "column_sums", T::DTYPE)?
        .arg(&rows.layout.count())
        .arg(&width)
        .arg(&(parts as u32))
        .arg(rows)
        .arg(&mut sums)
        .arg(&gpu::kind(Out::DTYPE))
        .launch(Grid::new(parts * strips::<T>(width), 256))?;
    Ok(sums)
}
