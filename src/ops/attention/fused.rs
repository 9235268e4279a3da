//! The fused backend as an op.

use candle_core::{DType, Storage, Tensor};

#[cfg(feature = "cuda")]
use super::cuda;
use super::mask::Masks;
use super::problem::Problem;
use super::{OP, cpu, few};
use crate::dispatch::{self, Backward, Gradients, Op, kernel, tensor_from, wants_gradient};
use crate::error::Result;

pub(super) fn attend(problem: Problem, masks: Masks, inputs: [&Tensor; 3]) -> Result<Tensor> {
    let is_tracked = inputs.into_iter().any(wants_gradient);
    if problem.queries <= few::MAX_QUERIES && !is_tracked {
        return few::attend(&problem, inputs, masks.bias(DType::F32)?.as_ref(), None);
    }
    let shape = problem.output_shape();
    dispatch::apply(
        Fused {
            problem,
            masks,
            is_tracked,
        },
        &inputs,
        shape,
    )
}

struct Fused {
    problem: Problem,
    /// Each pass converts these for itself. A model's layers share them, but would not share a bias.
    masks: Masks,
    is_tracked: bool,
}

struct Saved {
    /// Two F32 values for each query: its largest score, and the factor that makes its weights sum to
    /// one. A single log-sum-exp would lose the factor in a row that is masked with -1e9 throughout.
    softmax: Tensor,
    /// What rounding to 16 bits took from the output, on the CPU. The gradients of a query's scores
    /// cancel only if the output is exact. A GPU makes up for it in its pass to the queries.
    remainder: Option<Tensor>,
}

impl Fused {
    fn bias(&self) -> Result<Option<Tensor>> {
        match self.masks.bias(DType::F32)? {
            #[cfg(feature = "cuda")]
            Some(bias) if bias.device().is_cuda() => cuda::in_packets(bias).map(Some),
            bias => Ok(bias),
        }
    }
}

impl Op for Fused {
    type Saved = Saved;

    fn name(&self) -> &'static str {
        OP
    }

    fn forward(&self, inputs: &[&Tensor]) -> Result<(Storage, Saved)> {
        let (problem, bias) = (&self.problem, self.bias()?);
        let (q, k, v, bias) = (inputs[0], inputs[1], inputs[2], bias.as_ref());
        let (output, softmax, remainder) =
            kernel!(OP, with_narrow_float, forward((problem, self.is_tracked); q, k, v, bias))?;
        let saved = Saved {
            softmax: tensor_from(
                softmax,
                (problem.batch * problem.heads * problem.queries, 2),
            ),
            remainder: remainder.map(|values| tensor_from(values, problem.output_shape())),
        };
        Ok((output, saved))
    }

    fn backward(&self, pass: Backward<Saved>) -> Result<Gradients> {
        let Backward {
            inputs,
            output,
            grad,
            saved,
            wanted,
        } = pass;
        let (problem, bias) = (&self.problem, self.bias()?);
        let (q, k, v, bias) = (inputs[0], inputs[1], inputs[2], bias.as_ref());
        let (softmax, remainder) = (&saved.softmax, saved.remainder.as_ref());
        let gradients = kernel!(OP, with_narrow_float, backward((problem, wanted); q, k, v, bias, grad, output, softmax, remainder))?;
        Ok(pass.shaped(gradients))
    }
}
