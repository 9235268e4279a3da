//! A convolution from candle's ops. Its own convolutions have wrong gradients or none.

use candle_core::{Result, Tensor};

use super::{Convolution, Geometry, Settings};
use crate::dispatch::{Layer, runs_kernels, wants_gradient};
use crate::error::Error;

pub(super) fn with_bias(y: Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let Some(bias) = bias else { return Ok(y) };
    let mut dims = vec![1; y.rank()];
    dims[1] = bias.elem_count();
    y.broadcast_add(&bias.reshape(dims)?)
}

impl Convolution {
    /// Metal's own kernels serve a pass that has no gradient.
    fn is_left_to_candle<'a>(&self, mut inputs: impl Iterator<Item = &'a Tensor>) -> bool {
        inputs.all(|input| !runs_kernels(input.device().location()) && !wants_gradient(input))
    }

    fn candles(&self, x: &Tensor, weight: &Tensor) -> Result<Tensor> {
        let Settings {
            stride,
            padding,
            dilation,
            groups,
            ..
        } = self.settings;
        match (self.settings.axes, self.settings.output_padding) {
            (1, None) => x.conv1d(weight, padding, stride, dilation, groups),
            (_, None) => x.conv2d(weight, padding, stride, dilation, groups),
            (1, Some(extra)) => {
                x.conv_transpose1d(weight, padding, extra, stride, dilation, groups)
            }
            (_, Some(extra)) => x.conv_transpose2d(weight, padding, extra, stride, dilation),
        }
    }

    /// A product with all the windows. The padding is one more pixel, after the image's own.
    fn unfolded(&self, x: &Tensor, weight: &Tensor) -> Result<Tensor> {
        let Geometry {
            batch,
            groups,
            channels,
            filters,
            ..
        } = self.geometry;
        let pass = self.geometry.to_maps();
        let ([down, across], area, places) = (pass.sweeps, pass.source_area(), pass.places());
        let padding = u32::try_from(area).map_err(|_| {
            Error::unsupported(self.settings.name, "the image has over 2^32 pixels")
        })?;
        let pixel = |index: usize| {
            let (tap, place) = (index / places, index % places);
            let y = down.read(place / across.count, tap / across.taps) as usize;
            let x = across.read(place % across.count, tap % across.taps) as usize;
            if y < down.source && x < across.source {
                (y * across.source + x) as u32
            } else {
                padding
            }
        };
        let pixels = Tensor::from_iter((0..pass.taps() * places).map(pixel), x.device())?;
        let weight = weight.reshape((1, groups, filters, pass.terms()))?;
        if self.is_transposed() {
            let windows = weight
                .t()?
                .broadcast_matmul(&x.reshape((batch, groups, filters, places))?)?;
            let planes = batch * groups * channels;
            let zeros = Tensor::zeros((planes, area + 1), x.dtype(), x.device())?;
            zeros
                .index_add(&pixels, &windows.reshape((planes, ()))?, 1)?
                .narrow(1, 0, area)
        } else {
            let padded = x
                .reshape(((), area))?
                .pad_with_zeros(1, 0, 1)?
                .contiguous()?;
            weight.broadcast_matmul(&padded.index_select(&pixels, 1)?.reshape((
                batch,
                groups,
                pass.terms(),
                places,
            ))?)
        }
    }
}

impl Layer for Convolution {
    fn widens(&self, inputs: &[&Tensor]) -> bool {
        !self.is_left_to_candle(inputs.iter().copied())
    }

    fn composed(&self, inputs: &[Tensor]) -> Result<Tensor> {
        let rounded = |x| self.precision.rounded(x)?.contiguous();
        let (x, weight) = (rounded(&inputs[0])?, rounded(&inputs[1])?);
        let y = match self.is_left_to_candle(inputs.iter()) {
            true => self.candles(&x, &weight)?,
            false => self.unfolded(&x, &weight)?.reshape(self.output_shape())?,
        };
        with_bias(y, inputs.get(2))
    }
}
