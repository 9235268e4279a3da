//! A fused AdamW.

mod composed;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod rule;

use std::collections::HashSet;
use std::fmt::Debug;

use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor, Var};
use candle_nn::{Optimizer, ParamsAdamW};

use crate::dispatch::{ensure_same_location, on_device, runs_kernels, with_float};
use crate::error::{Error, Result};
use crate::tensor::zeros_on;

const OP: &str = "AdamW";

/// `candle_nn::AdamW` in one pass over memory, and on a GPU in one launch for every 80 tensors.
///
/// Parameters are F32, BF16 or F16, on any mix of devices, and their moments are F32. There is no
/// F32 copy of a 16-bit parameter, so an update below half its spacing is lost. Parameters without
/// a gradient are left alone, and integer variables are ignored, as in candle. F64 parameters, whose
/// moments are F64, and those on Metal are updated with candle's ops, which a graph refuses.
///
/// The step count and the hyperparameters live on the device, so a [`Graph`](crate::Graph) replays
/// it correctly. Set the learning rate between runs: a capture refuses that call. A rate that
/// is negative or not finite fails the next step, or the next call on the GPU if steps are replayed.
///
/// ```
/// use candle_accelerator::candle_core::{Device, Var};
/// use candle_accelerator::{candle_nn::Optimizer, nn::AdamW};
///
/// let x = Var::new(&[1f32, -2.], &Device::Cpu)?;
/// let mut optimiser = AdamW::new_lr(vec![x.clone()], 0.1)?;
/// optimiser.backward_step(&x.sqr()?.sum_all()?)?;
/// assert!(x.sqr()?.sum_all()?.to_scalar::<f32>()? < 5.0);
/// # Ok::<(), candle_accelerator::Error>(())
/// ```
#[derive(Debug)]
pub struct AdamW {
    params: ParamsAdamW,
    groups: Vec<Group>,
}

/// The parameters that one engine updates.
#[derive(Debug)]
struct Group {
    /// At least one.
    slots: Vec<Slot>,
    engine: Box<dyn Engine>,
}

#[derive(Debug)]
pub(crate) struct Slot {
    pub parameter: Var,
    /// The first and the second.
    pub moments: [Tensor; 2],
}

/// Keeps the step count and the learning rate where the updates run.
trait Engine: Debug + Send + Sync {
    fn step(&mut self, params: &ParamsAdamW, work: &[(&Slot, &Tensor)]) -> Result<()>;
    fn steps(&self) -> Result<u64>;
    fn set_steps(&mut self, steps: u64) -> Result<()>;
    fn params_changed(&mut self, _params: &ParamsAdamW) {}
}

fn engine_for(parameter: &Tensor) -> Result<Box<dyn Engine>> {
    if is_composed(parameter) {
        return Ok(Box::<composed::ComposedEngine>::default());
    }
    on_device!(
        OP,
        parameter.device(),
        cpu => Ok(Box::<cpu::CpuEngine>::default() as _),
        cuda(device) => Ok(Box::new(cuda::CudaEngine::new(device)?) as _),
    )
}

fn is_composed(parameter: &Tensor) -> bool {
    parameter.dtype() == DType::F64 || !runs_kernels(parameter.device().location())
}

impl AdamW {
    /// With candle's defaults for all but the learning rate.
    ///
    /// # Errors
    /// If the rate is negative or not finite, a parameter is FP8, or memory runs out.
    pub fn new_lr(vars: Vec<Var>, learning_rate: f64) -> candle_core::Result<Self> {
        Self::new(
            vars,
            ParamsAdamW {
                lr: learning_rate,
                ..ParamsAdamW::default()
            },
        )
    }

    /// The hyperparameters.
    pub fn params(&self) -> &ParamsAdamW {
        &self.params
    }

    /// Changes the hyperparameters, for replayed steps too. Values that are out of range fail as a bad
    /// learning rate does.
    pub fn set_params(&mut self, params: ParamsAdamW) {
        self.params = params;
        for group in &mut self.groups {
            group.engine.params_changed(&self.params);
        }
    }

