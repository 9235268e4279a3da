//! Turning the result of an aborted collective into NaN.
//!
//! An abort ends NCCL's kernel wherever it is, and the work that is queued behind it then runs. So a
//! kernel of ours comes first, and asks the host's memory whether there has been an abort.

use std::sync::atomic::{AtomicU32, Ordering};

use candle_core::CudaDevice;
use cudarc::driver::sys::CUdeviceptr;

use crate::error::Result;
use crate::runtime::{self, Grid, Module, PerGpu, module};

static MODULE: Module = module!("collective");
const KERNEL: &str = "void_if_aborted";
static COUNTS: PerGpu<(&AtomicU32, CUdeviceptr)> = PerGpu::new();

/// The count of a GPU's aborts. Its communicators share a stream, so one's abort spoils them all.
#[derive(Clone, Copy, Debug)]
pub(super) struct Aborts {
    count: &'static AtomicU32,
    address: CUdeviceptr,
    /// The count when this communicator started.
    before: u32,
}

impl Aborts {
    pub(super) fn from_now(device: &CudaDevice) -> Result<Self> {
        // Loading it later would wait for a collective.
        MODULE.kernel(device, KERNEL)?;
        let &(count, address) = COUNTS.get_or_try_init(runtime::ordinal(device), || {
            runtime::map_host_memory(device)
        })?;
        Ok(Self {
            count,
            address,
            before: count.load(Ordering::SeqCst),
        })
    }

    /// Must come before NCCL's abort.
    pub(super) fn record(&self, cause: String) {
        runtime::aborted::record(cause);
        self.count.fetch_add(1, Ordering::SeqCst);
    }

    pub(super) fn any(&self) -> bool {
        self.count.load(Ordering::SeqCst) != self.before
    }

    /// Queues the check of the collective that has just been queued.
    pub(super) fn guard(
        &self,
        device: &CudaDevice,
        result: CUdeviceptr,
        bytes: usize,
    ) -> Result<()> {
        // Few blocks, since they nearly always have nothing to do.
        let grid = Grid::new(bytes.div_ceil(1 << 20).min(16), 256);
        MODULE
            .kernel(device, KERNEL)?
            .arg(&self.address)
            .arg(&self.before)
            .arg(&result)
            .arg(&(bytes as u64))
            .launch(grid)
    }
}
