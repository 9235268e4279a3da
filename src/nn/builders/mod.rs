//! `VarBuilder`s that change what a stock model gets, with no change to its code.

mod choice;
mod lora;
pub(crate) mod offer;
mod pin;
mod rounding;
mod seeded;
mod stock_map;
mod variables;

use candle_core::{DType, Device, Result, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};

pub(super) use choice::{Change, claim_changes, note_other_use};
pub use lora::Lora;
pub use pin::pin_precision;
pub use rounding::{emulate_weights, quantize_weights};
pub use seeded::{var_builder, var_builder_with};
pub(super) use stock_map::seeded;
pub use variables::as_variables;

/// A builder that passes each of `vb`'s tensors through `change`, with its full name.
fn wrap<'a>(
    vb: VarBuilder<'a>,
    change: impl Fn(&str, Tensor) -> Result<Tensor> + Send + Sync + 'a,
) -> VarBuilder<'a> {
    let backend = Wrapper {
        root: vb.root(),
        change,
    };
    let wrapped = VarBuilder::from_backend(Box::new(backend), vb.dtype(), vb.device().clone());
    match vb.prefix() {
        prefix if prefix.is_empty() => wrapped,
        prefix => wrapped.set_prefix(prefix),
    }
}

struct Wrapper<'a, F> {
    root: VarBuilder<'a>,
    change: F,
}

impl<'a, F> Wrapper<'a, F> {
    /// The model may have moved its builder to another device.
    fn on(&self, device: &Device) -> VarBuilder<'a> {
        self.root.clone().set_device(device.clone())
    }
}

impl<F: Fn(&str, Tensor) -> Result<Tensor> + Send + Sync> SimpleBackend for Wrapper<'_, F> {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        init: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        (self.change)(
            name,
            stock_map::get(&self.on(device), shape, name, init, dtype)?,
        )
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        let tensor = self.on(device).get_unchecked_dtype(name, dtype);
        (self.change)(
            name,
            tensor.map_err(|error| error.context(name.to_owned()))?,
        )
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.root.contains_tensor(name)
    }
}
