//! Convolutions of one and two dimensions, plain and transposed.
//!
//! Three products join an image, a weight and the maps that it makes of the image, and each gives one
//! of them from the other two. A plain convolution is the one that gives the maps, and a transposed one
//! gives the image. The gradients of either are the other two.

mod composed;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod geometry;

use candle_core::{DType, Shape, Storage, Tensor};

use super::channel_norm::channel_sums;
use crate::dispatch::{
    self, Backward, Gradients, Modes, Op, Precision, as_recorded, kernel, tensor_from, zeros_from,
};
use crate::error::{Error, Result};
use crate::tensor::converted;
use geometry::{Axis, Geometry, Pass, Passes};

/// The most that a stride, a padding, a dilation or a side may be, so that no index overflows.
const LIMIT: usize = (1 << 31) - 1;

/// A layer's settings, which hold for every axis.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub name: &'static str,
    pub axes: usize,
    pub stride: usize,
    pub padding: usize,
    pub dilation: usize,
    pub groups: usize,
    /// Only a transposed convolution has one.
    pub output_padding: Option<usize>,
}

impl Settings {
    pub(crate) fn apply(
        self,
        x: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
    ) -> candle_core::Result<Tensor> {
        let inputs: Vec<_> = [x, weight].into_iter().chain(bias).collect();
        dispatch::ensure_same_dtype(self.name, inputs.iter().copied())?;
        let (geometry, precision) = (
            self.geometry(x.dims(), weight.dims())?,
            Modes::current().precision,
        );
        let op = Convolution {
            settings: self,
            geometry,
            precision,
        };
        let shape = op.output_shape();
        if let Some(bias) = bias.filter(|bias| bias.dims() != &shape.dims()[1..2]) {
            let reason = format!(
                "a bias of {:?} does not fit an output of {shape:?}",
                bias.dims()
            );
            return Err(Error::argument(self.name, reason).into());
        }
        if x.elem_count() == 0 && dispatch::checked_len(&shape, x.dtype())? > 0 {
            let zeros = zeros_from(self.name, &[x, weight], shape, x.dtype())?;
            return composed::with_bias(zeros, bias.map(as_recorded).as_ref());
        }
        if x.dtype() == DType::F16 && precision != Precision::F32 {
            // A product of BF16 has no other result than BF16 or F32.
            let wide = inputs.iter().map(|input| converted(input, DType::F32));
            let wide = wide.collect::<candle_core::Result<Vec<_>>>()?;
            return converted(&self.apply(&wide[0], &wide[1], wide.get(2))?, DType::F16);
        }
        dispatch::apply_layer(op, &inputs, shape)
    }

    /// That which needs no input.
    pub(crate) fn check(&self) -> Result<()> {
        let settings = [
            ("stride", self.stride, 1),
            ("dilation", self.dilation, 1),
            ("groups", self.groups, 1),
            ("padding", self.padding, 0),
            ("output_padding", self.output_padding.unwrap_or(0), 0),
        ];
        match settings
            .into_iter()
            .find(|&(_, value, least)| !(least..=LIMIT).contains(&value))
        {
            Some((name, value, least)) => Err(self.refuse(format!(
                "{name} must be from {least} to {LIMIT}, but is {value}"
            ))),
            None => Ok(()),
        }
    }

    fn refuse(&self, reason: String) -> Error {
        Error::argument(self.name, reason)
    }

    fn geometry(&self, x: &[usize], weight: &[usize]) -> Result<Geometry> {
        self.check()?;
        let misfit = |reason: &str| {
            self.refuse(format!(
                "the input is {x:?} and the weight {weight:?}, but {reason}"
            ))
        };
        if [x.len(), weight.len()] != [self.axes + 2; 2] {
            return Err(misfit(&format!("both must have {} axes", self.axes + 2)));
        }
        let (groups, maps, channels) = (self.groups, weight[0], weight[1]);
        let wanted = if self.output_padding.is_some() {
            maps
        } else {
            channels.saturating_mul(groups)
        };
        if !maps.is_multiple_of(groups) {
            return Err(misfit(&format!(
                "{groups} groups must divide the weight's first axis"
            )));
        } else if x[1] != wanted {
            return Err(misfit(&format!(
                "with {groups} groups the input must have {wanted} channels"
            )));
        }
        let mut axes = [Axis::FLAT; 2];
        for (axis, (&side, &kernel)) in axes[2 - self.axes..]
            .iter_mut()
            .zip(x[2..].iter().zip(&weight[2..]))
        {
            if [side, kernel]
                .iter()
                .any(|size| !(1..=LIMIT).contains(size))
            {
                return Err(misfit(&format!("each side must be from 1 to {LIMIT}")));
            }
            *axis = self
                .axis(side, kernel)
                .ok_or_else(|| misfit("with this padding and dilation no output is left"))?;
        }
        Ok(Geometry {
            batch: x[0],
            groups,
            channels,
            filters: maps / groups,
            axes,
        })
    }

