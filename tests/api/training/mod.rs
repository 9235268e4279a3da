//! The training loop: scopes, the optimiser and its tools, adapters, recomputation and resuming.

mod adamw;
mod autocast;
mod builders;
mod gradients;
mod lora;
mod recompute;
mod resume;
mod sgd;
mod statistics;

use candle_accelerator::random::Generator;
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor, Var};

fn noise(seed: u64, dims: &[usize], device: &Device) -> Tensor {
    Generator::new(seed)
        .randn(dims, DType::F32, device)
        .unwrap()
}

fn variable(seed: u64, dims: &[usize], device: &Device) -> Var {
    Var::from_tensor(&noise(seed, dims, device)).unwrap()
}

fn store<'a>(pairs: impl IntoIterator<Item = (&'a Var, Tensor)>) -> GradStore {
    let mut store = GradStore::default();
    for (parameter, gradient) in pairs {
        store.insert(parameter, gradient);
    }
    store
}

/// The gradients of a fixed, uneven sum of `output`.
fn backward(output: &Tensor) -> candle_core::Result<GradStore> {
    let weights = noise(99, output.dims(), output.device()).to_dtype(output.dtype())?;
    (output * weights)?.backward()
}
