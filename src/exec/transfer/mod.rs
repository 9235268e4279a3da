//! Moving tensors between devices.

mod containers;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "cuda")]
mod pinned;
mod prefetch;

use std::cmp::Ordering;
use std::collections::HashMap;
use std::sync::atomic::{self, AtomicBool};

use candle_core::{Device, Storage, Tensor, Var};

use crate::dispatch::{
    self, Backward, Gradients, Op, kernel, on_device, read_values, with_element,
};
use crate::error::{Error, Result};

pub use containers::HoldsTensors;
pub(crate) use containers::{holds_tensors, visit_broadcast};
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
    /// A `Var`, or one in a `VarMap`, becomes a new variable on `device`, and the tensors of this
    /// value that were that variable become the new one. So move a model together with its map, as
    /// `(variables, model)`, and make the optimiser afterwards. Alone, a variable's tensor becomes
    /// a copy, which misses the variable's updates: a backward pass that finds it stale is an error.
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

/// The copies of one value's tensors. One that it holds twice has one copy.
struct InFlight {
    copies: Vec<Arrival>,
    /// Which copy is for each tensor, in the order in which the value visits them.
    places: Vec<usize>,
}

impl InFlight {
    fn start(
        value: &mut (impl HoldsTensors + ?Sized),
        device: &Device,
        non_blocking: bool,
    ) -> Result<Self> {
        let (mut sources, mut places, mut by_id) = (Vec::new(), Vec::new(), HashMap::new());
        value.visit_tensors(&mut |tensor| {
            let place = *by_id.entry(tensor.id()).or_insert(sources.len());
            if place == sources.len() {
                sources.push((tensor.clone(), false));
            }
            sources[place].1 |= containers::is_visiting_var();
            places.push(place);
        });
        let start = |(source, is_var): &(Tensor, bool)| match source.device() {
            from if *is_var && !from.same_device(device) => {
                let variable = Var::from_tensor(&moved(&source.detach(), device)?)?;
                Ok(arrived(variable.into_inner()))
            }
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
        let copies = sources.iter().map(start).collect::<Result<_>>()?;
        Ok(Self { copies, places })
    }

    fn land(self, value: &mut (impl HoldsTensors + ?Sized)) -> Result<()> {
        let copies: Vec<_> = self
            .copies
            .into_iter()
            .map(|arrive| arrive())
            .collect::<Result<_>>()?;
        let mut places = self.places.into_iter();
        value.visit_tensors(&mut |tensor| {
            if let Some(place) = places.next() {
                *tensor = copies[place].clone();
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

    let copy_on = |target: &Device| {
        let op = CopyTo {
            target: target.clone(),
            may_go_stale: true,
        };
        dispatch::apply(op, &[source], source.shape())
    };
    Ok(match (from, device) {
        (Device::Cuda(_), Device::Cuda(_)) => copy_on(device)?,
        (Device::Metal(_), _) | (_, Device::Metal(_)) => source.to_device(device)?,
        // Only candle can record a gradient between host and GPU. It moves a view's whole storage.
        _ if source.track_op() => copy_on(from)?.to_device(device)?,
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
    let op = CopyTo {
        target: device.clone(),
        may_go_stale: false,
    };
    dispatch::apply(op, &[source], source.shape())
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
struct CopyTo {
    target: Device,
    /// Whether a user may keep the copy from one training step to the next.
    may_go_stale: bool,
}

impl Op for CopyTo {
    /// Whether a backward pass has been here.
    type Saved = AtomicBool;

    fn name(&self) -> &'static str {
        OP
    }

    fn forward(&self, inputs: &[&Tensor]) -> Result<(Storage, AtomicBool)> {
        let source = inputs[0];
        let values = kernel!(OP, with_element, copy(&self.target; source))?;
        Ok((values, AtomicBool::new(false)))
    }

    fn backward(&self, pass: Backward<AtomicBool>) -> Result<Gradients> {
        // Comparing waits for the GPU, which a copy that is made for each step is spared.
        if self.may_go_stale && pass.saved.swap(true, atomic::Ordering::Relaxed) {
            ensure_up_to_date(pass.output, pass.inputs[0])?;
        }
        Ok(vec![Some(moved(pass.grad, pass.inputs[0].device())?)])
    }
}

fn ensure_up_to_date(copy: &Tensor, source: &Tensor) -> Result<()> {
    let [copy, source] = [copy, source].map(|tensor| moved(&tensor.detach(), &Device::Cpu));
    let (copy, source) = (copy?, source?);
    let differs = with_element!(source.dtype(), OP, T => read_values(&copy, |copy: &[T]| {
        let differ = |(a, b): (&T, &T)| a.partial_cmp(b).is_some_and(Ordering::is_ne);
        read_values(&source, |source| Ok(copy.iter().zip(source).any(differ)))
    }))?;
    let reason = "a variable has changed since its tensor was moved, and the model still computes with the old \
        copy; move the model together with its VarMap, as `(variables, model).transfer(..)`, and make the \
        optimiser afterwards";
    match differs {
        true => Err(Error::argument(OP, reason)),
        false => Ok(()),
    }
}
