//! Activation checkpointing.
//!
//! A block's first pass is tracked only to find its *leaves*: the inputs and variables that its
//! output depends on. Its graph is then dropped. A node has three inputs at most, so the output hangs
//! from the leaves through a tree of scalar *links*. In the backward pass the tree's root runs the
//! block again, finds the leaves' gradients, and leaves each for the link that holds its leaf.

use std::sync::Arc;

use candle_core::{DType, Device, Tensor, TensorId, Var};
use parking_lot::Mutex;

use super::given::given;
use super::gradients::if_repeated;
use crate::dispatch::{
    Backward, Gradients, Modes, as_recorded, keeps_second_order, wants_gradient,
};
use crate::error::{Error, Result};
use crate::exec::{Scopes, moved};
use crate::runtime::{Finding, Tape};

const OP: &str = Finding::OtherOutput.op();
const FAN_IN: usize = 3;

/// Gives `block(x)`, but keeps none of the block's activations: the backward pass runs it again.
///
/// The second pass has the same scopes and the same draws, so `backward` gives every gradient that
/// it would give without this call, also for the variables in the block and also if `x` is not
/// tracked. A `BatchNorm` updates its statistics once.
///
/// ```
/// use candle_accelerator::candle_core::{DType, Device, Module};
/// use candle_accelerator::{self as accel, nn};
///
/// let variables = nn::VarMap::new();
/// let layer = nn::linear(8, 8, nn::var_builder(&variables, DType::F32, &Device::Cpu))?;
/// let block = layer.clone();
/// let x = accel::ones((4, 8), DType::F32)?;
/// let y = nn::recompute(&x, move |x| nn::dropout(&block.forward(x)?, 0.1))?;
/// assert!(y.sum_all()?.backward()?.get(layer.weight()).is_some());
/// # Ok::<(), accel::Error>(())
/// ```
///
/// # Errors
/// That of `block`, or if it appends to a cache that was made outside it. `backward` fails if it
/// reaches `x` through a tensor that the block did not return. It also fails if the second pass gives
/// another output, as with candle's own `Tensor::rand`. A GPU cannot say that at once: the
/// gradients are NaN, and a later call of this crate on that GPU fails.
pub fn recompute(
    x: &Tensor,
    block: impl Fn(&Tensor) -> candle_core::Result<Tensor> + Send + Sync + 'static,
) -> candle_core::Result<Tensor> {
    recompute_many(&[x], move |inputs| block(&inputs[0]))
}

/// [`recompute()`] for a block with several inputs.
///
/// A block may also capture a tracked tensor, such as an encoder's output. But the backward pass then
/// goes through all that made the tensor once for each such block, so pass it here.
///
/// # Errors
/// As [`recompute()`].
pub fn recompute_many(
    inputs: &[&Tensor],
    block: impl Fn(&[Tensor]) -> candle_core::Result<Tensor> + Send + Sync + 'static,
) -> candle_core::Result<Tensor> {
    let inputs = Vec::from_iter(inputs.iter().copied().cloned());
    if !Modes::current().records || keeps_second_order() {
        return block(&inputs).map(|output| as_recorded(&output));
    }
    let (stand_ins, markers): (Vec<_>, Vec<_>) =
        inputs.iter().map(marked).collect::<Result<_>>()?;
    let (output, draws) = Tape::record(|| block(&stand_ins));
    let output = output?;

    let mut leaves: Vec<_> = (output.sorted_nodes().into_iter())
        .filter(|node| node.is_variable())
        .map(
            |node| match markers.iter().position(|&marker| marker == Some(node.id())) {
                Some(index) => Leaf::Input(index),
                None => Leaf::Variable(node.clone()),
            },
        )
        .collect();
    if leaves.is_empty() || !wants_gradient(&output) {
        return Ok(output.detach());
    }
    // candle then serves the variables before it goes on to earlier blocks, and nothing piles up.
    leaves.sort_by_key(|leaf| matches!(leaf, Leaf::Variable(_)));
    let checkpoint = Checkpoint {
        block,
        inputs,
        leaves,
        scopes: Scopes::current(),
        draws,
    };
    Ok(checkpoint.attach(&output)?)
}

/// An input for the first pass. A tracked one hangs from a variable, whose id this also gives.
fn marked(input: &Tensor) -> Result<(Tensor, Option<TensorId>)> {
    if !wants_gradient(input) {
        return Ok((input.clone(), None));
    }
    let reason =
        "a tensor left the block other than as its output, and has no gradient for the input";
    let marker = Var::zeros((), DType::F32, input.device())?;
    let stand_in = given(OP, input, &[&marker], move |_| {
        Err(Error::unsupported(OP, reason))
    })?;
    Ok((stand_in, Some(marker.id())))
}

