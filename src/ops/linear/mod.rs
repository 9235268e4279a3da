//! `x wᵀ + bias` as one node of candle's graph. With G for the output's gradient, the input's is
//! `G w` and the weight's is `Gᵀ x`.

mod adapted;
mod fp8;
mod weight;

use candle_core::{DType, Shape, Storage, Tensor};

use super::column_sums::column_sums;
use super::product::{Addend, Form};
use crate::dispatch::{
    self, Backward, Gradients, Layer, Op, Precision, as_recorded, needs_gradient, unscoped,
};
use crate::error::{Error, Result};
use crate::fp8::Quantized;
use crate::tensor::converted;
pub(crate) use adapted::Adapter;
pub(crate) use weight::Weight;

/// The op, and how it rounds its operands.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Linear {
    pub precision: Precision,
    /// Whether to sum in F32 even where the GPU has FP8 products.
    pub emulated: bool,
}

impl From<Precision> for Linear {
    fn from(precision: Precision) -> Self {
        Self {
            precision,
            emulated: false,
        }
    }
}

impl Linear {
    /// `x` is `[..., in]`, and `weight` is `[out, in]`.
    pub(crate) fn apply(
        self,
        x: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
    ) -> candle_core::Result<Tensor> {
        let inputs: Vec<_> = [x, weight].into_iter().chain(bias).collect();
        self.check_dtypes(&inputs)?;
        let in_fp8 = matches!(self.precision, Precision::Fp8(_));
        // candle-nn's layer also takes any bias that broadcasts, and a stack of weights.
        if let Some(bias) =
            bias.filter(|bias| weight.rank() != 2 || bias.dims() != &weight.dims()[..1])
            && !in_fp8
        {
            return self
                .apply(x, weight, None)?
                .broadcast_add(&as_recorded(bias));
        }
        if weight.rank() > 2 && !in_fp8 {
            let [x, weight] = [x, weight].map(as_recorded);
            let _hidden = unscoped();
            return self
                .precision
                .rounded(&x)?
                .contiguous()?
                .broadcast_matmul(&self.precision.rounded(&weight)?.t()?);
        }
        let shape = self.output_shape(x, weight)?;
        match (self.precision, x.dtype()) {
            (Precision::Fp8(_), _) if shape.elem_count() > 0 => {
                Ok(dispatch::apply(self, &inputs, shape)?)
            }
            // A product of BF16 has no other result than BF16 or F32.
            (Precision::BF16, DType::F16) => {
                let wide = |tensor| converted(tensor, DType::F32);
                let y = self.apply(
                    &wide(x)?,
                    &wide(weight)?,
                    bias.map(wide).transpose()?.as_ref(),
                )?;
                converted(&y, DType::F16)
            }
            _ => dispatch::apply_layer(self, &inputs, shape),
        }
    }

    fn check_dtypes(self, inputs: &[&Tensor]) -> Result<()> {
        let given = inputs[0].dtype();
        match inputs.iter().find(|input| input.dtype() != given) {
            Some(other) => Err(Error::argument(
                self.name(),
                format!(
                    "the input is {given:?}, but the layer is {:?}",
                    other.dtype()
                ),
            )),
            None => Ok(()),
        }
    }

    fn output_shape(self, x: &Tensor, weight: &Tensor) -> Result<Shape> {
        match (x.dims(), weight.dims()) {
            ([leading @ .., given], [out, wanted]) if given == wanted => {
                Ok(Shape::from(leading).extend(&[*out]))
            }
            (x, weight) => Err(Error::argument(
                self.name(),
                format!(
                    "the input must be [..., in] and the weight [out, in], but they are {x:?} and {weight:?}"
                ),
            )),
        }
    }

    /// Those of the input and the weight.
    fn gradients(
        self,
        wanted: [bool; 2],
        [x, weight, grad]: [&Tensor; 3],
        saved: Option<&Quantized>,
    ) -> Result<[Option<Storage>; 2]> {
        if let Precision::Fp8(recipe) = self.precision {
            return fp8::Products::new(recipe, self.emulated, x).gradients(
                wanted,
                [x, weight, grad],
                saved,
            );
        }
        let grad = self.precision.operand(grad)?;
        let times =
            |form: Form, other| form.product([&grad, &self.precision.operand(other)?], x.dtype());
        Ok([
            wanted[0].then(|| times(Form::Plain, weight)).transpose()?,
            wanted[1]
                .then(|| times(Form::LeftTransposed, x))
                .transpose()?,
        ])
    }
}

impl Op for Linear {
    /// The input's FP8 codes, if the weight's gradient can use them.
    type Saved = Option<Quantized>;

    fn name(&self) -> &'static str {
        match self.precision {
            Precision::Fp8(_) => "Fp8Linear",
            _ => "Linear",
        }
    }

    fn forward(&self, inputs: &[&Tensor]) -> Result<(Storage, Self::Saved)> {
        let (x, weight, bias) = (inputs[0], inputs[1], inputs.get(2).copied());
        if let Precision::Fp8(recipe) = self.precision {
            let (output, codes) =
                fp8::Products::new(recipe, self.emulated, x).output(x, weight, bias)?;
            return Ok((output, codes.filter(|_| needs_gradient(weight))));
        }
        let operands = [
            &self.precision.operand(x)?,
            &self.precision.operand(weight)?,
        ];
        let output = Form::RightTransposed.product_plus(operands, Addend::Bias(bias), x.dtype())?;
        Ok((output, None))
    }

    fn backward(&self, pass: Backward<Self::Saved>) -> Result<Gradients> {
        let (x, weight, grad) = (pass.inputs[0], pass.inputs[1], pass.grad);
        let [of_x, of_weight, of_bias] = pass.wanted;
        let products = self.gradients([of_x, of_weight], [x, weight, grad], pass.saved.as_ref())?;
        let mut gradients = pass.shaped(products);
        gradients.push(of_bias.then(|| column_sums(grad, x.dtype())).transpose()?);
        Ok(gradients)
    }
}

impl Layer for Linear {
    fn widens(&self, inputs: &[&Tensor]) -> bool {
        inputs.iter().copied().any(dispatch::wants_gradient)
    }

    fn composed(&self, inputs: &[Tensor]) -> candle_core::Result<Tensor> {
        let (x, weight) = (
            self.precision.rounded(&inputs[0])?,
            self.precision.rounded(&inputs[1])?.contiguous()?,
        );
        let shape = self.output_shape(&x, &weight)?;
        let rows = shape.elem_count() / weight.dim(0)?;
        let product = x
            .reshape((rows, weight.dim(1)?))?
            .contiguous()?
            .matmul(&weight.t()?)?;
        match inputs.get(2) {
            Some(bias) => product.broadcast_add(bias)?.reshape(shape),
            None => product.reshape(shape),
        }
    }
}
