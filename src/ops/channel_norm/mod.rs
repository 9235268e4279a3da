//! BatchNorm and GroupNorm, of `[batch, channels, ...]`.
//!
//! The values of one channel of one item are a *run*, and the runs that share statistics are a *set*.
//!
//! ```text
//! z = (x - mean) s,  where  s = 1 / sqrt(variance + eps)
//! y = z weight + bias
//! grad_x = (g - mean(g) - z mean(g z)) s,  where  g = grad_y weight
//! ```
//!
//! The last two terms are there only if the statistics are the input's own.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
pub(crate) mod running;

use candle_core::{DType, Storage, Tensor};

use super::column_sums::column_sums;
use super::gradients::dense;
use crate::dispatch::{
    self, Backward, Gradients, Layer, Op, has_kernels, kernel, tensor_from, widened,
};
use crate::error::{Error, Result};
use crate::tensor::converted;

/// Which runs share their statistics, and what those are. `Sets` in `channel_norm.cu`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Sets {
    batch: usize,
    channels: usize,
    /// Of a run.
    len: usize,
    /// The neighbouring channels in a set, or zero if a set is one channel of the whole batch.
    group: usize,
    eps: f64,
    /// Whether the mean is taken out, as 0 or 1.
    centres: u64,
}

impl Sets {
    /// With a set for each channel.
    pub(crate) fn of(op: &'static str, x: &Tensor, channels: usize, eps: f64) -> Result<Self> {
        dispatch::checked_len(x.shape(), DType::F64)?;
        match x.dims() {
            [batch, given, rest @ ..] if *given == channels && x.dtype().is_float() => Ok(Self {
                batch: *batch,
                channels,
                len: rest.iter().product(),
                group: 0,
                eps,
                centres: 1,
            }),
            _ => Err(Error::argument(
                op,
                format!("expected floats of [batch, {channels}, ...], but got {x:?}"),
            )),
        }
    }

    pub(crate) fn in_groups_of(self, group: usize) -> Self {
        Self { group, ..self }
    }

    pub(crate) fn centring(self, centres: bool) -> Self {
        Self {
            centres: centres.into(),
            ..self
        }
    }

    fn runs(self) -> usize {
        self.batch * self.channels
    }

    /// The runs in a set.
    fn members(self) -> usize {
        if self.group == 0 {
            self.batch
        } else {
            self.group
        }
    }

    fn count(self) -> usize {
        self.runs() / self.members()
    }

    /// The values in a set.
    pub(crate) fn size(self) -> usize {
        self.members() * self.len
    }

    /// A shape for the input, in which a set lies along the first and the last axis.
    fn folded(self) -> (usize, usize, usize) {
        match self.group {
            0 => (self.batch, self.channels, self.len),
            _ => (1, self.count(), self.size()),
        }
    }

    /// The mean and the variance of each set of `x`, which is not empty, in F32 or wider.
    pub(crate) fn statistics(self, x: &Tensor) -> Result<[Tensor; 2]> {
        if !has_kernels(x) {
            return Ok(self.composed_statistics(&widened(&x.detach())?)?);
        }
        let x = &dense(x)?;
        let both = kernel!("statistics", with_narrow_float, statistics(self; x))?;
        Ok(both.map(|values| tensor_from(values, self.count())))
    }

    fn composed_statistics(self, x: &Tensor) -> candle_core::Result<[Tensor; 2]> {
        let x = x.reshape(self.folded())?;
        let mean_of = |x: &Tensor| x.mean(2)?.mean(0);
        let mean = (mean_of(&x)? * self.centres as f64)?;
        let variance = mean_of(&x.broadcast_sub(&mean.unsqueeze(1)?)?.sqr()?)?;
        Ok([mean, variance])
    }
}

pub(crate) struct ChannelNorm {
    pub name: &'static str,
    pub sets: Sets,
    /// As [`Sets::statistics`] has them.
    pub statistics: [Tensor; 2],
    /// Whether they are the input's own, and so pass a gradient on to it.
    pub are_own: bool,
}

impl ChannelNorm {
    /// With the input's own statistics. An empty one has none, and no kernel will look for them.
    pub(crate) fn by_own_statistics(name: &'static str, sets: Sets, x: &Tensor) -> Result<Self> {
        let statistics = if x.elem_count() == 0 {
            [x.detach(), x.detach()]
        } else {
            sets.statistics(x)?
        };
        Ok(Self {
            name,
            sets,
            statistics,
            are_own: true,
        })
    }

