//! `x wᵀ + bias` as one node of candle's graph. With G for the output's gradient, the input's is
//! `G w` and the weight's is `Gᵀ x`.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod fp8;

use candle_core::{Shape, Storage, Tensor};

use super::column_sums::column_sums;
use crate::dispatch::{self, Backward, Gradients, Layer, Op, kernel};
use crate::error::{Error, Result};
pub use fp8::Fp8Recipe;
pub(crate) use fp8::Rounding;

/// `x` is `[..., in]`, and `weight` is `[out, in]`.
pub(crate) fn linear(
    x: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    rounding: Option<Rounding>,
) -> candle_core::Result<Tensor> {
    let op = Linear { rounding };
    let inputs: Vec<_> = [x, weight].into_iter().chain(bias).collect();
    if let Some(other) = inputs.iter().find(|input| input.dtype() != x.dtype()) {
        let reason = format!(
            "the input is {:?}, but the layer is {:?}",
            x.dtype(),
            other.dtype()
        );
        return Err(Error::argument(op.name(), reason).into());
    }
    let shape = match (x.dims(), weight.dims()) {
        ([leading @ .., given], [out, wanted]) if given == wanted => {
            Shape::from(leading).extend(&[*out])
        }
        // candle-nn's layer also takes a stack of weights.
        (_, [_, _, _, ..]) if rounding.is_none() => return in_two_steps(x, weight, bias),
        (x, weight) => {
            let reason = format!(
                "the input must be [..., in] and the weight [out, in], but they are {x:?} and {weight:?}"
            );
            return Err(Error::argument(op.name(), reason).into());
        }
    };
    match (rounding, bias) {
        (Some(_), _) if shape.elem_count() > 0 => Ok(dispatch::apply(op, &inputs, shape)?),
        // And any bias that broadcasts.
        (None, Some(bias)) if bias.dims() != &weight.dims()[..1] => {
            linear(x, weight, None, None)?.broadcast_add(bias)
        }
        _ => dispatch::apply_layer(op, &inputs, shape),
    }
}

fn in_two_steps(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> candle_core::Result<Tensor> {
    let product = x.contiguous()?.broadcast_matmul(&weight.t()?)?;
    bias.map_or(Ok(product.clone()), |bias| product.broadcast_add(bias))
}

struct Linear {
    rounding: Option<Rounding>,
}

impl Op for Linear {
    type Saved = Option<fp8::Rounded>;

    fn name(&self) -> &'static str {
        if self.rounding.is_some() {
            "Fp8Linear"
        } else {
            "Linear"
        }
    }

    fn forward(&self, inputs: &[&Tensor]) -> Result<(Storage, Self::Saved)> {
        let (x, weight, bias) = (inputs[0], inputs[1], inputs.get(2).copied());
        let Some(rounding) = self.rounding else {
            return Ok((
                kernel!(self.name(), with_narrow_float, forward(; x, weight, bias))?,
                None,
            ));
        };
        let rounded = fp8::Rounded::new(rounding, x, weight)?;
        Ok((rounded.product(bias)?, Some(rounded)))
    }

    fn backward(&self, pass: Backward<Self::Saved>) -> Result<Gradients> {
        let (x, weight, grad) = (pass.inputs[0], pass.inputs[1], pass.grad);
        let wanted = [pass.wanted[0], pass.wanted[1]];
        let mut gradients = match pass.saved {
            Some(rounded) => rounded.gradients(wanted, x, weight, grad)?.into(),
            None => pass.shaped(
                kernel!(self.name(), with_narrow_float, backward(wanted; x, weight, grad))?,
            ),
        };
        gradients.push(
            pass.wanted[2]
                .then(|| column_sums(grad, x.dtype()))
                .transpose()?,
        );
        Ok(gradients)
    }
}

impl Layer for Linear {
    fn widens(&self, inputs: &[&Tensor]) -> bool {
        inputs.iter().copied().any(dispatch::wants_gradient)
    }

    fn composed(&self, inputs: &[Tensor]) -> candle_core::Result<Tensor> {
        let (x, weight) = (&inputs[0], inputs[1].contiguous()?);
        let leading = &x.dims()[..x.rank() - 1];
        let (out, width) = weight.dims2()?;
        let matrix = x.reshape((leading.iter().product::<usize>(), width))?;
        in_two_steps(&matrix, &weight, inputs.get(2))?.reshape(Shape::from(leading).extend(&[out]))
    }
}
