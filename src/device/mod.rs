//! Where work goes: ways to name a device, scopes, and the default device.

mod detect;
mod scope;
mod spec;

use candle_core::Device;

use crate::error::{Location, Result};

pub(crate) use detect::default_location;
pub use detect::detect_default_device;
pub use scope::{DeviceGuard, current_device, set_device, with_device};
pub(crate) use scope::{Selection, current_gpu, select_gpu};
pub use spec::IntoDevice;
pub(crate) use spec::{gpu_ordinal, locate};

/// The handle for a device: the same one each time, on every thread.
///
/// The first call for a GPU opens it. Use this in place of `Device::new_cuda`, whose handles each
/// have their own stream, so that tensors from two of them race.
///
/// ```
/// use candle_accelerator as accel;
///
/// let device = accel::device(if accel::cuda::is_available() { "cuda:0" } else { "cpu" })?;
/// assert!(device.same_device(&accel::device(device.location())?));
/// # Ok::<(), accel::Error>(())
/// ```
///
/// # Errors
/// If `spec` is malformed, or names a GPU that does not exist or cannot be used.
pub fn device(spec: impl IntoDevice) -> Result<Device> {
    Ok(Device::clone(&*spec.into_spec()?.open()?))
}

/// A device's name, in the form that [`device`] accepts: `cpu` or `cuda:1`.
pub fn device_name(device: &Device) -> String {
    Location(device.location()).to_string()
}

/// [`current_device`] and [`set_device`] as an interface, for code that injects or fakes them.
pub trait DeviceContext {
    /// The device that new tensors go to.
    fn current_device(&self) -> Device;

    /// Makes `device` current until the guard is dropped. A fake can return
    /// `DeviceGuard::default()`.
    ///
    /// # Errors
    /// If the device cannot be used.
    fn set_device(&self, device: &Device) -> Result<DeviceGuard>;
}

/// The [`DeviceContext`] of this thread's real scopes.
#[derive(Clone, Copy, Debug, Default)]
pub struct StandardDeviceContext;

impl DeviceContext for StandardDeviceContext {
    fn current_device(&self) -> Device {
        current_device()
    }

    fn set_device(&self, device: &Device) -> Result<DeviceGuard> {
        set_device(device)
    }
}
