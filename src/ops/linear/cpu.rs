//! The linear layer on the CPU.

use candle_core::Storage;

use crate::dispatch::{Float, View, cpu_storage};
use crate::error::Result;
use crate::ops::product::cpu::{Matrix, product};

pub(super) fn forward<T: Float>(x: View, weight: View, bias: Option<View>) -> Result<Storage> {
    let bias = bias.map(View::values::<T>).transpose()?;
    product(&Matrix::of(x)?, &Matrix::of(weight)?.t(), bias.as_deref()).map(cpu_storage)
}

pub(super) fn backward<T: Float>(
    wanted: [bool; 2],
    x: View,
    weight: View,
    grad: View,
) -> Result<[Option<Storage>; 2]> {
    let grad = Matrix::<T>::of(grad)?;
    let times = |left: &Matrix<T>, right| product(left, &Matrix::of(right)?, None).map(cpu_storage);
    Ok([
        wanted[0].then(|| times(&grad, weight)).transpose()?,
        wanted[1].then(|| times(&grad.t(), x)).transpose()?,
    ])
}
