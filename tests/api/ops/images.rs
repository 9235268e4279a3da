//! The table's convolutions, pooling, upsampling and norms over channels.

use candle_accelerator::nn::{self, BatchNorm, BatchNormConfig, GroupNorm, VarBuilder, ops};
use candle_core::{Module, ModuleT, Result, Tensor};

use super::harness::Input::{Constants, Floats, Unequal};
use super::harness::{Entry, Input, Size};
use super::plain::Array;
use super::table::entry;

pub fn entries() -> Vec<Entry> {
    [convolutions(), resamplings(), norms()]
        .into_iter()
        .flatten()
        .collect()
}

#[derive(Clone, Copy, Debug)]
struct Conv {
    /// A height of zero is for one dimension.
    kernel: [usize; 2],
    /// In each group.
    outputs: usize,
    groups: usize,
    stride: usize,
    padding: usize,
    dilation: usize,
    /// That of a transposed one.
    output_padding: Option<usize>,
}

impl Conv {
    fn inputs(self, [batch, channels, width]: Size) -> Vec<Input> {
        let Self {
            kernel,
            outputs,
            groups,
            ..
        } = self;
        let leading = match self.output_padding {
            Some(_) => [groups * channels, outputs],
            None => [groups * outputs, channels],
        };
        let (sides, skipped) = ([3 + width / 9, width + 4], usize::from(kernel[0] == 0));
        let x = [&[batch, groups * channels], &sides[skipped..]].concat();
        vec![
            Floats(x),
            Floats([&leading, &kernel[skipped..]].concat()),
            Floats(vec![groups * outputs]),
        ]
    }

    fn ours(self, x: &[Tensor]) -> Result<Tensor> {
        let Self {
            groups,
            stride,
            padding,
            dilation,
            ..
        } = self;
        let (weight, bias, cudnn_fwd_algo) = (x[1].clone(), Some(x[2].clone()), None);
        match (self.kernel[0], self.output_padding) {
            (0, None) => nn::Conv1d::new(
                weight,
                bias,
                nn::Conv1dConfig {
                    padding,
                    stride,
                    dilation,
                    groups,
                    cudnn_fwd_algo,
                },
            )
            .forward(&x[0]),
            (_, None) => nn::Conv2d::new(
                weight,
                bias,
                nn::Conv2dConfig {
                    padding,
                    stride,
                    dilation,
                    groups,
                    cudnn_fwd_algo,
                },
            )
            .forward(&x[0]),
            (0, Some(output_padding)) => nn::ConvTranspose1d::new(
                weight,
                bias,
                nn::ConvTranspose1dConfig {
                    padding,
                    output_padding,
                    stride,
                    dilation,
                    groups,
                },
            )
            .forward(&x[0]),
            (_, Some(output_padding)) => nn::ConvTranspose2d::new(
                weight,
                bias,
                nn::ConvTranspose2dConfig {
                    padding,
                    output_padding,
                    stride,
                    dilation,
                },
            )
            .forward(&x[0]),
        }
    }

    /// For each output along an axis: its taps, and the inputs that they meet.
    fn meetings(self, side: usize, kernel: usize) -> Vec<Vec<(usize, usize)>> {
        let reach = (kernel - 1) * self.dilation + 1;
        let len = match self.output_padding {
            Some(extra) => (side - 1) * self.stride + reach + extra - 2 * self.padding,
            None => (side + 2 * self.padding - reach) / self.stride + 1,
        };
        let meets = |output: usize, &(tap, input): &(usize, usize)| {
            let (window, pixel) = if self.output_padding.is_some() {
                (input, output)
            } else {
                (output, input)
            };
            window * self.stride + tap * self.dilation == pixel + self.padding
        };
        let pairs = (0..kernel).flat_map(|tap| (0..side).map(move |input| (tap, input)));
        (0..len)
            .map(|output| pairs.clone().filter(|pair| meets(output, pair)).collect())
            .collect()
    }

