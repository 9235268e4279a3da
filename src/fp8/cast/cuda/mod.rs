//! The launches of a cast. Scales never leave the device.

use candle_core::{CudaDevice, CudaStorage, Layout, Storage};
use cudarc::driver::{CudaSlice, DevicePtr, DevicePtrMut, DeviceRepr};

use super::scale::Kind;
use super::{Cast, Direction, Parts, Recipe};
use crate::Result;
use crate::dispatch::{Float, View, gpu};
use crate::error::During;
use crate::fp8::Scaling;
use crate::fp8::launch::{MODULE, Teams};
use crate::fp8::report::Tally;
use crate::fp8::tiling::Tiling;
use crate::runtime::{self, Grid};

// SAFETY: it is `repr(C)` and plain data.
unsafe impl DeviceRepr for Recipe {}

/// The addresses at which a kernel stores its results, or 0 for those that are not wanted.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Outputs {
    values: u64,
    codes: u64,
    scale_inv: u64,
    tensor_scale: u64,
    tally: u64,
}

// SAFETY: it is `repr(C)` and plain data.
unsafe impl DeviceRepr for Outputs {}

pub(super) fn emulated<T: Float>(device: &CudaDevice, cast: &Cast, x: View) -> Result<Storage> {
    let values = emulate::<T>(cast, gpu::as_cuda(x.storage())?, x.layout())?;
    Ok(gpu::storage(values, device))
}

fn emulate<T: Float>(cast: &Cast, x: &CudaStorage, layout: &Layout) -> Result<CudaSlice<T>> {
    let (device, stream) = (&x.device, x.device.cuda_stream());
    let x = gpu::contiguous::<T>(x, layout)?;
    let mut result = runtime::alloc::<T>(device, cast.tiling.len)?;
    {
        let x = x.view();
        let ((x, _read), (values, _written)) =
            (x.device_ptr(&stream), result.device_ptr_mut(&stream));
        launch::<T>(
            cast,
            device,
            x,
            Outputs {
                values,
                ..Outputs::default()
            },
        )?;
    }
    Ok(result)
}

pub(super) fn emulate_in_place<T: Float>(
    cast: &Cast,
    x: &mut CudaStorage,
    layout: &Layout,
) -> Result<()> {
    if !layout.is_contiguous() {
        return scatter(&emulate::<T>(cast, x, layout)?, x, layout);
    }
    let (device, stream) = (x.device.clone(), x.device.cuda_stream());
    let mut x = gpu::view_mut::<T>(x, layout)?;
    let (values, _written) = x.device_ptr_mut(&stream);
    launch::<T>(
        cast,
        &device,
        values,
        Outputs {
            values,
            ..Outputs::default()
        },
    )
}

/// Stores row-major `values` in a view.
fn scatter<T: Float>(
    values: &CudaSlice<T>,
    target: &mut CudaStorage,
    layout: &Layout,
) -> Result<()> {
    let strides = gpu::Strides::of("fp8", layout)?;
    MODULE
        .kernel(&target.device, "fp8_scatter")?
        .arg(values)
        .arg(
            &mut target
                .as_cuda_slice_mut::<T>()?
                .slice_mut(layout.start_offset()..),
        )
        .arg(&values.len())
        .arg(&(size_of::<T>() / size_of::<u16>()))
        .arg(&strides)
        .launch(Grid::threads(values.len()))
}

