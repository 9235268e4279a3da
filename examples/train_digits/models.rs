//! The two networks. Each takes rows of pixels, and gives logits.

use candle_accelerator::fp8::Quantizer;
use candle_accelerator::nn::{
    self, Activation, BatchNorm, Conv2d, Conv2dConfig, Dropout, Linear, VarBuilder,
};
use candle_core::{Module, ModuleT, Result, Tensor};

use crate::data::{CLASSES, PIXELS};

const HIDDEN: usize = 128;
const SIDE: usize = PIXELS.isqrt();
const CHANNELS: [usize; 3] = [1, 8, 16];

/// What a linear layer's operands go through.
pub struct Rounding(pub Option<Quantizer>);

impl Rounding {
    fn apply(&self, layer: &Linear, x: &Tensor) -> Result<Tensor> {
        let Some(quantizer) = &self.0 else {
            return layer.forward(x);
        };
        Linear::new(quantizer.emulate(layer.weight())?, layer.bias().cloned())
            .forward(&quantizer.emulate(x)?)
    }
}

pub struct Mlp {
    hidden: Linear,
    dropout: Dropout,
    output: Linear,
    rounding: Rounding,
}

impl Mlp {
    pub fn new(vb: VarBuilder, rounding: Rounding) -> Result<Self> {
        Ok(Self {
            hidden: nn::linear(PIXELS, HIDDEN, vb.pp("hidden"))?,
            dropout: Dropout::new(0.1),
            output: nn::linear(HIDDEN, CLASSES, vb.pp("output"))?,
            rounding,
        })
    }
}

impl ModuleT for Mlp {
    fn forward_t(&self, images: &Tensor, train: bool) -> Result<Tensor> {
        let hidden = self
            .rounding
            .apply(&self.hidden, images)?
            .apply(&Activation::Relu)?;
        self.rounding
            .apply(&self.output, &self.dropout.forward(&hidden, train)?)
    }
}

pub struct Cnn {
    /// Each halves the sides.
    stages: [(Conv2d, BatchNorm); 2],
    output: Linear,
    rounding: Rounding,
}

impl Cnn {
    pub fn new(vb: VarBuilder, rounding: Rounding) -> Result<Self> {
        let stage = |index: usize| -> Result<_> {
            let (vb, padded) = (
                vb.pp("stages").pp(index),
                Conv2dConfig {
                    padding: 1,
                    ..Default::default()
                },
            );
            let (inputs, outputs) = (CHANNELS[index], CHANNELS[index + 1]);
            Ok((
                nn::conv2d_no_bias(inputs, outputs, 3, padded, vb.pp("conv"))?,
                nn::batch_norm(outputs, 1e-5, vb.pp("norm"))?,
            ))
        };
        Ok(Self {
            stages: [stage(0)?, stage(1)?],
            output: nn::linear(CHANNELS[2] * PIXELS / 16, CLASSES, vb.pp("output"))?,
            rounding,
        })
    }
}

impl ModuleT for Cnn {
    fn forward_t(&self, images: &Tensor, train: bool) -> Result<Tensor> {
        let mut x = images.reshape(((), 1, SIDE, SIDE))?;
        for (conv, norm) in &self.stages {
            let features = x
                .apply(conv)?
                .apply_t(norm, train)?
                .apply(&Activation::Relu)?;
            x = nn::ops::max_pool2d(&features, 2, 2, 0)?;
        }
        self.rounding.apply(&self.output, &x.flatten_from(1)?)
    }
}