/// The inputs for the second pass. Each tracked one is a variable, at which the block's graph ends.
fn as_variables(inputs: &[Tensor]) -> candle_core::Result<Vec<Tensor>> {
    let stand_in = |input: &Tensor| match input.elem_count() {
        _ if !wants_gradient(input) => Ok(input.clone()),
        // candle cannot copy an empty tensor on a GPU.
        0 => Var::zeros(input.shape(), input.dtype(), input.device()).map(Var::into_inner),
        _ => Var::from_tensor(&input.detach()).map(Var::into_inner),
    };
    inputs.iter().map(stand_in).collect()
}

enum Leaf {
    Input(usize),
    Variable(Tensor),
}

impl Leaf {
    fn among<'a>(&'a self, inputs: &'a [Tensor]) -> &'a Tensor {
        match self {
            Self::Input(index) => &inputs[*index],
            Self::Variable(variable) => variable,
        }
    }
}

struct Checkpoint<Block> {
    block: Block,
    inputs: Vec<Tensor>,
    leaves: Vec<Leaf>,
    scopes: Scopes,
    draws: Tape,
}

impl<Block: Fn(&[Tensor]) -> candle_core::Result<Tensor> + Send + Sync + 'static>
    Checkpoint<Block>
{
    fn attach(self, output: &Tensor) -> Result<Tensor> {
        let (found, device) = (Found::default(), output.device());
        let mut branches = Vec::new();
        for (index, leaf) in self.leaves.iter().enumerate() {
            let leaf = (leaf.among(&self.inputs).clone(), Some(index));
            branches.push(match leaf.0.device() {
                own if own.same_device(device) => leaf,
                own => (
                    moved(&found.link(std::slice::from_ref(&leaf), own)?, device)?,
                    None,
                ),
            });
        }
        while branches.len() > FAN_IN {
            let link = |part| Ok((found.link(part, device)?, None));
            branches = branches.chunks(FAN_IN).map(link).collect::<Result<_>>()?;
        }
        let (inputs, leaves): (Vec<_>, Vec<_>) = branches
            .iter()
            .map(|(tensor, leaf)| (tensor, *leaf))
            .unzip();
        given(OP, output, &inputs, move |pass| {
            *found.0.lock() = self.gradients(&pass)?;
            found.hand_out(&leaves, &pass)
        })
    }

    /// Those of the leaves.
    fn gradients(&self, pass: &Backward<()>) -> Result<Gradients> {
        let stand_ins = as_variables(&self.inputs)?;
        let output = self
            .scopes
            .run(|| self.draws.replay(|| (self.block)(&stand_ins)))?;
        let grad = if_repeated(pass.grad, [pass.output, &output])?;
        let zero = Tensor::zeros((), DType::F32, output.device())?;
        let mut store =
            given(OP, &zero, &[&output], move |_| Ok(vec![Some(grad.clone())]))?.backward()?;
        // A gradient's own history would keep the second pass alive.
        let of_leaf = |leaf: &Leaf| {
            store
                .remove(leaf.among(&stand_ins))
                .map(|gradient| gradient.detach())
        };
        Ok(self.leaves.iter().map(of_leaf).collect())
    }
}

/// A leaf with its number, or a link.
type Branch = (Tensor, Option<usize>);

/// The leaves' gradients, on their way from the root to the links.
#[derive(Clone, Default)]
struct Found(Arc<Mutex<Gradients>>);

impl Found {
    fn link(&self, branches: &[Branch], device: &Device) -> Result<Tensor> {
        let (inputs, leaves): (Vec<_>, Vec<_>) = branches
            .iter()
            .map(|(tensor, leaf)| (tensor, *leaf))
            .unzip();
        let (found, zero) = (self.clone(), Tensor::zeros((), DType::F32, device)?);
        given(OP, &zero, &inputs, move |pass| {
            found.hand_out(&leaves, &pass)
        })
    }

    fn hand_out(&self, leaves: &[Option<usize>], pass: &Backward<()>) -> Result<Gradients> {
        let gradient = |(leaf, input): (&Option<usize>, &&Tensor)| match leaf {
            Some(index) => self.0.lock().get_mut(*index).and_then(Option::take),
            // A link is a zero.
            None => Some(input.detach()),
        };
        Ok(leaves.iter().zip(pass.inputs).map(gradient).collect())
    }
}
