//! The norms on the CPU.

use candle_core::Storage;

use super::{Norm, Partial};
use crate::dispatch::simd::math::sum;
use crate::dispatch::simd::{self, Sink, vectorised};
use crate::dispatch::{Float, View, cpu_storage};
use crate::error::Result;

/// The fewest rows that share one row of partial sums.
const LEAST_BAND: usize = 32;

/// A row's statistics. The mean is kept as a distance from the first value, so that a large offset
/// costs no precision.
#[derive(Clone, Copy)]
struct Standard {
    origin: f32,
    mean: f32,
    scale: f32,
}

impl Standard {
    #[inline(always)]
    fn new<T: Float>(norm: Norm, row: &[T]) -> Self {
        let (mut origin, mut mean, width) = (0.0, 0.0, row.len() as f32);
        if norm.centres {
            origin = row[0].widen();
            mean = sum([row], |[x]| x - origin) / width;
        }
        let variance = sum([row], |[x]| (x - origin - mean) * (x - origin - mean)) / width;
        let scale = 1.0 / (variance + norm.eps as f32).sqrt();
        Self {
            origin,
            mean,
            scale,
        }
    }

    #[inline(always)]
    fn of(self, x: f32) -> f32 {
        (x - self.origin - self.mean) * self.scale
    }
}

pub(super) fn forward<T: Float>(
    norm: Norm,
    x: View,
    weight: View,
    bias: Option<View>,
) -> Result<Storage> {
    let (x, weight) = (x.rows::<T>()?, weight.values::<T>()?);
    let width = x.width();
    let bias = match bias {
        Some(bias) => bias.values::<T>()?,
        None => simd::filled(T::zero(), width)?.into(),
    };
    let ([output], _) =
        simd::collect_rows(x.count(), simd::band(width), [width], |rows, [sink]| {
            vectorised!(for row in rows {
                let x = x.row(row);
                let standard = Standard::new(norm, x);
                sink.combine([x, &weight, &bias], |[x, w, b]| {
                    standard.of(x).mul_add(w, b)
                });
            })
        })?;
    Ok(cpu_storage(output))
}

pub(super) fn backward<T: Float>(
    norm: Norm,
    wanted: [bool; 3],
    x: View,
    weight: View,
    grad: View,
) -> Result<Partial> {
    let (x, weight, grad) = (x.rows::<T>()?, weight.values::<T>()?, grad.rows::<T>()?);
    let widths = wanted.map(|wanted| if wanted { x.width() } else { 0 });
    let band = simd::band(x.width()).max(LEAST_BAND);
    let ([grad_x], bands) = simd::collect_rows(x.count(), band, [widths[0]], |rows, [sink]| {
        let mut sums = [vec![0.0; widths[1]], vec![0.0; widths[2]]];
        vectorised!(for row in rows {
            backward_row(norm, [x.row(row), grad.row(row), &weight], sink, &mut sums);
        });
        sums
    })?;
    let stacked =
        |part: usize| cpu_storage(bands.iter().flat_map(|sums| &sums[part]).copied().collect());
    Ok(Partial {
        grad_x: wanted[0].then(|| cpu_storage(grad_x)),
        sums: [0, 1].map(|part| wanted[1 + part].then(|| stacked(part))),
        rows: bands.len(),
    })
}

/// Outputs that are not wanted have no room.
#[inline(always)]
fn backward_row<T: Float>(
    norm: Norm,
    [x, grad, weight]: [&[T]; 3],
    grad_x: &mut Sink<T>,
    [of_weight, of_bias]: &mut [Vec<f32>; 2],
) {
    let (standard, width) = (Standard::new(norm, x), x.len() as f32);
    for ((sum, x), g) in of_weight.iter_mut().zip(x).zip(grad) {
        *sum += g.widen() * standard.of(x.widen());
    }
    for (sum, g) in of_bias.iter_mut().zip(grad) {
        *sum += g.widen();
    }
    if grad_x.remaining() > 0 {
        let along = sum([x, grad, weight], |[x, g, w]| g * w * standard.of(x)) / width;
        let mean = if norm.centres {
            sum([grad, weight], |[g, w]| g * w) / width
        } else {
            0.0
        };
        grad_x.combine([x, grad, weight], |[x, g, w]| {
            (-along).mul_add(standard.of(x), g * w - mean) * standard.scale
        });
    }
}
