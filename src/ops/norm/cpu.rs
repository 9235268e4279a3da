//! The norms on the CPU.

use candle_core::Storage;

use super::{Norm, Partial};
use crate::dispatch::simd::reduce::{dot, total, wide};
use crate::dispatch::simd::{self, Sink, vectorised};
use crate::dispatch::{Float, View, cpu_storage};
use crate::error::Result;

/// The fewest rows that share one row of partial sums.
const LEAST_BAND: usize = 32;

/// A row less any mean, and what brings that to a variance of one.
#[inline(always)]
fn centred<'a, T: Float>(norm: Norm, row: &'a [T], buffer: &'a mut Vec<f32>) -> (&'a [f32], f32) {
    let width = row.len() as f32;
    let row = if norm.centres {
        // The mean is found as a distance from the first value, so a large offset costs no precision.
        let origin = row[0].widen();
        buffer.resize(row.len(), 0.0);
        for (distance, x) in buffer.iter_mut().zip(row) {
            *distance = x.widen() - origin;
        }
        let mean = total(buffer) / width;
        for distance in buffer.iter_mut() {
            *distance -= mean;
        }
        buffer
    } else {
        wide(row, buffer)
    };
    (row, 1.0 / (dot(row, row) / width + norm.eps as f32).sqrt())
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
            let (mut buffer, weight, bias) = (Vec::new(), &weight[..width], &bias[..width]);
            vectorised!(for row in rows {
                let (x, scale) = centred(norm, x.row(row), &mut buffer);
                let x = &x[..width];
                sink.generate(width, |at| {
                    T::narrow((x[at] * scale).mul_add(weight[at].widen(), bias[at].widen()))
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
        let mut scratch = [(); 2].map(|()| vec![0.0; x.width()]);
        let mut sums = [vec![0.0; widths[1]], vec![0.0; widths[2]]];
        vectorised!(for row in rows {
            backward_row(
                norm,
                [x.row(row), grad.row(row), &weight],
                sink,
                &mut sums,
                &mut scratch,
            );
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
    [buffer, weighted]: &mut [Vec<f32>; 2],
) {
    let ((x, scale), width) = (centred(norm, x, buffer), x.len());
    for ((sum, x), g) in of_weight.iter_mut().zip(x).zip(grad) {
        *sum = g.widen().mul_add(x * scale, *sum);
    }
    for (sum, g) in of_bias.iter_mut().zip(grad) {
        *sum += g.widen();
    }
    if grad_x.remaining() == 0 {
        return;
    }
    for ((weighted, g), w) in weighted.iter_mut().zip(grad).zip(weight) {
        *weighted = g.widen() * w.widen();
    }
    let (x, weighted) = (&x[..width], &weighted[..width]);
    let along = dot(weighted, x) * scale / width as f32 * scale;
    let mean = if norm.centres {
        total(weighted) / width as f32
    } else {
        0.0
    };
    grad_x.generate(width, |at| {
        T::narrow((-along).mul_add(x[at], weighted[at] - mean) * scale)
    });
}
