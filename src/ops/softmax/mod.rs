//! Softmax and its logarithm. With `y` for the output and `g` for its gradient, that of the input is
//! `y (g - sum(g y))`, or for the logarithm `g - exp(y) sum(g)`.

pub(super) mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::shape::Dim;
use candle_core::{D, Storage, Tensor};

use crate::dispatch::{self, Backward, Gradients, Layer, Op, kernel};
use crate::error::Result;

#[derive(Clone, Copy)]
pub(crate) struct Softmax {
    pub logarithm: bool,
}

impl Softmax {
    pub(crate) fn along(self, x: &Tensor, axis: impl Dim) -> candle_core::Result<Tensor> {
        let axis = axis.to_index(x.shape(), self.name())?;
        let last = x.rank() - 1;
        let rows = x.transpose(axis, last)?;
        let result = dispatch::apply_layer(self, &[&rows], rows.shape())?;
        result.transpose(axis, last)?.contiguous()
    }
}

impl Op for Softmax {
    type Saved = ();

    fn name(&self) -> &'static str {
        if self.logarithm {
            "log_softmax"
        } else {
            "softmax"
        }
    }

    fn forward(&self, inputs: &[&Tensor]) -> Result<(Storage, ())> {
        let x = inputs[0];
        Ok((
            kernel!(self.name(), with_narrow_float, forward(*self; x))?,
            (),
        ))
    }

    fn backward(&self, pass: Backward<()>) -> Result<Gradients> {
        let Backward { output, grad, .. } = pass;
        let grad_x = kernel!(self.name(), with_narrow_float, backward(*self; output, grad))?;
        Ok(pass.shaped([Some(grad_x)]))
    }
}

impl Layer for Softmax {
    fn composed(&self, inputs: &[Tensor]) -> candle_core::Result<Tensor> {
        let shifted = inputs[0].broadcast_sub(&inputs[0].detach().max_keepdim(D::Minus1)?)?;
        let powers = shifted.exp()?;
        let totals = powers.sum_keepdim(D::Minus1)?;
        match self.logarithm {
            true => shifted.broadcast_sub(&totals.log()?),
            false => powers.broadcast_div(&totals),
        }
    }
}
