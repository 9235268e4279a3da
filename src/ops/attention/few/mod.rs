//! Attention for a few queries, as in decoding. The keys are split among the workers, whose sums are
//! joined in a fixed order. It has no backward pass.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::Tensor;

use super::OP;
use super::problem::Problem;
use crate::dispatch::{kernel, tensor_from};
use crate::error::Result;

/// With more, the tiled kernels are faster.
pub(crate) const MAX_QUERIES: usize = 8;
pub(crate) const MAX_HEAD_SIZE: usize = 256;

/// `positions` is U32 and `[batch, queries]`. With it, a sequence's keys end at its last query, and the
/// rest are never read. A sequence that would end past the keys gives NaN.
pub(super) fn attend(
    problem: &Problem,
    [q, k, v]: [&Tensor; 3],
    bias: Option<&Tensor>,
    positions: Option<&Tensor>,
) -> Result<Tensor> {
    let output = kernel!(OP, with_narrow_float, attend(problem; q, k, v, bias, positions))?;
    Ok(tensor_from(output, problem.output_shape()))
}
