//! CUDA graphs behind an interface that also serves the CPU.

#[cfg(feature = "cuda")]
mod cuda;
mod gradients;

use candle_core::{DType, Device, Shape, Storage, Tensor, Var};

use super::transfer::{copied_storage, detached_copy, moved};
use crate::device::{IntoDevice, device, with_device};
use crate::dispatch::{Modes, on_device, tensor_from};
use crate::error::{Error, Result};
use crate::random::undoing_draws_on_error;
use crate::runtime::{is_capturing, refuse_in_capture};

pub(crate) use gradients::GradientUse;

const OP: &str = "Graph::run";

/// A step that a GPU records once and then replays in one launch.
///
/// A small model spends most of its time launching kernels. A graph removes that cost. Each
/// [`run`](Self::run) has the effect on tensors and generators of exactly one call of the closure:
/// the first calls it, as a warm-up, the second captures and launches it, and later ones only replay.
/// Every run calls the closure on the CPU, on a GPU without memory pools, and with a driver older
/// than CUDA 12.4.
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
    signature: Option<Signature>,
    /// As the closure last gave them.
    outputs: Vec<Output>,
    /// What the outputs that refuse a backward pass depend on.
    anchor: Option<Var>,
    damage: Damage,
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
    /// its steps and follows its learning rate. A replay cannot repeat what the host computes. So
    /// the second run captures `step` twice, and refuses it if the two differ, as with candle's own
    /// `AdamW` or a growing KV cache. A number or a branch that changes only later must come from
    /// the inputs. The step may upload only constants of up to 4 KiB.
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
            outputs: Vec::new(),
            anchor: None,
            damage: None,
            modes: Some(Modes::current()).filter(|&modes| modes != Modes::PLAIN),
            state,
            step,
        })
    }

    /// Takes one step. The inputs may be on any device, and the step gets copies of them. The
    /// outputs are the caller's to keep.
    ///
    /// No gradient passes through a graph: a backward pass from an output is an error if the output
    /// depends on a variable, or an input does. A step that hands its gradients to one of this
    /// crate's optimisers has used them, and gives plain values.
    ///
    /// # Errors
    /// If the inputs differ in number, shape or dtype from those of the first run, if memory runs
    /// out, or if the closure fails or cannot be captured. The run has then taken no step of our
    /// optimisers and no draw, or else its error says what was done, and every later run is refused.
    pub fn run(&mut self, inputs: &[&Tensor]) -> candle_core::Result<Vec<Tensor>> {
        refuse_in_capture(OP)?;
        if let Some(damage) = self.damage {
            Err(Error::argument(
                OP,
                format!("an earlier run failed: {damage}"),
            ))?;
        }
        let given = signature(inputs.iter().copied());
        if let Some(first) = &self.signature {
            expect_signature("inputs", first, &given)?;
        }
        // Once the step is taken, nothing more is allocated.
        let anchor = match self.anchor.take() {
            Some(anchor) => anchor,
            None => Var::zeros((), DType::F32, &self.device)?,
        };
        let anchor = self.anchor.insert(anchor);
        let modes = self.modes.unwrap_or_else(Modes::current);
        let has_tracked_input = modes.records && inputs.iter().any(|input| input.track_op());
        let on_device = |input: &&Tensor| moved(&input.detach(), &self.device);
        let inputs: Vec<_> = inputs.iter().map(on_device).collect::<Result<_>>()?;

        let mut failed_midway = None;
        let mut step = |inputs: &[Tensor]| {
            let _scope = modes.enter();
            let call = || with_device(&self.device, || (self.step)(&mut self.state, inputs));
            let (outputs, used) = undoing_draws_on_error(|| match GradientUse::during(call) {
                // Its draws stay too, as those of the step that was taken.
                (Err(error), GradientUse::Applied) if !is_capturing() => {
                    failed_midway = Some(FAILED_MIDWAY);
                    Ok((Err(error), GradientUse::Applied))
                }
                (outputs, used) => outputs.map(|outputs| (Ok(outputs), used)),
            })?;
            let outputs = outputs?;
            let describe = |output: &Tensor| Output {
                shape: output.shape().clone(),
                takes_gradient: output.dtype().is_float()
                    && output.device().same_device(&self.device),
                is_tracked: modes.records && output.track_op() && used == GradientUse::None,
            };
            self.outputs = outputs.iter().map(describe).collect();
            Ok(outputs.iter().map(Tensor::detach).collect())
        };
        let values = self.runner.run(&inputs, &mut step, &mut self.damage);
        self.damage = self.damage.or(failed_midway);
        let values =
            values.map_err(
                |error| match (candle_core::Error::from(error), self.damage) {
                    (error, Some(damage)) => error.context(format!("{OP}: {damage}")),
                    (error, None) => error,
                },
            )?;
        (self.signature, self.modes) = (Some(given), Some(modes));

        let tensor = |(values, output): (Storage, &Output)| match output.takes_gradient
            && (output.is_tracked || has_tracked_input)
        {
            true => Ok(gradients::refusing(values, &output.shape, anchor)?),
            false => Ok(tensor_from(values, &output.shape)),
        };
        values.into_iter().zip(&self.outputs).map(tensor).collect()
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

struct Output {
    shape: Shape,
    takes_gradient: bool,
    is_tracked: bool,
}

type Signature = Vec<(DType, Shape)>;

fn signature<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Signature {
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

/// What a run that failed has done, if that cannot be undone. The graph then refuses to run.
type Damage = Option<&'static str>;

const OUTPUTS_LOST: &str = "the step was taken, but its outputs were lost; take the state with `into_state`, and make a new graph";

const FAILED_MIDWAY: &str = "the closure failed after it had applied gradients; take the state with `into_state`, and make a new graph";

trait Runner {
    /// Gives the outputs' values in new memory, so that none aliases a variable or a buffer.
    fn run(&mut self, inputs: &[Tensor], step: Step, damage: &mut Damage) -> Result<Vec<Storage>>;

    fn is_captured(&self) -> bool {
        false
    }
}

struct Eager;

impl Runner for Eager {
    fn run(&mut self, inputs: &[Tensor], step: Step, damage: &mut Damage) -> Result<Vec<Storage>> {
        handed_over(&step(&copies(inputs)?)?, damage)
    }
}

fn copies(tensors: &[Tensor]) -> Result<Vec<Tensor>> {
    tensors.iter().map(detached_copy).collect()
}

/// Copies of the outputs of a step that has been taken.
fn handed_over(outputs: &[Tensor], damage: &mut Damage) -> Result<Vec<Storage>> {
    let values: Result<_> = outputs.iter().map(copied_storage).collect();
    values.inspect_err(|_| *damage = Some(OUTPUTS_LOST))
}
