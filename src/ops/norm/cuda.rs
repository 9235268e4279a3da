//! The norms on a GPU.

use candle_core::{CudaDevice, Storage};
use cudarc::driver::DeviceRepr;

use super::{Norm, Partial};
use crate::dispatch::gpu::{self, Rows};
use crate::dispatch::{Float, View};
use crate::error::Result;
use crate::runtime::{self, Module, module};

static MODULE: Module = module!("norm");

/// Enough to fill a large GPU. Each leaves partial sums, so more would only add traffic.
const BACKWARD_THREADS: usize = 1 << 16;

/// `Norm` in `norm.cu`.
#[repr(C)]
struct Settings {
    epsilon: f32,
    centres: u32,
}

const _: () = assert!(size_of::<Settings>() == 8);

// SAFETY: it is `repr(C)` and plain data.
unsafe impl DeviceRepr for Settings {}

fn settings(norm: Norm) -> Settings {
    Settings {
        epsilon: norm.eps as f32,
        centres: norm.centres.into(),
    }
}

pub(super) fn forward<T: Float>(
    device: &CudaDevice,
    norm: Norm,
    x: View,
    weight: View,
    bias: Option<View>,
) -> Result<Storage> {
    let mut output = runtime::alloc::<T>(device, x.elem_count())?;
    let x = x.gpu_rows::<T>()?;
    MODULE
        .kernel_for(device, "norm", T::DTYPE)?
        .arg(&x.teams())
        .arg(&settings(norm))
        .arg(&x)
        .arg(&weight.gpu_rows::<T>()?)
        .arg(&Rows::<T>::or_null(bias)?)
        .arg(&mut output)
        .launch(x.teams().grid())?;
    Ok(gpu::storage(output, device))
}

pub(super) fn backward<T: Float>(
    device: &CudaDevice,
    norm: Norm,
    wanted: [bool; 3],
    x: View,
    weight: View,
    grad: View,
) -> Result<Partial> {
    let grad_x = gpu::room_if::<T>(wanted[0], device, x.elem_count())?;
    let x = x.gpu_rows::<T>()?;
    // `SummedShare` in `norm.cu`.
    let teams = gpu::Teams::new::<f32>(x.layout.count(), x.layout.width);
    let (grid, team_count) = teams.grid_within(BACKWARD_THREADS);
    let rows = team_count.min(teams.rows);
    let room = |wanted| gpu::room_if::<f32>(wanted, device, rows * teams.width);
    let sums = [room(wanted[1])?, room(wanted[2])?];
    MODULE
        .kernel_for(device, "norm_backward", T::DTYPE)?
        .arg(&teams)
        .arg(&settings(norm))
        .arg(&x)
        .arg(&weight.gpu_rows::<T>()?)
        .arg(&grad.gpu_rows::<T>()?)
        .arg(&gpu::or_null(grad_x.as_ref()))
        .arg(&gpu::or_null(sums[0].as_ref()))
        .arg(&gpu::or_null(sums[1].as_ref()))
        .launch(grid)?;
    Ok(Partial {
        grad_x: grad_x.map(|values| gpu::storage(values, device)),
        sums: sums.map(|sums| sums.map(|sums| gpu::storage(sums, device))),
        rows,
    })
}
