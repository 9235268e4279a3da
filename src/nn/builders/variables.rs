//! Pretrained weights as variables.

use std::collections::hash_map::Entry;
use std::sync::PoisonError;

use candle_core::{Tensor, Var};
use candle_nn::{VarBuilder, VarMap};

use crate::error::Error;

/// Wraps a `VarBuilder` so that the tensors that `select` picks become variables of `variables`,
/// which start from `vb`'s values in the dtype that the model asks for. The rest stay frozen.
///
/// `select` gets each tensor's full name. A name that `variables` has already gives that variable.
///
/// ```
/// use candle_accelerator::candle_core::{DType, Device, Tensor};
/// use candle_accelerator::nn::{self, VarBuilder, VarMap};
///
/// let stored = [("head.weight".to_owned(), Tensor::ones((2, 4), DType::BF16, &Device::Cpu)?)];
/// let pretrained = VarBuilder::from_tensors(stored.into(), DType::F32, &Device::Cpu);
///
/// let variables = VarMap::new();
/// let head = nn::linear_no_bias(4, 2, nn::as_variables(pretrained, &variables, |_| true).pp("head"))?;
/// assert!(head.weight().is_variable() && head.weight().dtype() == DType::F32);
/// assert_eq!(variables.all_vars().len(), 1);
/// # Ok::<(), candle_accelerator::Error>(())
/// ```
pub fn as_variables<'a>(
    vb: VarBuilder<'a>,
    variables: &VarMap,
    select: impl Fn(&str) -> bool + Send + Sync + 'a,
) -> VarBuilder<'a> {
    let variables = variables.clone();
    super::wrap(vb, move |name, tensor| {
        if !tensor.dtype().is_float() || !select(name) {
            // Any other tracked tensor stands for a layer with an adapter.
            return Ok(if tensor.is_variable() {
                tensor.detach()
            } else {
                tensor
            });
        }
        let mut all = variables
            .data()
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let variable = match all.entry(name.to_owned()) {
            Entry::Occupied(known) => known.into_mut().as_tensor(),
            Entry::Vacant(new) => new.insert(Var::from_tensor(&tensor.detach())?).as_tensor(),
        };
        ensure_alike("as_variables", name, variable, &tensor)?;
        Ok(variable.clone())
    })
}

fn ensure_alike(
    op: &'static str,
    name: &str,
    known: &Tensor,
    wanted: &Tensor,
) -> Result<(), Error> {
    let outline = |tensor: &Tensor| {
        (
            tensor.shape().clone(),
            tensor.dtype(),
            tensor.device().location(),
        )
    };
    if outline(known) == outline(wanted) {
        return Ok(());
    }
    Err(Error::argument(
        op,
        format!("the variable {name} is {known:?}, but the model asks for {wanted:?}"),
    ))
}
