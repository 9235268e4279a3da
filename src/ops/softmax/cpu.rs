//! Softmax on the CPU.

use candle_core::Storage;

use super::Softmax;
use crate::dispatch::simd::math::exp;
use crate::dispatch::simd::reduce::{dot, largest, total, wide};
use crate::dispatch::simd::{self, vectorised};
use crate::dispatch::{Float, View, cpu_storage};
use crate::error::Result;

/// Sets `powers` to `exp(row - shift)`, and gives the shift, which is the largest value, and their sum.
#[inline(always)]
pub(in crate::ops) fn exponentiate(row: &[f32], powers: &mut Vec<f32>) -> (f32, f32) {
    let shift = largest(row);
    powers.resize(row.len(), 0.0);
    for (power, x) in powers.iter_mut().zip(row) {
        *power = exp(x - shift);
    }
    (shift, total(powers))
}

pub(super) fn forward<T: Float>(op: Softmax, x: View) -> Result<Storage> {
    let x = x.rows::<T>()?;
    let width = x.width();
    let ([output], _) =
        simd::collect_rows(x.count(), simd::band(width), [width], |rows, [sink]| {
            let (mut buffer, mut powers) = (Vec::new(), Vec::new());
            vectorised!(for row in rows {
                let x = wide(x.row(row), &mut buffer);
                let (shift, total) = exponentiate(x, &mut powers);
                if op.logarithm {
                    let log_total = total.ln();
                    sink.map(x, |x| T::narrow(x - shift - log_total));
                } else {
                    let factor = 1.0 / total;
                    sink.map(&powers, |power| T::narrow(power * factor));
                }
            })
        })?;
    Ok(cpu_storage::<T>(output))
}

pub(super) fn backward<T: Float>(op: Softmax, output: View, grad: View) -> Result<Storage> {
    let (y, grad) = (output.rows::<T>()?, grad.rows::<T>()?);
    let width = y.width();
    let ([grad_x], _) =
        simd::collect_rows(y.count(), simd::band(width), [width], |rows, [sink]| {
            let mut buffers = (Vec::new(), Vec::new());
            vectorised!(for row in rows {
                let (y, grad) = (y.row(row), grad.row(row));
                if op.logarithm {
                    let total = total(wide(grad, &mut buffers.0));
                    sink.combine(
                        [y, grad],
                        #[inline(always)]
                        |[y, g]| g - exp(y) * total,
                    );
                } else {
                    let along = dot(wide(y, &mut buffers.0), wide(grad, &mut buffers.1));
                    sink.combine([y, grad], |[y, g]| y * (g - along));
                }
            })
        })?;
    Ok(cpu_storage::<T>(grad_x))
}
