//! The fused backend as an op.

use candle_core::{Storage, Tensor};

#[cfg(feature = "cuda")]
use super::cuda;
use super::problem::Problem;
use super::{OP, cpu, few};
use crate::dispatch::{self, Backward, Gradients, Op, kernel, tensor_from, wants_gradient};
use crate::error::Result;

pub(super) fn attend(problem: Problem, inputs: [&Tensor; 3]) -> Result<Tensor> {
    if problem.queries <= few::MAX_QUERIES && !inputs.into_iter().any(wants_gradient) {
        return few::attend(&problem, inputs, None);
    }
    let shape = problem.output_shape();
    dispatch::apply(problem, &inputs, shape)
}

impl Op for Problem {
    /// Two F32 values for each query, with which a weight is `2^(score - shift) * factor`. A single
    /// log-sum-exp would lose the factor in a row that is masked with -1e9 throughout.
    type Saved = Tensor;

    fn name(&self) -> &'static str {
        OP
    }

    fn forward(&self, inputs: &[&Tensor]) -> Result<(Storage, Tensor)> {
        let (q, k, v, bias) = (inputs[0], inputs[1], inputs[2], self.bias.as_ref());
        let (output, softmax) = kernel!(OP, with_narrow_float, forward(self; q, k, v, bias))?;
        Ok((
            output,
            tensor_from(softmax, (self.batch * self.heads * self.queries, 2)),
        ))
    }

    fn backward(&self, pass: Backward<Tensor>) -> Result<Gradients> {
        let Backward {
            inputs,
            output,
            grad,
            saved,
            wanted,
        } = pass;
        let (q, k, v, bias) = (inputs[0], inputs[1], inputs[2], self.bias.as_ref());
        let gradients = kernel!(OP, with_narrow_float, backward((self, wanted); q, k, v, bias, grad, output, saved))?;
        Ok(pass.shaped(gradients))
    }
}
