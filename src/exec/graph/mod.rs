//! CUDA graphs behind an interface that also serves the CPU.

#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{DType, Device, Shape, Tensor};

use super::transfer::{detached_copy, moved};
use crate::device::{IntoDevice, device, with_device};
use crate::dispatch::{Modes, on_device};
use crate::error::{Error, Result};
use crate::runtime::refuse_in_capture;

const OP: &str = "Graph::run";

/// A step that a GPU records once and then replays in one launch.
///
/// A small model spends most of its time launching kernels. A graph removes that cost. Each
/// [`run`](Self::run) has the effect of exactly one call of the closure: the first calls it, as a
/// warm-up, the second captures and launches it, and later ones only replay. On the CPU, and on a
/// GPU without memory pools, every run calls the closure.
///
/// ```
/// use candle_accelerator::candle_core::{DType, Tensor, Var};
/// use candle_accelerator::candle_nn::{Optimizer, ParamsAdamW};
/// use candle_accelerator::{self as accel, Graph, nn::AdamW};
///
/// let device = accel::detect_default_device()?;
/// let weight = Var::zeros(4, DType::F32, &device)?;
/// let optimiser = AdamW::new(vec![weight.clone()], ParamsAdamW::default())?;
/// let step = |optimiser: &mut AdamW, inputs: &[Tensor]| {
///     let loss = weight.sub(&inputs[0])?.sqr()?.sum_all()?;
///     optimiser.backward_step(&loss)?;
///     Ok(vec![loss])
/// };
/// // SAFETY: no other thread uses the GPU, and the step changes its tensors only in place.
/// let mut graph = unsafe { Graph::capture(&device, optimiser, step) }?;
///
/// let target = Tensor::new(&[1f32, 2., 3., 4.], &device)?;
/// for index in 1..=10 {
///     graph.state_mut().set_learning_rate(0.1 / f64::from(index));
///     let loss = graph.run(&[&target])?.remove(0);
///     assert!(loss.to_scalar::<f32>()? <= 30.0);
/// }
/// # Ok::<(), accel::Error>(())
/// ```
///
/// A graph stays on its thread, as does the cache in which candle keeps its small constants.
pub struct Graph<S, F> {
    // First, so that the graph goes before the memory that it uses.
    runner: Box<dyn Runner>,
    device: Device,
    signature: Option<Vec<(DType, Shape)>>,
    /// `None` until the first run, if no scope was open around `capture`.
    modes: Option<Modes>,
    state: S,
    step: F,
}

impl<S, F: FnMut(&mut S, &[Tensor]) -> candle_core::Result<Vec<Tensor>>> Graph<S, F> {
    /// Prepares to capture `step`, which runs with `spec` as the current device.
    ///
    /// `step` takes `state` and the run's inputs, and returns its outputs. `state` is for whatever
    /// you need again between runs, such as an optimiser; it may be `()`.
    ///
    /// Every run has the [`autocast`](crate::autocast) and [`no_grad`](crate::no_grad) scopes that
    /// are open now or, if there are none, those around the first run.
    ///
    /// Draws from our generators are fresh in each replay, and [`AdamW`](crate::nn::AdamW) counts
    /// its steps and follows its learning rate. Everything else that the host computes is frozen
    /// by the capture: numbers, branches and shapes. So candle's own `AdamW` and a growing KV cache
    /// replay wrongly. The step may upload only constants of up to 4 KiB; all else is an input.
    ///
    /// # Safety
    /// On a GPU a replay uses the addresses that the capture saw. You must ensure that:
    ///
    /// - Until [`is_captured`](Self::is_captured), no other thread computes with or drops a tensor
    ///   of this GPU during a `run`: the capture would swallow that work. Our calls that cannot be
    ///   captured, such as `empty_cache`, transfers and timers, wait by themselves.
    /// - Each tensor, optimiser and workspace that `step` uses but does not make stays alive until
    ///   the last `run`. Change tensors in place (`Var::set`, `slice_set`); do not replace them.
    /// - No tensor that `step` makes outlives the call, except by being returned.
    /// - `step` uses no other handle or GPU.
    ///
    /// # Errors
    /// If the device cannot be used, or is a stock handle that tracks events.
    pub unsafe fn capture(spec: impl IntoDevice, state: S, step: F) -> Result<Self> {
        let device = device(spec)?;
        let runner = if device.is_metal() {
            Box::new(Eager)
        } else {
            on_device!(
                "Graph::capture",
                &device,
                cpu => Ok(Box::new(Eager) as Box<dyn Runner>),
                cuda(device) => cuda::runner(device),
            )?
        };
        Ok(Self {
            runner,
            device,
            signature: None,
            modes: Some(Modes::current()).filter(|&modes| modes != Modes::PLAIN),
            state,
            step,
        })
    }

