//! Cross-entropy of logits `x` against a class `t`, with smoothing `ε` over `n` classes:
//!
//! ```text
//! loss   = ln(sum(exp(x))) - (1 - ε) x[t] - ε mean(x)
//! grad_x = softmax(x) - ε / n - (1 - ε) at t
//! ```

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod of_linear;

use candle_core::{DType, Shape, Storage, Tensor};

use super::indices;
use super::softmax::Softmax;
use crate::dispatch::{self, Backward, Gradients, Layer, Op, kernel, tensor_from};
use crate::error::{Error, Result};
use crate::runtime::Finding;

const OP: &str = Finding::BadTarget.op();

/// What a loss makes of the losses of its rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduction {
    /// Their mean over the targets that are not ignored. With no such target it is NaN, as in
    /// PyTorch, and the gradients are zero.
    #[default]
    Mean,
    /// Their sum.
    Sum,
    /// One loss for each target, in the targets' shape. An ignored one gives zero.
    None,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Loss {
    /// The targets that count for nothing.
    pub ignored: [i64; 2],
    pub smoothing: f64,
    pub reduction: Reduction,
    /// Or else the rows are log-probabilities already.
    pub normalises: bool,
    /// F32 or, for F64 logits only, F64.
    pub dtype: DType,
}

impl Loss {
    /// Also ignores the target that candle's `gather` takes as padding.
    pub(crate) fn with_padding(self, logits: &Tensor, targets: &Tensor) -> Result<Self> {
        let padding = indices::padding(OP, targets, logits.dim(candle_core::D::Minus1)?)?;
        let ignored = [self.ignored[0], padding];
        Ok(Self { ignored, ..self })
    }

    pub(crate) fn of(self, logits: &Tensor, targets: &Tensor) -> candle_core::Result<Tensor> {
        let classes = logits.dims().last().copied().unwrap_or(0);
        self.apply(self, classes, &[logits, targets])
    }

    /// The first input has the leading axes, and the last is the targets.
    fn apply(
        &self,
        layer: impl Layer,
        classes: usize,
        inputs: &[&Tensor],
    ) -> candle_core::Result<Tensor> {
        let (rows, targets) = (inputs[0], inputs[inputs.len() - 1]);
        self.check(rows, classes, targets)?;
        let shape = match self.reduction {
            Reduction::None => targets.shape().clone(),
            _ => Shape::from(()),
        };
        if targets.elem_count() > 0 {
            return dispatch::apply_layer(layer, inputs, shape);
        }
        let nothing = dispatch::zeros_from(OP, inputs, shape, self.dtype)?;
        match self.reduction {
            Reduction::Mean => nothing + f64::NAN,
            _ => Ok(nothing),
        }
    }

    fn check(&self, rows: &Tensor, classes: usize, targets: &Tensor) -> Result<()> {
        indices::padding(OP, targets, classes)?;
        let reason = if !(0.0..=1.0).contains(&self.smoothing) {
            format!(
                "the label smoothing must be from 0 to 1, but is {}",
                self.smoothing
            )
        } else if !rows.dtype().is_float() {
            format!("expected floats, but got {:?}", rows.dtype())
        } else if rows.dims().split_last().map(|(_, leading)| leading) != Some(targets.dims()) {
            format!(
                "the targets must have all but the last axis of {:?}, but are {:?}",
                rows.dims(),
                targets.dims()
            )
        } else if classes == 0 {
            "there must be at least one class".into()
        } else {
            return Ok(());
        };
        Err(Error::argument(OP, reason))
    }

    /// Each target's class, or `None` if it is ignored.
    fn classes_of(&self, targets: Vec<i64>, classes: usize) -> Result<Vec<Option<usize>>> {
        let class = |target: i64| match usize::try_from(target) {
            _ if self.ignored.contains(&target) => Ok(None),
            Ok(class) if class < classes => Ok(Some(class)),
            _ => Err(Finding::BadTarget.error(target, classes)),
        };
        targets.into_iter().map(class).collect()
    }
}

/// The result of a forward pass.
struct Reduced {
    loss: Storage,
    /// What each row counts for in a sum or a mean, as one F32.
    portion: Option<Storage>,
}

/// The gradient of each row's loss, given that of the result.
fn row_weights(grad: &Tensor, portion: Option<&Tensor>) -> candle_core::Result<Tensor> {
    let grad = grad.detach().to_dtype(DType::F32)?;
    portion.map_or(Ok(grad.clone()), |portion| grad * portion)
}

impl Op for Loss {
    /// The shift and the factor of each row's softmax, and [`Reduced::portion`].
    type Saved = (Tensor, Option<Tensor>);

    fn name(&self) -> &'static str {
        OP
    }

    fn forward(&self, inputs: &[&Tensor]) -> Result<(Storage, Self::Saved)> {
        let (logits, targets) = (inputs[0], inputs[1]);
        let (reduced, softmax) = kernel!(OP, with_narrow_float, forward(self; logits, targets))?;
        let softmax = tensor_from(softmax, (targets.elem_count(), 2));
        let portion = reduced.portion.map(|portion| tensor_from(portion, ()));
        Ok((reduced.loss, (softmax, portion)))
    }

    fn backward(&self, pass: Backward<Self::Saved>) -> Result<Gradients> {
        let (logits, targets, (softmax, portion)) = (pass.inputs[0], pass.inputs[1], pass.saved);
        let weights = row_weights(pass.grad, portion.as_ref())?.flatten_all()?;
        let weights = &weights.broadcast_as(targets.elem_count())?.unsqueeze(1)?;
        let gradient =
            kernel!(OP, with_narrow_float, backward(self; logits, targets, softmax, weights))?;
        Ok(pass.shaped([Some(gradient)]))
    }
}

impl Layer for Loss {
    fn output_dtype(&self, _: DType) -> DType {
        self.dtype
    }

    fn composed(&self, inputs: &[Tensor]) -> candle_core::Result<Tensor> {
        let (targets, device) = (&inputs[1], inputs[0].device());
        let logits = inputs[0].reshape((targets.elem_count(), ()))?;
        let classes = self.classes_of(indices::downloaded(targets)?, logits.dim(1)?)?;
        let counts = Tensor::from_iter(
            classes.iter().map(|class| u8::from(class.is_some())),
            device,
        )?;
        let chosen = Tensor::from_iter(
            classes.iter().map(|class| class.unwrap_or(0) as u32),
            device,
        )?;

        let logs = match self.normalises {
            true => Softmax { logarithm: true }.composed(&[logits])?,
            false => logits.contiguous()?,
        };
        let mut losses = logs.gather(&chosen.unsqueeze(1)?, 1)?.squeeze(1)?.neg()?;
        if self.smoothing > 0.0 {
            losses = ((losses * (1.0 - self.smoothing))? - (logs.mean(1)? * self.smoothing)?)?;
        }
        let losses = counts.where_cond(&losses, &losses.zeros_like()?)?;
        match (self.reduction, classes.iter().flatten().count()) {
            (Reduction::None, _) => losses.reshape(targets.shape()),
            (Reduction::Sum, _) => losses.sum_all(),
            (Reduction::Mean, 0) => losses.sum_all()? + f64::NAN,
            (Reduction::Mean, count) => losses.sum_all()? / count as f64,
        }
    }
}
