//! Generators and what they draw.

mod defaults;
mod draws;
mod layers;
mod multinomial;
mod replay;
mod sharing;
mod state;
mod statistics;
mod torch;

use candle_accelerator::random::Generator;
use candle_core::{DType, Device, Tensor};

use crate::support::{Process, Result};

const FLOATS: [DType; 4] = [DType::F32, DType::F64, DType::F16, DType::BF16];
const CPU: &Device = &Device::Cpu;

/// Draws so many values on a device.
type Draw =
    Box<dyn Fn(&mut Generator, usize, &Device) -> candle_core::Result<Tensor> + Send + Sync>;

/// Each distribution that needs no input, in each of its dtypes and by each of its methods.
fn every_draw() -> Vec<(String, Draw)> {
    let mut draws: Vec<(String, Draw)> = Vec::new();
    let mut add = |name: &str, dtype: DType, draw| draws.push((format!("{name} {dtype:?}"), draw));
    for t in FLOATS {
        add("rand", t, Box::new(move |g, n, d| g.rand(n, t, d)));
        add("randn", t, Box::new(move |g, n, d| g.randn(n, t, d)));
        add(
            "uniform",
            t,
            Box::new(move |g, n, d| g.uniform(-0.3..1.7, n, t, d)),
        );
        add(
            "normal",
            t,
            Box::new(move |g, n, d| g.normal(0.3, 1.7, n, t, d)),
        );
        for (name, low, high) in [
            ("wide", -1.0, 4.0),
            ("narrow", 0.1, 2.0),
            ("tail", -11.0, -9.0),
        ] {
            add(
                name,
                t,
                Box::new(move |g, n, d| g.truncated_normal(0.3, 1.7, low..=high, n, t, d)),
            );
        }
        add(
            "dropout",
            t,
            Box::new(move |g, n, d| {
                let x = g.randn(n, t, d)?;
                g.dropout(&x, 0.3)
            }),
        );
    }
    for t in FLOATS.into_iter().chain([DType::U8]) {
        add(
            "bernoulli",
            t,
            Box::new(move |g, n, d| g.bernoulli(0.3, n, t, d)),
        );
    }
    // The last two ranges reject 1.5% and 25% of all words.
    for (t, low, high) in [
        (DType::U8, 0, 256),
        (DType::U32, 7, 1 << 32),
        (DType::I16, -300, 300),
        (DType::I32, -5, 1 << 30),
        (DType::I64, -9, 66_100_000),
        (DType::I64, i64::MIN, 1 << 62),
    ] {
        add(
            "randint",
            t,
            Box::new(move |g, n, d| g.randint(low..high, n, t, d)),
        );
    }
    for t in [DType::U32, DType::I64] {
        add("randperm", t, Box::new(move |g, n, d| g.randperm(n, t, d)));
    }
    draws
}

/// Every bit of every value, also of large integers.
fn bytes(tensor: &Tensor) -> Vec<u8> {
    let mut bytes = Vec::new();
    if tensor.elem_count() > 0 {
        let host = tensor.to_device(CPU).unwrap();
        bytes.extend_from_slice(&safetensors::View::data(&host));
    }
    bytes
}

/// For tests that use the default generators or capture a graph.
fn alone_on_each_device(test: fn(&Device) -> Result<()>) {
    Process::new().run(|| test(CPU));
    Process::with_gpus(1).run(|| test(&candle_accelerator::device(0)?));
}