    /// Takes one step. The inputs may be on any device. The outputs are the caller's to keep.
    /// Gradients pass through neither.
    ///
    /// # Errors
    /// If the inputs differ in number, shape or dtype from those of the first run, if the closure
    /// fails, or if it makes a call that cannot be captured. A failed capture does no work on the
    /// GPU and leaves it usable, and the next run starts again with a warm-up.
    pub fn run(&mut self, inputs: &[&Tensor]) -> candle_core::Result<Vec<Tensor>> {
        refuse_in_capture(OP)?;
        let given = signature(inputs.iter().copied());
        if let Some(first) = &self.signature {
            expect_signature("inputs", first, &given)?;
        }
        let on_device = |input: &&Tensor| moved(&input.detach(), &self.device);
        let inputs: Vec<_> = inputs.iter().map(on_device).collect::<Result<_>>()?;
        let modes = self.modes.unwrap_or_else(Modes::current);
        let mut step = |inputs: &[Tensor]| {
            let _scope = modes.enter();
            let outputs = with_device(&self.device, || (self.step)(&mut self.state, inputs))?;
            Ok(outputs.iter().map(Tensor::detach).collect())
        };
        let outputs = self.runner.run(&inputs, &mut step)?;
        (self.signature, self.modes) = (Some(given), Some(modes));
        Ok(outputs)
    }
}

impl<S, F> Graph<S, F> {
    /// Whether runs are now replays.
    pub fn is_captured(&self) -> bool {
        self.runner.is_captured()
    }

    /// The state that the step takes.
    pub fn state(&self) -> &S {
        &self.state
    }

    /// The state that the step takes, to change between runs.
    pub fn state_mut(&mut self) -> &mut S {
        &mut self.state
    }

    /// Frees the graph, and gives the state back.
    pub fn into_state(self) -> S {
        self.state
    }
}

fn signature<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Vec<(DType, Shape)> {
    tensors
        .into_iter()
        .map(|tensor| (tensor.dtype(), tensor.shape().clone()))
        .collect()
}

fn expect_signature(what: &str, first: &[(DType, Shape)], now: &[(DType, Shape)]) -> Result<()> {
    if first == now {
        return Ok(());
    }
    let reason = format!("the {what} must stay {first:?}, as in the first run, but are {now:?}");
    Err(Error::argument(OP, reason))
}

type Step<'a> = &'a mut dyn FnMut(&[Tensor]) -> Result<Vec<Tensor>>;

trait Runner {
    fn run(&mut self, inputs: &[Tensor], step: Step) -> Result<Vec<Tensor>>;

    fn is_captured(&self) -> bool {
        false
    }
}

struct Eager;

impl Runner for Eager {
    fn run(&mut self, inputs: &[Tensor], step: Step) -> Result<Vec<Tensor>> {
        copies(&step(inputs)?)
    }
}

/// Outputs are copied in every run, so that none aliases a variable or a buffer.
fn copies(tensors: &[Tensor]) -> Result<Vec<Tensor>> {
    tensors.iter().map(detached_copy).collect()
}
