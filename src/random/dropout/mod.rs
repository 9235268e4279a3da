//! Dropout as one op that keeps its position in place of a mask.
//!
//! Two elements share a 32-bit word. The odd one reads it as it is, and the even one with its
//! halves swapped. So each costs 16 bits, yet is dropped with a probability exact to 2^-32. Only
//! when its own half equals the threshold's, once in 65,536 times, does its neighbour's half matter.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use std::sync::{Arc, OnceLock};

use candle_core::{Storage, Tensor};

use super::Generator;
use super::distribution::check_probability;
use super::draw::working_dtype;
use super::philox::blocks_for;
use crate::dispatch::{self, Backward, Gradients, Op, kernel};
use crate::error::Result;
use crate::runtime::Position;

const OP: &str = "dropout";

pub(super) fn apply(x: &Tensor, p: f64, generator: &Generator) -> candle_core::Result<Tensor> {
    check_probability(OP, p)?;
    working_dtype(OP, x.dtype())?;
    if p == 0.0 {
        return Ok(dispatch::as_recorded(x));
    }
    let dropout = Dropout {
        threshold: (p * (1u64 << 32) as f64).round() as u32,
        scale: if p == 1.0 { 0.0 } else { 1.0 / (1.0 - p) },
        generator: generator.share(),
        on_cpu: OnceLock::new(),
        #[cfg(feature = "cuda")]
        on_gpu: OnceLock::new(),
    };
    Ok(dispatch::apply(Arc::new(dropout), &[x], x.shape())?)
}

struct Dropout {
    /// An element is kept if its word is at least this.
    threshold: u32,
    scale: f64,
    generator: Generator,
    /// Where the mask starts. The forward pass reserves it, and the backward pass finds it here.
    on_cpu: OnceLock<Position>,
    #[cfg(feature = "cuda")]
    on_gpu: OnceLock<crate::runtime::Draw>,
}

fn blocks(len: usize) -> u64 {
    blocks_for::<u16>(len)
}

impl Op for Arc<Dropout> {
    type Saved = ();

    fn name(&self) -> &'static str {
        OP
    }

    fn forward(&self, inputs: &[&Tensor]) -> Result<(Storage, ())> {
        let x = inputs[0];
        Ok((kernel!(OP, with_float, apply(self; x))?, ()))
    }

    fn backward(&self, pass: Backward<()>) -> Result<Gradients> {
        let same_mask = dispatch::apply(self.clone(), &[pass.grad], pass.grad.shape())?;
        Ok(vec![Some(same_mask)])
    }
}