    fn plain(self, inputs: &[Array]) -> Array {
        let [mut x, mut weight] = [0, 1].map(|index| inputs[index].clone());
        let down = if self.kernel[0] == 0 {
            x.dims.insert(2, 1);
            weight.dims.insert(2, 1);
            vec![vec![(0, 0)]]
        } else {
            self.meetings(x.dims[2], self.kernel[0])
        };
        let (across, channels) = (
            self.meetings(x.dims[3], self.kernel[1]),
            x.dims[1] / self.groups,
        );
        let mut y = Array::from_places(
            [
                x.dims[0],
                self.groups * self.outputs,
                down.len(),
                across.len(),
            ],
            |[item, output, row, col]| {
                let mut sum = inputs[2].values[output];
                for own in 0..channels {
                    let channel = output / self.outputs * channels + own;
                    let [a, b] = if self.output_padding.is_some() {
                        [channel, output % self.outputs]
                    } else {
                        [output, own]
                    };
                    for &(tap_y, y) in &down[row] {
                        for &(tap_x, at) in &across[col] {
                            sum += weight.at(&[a, b, tap_y, tap_x]) * x.at(&[item, channel, y, at]);
                        }
                    }
                }
                sum
            },
        );
        if self.kernel[0] == 0 {
            y.dims.remove(2);
        }
        y
    }
}

fn convolutions() -> Vec<Entry> {
    let base = Conv {
        kernel: [3, 3],
        outputs: 9,
        groups: 1,
        stride: 1,
        padding: 1,
        dilation: 1,
        output_padding: None,
    };
    let (flat, transposed) = (
        Conv {
            kernel: [0, 3],
            ..base
        },
        Some(1),
    );
    // The large sizes have several tiles, or more channels than a task of the weight's gradient takes.
    let all: [(Conv, &[Size]); 10] = [
        (base, &[[2, 2, 105], [2, 131, 3]]),
        (
            Conv {
                outputs: 35,
                stride: 2,
                ..base
            },
            &[[3, 9, 13]],
        ),
        (
            Conv {
                kernel: [1, 1],
                outputs: 133,
                stride: 2,
                padding: 0,
                ..base
            },
            &[[2, 17, 5]],
        ),
        (
            Conv {
                kernel: [2, 3],
                outputs: 2,
                groups: 3,
                stride: 2,
                padding: 5,
                dilation: 6,
                ..base
            },
            &[],
        ),
        (
            Conv {
                outputs: 1,
                groups: 4,
                ..base
            },
            &[[2, 1, 105]],
        ),
        (Conv { padding: 0, ..flat }, &[[2, 9, 1100]]),
        (
            Conv {
                groups: 2,
                stride: 3,
                padding: 4,
                dilation: 2,
                ..flat
            },
            &[[2, 8, 9]],
        ),
        (
            Conv {
                kernel: [2, 3],
                stride: 2,
                output_padding: transposed,
                ..base
            },
            &[[2, 10, 9]],
        ),
        (
            Conv {
                outputs: 2,
                groups: 2,
                stride: 4,
                dilation: 2,
                output_padding: transposed,
                ..flat
            },
            &[[1, 2, 1100]],
        ),
        (
            Conv {
                dilation: 3,
                output_padding: Some(2),
                ..flat
            },
            &[],
        ),
    ];
    let entry = |(conv, large): (Conv, _)| {
        entry(
            format!("{conv:?}"),
            move |size| conv.inputs(size),
            move |x| conv.ours(x),
            move |x| conv.plain(x),
        )
        .also_at(large)
    };
    all.map(entry).into()
}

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

