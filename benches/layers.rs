//! Each fused layer alone, at the sizes of the training step: forward, and with its backward pass.
//! The last number is the count of tokens.

mod support;

use candle_accelerator::nn::loss::CrossEntropy;
use candle_accelerator::nn::{self, Activation, AttentionOptions, ops, rotary_emb};
use candle_accelerator::random::Generator;
use candle_core::{DType, Device, Module, Result, Tensor, Var};

const TOKENS: usize = 2048;
const WIDTH: usize = 256;
const MLP: usize = 704;
const CLASSES: usize = 8192;

type Layer<'a> = &'a dyn Fn(&[Tensor]) -> Result<Tensor>;

fn time(criterion: &mut criterion::Criterion, device: &Device, dtype: DType) -> Result<()> {
    let draw = |dims: &[usize]| Generator::new(0).normal(0.0, 0.5, dims, dtype, device);
    let ids = Generator::new(0).randint(0..CLASSES as i64, TOKENS, DType::U32, device)?;
    let table = draw(&[256, 32])?;
    let (rows, wide, row, head) = (
        &[TOKENS, WIDTH][..],
        &[TOKENS, MLP][..],
        &[WIDTH][..],
        &[CLASSES, WIDTH][..],
    );
    let (heads, causal) = (&[8, 4, 256, 64][..], AttentionOptions::new().causal(true));
    let cases: [(&str, &[&[usize]], Layer); 13] = [
        ("depthwise", &[&[32, 64, 32, 32], &[64, 1, 3, 3]], &|x| {
            let config = nn::Conv2dConfig {
                padding: 1,
                groups: 64,
                ..Default::default()
            };
            nn::Conv2d::new(x[1].clone(), None, config).forward(&x[0])
        }),
        ("conv1d", &[&[8, WIDTH, 256], &[WIDTH, WIDTH, 3]], &|x| {
            let config = nn::Conv1dConfig {
                padding: 1,
                ..Default::default()
            };
            nn::Conv1d::new(x[1].clone(), None, config).forward(&x[0])
        }),
        ("linear", &[rows, &[MLP, WIDTH]], &|x| {
            nn::Linear::new(x[1].clone(), None).forward(&x[0])
        }),
        ("embedding", &[head], &|x| {
            nn::Embedding::new(x[0].clone(), WIDTH).forward(&ids)
        }),
        ("rms_norm", &[rows, row], &|x| {
            ops::rms_norm(&x[0], &x[1], 1e-5)
        }),
        ("layer_norm", &[rows, row, row], &|x| {
            ops::layer_norm(&x[0], &x[1], &x[2], 1e-5)
        }),
        ("softmax", &[&[8, 4, 256, 256]], &|x| {
            ops::softmax_last_dim(&x[0])
        }),
        ("gelu", &[wide], &|x| Activation::Gelu.forward(&x[0])),
        ("silu_mul", &[wide, wide], &|x| ops::silu_mul(&x[0], &x[1])),
        ("rope", &[heads], &|x| {
            rotary_emb::rope(&x[0], &table, &table)
        }),
        ("attention", &[heads; 3], &|x| {
            nn::attention(&x[0], &x[1], &x[2], &causal)
        }),
        ("cross_entropy", &[&[TOKENS, CLASSES]], &|x| {
            CrossEntropy::new().of(&x[0], &ids)
        }),
        ("of_linear", &[rows, head], &|x| {
            CrossEntropy::new().of_linear(&x[0], &x[1], &ids)
        }),
    ];
    for (name, shapes, layer) in cases {
        let inputs = || {
            shapes
                .iter()
                .map(|dims| draw(dims))
                .collect::<Result<Vec<_>>>()
        };
        support::measure(
            criterion,
            (&format!("nn_{name}"), device, dtype, TOKENS),
            || {
                let inputs = inputs()?;
                Ok(move || layer(&inputs))
            },
        );
        support::measure(
            criterion,
            (&format!("nn_{name}_training"), device, dtype, TOKENS),
            || {
                let variable = |input| Var::from_tensor(input).map(Var::into_inner);
                let inputs: Vec<_> = inputs()?.iter().map(variable).collect::<Result<_>>()?;
                Ok(move || layer(&inputs)?.backward())
            },
        );
    }
    Ok(())
}

fn main() -> Result<()> {
    let mut criterion = support::criterion();
    for device in &support::devices() {
        for dtype in [DType::F32, DType::BF16] {
            time(&mut criterion, device, dtype)?;
        }
    }
    Ok(())
}
