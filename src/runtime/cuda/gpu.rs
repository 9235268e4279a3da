//! The registry of handles, and what concerns a GPU as a whole: its context and its pool.

use std::mem;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use candle_core::{CudaDevice, Device};
use cudarc::driver::CudaContext;
use cudarc::driver::result::{self, mem_pool};
use cudarc::driver::sys::{self, CUmemPool_attribute as Attribute, CUmemoryPool};

use super::candle_state::{has_cached_constants, pass_on_seed};
use crate::error::{Bytes, During, Error, Result};
use crate::platform;
use crate::runtime::{MemoryStats, PerGpu, outside_capture, refuse_in_capture, report_deferred};

/// Pools grow in steps of this size, and the driver rounds a pool's maximum up to one.
const POOL_STEP: usize = 32 << 20;

static HANDLES: PerGpu<Device> = PerGpu::new();
/// Zero for none. The driver cannot be asked for a pool's maximum.
static LIMITS: PerGpu<AtomicUsize> = PerGpu::new();

/// The process's one handle for this GPU. After the first call it asks the driver nothing.
pub(crate) fn open(ordinal: usize) -> Result<&'static Device> {
    platform::ensure_not_forked()?;
    HANDLES.get_or_try_init(ordinal, || {
        platform::gpu_availability(ordinal)?;
        let _pass = outside_capture("opening a GPU", ordinal)?;
        // The per-thread stream of `Device::new_cuda` would make tensors race across threads.
        let device = CudaDevice::new_with_stream(ordinal)?;
        // SAFETY: nothing is allocated yet. candle's ops on this handle's tensors use its one stream,
        // and our calls that use another order it with events. That leaves candle's own calls that
        // mix handles: an op that is also given a stock handle's tensor, and `to_device` between
        // GPUs. They can read memory before it is written or after it is freed. We cannot stop
        // them, so the crate's documentation tells users to `transfer` instead.
        unsafe { device.disable_event_tracking() };
        let gpu = Gpu::of(&device);
        if gpu.has_pools() {
            keep_freed_memory(gpu.default_pool()?)?;
        }
        pass_on_seed(&device)?;
        Ok(Device::Cuda(device))
    })
}

/// The handle, if [`open`] has made it.
pub(crate) fn registered(ordinal: usize) -> Option<&'static Device> {
    HANDLES.get(ordinal)
}

pub(crate) fn ordinal(device: &CudaDevice) -> usize {
    device.cuda_stream().context().ordinal()
}

/// Makes the handle's context current on this thread.
pub(crate) fn bind(device: &CudaDevice) -> Result<()> {
    Gpu::of(device).bind()
}

/// A GPU that has a context, through any handle.
pub(crate) struct Gpu(pub(super) Arc<CudaContext>);

impl Gpu {
    pub(crate) fn of(device: &CudaDevice) -> Self {
        Self(device.cuda_stream().context().clone())
    }

    /// Opens the GPU if need be.
    pub(crate) fn opened(ordinal: usize) -> Result<Self> {
        Ok(Self::of(open(ordinal)?.as_cuda_device()?))
    }

    /// `None` if neither we nor a stock handle have opened the GPU. It never creates a context.
    pub(crate) fn in_use(ordinal: usize) -> Result<Option<Self>> {
        if HANDLES.get(ordinal).is_some() {
            return Self::opened(ordinal).map(Some);
        }
        platform::availability()?;
        if ordinal >= platform::usable_count() {
            platform::gpu_availability(ordinal)?;
        }
        let device = result::device::get(ordinal as i32).during("cuDeviceGet")?;
        let (mut flags, mut active) = (0, 0);
        // SAFETY: `device` came from the driver, and both results are live locals.
        unsafe { sys::cuDevicePrimaryCtxGetState(device, &mut flags, &mut active) }
            .during("cuDevicePrimaryCtxGetState")?;
        let context = (active != 0).then(|| CudaContext::new(ordinal)).transpose();
        Ok(context.during("cuDevicePrimaryCtxRetain")?.map(Self))
    }

