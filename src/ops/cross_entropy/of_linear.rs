//! The loss of `hidden weightᵀ`, a chunk of rows at a time.
//!
//! For a sum or a mean, the forward pass also finds both gradients while it has each chunk's logits,
//! and the backward pass only scales them. That spares a fourth product. They stay in F32 and
//! unscaled until then, so F16 does not underflow. Without a reduction the rows' weights are not yet
//! known, and the backward pass goes through the chunks again.

use candle_core::{DType, Storage, Tensor};

#[cfg(feature = "cuda")]
use super::cuda;
use super::{Loss, OP, Reduced, Reduction, cpu, row_weights};
use crate::dispatch::{
    Backward, Gradients, Layer, Modes, Op, Precision, kernel, needs_gradient, tensor_from,
};
use crate::error::{Error, Result};
use crate::ops::linear::Linear;
use crate::tensor::converted;

impl Loss {
    pub(crate) fn of_linear(
        self,
        hidden: &Tensor,
        weight: &Tensor,
        targets: &Tensor,
    ) -> candle_core::Result<Tensor> {
        match (hidden.dims(), weight.dims()) {
            ([.., given], &[classes, width]) if *given == width => {
                let precision = Modes::current().precision.at_least_bf16();
                self.apply(
                    OfLinear(self, precision),
                    classes,
                    &[hidden, weight, targets],
                )
            }
            (hidden, weight) => {
                let reason = format!(
                    "the input must be [..., width] and the weight [classes, width], but they are \
                     {hidden:?} and {weight:?}"
                );
                Err(Error::argument(OP, reason).into())
            }
        }
    }
}

/// The rows of a chunk. Its logits are about as large as the weight, since fewer rows would spend
/// more time on reading the weight and adding to its gradient than on the products.
pub(super) fn chunk_rows(width: usize) -> usize {
    width.clamp(256, 2048)
}

/// What a pass through the chunks is to do.
#[derive(Clone, Copy)]
pub(super) struct Job<'a> {
    pub loss: &'a Loss,
    /// The gradients of the input and the weight.
    pub wanted: [bool; 2],
    /// Whether the operands were rounded to BF16, in which case the logits are not.
    pub is_autocast: bool,
}

/// What a pass through the chunks gives.
pub(super) struct Chunked {
    pub reduced: Reduced,
    /// The F32 gradients of the rows' weighted sum, for the input and the weight.
    pub gradients: [Option<Storage>; 2],
}

struct OfLinear(Loss, Precision);

impl OfLinear {
    fn run(
        &self,
        wanted: [bool; 2],
        inputs: &[&Tensor],
        weights: Option<&Tensor>,
    ) -> Result<(Reduced, Gradients)> {
        let dtype = self.1.operands(inputs[0].dtype());
        let [hidden, weight] = [0, 1].map(|index| converted(&inputs[index].detach(), dtype));
        let (hidden, weight, targets) = (&hidden?, &weight?, inputs[2]);
        let job = Job {
            loss: &self.0,
            wanted,
            is_autocast: dtype != inputs[0].dtype(),
        };
        let pass =
            kernel!(OP, with_narrow_float, in_chunks(job; hidden, weight, targets, weights))?;
        let shaped = |(sums, input): (Option<_>, &&Tensor)| {
            sums.map(|sums| tensor_from(sums, input.shape()))
        };
        Ok((
            pass.reduced,
            pass.gradients.into_iter().zip(inputs).map(shaped).collect(),
        ))
    }
}

impl Op for OfLinear {
    /// The gradients of the rows' sum, and [`Reduced::portion`].
    type Saved = (Gradients, Option<Tensor>);

    fn name(&self) -> &'static str {
        OP
    }

    fn forward(&self, inputs: &[&Tensor]) -> Result<(Storage, Self::Saved)> {
        let early = self.0.reduction != Reduction::None;
        let wanted = [0, 1].map(|index| early && needs_gradient(inputs[index]));
        let (reduced, gradients) = self.run(wanted, inputs, None)?;
        let portion = reduced.portion.map(|portion| tensor_from(portion, ()));
        Ok((reduced.loss, (gradients, portion)))
    }

    fn backward(&self, pass: Backward<Self::Saved>) -> Result<Gradients> {
        let (early, portion) = pass.saved;
        let weights = row_weights(pass.grad, portion.as_ref())?;
        let gradients = if portion.is_some() {
            let scaled = |sums: &Option<Tensor>| {
                sums.as_ref()
                    .map(|sums| sums.broadcast_mul(&weights))
                    .transpose()
            };
            early.iter().map(scaled).collect::<Result<_, _>>()?
        } else {
            let weights = weights.flatten_all()?.unsqueeze(1)?;
            self.run(
                [pass.wanted[0], pass.wanted[1]],
                pass.inputs,
                Some(&weights),
            )?
            .1
        };
        let narrowed = |sums: Option<Tensor>| {
            sums.map(|sums| converted(&sums, pass.inputs[0].dtype()))
                .transpose()
        };
        Ok(gradients
            .into_iter()
            .map(narrowed)
            .collect::<Result<_, _>>()?)
    }
}

impl Layer for OfLinear {
    fn output_dtype(&self, _: DType) -> DType {
        self.0.dtype
    }

    fn composed(&self, inputs: &[Tensor]) -> candle_core::Result<Tensor> {
        let logits = Linear::from(self.1).apply(&inputs[0], &inputs[1], None)?;
        self.0.composed(&[logits, inputs[2].clone()])
    }
}
