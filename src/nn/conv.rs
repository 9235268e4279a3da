//! Convolutions, with candle-nn's settings and initial weights. They need no cuDNN, and ignore `cudnn_fwd_algo`.
//!
//! Each constructor fails if a stride or a dilation is zero, the groups do not divide the channels, or
//! `vb` cannot give the tensors.

pub use candle_nn::conv::{
    Conv1dConfig, Conv2dConfig, ConvTranspose1dConfig, ConvTranspose2dConfig,
};

use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;

use super::BatchNorm;
use super::builders::seeded;
use crate::HoldsTensors;
use crate::dispatch::{as_recorded, widened};
use crate::error::Error;
use crate::ops::convolution::Settings;

/// The last argument gives the groups and any output padding.
macro_rules! convolution {
    ($layer:ident, $config:ident, $axes:literal, $rest:expr) => {
        impl $layer {
            /// The shapes are checked when the layer is used.
            pub fn new(weight: Tensor, bias: Option<Tensor>, config: $config) -> Self {
                Self(candle_nn::$layer::new(weight, bias, config))
            }

            /// Its settings.
            pub fn config(&self) -> &$config {
                self.0.config()
            }

            /// Its kernels.
            pub fn weight(&self) -> &Tensor {
                self.0.weight()
            }

            /// What is added to each output channel.
            pub fn bias(&self) -> Option<&Tensor> {
                self.0.bias()
            }

            fn settings(config: &$config) -> Settings {
                let rest: fn(&$config) -> _ = $rest;
                let (groups, output_padding) = rest(config);
                Settings {
                    name: stringify!($layer),
                    axes: $axes,
                    stride: config.stride,
                    padding: config.padding,
                    dilation: config.dilation,
                    groups,
                    output_padding,
                }
            }
        }

        impl HoldsTensors for $layer {
            fn visit_tensors(&mut self, visit: &mut dyn FnMut(&mut Tensor)) {
                let mut parts = (self.weight().clone(), self.bias().cloned());
                parts.visit_tensors(visit);
                *self = Self::new(parts.0, parts.1, *self.config());
            }
        }

        impl Module for $layer {
            fn forward(&self, x: &Tensor) -> Result<Tensor> {
                Self::settings(self.config()).apply(x, self.weight(), self.bias())
            }
        }
    };
}

/// Takes `[batch, in, length]`. The weight is `[out, in / groups, kernel]`.
#[derive(Clone, Debug)]
pub struct Conv1d(candle_nn::Conv1d);

convolution!(Conv1d, Conv1dConfig, 1, |config| (config.groups, None));

/// Takes `[batch, in, height, width]`. The weight is `[out, in / groups, rows, columns]`.
#[derive(Clone, Debug)]
pub struct Conv2d(candle_nn::Conv2d);

convolution!(Conv2d, Conv2dConfig, 2, |config| (config.groups, None));

/// Takes `[batch, in, length]`. The weight is `[in, out / groups, kernel]`.
#[derive(Clone, Debug)]
pub struct ConvTranspose1d(candle_nn::ConvTranspose1d);

convolution!(ConvTranspose1d, ConvTranspose1dConfig, 1, |config| (
    config.groups,
    Some(config.output_padding)
));

/// Takes `[batch, in, height, width]`. The weight is `[in, out, rows, columns]`.
#[derive(Clone, Debug)]
pub struct ConvTranspose2d(candle_nn::ConvTranspose2d);

convolution!(ConvTranspose2d, ConvTranspose2dConfig, 2, |config| (
    1,
    Some(config.output_padding)
));

impl Conv2d {
    /// One layer that does what this and then `bn` do outside training.
    ///
    /// # Errors
    /// If `bn` has no weight and bias, or other channels.
    pub fn absorb_bn(&self, bn: &BatchNorm) -> Result<Self> {
        let (gain, shift) = bn
            .weight_and_bias()
            .ok_or_else(|| Error::argument("absorb_bn", "the BatchNorm has no weight and bias"))?;
        let wide = |tensor| widened(&as_recorded(tensor));
        let (mean, variance) = (
            wide(bn.running_mean())?.detach(),
            wide(bn.running_var())?.detach(),
        );
        let factors = (wide(gain)? / (variance + bn.eps())?.sqrt()?)?;
        let offsets = self
            .bias()
            .map_or_else(|| mean.neg(), |bias| wide(bias)? - &mean)?;
        let bias = ((offsets * &factors)? + wide(shift)?)?;
        let weight = wide(self.weight())?.broadcast_mul(&factors.reshape((
            self.weight().dim(0)?,
            1,
            1,
            1,
        ))?)?;
        let dtype = self.weight().dtype();
        Ok(Self::new(
            weight.to_dtype(dtype)?,
            Some(bias.to_dtype(dtype)?),
            *self.config(),
        ))
    }
}

