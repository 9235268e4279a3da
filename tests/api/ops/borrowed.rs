//! The table's layers that are candle-nn's own, and the functions that are made of candle's ops.

use candle_accelerator::nn::{self, PReLU, RNN, VarBuilder, loss, ops};
use candle_core::{DType, Module, Result, Tensor};

use super::harness::Input::Floats;
use super::harness::{Entry, Size};
use super::plain::{self, Array, sigmoid};
use super::table::entry;

const HIDDEN: usize = 3;

/// candle has no BF16 product on the CPU, few ops for empty tensors on a GPU, and gives gradients to
/// whatever meets a variable. So these get wide copies, of half the inputs, at sizes of two or more.
fn borrowed(
    name: &str,
    dims: fn(Size) -> Vec<Vec<usize>>,
    ours: fn(&[Tensor]) -> Result<Tensor>,
    plain: fn(&[Array]) -> Array,
) -> Entry {
    let wide = |x: &Tensor| {
        x.to_dtype(if x.dtype() == DType::F64 {
            DType::F64
        } else {
            DType::F32
        })? * 0.5
    };
    entry(
        name,
        move |size| {
            dims(size.map(|len| len.min(5) + 2))
                .into_iter()
                .map(Floats)
                .collect()
        },
        move |x| ours(&x.iter().map(wide).collect::<Result<Vec<_>>>()?)?.to_dtype(x[0].dtype()),
        move |x| plain(&Vec::from_iter(x.iter().map(|x| x.map(|x| x / 2.0)))),
    )
}

fn recurrent([batch, steps, width]: Size, gates: usize) -> Vec<Vec<usize>> {
    let rows = gates * HIDDEN;
    vec![
        vec![batch, steps, width],
        vec![rows, width],
        vec![rows, HIDDEN],
        vec![rows],
        vec![rows],
    ]
}

fn weights(x: &[Tensor]) -> VarBuilder<'static> {
    let names = ["weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"].map(String::from);
    VarBuilder::from_tensors(
        names.into_iter().zip(x[1..].iter().cloned()).collect(),
        x[0].dtype(),
        x[0].device(),
    )
}

/// Each gate's sum over the input and over the last output, for one unit.
type Gates<'a> = &'a dyn Fn(usize) -> [f64; 2];

/// The last output. `step` gives a unit's output and cell from those before.
fn unrolled(x: &[Array], step: fn(Gates, [f64; 2]) -> [f64; 2]) -> Array {
    let (batch, inputs) = (x[0].dims[0], plain::linear(&x[0], &x[1], Some(&x[3])));
    let mut state = [(); 2].map(|()| Array::new(&[batch, HIDDEN], |_| 0.0));
    for time in 0..x[0].dims[1] {
        let hidden = plain::linear(&state[0], &x[2], Some(&x[4]));
        state = [0, 1].map(|part| {
            Array::from_places([batch, HIDDEN], |[item, unit]| {
                let gates = |gate| {
                    [
                        inputs.at(&[item, time, gate * HIDDEN + unit]),
                        hidden.at(&[item, gate * HIDDEN + unit]),
                    ]
                };
                step(
                    &gates,
                    state.each_ref().map(|state| state.at(&[item, unit])),
                )[part]
            })
        });
    }
    state[0].clone()
}

fn mean_over_pairs(x: &[Array], loss: fn(f64) -> f64) -> Array {
    let losses = x[0]
        .values
        .iter()
        .zip(&x[1].values)
        .map(|(a, b)| loss(a - b));
    Array::new(&[], |_| {
        losses.clone().sum::<f64>() / x[0].values.len() as f64
    })
}

