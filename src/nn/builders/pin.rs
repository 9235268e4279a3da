//! Pinning a stock model's layers to a precision.

use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;

use super::choice::{Change, Choice};
use crate::dispatch::Precision;

/// Builds a model whose linear layers of these names are [pinned](crate::nn::Linear::pinned).
///
/// A name is a layer's whole one or its last parts, so `lm_head` and `mlp.down_proj` both do. A head
/// that is tied to the embedding goes by the embedding's name. Put any other wrapper of `vb`
/// outside this call. `CrossEntropy::of_linear` takes a weight and not a layer, so it follows only
/// the scope.
///
/// ```
/// use candle_accelerator::candle_core::{DType, Device};
/// use candle_accelerator::{Precision, nn};
///
/// let vb = nn::var_builder(&nn::VarMap::new(), DType::F32, &Device::Cpu);
/// let (body, head) = nn::pin_precision(vb, Precision::F32, ["lm_head"], |vb| {
///     Ok((nn::linear(8, 8, vb.pp("body"))?, nn::linear(8, 2, vb.pp("lm_head"))?))
/// })?;
/// # Ok::<(), candle_accelerator::Error>(())
/// ```
///
/// # Errors
/// That of `build`, or if a name matches no layer, or one that is not this crate's `Linear`.
pub fn pin_precision<Model>(
    vb: VarBuilder,
    precision: Precision,
    layers: impl IntoIterator<Item: Into<String>>,
    build: impl FnOnce(VarBuilder) -> Result<Model>,
) -> Result<Model> {
    let pin = |_: &str, weight: &Tensor| Ok((weight.clone(), Some(Change::Pin(precision))));
    Choice::by_endings(layers).build("pin_precision", vb, pin, build)
}
