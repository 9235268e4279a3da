//! The table's convolutions.

use candle_accelerator::nn;
use candle_core::{Module, Result, Tensor};

use super::harness::Input::Floats;
use super::harness::{Entry, Input, Size};
use super::plain::Array;
use super::table::entry;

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

pub fn entries() -> Vec<Entry> {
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
