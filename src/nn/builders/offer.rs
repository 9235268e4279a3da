//! Getting more than a tensor from a `VarBuilder`.
//!
//! While a layer that can use codes asks for its weight, a builder may leave an *offer* on the thread,
//! under the id of the tensor that it returns. That tensor has the true values. So any wrapper between
//! the two works as it would otherwise, and one that changes the tensor voids the offer.

use std::cell::RefCell;
use std::sync::Arc;

use candle_core::{DType, Device, Tensor, TensorId};

use crate::error::{Error, Result};
use crate::fp8::{Quantized, Quantizer};
use crate::ops::linear::Weight;
use crate::ops::narrow::Narrow;

thread_local!(static REQUEST: RefCell<Option<Answer>> = const { RefCell::new(None) });

#[derive(Clone)]
pub(in crate::nn) enum Offer {
    Narrow(Arc<Narrow>),
    /// A variable, to be rounded afresh in each pass.
    Trained(Tensor, Quantizer),
}

/// The last offer that a request has drawn.
#[derive(Default)]
pub(in crate::nn) struct Answer(Option<(TensorId, Offer)>);

impl Answer {
    /// The offer for the tensor that the layer was given, if it still stands.
    pub(in crate::nn) fn for_weight(&self, weight: &Tensor) -> Option<Offer> {
        let (id, offer) = self.0.as_ref()?;
        (*id == weight.id()).then(|| offer.clone())
    }

    /// Fails if `weight` comes from one rounding of a variable, and so would miss its updates.
    pub(in crate::nn) fn ensure_not_stale(&self, weight: &Tensor) -> Result<()> {
        match self.0 {
            Some((_, Offer::Trained(..))) if weight.track_op() && !weight.is_variable() => {
                Err(would_freeze())
            }
            _ => Ok(()),
        }
    }
}

/// Brings back the request of an outer layer, also after a panic.
struct Outer(Option<Answer>);

impl Drop for Outer {
    fn drop(&mut self) {
        REQUEST.set(self.0.take());
    }
}

pub(in crate::nn) fn asking<R>(
    get: impl FnOnce() -> candle_core::Result<R>,
) -> candle_core::Result<(R, Answer)> {
    let _outer = Outer(REQUEST.replace(Some(Answer::default())));
    Ok((get()?, REQUEST.take().unwrap_or_default()))
}

fn is_asked() -> bool {
    REQUEST.with_borrow(Option::is_some)
}

fn make(offer: Offer, tensor: Tensor) -> Tensor {
    REQUEST.set(Some(Answer(Some((tensor.id(), offer)))));
    tensor
}

/// Whether a layer is asking that could keep such a tensor narrow.
pub(crate) fn wants_codes(dims: &[usize], dtype: DType, device: &Device) -> bool {
    is_asked() && Narrow::takes(dims, dtype, device)
}

/// The values of codes that are [wanted](wants_codes), which are offered with them.
pub(crate) fn with_codes(codes: Quantized, dtype: DType, device: &Device) -> Result<Tensor> {
    let narrow = Narrow::new(&codes, dtype, device)?;
    drop(codes);
    let values = narrow.widened()?;
    Ok(make(Offer::Narrow(Arc::new(narrow)), values))
}

/// A tracked tensor, rounded for a layer that will go on rounding it.
pub(super) fn with_variable(variable: Tensor, quantizer: Quantizer) -> Result<Tensor> {
    if !(is_asked() && variable.is_variable() && variable.rank() == 2) {
        return Err(would_freeze());
    }
    let values = quantizer.emulate(&variable)?;
    Ok(make(Offer::Trained(variable, quantizer), values))
}

/// For a wrapper that takes a frozen weight for itself, on its way to the layer.
pub(super) fn frozen(weight: &Tensor) -> Weight {
    match REQUEST.with_borrow(|request| request.as_ref()?.for_weight(weight)) {
        Some(Offer::Narrow(narrow)) => Weight::Narrow(narrow),
        _ => Weight::Wide(weight.clone()),
    }
}

fn would_freeze() -> Error {
    Error::unsupported(
        "rounding a weight",
        "it is being trained, and a rounded copy would miss its updates. Only the weight of this crate's \
         `linear`, `linear_b` or `linear_no_bias` can be rounded afresh in each pass: select only those, \
         or load the model from tensors that are not variables",
    )
}
