//! Group normalisation.

use candle_core::{Module, Result, Tensor};
use candle_nn::{Init, VarBuilder};

use crate::error::Error;
use crate::exec::holds_tensors;
use crate::ops::channel_norm::{ChannelNorm, Sets};

const OP: &str = "GroupNorm";

/// Normalises each group of neighbouring channels in each item of `[batch, channels, ...]`.
#[derive(Clone, Debug)]
pub struct GroupNorm {
    weight: Tensor,
    bias: Tensor,
    channels: usize,
    groups: usize,
    eps: f64,
}

holds_tensors!(GroupNorm { weight, bias });

impl GroupNorm {
    /// The weight and the bias have a value for each channel.
    ///
    /// # Errors
    /// If the groups do not divide the channels.
    pub fn new(
        weight: Tensor,
        bias: Tensor,
        num_channels: usize,
        num_groups: usize,
        eps: f64,
    ) -> Result<Self> {
        if num_channels.checked_rem(num_groups) != Some(0) {
            Err(Error::argument(
                OP,
                format!("{num_groups} groups do not divide {num_channels} channels"),
            ))?;
        }
        Ok(Self {
            weight,
            bias,
            channels: num_channels,
            groups: num_groups,
            eps,
        })
    }
}

impl Module for GroupNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let sets =
            Sets::of(OP, x, self.channels, self.eps)?.in_groups_of(self.channels / self.groups);
        let (weight, bias) = (
            self.weight.reshape(self.channels)?,
            self.bias.reshape(self.channels)?,
        );
        ChannelNorm::by_own_statistics(OP, sets, x)?.apply(x, Some((&weight, &bias)))
    }
}

/// A layer of `vb`'s `weight` and `bias`.
///
/// # Errors
/// If `vb` cannot give them in this size, or the groups do not divide the channels.
pub fn group_norm(
    num_groups: usize,
    num_channels: usize,
    eps: f64,
    vb: VarBuilder,
) -> Result<GroupNorm> {
    let constant = |name, value| vb.get_with_hints(num_channels, name, Init::Const(value));
    GroupNorm::new(
        constant("weight", 1.0)?,
        constant("bias", 0.0)?,
        num_channels,
        num_groups,
        eps,
    )
}
