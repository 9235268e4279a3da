//! cuBLASLt on one GPU: its handle, its workspace and a cache of plans.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use candle_core::CudaDevice;
use candle_core::backend::BackendDevice;
use cudarc::cublaslt::sys;
use cudarc::driver::{CudaSlice, CudaView, DevicePtr, DevicePtrMut};

use super::plan::{self, ALIGNMENT, Addresses, Handle, Plan};
pub(crate) use super::plan::{Problem, ScaleMode};
use crate::error::{During, Result};
use crate::platform;
use crate::runtime::{self, PerGpu, Scratch};

/// The first compute capability with FP8 tensor cores.
pub(crate) const FP8_CAPABILITY: (i32, i32) = (8, 9);
const HOPPER: (i32, i32) = (9, 0);

/// Beyond this, the plan that has gone unused the longest is dropped.
const MAX_PLANS: usize = 256;

pub(crate) fn capability(device: &CudaDevice) -> Result<(i32, i32)> {
    static CAPABILITIES: PerGpu<(i32, i32)> = PerGpu::new();
    let ask = || {
        device
            .cuda_stream()
            .context()
            .compute_capability()
            .during("cuDeviceGetAttribute")
    };
    CAPABILITIES
        .get_or_try_init(runtime::ordinal(device), ask)
        .copied()
}

/// Whether it is worth asking for any mode but [`ScaleMode::Scalar`].
pub(crate) fn has_scale_modes(device: &CudaDevice) -> Result<bool> {
    // SAFETY: the function takes nothing and returns a number.
    Ok(capability(device)? >= HOPPER && unsafe { sys::cublasLtGetVersion() } >= 12_09_00)
}

/// What a call reads.
pub(crate) struct Inputs<'a, In, Out> {
    pub a: CudaView<'a, In>,
    pub b: CudaView<'a, In>,
    pub scales: Option<[CudaView<'a, f32>; 2]>,
    pub bias: Option<CudaView<'a, Out>>,
}

pub(crate) struct Lt {
    handle: Handle,
    /// The registry's handle, whose stream alone uses `workspace`.
    owner: CudaDevice,
    workspace: Scratch,
    workspace_bytes: usize,
    plans: HashMap<Problem, Entry>,
    clock: u64,
}

struct Entry {
    /// `None` if the library declined, so that it is not asked again.
    plan: Option<Plan>,
    last_use: u64,
}

impl Lt {
    /// The GPU's one instance, with its context current.
    ///
    /// A call writes its addresses into a shared plan, and may queue several kernels that share the
    /// workspace, so calls take turns.
    pub(crate) fn lock(device: &CudaDevice) -> Result<MutexGuard<'static, Self>> {
        static INSTANCES: PerGpu<Mutex<Lt>> = PerGpu::new();
        platform::ensure_not_forked()?;
        let ordinal = runtime::ordinal(device);
        device
            .cuda_stream()
            .context()
            .bind_to_thread()
            .during("cuCtxSetCurrent")?;
        let instance = match INSTANCES.get(ordinal) {
            Some(instance) => instance,
            None => {
                let _pass = runtime::outside_capture("a GPU's first FP8 product", ordinal)?;
                INSTANCES.get_or_try_init(ordinal, || Self::new(ordinal).map(Mutex::new))?
            }
        };
        Ok(instance.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn new(ordinal: usize) -> Result<Self> {
        let owner = runtime::open(ordinal)?.as_cuda_device()?.clone();
        // The sizes that the cuBLAS manual recommends.
        let workspace_bytes = if capability(&owner)? >= HOPPER {
            32 << 20
        } else {
            4 << 20
        };
        Ok(Self {
            handle: Handle::new()?,
            workspace: Scratch::zeroed(&owner, workspace_bytes)?,
            workspace_bytes,
            owner,
            plans: HashMap::new(),
            clock: 0,
        })
    }

    /// The workspace that the problem's algorithm uses, or `None` if there is no algorithm.
    pub(crate) fn prepare(&mut self, problem: &Problem) -> Result<Option<usize>> {
        self.clock += 1;
        if let Some(entry) = self.plans.get_mut(problem) {
            entry.last_use = self.clock;
            return Ok(entry.plan.as_ref().map(Plan::workspace_bytes));
        }
        let stand_in = self.workspace.address() + ALIGNMENT;
        let plan = match Plan::new(&self.handle, problem, self.workspace_bytes, stand_in) {
            Err(error) if plan::is_refusal(&error) => None,
            plan => Some(plan?),
        };
        if self.plans.len() == MAX_PLANS {
            let oldest = self.plans.values().map(|entry| entry.last_use).min();
            self.plans.retain(|_, entry| Some(entry.last_use) != oldest);
        }
        let (bytes, last_use) = (plan.as_ref().map(Plan::workspace_bytes), self.clock);
        self.plans.insert(*problem, Entry { plan, last_use });
        Ok(bytes)
    }

    /// Queues the product on `device`'s stream. False if the library declined it.
    ///
    /// # Safety
    /// The inputs and `d` hold all that the problem describes, and are aligned to 16 bytes. From CUDA
    /// 12.9.1 on, that goes for a scalar scale too.
    pub(crate) unsafe fn multiply<In, Out>(
        &mut self,
        device: &CudaDevice,
        problem: &Problem,
        inputs: &Inputs<In, Out>,
        d: &mut CudaSlice<Out>,
    ) -> Result<bool> {
        self.prepare(problem)?;
        let Some(Entry { plan: slot, .. }) = self.plans.get_mut(problem) else {
            return Ok(false);
        };
        let Some(plan) = slot else { return Ok(false) };

        let stream = device.cuda_stream();
        let rented = (!device.same_device(&self.owner))
            .then(|| runtime::alloc::<u8>(device, plan.workspace_bytes()))
            .transpose()?;
        // Each address comes with a guard that tells a stock handle of the use when it is dropped.
        let (a, b, d) = (
            inputs.a.device_ptr(&stream),
            inputs.b.device_ptr(&stream),
            d.device_ptr_mut(&stream),
        );
        let scales = inputs
            .scales
            .as_ref()
            .map(|[a, b]| [a.device_ptr(&stream), b.device_ptr(&stream)]);
        let bias = inputs.bias.as_ref().map(|bias| bias.device_ptr(&stream));
        let workspace = rented.as_ref().map(|memory| memory.device_ptr(&stream));
        let addresses = Addresses {
            a: a.0,
            b: b.0,
            d: d.0,
            scales: scales.as_ref().map_or([0; 2], |[a, b]| [a.0, b.0]),
            bias: bias.as_ref().map_or(0, |bias| bias.0),
            workspace: workspace
                .as_ref()
                .map_or(self.workspace.address(), |rented| rented.0),
        };
        // SAFETY: `lock` made the context current, the caller answers for the sizes, memory is freed
        // in stream order, and the workspace belongs to this stream.
        match unsafe { plan.launch(&self.handle, &addresses, stream.cu_stream()) } {
            Err(error) if plan::is_refusal(&error) => {
                *slot = None;
                Ok(false)
            }
            launched => launched.map(|()| true),
        }
    }
}
