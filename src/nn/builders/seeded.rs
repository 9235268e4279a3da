//! Initial weights that follow the seed.

use std::collections::HashSet;
use std::collections::hash_map::Entry;
use std::sync::PoisonError;

use candle_core::op::BackpropOp;
use candle_core::{DType, Device, DeviceLocation, Result, Shape, Tensor, Var, WithDType};
use candle_nn::init::NormalOrUniform;
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder, VarMap};

use crate::dispatch::{checked_len, with_element};
use crate::error::Error;
use crate::exec::copied_storage;
use crate::random::{self, Generator};
use crate::tensor::full_on;

/// `VarBuilder::from_varmap`, with new variables drawn from the device's default generator.
///
/// After [`manual_seed`](random::manual_seed), an unchanged candle-nn model gets the same weights
/// each time, on every device, and however it is split over several. Variables are drawn in the order in which the model asks for
/// them, and those already in `variables` draw nothing.
///
/// ```
/// use candle_accelerator::candle_core::{DType, Device};
/// use candle_accelerator::candle_nn::{VarMap, linear};
/// use candle_accelerator::{nn, random};
///
/// let build = || {
///     random::manual_seed(7);
///     let builder = nn::var_builder(&VarMap::new(), DType::F32, &Device::Cpu);
///     linear(4, 2, builder.pp("head"))?.weight().to_vec2::<f32>()
/// };
/// assert_eq!(build()?, build()?);
/// # Ok::<(), candle_accelerator::Error>(())
/// ```
pub fn var_builder(variables: &VarMap, dtype: DType, device: &Device) -> VarBuilder<'static> {
    Seeded {
        variables: variables.clone(),
        generator: None,
    }
    .builder(dtype, device)
}

/// As [`var_builder`], but drawing from `generator`, so that no other draw can change the weights.
pub fn var_builder_with(
    generator: Generator,
    variables: &VarMap,
    dtype: DType,
    device: &Device,
) -> VarBuilder<'static> {
    Seeded {
        variables: variables.clone(),
        generator: Some(generator),
    }
    .builder(dtype, device)
}

struct Seeded {
    variables: VarMap,
    /// `None` for the default generator of each variable's device.
    generator: Option<Generator>,
}

impl Seeded {
    fn builder(self, dtype: DType, device: &Device) -> VarBuilder<'static> {
        VarBuilder::from_backend(Box::new(self), dtype, device.clone())
    }

    /// A new variable for a model that has some on `devices`.
    fn variable(
        &self,
        init: Init,
        shape: &Shape,
        dtype: DType,
        device: &Device,
        devices: &[DeviceLocation],
    ) -> Result<Var> {
        let make = |generator: &mut Generator| {
            random::undoing_draws_on_error(|| {
                // Unlike `Var::from_tensor`, this copy can fail without aborting.
                let values = copied_storage(&drawn(init, generator, shape, dtype, device)?)?;
                Var::from_tensor(&Tensor::from_storage(
                    values,
                    shape,
                    BackpropOp::none(),
                    true,
                ))
            })
        };
        match &self.generator {
            Some(generator) => make(&mut generator.share()),
            None => random::draw_jointly(device.location(), devices, make),
        }
    }
}

pub(super) fn drawn(
    init: Init,
    generator: &mut Generator,
    shape: &Shape,
    dtype: DType,
    device: &Device,
) -> Result<Tensor> {
    match init {
        Init::Const(value) => constant(value, shape.clone(), dtype, device),
        Init::Randn { mean, stdev } => generator.normal(mean, stdev, shape, dtype, device),
        // candle-nn bounds a bias by one over the root of the inputs. With none, PyTorch's is zero.
        Init::Uniform {
            lo: f64::NEG_INFINITY,
            up: f64::INFINITY,
        } => constant(0.0, shape.clone(), dtype, device),
        Init::Uniform { lo, up } => generator.uniform(lo..up, shape, dtype, device),
        Init::Kaiming {
            dist,
            fan,
            non_linearity,
        } => {
            // The fan is a product of dimensions, and must not overflow.
            checked_len(shape, dtype)?;
            // Only an empty tensor has a fan of zero.
            let std = non_linearity.gain() / (fan.for_shape(shape).max(1) as f64).sqrt();
            let bound = 3f64.sqrt() * std;
            match dist {
                NormalOrUniform::Normal => generator.normal(0.0, std, shape, dtype, device),
                NormalOrUniform::Uniform => generator.uniform(-bound..bound, shape, dtype, device),
            }
        }
    }
}

fn constant(value: f64, shape: Shape, dtype: DType, device: &Device) -> Result<Tensor> {
    with_element!(dtype, "var_builder", T => full_on(device, T::from_f64(value), shape))
}

impl SimpleBackend for Seeded {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        init: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let mut variables = self
            .variables
            .data()
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let elsewhere = variables.values().map(|var| var.device().location());
        let devices = Vec::from_iter(
            elsewhere
                .filter(|&other| other != device.location())
                .collect::<HashSet<_>>(),
        );
        let variable = match variables.entry(name.to_owned()) {
            Entry::Occupied(known) if known.get().shape() == &shape => known.into_mut(),
            Entry::Occupied(known) => {
                let reason = format!(
                    "{name} has the shape {:?}, not {shape:?}",
                    known.get().shape()
                );
                return Err(Error::argument("var_builder", reason).into());
            }
            Entry::Vacant(new) => {
                let variable = self.variable(init, &shape, dtype, device, &devices);
                new.insert(variable.map_err(|error| error.context(name.to_owned()))?)
            }
        };
        Ok(variable.as_tensor().clone())
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        let refusal = self.variables.get_unchecked(name, dtype, device);
        refusal.map_err(|error| error.context(name.to_owned()))
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.variables.contains_tensor(name)
    }
}
