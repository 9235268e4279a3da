//! Packing on a GPU.

use candle_core::{CudaDevice, Storage};

use super::{packed_dims, row_len};
use crate::Result;
use crate::dispatch::{View, gpu};
use crate::fp8::launch::MODULE;
use crate::runtime::{self, Grid};

pub(super) fn pack(device: &CudaDevice, codes: View) -> Result<Storage> {
    let (len, cols) = (
        packed_dims(codes.dims()).iter().product(),
        row_len(codes.dims()),
    );
    let codes = codes.gpu_values::<u8>()?;
    let mut bytes = runtime::alloc::<u8>(device, len)?;
    let kernel = MODULE.kernel(device, "fp8_pack")?;
    kernel
        .arg(&codes)
        .arg(&mut bytes)
        .arg(&len)
        .arg(&cols)
        .launch(Grid::packets::<u8>(len))?;
    Ok(gpu::storage(bytes, device))
}
