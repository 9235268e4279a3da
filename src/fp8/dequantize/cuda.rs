//! Dequantising on a GPU.

use candle_core::{CudaDevice, Storage};

use crate::dispatch::{Float, View, gpu};
use crate::fp8::Quantized;
use crate::fp8::launch::{MODULE, Teams};
use crate::fp8::tiling::Tiling;
use crate::{Result, runtime};

pub(super) fn dequantize<T: Float>(
    device: &CudaDevice,
    source: &Quantized,
    codes: View,
    scales: View,
) -> Result<Storage> {
    let tiling = Tiling::new(source.scaling, codes.dims());
    let teams = Teams::new::<T>(tiling);
    let (codes, scales) = (codes.gpu_values::<u8>()?, scales.gpu_values::<f32>()?);
    let mut values = runtime::alloc::<T>(device, tiling.len)?;
    MODULE
        .kernel_for(device, "fp8_dequantize", T::DTYPE)?
        .arg(&teams)
        .arg(&source.format.codec())
        .arg(&codes)
        .arg(&scales)
        .arg(&mut values)
        .launch(teams.grid())?;
    Ok(gpu::storage(values, device))
}
