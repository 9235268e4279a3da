//! The cache on a GPU.

use candle_core::{CudaDevice, Layout, Storage};
use cudarc::driver::DeviceRepr;

use crate::dispatch::{Float, Target, View, gpu};
use crate::error::Result;
use crate::runtime::{self, Grid, Module, module};

static MODULE: Module = module!("kv_cache");

/// `Sizes` in `kv_cache.cu`.
#[repr(C)]
struct Sizes {
    batch: usize,
    heads: usize,
    count: usize,
    capacity: usize,
    size: usize,
}

const _: () = assert!(size_of::<Sizes>() == 40);

// SAFETY: it is `repr(C)` and plain data.
unsafe impl DeviceRepr for Sizes {}

pub(super) fn positions(
    device: &CudaDevice,
    count: usize,
    capacity: usize,
    lengths: View,
) -> Result<Storage> {
    let batch = lengths.elem_count();
    let mut positions = runtime::alloc::<u32>(device, batch * count)?;
    MODULE
        .kernel(device, "cache_positions")?
        .arg(&lengths.address::<u32>()?)
        .arg(&batch)
        .arg(&count)
        .arg(&capacity)
        .arg(&runtime::fault_address(device)?)
        .arg(&mut positions)
        .launch(Grid::new(1, 256))?;
    Ok(gpu::storage(positions, device))
}

pub(super) fn store<T: Float>(
    device: &CudaDevice,
    layer: Target,
    layout: &Layout,
    positions: View,
    k: View,
    v: View,
) -> Result<()> {
    let ((batch, heads, count, size), capacity) = (k.dims4()?, layout.dims()[2]);
    MODULE
        .kernel_for(device, "cache_store", T::DTYPE)?
        .arg(&Sizes {
            batch,
            heads,
            count,
            capacity,
            size,
        })
        .arg(&k.gpu_rows::<T>()?)
        .arg(&v.gpu_rows::<T>()?)
        .arg(&positions.address::<u32>()?)
        .arg(&mut layer.gpu_values::<T>(layout)?)
        .launch(Grid::row_packets::<T>(2 * batch * heads * count, size))
}

pub(super) fn advance(
    device: &CudaDevice,
    lengths: Target,
    layout: &Layout,
    positions: View,
) -> Result<()> {
    let (batch, count) = positions.dims2()?;
    MODULE
        .kernel(device, "cache_advance")?
        .arg(&positions.address::<u32>()?)
        .arg(&batch)
        .arg(&count)
        .arg(&mut lengths.gpu_values::<u32>(layout)?)
        .launch(Grid::threads(batch))
}
