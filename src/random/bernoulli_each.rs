//! Ones and zeros, each with a probability of its own.

use candle_core::{DType, Result, Tensor, WithDType};

use super::Generator;
use super::distribution::check_probability;
use super::draw::working_dtype;
use super::math::Sample;
use crate::dispatch::{cpu_storage, read_values, simd, tensor_from, with_float};

const OP: &str = "bernoulli_each";

/// One where a unit lies below its probability, and else zero. `units` draws those in a given dtype.
pub(super) fn sample(
    probabilities: &Tensor,
    units: impl FnOnce(DType) -> Result<Tensor>,
) -> Result<Tensor> {
    let (dtype, device) = (probabilities.dtype(), probabilities.device());
    let working = working_dtype(OP, dtype)?;
    if probabilities.elem_count() == 0 {
        // candle's kernels fail on empty tensors, and any empty draw is the answer.
        return Generator::new(0).rand(probabilities.shape(), dtype, device);
    }
    if device.is_cpu() {
        return with_float!(dtype, OP, T => on_cpu::<T>(probabilities, || units(working)));
    }
    let probabilities = probabilities.detach().to_dtype(working)?;
    let is_valid = (probabilities.ge(0.0)? * probabilities.le(1.0)?)?;
    let drawn = units(working)?.lt(&probabilities)?.to_dtype(dtype)?;
    is_valid.where_cond(&drawn, &(&drawn * f64::NAN)?)
}

fn on_cpu<T: Sample>(
    probabilities: &Tensor,
    units: impl FnOnce() -> Result<Tensor>,
) -> Result<Tensor> {
    let values = read_values(probabilities, |probabilities: &[T]| {
        probabilities
            .iter()
            .try_for_each(|&p| check_probability(OP, WithDType::to_f64(p)))?;
        read_values(&units()?, |units: &[T::Real]| {
            simd::collect(units.len(), 1, |start, sink| {
                sink.generate(sink.remaining(), |index| {
                    match units[start + index] < probabilities[start + index].to_real() {
                        true => T::one(),
                        false => T::zero(),
                    }
                });
            })
        })
    })?;
    Ok(tensor_from(cpu_storage(values), probabilities.shape()))
}
