//! `multinomial` on a GPU.

use std::mem;

use candle_core::{CudaDevice, Storage};
use cudarc::driver::{CudaSlice, DeviceRepr};

use super::{Multinomial, Summary};
use crate::dispatch::View;
use crate::dispatch::gpu::{self, Contiguous};
use crate::error::{During, Result};
use crate::random::math::Sample;
use crate::runtime::{self, Grid, Module, module};

static MODULE: Module = module!("random_multinomial");

// SAFETY: it is `repr(C)` and plain data.
unsafe impl DeviceRepr for Summary {}

pub(super) fn sample<T: Sample>(
    device: &CudaDevice,
    op: &Multinomial,
    weights: View,
) -> Result<Storage> {
    let weights = weights.gpu_values::<T>()?;
    let mut indices = runtime::alloc::<u32>(device, op.rows * op.samples)?;
    if op.rows > 0 {
        let summaries = checked_summaries(op, device, &weights)?;
        let method = if op.races { race } else { search };
        method(op, device, &weights, &summaries, &mut indices)?;
    }
    Ok(gpu::storage(indices, device))
}

/// One block for each row, of as many warps as the row can keep busy.
fn by_rows(op: &Multinomial) -> Grid {
    Grid::new(
        op.rows,
        op.categories.div_ceil(4).next_multiple_of(32).min(1024) as u32,
    )
}

fn checked_summaries<T: Sample>(
    op: &Multinomial,
    device: &CudaDevice,
    weights: &Contiguous<T>,
) -> Result<CudaSlice<Summary>> {
    let mut summaries = runtime::alloc(device, op.rows)?;
    MODULE
        .kernel_for(device, "summarise", T::DTYPE)?
        .arg(weights)
        .arg(&op.categories)
        .arg(&mut summaries)
        .launch(by_rows(op))?;
    let stream = device.cuda_stream();
    let on_host = stream.clone_dtoh(&summaries).during("cuMemcpyDtoHAsync")?;
    // The driver may finish a copy to pageable memory before it returns, but does not promise to.
    stream.synchronize().during("cuStreamSynchronize")?;
    op.check(&on_host)?;
    Ok(summaries)
}

fn search<T: Sample>(
    op: &Multinomial,
    device: &CudaDevice,
    weights: &Contiguous<T>,
    summaries: &CudaSlice<Summary>,
    indices: &mut CudaSlice<u32>,
) -> Result<()> {
    let mut sums = runtime::alloc::<u64>(device, op.rows * op.categories)?;
    MODULE
        .kernel_for(device, "running_sums", T::DTYPE)?
        .arg(weights)
        .arg(&op.categories)
        .arg(summaries)
        .arg(&op.full_scale())
        .arg(&mut sums)
        .launch(by_rows(op))?;
    let len = indices.len();
    MODULE
        .kernel(device, "search")?
        .arg(&sums)
        .arg(&op.categories)
        .arg(&op.samples)
        .arg(&op.generator.reserve_on(device, op.blocks())?)
        .arg(indices)
        .arg(&len)
        .launch(Grid::threads(len))
}

/// A merge sort of each row that keeps only the first `samples` of every run.
fn race<T: Sample>(
    op: &Multinomial,
    device: &CudaDevice,
    weights: &Contiguous<T>,
    summaries: &CudaSlice<Summary>,
    indices: &mut CudaSlice<u32>,
) -> Result<()> {
    let len = op.rows * op.categories;
    // An `Arrival` is two words.
    let mut arrivals = runtime::alloc::<u64>(device, 2 * len)?;
    let mut merged = runtime::alloc::<u64>(device, 2 * len)?;
    MODULE
        .kernel_for(device, "arrive", T::DTYPE)?
        .arg(weights)
        .arg(&op.categories)
        .arg(summaries)
        .arg(&op.generator.reserve_on(device, op.blocks())?)
        .arg(&mut arrivals)
        .arg(&len)
        .launch(Grid::threads(len))?;

    let merge = MODULE.kernel(device, "merge")?;
    for level in 0..op.categories.next_power_of_two().ilog2() {
        merge
            .arg(&arrivals)
            .arg(&op.categories)
            .arg(&op.samples)
            .arg(&level)
            .arg(&mut merged)
            .arg(&len)
            .launch(Grid::threads(len))?;
        mem::swap(&mut arrivals, &mut merged);
    }

    let len = indices.len();
    MODULE
        .kernel(device, "winners")?
        .arg(&arrivals)
        .arg(&op.categories)
        .arg(&op.samples)
        .arg(indices)
        .arg(&len)
        .launch(Grid::threads(len))
}