pub(super) fn parts<T: Float>(device: &CudaDevice, cast: &Cast, x: View) -> Result<Parts> {
    let (stream, x) = (device.cuda_stream(), x.gpu_values::<T>()?);
    let two_levels = cast.recipe.rule.kind == Kind::Nvfp4 && cast.tiling.len > 0;
    let mut parts = (
        runtime::alloc(device, cast.tiling.len)?,
        runtime::alloc(device, cast.tiling.blocks)?,
        two_levels.then(|| runtime::alloc(device, 1)).transpose()?,
    );
    {
        let x = x.view();
        let (x, _read) = x.device_ptr(&stream);
        let (codes, _written) = parts.0.device_ptr_mut(&stream);
        let (scale_inv, _written) = parts.1.device_ptr_mut(&stream);
        let upper = parts.2.as_mut().map(|scale| scale.device_ptr_mut(&stream));
        let tensor_scale = upper.as_ref().map_or(0, |(address, _)| *address);
        launch::<T>(
            cast,
            device,
            x,
            Outputs {
                codes,
                scale_inv,
                tensor_scale,
                ..Outputs::default()
            },
        )?;
    }
    let tensor_scale = parts.2.map(|scale| gpu::storage::<f32>(scale, device));
    Ok((
        gpu::storage::<u8>(parts.0, device),
        gpu::storage::<f32>(parts.1, device),
        tensor_scale,
    ))
}

pub(super) fn measured<T: Float>(device: &CudaDevice, cast: &Cast, x: View) -> Result<Tally> {
    if cast.tiling.len == 0 {
        return Ok(Tally::default());
    }
    let (stream, x) = (device.cuda_stream(), x.gpu_values::<T>()?);
    let mut words = [0; 5];
    let mut sums = gpu::filled(device, 0i64, words.len())?;
    {
        let x = x.view();
        let ((x, _read), (tally, _written)) = (x.device_ptr(&stream), sums.device_ptr_mut(&stream));
        launch::<T>(
            cast,
            device,
            x,
            Outputs {
                tally,
                ..Outputs::default()
            },
        )?;
    }
    stream
        .memcpy_dtoh(&sums, &mut words)
        .during("reading an error report")?;
    stream.synchronize().during("reading an error report")?;
    let [signal, noise, max_error, saturated, zeroed] = words.map(i64::cast_unsigned);
    let (signal, noise) = (f64::from_bits(signal), f64::from_bits(noise));
    Ok(Tally {
        signal,
        noise,
        max_error,
        saturated,
        zeroed,
    })
}

/// Casts the contiguous elements at address `x`.
fn launch<T: Float>(cast: &Cast, device: &CudaDevice, x: u64, outputs: Outputs) -> Result<()> {
    let Cast { recipe, tiling } = *cast;
    if tiling.len == 0 {
        return Ok(());
    }
    let (kernel, teams) = match recipe.direction {
        Direction::Nearest if outputs.values != 0 => ("fp8_emulate", Teams::new::<T>(tiling)),
        Direction::Nearest if outputs.codes != 0 => ("fp8_quantize", Teams::new::<u8>(tiling)),
        _ => ("fp8_cast", Teams::new::<T>(tiling)),
    };
    // An amax that spans several teams needs a pass of its own.
    let amax = match recipe.rule.kind {
        Kind::Fixed => None,
        Kind::Nvfp4 => Some(amax::<T>(
            device,
            x,
            Tiling::new(Scaling::Tensor, &[tiling.len]),
        )?),
        _ => (teams.per_block > 1)
            .then(|| amax::<T>(device, x, tiling))
            .transpose()?,
    };
    let kernel = MODULE.kernel_for(device, kernel, T::DTYPE)?;
    let launch = kernel.arg(&teams).arg(&recipe).arg(&x).arg(&outputs);
    match &amax {
        Some(amax) => launch.arg(amax).launch(teams.grid()),
        None => launch.arg(&0u64).launch(teams.grid()),
    }
}

fn amax<T: Float>(device: &CudaDevice, x: u64, tiling: Tiling) -> Result<CudaSlice<u32>> {
    let teams = Teams::new::<T>(tiling);
    let mut amax = gpu::filled(device, 0, tiling.blocks)?;
    let kernel = MODULE.kernel_for(device, "fp8_amax", T::DTYPE)?;
    kernel
        .arg(&teams)
        .arg(&x)
        .arg(&mut amax)
        .launch(teams.grid())?;
    Ok(amax)
}
