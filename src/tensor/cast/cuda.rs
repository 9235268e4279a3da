//! Launching the conversion.

use candle_core::{CudaDevice, Storage};
use cudarc::driver::{CudaSlice, CudaView};
use half::bf16;

use super::{Cast, Encoding};
use crate::dispatch::{Element, View, gpu, with_element};
use crate::error::Result;
use crate::runtime::{self, Grid, Module, module};

static MODULE: Module = module!("cast");

pub(super) fn convert(device: &CudaDevice, op: &Cast, source: View) -> Result<Storage> {
    with_element!(op.from.dtype(), "cast", S => {
        let source = source.gpu_values::<S>()?;
        with_element!(op.to.dtype(), "cast", T => {
            Ok(gpu::storage(launch::<S, T>(op, device, &source.view())?, device))
        })
    })
}

/// F32 values that belong to no tensor, as BF16.
pub(crate) fn to_bf16(device: &CudaDevice, source: &CudaView<f32>) -> Result<CudaSlice<bf16>> {
    let (from, to) = (Encoding::F32, Encoding::BF16);
    launch(&Cast { from, to }, device, source)
}

fn launch<S, T: Element>(
    op: &Cast,
    device: &CudaDevice,
    source: &CudaView<'_, S>,
) -> Result<CudaSlice<T>> {
    let len = source.len();
    let mut target = runtime::alloc::<T>(device, len)?;
    let lanes = 16 / size_of::<S>().max(size_of::<T>());
    MODULE
        .kernel(device, &format!("cast_from_{:?}", op.from).to_lowercase())?
        .arg(source)
        .arg(&mut target)
        .arg(&len)
        .arg(&(op.to as u32))
        .launch(Grid::threads(len.div_ceil(lanes)))?;
    Ok(target)
}
