//! Rounding a stock model's weights as it loads them.

use candle_nn::VarBuilder;

use crate::fp8::Quantizer;

/// Wraps a `VarBuilder` so that the tensors that `select` picks come out as
/// [`quantizer.emulate`](Quantizer::emulate) leaves them.
///
/// The model needs no change, and keeps its dtype: this shows what a format does to its quality,
/// and saves no memory. `select` gets each tensor's full name, such as
/// `model.layers.0.mlp.up_proj.weight`, even if `vb` already has a prefix.
///
/// A tensor is rounded once, when the model asks for it. So a model built on a `VarMap` does not
/// see later updates of the selected variables; train with [`Fp8Linear`](crate::nn::Fp8Linear).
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
    super::wrap(vb, move |name, tensor| match select(name) {
        true => quantizer
            .emulate(&tensor)
            .map_err(|error| error.context(format!("rounding {name}"))),
        false => Ok(tensor),
    })
}
