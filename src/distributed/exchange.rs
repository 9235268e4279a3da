//! A collective as an op, whose backward pass is its adjoint.
//!
//! Each rank's `backward` so gives the gradient of the sum of all the ranks' losses.

use std::sync::{Arc, Weak};

use candle_core::{Shape, Storage, Tensor};

use super::collective::Collective;
use super::communicator::contiguous;
use super::cuda::Rank;
use super::{Communicator, Reduction};
use crate::dispatch::{Backward, Gradients, Op};
use crate::error::{Error, Result};
use crate::tensor::zeros_on;

pub(super) struct Exchange {
    /// A tensor that outlives its communicator must not keep the other ranks waiting.
    pub(super) rank: Weak<Rank>,
    pub(super) collective: Collective,
    /// As it is announced.
    pub(super) call: String,
    pub(super) shape: Shape,
}

impl Exchange {
    fn rank(&self) -> Result<Arc<Rank>> {
        self.rank.upgrade().ok_or_else(|| {
            let reason = "its backward pass needs the communicator, which has been dropped";
            Error::argument(self.collective.name(), reason)
        })
    }
}

impl Op for Exchange {
    /// The number of the call, which keeps ranks from pairing the gradients of different ones.
    type Saved = u64;

    fn name(&self) -> &'static str {
        self.collective.name()
    }

    fn forward(&self, inputs: &[&Tensor]) -> Result<(Storage, u64)> {
        let input = contiguous(inputs[0])?;
        self.rank()?
            .run(self.collective, &self.call, &input, self.shape.elem_count())
    }

    fn backward(&self, pass: Backward<u64>) -> Result<Gradients> {
        if !pass.wanted[0] {
            return Ok(vec![None]);
        }
        let (world, input) = (Communicator::of(self.rank()?), pass.inputs[0]);
        let purpose = format!("the backward pass of call {}, {}", pass.saved, self.name());
        let run = |collective, values: &Tensor| world.run_for(Some(&purpose), collective, values);
        let sum = |values: &Tensor| run(Collective::AllReduce(Reduction::Sum), values);
        // As in PyTorch's `amax`, the ranks that hold the extreme share its gradient.
        let to_holders = |gradient: Tensor, extremes: &Tensor| {
            let holds = input.detach().eq(extremes)?.to_dtype(input.dtype())?;
            Ok::<_, Error>(((gradient * &holds)? / sum(&holds)?)?)
        };
        let gradient = world.jointly(&purpose, || {
            Ok(match self.collective {
                Collective::AllReduce(Reduction::Sum | Reduction::Mean) | Collective::AllToAll => {
                    run(self.collective, pass.grad)?
                }
                Collective::AllReduce(Reduction::Min | Reduction::Max) => {
                    to_holders(sum(pass.grad)?, &pass.output.detach())?
                }
                Collective::Broadcast { root } => match (sum(pass.grad)?, world.rank() == root) {
                    (total, true) => total,
                    _ => zeros_on(input.device(), input.shape().clone(), input.dtype())?,
                },
                Collective::AllGather => run(Collective::ReduceScatter(Reduction::Sum), pass.grad)?
                    .reshape(input.shape())?,
                Collective::ReduceScatter(reduction) => {
                    let whole = run(Collective::AllGather, pass.grad)?;
                    match reduction {
                        Reduction::Sum => whole,
                        Reduction::Mean => (whole / world.world_size() as f64)?,
                        Reduction::Min | Reduction::Max => {
                            to_holders(whole, &run(Collective::AllGather, &pass.output.detach())?)?
                        }
                    }
                }
            })
        })?;
        Ok(vec![Some(gradient)])
    }
}
