//! Copies to, from and between GPUs. Each moves only a view's own elements.

use candle_core::backend::BackendDevice;
use candle_core::{CudaDevice, Device, Storage, Tensor};

use super::pinned::Uploader;
use super::{Arrival, OP};
use crate::backend::CudaBackend;
use crate::dispatch::{self, Element, View, cpu_storage, gpu, simd, tensor_from, with_element};
use crate::error::{During, Result};
use crate::runtime::{self, outside_capture};

pub(super) fn upload(source: &Tensor, device: &CudaDevice) -> Result<Tensor> {
    let (storage, layout) = source.storage_and_layout();
    with_element!(source.dtype(), OP, T => {
        let values = dispatch::cpu_values::<T>(dispatch::as_cpu(&storage)?, layout)?;
        let copy = CudaBackend::of(device).storage_from_slice(&values)?;
        Ok(tensor_from(Storage::Cuda(copy), source.shape()))
    })
}

pub(super) fn start_upload(source: &Tensor, device: &CudaDevice) -> Result<Arrival> {
    with_element!(source.dtype(), OP, T => start_upload_of::<T>(source, device))
}

fn start_upload_of<T: Element>(source: &Tensor, device: &CudaDevice) -> Result<Arrival> {
    let ordinal = runtime::ordinal(device);
    let _pass = outside_capture("transfer", ordinal)?;
    let (storage, layout) = source.storage_and_layout();
    let values = dispatch::cpu_values::<T>(dispatch::as_cpu(&storage)?, layout)?;
    let (copy, finished) = Uploader::of(ordinal)?.upload(&values)?;

    // Until it arrives the copy belongs to the side stream, so dropping it early is safe too.
    let (device, shape) = (device.clone(), source.shape().clone());
    Ok(Box::new(move || {
        let _pass = outside_capture("transfer", ordinal)?;
        let (stream, len) = (device.cuda_stream(), copy.len());
        stream.wait(&finished).during("cuStreamWaitEvent")?;
        // SAFETY: the allocation holds `len` values and gives up its owner. The stream that takes
        // it over has just been ordered after its only use.
        let copy = unsafe { stream.upgrade_device_ptr(copy.leak(), len) };
        Ok(tensor_from(
            Storage::Cuda(T::wrap_cuda_slice(copy, device)),
            shape,
        ))
    }))
}

pub(super) fn to_host<T: Element>(device: &CudaDevice, source: View) -> Result<Storage> {
    let values = source.gpu_values::<T>()?;
    let mut host = simd::allocate(source.elem_count())?;
    host.resize(source.elem_count(), T::zero());
    if !host.is_empty() {
        let stream = device.cuda_stream();
        stream
            .memcpy_dtoh(&values.view(), &mut host)
            .during("cuMemcpyDtoHAsync")?;
        stream.synchronize().during("cuStreamSynchronize")?;
    }
    Ok(cpu_storage(host))
}

/// We enable no peer access, so between two GPUs the driver goes through the host.
pub(super) fn copy<T: Element>(
    device: &CudaDevice,
    target: &Device,
    source: View,
) -> Result<Storage> {
    let (target, values) = (target.as_cuda_device()?, source.gpu_values::<T>()?);
    let mut copy = runtime::alloc::<T>(target, values.view().len())?;
    if !copy.is_empty() {
        runtime::ordered(target, [device], || {
            target
                .cuda_stream()
                .memcpy_dtod(&values.view(), &mut copy)
                .during("a copy between GPUs")
        })?;
    }
    Ok(gpu::storage(copy, target))
}
