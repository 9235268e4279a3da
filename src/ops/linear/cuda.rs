//! The linear layer on a GPU.

use candle_core::{CudaDevice, Storage};

use crate::dispatch::{Float, View, gpu};
use crate::error::Result;
use crate::ops::product::cuda::{Matrix, product_into};
use crate::runtime;

pub(super) fn forward<T: Float>(
    device: &CudaDevice,
    x: View,
    weight: View,
    bias: Option<View>,
) -> Result<Storage> {
    product::<T>(device, &Matrix::of(x)?, &Matrix::of(weight)?.t(), bias)
}

pub(super) fn backward<T: Float>(
    device: &CudaDevice,
    wanted: [bool; 2],
    x: View,
    weight: View,
    grad: View,
) -> Result<[Option<Storage>; 2]> {
    let grad = Matrix::<T>::of(grad)?;
    let times = |left: &Matrix<T>, right| product(device, left, &Matrix::of(right)?, None);
    Ok([
        wanted[0].then(|| times(&grad, weight)).transpose()?,
        wanted[1].then(|| times(&grad.t(), x)).transpose()?,
    ])
}

/// The product is added to rows of the bias, so the result is rounded once.
fn product<T: Float>(
    device: &CudaDevice,
    a: &Matrix<T>,
    b: &Matrix<T>,
    bias: Option<View>,
) -> Result<Storage> {
    let (rows, cols) = (a.layout.rows, b.layout.cols);
    let result = match bias {
        Some(bias) => {
            let repeated = bias.layout().broadcast_as((rows, cols))?;
            gpu::gathered::<T>(device, gpu::as_cuda(bias.storage())?, &repeated)?
        }
        None => runtime::alloc(device, rows * cols)?,
    };
    product_into(
        device,
        &Matrix::dense(&result, rows, cols),
        bias.is_some(),
        a,
        b,
    )?;
    Ok(gpu::storage(result, device))
}
