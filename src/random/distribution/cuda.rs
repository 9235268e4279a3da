//! The launch of any distribution's kernel.

use candle_core::{CudaDevice, CudaStorage, WithDType};
use cudarc::driver::DeviceRepr;

use super::{Distribution, Fill};
use crate::error::Result;
use crate::runtime::{self, Grid, Module, module};

static MODULE: Module = module!("random");

#[repr(transparent)]
struct Parameters<D>(D);

// SAFETY: every distribution is a `repr(C)` struct of numbers, laid out as its kernel expects.
unsafe impl<D: Distribution> DeviceRepr for Parameters<D> {}

pub(super) fn fill<D: Distribution>(
    Fill {
        distribution,
        generator,
        len,
    }: Fill<D>,
    device: &CudaDevice,
) -> Result<CudaStorage> {
    let mut values = runtime::alloc::<D::Value>(device, len)?;
    if len > 0 {
        // Packets for each thread: several, once there are enough threads to fill a GPU.
        let share = (values.num_bytes() >> 21).clamp(1, 8);
        MODULE
            .kernel_for(device, D::NAME, D::Value::DTYPE)?
            .arg(&mut values)
            .arg(&len)
            .arg(&generator.reserve_on(device, distribution.blocks(len))?)
            .arg(&Parameters(distribution))
            .launch(Grid::packets::<D::Value>(len.div_ceil(share)))?;
    }
    Ok(CudaStorage::wrap_cuda_slice(values, device.clone()))
}
