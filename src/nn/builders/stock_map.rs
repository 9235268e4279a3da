//! Seeded weights from `VarBuilder::from_varmap`, which would draw them from candle's generator.
//!
//! Such a builder is asked for zeros instead, and the new variable is then set to our draw.

use std::cell::RefCell;
use std::collections::HashMap;

use candle_core::{DType, Device, DeviceLocation, Error, Result, Shape, Tensor, TensorId, Var};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder, VarMap};

use super::seeded::drawn;
use crate::dispatch::runs_kernels;
use crate::random;

thread_local! {
    /// The last variable that this thread made on each device. A builder does not show its map, so
    /// this is how we learn which devices the map spans.
    static LAST_MADE: RefCell<HashMap<DeviceLocation, (String, Shape, TensorId)>> = RefCell::default();
}

/// `vb`, for candle-nn's constructor of one layer, with new variables that follow the seed.
pub(in crate::nn) fn seeded(vb: VarBuilder) -> VarBuilder {
    let (dtype, device) = (vb.dtype(), vb.device().clone());
    VarBuilder::from_backend(Box::new(Seeding(vb)), dtype, device)
}

struct Seeding<'a>(VarBuilder<'a>);

impl SimpleBackend for Seeding<'_> {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        init: Init,
        dtype: DType,
        _: &Device,
    ) -> Result<Tensor> {
        get(&self.0, shape, name, init, dtype)
    }

    fn get_unchecked(&self, name: &str, dtype: DType, _: &Device) -> Result<Tensor> {
        self.0
            .get_unchecked_dtype(name, dtype)
            .map_err(|error| error.context(name.to_owned()))
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.0.contains_tensor(name)
    }
}

/// `vb.get_with_hints_dtype`, with a new variable that follows the seed.
pub(super) fn get(
    vb: &VarBuilder,
    shape: Shape,
    name: &str,
    init: Init,
    dtype: DType,
) -> Result<Tensor> {
    let device = vb.device();
    let is_random = !matches!(init, Init::Const(_)) && runs_kernels(device.location());
    if !is_random || vb.contains_tensor(name) || !is_stock_map(vb, name) {
        return vb.get_with_hints_dtype(shape, name, init, dtype);
    }
    let variable = random::draw_jointly(device.location(), &devices_of(vb), |generator| {
        random::undoing_draws_on_error(|| {
            let values = drawn(init, generator, &shape, dtype, device)?;
            let variable = vb.get_with_hints_dtype(&shape, name, Init::Const(0.0), dtype)?;
            Var::from_tensor(&variable)?.set(&values)?;
            Ok(variable)
        })
    })?;
    let made = (vb.pp(name).prefix(), shape, variable.id());
    LAST_MADE.with_borrow_mut(|last| last.insert(device.location(), made));
    Ok(variable)
}

/// A builder is opaque, but a `VarMap` has its own way to refuse `get_unchecked`. Our backends add
/// a context to that refusal, so none is taken for the map that it wraps.
fn is_stock_map(vb: &VarBuilder, missing: &str) -> bool {
    fn message(error: Error) -> Option<String> {
        match error {
            Error::WithBacktrace { inner, .. } => message(*inner),
            Error::Msg(message) => Some(message),
            _ => None,
        }
    }
    let stock = VarMap::new().get_unchecked(missing, vb.dtype(), vb.device());
    let [own, stock] =
        [vb.get_unchecked(missing), stock].map(|answer| answer.err().and_then(message));
    own.is_some() && own == stock
}

/// The other devices on which the map has a variable that this thread made last.
fn devices_of(vb: &VarBuilder) -> Vec<DeviceLocation> {
    let root = vb.root();
    let is_in_map = |(name, shape, id): &(String, Shape, TensorId)| {
        root.contains_tensor(name) && root.get(shape, name).is_ok_and(|known| known.id() == *id)
    };
    let last = LAST_MADE.with_borrow(Clone::clone).into_iter();
    last.filter(|(device, made)| *device != vb.device().location() && is_in_map(made))
        .map(|(device, _)| device)
        .collect()
}