    fn axis(&self, side: usize, kernel: usize) -> Option<Axis> {
        let Self {
            stride,
            padding,
            dilation,
            ..
        } = *self;
        let reach = (kernel - 1) * dilation + 1;
        let (image, windows) = match self.output_padding {
            Some(extra) => (
                ((side - 1) * stride + reach + extra)
                    .checked_sub(2 * padding)
                    .filter(|&image| image > 0)?,
                side,
            ),
            None => (side, (side + 2 * padding).checked_sub(reach)? / stride + 1),
        };
        Some(Axis {
            image,
            windows,
            kernel,
            stride,
            padding,
            dilation,
        })
    }
}

struct Convolution {
    settings: Settings,
    geometry: Geometry,
    precision: Precision,
}

impl Convolution {
    fn is_transposed(&self) -> bool {
        self.settings.output_padding.is_some()
    }

    fn output_shape(&self) -> Shape {
        let Geometry {
            batch,
            groups,
            channels,
            filters,
            axes,
        } = self.geometry;
        let (channels, sides) = match self.is_transposed() {
            true => (channels, axes.map(|axis| axis.image)),
            false => (filters, axes.map(|axis| axis.windows)),
        };
        Shape::from((batch, channels.saturating_mul(groups)))
            .extend(&sides[2 - self.settings.axes..])
    }

    /// The image from the maps, or else the maps from the image, in the weight's dtype.
    fn convolve(
        &self,
        to_image: bool,
        source: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
    ) -> Result<Storage> {
        let passes = self.geometry.passes(to_image);
        let widens = source.dtype() != weight.dtype();
        let bias = bias
            .map(|bias| converted(&bias.detach(), DType::F32))
            .transpose()?;
        let (weight, bias) = (&self.precision.operand(weight)?, bias.as_ref());
        kernel!(self.name(), with_narrow_float, convolve(passes, widens; source, weight, bias))
    }
}

impl Op for Convolution {
    type Saved = ();

    fn name(&self) -> &'static str {
        self.settings.name
    }

    fn forward(&self, inputs: &[&Tensor]) -> Result<(Storage, ())> {
        let (x, bias) = (self.precision.operand(inputs[0])?, inputs.get(2).copied());
        Ok((
            self.convolve(self.is_transposed(), &x, inputs[1], bias)?,
            (),
        ))
    }

    fn backward(&self, pass: Backward<()>) -> Result<Gradients> {
        let (x, weight, grad) = (
            pass.inputs[0],
            pass.inputs[1],
            self.precision.operand(pass.grad)?,
        );
        let of_x = || self.convolve(!self.is_transposed(), &grad, weight, None);
        let of_weight = || -> Result<Tensor> {
            let x = self.precision.operand(x)?;
            let (image, maps) = if self.is_transposed() {
                (&grad, &x)
            } else {
                (&x, &grad)
            };
            let sums = kernel!(self.name(), with_narrow_float, weigh(self.geometry; image, maps))?;
            Ok(converted(
                &tensor_from(sums, weight.shape()),
                weight.dtype(),
            )?)
        };
        let mut gradients = pass.shaped([pass.wanted[0].then(of_x).transpose()?]);
        gradients.push(pass.wanted[1].then(of_weight).transpose()?);
        gradients.push(
            pass.wanted[2]
                .then(|| channel_sums(pass.grad))
                .transpose()?,
        );
        Ok(gradients)
    }
}
