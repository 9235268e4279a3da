//! BatchNorm and GroupNorm on a GPU. A team of threads takes each run, and one thread each set.

use candle_core::{CudaDevice, Storage, Tensor};
use cudarc::driver::DeviceRepr;
use cudarc::driver::sys::CUdeviceptr;

use super::Sets;
use crate::dispatch::gpu::{self, Teams};
use crate::dispatch::{Float, View};
use crate::error::Result;
use crate::runtime::{self, Grid, Module, module};

static MODULE: Module = module!("channel_norm");

// SAFETY: it is `repr(C)` and plain data.
unsafe impl DeviceRepr for Sets {}

/// `Scales` in `channel_norm.cu`: the mean, the variance, the weight and the bias, or null pointers.
#[repr(C)]
struct Scales([CUdeviceptr; 4]);

const _: () = assert!(size_of::<Sets>() == 48 && size_of::<Scales>() == 32);

// SAFETY: as above.
unsafe impl DeviceRepr for Scales {}

impl Scales {
    /// Each is contiguous.
    fn of(views: &[Option<View>]) -> Result<Self> {
        let mut addresses = [0; 4];
        for (address, view) in addresses.iter_mut().zip(views) {
            *address = view.map_or(Ok(0), View::address::<f32>)?;
        }
        Ok(Self(addresses))
    }
}

impl Sets {
    fn teams<T>(self) -> Teams {
        Teams::new::<T>(self.runs(), self.len)
    }
}

pub(super) fn statistics<T: Float>(
    device: &CudaDevice,
    sets: Sets,
    x: View,
) -> Result<[Storage; 2]> {
    let (teams, mut of_runs) = (
        sets.teams::<T>(),
        runtime::alloc::<f32>(device, 2 * sets.runs())?,
    );
    let (mut mean, mut variance) = (
        runtime::alloc::<f32>(device, sets.count())?,
        runtime::alloc::<f32>(device, sets.count())?,
    );
    (MODULE.kernel_for(device, "run_statistics", T::DTYPE)?)
        .arg(&teams)
        .arg(&sets)
        .arg(&x.gpu_values::<T>()?)
        .arg(&mut of_runs)
        .launch(teams.grid())?;
    (MODULE.kernel(device, "set_statistics")?)
        .arg(&sets)
        .arg(&of_runs)
        .arg(&mut mean)
        .arg(&mut variance)
        .launch(Grid::threads(sets.count()))?;
    Ok([mean, variance].map(|values| gpu::storage(values, device)))
}

pub(super) fn normalise<T: Float>(
    device: &CudaDevice,
    sets: Sets,
    x: View,
    mean: View,
    variance: View,
    weight: Option<View>,
    bias: Option<View>,
) -> Result<Storage> {
    let (teams, mut output) = (
        sets.teams::<T>(),
        runtime::alloc::<T>(device, x.elem_count())?,
    );
    (MODULE.kernel_for(device, "channel_norm", T::DTYPE)?)
        .arg(&teams)
        .arg(&sets)
        .arg(&Scales::of(&[Some(mean), Some(variance), weight, bias])?)
        .arg(&x.gpu_values::<T>()?)
        .arg(&mut output)
        .launch(teams.grid())?;
    Ok(gpu::storage(output, device))
}

pub(super) fn run_sums<T: Float>(
    device: &CudaDevice,
    sets: Sets,
    grad: View,
    x: Option<View>,
    mean: Option<View>,
    variance: Option<View>,
) -> Result<Storage> {
    let (teams, mut sums) = (
        sets.teams::<T>(),
        runtime::alloc::<f32>(device, 2 * sets.runs())?,
    );
    (MODULE.kernel_for(device, "run_sums", T::DTYPE)?)
        .arg(&teams)
        .arg(&sets)
        .arg(&Scales::of(&[mean, variance])?)
        .arg(&x.map_or(Ok(0), View::address::<T>)?)
        .arg(&grad.gpu_values::<T>()?)
        .arg(&mut sums)
        .launch(teams.grid())?;
    Ok(gpu::storage(sums, device))
}

#[expect(
    clippy::too_many_arguments,
    reason = "each is a view that `kernel!` has locked"
)]
pub(super) fn backward<T: Float>(
    device: &CudaDevice,
    sets: Sets,
    x: View,
    grad: View,
    mean: View,
    variance: View,
    weight: Option<View>,
    sums: Option<View>,
) -> Result<Storage> {
    let (teams, scales) = (
        sets.teams::<T>(),
        Scales::of(&[Some(mean), Some(variance), weight])?,
    );
    let (means, mut grad_x) = (
        gpu::room_if::<f32>(sums.is_some(), device, 2 * sets.count())?,
        runtime::alloc::<T>(device, x.elem_count())?,
    );
    if let Some(sums) = sums {
        (MODULE.kernel(device, "set_means")?)
            .arg(&sets)
            .arg(&scales)
            .arg(&sums.gpu_values::<f32>()?)
            .arg(&gpu::or_null(means.as_ref()))
            .launch(Grid::threads(sets.count()))?;
    }
    (MODULE.kernel_for(device, "channel_norm_backward", T::DTYPE)?)
        .arg(&teams)
        .arg(&sets)
        .arg(&scales)
        .arg(&gpu::or_null(means.as_ref()))
        .arg(&x.gpu_values::<T>()?)
        .arg(&grad.gpu_values::<T>()?)
        .arg(&mut grad_x)
        .launch(teams.grid())?;
    Ok(gpu::storage(grad_x, device))
}

pub(super) fn update(
    device: &CudaDevice,
    statistic: &Tensor,
    master: Option<&Tensor>,
    batch: &Tensor,
    [keep, take]: [f64; 2],
) -> Result<()> {
    gpu::with_addresses(device, [batch], || {
        (MODULE.kernel_for(device, "running_statistic", statistic.dtype())?)
            .arg(&statistic.elem_count())
            .arg(&gpu::address(statistic)?)
            .arg(&master.map_or(Ok(0), gpu::address)?)
            .arg(&gpu::address(batch)?)
            .arg(&keep)
            .arg(&take)
            .launch(Grid::threads(statistic.elem_count()))
    })
}
