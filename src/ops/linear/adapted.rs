//! A frozen linear layer with a low-rank adapter, as one node. With `h = s x Aᵀ`:
//!
//! ```text
//! output = x Wᵀ + bias + h Bᵀ
//! grad_B = Gᵀ h          grad_A = gᵀ x, where g = s G B
//! grad_x = G W + g A
//! ```

use candle_core::{DType, Shape, Storage, Tensor};

use super::weight::Frozen;
use super::{Linear, Weight};
use crate::dispatch::{
    self, Backward, Gradients, Op, as_recorded, has_kernels, tensor_from, wants_gradient,
};
use crate::error::Result;
use crate::ops::product::{Addend, Form};
use crate::tensor::converted;

#[derive(Clone, Debug)]
pub(crate) struct Adapter {
    /// W, which is not tracked.
    pub weight: Weight,
    /// A, in F32.
    pub down: Tensor,
    /// B, in F32.
    pub up: Tensor,
    pub scale: f64,
}

impl Adapter {
    pub(crate) fn apply(
        &self,
        base: Linear,
        x: &Tensor,
        bias: Option<&Tensor>,
    ) -> candle_core::Result<Tensor> {
        let outline = self.weight.outline();
        base.check_dtypes(&[x, outline, bias.unwrap_or(x)])?;
        let shape = base.output_shape(x, outline)?;
        let operands = base.precision.operands(x.dtype());
        // An adapter's first gradients are too small for F16.
        let fuses =
            has_kernels(x) && x.dtype() != DType::F16 && x.elem_count().min(shape.elem_count()) > 0;
        if !fuses {
            return self.composed(base, x, bias);
        }
        // candle records three inputs at most.
        if let Some(bias) =
            bias.filter(|bias| wants_gradient(bias) || bias.dims() != &outline.dims()[..1])
        {
            return self.apply(base, x, None)?.broadcast_add(&as_recorded(bias));
        }
        let op = Adapted {
            base: Frozen {
                op: base,
                weight: self.weight.clone(),
            },
            bias: bias.cloned(),
            scale: self.scale,
            operands,
        };
        Ok(dispatch::apply(op, &[x, &self.down, &self.up], shape)?)
    }

    /// `W + s B A`, summed in at least F32.
    pub(crate) fn merged(&self) -> candle_core::Result<Tensor> {
        let weight = dispatch::widened(self.weight.wide()?)?;
        let [down, up] = [&self.down, &self.up].map(|part| part.detach().to_dtype(weight.dtype()));
        let change = Linear::default().apply(&up?, &down?.t()?, None)?;
        (weight + (change * self.scale)?)?.to_dtype(self.weight.outline().dtype())
    }

    fn composed(
        &self,
        base: Linear,
        x: &Tensor,
        bias: Option<&Tensor>,
    ) -> candle_core::Result<Tensor> {
        let (side, wide) = (
            Linear::from(base.precision.at_least_bf16()),
            dispatch::widened(x)?,
        );
        let [down, up] = [&self.down, &self.up].map(|part| part.to_dtype(wide.dtype()));
        let hidden = (side.apply(&wide, &down?, None)? * self.scale)?;
        self.weight.apply(base, x, bias)? + side.apply(&hidden, &up?, None)?.to_dtype(x.dtype())?
    }
}

struct Adapted {
    base: Frozen,
    /// It is not tracked.
    bias: Option<Tensor>,
    scale: f64,
    /// The dtype in which the adapter multiplies.
    operands: DType,
}

impl Adapted {
    fn operand(&self, tensor: &Tensor) -> candle_core::Result<Tensor> {
        converted(&tensor.detach(), self.operands)
    }

    /// The scale times a product whose rows have the adapter's rank.
    fn narrow_product(&self, form: Form, operands: [&Tensor; 2], shape: Shape) -> Result<Tensor> {
        let product = tensor_from(form.product(operands, DType::F32)?, shape);
        Ok(self.operand(&(product * self.scale)?)?)
    }
}

impl Op for Adapted {
    /// `h`.
    type Saved = Tensor;

    fn name(&self) -> &'static str {
        "Lora"
    }

    fn forward(&self, inputs: &[&Tensor]) -> Result<(Storage, Tensor)> {
        let (x, down, up) = (
            inputs[0],
            self.operand(inputs[1])?,
            self.operand(inputs[2])?,
        );
        let shape = self.base.op.output_shape(x, &down)?;
        let hidden =
            self.narrow_product(Form::RightTransposed, [&self.operand(x)?, &down], shape)?;
        let base = self.base.output(x, self.bias.as_ref())?;
        let output =
            Form::RightTransposed.product_plus([&hidden, &up], Addend::Output(base), x.dtype())?;
        Ok((output, hidden))
    }

    fn backward(&self, pass: Backward<Tensor>) -> Result<Gradients> {
        let (x, down, up) = (pass.inputs[0], pass.inputs[1], pass.inputs[2]);
        let (hidden, grad) = (pass.saved, self.operand(pass.grad)?);
        let of_hidden = self.narrow_product(
            Form::Plain,
            [&grad, &self.operand(up)?],
            hidden.shape().clone(),
        )?;
        let of_base = pass.wanted[0]
            .then(|| self.base.input_gradient(x, pass.grad))
            .transpose()?
            .flatten();
        let of_input = |base| {
            Form::Plain.product_plus(
                [&of_hidden, &self.operand(down)?],
                Addend::Output(base),
                x.dtype(),
            )
        };
        let of_down = || Form::LeftTransposed.product([&of_hidden, &self.operand(x)?], DType::F32);
        let of_up = || Form::LeftTransposed.product([&grad, hidden], DType::F32);
        Ok(pass.shaped([
            of_base.map(of_input).transpose()?,
            pass.wanted[1].then(of_down).transpose()?,
            pass.wanted[2].then(of_up).transpose()?,
        ]))
    }
}
