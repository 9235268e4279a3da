//! Each op with its inputs and its definition.

use candle_accelerator::nn::loss::{self, CrossEntropy, Reduction};
use candle_accelerator::nn::{
    self, Activation, AttentionOptions, Embedding, LayerNorm, Linear, ops, rotary_emb,
};
use candle_accelerator::random::Generator;
use candle_core::DType::{F64, I64, U8, U32};
use candle_core::{Device, Module, Result, Tensor};

use super::harness::Input::{Constants, Floats, Indices};
use super::harness::{Entry, Input, Size};
use super::plain::{self, Array};
use super::{borrowed, channel_norms, convolutions, resampling};
use crate::support::values;

/// A row of several warps, one too wide for registers, and enough rows for several threads.
const ROWS: &[Size] = &[[1, 3, 1500], [1, 2, 16500], [3, 2800, 17]];

pub fn entry(
    name: impl ToString,
    inputs: impl Fn(Size) -> Vec<Input> + Sync + 'static,
    ours: impl Fn(&[Tensor]) -> Result<Tensor> + Sync + 'static,
    plain: impl Fn(&[Array]) -> Array + Sync + 'static,
) -> Entry {
    Entry {
        name: name.to_string(),
        inputs: Box::new(inputs),
        ours: Box::new(ours),
        plain: Box::new(plain),
        large: &[],
        repeats: true,
    }
}

impl Entry {
    pub fn also_at(self, large: &'static [Size]) -> Self {
        Self { large, ..self }
    }
}

fn one(size: Size) -> Vec<Input> {
    vec![Floats(size.into())]
}

fn two(size: Size) -> Vec<Input> {
    vec![Floats(size.into()), Floats(size.into())]
}

