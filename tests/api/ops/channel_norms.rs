//! The table's norms over channels.

use candle_accelerator::nn::{self, BatchNorm, BatchNormConfig, GroupNorm, VarBuilder};
use candle_core::{Module, ModuleT, Result, Tensor};

use super::harness::Input::{Constants, Floats};
use super::harness::{Entry, Size};
use super::plain::Array;
use super::table::entry;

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

pub fn entries() -> Vec<Entry> {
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
