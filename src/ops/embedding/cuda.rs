//! The embedding on a GPU.

use candle_core::{CudaDevice, Storage};
use cudarc::driver::CudaSlice;

use super::{Embedding, OP};
use crate::dispatch::gpu::{self, Teams};
use crate::dispatch::{Float, View};
use crate::error::{Error, Result};
use crate::ops::indices::OnGpu;
use crate::runtime::{self, Grid, Module, module};

static MODULE: Module = module!("embedding");

/// `FIRST_RUN` in `embedding.cu`.
const FIRST_RUN: usize = 256;

pub(super) fn forward<T: Float>(
    device: &CudaDevice,
    op: Embedding,
    table: View,
    indices: View,
) -> Result<Storage> {
    let (count, table) = (indices.elem_count(), table.gpu_rows::<T>()?);
    let width = table.layout.width;
    let mut output = runtime::alloc::<T>(device, count * width)?;
    MODULE
        .kernel_for(device, "embedding", T::DTYPE)?
        .arg(&count)
        .arg(&width)
        .arg(&table)
        .arg(&op.rows)
        .arg(&OnGpu::new(indices)?.from(0))
        .arg(&op.padding)
        .arg(&runtime::fault_address(device)?)
        .arg(&mut output)
        .launch(Grid::row_packets::<T>(count, width))?;
    Ok(gpu::storage(output, device))
}

pub(super) fn backward<T: Float>(
    device: &CudaDevice,
    op: Embedding,
    grad: View,
    indices: View,
) -> Result<Storage> {
    let (uses, grad) = (sorted_uses(device, op, indices)?, grad.gpu_rows::<T>()?);
    let teams = Teams::new::<T>(op.rows, grad.layout.width);
    let mut grad_table = runtime::alloc::<T>(device, teams.rows * teams.width)?;
    MODULE
        .kernel_for(device, "embedding_backward", T::DTYPE)?
        .arg(&teams)
        .arg(&uses)
        .arg(&uses.len())
        .arg(&grad)
        .arg(&mut grad_table)
        .launch(teams.grid())?;
    Ok(gpu::storage(grad_table, device))
}

/// `index * count + position` for each of the `count` indices, by a merge sort.
fn sorted_uses(device: &CudaDevice, op: Embedding, indices: View) -> Result<CudaSlice<u64>> {
    let count = indices.elem_count();
    if (op.rows + 1).checked_mul(count).is_none() {
        let reason = format!("{count} indices into {} rows are too many to sort", op.rows);
        return Err(Error::unsupported(OP, reason));
    }
    let mut keys = runtime::alloc::<u64>(device, count)?;
    MODULE
        .kernel(device, "embedding_sort")?
        .arg(&OnGpu::new(indices)?.from(0))
        .arg(&count)
        .arg(&op.rows)
        .arg(&mut keys)
        .launch(Grid::new(count.div_ceil(FIRST_RUN), FIRST_RUN as u32))?;
    let mut run = FIRST_RUN;
    while run < count {
        let mut merged = runtime::alloc::<u64>(device, count)?;
        MODULE
            .kernel(device, "embedding_merge")?
            .arg(&keys)
            .arg(&count)
            .arg(&run)
            .arg(&mut merged)
            .launch(Grid::threads(count))?;
        (keys, run) = (merged, 2 * run);
    }
    Ok(keys)
}
