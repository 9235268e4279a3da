//! Pooling and upsampling on a GPU. The backward pass gathers, so its sums have a fixed order.

use candle_core::{CudaDevice, Storage};
use cudarc::driver::{CudaSlice, DeviceRepr};

use super::Resample;
use crate::dispatch::{Float, View, gpu};
use crate::error::Result;
use crate::runtime::{self, Grid, Module, module};

static MODULE: Module = module!("resample");

// SAFETY: it is `repr(C)` and plain data.
unsafe impl DeviceRepr for Resample {}

/// Fills the output, or else says where each of its values came from.
fn resample<T: Float>(
    device: &CudaDevice,
    op: &Resample,
    x: View,
    output: Option<&CudaSlice<T>>,
    sources: Option<&CudaSlice<i64>>,
) -> Result<()> {
    (MODULE.kernel_for(device, "resample", T::DTYPE)?)
        .arg(op)
        .arg(&x.gpu_values::<T>()?)
        .arg(&gpu::or_null(output))
        .arg(&gpu::or_null(sources))
        .launch(Grid::threads(op.planes * op.areas()[1]))
}

pub(super) fn forward<T: Float>(device: &CudaDevice, op: &Resample, x: View) -> Result<Storage> {
    let output = runtime::alloc::<T>(device, op.planes * op.areas()[1])?;
    resample(device, op, x, Some(&output), None)?;
    Ok(gpu::storage(output, device))
}

pub(super) fn backward<T: Float>(
    device: &CudaDevice,
    op: &Resample,
    grad: View,
    x: Option<View>,
) -> Result<Storage> {
    let (len, sources) = (
        op.planes * op.areas()[0],
        gpu::room_if(x.is_some(), device, grad.elem_count())?,
    );
    let mut grad_x = runtime::alloc::<T>(device, len)?;
    if let Some(x) = x {
        resample::<T>(device, op, x, None, sources.as_ref())?;
    }
    (MODULE.kernel_for(device, "resample_backward", T::DTYPE)?)
        .arg(op)
        .arg(&grad.gpu_values::<T>()?)
        .arg(&gpu::or_null(sources.as_ref()))
        .arg(&mut grad_x)
        .launch(Grid::threads(len))?;
    Ok(gpu::storage(grad_x, device))
}
