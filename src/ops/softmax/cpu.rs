//! Softmax on the CPU.

use candle_core::Storage;

use super::Softmax;
use crate::dispatch::simd::math::{exp, largest, sum};
use crate::dispatch::simd::{self, vectorised};
use crate::dispatch::{Float, View, cpu_storage};
use crate::error::Result;

pub(super) fn forward<T: Float>(op: Softmax, x: View) -> Result<Storage> {
    let x = x.rows::<T>()?;
    let width = x.width();
    let ([output], _) =
        simd::collect_rows(x.count(), simd::band(width), [width], |rows, [sink]| {
            let mut powers = vec![0f32; if op.logarithm { 0 } else { width }];
            vectorised!(for row in rows {
                let x = x.row(row);
                let shift = largest(x);
                if op.logarithm {
                    let log_total = sum(
                        [x],
                        #[inline(always)]
                        |[x]| exp(x - shift),
                    )
                    .ln();
                    sink.combine([x], |[x]| x - shift - log_total);
                } else {
                    for (power, x) in powers.iter_mut().zip(x) {
                        *power = exp(x.widen() - shift);
                    }
                    let factor = 1.0 / sum([&powers[..]], |[power]| power);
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
            vectorised!(for row in rows {
                let (y, grad) = (y.row(row), grad.row(row));
                if op.logarithm {
                    let total = sum([grad], |[g]| g);
                    sink.combine(
                        [y, grad],
                        #[inline(always)]
                        |[y, g]| g - exp(y) * total,
                    );
                } else {
                    let total = sum([y, grad], |[y, g]| y * g);
                    sink.combine([y, grad], |[y, g]| y * (g - total));
                }
            })
        })?;
    Ok(cpu_storage::<T>(grad_x))
}
