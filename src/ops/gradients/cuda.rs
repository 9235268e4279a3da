//! The gradients' norm, clipping and sums on a GPU.

use candle_core::{CudaDevice, Tensor};

use super::OP;
use crate::dispatch::gpu::{self, Entry, Table, address, with_addresses};
use crate::dispatch::{tensor_from, with_narrow_float};
use crate::error::Result;
use crate::runtime::{self, Grid, Module, module};

static MODULE: Module = module!("gradients");

/// With this many to a block, a single block soon adds up the sums of a large model.
const RUNS: u32 = 16;

pub(super) fn norm(device: &CudaDevice, gradients: &[&Tensor]) -> Result<Tensor> {
    let entry = |gradient: &&Tensor| Ok(Entry::new(gradient, [address(gradient)?]));
    let entries = gradients.iter().map(entry).collect::<Result<Vec<_>>>()?;
    let tables = || Table::all(&entries, RUNS as usize);
    with_addresses(device, [], || {
        let mut sums = runtime::alloc::<f64>(device, tables().map(|(_, blocks)| blocks).sum())?;
        let (mut norm, mut count) = (runtime::alloc::<f32>(device, 1)?, 0);
        for (table, blocks) in tables() {
            MODULE
                .kernel(device, "gradients_squares")?
                .arg(&table)
                .arg(&RUNS)
                .arg(&mut sums.slice_mut(count..))
                .launch(Table::grid(blocks))?;
            count += blocks;
        }
        MODULE
            .kernel(device, "gradients_norm")?
            .arg(&sums)
            .arg(&count)
            .arg(&mut norm)
            .launch(Grid::new(1, 512))?;
        Ok(tensor_from(gpu::storage(norm, device), ()))
    })
}

pub(super) fn clipped(
    device: &CudaDevice,
    gradients: &[&Tensor],
    norm: &Tensor,
    limit: f32,
) -> Result<Vec<Tensor>> {
    let room = |gradient: &&Tensor| {
        with_narrow_float!(gradient.dtype(), OP, T => {
            let values = runtime::alloc::<T>(device, gradient.elem_count())?;
            Ok(tensor_from(gpu::storage(values, device), gradient.shape()))
        })
    };
    let results = gradients.iter().map(room).collect::<Result<Vec<_>>>()?;
    for (table, blocks) in Table::all(&pairs(gradients, &results)?, 1) {
        MODULE
            .kernel(device, "gradients_clip")?
            .arg(&table)
            .arg(&address(norm)?)
            .arg(&limit)
            .launch(Table::grid(blocks))?;
    }
    Ok(results)
}

pub(super) fn add_to(device: &CudaDevice, sums: &[&Tensor], gradients: &[&Tensor]) -> Result<()> {
    let entries = pairs(gradients, sums.iter().copied())?;
    with_addresses(device, sums.iter().copied(), || {
        let kernel = MODULE.kernel(device, "gradients_add")?;
        Table::all(&entries, 1)
            .try_for_each(|(table, blocks)| kernel.arg(&table).launch(Table::grid(blocks)))
    })
}

fn pairs<'a>(
    gradients: &[&Tensor],
    targets: impl IntoIterator<Item = &'a Tensor>,
) -> Result<Vec<Entry>> {
    let entry = |(gradient, target): (&&Tensor, _)| {
        Ok(Entry::new(gradient, [address(gradient)?, address(target)?]))
    };
    gradients.iter().zip(targets).map(entry).collect()
}

/// `distance` is a scalar that nothing else holds.
pub(super) fn pass_verdict(device: &CudaDevice, distance: &Tensor) -> Result<()> {
    MODULE
        .kernel(device, "gradients_verdict")?
        .arg(&address(distance)?)
        .arg(&runtime::fault_address(device)?)
        .launch(Grid::new(1, 1))
}
