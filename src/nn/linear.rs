//! The linear layer.

use std::sync::Arc;

use candle_core::{Module, Result, Tensor, TensorId};
use candle_nn::VarBuilder;

use super::builders::offer::{Offer, asking};
use super::builders::{Change, claim_changes, seeded};
use crate::dispatch::{Modes, Precision};
use crate::exec::{HoldsTensors, visit_broadcast};
use crate::fp8::Quantizer;
use crate::ops::linear::{self as op, Adapter, Weight};

/// `x weightᵀ + bias`, from `[..., in]` to `[..., out]`.
///
/// It rounds its operands as [`autocast`](crate::autocast) asks, unless it is [pinned](Self::pinned).
/// A frozen weight costs no work in the backward pass. One from [`quantize_weights`](super::quantize_weights)
/// or an [`Fp8Checkpoint`](super::Fp8Checkpoint) stays in its codes.
///
/// ```
/// use candle_accelerator::candle_core::{Device, Module, Tensor};
/// use candle_accelerator::nn::Linear;
///
/// let weight = Tensor::new(&[[1f32, 2.], [0., -1.]], &Device::Cpu)?;
/// let y = Linear::new(weight, None).forward(&Tensor::new(&[[3f32, 4.]], &Device::Cpu)?)?;
/// assert_eq!(y.to_vec2::<f32>()?, [[11., -4.]]);
/// # Ok::<(), candle_accelerator::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Linear {
    weight: Weight,
    /// What a weight that is being trained goes through in each pass.
    rounding: Option<Quantizer>,
    bias: Option<Tensor>,
    pinned: Option<Precision>,
    adapter: Option<Arc<Adapter>>,
}

impl Linear {
    /// A layer with a weight of `[out, in]` and a bias of `[out]`.
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> Self {
        Self::noted(weight.id(), Weight::Wide(weight), bias)
    }

    /// With whatever a builder has noted for the tensor that had this id.
    pub(super) fn noted(id: TensorId, weight: Weight, bias: Option<Tensor>) -> Self {
        let (mut pinned, mut adapter) = (None, None);
        claim_changes(id, |change| match change {
            Change::Pin(precision) => pinned = pinned.or(Some(*precision)),
            Change::Adapt(own, _) => adapter = Some(own.clone()),
        });
        Self {
            weight,
            rounding: None,
            bias,
            pinned,
            adapter,
        }
    }

    /// The same layer, multiplying in `precision` whatever scope is open.
    #[must_use]
    pub fn pinned(self, precision: Precision) -> Self {
        let pinned = Some(precision);
        Self { pinned, ..self }
    }

    /// The weight. A narrow one is widened by the first call, and then takes both its sizes. If that fails
    /// the values are NaN, and this thread's next op fails with the error of [`try_weight`](Self::try_weight). For a variable that is rounded in
    /// each pass, this is the variable.
    ///
    /// With a [`Lora`](super::Lora) adapter it has only the shape, dtype and device: its values are NaN,
    /// and a gradient through it is an error.
    pub fn weight(&self) -> &Tensor {
        wide_or_deferred(&self.weight)
    }

    /// As [`weight`](Self::weight), for a caller that can fail.
    ///
    /// # Errors
    /// If a narrow weight has yet to be widened, and memory runs out or a graph is being captured.
    pub fn try_weight(&self) -> Result<&Tensor> {
        Ok(self.weight.wide()?)
    }

    /// The bias, if there is one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }

    pub(super) fn pin(&self) -> Option<Precision> {
        self.pinned
    }

    pub(super) fn forward_as(&self, op: op::Linear, x: &Tensor) -> Result<Tensor> {
        match (&self.adapter, self.rounding) {
            (Some(adapter), _) => adapter.apply(op, x, self.bias()),
            (None, Some(quantizer)) => op.apply(x, &quantizer.emulate(self.weight())?, self.bias()),
            (None, None) => self.weight.apply(op, x, self.bias()),
        }
    }
}

/// For the methods that candle-nn gives no way to fail.
pub(super) fn wide_or_deferred(weight: &Weight) -> &Tensor {
    weight.wide().unwrap_or_else(|error| {
        crate::runtime::defer(error);
        weight.outline()
    })
}

impl HoldsTensors for Linear {
    fn visit_tensors(&mut self, visit: &mut dyn FnMut(&mut Tensor)) {
        match (&mut self.adapter, &mut self.weight) {
            (Some(adapter), Weight::Wide(stand_in)) => {
                let Adapter {
                    weight, down, up, ..
                } = Arc::make_mut(adapter);
                weight.visit_tensors(visit);
                visit(down);
                visit(up);
                visit_broadcast(stand_in, visit);
            }
            (_, weight) => weight.visit_tensors(visit),
        }
        self.bias.visit_tensors(visit);
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let precision = self.pinned.unwrap_or_else(|| Modes::current().precision);
        self.forward_as(precision.into(), x)
    }
}

impl From<candle_nn::Linear> for Linear {
    /// Shares the layer's weight and bias.
    fn from(stock: candle_nn::Linear) -> Self {
        Self::new(stock.weight().clone(), stock.bias().cloned())
    }
}

/// A layer of `vb`'s `weight` and `bias`, with candle-nn's initial values.
///
/// # Errors
/// If `vb` cannot give them in these sizes.
pub fn linear(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(in_dim, out_dim, true, vb)
}

/// As [`linear()`], with no bias.
///
/// # Errors
/// If `vb` cannot give `weight` in this size.
pub fn linear_no_bias(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(in_dim, out_dim, false, vb)
}

/// As [`linear()`], with a bias only if `bias` is set.
///
/// # Errors
/// If `vb` cannot give the tensors in these sizes.
pub fn linear_b(in_dim: usize, out_dim: usize, bias: bool, vb: VarBuilder) -> Result<Linear> {
    let (stock, answer) = asking(|| candle_nn::linear_b(in_dim, out_dim, bias, seeded(vb)))?;
    let given = stock.weight();
    let (weight, rounding) = match answer.for_weight(given) {
        Some(Offer::Narrow(narrow)) => (Weight::Narrow(narrow), None),
        Some(Offer::Trained(variable, quantizer)) => (Weight::Wide(variable), Some(quantizer)),
        None => (Weight::Wide(given.clone()), None),
    };
    let layer = Linear {
        rounding,
        ..Linear::noted(given.id(), weight, stock.bias().cloned())
    };
    if layer.adapter.is_none() {
        answer.ensure_not_stale(layer.weight.outline())?;
    }
    Ok(layer)
}
