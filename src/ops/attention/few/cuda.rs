//! Launching the kernels of `kernels/attention_few.cu`.

use candle_core::{CudaDevice, Storage};

use crate::dispatch::{Float, View, gpu};
use crate::error::Result;
use crate::ops::attention::cuda::Arguments;
use crate::ops::attention::problem::Problem;
use crate::runtime::{self, Grid, Module, module};

static MODULE: Module = module!("attention_few");

/// `THREADS` and `ROWS` in the kernel.
const THREADS: u32 = 128;
const ROWS: usize = 4;
/// About what a large card holds at once. It is fixed, so that the bits do not depend on the card.
const BLOCKS: usize = 512;
const MIN_KEYS: usize = 128;

pub(super) fn attend<T: Float>(
    device: &CudaDevice,
    problem: &Problem,
    q: View,
    k: View,
    v: View,
    bias: Option<View>,
    positions: Option<View>,
) -> Result<Storage> {
    let inputs = [q.gpu_rows::<T>()?, k.gpu_rows()?, v.gpu_rows()?];
    let (size, len) = (problem.head_size, q.elem_count());
    let blocks =
        problem.batch * problem.kv_heads * (problem.group() * problem.queries).div_ceil(ROWS);
    let splits = (BLOCKS / blocks)
        .min(problem.keys_for(0..problem.queries).len() / MIN_KEYS)
        .max(1);

    let mut output = runtime::alloc::<T>(device, len)?;
    let partials = gpu::room_if::<f32>(splits > 1, device, len / size * splits * (size + 2))?;
    MODULE
        .kernel_for(device, "attention_few", T::DTYPE)?
        .arg(&Arguments::new(problem, &inputs, bias)?)
        .arg(&positions.map_or(Ok(0), View::address::<u32>)?)
        .arg(&(splits as i32))
        .arg(&gpu::or_null(partials.as_ref()))
        .arg(&mut output)
        .launch(Grid::new(blocks * splits, THREADS))?;
    if let Some(partials) = &partials {
        MODULE
            .kernel_for(device, "attention_join", T::DTYPE)?
            .arg(partials)
            .arg(&(splits as i32))
            .arg(&size)
            .arg(&len)
            .arg(&mut output)
            .launch(Grid::threads(len))?;
    }
    Ok(gpu::storage(output, device))
}
