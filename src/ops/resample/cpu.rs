//! Pooling and upsampling on the CPU.

use candle_core::Storage;

use super::{Method, Resample, Span};
use crate::dispatch::{Float, View, cpu_storage, simd};
use crate::error::Result;

/// Calls `body` with the index and the weight of each pixel in a rectangle, row by row.
#[inline(always)]
fn for_each_source(width: usize, [down, across]: [&Span; 2], mut body: impl FnMut(usize, f32)) {
    for y in 0..down.len {
        for x in 0..across.len {
            body(
                (down.first + y) * width + across.first + x,
                (down.weight(y) * across.weight(x)) as f32,
            );
        }
    }
}

/// As in PyTorch: the first of equals, or the last NaN.
#[inline(always)]
fn largest<T: Float>(plane: &[T], width: usize, spans: [&Span; 2]) -> usize {
    let mut best = (spans[0].first * width + spans[1].first, f32::NEG_INFINITY);
    for_each_source(width, spans, |index, _| {
        let value = plane[index].widen();
        best = std::hint::select_unpredictable(
            (value > best.1) | value.is_nan(),
            (index, value),
            best,
        );
    });
    best.0
}

pub(super) fn forward<T: Float>(op: &Resample, x: View) -> Result<Storage> {
    let (x, [down, across], [source, target], width) =
        (x.values::<T>()?, op.spans()?, op.areas(), op.axes[1].source);
    let ([output], _) = simd::collect_rows(
        op.planes,
        simd::band(source.max(target)),
        [target],
        |planes, [sink]| {
            for plane in planes.map(|plane| &x[plane * source..][..source]) {
                for down in &down {
                    match op.method {
                        Method::Largest => sink.map(&across, |across| {
                            plane[largest(plane, width, [down, &across])]
                        }),
                        Method::Nearest => {
                            sink.map(&across, |across| plane[down.first * width + across.first])
                        }
                        _ => sink.map(&across, |across| {
                            let mut sum = 0.0;
                            for_each_source(width, [down, &across], |index, weight| {
                                sum += plane[index].widen() * weight
                            });
                            T::narrow(sum)
                        }),
                    }
                }
            }
        },
    )?;
    Ok(cpu_storage(output))
}

/// Only the largest depends on the input.
pub(super) fn backward<T: Float>(op: &Resample, grad: View, x: Option<View>) -> Result<Storage> {
    let (grad, x) = (grad.values::<T>()?, x.map(View::values::<T>).transpose()?);
    let ([down, across], [source, target], width) = (op.spans()?, op.areas(), op.axes[1].source);
    let ([grad_x], _) = simd::collect_rows(
        op.planes,
        simd::band(source.max(target)),
        [source],
        |planes, [sink]| {
            let mut sums = vec![0f32; source];
            for plane in planes {
                sums.fill(0.0);
                for (down, row) in down
                    .iter()
                    .zip(grad[plane * target..].chunks_exact(across.len()))
                {
                    for (across, given) in across.iter().zip(row) {
                        match &x {
                            Some(x) => {
                                sums[largest(&x[plane * source..], width, [down, across])] +=
                                    given.widen()
                            }
                            None => for_each_source(width, [down, across], |index, weight| {
                                sums[index] += given.widen() * weight
                            }),
                        }
                    }
                }
                sink.map(&sums, T::narrow);
            }
        },
    )?;
    Ok(cpu_storage(grad_x))
}