    /// The number of steps taken, replays included. It waits for the GPU.
    ///
    /// # Errors
    /// If queued work failed, or inside a graph capture.
    pub fn steps(&self) -> Result<u64> {
        self.groups
            .first()
            .map_or(Ok(0), |group| group.engine.steps())
    }

    pub(crate) fn set_steps(&mut self, steps: u64) -> Result<()> {
        self.groups
            .iter_mut()
            .try_for_each(|group| group.engine.set_steps(steps))
    }

    pub(crate) fn slots(&self) -> impl Iterator<Item = &Slot> {
        self.groups.iter().flat_map(|group| &group.slots)
    }

    fn add(&mut self, parameter: Var) -> Result<()> {
        let device = parameter.device();
        with_float!(parameter.dtype(), OP, _T => Ok::<_, Error>(()))?;
        let known = self.groups.iter().position(|group| {
            let first = &group.slots[0].parameter;
            first.device().same_device(device) && is_composed(first) == is_composed(&parameter)
        });
        let dtype = if parameter.dtype() == DType::F64 {
            DType::F64
        } else {
            DType::F32
        };
        let moment = || zeros_on(device, parameter.shape().clone(), dtype);
        let moments = [moment()?, moment()?];
        let slot = Slot { parameter, moments };
        match known {
            Some(index) => self.groups[index].slots.push(slot),
            None => self.groups.push(Group {
                engine: engine_for(&slot.parameter)?,
                slots: vec![slot],
            }),
        }
        Ok(())
    }
}

impl Optimizer for AdamW {
    type Config = ParamsAdamW;

    fn new(vars: Vec<Var>, params: ParamsAdamW) -> candle_core::Result<Self> {
        check(&params)?;
        let rate = params.lr;
        let mut optimiser = Self {
            params,
            groups: Vec::new(),
        };
        // A tied weight may be listed twice, and two threads of one launch must not update it.
        let mut seen = HashSet::new();
        for var in vars {
            if var.dtype().is_float() && seen.insert(var.id()) {
                optimiser.add(var)?;
            }
        }
        optimiser.set_learning_rate(rate);
        Ok(optimiser)
    }

    fn step(&mut self, gradients: &GradStore) -> candle_core::Result<()> {
        check(&self.params)?;
        for slot in self.slots() {
            if let Some(gradient) = gradients.get(&slot.parameter) {
                check_gradient(&slot.parameter, gradient)?;
            }
        }
        for Group { slots, engine, .. } in &mut self.groups {
            let work: Vec<_> = slots
                .iter()
                .filter_map(|slot| Some((slot, gradients.get(&slot.parameter)?)))
                .collect();
            engine.step(&self.params, &work)?;
        }
        Ok(())
    }

    fn learning_rate(&self) -> f64 {
        self.params.lr
    }

    fn set_learning_rate(&mut self, learning_rate: f64) {
        self.set_params(ParamsAdamW {
            lr: learning_rate,
            ..self.params
        });
    }
}

fn check(params: &ParamsAdamW) -> Result<()> {
    let limits = [
        ("lr", params.lr, f64::INFINITY),
        ("beta1", params.beta1, 1.0),
        ("beta2", params.beta2, 1.0),
        ("eps", params.eps, f64::INFINITY),
        ("weight_decay", params.weight_decay, f64::INFINITY),
    ];
    match limits
        .into_iter()
        .find(|&(_, value, end)| !(0.0..end).contains(&value))
    {
        Some((name, value, end)) => Err(Error::argument(
            OP,
            format!("{name} must be in [0, {end}), but is {value}"),
        )),
        None => Ok(()),
    }
}

fn check_gradient(parameter: &Tensor, gradient: &Tensor) -> Result<()> {
    if (parameter.dtype(), parameter.dims()) != (gradient.dtype(), gradient.dims()) {
        let reason = format!("the parameter {parameter:?} has the gradient {gradient:?}");
        return Err(Error::argument(OP, reason));
    }
    ensure_same_location(OP, [parameter, gradient])
}