    fn bind(&self) -> Result<()> {
        // cudarc keeps a destructor's error for the next call, which would be blamed for it.
        self.0.check_err().during("an earlier destructor")?;
        self.0.bind_to_thread().during("cuCtxSetCurrent")
    }

    /// Waits for every stream, and reports any bad index that their kernels met.
    pub(crate) fn synchronize(&self) -> Result<()> {
        self.wait()?;
        report_deferred()?;
        super::report_fault(self.0.ordinal())
    }

    pub(super) fn wait(&self) -> Result<()> {
        let _pass = outside_capture("synchronize", self.0.ordinal())?;
        self.0.synchronize().during("cuCtxSynchronize")
    }

    /// Gives all cached memory back to the driver.
    pub(crate) fn trim(&self) -> Result<()> {
        let _pass = outside_capture("empty_cache", self.0.ordinal())?;
        // A free only counts once the host has seen it complete.
        self.wait()?;
        if !self.has_pools() {
            return Ok(());
        }
        let _pools = lock_pools();
        for pool in [self.current_pool()?, self.default_pool()?] {
            // SAFETY: the pool came from the driver, and the lock keeps it from being destroyed.
            unsafe { mem_pool::trim_to(pool, 0) }.during("cuMemPoolTrimTo")?;
        }
        // SAFETY: the device came from the driver.
        unsafe { sys::cuDeviceGraphMemTrim(self.0.cu_device()) }.during("cuDeviceGraphMemTrim")
    }

