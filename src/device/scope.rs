//! The per-thread stack of device scopes.

use std::cell::RefCell;
use std::marker::PhantomData;

use candle_core::{Device, DeviceLocation};

use super::detect::local_gpu;
use super::spec::{Handle, IntoDevice, Spec};
use crate::env::Process;
use crate::error::Result;
use crate::platform;

thread_local! {
    static SCOPES: RefCell<Scopes> =
        const { RefCell::new(Scopes { open: Vec::new(), gpu: None, last_id: 0 }) };
}

struct Scopes {
    open: Vec<Scope>,
    /// The GPU that was selected outside every CUDA scope.
    gpu: Option<usize>,
    last_id: u64,
}

struct Scope {
    id: u64,
    selection: Selection,
}

/// What a scope makes current.
#[derive(Clone, Debug)]
pub(crate) struct Selection {
    device: Handle,
    /// The current GPU, or `None` to leave that to the outer scopes.
    gpu: Option<usize>,
}

impl Selection {
    /// As on a new thread.
    pub(crate) const NONE: Self = Self {
        device: Handle::Registered(&Device::Cpu),
        gpu: None,
    };

    pub(crate) fn current() -> Self {
        Self {
            device: Handle::of(&current_device()),
            gpu: with_scopes(|scopes| *scopes.selected_gpu()).flatten(),
        }
    }

    pub(crate) fn enter(self) -> DeviceGuard {
        let id = with_scopes(|scopes| {
            scopes.last_id += 1;
            scopes.open.push(Scope {
                id: scopes.last_id,
                selection: self,
            });
            scopes.last_id
        });
        DeviceGuard {
            id: id.unwrap_or(0),
            not_send: PhantomData,
        }
    }
}

impl Scopes {
    fn selected_gpu(&mut self) -> &mut Option<usize> {
        let mut inside_out = self
            .open
            .iter_mut()
            .rev()
            .map(|scope| &mut scope.selection.gpu);
        inside_out
            .find(|gpu| gpu.is_some())
            .unwrap_or(&mut self.gpu)
    }
}

/// `None` once the thread is ending and its scopes are gone.
fn with_scopes<R>(body: impl FnOnce(&mut Scopes) -> R) -> Option<R> {
    SCOPES
        .try_with(|scopes| body(&mut scopes.borrow_mut()))
        .ok()
}

/// Ends a scope when it is dropped. Guards may be dropped in any order: the innermost one that is
/// still alive decides. The default guard ends no scope.
///
/// A scope belongs to its thread:
///
/// ```compile_fail,E0277
/// let guard = candle_accelerator::set_device("cpu").unwrap();
/// std::thread::spawn(move || drop(guard));
/// ```
#[derive(Debug, Default)]
#[must_use = "the scope ends when the guard is dropped: write `let _scope = ...`, not `let _ = ...`"]
pub struct DeviceGuard {
    id: u64,
    not_send: PhantomData<*const ()>,
}

impl Drop for DeviceGuard {
    fn drop(&mut self) {
        with_scopes(|scopes| {
            if scopes.open.pop_if(|scope| scope.id == self.id).is_none() {
                scopes.open.retain(|scope| scope.id != self.id);
            }
        });
    }
}

/// Makes a device current on this thread until the guard is dropped. Scopes nest.
///
/// ```
/// use candle_accelerator::{self as accel, candle_core::DType};
///
/// let _scope = accel::set_device(accel::detect_default_device()?)?;
/// let x = accel::zeros((2, 3), DType::F32)?;
/// assert!(x.device().same_device(&accel::current_device()));
/// # Ok::<(), accel::Error>(())
/// ```
///
/// # Errors
/// As [`device`](crate::device()).
pub fn set_device(spec: impl IntoDevice) -> Result<DeviceGuard> {
    let device = spec.into_spec()?.open()?;
    let gpu = match device.location() {
        DeviceLocation::Cuda { gpu_id } => Some(gpu_id),
        _ => None,
    };
    Ok(Selection { device, gpu }.enter())
}

/// Runs `body` with a device current. The outer device returns on success, error and panic.
///
/// # Errors
/// As [`device`](crate::device()), or that of `body`.
pub fn with_device<T>(
    spec: impl IntoDevice,
    body: impl FnOnce() -> candle_core::Result<T>,
) -> candle_core::Result<T> {
    let _scope = set_device(spec)?;
    body()
}

/// The device of this thread's innermost scope. Outside any scope, and so on every new thread, it
/// is the CPU.
pub fn current_device() -> Device {
    with_scopes(|scopes| Some(Device::clone(&scopes.open.last()?.selection.device)))
        .flatten()
        .unwrap_or(Device::Cpu)
}

/// What a bare `"cuda"` means on this thread.
pub(crate) fn current_gpu() -> Result<usize> {
    platform::availability()?;
    match with_scopes(|scopes| *scopes.selected_gpu()).flatten() {
        Some(ordinal) => Ok(ordinal),
        None => Ok(local_gpu(&Process, platform::usable_count())?.0),
    }
}

pub(crate) fn select_gpu(spec: impl IntoDevice) -> Result<()> {
    let spec = spec.into_spec()?;
    if !matches!(spec, Spec::Negative(_)) {
        let ordinal = spec.gpu_ordinal()?;
        platform::gpu_availability(ordinal)?;
        with_scopes(|scopes| *scopes.selected_gpu() = Some(ordinal));
    }
    Ok(())
}
