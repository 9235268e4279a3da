//! Changing a tensor in place. candle grants write access only to an in-place op.

use std::cell::Cell;

use candle_core::{CpuStorage, InplaceOp1, Layout, Tensor, WithDType};

use super::{cpu_values_mut, no_kernel};
use crate::error::Result;

/// The storage of a tensor that is locked for writing.
pub(crate) enum Target<'a> {
    Cpu(&'a mut CpuStorage),
    #[cfg(feature = "cuda")]
    Cuda(&'a mut candle_core::CudaStorage),
}

impl<'a> Target<'a> {
    /// The values of a contiguous view on the CPU.
    pub(crate) fn values<T: WithDType>(self, layout: &Layout) -> Result<&'a mut [T]> {
        match self {
            Self::Cpu(storage) => cpu_values_mut(storage, layout),
            #[cfg(feature = "cuda")]
            Self::Cuda(_) => Err(crate::Error::argument(
                "storage",
                "expected a tensor on the CPU",
            )),
        }
    }

    /// The values of a contiguous view on a GPU.
    #[cfg(feature = "cuda")]
    pub(crate) fn gpu_values<T: super::Element>(
        self,
        layout: &Layout,
    ) -> Result<cudarc::driver::CudaViewMut<'a, T>> {
        match self {
            Self::Cpu(_) => Err(crate::Error::argument(
                "storage",
                "expected a tensor on a GPU",
            )),
            Self::Cuda(storage) => super::gpu::view_mut(storage, layout),
        }
    }
}

/// Lends `tensor`'s storage to `body`.
pub(crate) fn edit(
    op: &'static str,
    tensor: &Tensor,
    body: impl FnOnce(Target) -> Result<()>,
) -> Result<()> {
    if tensor.device().is_metal() {
        return Err(no_kernel(op, tensor.device()));
    }
    // candle takes the strides of a `[5, 0]` tensor for a broadcast, and refuses it.
    let flat = (tensor.elem_count() == 0)
        .then(|| tensor.detach().flatten_all())
        .transpose()?;
    let tensor = flat.as_ref().unwrap_or(tensor);
    Ok(tensor.inplace_op1(&Edit(op, Cell::new(Some(body))))?)
}

/// Lends the values of a contiguous tensor on the CPU to `body`.
pub(crate) fn edit_values<T: WithDType>(
    op: &'static str,
    tensor: &Tensor,
    body: impl FnOnce(&mut [T]) -> Result<()>,
) -> Result<()> {
    edit(op, tensor, |target| body(target.values(tensor.layout())?))
}

struct Edit<F>(&'static str, Cell<Option<F>>);

impl<F: FnOnce(Target) -> Result<()>> Edit<F> {
    fn run(&self, target: Target) -> candle_core::Result<()> {
        Ok(self.1.take().map_or(Ok(()), |body| body(target))?)
    }
}

impl<F: FnOnce(Target) -> Result<()>> InplaceOp1 for Edit<F> {
    fn name(&self) -> &'static str {
        self.0
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> candle_core::Result<()> {
        self.run(Target::Cpu(storage))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(
        &self,
        storage: &mut candle_core::CudaStorage,
        _: &Layout,
    ) -> candle_core::Result<()> {
        self.run(Target::Cuda(storage))
    }
}