fn check(settings: Settings, channels: [usize; 2]) -> crate::Result<()> {
    settings.check()?;
    if channels
        .iter()
        .all(|count| count.is_multiple_of(settings.groups))
    {
        return Ok(());
    }
    let reason = format!(
        "{} groups do not divide the channels, {channels:?}",
        settings.groups
    );
    Err(Error::argument(settings.name, reason))
}

/// A [`Conv1d`] of `vb`'s `weight` and `bias`.
pub fn conv1d(
    in_channels: usize,
    out_channels: usize,
    kernel_size: usize,
    cfg: Conv1dConfig,
    vb: VarBuilder,
) -> Result<Conv1d> {
    check(Conv1d::settings(&cfg), [in_channels, out_channels])?;
    candle_nn::conv1d(in_channels, out_channels, kernel_size, cfg, seeded(vb)).map(Conv1d)
}

/// A [`Conv1d`] of `vb`'s `weight`.
pub fn conv1d_no_bias(
    in_channels: usize,
    out_channels: usize,
    kernel_size: usize,
    cfg: Conv1dConfig,
    vb: VarBuilder,
) -> Result<Conv1d> {
    check(Conv1d::settings(&cfg), [in_channels, out_channels])?;
    candle_nn::conv1d_no_bias(in_channels, out_channels, kernel_size, cfg, seeded(vb)).map(Conv1d)
}

/// A [`Conv2d`] of `vb`'s `weight` and `bias`.
pub fn conv2d(
    in_channels: usize,
    out_channels: usize,
    kernel_size: usize,
    cfg: Conv2dConfig,
    vb: VarBuilder,
) -> Result<Conv2d> {
    check(Conv2d::settings(&cfg), [in_channels, out_channels])?;
    candle_nn::conv2d(in_channels, out_channels, kernel_size, cfg, seeded(vb)).map(Conv2d)
}

/// A [`Conv2d`] of `vb`'s `weight`.
pub fn conv2d_no_bias(
    in_channels: usize,
    out_channels: usize,
    kernel_size: usize,
    cfg: Conv2dConfig,
    vb: VarBuilder,
) -> Result<Conv2d> {
    check(Conv2d::settings(&cfg), [in_channels, out_channels])?;
    candle_nn::conv2d_no_bias(in_channels, out_channels, kernel_size, cfg, seeded(vb)).map(Conv2d)
}

/// A [`ConvTranspose1d`] of `vb`'s `weight` and `bias`.
pub fn conv_transpose1d(
    in_channels: usize,
    out_channels: usize,
    kernel_size: usize,
    cfg: ConvTranspose1dConfig,
    vb: VarBuilder,
) -> Result<ConvTranspose1d> {
    check(ConvTranspose1d::settings(&cfg), [in_channels, out_channels])?;
    candle_nn::conv_transpose1d(in_channels, out_channels, kernel_size, cfg, seeded(vb))
        .map(ConvTranspose1d)
}

/// A [`ConvTranspose1d`] of `vb`'s `weight`.
pub fn conv_transpose1d_no_bias(
    in_channels: usize,
    out_channels: usize,
    kernel_size: usize,
    cfg: ConvTranspose1dConfig,
    vb: VarBuilder,
) -> Result<ConvTranspose1d> {
    check(ConvTranspose1d::settings(&cfg), [in_channels, out_channels])?;
    candle_nn::conv_transpose1d_no_bias(in_channels, out_channels, kernel_size, cfg, seeded(vb))
        .map(ConvTranspose1d)
}

/// A [`ConvTranspose2d`] of `vb`'s `weight` and `bias`.
pub fn conv_transpose2d(
    in_channels: usize,
    out_channels: usize,
    kernel_size: usize,
    cfg: ConvTranspose2dConfig,
    vb: VarBuilder,
) -> Result<ConvTranspose2d> {
    check(ConvTranspose2d::settings(&cfg), [in_channels, out_channels])?;
    candle_nn::conv_transpose2d(in_channels, out_channels, kernel_size, cfg, seeded(vb))
        .map(ConvTranspose2d)
}

/// A [`ConvTranspose2d`] of `vb`'s `weight`.
pub fn conv_transpose2d_no_bias(
    in_channels: usize,
    out_channels: usize,
    kernel_size: usize,
    cfg: ConvTranspose2dConfig,
    vb: VarBuilder,
) -> Result<ConvTranspose2d> {
    check(ConvTranspose2d::settings(&cfg), [in_channels, out_channels])?;
    candle_nn::conv_transpose2d_no_bias(in_channels, out_channels, kernel_size, cfg, seeded(vb))
        .map(ConvTranspose2d)
}
