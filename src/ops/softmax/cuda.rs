//! Softmax on a GPU.

use candle_core::{CudaDevice, Storage};

use super::Softmax;
use crate::dispatch::{Float, View, gpu};
use crate::error::Result;
use crate::runtime::{self, Module, module};

static MODULE: Module = module!("softmax");

pub(super) fn forward<T: Float>(device: &CudaDevice, op: Softmax, x: View) -> Result<Storage> {
    let mut output = runtime::alloc::<T>(device, x.elem_count())?;
    let x = x.gpu_rows::<T>()?;
    MODULE
        .kernel_for(device, "softmax", T::DTYPE)?
        .arg(&x.teams())
        .arg(&u32::from(op.logarithm))
        .arg(&x)
        .arg(&mut output)
        .launch(x.teams().grid())?;
    Ok(gpu::storage(output, device))
}

pub(super) fn backward<T: Float>(
    device: &CudaDevice,
    op: Softmax,
    output: View,
    grad: View,
) -> Result<Storage> {
    let mut grad_x = runtime::alloc::<T>(device, output.elem_count())?;
    let output = output.gpu_rows::<T>()?;
    MODULE
        .kernel_for(device, "softmax_backward", T::DTYPE)?
        .arg(&output.teams())
        .arg(&u32::from(op.logarithm))
        .arg(&output)
        .arg(&grad.gpu_rows::<T>()?)
        .arg(&mut grad_x)
        .launch(output.teams().grid())?;
    Ok(gpu::storage(grad_x, device))
}
