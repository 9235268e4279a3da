//! Attention against a reference in F64, and the choice of its backend.

mod extremes;
mod gpu;
mod inputs;
mod masks;
mod reference;
mod results;
mod selection;

use candle_accelerator as accel;
use candle_accelerator::nn::AttentionBackend::{self, Fused, Math};
use candle_accelerator::nn::{AttentionOptions, attention, select_attention};
use candle_core::DType::{self, BF16, F16, F32, F64};
use candle_core::{Device, Tensor, Var};
use rand::prelude::*;

use crate::support::{Process, Result, assert_close, assert_fails, assert_same, sim, values};
use reference::Case;

fn uniform(rng: &mut StdRng, shape: &[usize], dtype: DType, device: &Device) -> Result<Tensor> {
    let values = (0..shape.iter().product()).map(|_| rng.random_range(-2f32..2.0));
    let host = Tensor::from_iter(values, &Device::Cpu)?.to_dtype(dtype)?;
    Ok(host.reshape(shape)?.to_device(device)?)
}

/// `sizes` are the batch, heads, key heads, queries, keys and head size.
fn case(sizes: [usize; 6], dtype: DType, device: &Device) -> Result<Case> {
    let [batch, heads, kv_heads, queries, keys, size] = sizes;
    let rng = &mut StdRng::seed_from_u64(sizes.iter().sum::<usize>() as u64);
    Ok(Case {
        q: uniform(rng, &[batch, heads, queries, size], dtype, device)?,
        k: uniform(rng, &[batch, kv_heads, keys, size], dtype, device)?,
        v: uniform(rng, &[batch, kv_heads, keys, size], dtype, device)?,
        grad: uniform(rng, &[batch, heads, queries, size], dtype, device)?,
        scale: None,
        causal: false,
        window: None,
        cap: None,
        mask: None,
    })
}

/// The output, then the gradients of the queries, keys and values.
fn run(case: &Case, backend: AttentionBackend) -> Result<[Tensor; 4]> {
    let [q, k, v] = [&case.q, &case.k, &case.v].map(|x| Var::from_tensor(x).unwrap());
    let output = attention(&q, &k, &v, &case.options().backend(backend))?;
    let grads = (&output * &case.grad)?.backward()?;
    let [q, k, v] = [q, k, v].map(|x| grads.get(&x).unwrap().clone());
    Ok([output, q, k, v])
}

/// Holds `backend` to the tolerances of docs/attention.md, with and without gradients.
fn check(case: &Case, backend: AttentionBackend) -> Result<()> {
    let tolerance = match case.q.dtype() {
        F64 => 1e-12,
        F32 => 1e-5,
        F16 => 2e-3,
        _ => 1.6e-2,
    };
    println!("{backend}: {case:?}");
    let expected = case.reference()?;
    let untracked = attention(&case.q, &case.k, &case.v, &case.options().backend(backend))?;
    let tracked = run(case, backend)?;
    for (got, expected) in tracked
        .iter()
        .chain([&untracked])
        .zip(expected.iter().cycle())
    {
        assert_eq!(got.dtype(), case.q.dtype());
        let largest = values(expected)
            .into_iter()
            .map(f64::abs)
            .fold(1.0, f64::max);
        assert_close(got, expected, tolerance * largest);
    }
    Ok(())
}

fn check_both(case: &Case) -> Result<()> {
    check(case, Math)?;
    check(case, Fused)
}

/// A tensor of `rows` by `columns`.
fn matrix(
    [rows, columns]: [usize; 2],
    device: &Device,
    element: impl Fn(usize, usize) -> f32,
) -> Result<Tensor> {
    let values = (0..rows * columns).map(|at| element(at / columns, at % columns));
    Ok(Tensor::from_iter(values, device)?.reshape((rows, columns))?)
}

/// `x` with `value` wherever `at(position, channel)` holds, in every head.
fn overwritten(x: &Tensor, value: f32, at: impl Fn(usize, usize) -> bool) -> Result<Tensor> {
    let (_, _, length, size) = x.dims4()?;
    let places = matrix([length, size], x.device(), |row, column| {
        at(row, column).into()
    })?;
    let value = Tensor::new(value, x.device())?.to_dtype(x.dtype())?;
    let places = places.gt(0.0)?.broadcast_as(x.shape())?;
    Ok(places.where_cond(&value.broadcast_as(x.shape())?, x)?)
}
