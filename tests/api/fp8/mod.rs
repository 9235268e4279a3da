//! `Quantizer`, `Quantized` and `fpemu`.

mod aligned;
mod cases;
mod costs;
mod limits;
mod properties;
mod reference;

use candle_accelerator::fp8::{Format, MxScale, Quantizer, Scaling};
use candle_core::{DType, Device, Shape, Tensor};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::support::{self, Result};

const E4M3: Quantizer = Quantizer::new(Format::E4M3);
const MX: Scaling = Scaling::Mx(MxScale::Floor);
const FLOATS: [DType; 4] = [DType::F32, DType::F64, DType::F16, DType::BF16];

/// Every kind of scaling, each with a format that suits it.
pub fn recipes() -> [Quantizer; 8] {
    [
        E4M3,
        E4M3.scaling(Scaling::Fixed(3.0)),
        E4M3.scaling(Scaling::Tensor),
        E4M3.scaling(Scaling::Row),
        E4M3.scaling(Scaling::Block { rows: 2, cols: 24 }),
        E4M3.scaling(MX),
        Quantizer::new(Format::E2M3).scaling(Scaling::Mx(MxScale::Rceil)),
        Quantizer::new(Format::E2M1).scaling(Scaling::Nvfp4),
    ]
}

/// F32 values on the CPU, of both signs and many magnitudes.
pub fn sample(seed: u64, shape: impl Into<Shape>) -> Tensor {
    let (mut rng, shape) = (StdRng::seed_from_u64(seed), shape.into());
    let mut draw = |_| rng.random_range(-1f32..1.0) * 2f32.powi(rng.random_range(-8..4));
    let values = (0..shape.elem_count()).map(&mut draw).collect();
    Tensor::from_vec(values, shape, &Device::Cpu).unwrap()
}

fn floats(tensor: &Tensor) -> Vec<f32> {
    support::values(tensor)
        .into_iter()
        .map(|value| value as f32)
        .collect()
}

/// The value of each code, from the reference vectors.
fn decode_table(format: Format) -> Result<Vec<f32>> {
    let bits = support::reference(&format!("format_{format}"))["decode_bits"].to_vec1()?;
    Ok(bits.into_iter().map(f32::from_bits).collect())
}
