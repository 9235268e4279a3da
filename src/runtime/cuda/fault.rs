//! Bad indices, and what else only a kernel can find.
//!
//! A kernel cannot fail, and no op waits for one. So it writes NaN for the result, and describes its
//! finding in host memory that the GPU has mapped. Our next call on that GPU returns it as an error.

use std::sync::atomic::{AtomicI64, AtomicU32, AtomicU64, Ordering};

use candle_core::CudaDevice;
use cudarc::driver::result;
use cudarc::driver::sys::{self, CUdeviceptr};

use super::{Gpu, ordinal};
use crate::error::{During, Error, Result};
use crate::runtime::{Finding, PerGpu, is_capturing, outside_capture};

static FAULTS: PerGpu<(&Fault, CUdeviceptr)> = PerGpu::new();

/// `Fault` in `fault.cuh`.
#[derive(Default)]
#[repr(C)]
struct Fault {
    index: AtomicI64,
    count: AtomicU64,
    /// A [`Finding`], written last, or zero.
    raised: AtomicU32,
}

const _: () = assert!(size_of::<Fault>() == 24);

/// Where this GPU's kernels describe a fault. The first call belongs outside a capture.
pub(crate) fn fault_address(device: &CudaDevice) -> Result<CUdeviceptr> {
    if let Some(&(_, address)) = FAULTS.get(ordinal(device)) {
        return Ok(address);
    }
    let _pass = outside_capture(
        "a GPU's first embedding, loss or optimiser step",
        ordinal(device),
    )?;
    Ok(FAULTS.get_or_try_init(ordinal(device), || map(device))?.1)
}

/// The memory is never freed, since a graph may hold its address.
pub(crate) fn map<T: Default + Sync>(device: &CudaDevice) -> Result<(&'static T, CUdeviceptr)> {
    let context = device.cuda_stream().context().clone();
    context.bind_to_thread().during("cuCtxSetCurrent")?;
    // SAFETY: the context is current, and the memory is initialised before it is read.
    let host = unsafe { result::malloc_host(size_of::<T>(), sys::CU_MEMHOSTALLOC_DEVICEMAP) }
        .during("cuMemHostAlloc")?;
    let mut address = 0;
    // SAFETY: `host` was just allocated as mapped memory, and the result is a live local.
    unsafe { sys::cuMemHostGetDevicePointer_v2(&mut address, host, 0) }
        .during("cuMemHostGetDevicePointer")?;
    // The memory would go with the context.
    std::mem::forget(context);
    let host = host.cast::<T>();
    // SAFETY: the memory is page-aligned, large enough, and lives as long as the process.
    let fault = unsafe {
        host.write(T::default());
        &*host
    };
    Ok((fault, address))
}

/// Fails, once, if a kernel that has run on this GPU has found something. Only then does it wait.
pub(crate) fn report_fault(ordinal: usize) -> Result<()> {
    let Some((fault, _)) = FAULTS.get(ordinal) else {
        return Ok(());
    };
    if fault.raised.load(Ordering::Acquire) == 0 {
        return Ok(());
    }
    // The kernel may still be running, and would raise the flag again.
    if !is_capturing() {
        Gpu::opened(ordinal)?.wait()?;
    }
    let code = fault.raised.swap(0, Ordering::Acquire);
    let Some(of) = Finding::ALL.into_iter().find(|&of| of as u32 == code) else {
        return Ok(());
    };
    let index = fault.index.load(Ordering::Relaxed);
    let cause = of.describe(index, fault.count.load(Ordering::Relaxed) as usize);
    let reason = match of {
        Finding::SkippedSteps => format!("on cuda:{ordinal}, {cause}"),
        Finding::FullCache | Finding::BadLogits => {
            format!("{cause}; this was in an earlier call on cuda:{ordinal}, whose result is void")
        }
        _ => format!("{cause}, in an earlier call on cuda:{ordinal}, whose result holds NaN"),
    };
    Err(Error::argument(of.op(), reason))
}