pub fn entries() -> Vec<Entry> {
    vec![
        borrowed(
            "LSTM",
            |size| recurrent(size, 4),
            |x| {
                Ok(
                    nn::lstm(x[0].dim(2)?, HIDDEN, Default::default(), weights(x))?
                        .seq(&x[0])?
                        .pop()
                        .unwrap()
                        .h,
                )
            },
            |x| {
                unrolled(x, |gates, [_, cell]| {
                    let [input, forget, new, output] =
                        [0, 1, 2, 3].map(|gate| gates(gate).iter().sum());
                    let cell = sigmoid(forget) * cell + sigmoid(input) * f64::tanh(new);
                    [sigmoid(output) * cell.tanh(), cell]
                })
            },
        ),
        borrowed(
            "GRU",
            |size| recurrent(size, 3),
            |x| {
                Ok(
                    nn::gru(x[0].dim(2)?, HIDDEN, Default::default(), weights(x))?
                        .seq(&x[0])?
                        .pop()
                        .unwrap()
                        .h,
                )
            },
            |x| {
                unrolled(x, |gates, [before, _]| {
                    let [reset, kept] = [0, 1].map(|gate| sigmoid(gates(gate).iter().sum()));
                    [
                        kept * before + (1.0 - kept) * (gates(2)[0] + reset * gates(2)[1]).tanh(),
                        0.0,
                    ]
                })
            },
        ),
        borrowed(
            "PReLU",
            |size| vec![size.into(), vec![size[1]]],
            |x| PReLU::new(x[1].clone(), false).forward(&x[0]),
            |x| {
                x[0].map_rows(x[0].width(), |row, values| {
                    values
                        .iter()
                        .map(|v| v.max(0.0) + v.min(0.0) * x[1].values[row % x[0].dims[1]])
                        .collect()
                })
            },
        ),
        borrowed(
            "pixel_shuffle",
            |[a, b, w]| vec![vec![a, 4 * b, 3, w]],
            |x| ops::pixel_shuffle(&x[0], 2),
            |x| {
                Array::from_places(
                    [x[0].dims[0], x[0].dims[1] / 4, 6, 2 * x[0].width()],
                    |[item, channel, y, at]| {
                        x[0].at(&[item, 4 * channel + y % 2 * 2 + at % 2, y / 2, at / 2])
                    },
                )
            },
        ),
        borrowed(
            "pixel_unshuffle",
            |[a, b, w]| vec![vec![a, b, 6, 2 * w]],
            |x| ops::pixel_unshuffle(&x[0], 2),
            |x| {
                Array::from_places(
                    [x[0].dims[0], 4 * x[0].dims[1], 3, x[0].width() / 2],
                    |[item, channel, y, at]| {
                        x[0].at(&[
                            item,
                            channel / 4,
                            2 * y + channel / 2 % 2,
                            2 * at + channel % 2,
                        ])
                    },
                )
            },
        ),
        borrowed(
            "replication_pad2d",
            |[a, b, w]| vec![vec![a, b, 3, w]],
            |x| ops::replication_pad2d(&x[0], 1),
            |x| {
                Array::from_places(
                    [x[0].dims[0], x[0].dims[1], 5, x[0].width() + 2],
                    |[item, channel, y, at]| {
                        x[0].at(&[
                            item,
                            channel,
                            y.clamp(1, 3) - 1,
                            at.clamp(1, x[0].width()) - 1,
                        ])
                    },
                )
            },
        ),
        borrowed(
            "Sequential, Func, FuncT and Identity",
            |size| vec![size.into()],
            |x| {
                nn::seq()
                    .add(ops::Identity)
                    .add(nn::func(Tensor::tanh))
                    .forward(&x[0])?
                    .apply_t(&nn::func_t(|x, _| x.exp()), true)
            },
            |x| x[0].map(|x| x.tanh().exp()),
        ),
        borrowed(
            "selu",
            |size| vec![size.into()],
            |x| ops::selu(&x[0], 1.5, 1.25),
            |x| x[0].map(|x| 1.25 * if x > 0.0 { x } else { 1.5 * x.exp_m1() }),
        ),
        borrowed(
            "mse",
            |size| vec![size.into(); 2],
            |x| loss::mse(&x[0], &x[1]),
            |x| mean_over_pairs(x, |error| error * error),
        ),
        borrowed(
            "huber",
            |size| vec![size.into(); 2],
            |x| loss::huber(&x[0], &x[1], 0.3),
            |x| {
                mean_over_pairs(x, |error| {
                    error.abs().min(0.3) * (error.abs() - error.abs().min(0.3) / 2.0)
                })
            },
        ),
    ]
}
