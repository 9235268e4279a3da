//! Rotary embeddings on a GPU.

use candle_core::{CudaDevice, Storage};
use cudarc::driver::DeviceRepr;

use super::Turn;
use crate::dispatch::{Float, View, gpu};
use crate::error::Result;
use crate::runtime::{self, Grid, Module, module};

static MODULE: Module = module!("rope");

/// How a row of the input finds its rows of the tables. `Plan` in `rope.cu`.
#[repr(C)]
struct Plan {
    rows: usize,
    pairs: usize,
    rows_per_batch: usize,
    rows_per_position: usize,
    positions: usize,
    /// Zero for a table that the whole batch shares.
    table_rows_per_batch: [usize; 2],
    interleaved: u32,
    direction: f32,
}

const _: () = assert!(size_of::<Plan>() == 64);

// SAFETY: it is `repr(C)` and plain data.
unsafe impl DeviceRepr for Plan {}

pub(super) fn rotate<T: Float>(
    device: &CudaDevice,
    (rope, direction): Turn,
    x: View,
    cos: View,
    sin: View,
) -> Result<Storage> {
    let (batch, outer, inner, size) = x.dims4()?;
    let rows_per_batch = |table: View| {
        if table.rank() == 3 {
            table.dims()[1]
        } else {
            0
        }
    };
    let plan = Plan {
        rows: batch * outer * inner,
        pairs: size / 2,
        rows_per_batch: outer * inner,
        rows_per_position: if rope.position_axis == 1 { inner } else { 1 },
        positions: x.dims()[rope.position_axis],
        table_rows_per_batch: [cos, sin].map(rows_per_batch),
        interleaved: rope.interleaved.into(),
        direction,
    };
    let mut output = runtime::alloc::<T>(device, x.elem_count())?;
    MODULE
        .kernel_for(device, "rope", T::DTYPE)?
        .arg(&plan)
        .arg(&x.gpu_rows::<T>()?)
        .arg(&cos.gpu_rows::<T>()?)
        .arg(&sin.gpu_rows::<T>()?)
        .arg(&mut output)
        .launch(Grid::row_packets::<T>(plan.rows, plan.pairs))?;
    Ok(gpu::storage(output, device))
}