fn resamplings() -> Vec<Entry> {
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

const EPS: f64 = 0.125;

/// `set` numbers the statistics of an item and a channel. A weight and a bias may follow the input.
fn normalised(inputs: &[Array], centres: bool, set: impl Fn(usize, usize) -> usize) -> Array {
    let (x, len) = (&inputs[0], inputs[0].dims[2..].iter().product::<usize>());
    let channel = |index: usize| index / len % x.dims[1];
    let set = |index: usize| set(index / len / x.dims[1], channel(index));
    let mut sums = vec![[0.0; 3]; x.dims[0] * x.dims[1]];
    for (index, x) in x.values.iter().enumerate() {
        let [count, total, squares] = sums[set(index)];
        sums[set(index)] = [count + 1.0, total + x * f64::from(centres), squares + x * x];
    }
    Array::new(&x.dims, |index| {
        let [count, total, squares] = sums[set(index)];
        let z = (x.values[index] - total / count)
            / (squares / count - (total / count).powi(2) + EPS).sqrt();
        match inputs {
            [_, weight, bias] => z * weight.values[channel(index)] + bias.values[channel(index)],
            _ => z,
        }
    })
}

fn batch_norm(x: &[Tensor], config: BatchNormConfig) -> Result<BatchNorm> {
    let (channels, dtype, device) = (x[0].dim(1)?, x[0].dtype(), x[0].device());
    let ones = || Tensor::ones(channels, dtype, device);
    let names = ["running_mean", "running_var", "weight", "bias"].map(String::from);
    let tensors = names
        .into_iter()
        .zip([ones()?, ones()?].into_iter().chain(x[1..].iter().cloned()));
    nn::batch_norm(
        channels,
        config,
        VarBuilder::from_tensors(tensors.collect(), dtype, device),
    )
}

fn norms() -> Vec<Entry> {
    let affine = |dims: Vec<usize>| {
        vec![
            Floats(dims.clone()),
            Floats(vec![dims[1]]),
            Floats(vec![dims[1]]),
        ]
    };
    let (images, config) = (
        move |[a, b, w]: Size| affine(vec![a, 2 * b + 2, 3, w]),
        BatchNormConfig::from(EPS),
    );
    let bare = BatchNormConfig {
        affine: false,
        remove_mean: false,
        ..config
    };
    vec![
        entry(
            "BatchNorm",
            images,
            move |x| batch_norm(x, config)?.forward_train(&x[0]),
            |x| normalised(x, true, |_, channel| channel),
        )
        .also_at(&[[2, 1, 6000]]),
        // Turned, since the gradient of a row that is broadcast to the batch is all rounding.
        entry(
            "BatchNorm of rows",
            |[a, b, w]| vec![Floats(vec![w + 1, 3 * a + 2 * b])],
            move |x| {
                batch_norm(
                    &[x[0].t()?],
                    BatchNormConfig {
                        affine: false,
                        ..config
                    },
                )?
                .forward_train(&x[0].t()?)
            },
            |x| normalised(&[x[0].swapped(0)], true, |_, channel| channel),
        ),
        entry(
            "BatchNorm that only scales",
            |[a, b, w]| vec![Floats(vec![a, b + 1, w + 1])],
            move |x| batch_norm(x, bare)?.forward_train(&x[0]),
            |x| normalised(x, false, |_, channel| channel),
        ),
        entry(
            "BatchNorm outside training",
            move |size| {
                images(size)
                    .into_iter()
                    .chain([Constants(vec![2 * size[1] + 2])])
                    .collect()
            },
            |x| {
                BatchNorm::new(
                    x[3].dim(0)?,
                    x[3].clone(),
                    x[3].abs()?,
                    x[1].clone(),
                    x[2].clone(),
                    EPS,
                )?
                .forward_t(&x[0], false)
            },
            |x| {
                Array::from_places(x[0].dims[..].try_into().unwrap(), |place: [usize; 4]| {
                    let [weight, bias, mean] = [1, 2, 3].map(|input| x[input].values[place[1]]);
                    (x[0].at(&place) - mean) / (mean.abs() + EPS).sqrt() * weight + bias
                })
            },
        ),
        entry(
            "GroupNorm",
            images,
            |x| GroupNorm::new(x[1].clone(), x[2].clone(), x[1].dim(0)?, 2, EPS)?.forward(&x[0]),
            |x| {
                normalised(x, true, |item, channel| {
                    2 * item + 2 * channel / x[0].dims[1]
                })
            },
        )
        .also_at(&[[2, 2, 700]]),
    ]
}
