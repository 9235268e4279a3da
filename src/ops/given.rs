//! A node of the graph whose values are known already, and whose backward pass is a closure.

use candle_core::{Shape, Storage, Tensor};
use parking_lot::Mutex;

use crate::dispatch::{self, Backward, Gradients, Op};
use crate::error::{Error, Result};
use crate::exec::copied_storage;

/// A copy of `values` that depends on one to three `inputs`, and keeps nothing of `values` itself.
pub(crate) fn given(
    name: &'static str,
    values: &Tensor,
    inputs: &[&Tensor],
    backward: impl Fn(Backward<()>) -> Result<Gradients> + Send + Sync + 'static,
) -> Result<Tensor> {
    given_storage(
        name,
        copied_storage(values)?,
        values.shape(),
        inputs,
        backward,
    )
}

/// The same for an output that is no tensor yet, and so need not be copied.
pub(super) fn given_storage(
    name: &'static str,
    output: Storage,
    shape: &Shape,
    inputs: &[&Tensor],
    backward: impl Fn(Backward<()>) -> Result<Gradients> + Send + Sync + 'static,
) -> Result<Tensor> {
    let output = Mutex::new(Some(output));
    dispatch::apply(
        Given {
            name,
            output,
            backward,
        },
        inputs,
        shape,
    )
}

struct Given<F> {
    name: &'static str,
    output: Mutex<Option<Storage>>,
    backward: F,
}

impl<F: Fn(Backward<()>) -> Result<Gradients> + Send + Sync + 'static> Op for Given<F> {
    type Saved = ();

    fn name(&self) -> &'static str {
        self.name
    }

    fn forward(&self, _: &[&Tensor]) -> Result<(Storage, ())> {
        let output = self.output.lock().take();
        Ok((
            output.ok_or_else(|| Error::argument(self.name, "it runs only once"))?,
            (),
        ))
    }

    fn backward(&self, pass: Backward<()>) -> Result<Gradients> {
        (self.backward)(pass)
    }
}