    pub(crate) fn apply(
        self,
        x: &Tensor,
        affine: Option<(&Tensor, &Tensor)>,
    ) -> candle_core::Result<Tensor> {
        let inputs = affine.map_or(vec![x], |(weight, bias)| vec![x, weight, bias]);
        dispatch::apply_layer(self, &inputs, x.shape())
    }
}

/// The weight or the bias, as the kernels take it.
fn parameter(inputs: &[&Tensor], index: usize) -> Result<Option<Tensor>> {
    let in_f32 = |given: &&Tensor| dense(&converted(&given.detach(), DType::F32)?);
    inputs.get(index).map(in_f32).transpose()
}

impl Op for ChannelNorm {
    type Saved = ();

    fn name(&self) -> &'static str {
        self.name
    }

    fn forward(&self, inputs: &[&Tensor]) -> Result<(Storage, ())> {
        let (weight, bias, [mean, variance]) = (
            parameter(inputs, 1)?,
            parameter(inputs, 2)?,
            &self.statistics,
        );
        let (x, weight, bias) = (&dense(inputs[0])?, weight.as_ref(), bias.as_ref());
        Ok((
            kernel!(self.name, with_narrow_float, normalise(self.sets; x, mean, variance, weight, bias))?,
            (),
        ))
    }

    fn backward(&self, pass: Backward<()>) -> Result<Gradients> {
        let (weight, [mean, variance], sets) =
            (parameter(pass.inputs, 1)?, &self.statistics, self.sets);
        let (x, grad, weight) = (&dense(pass.inputs[0])?, &dense(pass.grad)?, weight.as_ref());
        let sums = (self.are_own || pass.wanted[1] || pass.wanted[2]).then(|| {
            let [x, mean, variance] = [x, mean, variance].map(Some);
            run_sums(sets, grad, [x, mean, variance])
        });
        let sums = sums.transpose()?;
        let of_x = || {
            let own = sums.as_ref().filter(|_| self.are_own);
            kernel!(self.name, with_narrow_float, backward(sets; x, grad, mean, variance, weight, own))
        };
        let mut gradients = pass.shaped([pass.wanted[0].then(of_x).transpose()?]);
        for (wanted, row) in [(pass.wanted[1], 1), (pass.wanted[2], 0)] {
            let of_parameter = |sums: &Tensor| column_sums(&sums.get(row)?, x.dtype());
            gradients.push(
                sums.as_ref()
                    .filter(|_| wanted)
                    .map(of_parameter)
                    .transpose()?,
            );
        }
        Ok(gradients)
    }
}

impl Layer for ChannelNorm {
    fn composed(&self, inputs: &[Tensor]) -> candle_core::Result<Tensor> {
        let (x, sets) = (&inputs[0], self.sets);
        let [mean, variance] = if self.are_own {
            sets.composed_statistics(x)?
        } else {
            self.statistics.clone()
        };
        let centred = x
            .reshape(sets.folded())?
            .broadcast_sub(&mean.unsqueeze(1)?)?;
        let z = centred.broadcast_div(&(variance + sets.eps)?.sqrt()?.unsqueeze(1)?)?;
        let z = z.reshape((sets.batch, sets.channels, sets.len))?;
        match inputs {
            [_, weight, bias] => z
                .broadcast_mul(&weight.unsqueeze(1)?)?
                .broadcast_add(&bias.unsqueeze(1)?)?,
            _ => z,
        }
        .reshape(x.shape())
    }
}

/// `[2, batch, channels]`: each run's sum of `grad` and, given an input and its statistics, of `grad z`.
fn run_sums(
    sets: Sets,
    grad: &Tensor,
    [x, mean, variance]: [Option<&Tensor>; 3],
) -> Result<Tensor> {
    let sums = kernel!("channel sums", with_narrow_float, run_sums(sets; grad, x, mean, variance))?;
    Ok(tensor_from(sums, (2, sets.batch, sets.channels)))
}

/// The sum over all axes but the second, in F32: the gradient of whatever is added to each channel.
pub(super) fn channel_sums(grad: &Tensor) -> Result<Tensor> {
    let sets = Sets::of("channel sums", grad, grad.dim(1)?, 0.0)?;
    column_sums(
        &run_sums(sets, &dense(grad)?, [None; 3])?.get(0)?,
        grad.dtype(),
    )
}
