//! Distributions that fill a tensor from nothing but a position.
//!
//! Each is a `repr(C)` struct of checked parameters with its CPU loop. The struct of the same name
//! in `kernels/random.cu` receives those bytes, and has the GPU's.

mod bernoulli;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod integers;
mod normal;
mod permutation;
mod truncated_normal;
mod uniform;

use candle_core::{Device, Shape, Storage, WithDType};

use super::Generator;
use crate::dispatch::Element;
use crate::dispatch::simd::Sink;
use crate::dispatch::{checked_len, on_device};
use crate::runtime::Position;

pub(super) use bernoulli::{Bernoulli, check_probability, with_mask};
pub(super) use integers::{Integer, Integers, with_integer};
pub(super) use normal::Normal;
pub(super) use permutation::{Permutation, with_index};
pub(super) use truncated_normal::TruncatedNormal;
pub(super) use uniform::Uniform;

const _: () = {
    assert!(size_of::<Uniform<f32>>() == 16 && size_of::<Uniform<f64>>() == 32);
    assert!(size_of::<Normal<f32>>() == 8 && size_of::<Normal<f64>>() == 16);
    assert!(size_of::<TruncatedNormal<f32>>() == 40 && size_of::<TruncatedNormal<f64>>() == 80);
    assert!(size_of::<Integers<u32>>() == 24 && size_of::<Permutation<u32>>() == 16);
    assert!(size_of::<Bernoulli<f32>>() == 8);
};

pub(super) trait Distribution: Copy + Sync {
    type Value: Element;
    /// The name of the op and of its kernels.
    const NAME: &'static str;

    /// The blocks that a draw of `len` values takes.
    fn blocks(self, len: usize) -> u64;

    /// Fills `sink` with the values from number `start` on, which is even. It is inlined into code
    /// for each instruction set.
    fn fill(self, position: Position, start: usize, sink: &mut Sink<Self::Value>);
}

pub(super) fn sample<D: Distribution>(
    distribution: D,
    generator: &Generator,
    shape: &Shape,
    device: &Device,
) -> candle_core::Result<Storage> {
    let len = checked_len(shape, D::Value::DTYPE)?;
    let fill = Fill {
        distribution,
        generator,
        len,
    };
    Ok(on_device!(
        D::NAME,
        device,
        cpu => cpu::fill(fill).map(Storage::Cpu),
        cuda(device) => cuda::fill(fill, device).map(Storage::Cuda),
    )?)
}

struct Fill<'a, D> {
    distribution: D,
    generator: &'a Generator,
    len: usize,
}
