//! Dropout on a GPU.

use candle_core::{CudaDevice, Storage};

use super::{Dropout, OP, blocks};
use crate::dispatch::{View, gpu};
use crate::error::Result;
use crate::random::math::{Real, Sample};
use crate::runtime::{self, Grid, Module, module};

static MODULE: Module = module!("random_dropout");

pub(super) fn apply<T: Sample>(device: &CudaDevice, op: &Dropout, input: View) -> Result<Storage> {
    let (len, input) = (input.elem_count(), input.gpu_values::<T>()?);
    let mut output = runtime::alloc::<T>(device, len)?;
    let kernel = MODULE.kernel_for(device, OP, T::DTYPE)?;
    let draw = match op.on_gpu.get() {
        Some(draw) => draw,
        None => {
            let draw = op.generator.reserve_on(device, blocks(len))?;
            op.on_gpu.get_or_init(|| draw)
        }
    };
    kernel
        .arg(&input)
        .arg(&mut output)
        .arg(&len)
        .arg(draw)
        .arg(&op.threshold)
        .arg(&T::Real::of(op.scale))
        .launch(Grid::packets::<T>(len))?;
    Ok(gpu::storage(output, device))
}
