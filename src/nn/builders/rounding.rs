//! Rounding a stock model's weights as it loads them.

use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;

use super::offer;
use crate::fp8::Quantizer;

/// Wraps a `VarBuilder` so that the tensors that `select` picks come out as
/// [`quantizer.emulate`](Quantizer::emulate) leaves them.
///
/// The model needs no change, and keeps its dtype: this shows what a format does to its quality,
/// and saves no memory, as [`quantize_weights`] does. `select` gets each tensor's full name, such as
/// `model.layers.0.mlp.up_proj.weight`, even if `vb` already has a prefix.
///
/// A frozen tensor is rounded once, when the model asks for it. A variable that is the weight of
/// this crate's [`linear`](crate::nn::linear()) or its kin is rounded afresh in each pass, and its
/// gradient goes straight through. Asking for any other variable that is selected is an error.
///
/// ```
/// use candle_accelerator::candle_core::{DType, Device, Tensor};
/// use candle_accelerator::fp8::{Format, Quantizer};
/// use candle_accelerator::{candle_nn, nn};
///
/// let weight = Tensor::new(&[[0.3f32, 17.0]], &Device::Cpu)?;
/// let tensors = [("up_proj.weight".to_owned(), weight)].into();
/// let vb = candle_nn::VarBuilder::from_tensors(tensors, DType::F32, &Device::Cpu);
///
/// let e4m3 = Quantizer::new(Format::E4M3);
/// let vb = nn::emulate_weights(vb, e4m3, |name| name.ends_with("_proj.weight"));
/// let layer = candle_nn::linear_no_bias(2, 1, vb.pp("up_proj"))?;
/// assert_eq!(layer.weight().to_vec2::<f32>()?, [[0.3125, 16.0]]);
/// # Ok::<(), candle_accelerator::Error>(())
/// ```
pub fn emulate_weights<'a>(
    vb: VarBuilder<'a>,
    quantizer: Quantizer,
    select: impl Fn(&str) -> bool + Send + Sync + 'a,
) -> VarBuilder<'a> {
    rounding(vb, quantizer, select, move |tensor| {
        quantizer.emulate(&tensor)
    })
}

/// As [`emulate_weights`], but this crate's [`linear`](crate::nn::linear()), `linear_b`, `linear_no_bias`
/// and [`narrow_embedding`](crate::nn::narrow_embedding) keep only the codes and scales.
///
/// Their results differ from those of `emulate_weights` only in the order of the sums. A weight then takes
/// a byte, or half of one in E2M1, and MX and NVFP4 scales take a byte each. Whatever else asks for a
/// selected tensor gets its rounded values. So do all layers in F64.
///
/// ```
/// use candle_accelerator::candle_core::{DType, Device, Module, Tensor};
/// use candle_accelerator::fp8::{Format, Quantizer, Scaling};
/// use candle_accelerator::nn::{self, VarBuilder};
///
/// let tensors = [("up_proj.weight".to_owned(), Tensor::new(&[[1f32, 3.5]], &Device::Cpu)?)];
/// let vb = VarBuilder::from_tensors(tensors.into(), DType::F32, &Device::Cpu);
///
/// let by_rows = Quantizer::new(Format::E4M3).scaling(Scaling::Row);
/// let vb = nn::quantize_weights(vb, by_rows, |name| name.ends_with("_proj.weight"));
/// let layer = nn::linear_no_bias(2, 1, vb.pp("up_proj"))?;
/// let y = layer.forward(&Tensor::new(&[3f32, 2.0], &Device::Cpu)?)?;
/// assert_eq!(y.to_vec1::<f32>()?, [10.0]);
/// # Ok::<(), candle_accelerator::Error>(())
/// ```
pub fn quantize_weights<'a>(
    vb: VarBuilder<'a>,
    quantizer: Quantizer,
    select: impl Fn(&str) -> bool + Send + Sync + 'a,
) -> VarBuilder<'a> {
    rounding(vb, quantizer, select, move |tensor| {
        let (dtype, device) = (tensor.dtype(), tensor.device().clone());
        if !offer::wants_codes(tensor.dims(), dtype, &device) {
            return quantizer.emulate(&tensor);
        }
        let codes = quantizer.quantize(&tensor)?;
        // So that only one wide tensor is held at a time.
        drop(tensor);
        Ok(offer::with_codes(codes, dtype, &device)?)
    })
}

/// Passes each selected tensor that is frozen through `round`.
fn rounding<'a>(
    vb: VarBuilder<'a>,
    quantizer: Quantizer,
    select: impl Fn(&str) -> bool + Send + Sync + 'a,
    round: impl Fn(Tensor) -> Result<Tensor> + Send + Sync + 'a,
) -> VarBuilder<'a> {
    super::wrap(vb, move |name, tensor| {
        let rounded = match tensor.track_op() {
            _ if !select(name) => return Ok(tensor),
            true => offer::with_variable(tensor, quantizer).map_err(Into::into),
            false => round(tensor),
        };
        rounded.map_err(|error| error.context(format!("rounding {name}")))
    })
}
