//! The adapter to candle's autograd.
//!
//! An op computes its result before candle sees it. The `CustomOp` that joins the graph only hands
//! that result over, and later calls the op's backward pass. So one trait serves every device and
//! number of inputs, and saved values are plain fields.

use candle_core::op::BackpropOp;
use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, CustomOp2, CustomOp3, Layout, MetalStorage, Shape, Storage,
    Tensor,
};
use parking_lot::Mutex;

use super::{Modes, ensure_same_location, unscoped};
use crate::error::{Error, Result};

/// A function of one to three tensors, with a gradient.
pub(crate) trait Op: Sized + Send + Sync + 'static {
    /// What the backward pass needs, besides the inputs and the output.
    type Saved: Send + Sync;

    fn name(&self) -> &'static str;

    /// The output's values, in row-major order.
    fn forward(&self, inputs: &[&Tensor]) -> Result<(Storage, Self::Saved)>;

    /// A gradient for each input that [wants one](Backward::wanted).
    fn backward(&self, pass: Backward<Self::Saved>) -> Result<Gradients>;
}

/// In the order of the inputs.
pub(crate) type Gradients = Vec<Option<Tensor>>;

/// What a backward pass is given.
pub(crate) struct Backward<'a, Saved> {
    pub inputs: &'a [&'a Tensor],
    pub output: &'a Tensor,
    /// The gradient of the output.
    pub grad: &'a Tensor,
    pub saved: &'a Saved,
    /// Whether each input [needs a gradient](needs_gradient). False for one that is absent.
    pub wanted: [bool; 3],
}

impl<Saved> Backward<'_, Saved> {
    /// Gives each of a kernel's results the shape of its input.
    pub(crate) fn shaped(&self, results: impl IntoIterator<Item = Option<Storage>>) -> Gradients {
        let shaped = |(result, input): (Option<_>, &&Tensor)| {
            result.map(|storage| tensor_from(storage, input.shape()))
        };
        results.into_iter().zip(self.inputs).map(shaped).collect()
    }
}

pub(crate) fn wants_gradient(tensor: &Tensor) -> bool {
    tensor.track_op() && tensor.dtype().is_float() && Modes::current().records
}

/// Whether an op must compute this input's gradient. That of an empty one is made for it.
pub(crate) fn needs_gradient(tensor: &Tensor) -> bool {
    wants_gradient(tensor) && tensor.elem_count() > 0
}

/// A contiguous tensor with no gradient history.
pub(crate) fn tensor_from(storage: Storage, shape: impl Into<Shape>) -> Tensor {
    Tensor::from_storage(storage, shape, BackpropOp::none(), false)
}

/// Runs `op`, whose output has `shape`, and records it if any input wants a gradient.
pub(crate) fn apply<O: Op>(op: O, inputs: &[&Tensor], shape: impl Into<Shape>) -> Result<Tensor> {
    let name = op.name();
    ensure_same_location(name, inputs.iter().copied())?;
    let (output, saved) = op.forward(inputs)?;
    if !inputs.iter().copied().any(wants_gradient) {
        return Ok(tensor_from(output, shape));
    }
    let node = Node {
        op,
        saved,
        output: Mutex::new(Some((output, shape.into()))),
    };
    Ok(match *inputs {
        [a] => a.apply_op1(node)?,
        [a, b] => a.apply_op2(b, node)?,
        [a, b, c] => a.apply_op3(b, c, node)?,
        _ => {
            return Err(Error::unsupported(
                name,
                "candle records at most three inputs",
            ));
        }
    })
}

struct Node<O: Op> {
    op: O,
    saved: O::Saved,
    /// Until candle takes it.
    output: Mutex<Option<(Storage, Shape)>>,
}

impl<O: Op> Node<O> {
    fn gradients<const N: usize>(
        &self,
        inputs: [&Tensor; N],
        output: &Tensor,
        grad: &Tensor,
    ) -> Result<[Option<Tensor>; N]> {
        // The op holds what it read of the scopes in its forward pass.
        let _hidden = unscoped();
        let wanted = [0, 1, 2].map(|index| inputs.get(index).is_some_and(|x| needs_gradient(x)));
        let mut given = self.op.backward(Backward {
            inputs: &inputs,
            output,
            grad,
            saved: &self.saved,
            wanted,
        })?;
        given.resize(N, None);
        let mut gradients = [const { None }; N];
        for (index, input) in inputs.into_iter().enumerate() {
            gradients[index] = match given[index].take() {
                _ if !wants_gradient(input) => None,
                _ if !wanted[index] => Some(input.zeros_like()?),
                Some(gradient) => Some(gradient),
                // candle would panic, or leave a variable without its gradient.
                None => {
                    let reason = format!("has no gradient for input {index}");
                    return Err(Error::unsupported(self.op.name(), reason));
                }
            };
        }
        Ok(gradients)
    }
}

macro_rules! hand_over {
    ($method:ident, $storage:ident, $variant:ident, $($input:ident),+) => {
        #[allow(unused_variables)]
        fn $method(
            &self,
            $($input: &$storage, _: &Layout),+
        ) -> candle_core::Result<($storage, Shape)> {
            match self.output.lock().take() {
                Some((Storage::$variant(storage), shape)) => Ok((storage, shape)),
                _ => Err(Error::argument(self.op.name(), "its result is on another device").into()),
            }
        }
    };
}

macro_rules! adapt {
    ($trait:ident($($input:ident),+) -> $gradients:ty, $convert:expr) => {
        impl<O: Op> $trait for Node<O> {
            fn name(&self) -> &'static str {
                self.op.name()
            }

            hand_over!(cpu_fwd, CpuStorage, Cpu, $($input),+);
            hand_over!(cuda_fwd, CudaStorage, Cuda, $($input),+);
            hand_over!(metal_fwd, MetalStorage, Metal, $($input),+);

            fn bwd(
                &self,
                $($input: &Tensor,)+
                output: &Tensor,
                grad: &Tensor,
            ) -> candle_core::Result<$gradients> {
                Ok(self.gradients([$($input),+], output, grad).map($convert)?)
            }
        }
    };
}

adapt!(CustomOp1(a) -> Option<Tensor>, |[gradient]| gradient);
adapt!(CustomOp2(a, b) -> (Option<Tensor>, Option<Tensor>), Into::into);
adapt!(CustomOp3(a, b, c) -> (Option<Tensor>, Option<Tensor>, Option<Tensor>), Into::into);
