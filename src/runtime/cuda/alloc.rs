//! Device memory: from the pool for tensors, and outside it for our own lasting state.

use std::sync::Arc;

use candle_core::{CudaDevice, DeviceLocation};
use cudarc::driver::sys::{CUdeviceptr, CUresult};
use cudarc::driver::{CudaSlice, CudaStream, DeviceRepr, DriverError, result};

use super::Gpu;
use crate::error::{During, Error, Result};
use crate::platform;
use crate::runtime::{is_capturing, outside_capture};

/// Room for `len` values, which hold arbitrary bits until a kernel writes them.
pub(crate) fn alloc<T: DeviceRepr>(device: &CudaDevice, len: usize) -> Result<CudaSlice<T>> {
    alloc_on(&device.cuda_stream(), len)
}

/// As [`alloc`], in the order of any stream.
pub(crate) fn alloc_on<T: DeviceRepr>(
    stream: &Arc<CudaStream>,
    len: usize,
) -> Result<CudaSlice<T>> {
    if len == 0 && !stream.context().has_async_alloc() {
        // `cuMemAlloc` refuses a size of zero.
        let address = alloc_on::<T>(stream, 1)?.leak();
        // SAFETY: the address was just allocated for this stream, and has no other owner.
        return Ok(unsafe { stream.upgrade_device_ptr(address, 0) });
    }
    let bytes = len.saturating_mul(size_of::<T>());
    with_retry(stream, bytes, || match isize::try_from(bytes) {
        // SAFETY: the host cannot read this memory, and any bits are a valid number.
        Ok(_) => unsafe { stream.alloc(len) },
        Err(_) => Err(OUT_OF_MEMORY),
    })
}

const OUT_OF_MEMORY: DriverError = DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY);

/// If memory runs out, empties the cache and tries once more.
pub(super) fn with_trimming<T>(
    stream: &CudaStream,
    attempt: impl Fn() -> Result<T, DriverError>,
) -> Result<Result<T, DriverError>> {
    match attempt() {
        Err(OUT_OF_MEMORY) if !is_capturing() => {
            Gpu(stream.context().clone()).trim()?;
            Ok(attempt())
        }
        outcome => Ok(outcome),
    }
}

/// An allocation [with trimming](with_trimming), whose failure comes with the GPU's figures.
fn with_retry<T>(
    stream: &CudaStream,
    requested: usize,
    attempt: impl Fn() -> Result<T, DriverError>,
) -> Result<T> {
    platform::ensure_not_forked()?;
    let outcome = with_trimming(stream, attempt)?;
    if !matches!(outcome, Err(OUT_OF_MEMORY)) {
        return outcome.during("an allocation");
    }
    let stats = Gpu(stream.context().clone()).stats().ok();
    Err(Error::OutOfMemory {
        device: DeviceLocation::Cuda {
            gpu_id: stream.context().ordinal(),
        },
        requested,
        allocated: stats.map(|stats| stats.allocated),
        reserved: stats.map(|stats| stats.reserved),
        free: stream.context().mem_get_info().ok().map(|(free, _)| free),
        limit: stats.and_then(|stats| stats.limit),
    })
}

/// Memory outside the pool, so that it is not counted as allocated and never blocks a limit. It is
/// aligned to 256 bytes, and belongs to the stream of the handle that made it.
///
/// It cannot be made during a capture: a graph's warm-up is the time for that.
#[derive(Debug)]
pub(crate) struct Scratch {
    address: CUdeviceptr,
    stream: Arc<CudaStream>,
}

impl Scratch {
    pub(crate) fn zeroed(device: &CudaDevice, bytes: usize) -> Result<Self> {
        let stream = device.cuda_stream();
        let _pass = outside_capture("allocating a workspace", stream.context().ordinal())?;
        let address = with_retry(&stream, bytes, || {
            stream.context().bind_to_thread()?;
            // SAFETY: the context is current, and `drop` frees the memory.
            unsafe { result::malloc_sync(bytes.max(1)) }
        })?;
        let scratch = Self { address, stream };
        // SAFETY: the range was just allocated.
        unsafe { result::memset_d8_async(address, 0, bytes, scratch.stream.cu_stream()) }
            .during("cuMemsetD8Async")?;
        Ok(scratch)
    }

    pub(crate) fn address(&self) -> CUdeviceptr {
        self.address
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let context = self.stream.context();
        // A graph that this thread is capturing may use the memory, so it is then left allocated.
        if let Ok(_pass) = outside_capture("freeing a workspace", context.ordinal()) {
            let waited = self.stream.synchronize();
            // SAFETY: we own the memory, and `cuMemFree` itself waits for work that uses it.
            context.record_err(waited.and(unsafe { result::free_sync(self.address) }));
        }
    }
}
