//! Activations on the CPU. Each passes through a small tile of F32, so that a curve is compiled
//! once for all dtypes.

use std::ops::Range;

use candle_core::Storage;

use super::{Activate, Curve};
use crate::dispatch::simd::reduce::wide;
use crate::dispatch::simd::{self, Sink, vectorised};
use crate::dispatch::{Float, Rows, View, cpu_storage};
use crate::error::Result;

const TILE: usize = 512;

pub(super) fn forward<T: Float>(curve: Curve, x: View, up: Option<View>) -> Result<Storage> {
    let len = x.elem_count();
    let (x, up) = (x.rows::<T>()?, up.map(View::rows::<T>).transpose()?);
    let output = simd::collect(len, 1, |start, sink| {
        let (mut values, mut buffer) = ([0.0; TILE], Vec::new());
        for_each_run(
            start..start + sink.remaining(),
            &x,
            up.as_ref(),
            &x,
            |x, up, _| {
                let (x, values) = (vectorised!(wide(x, &mut buffer)), &mut values[..x.len()]);
                curve.evaluate(x, values, &mut []);
                vectorised!(match up {
                    Some(up) => write_product(sink, values, up),
                    None => sink.map(values, T::narrow),
                });
            },
        );
    })?;
    Ok(cpu_storage(output))
}

pub(super) fn backward<T: Float>(
    op: Activate,
    wanted: [bool; 2],
    x: View,
    up: Option<View>,
    grad: View,
) -> Result<[Option<Storage>; 2]> {
    let len = x.elem_count();
    let (x, up, grad) = (
        x.rows::<T>()?,
        up.map(View::rows::<T>).transpose()?,
        grad.rows::<T>()?,
    );
    // A gradient that is not wanted has no room.
    let fill = |elements: Range<usize>, of_x: &mut Sink<T>, of_up: &mut Sink<T>| {
        let ([mut values, mut slopes], mut buffer) = ([[0.0; TILE]; 2], Vec::new());
        for_each_run(elements, &x, up.as_ref(), &grad, |x, up, grad| {
            let (values, slopes) = (&mut values[..x.len()], &mut slopes[..x.len()]);
            op.curve
                .evaluate(vectorised!(wide(x, &mut buffer)), values, slopes);
            vectorised!({
                if of_x.remaining() > 0 {
                    for (slope, up) in slopes.iter_mut().zip(up.unwrap_or_default()) {
                        *slope *= up.widen();
                    }
                    write_product(of_x, slopes, grad);
                }
                if of_up.remaining() > 0 {
                    write_product(of_up, values, grad);
                }
            });
        });
    };
    let (gradients, _) = if op.halves {
        let width = x.width();
        simd::collect_rows(
            x.count(),
            simd::band(width),
            [2 * width, 0],
            |rows, [both, _]| {
                for start in rows.map(|row| row * width) {
                    both.in_halves(width, |of_x, of_up| fill(start..start + width, of_x, of_up));
                }
            },
        )?
    } else {
        let widths = wanted.map(usize::from);
        simd::collect_rows(len, simd::band(1), widths, |elements, [of_x, of_up]| {
            fill(elements, of_x, of_up)
        })?
    };
    Ok(gradients.map(|values| (!values.is_empty()).then(|| cpu_storage(values))))
}

/// Calls `body` on pieces of at most a tile, each of which is dense in every input.
fn for_each_run<T: Float>(
    mut elements: Range<usize>,
    x: &Rows<T>,
    up: Option<&Rows<T>>,
    grad: &Rows<T>,
    mut body: impl FnMut(&[T], Option<&[T]>, &[T]),
) {
    while !elements.is_empty() {
        let runs = [x, up.unwrap_or(x), grad].map(|rows| rows.run_from(elements.start));
        let len = runs
            .iter()
            .fold(elements.len().min(TILE), |len, run| len.min(run.len()));
        body(
            &runs[0][..len],
            up.map(|_| &runs[1][..len]),
            &runs[2][..len],
        );
        elements.start += len;
    }
}

#[inline(always)]
fn write_product<T: Float>(sink: &mut Sink<T>, a: &[f32], b: &[T]) {
    let b = &b[..a.len()];
    sink.generate(a.len(), |index| T::narrow(a[index] * b[index].widen()));
}
