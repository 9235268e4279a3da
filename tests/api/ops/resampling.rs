//! The table's pooling and upsampling.

use candle_accelerator::nn::ops;

use super::harness::Input::Unequal;
use super::harness::{Entry, Input, Size};
use super::plain::Array;
use super::table::entry;

fn image([batch, channels, width]: Size) -> Vec<Input> {
    vec![Unequal(vec![batch, channels, 7, width + 2])]
}

/// With windows of 3 by 2, strides of 2 and 1, and a padding of 1.
fn pooled(x: &Array, padding: f64, join: fn(f64, f64) -> f64) -> Array {
    let [batch, channels, height, width] = x.dims[..] else {
        panic!()
    };
    Array::from_places(
        [batch, channels, height.div_ceil(2), width + 1],
        |[item, channel, row, col]| {
            let value = |tap: usize| match [2 * row + tap / 2, col + tap % 2] {
                [y @ (1..), at @ (1..)] if y <= height && at <= width => {
                    x.at(&[item, channel, y - 1, at - 1])
                }
                _ => padding,
            };
            (0..6).map(value).reduce(join).unwrap()
        },
    )
}

/// To 16 by 9. `place` gives where an output is among the inputs, from its index and both lengths.
fn resized(x: &Array, place: fn(f64, f64, f64) -> f64) -> Array {
    let weight = |output: usize, input: usize, [source, target]: [usize; 2]| {
        let place =
            place(output as f64, source as f64, target as f64).clamp(0.0, source as f64 - 1.0);
        (1.0 - (place - input as f64).abs()).max(0.0)
    };
    let (height, width) = (x.dims[2], x.dims[3]);
    Array::from_places(
        [x.dims[0], x.dims[1], 16, 9],
        |[item, channel, row, col]| {
            let term = |y, at| {
                weight(row, y, [height, 16])
                    * weight(col, at, [width, 9])
                    * x.at(&[item, channel, y, at])
            };
            (0..height * width)
                .map(|index| term(index / width, index % width))
                .sum()
        },
    )
}

pub fn entries() -> Vec<Entry> {
    vec![
        entry(
            "max_pool2d",
            image,
            |x| ops::max_pool2d(&x[0], (3, 2), (2, 1), 1),
            |x| pooled(&x[0], f64::MIN, f64::max),
        ),
        entry(
            "avg_pool2d",
            image,
            |x| ops::avg_pool2d(&x[0], (3, 2), (2, 1), 1),
            |x| pooled(&x[0], 0.0, |a, b| a + b).map(|sum| sum / 6.0),
        ),
        entry(
            "upsample_nearest2d",
            image,
            |x| ops::upsample_nearest2d(&x[0], 16, 9),
            |x| {
                resized(&x[0], |at, source, target| {
                    (at as f32 * (source as f32 / target as f32)).floor().into()
                })
            },
        ),
        entry(
            "upsample_bilinear2d",
            image,
            |x| ops::upsample_bilinear2d(&x[0], 16, 9, false),
            |x| {
                resized(&x[0], |at, source, target| {
                    (at + 0.5) * source / target - 0.5
                })
            },
        ),
        entry(
            "upsample_bilinear2d with aligned corners",
            image,
            |x| ops::upsample_bilinear2d(&x[0], 16, 9, true),
            |x| {
                resized(&x[0], |at, source, target| {
                    at * (source - 1.0) / (target - 1.0)
                })
            },
        ),
    ]
}
