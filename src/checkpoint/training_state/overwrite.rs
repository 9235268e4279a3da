//! Setting a tensor from the host without allocating, so that a restore cannot run out of memory.

use candle_core::{Device, Tensor};

use crate::error::Result;
use crate::exec::moved;
use crate::ops::gradients;

/// Both are contiguous and of one shape and dtype, and `values` is on the CPU.
pub(super) fn overwrite(target: &Tensor, values: &Tensor) -> Result<()> {
    match target.device() {
        _ if target.elem_count() == 0 => Ok(()),
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => upload(device, target, values),
        Device::Cpu => Ok(gradients::overwrite(target, values)?),
        other => Ok(gradients::overwrite(target, &moved(values, other)?)?),
    }
}

#[cfg(feature = "cuda")]
fn upload(device: &candle_core::CudaDevice, target: &Tensor, values: &Tensor) -> Result<()> {
    use super::OP;
    use crate::dispatch::{as_cpu, cpu_values, edit, with_element};
    use crate::error::During;
    use crate::runtime::{ordinal, outside_capture};

    let _pass = outside_capture(OP, ordinal(device))?;
    let (storage, layout) = values.storage_and_layout();
    with_element!(target.dtype(), OP, T => {
        let values = cpu_values::<T>(as_cpu(&storage)?, layout)?;
        edit(OP, target, |memory| {
            let mut memory = memory.gpu_values::<T>(target.layout())?;
            device.cuda_stream().memcpy_htod(&*values, &mut memory).during("cuMemcpyHtoDAsync")
        })
    })
}
