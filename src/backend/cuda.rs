//! Making storage on a GPU.

use candle_core::{CudaDevice, CudaStorage};

use crate::dispatch::{Element, gpu};
use crate::error::{During, Result};
use crate::runtime;

pub(super) fn uninit<T: Element>(device: &CudaDevice, len: usize) -> Result<CudaStorage> {
    Ok(T::wrap_cuda_slice(
        runtime::alloc(device, len)?,
        device.clone(),
    ))
}

pub(super) fn zeros<T: Element>(device: &CudaDevice, len: usize) -> Result<CudaStorage> {
    let mut values = runtime::alloc(device, len)?;
    if len > 0 {
        device
            .cuda_stream()
            .memset_zeros(&mut values)
            .during("cuMemsetD8Async")?;
    }
    Ok(T::wrap_cuda_slice(values, device.clone()))
}

pub(super) fn filled<T: Element>(device: &CudaDevice, value: T, len: usize) -> Result<CudaStorage> {
    Ok(T::wrap_cuda_slice(
        gpu::filled(device, value, len)?,
        device.clone(),
    ))
}

pub(super) fn uploaded<T: Element>(device: &CudaDevice, host: &[T]) -> Result<CudaStorage> {
    let mut values = runtime::alloc(device, host.len())?;
    if !host.is_empty() {
        // Through candle, whose cache lets a graph capture small constants.
        device.memcpy_htod(host, &mut values)?;
    }
    Ok(T::wrap_cuda_slice(values, device.clone()))
}
