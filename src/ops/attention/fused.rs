//! The fused backend as an op.

use candle_core::{D, Storage, Tensor};

#[cfg(feature = "cuda")]
use super::cuda;
use super::problem::Problem;
use super::{OP, cpu};
use crate::dispatch::{self, Backward, Gradients, Op, kernel, tensor_from};
use crate::error::Result;

pub(super) fn attend(
    mut problem: Problem,
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
) -> candle_core::Result<Tensor> {
    let shape = problem.output_shape();
    if problem.queries > 1 {
        return Ok(dispatch::apply(problem, &[q, k, v], shape)?);
    }
    // When decoding, the heads of a group become the rows of one tile, which reads their keys once.
    // Those rows share one position, so the window is cut out beforehand.
    let seen = problem.keys_for(0..1);
    let (k, v) = (
        k.narrow(2, seen.start, seen.len())?,
        v.narrow(2, seen.start, seen.len())?,
    );
    (problem.heads, problem.queries, problem.keys) =
        (problem.kv_heads, problem.group(), seen.len());
    (problem.trail, problem.lead) = (-(problem.queries as isize), problem.keys as isize);
    let stack = |x: &Tensor| x.reshape((x.dim(0)?, problem.heads, problem.queries, ()));
    let q = stack(q)?;
    if let Some(bias) = &mut problem.bias {
        if bias.dims()[3] > 1 {
            *bias = bias.narrow(D::Minus1, seen.start, seen.len())?;
        }
        if bias.dims()[1] > 1 {
            *bias = stack(bias)?;
        }
    }
    dispatch::apply(problem, &[&q, &k, &v], q.shape())?.reshape(shape)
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
