//! Gradients and graphs: what a step does with its own, and the error for one that would pass through.

use std::cell::Cell;

use candle_core::{Shape, Storage, Tensor};
use parking_lot::Mutex;

use super::OP;
use crate::dispatch::{self, Backward, Gradients, Op};
use crate::error::{Error, Result};

/// How far a step has come with its gradients.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum GradientUse {
    None,
    Read,
    /// They have changed parameters, or an accumulator's sums.
    Applied,
}

thread_local!(static FURTHEST: Cell<GradientUse> = const { Cell::new(GradientUse::None) });

impl GradientUse {
    /// Tells the graph whose step is running, if there is one.
    pub(crate) fn note(self) {
        FURTHEST.set(FURTHEST.get().max(self));
    }

    pub(super) fn during<R>(step: impl FnOnce() -> R) -> (R, Self) {
        FURTHEST.set(Self::None);
        (step(), FURTHEST.get())
    }
}

/// An output that depends on `variable`, so that a backward pass reaches it, and fails there.
pub(super) fn refusing(values: Storage, shape: &Shape, variable: &Tensor) -> Result<Tensor> {
    dispatch::apply(Refusal(Mutex::new(Some(values))), &[variable], shape)
}

struct Refusal(Mutex<Option<Storage>>);

impl Op for Refusal {
    type Saved = ();

    fn name(&self) -> &'static str {
        OP
    }

    fn forward(&self, _: &[&Tensor]) -> Result<(Storage, ())> {
        let values = self.0.lock().take();
        Ok((
            values.ok_or_else(|| Error::argument(OP, "an output is made only once"))?,
            (),
        ))
    }

    fn backward(&self, _: Backward<()>) -> Result<Gradients> {
        let reason = "has no backward pass; call `backward` inside the step, or detach its output";
        Err(Error::unsupported(OP, reason))
    }
}