pub fn table() -> Vec<Entry> {
    [
        layers(),
        activations(),
        rotations(),
        losses(),
        attentions(),
        convolutions::entries(),
        resampling::entries(),
        channel_norms::entries(),
        borrowed::entries(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

fn layers() -> Vec<Entry> {
    let seeded_dropout = |x: &Tensor| Generator::new(5).dropout(x, 0.5);
    vec![
        entry(
            "a recomputed Linear",
            |[a, b, w]| vec![Floats(vec![a, b, w]), Floats(vec![3, w])],
            |x| {
                nn::recompute_many(&[&x[0], &x[1]], |x| {
                    Linear::new(x[1].clone(), None).forward(&x[0])
                })
            },
            |x| plain::linear(&x[0], &x[1], None),
        ),
        entry(
            "Linear",
            |[a, b, w]| {
                vec![
                    Floats(vec![a, b, w]),
                    Floats(vec![w.min(300) + 2, w]),
                    Floats(vec![w.min(300) + 2]),
                ]
            },
            |x| Linear::new(x[1].clone(), Some(x[2].clone())).forward(&x[0]),
            |x| plain::linear(&x[0], &x[1], Some(&x[2])),
        )
        .also_at(&[[2, 200, 260], [1, 19, 290], [1, 1, 1100], [3, 1400, 3]]),
        entry(
            "Linear without a bias",
            |[a, b, w]| vec![Floats(vec![a, w]), Floats(vec![b, w])],
            |x| Linear::new(x[1].clone(), None).forward(&x[0]),
            |x| plain::linear(&x[0], &x[1], None),
        ),
        entry(
            "Embedding",
            |[a, b, w]| {
                vec![
                    Floats(vec![11, w]),
                    Indices(vec![a, b], 11, [U8, U32, I64][a % 3]),
                ]
            },
            |x| Embedding::new(x[0].clone(), x[0].dim(1)?).forward(&x[1]),
            |x| {
                Array::new(&[x[1].dims[0], x[1].dims[1], x[0].width()], |at| {
                    x[0].row(x[1].values[at / x[0].width()] as usize)[at % x[0].width()]
                })
            },
        )
        .also_at(ROWS),
        entry(
            "LayerNorm",
            |[a, b, w]| vec![Floats(vec![a, b, w]), Floats(vec![w]), Floats(vec![w])],
            |x| LayerNorm::new(x[1].clone(), x[2].clone(), 0.125).forward(&x[0]),
            |x| plain::norm(&x[0], &x[1], Some(&x[2]), true, 0.125),
        )
        .also_at(ROWS),
        entry(
            "rms_norm",
            |[a, b, w]| vec![Floats(vec![a, 2, b, w]), Floats(vec![w])],
            |x| ops::rms_norm(&x[0], &x[1], 0.125),
            |x| plain::norm(&x[0], &x[1], None, false, 0.125),
        )
        .also_at(&[[2, 2100, 33]]),
        entry(
            "softmax_last_dim",
            one,
            |x| ops::softmax_last_dim(&x[0]),
            |x| plain::log_softmax(&x[0]).map(f64::exp),
        )
        .also_at(ROWS),
        entry(
            "log_softmax",
            one,
            |x| ops::log_softmax(&x[0], 2),
            |x| plain::log_softmax(&x[0]),
        )
        .also_at(ROWS),
        entry(
            "softmax along a middle axis",
            one,
            |x| ops::softmax(&x[0], 1),
            |x| {
                plain::log_softmax(&x[0].swapped(1))
                    .map(f64::exp)
                    .swapped(1)
            },
        ),
        Entry {
            repeats: false,
            ..entry(
                "dropout",
                one,
                move |x| seeded_dropout(&x[0]),
                move |x| {
                    let ones = Tensor::ones(&x[0].dims[..], F64, &Device::Cpu).unwrap();
                    let factors = values(&seeded_dropout(&ones).unwrap());
                    Array::new(&x[0].dims, |at| x[0].values[at] * factors[at])
                },
            )
        },
    ]
}

fn activations() -> Vec<Entry> {
    type Curve = fn(f64) -> f64;
    let curves: [(Activation, Curve); 14] = [
        (Activation::Gelu, plain::gelu),
        (Activation::NewGelu, plain::gelu_tanh),
        (Activation::GeluPytorchTanh, plain::gelu_tanh),
        (Activation::Relu, |x| x.max(0.0)),
        (Activation::Relu2, |x| x.max(0.0).powi(2)),
        (Activation::Relu6, |x| x.clamp(0.0, 6.0)),
        (Activation::Silu, plain::silu),
        (Activation::Swish, plain::silu),
        (Activation::Sigmoid, plain::sigmoid),
        (Activation::HardSigmoid, |x| (x / 6.0 + 0.5).clamp(0.0, 1.0)),
        (Activation::HardSwish, |x| {
            x * (x / 6.0 + 0.5).clamp(0.0, 1.0)
        }),
        (Activation::Mish, |x| x * x.exp().ln_1p().tanh()),
        (Activation::Elu(0.5), |x| {
            if x > 0.0 { x } else { 0.5 * x.exp_m1() }
        }),
        (Activation::LeakyRelu(0.25), |x| x.max(0.25 * x)),
    ];
    // Four times the input reaches every piece of each curve.
    let stretched = |x: &Tensor| {
        if x.elem_count() > 0 {
            x * 4.0
        } else {
            Ok(x.clone())
        }
    };
    let curves = curves.map(|(layer, curve)| {
        entry(
            format!("{layer:?}"),
            one,
            move |x| layer.forward(&stretched(&x[0])?),
            move |x| x[0].map(|x| curve(4.0 * x)),
        )
    });
    let gates = [
        entry(
            "silu_mul",
            two,
            |x| ops::silu_mul(&x[0], &x[1]),
            |x| {
                Array::new(&x[0].dims, |at| {
                    plain::silu(x[0].values[at]) * x[1].values[at]
                })
            },
        )
        .also_at(&ROWS[2..]),
        entry(
            "swiglu",
            |[a, b, w]| one([a, b, 2 * w]),
            |x| ops::swiglu(&x[0]),
            |x| {
                let half = x[0].width() / 2;
                x[0].map_rows(half, |_, row| {
                    (0..half)
                        .map(|at| plain::silu(row[at]) * row[half + at])
                        .collect()
                })
            },
        )
        .also_at(&ROWS[..1]),
    ];
    curves.into_iter().chain(gates).collect()
}

fn rotations() -> Vec<Entry> {
    fn shared([a, b, w]: Size) -> Vec<Input> {
        vec![
            Floats(vec![a, 4, b, 2 * w]),
            Constants(vec![b + 2, w]),
            Constants(vec![b + 2, w]),
        ]
    }
    vec![
        entry(
            "rope",
            shared,
            |x| rotary_emb::rope(&x[0], &x[1], &x[2]),
            |x| plain::rope(&x[0], &x[1], &x[2], false),
        )
        .also_at(&[[2, 300, 32]]),
        entry(
            "rope_i",
            shared,
            |x| rotary_emb::rope_i(&x[0], &x[1], &x[2]),
            |x| plain::rope(&x[0], &x[1], &x[2], true),
        ),
        entry(
            "rope_thd with a table for each sequence",
            |[a, b, w]| {
                vec![
                    Floats(vec![a, b, 4, 2 * w]),
                    Constants(vec![a, b + 1, w]),
                    Constants(vec![a, b + 1, w]),
                ]
            },
            |x| rotary_emb::rope_thd(&x[0], &x[1], &x[2]),
            |x| plain::rope(&x[0].swapped(1), &x[1], &x[2], false).swapped(1),
        ),
    ]
}

fn losses() -> Vec<Entry> {
    fn logits([a, b, w]: Size) -> Vec<Input> {
        vec![
            Floats(vec![a, b, w + 2]),
            Indices(vec![a, b], (w + 2).min(4), [I64, U32][a % 2]),
        ]
    }
    fn head([a, b, w]: Size) -> Vec<Input> {
        vec![
            Floats(vec![a, b, w]),
            Floats(vec![23, w]),
            Indices(vec![a, b], 23, I64),
        ]
    }
    let mut entries = vec![
        entry(
            "cross_entropy",
            logits,
            |x| loss::cross_entropy(&x[0], &x[1]),
            |x| {
                plain::nll(
                    &plain::log_softmax(&x[0]),
                    &x[1],
                    -100.0,
                    0.0,
                    Reduction::Mean,
                )
            },
        )
        .also_at(&ROWS[..2]),
        entry(
            "nll",
            logits,
            |x| loss::nll(&x[0], &x[1]),
            |x| plain::nll(&x[0], &x[1], -100.0, 0.0, Reduction::Mean),
        ),
        entry(
            "binary_cross_entropy_with_logit",
            two,
            |x| loss::binary_cross_entropy_with_logit(&x[0], &x[1]),
            |x| {
                let losses = x[0]
                    .values
                    .iter()
                    .zip(&x[1].values)
                    .map(|(x, target)| x.exp().ln_1p() - x * target);
                Array::new(&[], |_| {
                    losses.clone().sum::<f64>() / x[0].values.len() as f64
                })
            },
        ),
    ];
    for (reduction, smoothing) in [
        (Reduction::Mean, 0.125),
        (Reduction::Sum, 0.0),
        (Reduction::None, 0.25),
    ] {
        let ours = CrossEntropy::new()
            .ignore_index(1)
            .label_smoothing(smoothing)
            .reduction(reduction);
        let plain = move |logits: &Array, targets: &Array| {
            plain::nll(
                &plain::log_softmax(logits),
                targets,
                1.0,
                smoothing,
                reduction,
            )
        };
        // Small weights keep the logits where 16 bits round them finely.
        let small = |x: &Tensor| {
            if x.elem_count() > 0 {
                x / 8.0
            } else {
                Ok(x.clone())
            }
        };
        entries.extend([
            entry(
                format!("{reduction:?} CrossEntropy"),
                logits,
                move |x| ours.of(&x[0], &x[1]),
                move |x| plain(&x[0], &x[1]),
            )
            .also_at(&ROWS[2..]),
            entry(
                format!("{reduction:?} CrossEntropy of_linear"),
                head,
                move |x| ours.of_linear(&x[0], &small(&x[1])?, &x[2]),
                move |x| plain(&plain::linear(&x[0], &x[1].map(|x| x / 8.0), None), &x[2]),
            )
            .also_at(&[[3, 190, 9]]),
        ]);
    }
    entries
}

fn attentions() -> Vec<Entry> {
    /// Two query heads to each of the others, and more keys than queries unless the batch is odd.
    fn heads([batch, queries, w]: Size) -> Vec<Input> {
        let (size, keys) = (
            w.max(1).next_multiple_of(8),
            if batch == 3 { queries / 2 } else { queries + 9 },
        );
        let keys = || Floats(vec![batch, 1, keys, size]);
        vec![Floats(vec![batch, 2, queries, size]), keys(), keys()]
    }
    let settings: [(_, _, _, &[Size]); 4] = [
        (
            true,
            None,
            None,
            &[[1, 70, 80], [1, 45, 136], [1, 70, 256], [1, 1, 200]],
        ),
        (
            true,
            Some(5),
            Some(1.5),
            &[[1, 200, 24], [3, 140, 8], [1, 1, 8], [1, 40, 160]],
        ),
        (false, Some(3), None, &[[1, 200, 8], [3, 140, 8]]),
        (true, Some(70), None, &[[1, 300, 16]]),
    ];
    let attention = |(causal, window, cap, large)| {
        let options = AttentionOptions::new()
            .causal(causal)
            .sliding_window(window)
            .softcap(cap);
        entry(
            format!("attention, causal {causal}, window {window:?}, cap {cap:?}"),
            heads,
            move |x| nn::attention(&x[0], &x[1], &x[2], &options),
            move |x| plain::attention([&x[0], &x[1], &x[2]], causal, window, cap),
        )
        .also_at(large)
    };
    settings.map(attention).into()
}
