//! LayerNorm and RmsNorm along the last axis.
//!
//! ```text
//! z = (x - mean(x)) s,  where  s = 1 / sqrt(mean((x - mean(x))²) + eps)
//! y = z weight + bias
//! grad_x = (g - mean(g) - z mean(g z)) s,  where  g = grad_y weight
//! ```
//!
//! RmsNorm leaves out `mean(x)` and `mean(g)`. The backward pass finds the statistics again, since
//! it must read the row anyway.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{D, Storage, Tensor};

use super::column_sums::column_sums;
use crate::dispatch::{self, Backward, Gradients, Layer, Op, kernel, tensor_from};
use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Norm {
    pub eps: f64,
    /// Whether the mean is taken out.
    pub centres: bool,
}

impl Norm {
    /// The weight and the bias broadcast to `x`. It is fused when each is a single whole row.
    pub(crate) fn apply(
        self,
        x: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
    ) -> candle_core::Result<Tensor> {
        let inputs: Vec<_> = [x, weight].into_iter().chain(bias).collect();
        let fits = |part: &Tensor| x.rank() > 0 && part.layout().broadcast_as(x.shape()).is_ok();
        if let Some(other) = inputs[1..].iter().find(|part| !fits(part)) {
            let reason = format!(
                "a weight or bias of shape {:?} does not fit an input of shape {:?}",
                other.dims(),
                x.dims()
            );
            return Err(Error::argument(self.name(), reason).into());
        }
        dispatch::apply_layer(self, &inputs, x.shape())
    }
}

/// What a backward kernel gives.
struct Partial {
    grad_x: Option<Storage>,
    /// For the weight and the bias: `rows` rows of F32, whose sum is the gradient.
    sums: [Option<Storage>; 2],
    rows: usize,
}

impl Op for Norm {
    type Saved = ();

    fn name(&self) -> &'static str {
        if self.centres { "LayerNorm" } else { "RmsNorm" }
    }

    fn forward(&self, inputs: &[&Tensor]) -> Result<(Storage, ())> {
        let (x, weight, bias) = (inputs[0], inputs[1], inputs.get(2).copied());
        Ok((
            kernel!(self.name(), with_narrow_float, forward(*self; x, weight, bias))?,
            (),
        ))
    }

    fn backward(&self, pass: Backward<()>) -> Result<Gradients> {
        let (x, weight, grad) = (pass.inputs[0], pass.inputs[1], pass.grad);
        let partial =
            kernel!(self.name(), with_narrow_float, backward(*self, pass.wanted; x, weight, grad))?;
        let mut gradients = pass.shaped([partial.grad_x]);
        for sums in partial.sums {
            let sums = sums.map(|sums| tensor_from(sums, (partial.rows, weight.elem_count())));
            gradients.push(sums.map(|sums| column_sums(&sums, x.dtype())).transpose()?);
        }
        Ok(gradients)
    }
}

impl Layer for Norm {
    fn can_fuse(&self, inputs: &[&Tensor]) -> bool {
        let row = &inputs[0].dims()[inputs[0].rank() - 1..];
        inputs[1..].iter().all(|part| part.dims() == row)
    }

    fn composed(&self, inputs: &[Tensor]) -> candle_core::Result<Tensor> {
        let mut x = inputs[0].clone();
        if self.centres {
            x = x.broadcast_sub(&x.detach().narrow(D::Minus1, 0, 1)?)?;
            x = x.broadcast_sub(&x.mean_keepdim(D::Minus1)?)?;
        }
        let spread = (x.sqr()?.mean_keepdim(D::Minus1)? + self.eps)?.sqrt()?;
        let scaled = x.broadcast_div(&spread)?.broadcast_mul(&inputs[1])?;
        inputs
            .get(2)
            .map_or(Ok(scaled.clone()), |bias| scaled.broadcast_add(bias))
    }
}
