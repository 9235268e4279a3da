//! Pooling and upsampling. Each output is the largest, or a weighted sum, of a rectangle of its
//! channel, whose sides and weights are found for each axis alone.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{Storage, Tensor};

use crate::dispatch::{self, Backward, Gradients, Layer, Op, kernel, simd};
use crate::error::{Error, Result};

/// The most that a side or a setting may be, so that no index overflows.
const LIMIT: usize = (1 << 31) - 1;

/// `Method` in `resample.cu`.
#[derive(Clone, Copy, PartialEq)]
#[repr(u64)]
pub(crate) enum Method {
    Largest,
    Mean,
    Nearest,
    Linear,
    /// With the centres of the corner pixels in the same places.
    LinearAligned,
}

/// `Axis` in `resample.cu`. Only pooling has the last three.
#[derive(Clone, Copy)]
#[repr(C)]
struct Axis {
    source: usize,
    target: usize,
    window: usize,
    stride: usize,
    padding: usize,
}

/// The sources of one output along one axis. There is at least one.
#[derive(Clone, Copy)]
struct Span {
    first: usize,
    len: usize,
    /// That of the first, and that of each other.
    weights: [f64; 2],
}

impl Span {
    fn weight(&self, index: usize) -> f64 {
        self.weights[index.min(1)]
    }
}

impl Axis {
    fn span(self, method: Method, index: usize) -> Span {
        let Self {
            source,
            target,
            window,
            stride,
            padding,
        } = self;
        let between = |numerator: usize, denominator: usize| match numerator / denominator {
            first if first + 1 >= source => Span {
                first: source - 1,
                len: 1,
                weights: [1.0; 2],
            },
            first => {
                let share = (numerator % denominator) as f64 / denominator as f64;
                Span {
                    first,
                    len: 2,
                    weights: [1.0 - share, share],
                }
            }
        };
        match method {
            Method::Largest | Method::Mean => {
                let (first, end) = (
                    (index * stride).saturating_sub(padding),
                    source.min(index * stride + window - padding),
                );
                Span {
                    first,
                    len: end - first,
                    weights: [1.0 / window as f64; 2],
                }
            }
            Method::Nearest => {
                // PyTorch picks the pixel in F32.
                let first = (index as f32 * (source as f32 / target as f32)) as usize;
                Span {
                    first: first.min(source - 1),
                    len: 1,
                    weights: [1.0; 2],
                }
            }
            Method::Linear => between(
                (source * (2 * index + 1)).saturating_sub(target),
                2 * target,
            ),
            Method::LinearAligned => between((source - 1) * index, (target - 1).max(1)),
        }
    }
}

/// `Resample` in `resample.cu`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Resample {
    method: Method,
    /// The channels of the whole batch.
    planes: usize,
    axes: [Axis; 2],
}

impl Method {
    fn name(self) -> &'static str {
        match self {
            Self::Largest => "max_pool2d",
            Self::Mean => "avg_pool2d",
            Self::Nearest => "upsample_nearest2d",
            Self::Linear | Self::LinearAligned => "upsample_bilinear2d",
        }
    }

    /// The window, the stride and the padding, each for the height and the width.
    pub(crate) fn pool(
        self,
        x: &Tensor,
        settings: [(usize, usize); 3],
    ) -> candle_core::Result<Tensor> {
        self.apply(x, |axis, source| {
            let [window, stride, padding] = settings.map(|(down, across)| [down, across][axis]);
            if [window, stride].iter().any(|size| !(1..=LIMIT).contains(size)) {
                return Err(format!("the window and the stride must be from 1 to {LIMIT}, but are {window} and {stride}"));
            } else if padding > window / 2 {
                return Err(format!("a padding of {padding} is over half of the window of {window}"));
            }
            let room = (source + 2 * padding).checked_sub(window);
            let room = room.ok_or_else(|| format!("a window of {window} does not fit a side of {source}"))?;
            Ok(Axis { source, target: room / stride + 1, window, stride, padding })
        })
    }

    pub(crate) fn resize(self, x: &Tensor, sides: [usize; 2]) -> candle_core::Result<Tensor> {
        self.apply(x, |axis, source| match sides[axis] {
            target @ 1..=LIMIT => Ok(Axis {
                source,
                target,
                window: 0,
                stride: 0,
                padding: 0,
            }),
            other => Err(format!(
                "each side must become from 1 to {LIMIT}, not {other}"
            )),
        })
    }

    fn apply(
        self,
        x: &Tensor,
        axis: impl Fn(usize, usize) -> Result<Axis, String>,
    ) -> candle_core::Result<Tensor> {
        let refuse = |reason| Error::argument(self.name(), reason);
        let &[batch, channels, height @ 1..=LIMIT, width @ 1..=LIMIT] = x.dims() else {
            Err(refuse(format!(
                "expected [batch, channels, height, width] with sides from 1 to {LIMIT}, but got {:?}",
                x.dims()
            )))?
        };
        let axes = [
            axis(0, height).map_err(refuse)?,
            axis(1, width).map_err(refuse)?,
        ];
        let op = Resample {
            method: self,
            planes: batch.saturating_mul(channels),
            axes,
        };
        dispatch::apply_layer(op, &[x], (batch, channels, axes[0].target, axes[1].target))
    }
}

