//! Looking at a step's gradients, and clipping them.

use std::collections::HashSet;

use candle_core::backprop::GradStore;
use candle_core::{Device, Tensor, Var};
use candle_nn::VarMap;

use crate::dispatch::ensure_same_location;
use crate::error::{Error, Result};
use crate::exec::GradientUse;
use crate::ops::gradients::{self, dense};

/// Scales the gradients of `vars` so that, as one vector, their norm is at most `max_norm`.
///
/// It gives the norm before clipping, as an F32 scalar on the first variable's device, and does not
/// wait for a GPU. Gradients that are not finite stay so, for [`AdamW`](super::AdamW) to skip.
///
/// ```
/// use candle_accelerator::candle_core::{Device, Var};
/// use candle_accelerator::nn::optim::clip_grad_norm;
///
/// let x = Var::new(&[3f32, 4.], &Device::Cpu)?;
/// let mut gradients = x.sqr()?.sum_all()?.backward()?;
/// let norm = clip_grad_norm(&[x.clone()], &mut gradients, 1.0)?;
/// assert_eq!(norm.to_scalar::<f32>()?, 10.0);
/// assert!((gradients.get(&x).unwrap().to_vec1::<f32>()?[1] - 0.8).abs() < 1e-6);
/// # Ok::<(), candle_accelerator::Error>(())
/// ```
///
/// # Errors
/// If `max_norm` is negative or NaN, a gradient does not fit its variable, or memory runs out. The
/// gradients are then as they were.
pub fn clip_grad_norm(
    vars: &[Var],
    gradients: &mut GradStore,
    max_norm: f64,
) -> candle_core::Result<Tensor> {
    const OP: &str = "clip_grad_norm";
    if max_norm.is_nan() || max_norm < 0.0 {
        return Err(Error::argument(
            OP,
            format!("max_norm must not be negative, but is {max_norm}"),
        )
        .into());
    }
    let (vars, device) = (
        trainable(vars.to_vec()),
        vars.first().map_or(&Device::Cpu, |var| var.device()),
    );
    let (indices, found) = gradients_of(OP, &vars, gradients)?;
    let norm = gradients::norm(&found, device)?;
    for (index, clipped) in
        indices
            .into_iter()
            .zip(gradients::clipped(&found, &norm, max_norm as f32)?)
    {
        gradients.insert(&vars[index], clipped);
    }
    Ok(norm)
}

/// The names of the floating-point variables that have no gradient, in alphabetical order. Running
/// statistics need none.
///
/// After a first backward pass, this shows what the loss does not depend on or has been cut off from.
pub fn missing_gradients(variables: &VarMap, gradients: &GradStore) -> Vec<String> {
    let statistics = crate::nn::statistics::ids();
    let lacks_one = |(_, var): &(String, Var)| {
        var.dtype().is_float() && gradients.get(var).is_none() && !statistics.contains(&var.id())
    };
    crate::nn::by_name(variables)
        .into_iter()
        .filter(lacks_one)
        .map(|(name, _)| name)
        .collect()
}

/// The variables in order of name. `VarMap::all_vars` has another order in each process, which can
/// change the last bit of a norm.
pub fn sorted_vars(variables: &VarMap) -> Vec<Var> {
    crate::nn::by_name(variables)
        .into_iter()
        .map(|(_, var)| var)
        .collect()
}

/// The floats, each once: a tied weight may be listed twice.
pub(super) fn trainable(mut vars: Vec<Var>) -> Vec<Var> {
    let mut seen = HashSet::new();
    vars.retain(|var| var.dtype().is_float() && seen.insert(var.id()));
    vars
}

/// Which of `vars` have a gradient, and those gradients, checked and [`dense`].
pub(super) fn gradients_of<'a>(
    op: &'static str,
    vars: impl IntoIterator<Item = &'a Var>,
    gradients: &GradStore,
) -> Result<(Vec<usize>, Vec<Tensor>)> {
    GradientUse::Read.note();
    let checked = |(index, var): (usize, &Var), gradient: &Tensor| {
        if (var.dtype(), var.dims()) != (gradient.dtype(), gradient.dims()) {
            let reason = format!("the parameter {var:?} has the gradient {gradient:?}");
            return Err(Error::argument(op, reason));
        }
        ensure_same_location(op, [var.as_tensor(), gradient])?;
        Ok((index, dense(gradient)?))
    };
    let vars = vars.into_iter().enumerate();
    vars.filter_map(|var| Some(checked(var, gradients.get(var.1)?)))
        .collect()
}
