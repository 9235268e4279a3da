//! Transposing on a GPU.

use candle_core::{CudaDevice, Storage};

use crate::dispatch::{Element, View, gpu};
use crate::error::Result;
use crate::runtime::{self, Grid, Module, module};

static MODULE: Module = module!("transpose");

pub(super) fn transpose<T: Element>(
    device: &CudaDevice,
    rows: usize,
    cols: usize,
    source: View,
) -> Result<Storage> {
    let source = source.gpu_values::<T>()?;
    let mut target = runtime::alloc::<T>(device, rows * cols)?;
    let side = 128 / size_of::<T>();
    MODULE
        .kernel(device, &format!("transpose_u{}", 8 * size_of::<T>()))?
        .arg(&source)
        .arg(&mut target)
        .arg(&rows)
        .arg(&cols)
        .launch(Grid::new(rows.div_ceil(side) * cols.div_ceil(side), 256))?;
    Ok(gpu::storage(target, device))
}
