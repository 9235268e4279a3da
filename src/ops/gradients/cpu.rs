//! The gradients' norm, clipping and sums on the CPU.

use candle_core::{Device, Tensor};

use super::OP;
use crate::dispatch::simd::{self, vectorised};
use crate::dispatch::{
    Float, cpu_storage, edit_values, read_values, tensor_from, with_narrow_float,
};
use crate::error::Result;

pub(super) fn norm(gradients: &[&Tensor]) -> Result<Tensor> {
    let mut sum = 0.0;
    for gradient in gradients {
        sum += with_narrow_float!(gradient.dtype(), OP, T => {
            read_values(gradient, |values: &[T]| Ok(sum_of_squares(values)))
        })?;
    }
    Ok(Tensor::new(f64::sqrt(sum) as f32, &Device::Cpu)?)
}

/// F64 holds the square of any finite F32. The order of the sums does not depend on the threads.
fn sum_of_squares<T: Float>(values: &[T]) -> f64 {
    let square = |value: &T| f64::from(value.widen()) * f64::from(value.widen());
    let worthwhile = simd::parallel_chunk(values.len(), 1).is_some();
    let sums = simd::map(values.chunks(simd::band(1)), worthwhile, |band| {
        let (mut lanes, (whole, rest)) = ([0f64; 32], band.as_chunks::<32>());
        vectorised!(for values in whole {
            for (lane, value) in lanes.iter_mut().zip(values) {
                let value = f64::from(value.widen());
                *lane += value * value;
            }
        });
        lanes
            .into_iter()
            .chain(rest.iter().map(square))
            .sum::<f64>()
    });
    sums.into_iter().sum()
}

pub(super) fn scaled(gradients: &[&Tensor], factor: f32) -> Result<Vec<Tensor>> {
    let scaled = |&gradient: &&Tensor| match factor {
        1.0 => Ok(gradient.clone()),
        _ => with_narrow_float!(gradient.dtype(), OP, T => read_values(gradient, |values: &[T]| {
            let values = simd::collect(values.len(), 1, |start, sink| {
                let part = &values[start..][..sink.remaining()];
                vectorised!(sink.combine([part], #[inline(always)] |[value]| value * factor));
            })?;
            Ok(tensor_from(cpu_storage::<T>(values), gradient.shape()))
        })),
    };
    gradients.iter().map(scaled).collect()
}

pub(super) fn add_to(sums: &[&Tensor], gradients: &[&Tensor]) -> Result<()> {
    sums.iter().zip(gradients).try_for_each(|(sums, gradient)| {
        with_narrow_float!(gradient.dtype(), OP, T => read_values(gradient, |values: &[T]| {
            edit_values(OP, sums, |sums| {
                add(sums, values);
                Ok(())
            })
        }))
    })
}

fn add<T: Float>(sums: &mut [f32], values: &[T]) {
    simd::for_each_chunk(sums, 1, |start, sums| {
        vectorised!(for (sum, value) in sums.iter_mut().zip(&values[start..]) {
            *sum += value.widen();
        });
    });
}
