//! An activation function, alone or as the gate of a second input.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod curve;

use candle_core::{D, Shape, Storage, Tensor};

use crate::dispatch::{self, Backward, Gradients, Layer, Op, kernel};
use crate::error::{Error, Result};
pub(crate) use curve::Curve;

pub(crate) fn activate(curve: Curve, x: &Tensor) -> candle_core::Result<Tensor> {
    dispatch::apply_layer(
        Activate {
            curve,
            halves: false,
        },
        &[x],
        x.shape(),
    )
}

/// `curve(gate) * up`.
pub(crate) fn gate(curve: Curve, gate: &Tensor, up: &Tensor) -> candle_core::Result<Tensor> {
    if gate.dims() != up.dims() {
        let reason = format!(
            "the gate is {:?}, but what it multiplies is {:?}",
            gate.dims(),
            up.dims()
        );
        return Err(Error::argument(OP, reason).into());
    }
    dispatch::apply_layer(
        Activate {
            curve,
            halves: false,
        },
        &[gate, up],
        gate.shape(),
    )
}

/// [`gate`] of the two halves of the last axis.
pub(crate) fn gate_halves(curve: Curve, x: &Tensor) -> candle_core::Result<Tensor> {
    let Some((width, leading)) = x.dims().split_last().filter(|(width, _)| *width % 2 == 0) else {
        let reason = format!("the last axis of {:?} cannot be halved", x.dims());
        return Err(Error::argument(OP, reason).into());
    };
    let shape = Shape::from(leading).extend(&[width / 2]);
    dispatch::apply_layer(
        Activate {
            curve,
            halves: true,
        },
        &[x],
        shape,
    )
}

const OP: &str = "activation";

#[derive(Clone, Copy)]
struct Activate {
    curve: Curve,
    /// Whether the one input holds both operands, so that one gradient holds both of theirs.
    halves: bool,
}

impl Activate {
    fn operands(
        &self,
        x: &Tensor,
        up: Option<&Tensor>,
    ) -> candle_core::Result<(Tensor, Option<Tensor>)> {
        if !self.halves {
            return Ok((x.clone(), up.cloned()));
        }
        let half = x.dim(D::Minus1)? / 2;
        Ok((
            x.narrow(D::Minus1, 0, half)?,
            Some(x.narrow(D::Minus1, half, half)?),
        ))
    }
}

impl Op for Activate {
    type Saved = ();

    fn name(&self) -> &'static str {
        OP
    }

    fn forward(&self, inputs: &[&Tensor]) -> Result<(Storage, ())> {
        let (x, up) = self.operands(inputs[0], inputs.get(1).copied())?;
        let (x, up) = (&x, up.as_ref());
        Ok((
            kernel!(OP, with_narrow_float, forward(self.curve; x, up))?,
            (),
        ))
    }

    fn backward(&self, pass: Backward<()>) -> Result<Gradients> {
        let (x, up) = self.operands(pass.inputs[0], pass.inputs.get(1).copied())?;
        let (x, up, grad) = (&x, up.as_ref(), pass.grad);
        let wanted = [pass.wanted[0], pass.wanted[1]];
        Ok(pass.shaped(kernel!(OP, with_narrow_float, backward(*self, wanted; x, up, grad))?))
    }
}

impl Layer for Activate {
    fn composed(&self, inputs: &[Tensor]) -> candle_core::Result<Tensor> {
        let (x, up) = self.operands(&inputs[0], inputs.get(1))?;
        let activated = self.curve.composed(&x)?;
        up.map_or(Ok(activated.clone()), |up| activated * up)
    }
}
