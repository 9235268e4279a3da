//! Narrow weights, the decoding cache and the choice of tokens.

mod builders;
mod decoding;
mod narrow;
mod sampling;

use candle_accelerator::fp8::{Format, Quantizer, Scaling};
use candle_accelerator::nn::VarBuilder;
use candle_accelerator::random::Generator;
use candle_core::{DType, Device, Tensor};

use crate::support::{assert_close, values};

const FLOATS: [DType; 3] = [DType::F32, DType::F16, DType::BF16];
const BY_ROWS: Quantizer = Quantizer::new(Format::E4M3).scaling(Scaling::Row);

fn normal(seed: u64, dims: &[usize], dtype: DType, device: &Device) -> Tensor {
    Generator::new(seed).randn(dims, dtype, device).unwrap()
}

/// A `weight` of `[outputs, inputs]` whose magnitudes differ from block to block, and a `bias`.
fn weights([outputs, inputs]: [usize; 2], dtype: DType, device: &Device) -> VarBuilder<'static> {
    let draw = |seed, dims: &[usize]| normal(seed, dims, DType::F32, &Device::Cpu);
    let spread = draw(1, &[outputs, 1])
        .broadcast_add(&draw(2, &[1, inputs]))
        .unwrap();
    let weight = (draw(0, &[outputs, inputs]) * spread.exp().unwrap()).unwrap() / 16.0;
    let tensors = [
        ("weight".into(), weight.unwrap()),
        ("bias".into(), draw(3, &[outputs])),
    ];
    VarBuilder::from_tensors(tensors.into(), dtype, device)
}

fn is_weight(name: &str) -> bool {
    name.ends_with("weight")
}

/// Within the rounding of the dtype, at the scale of the largest expected value.
#[track_caller]
fn assert_near(got: &Tensor, expected: &Tensor) {
    assert_eq!(got.dtype(), expected.dtype());
    let share = match got.dtype() {
        DType::BF16 => 8e-3,
        DType::F16 => 1e-3,
        _ => 3e-6,
    };
    let largest = values(expected)
        .into_iter()
        .map(f64::abs)
        .fold(0.0, f64::max);
    assert_close(got, expected, share * largest);
}
