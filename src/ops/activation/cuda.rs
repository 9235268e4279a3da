//! Activations on a GPU.

use candle_core::{CudaDevice, Storage};
use cudarc::driver::DeviceRepr;

use super::{Activate, Curve};
use crate::dispatch::gpu::{self, Rows};
use crate::dispatch::{Float, View};
use crate::error::Result;
use crate::runtime::{self, Grid, Module, module};

static MODULE: Module = module!("activation");

/// `Curve` in `activation.cu`.
#[repr(C)]
struct Described {
    shape: u32,
    parameter: f32,
}

const _: () = assert!(size_of::<Described>() == 8);

// SAFETY: it is `repr(C)` and plain data.
unsafe impl DeviceRepr for Described {}

fn described(curve: Curve) -> Described {
    let (shape, parameter) = match curve {
        Curve::Gelu => (0, 0.0),
        Curve::GeluTanh => (1, 0.0),
        Curve::Relu => (2, 0.0),
        Curve::ReluSquared => (3, 0.0),
        Curve::Relu6 => (4, 0.0),
        Curve::Silu => (5, 0.0),
        Curve::Sigmoid => (6, 0.0),
        Curve::HardSigmoid => (7, 0.0),
        Curve::HardSwish => (8, 0.0),
        Curve::Mish => (9, 0.0),
        Curve::Elu(alpha) => (10, alpha as f32),
        Curve::LeakyRelu(slope) => (11, slope as f32),
        Curve::Softplus => (12, 0.0),
    };
    Described { shape, parameter }
}

/// The rows and their width. Contiguous inputs are one long row, whose packets are all aligned.
fn extent<T>(inputs: &[&Rows<T>], keep_rows: bool) -> (usize, usize) {
    let (rows, width) = (inputs[0].layout.count(), inputs[0].layout.width);
    let flat = !keep_rows && inputs.iter().all(|input| input.layout.is_contiguous());
    if flat {
        (1, rows * width)
    } else {
        (rows, width)
    }
}

pub(super) fn forward<T: Float>(
    device: &CudaDevice,
    curve: Curve,
    x: View,
    up: Option<View>,
) -> Result<Storage> {
    let (x, up) = (x.gpu_rows::<T>()?, Rows::<T>::or_null(up)?);
    let (rows, width) = extent(&[&x, &up], false);
    let mut output = runtime::alloc::<T>(device, rows * width)?;
    MODULE
        .kernel_for(device, "activation", T::DTYPE)?
        .arg(&rows)
        .arg(&width)
        .arg(&described(curve))
        .arg(&x)
        .arg(&up)
        .arg(&mut output)
        .launch(Grid::row_packets::<T>(rows, width))?;
    Ok(gpu::storage(output, device))
}

pub(super) fn backward<T: Float>(
    device: &CudaDevice,
    op: Activate,
    wanted: [bool; 2],
    x: View,
    up: Option<View>,
    grad: View,
) -> Result<[Option<Storage>; 2]> {
    let (x, up, grad) = (
        x.gpu_rows::<T>()?,
        Rows::<T>::or_null(up)?,
        grad.gpu_rows::<T>()?,
    );
    let (rows, width) = extent(&[&x, &up, &grad], op.halves);
    let pitch = if op.halves { 2 * width } else { width };
    let room = |wanted| gpu::room_if::<T>(wanted, device, rows * pitch);
    let gradients = [room(wanted[0])?, room(wanted[1])?];
    let [of_x, mut of_up] = gradients.each_ref().map(|room| gpu::or_null(room.as_ref()));
    if op.halves {
        of_up = of_x + (width * size_of::<T>()) as u64;
    }
    MODULE
        .kernel_for(device, "activation_backward", T::DTYPE)?
        .arg(&rows)
        .arg(&width)
        .arg(&described(op.curve))
        .arg(&x)
        .arg(&up)
        .arg(&grad)
        .arg(&of_x)
        .arg(&of_up)
        .arg(&pitch)
        .launch(Grid::row_packets::<T>(rows, width))?;
    Ok(gradients.map(|values| values.map(|values| gpu::storage(values, device))))
}
