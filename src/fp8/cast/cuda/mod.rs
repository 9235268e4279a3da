//! The launches of a cast. Scales never leave the device.

mod aligned;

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
use aligned::{Output, Plan};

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

const _: () = assert!(size_of::<Outputs>() == 40);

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

pub(super) fn parts<T: Float>(
    device: &CudaDevice,
    cast: &Cast,
    may_pack: bool,
    x: View,
) -> Result<Parts> {
    let (stream, x) = (device.cuda_stream(), x.gpu_values::<T>()?);
    let x = x.view();
    let (x, _read) = x.device_ptr(&stream);
    let packing = may_pack
        .then(|| Plan::new(cast, T::DTYPE, x, Output::PackedCodes))
        .flatten();
    let two_levels = cast.recipe.rule.kind == Kind::Nvfp4 && cast.tiling.len > 0;
    let codes = runtime::alloc::<u8>(device, cast.tiling.len >> u32::from(packing.is_some()))?;
    let scale_inv = runtime::alloc::<f32>(device, cast.tiling.blocks)?;
    let tensor_scale = gpu::room_if::<f32>(two_levels, device, 1)?;
    let outputs = Outputs {
        codes: gpu::or_null(Some(&codes)),
        scale_inv: gpu::or_null(Some(&scale_inv)),
        tensor_scale: gpu::or_null(tensor_scale.as_ref()),
        ..Outputs::default()
    };
    match &packing {
        Some(plan) => plan.launch(cast, device, x, outputs)?,
        None => launch::<T>(cast, device, x, outputs)?,
    }
    Ok(Parts {
        codes: gpu::storage(codes, device),
        are_packed: packing.is_some(),
        scale_inv: gpu::storage(scale_inv, device),
        tensor_scale: tensor_scale.map(|scale| gpu::storage(scale, device)),
    })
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
    let output = if outputs.values != 0 {
        Output::Values
    } else {
        Output::Codes
    };
    if let Some(plan) = Plan::new(cast, T::DTYPE, x, output).filter(|_| outputs.tally == 0) {
        return plan.launch(cast, device, x, outputs);
    }
    let (kernel, teams) = match recipe.direction {
        _ if outputs.tally != 0 => ("fp8_report", Teams::new::<T>(tiling)),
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
    let known = gpu::or_null(amax.as_ref());
    let launch = kernel.arg(&teams).arg(&recipe).arg(&x).arg(&outputs);
    launch.arg(&known).launch(teams.grid())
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
