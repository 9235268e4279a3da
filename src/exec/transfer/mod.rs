//! Moving tensors between devices.

mod containers;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "cuda")]
mod pinned;
mod prefetch;

use candle_core::{Device, Storage, Tensor};

use crate::dispatch::{self, Backward, Gradients, Op, kernel, on_device};
use crate::error::Result;

pub use containers::HoldsTensors;
pub use prefetch::{Prefetch, Prefetched};

const OP: &str = "transfer";

/// A value whose tensors can move to another device: a `Tensor`, and whatever
/// [holds some](HoldsTensors).
///
/// ```
/// use candle_accelerator::{self as accel, SupportsDeviceTransfer};
///
/// let device = accel::detect_default_device()?;
/// let mut batch = (accel::tensor(&[0.5f32, 1.5])?, accel::tensor(&[3u32, 7])?);
/// batch.transfer(&device, true)?;
/// assert!(batch.1.device().same_device(&device));
/// # Ok::<(), accel::Error>(())
/// ```
pub trait SupportsDeviceTransfer {
    /// Replaces each tensor by its copy on `device`, unless it is already there. Gradients flow
    /// back through the copy.
    ///
    /// With `non_blocking`, an upload from the host overlaps with the work that the GPU already
    /// has. The source may be dropped or changed at once, and every later op sees the finished
    /// values. Downloads, and uploads that record a gradient, always block. Copies between GPUs
    /// never do.
    ///
    /// # Errors
    /// If memory runs out, or inside a graph capture. The value is then as it was.
    fn transfer(&mut self, device: &Device, non_blocking: bool) -> Result<()>;
}

impl<T: HoldsTensors + ?Sized> SupportsDeviceTransfer for T {
    fn transfer(&mut self, device: &Device, non_blocking: bool) -> Result<()> {
        InFlight::start(self, device, non_blocking)?.land(self)
    }
}

/// Gives a copy, after making its device wait for it if it is still under way.
type Arrival = Box<dyn FnOnce() -> Result<Tensor> + Send>;

/// The copies of one value's tensors, in the order in which it visits them.
struct InFlight(Vec<Arrival>);

impl InFlight {
    fn start(
        value: &mut (impl HoldsTensors + ?Sized),
        device: &Device,
        non_blocking: bool,
    ) -> Result<Self> {
        let mut sources = Vec::new();
        value.visit_tensors(&mut |tensor| sources.push(tensor.clone()));
        let start = |source: &Tensor| match source.device() {
            Device::Cpu if non_blocking && device.is_cuda() && !source.track_op() => {
                on_device!(
                    OP,
                    device,
                    cpu => Ok(arrived(source.clone())),
                    cuda(device) => cuda::start_upload(source, device),
                )
            }
            _ => moved(source, device).map(arrived),
        };
        sources.iter().map(start).collect::<Result<_>>().map(Self)
    }

    fn land(self, value: &mut (impl HoldsTensors + ?Sized)) -> Result<()> {
        let copies: Vec<_> = self
            .0
            .into_iter()
            .map(|arrive| arrive())
            .collect::<Result<_>>()?;
        let mut copies = copies.into_iter();
        value.visit_tensors(&mut |tensor| {
            if let Some(copy) = copies.next() {
                *tensor = copy;
            }
        });
        Ok(())
    }
}

fn arrived(tensor: Tensor) -> Arrival {
    Box::new(|| Ok(tensor))
}

/// `source` on `device`, by the blocking path.
pub(crate) fn moved(source: &Tensor, device: &Device) -> Result<Tensor> {
    let from = source.device();
    if from.same_device(device) {
        return Ok(source.clone());
    }
    let gpus = [from, device].map(|device| match device.location() {
        candle_core::DeviceLocation::Cuda { gpu_id } => Some(gpu_id),
        _ => None,
    });
    let _passes: Vec<_> = (gpus.into_iter().flatten())
        .map(|ordinal| crate::runtime::outside_capture("transfer", ordinal))
        .collect::<Result<_>>()?;

    Ok(match (from, device) {
        (Device::Cuda(_), Device::Cuda(_)) => copied(source, device)?,
        (Device::Metal(_), _) | (_, Device::Metal(_)) => source.to_device(device)?,
        // Only candle can record a gradient between host and GPU. It moves a view's whole storage.
        _ if source.track_op() => copied(source, from)?.to_device(device)?,
        (Device::Cpu, _) => on_device!(
            OP,
            device,
            cpu => Ok(source.clone()),
            cuda(device) => cuda::upload(source, device),
        )?,
        (Device::Cuda(_), Device::Cpu) => {
            let values = kernel!(OP, with_element, to_host(; source))?;
            dispatch::tensor_from(values, source.shape())
        }
    })
}

/// A contiguous copy with new storage. `device` is the source's own, or both are GPUs.
pub(crate) fn copied(source: &Tensor, device: &Device) -> Result<Tensor> {
    dispatch::apply(CopyTo(device.clone()), &[source], source.shape())
}

/// The values in row-major order, on any device, for an op to give as its own output.
pub(crate) fn copied_storage(source: &Tensor) -> Result<Storage> {
    if dispatch::runs_kernels(source.device().location()) {
        return kernel!(OP, with_element, copy(source.device(); source));
    }
    let dense = source.detach().force_contiguous()?;
    let (storage, layout) = dense.storage_and_layout();
    Ok(storage.try_clone(layout)?)
}

/// A contiguous copy with new storage and no history, on any device.
pub(crate) fn detached_copy(source: &Tensor) -> Result<Tensor> {
    Ok(dispatch::tensor_from(
        copied_storage(source)?,
        source.shape(),
    ))
}

/// Unlike candle's copy between GPUs, this keeps the source alive until it has been read.
struct CopyTo(Device);

impl Op for CopyTo {
    type Saved = ();

    fn name(&self) -> &'static str {
        OP
    }

    fn forward(&self, inputs: &[&Tensor]) -> Result<(Storage, ())> {
        let source = inputs[0];
        Ok((kernel!(OP, with_element, copy(&self.0; source))?, ()))
    }

    fn backward(&self, pass: Backward<()>) -> Result<Gradients> {
        Ok(vec![Some(moved(pass.grad, pass.inputs[0].device())?)])
    }
}
