//! Pooling and upsampling on a GPU. The backward pass gathers, so its sums have a fixed order.

use candle_core::{CudaDevice, Storage};
use cudarc::driver::{CudaSlice, DeviceRepr};

use super::Resample;
use crate::dispatch::{Element, Float, View, gpu};
use crate::error::Result;
use crate::runtime::{self, Grid, Module, module};

static MODULE: Module = module!("resample");

/// With fewer threads than this, a large card would wait for memory.
const ENOUGH_THREADS: usize = 1 << 18;

const _: () = assert!(size_of::<Resample>() == 96);

// SAFETY: it is `repr(C)` and plain data.
unsafe impl DeviceRepr for Resample {}

impl Resample {
    /// How many threads each of `area` pixels has, and their grid.
    fn threads(&self, area: usize) -> (usize, Grid) {
        let groups = (self.planes.div_ceil(gpu::PLANES)).min(ENOUGH_THREADS.div_ceil(area.max(1)));
        (groups, Grid::threads(groups * area))
    }

    /// What the kernel `name` finds for each output.
    fn gathered<T: Float, Out: Element>(
        &self,
        device: &CudaDevice,
        name: &str,
        x: View,
    ) -> Result<CudaSlice<Out>> {
        let mut output = runtime::alloc::<Out>(device, self.planes * self.areas()[1])?;
        let (groups, grid) = self.threads(self.areas()[1]);
        (MODULE.kernel_for(device, name, T::DTYPE)?)
            .arg(self)
            .arg(&groups)
            .arg(&x.gpu_values::<T>()?)
            .arg(&mut output)
            .launch(grid)?;
        Ok(output)
    }
}

pub(super) fn forward<T: Float>(device: &CudaDevice, op: &Resample, x: View) -> Result<Storage> {
    Ok(gpu::storage(
        op.gathered::<T, T>(device, "resample", x)?,
        device,
    ))
}

pub(super) fn backward<T: Float>(
    device: &CudaDevice,
    op: &Resample,
    grad: View,
    x: Option<View>,
) -> Result<Storage> {
    let sources = x
        .map(|x| op.gathered::<T, i64>(device, "resample_sources", x))
        .transpose()?;
    let mut grad_x = runtime::alloc::<T>(device, op.planes * op.areas()[0])?;
    let (groups, grid) = op.threads(op.areas()[0]);
    (MODULE.kernel_for(device, "resample_backward", T::DTYPE)?)
        .arg(op)
        .arg(&groups)
        .arg(&grad.gpu_values::<T>()?)
        .arg(&gpu::or_null(sources.as_ref()))
        .arg(&mut grad_x)
        .launch(grid)?;
    Ok(gpu::storage(grad_x, device))
}