impl Resample {
    fn spans(&self) -> Result<[Vec<Span>; 2]> {
        let [down, across] = self.axes.map(|axis| {
            simd::collect(axis.target, 1, |start, sink| {
                sink.generate(sink.remaining(), |index| {
                    axis.span(self.method, start + index)
                })
            })
        });
        Ok([down?, across?])
    }

    /// The pixels in a channel of the input, and in one of the output.
    fn areas(&self) -> [usize; 2] {
        let [down, across] = self.axes;
        [down.source * across.source, down.target * across.target]
    }

    /// Along the last axis. A short span repeats its last source, with no weight.
    fn composed_along_rows(&self, x: &Tensor, spans: &[Span]) -> candle_core::Result<Tensor> {
        let (x, device) = (x.contiguous()?, x.device());
        let term = |index: usize| {
            let sources = spans
                .iter()
                .map(|span| (span.first + index.min(span.len - 1)) as u32);
            let picked = x.index_select(&Tensor::from_iter(sources, device)?, 3)?;
            if matches!(self.method, Method::Largest | Method::Nearest) {
                return Ok(picked);
            }
            let weights = spans.iter().map(|span| {
                if index < span.len {
                    span.weight(index)
                } else {
                    0.0
                }
            });
            picked.broadcast_mul(
                &Tensor::from_iter(weights, &candle_core::Device::Cpu)?
                    .to_dtype(x.dtype())?
                    .to_device(device)?,
            )
        };
        let longest = spans.iter().map(|span| span.len).max().unwrap_or(1);
        (1..longest).try_fold(term(0)?, |so_far, index| {
            match (self.method, term(index)?) {
                (Method::Largest, next) => {
                    (next.gt(&so_far)? + next.ne(&next)?)?.where_cond(&next, &so_far)
                }
                (_, next) => so_far + next,
            }
        })
    }
}

impl Op for Resample {
    type Saved = ();

    fn name(&self) -> &'static str {
        self.method.name()
    }

    fn forward(&self, inputs: &[&Tensor]) -> Result<(Storage, ())> {
        let x = inputs[0];
        Ok((
            kernel!(self.name(), with_narrow_float, forward(self; x))?,
            (),
        ))
    }

    fn backward(&self, pass: Backward<()>) -> Result<Gradients> {
        let (grad, x) = (
            pass.grad,
            (self.method == Method::Largest).then_some(pass.inputs[0]),
        );
        Ok(pass.shaped([Some(
            kernel!(self.name(), with_narrow_float, backward(self; grad, x))?,
        )]))
    }
}

impl Layer for Resample {
    fn composed(&self, inputs: &[Tensor]) -> candle_core::Result<Tensor> {
        let [down, across] = self.spans()?;
        let rows = self.composed_along_rows(&inputs[0], &across)?;
        self.composed_along_rows(&rows.t()?, &down)?
            .t()?
            .contiguous()
    }
}
