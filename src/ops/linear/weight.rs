//! A linear layer's weight, wide or narrow, and the layer's op for a narrow one.

use std::sync::Arc;

use candle_core::{DType, Storage, Tensor};

use super::{Linear, fp8};
use crate::dispatch::{self, Backward, Gradients, Op, Precision, tensor_from};
use crate::error::Result;
use crate::exec::{HoldsTensors, copied_storage};
use crate::ops::column_sums::column_sums;
use crate::ops::narrow::Narrow;
use crate::ops::product::Form;
use crate::tensor::converted;

#[derive(Clone, Debug)]
pub(crate) enum Weight {
    Wide(Tensor),
    Narrow(Arc<Narrow>),
}

impl HoldsTensors for Weight {
    fn visit_tensors(&mut self, visit: &mut dyn FnMut(&mut Tensor)) {
        match self {
            Self::Wide(weight) => visit(weight),
            Self::Narrow(weight) => Arc::make_mut(weight).visit_tensors(visit),
        }
    }
}

impl Weight {
    /// A tensor with the weight's shape, dtype and device.
    pub(crate) fn outline(&self) -> &Tensor {
        match self {
            Self::Wide(weight) => weight,
            Self::Narrow(weight) => weight.outline(),
        }
    }

    /// The values. A narrow weight keeps them from the first call on.
    pub(crate) fn wide(&self) -> Result<&Tensor> {
        match self {
            Self::Wide(weight) => Ok(weight),
            Self::Narrow(weight) => weight.wide(),
        }
    }

    /// The layer's output. With a narrow weight, any bias is `[out]`.
    pub(crate) fn apply(
        &self,
        op: Linear,
        x: &Tensor,
        bias: Option<&Tensor>,
    ) -> candle_core::Result<Tensor> {
        let outline = match self {
            Self::Wide(weight) => return op.apply(x, weight, bias),
            Self::Narrow(weight) => weight.outline(),
        };
        let inputs = Vec::from_iter([x].into_iter().chain(bias));
        op.check_dtypes(&[x, outline, bias.unwrap_or(x)])?;
        dispatch::ensure_same_location(op.name(), [x, outline])?;
        let shape = op.output_shape(x, outline)?;
        dispatch::checked_len(x.shape(), DType::F64)?;
        match dispatch::checked_len(&shape, DType::F64)? {
            0 => dispatch::zeros_from(op.name(), &inputs, shape, x.dtype()),
            _ => Ok(dispatch::apply(
                Frozen {
                    op,
                    weight: self.clone(),
                },
                &inputs,
                shape,
            )?),
        }
    }
}

/// A layer whose weight gets no gradient. Its inputs are `x` and any bias.
pub(super) struct Frozen {
    pub op: Linear,
    pub weight: Weight,
}

impl Frozen {
    pub(super) fn output(&self, x: &Tensor, bias: Option<&Tensor>) -> Result<Storage> {
        let weight = match &self.weight {
            Weight::Wide(weight) => {
                return Ok(self
                    .op
                    .forward(&Vec::from_iter([x, weight].into_iter().chain(bias)))?
                    .0);
            }
            Weight::Narrow(weight) => weight,
        };
        let operand = match self.op.precision {
            Precision::Fp8(recipe) => {
                let products = fp8::Products::new(recipe, self.op.emulated, x);
                let codes = products.rounded_input(x)?;
                if let Some(weight) = weight.for_tensor_cores()?
                    && let Some(output) = products.on_tensor_cores(&codes, &weight, bias)?
                {
                    return Ok(output);
                }
                codes.dequantize(DType::F32)?
            }
            _ => self.op.precision.operand(x)?,
        };
        product(weight, Form::RightTransposed, &operand, bias, x.dtype())
    }

    pub(super) fn input_gradient(&self, x: &Tensor, grad: &Tensor) -> Result<Option<Storage>> {
        let weight = match &self.weight {
            Weight::Wide(weight) => {
                let [of_x, _] = self.op.gradients([true, false], [x, weight, grad], None)?;
                return Ok(of_x);
            }
            Weight::Narrow(weight) => weight,
        };
        let operand = match self.op.precision {
            Precision::Fp8(recipe) => recipe.gradients().quantize(grad)?.dequantize(DType::F32)?,
            _ => self.op.precision.operand(grad)?,
        };
        product(weight, Form::Plain, &operand, None, x.dtype()).map(Some)
    }
}

/// As [`Narrow::product`], for a result of any dtype.
fn product(
    weight: &Narrow,
    form: Form,
    x: &Tensor,
    bias: Option<&Tensor>,
    dtype: DType,
) -> Result<Storage> {
    if dtype == x.dtype() || dtype == DType::F32 {
        return weight.product(form, x, bias, dtype);
    }
    let bias = bias
        .map(|bias| converted(&bias.detach(), DType::F32))
        .transpose()?;
    let sums = weight.product(form, x, bias.as_ref(), DType::F32)?;
    let depth = x.dim(candle_core::D::Minus1)?;
    let shape = (
        x.elem_count() / depth,
        weight.outline().elem_count() / depth,
    );
    copied_storage(&converted(&tensor_from(sums, shape), dtype)?)
}

impl Op for Frozen {
    type Saved = ();

    fn name(&self) -> &'static str {
        self.op.name()
    }

    fn forward(&self, inputs: &[&Tensor]) -> Result<(Storage, ())> {
        Ok((self.output(inputs[0], inputs.get(1).copied())?, ()))
    }

    fn backward(&self, pass: Backward<()>) -> Result<Gradients> {
        let (x, [of_x, of_bias, _]) = (pass.inputs[0], pass.wanted);
        let mut gradients = pass.shaped([of_x
            .then(|| self.input_gradient(x, pass.grad))
            .transpose()?
            .flatten()]);
        gradients.push(
            of_bias
                .then(|| column_sums(pass.grad, x.dtype()))
                .transpose()?,
        );
        Ok(gradients)
    }
}