    pub(crate) fn stats(&self) -> Result<MemoryStats> {
        // Reading a pool's attribute invalidates this thread's capture.
        refuse_in_capture("memory_stats")?;
        self.require_pools("memory_stats", "keeps no statistics")?;
        let _pools = lock_pools();
        let pool = self.current_pool()?;
        let allocated = read(pool, Attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?;
        let reserved = read(pool, Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?;
        let mut graph_reserved = 0u64;
        // SAFETY: the device came from the driver, and the attribute is a 64-bit integer.
        unsafe {
            sys::cuDeviceGetGraphMemAttribute(
                self.0.cu_device(),
                sys::CUgraphMem_attribute::CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT,
                (&raw mut graph_reserved).cast(),
            )
        }
        .during("cuDeviceGetGraphMemAttribute")?;
        Ok(MemoryStats {
            allocated,
            reserved,
            // A mark that was just reset may read as zero until the next allocation.
            peak_allocated: read(pool, Attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH)?.max(allocated),
            peak_reserved: read(pool, Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)?.max(reserved),
            graph_reserved: graph_reserved as usize,
            limit: Some(self.limit()?.load(Ordering::Relaxed)).filter(|&limit| limit > 0),
        })
    }

    pub(crate) fn reset_peaks(&self) -> Result<()> {
        const OP: &str = "reset_peak_memory_stats";
        self.require_pools(OP, "keeps no statistics")?;
        let _pass = outside_capture(OP, self.0.ordinal())?;
        let _pools = lock_pools();
        let pool = self.current_pool()?;
        write(pool, Attribute::CU_MEMPOOL_ATTR_USED_MEM_HIGH, 0)?;
        write(pool, Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, 0)
    }

    /// A pool's maximum is fixed when it is made, so a limit is a new pool in place of the old.
    pub(crate) fn set_limit(&self, bytes: usize) -> Result<()> {
        const OP: &str = "set_memory_limit";
        self.require_pools(OP, "cannot be limited")?;
        if bytes < POOL_STEP {
            let reason = format!(
                "{bytes} bytes is below the least limit, {}",
                Bytes(POOL_STEP)
            );
            return Err(Error::argument(OP, reason));
        }
        let _pass = outside_capture(OP, self.0.ordinal())?;
        self.trim()?;

        let _pools = lock_pools();
        let (old, default) = (self.current_pool()?, self.default_pool()?);
        let allocated = read(old, Attribute::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?;
        if allocated > 0 {
            let ordinal = self.0.ordinal();
            let reason = match has_cached_constants(ordinal) {
                true => format!(
                    "{allocated} bytes of cuda:{ordinal} are in use, and a graph has run there, whose \
                     constants candle never frees; set the limit before the first graph runs"
                ),
                false => format!(
                    "tensors on cuda:{ordinal} still hold {allocated} bytes; \
                     set the limit before making any, or drop them first"
                ),
            };
            return Err(Error::argument(OP, reason));
        }
        let total = self.0.total_mem().during("cuDeviceTotalMem")?;
        let limit = if bytes < total {
            bytes / POOL_STEP * POOL_STEP
        } else {
            0
        };
        let new = if limit > 0 {
            self.create_pool(limit)?
        } else {
            default
        };
        let installed = keep_freed_memory(new).and_then(|()| {
            // SAFETY: `new` is a live pool of this device.
            unsafe { result::device::set_mem_pool(self.0.cu_device(), new) }
                .during("cuDeviceSetMemPool")
        });
        let was_ours = match installed {
            Ok(()) => self.limit()?.swap(limit, Ordering::Relaxed) > 0,
            Err(_) => limit > 0,
        };
        if was_ours {
            let unused = if installed.is_ok() { old } else { new };
            // SAFETY: we created this pool, and it is not current. The driver defers the
            // destruction if another thread has just allocated from it.
            unsafe { mem_pool::destroy(unused) }.during("cuMemPoolDestroy")?;
        }
        installed
    }

    pub(crate) fn has_pools(&self) -> bool {
        self.0.has_async_alloc()
    }

    fn require_pools(&self, op: &'static str, consequence: &str) -> Result<()> {
        if self.has_pools() {
            return Ok(());
        }
        let reason = format!(
            "cuda:{} has no memory pools, so it {consequence}",
            self.0.ordinal()
        );
        Err(Error::unsupported(op, reason))
    }

    fn limit(&self) -> Result<&'static AtomicUsize> {
        LIMITS.get_or_try_init(self.0.ordinal(), || Ok(AtomicUsize::new(0)))
    }

    fn current_pool(&self) -> Result<CUmemoryPool> {
        self.bind()?;
        // SAFETY: the device came from the driver.
        unsafe { result::device::get_mem_pool(self.0.cu_device()) }.during("cuDeviceGetMemPool")
    }

    fn default_pool(&self) -> Result<CUmemoryPool> {
        // SAFETY: the device came from the driver.
        unsafe { result::device::get_default_mem_pool(self.0.cu_device()) }
            .during("cuDeviceGetDefaultMemPool")
    }

    fn create_pool(&self, max_size: usize) -> Result<CUmemoryPool> {
        // SAFETY: every field is an integer, a pointer or an enum that has a zero variant.
        let mut properties: sys::CUmemPoolProps = unsafe { mem::zeroed() };
        properties.allocType = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.maxSize = max_size;
        let location = [
            sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32,
            self.0.cu_device(),
        ];
        // SAFETY: a location is a valid type and an id. Newer toolkits put the id in a union, so
        // it has no field name that works with all of them.
        properties.location = unsafe { mem::transmute::<[i32; 2], sys::CUmemLocation>(location) };
        // SAFETY: the unused fields are zero, as required.
        unsafe { mem_pool::create(&properties) }.during("cuMemPoolCreate")
    }
}

/// Held while a pool's handle is in use, since setting a limit destroys a pool.
fn lock_pools() -> std::sync::MutexGuard<'static, ()> {
    static POOLS: Mutex<()> = Mutex::new(());
    POOLS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// By default a pool gives its cache back at every synchronisation.
fn keep_freed_memory(pool: CUmemoryPool) -> Result<()> {
    write(pool, Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX)
}

fn read(pool: CUmemoryPool, attribute: Attribute) -> Result<usize> {
    let mut value = 0u64;
    // SAFETY: callers pass a live pool, and an attribute that is a 64-bit integer.
    unsafe { mem_pool::get_attribute(pool, attribute, (&raw mut value).cast()) }
        .during("cuMemPoolGetAttribute")?;
    Ok(value as usize)
}

fn write(pool: CUmemoryPool, attribute: Attribute, mut value: u64) -> Result<()> {
    // SAFETY: callers pass a live pool, and an attribute that is a 64-bit integer.
    unsafe { mem_pool::set_attribute(pool, attribute, (&raw mut value).cast()) }
        .during("cuMemPoolSetAttribute")
}
