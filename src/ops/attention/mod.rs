//! Scaled dot-product attention.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
pub(crate) mod few;
mod fused;
mod math;
mod problem;
mod select;

use candle_core::{DType, Result, Tensor};

use crate::dispatch::{Modes, as_recorded, unscoped, wants_gradient, zeros_from};
use crate::env::Process;
use crate::error::Error;
use crate::exec::moved;
use crate::tensor::converted;
use problem::Problem;
use select::Needs;
pub use select::{AttentionBackend, AttentionChoice, select_attention};

const OP: &str = "attention";

/// The settings of [`attention`]. By default every query sees every key.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct AttentionOptions {
    scale: Option<f64>,
    causal: bool,
    window: Option<usize>,
    softcap: Option<f64>,
    mask: Option<Tensor>,
    backend: Option<AttentionBackend>,
}

impl AttentionOptions {
    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    /// What the dot products are multiplied by, in place of `1 / sqrt(head_size)`.
    pub fn scale(self, scale: f64) -> Self {
        let scale = Some(scale);
        Self { scale, ..self }
    }

    /// Hides later positions from each query.
    ///
    /// The queries are the *last* positions of the sequence, as when decoding with a cache: the
    /// last query sees every key. PyTorch's `is_causal` makes them the first.
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// Hides the keys that are `size` or more positions away from a query. A causal query then sees
    /// itself and the `size - 1` before it, as with `sliding_window` in a Hugging Face model.
    ///
    /// The queries are the last positions, as for [`causal`](Self::causal).
    pub fn sliding_window(self, size: impl Into<Option<usize>>) -> Self {
        let window = size.into();
        Self { window, ..self }
    }

    /// Turns each scaled dot product `s` into `cap * tanh(s / cap)`, before any mask is added.
    pub fn softcap(self, cap: impl Into<Option<f64>>) -> Self {
        let softcap = cap.into();
        Self { softcap, ..self }
    }

    /// A mask that broadcasts to `(batch, heads, queries, keys)`, on top of any causal one.
    ///
    /// A U8, U32 or I64 mask is non-zero where a query *may* see a key. A float mask is added to
    /// the scaled scores.
    pub fn mask(self, mask: &Tensor) -> Self {
        let mask = Some(mask.clone());
        Self { mask, ..self }
    }

    /// The backend to use. With `None`, each call chooses as [`select_attention`] does.
    pub fn backend(self, backend: impl Into<Option<AttentionBackend>>) -> Self {
        let backend = backend.into();
        Self { backend, ..self }
    }
}

/// Scaled dot-product attention, `softmax(scale · q kᵀ + mask) v`, with gradients.
///
/// | Tensor | Shape |
/// |---|---|
/// | `q` | `(batch, heads, queries, head_size)` |
/// | `k` | `(batch, kv_heads, keys, head_size)` |
/// | `v` | `(batch, kv_heads, keys, value_size)` |
/// | result | `(batch, heads, queries, value_size)` |
///
/// Each key and value head serves `heads / kv_heads` consecutive query heads. Any layout will do.
/// A query that sees no key gives zeros. Under [`autocast`](crate::autocast) it runs in BF16.
///
/// ```
/// use candle_accelerator::{self as accel, candle_core::DType, nn};
///
/// let _scope = accel::set_device(accel::detect_default_device()?)?;
/// // Three new positions of a sequence of ten, with eight heads sharing two.
/// let q = accel::ones((1, 8, 3, 64), DType::F32)?;
/// let cache = accel::ones((1, 2, 10, 64), DType::F32)?;
/// let y = nn::attention(&q, &cache, &cache, &nn::AttentionOptions::new().causal(true))?;
/// assert_eq!(y.dims(), [1, 8, 3, 64]);
/// # Ok::<(), accel::Error>(())
/// ```
///
/// # Errors
/// If the shapes, dtypes or devices do not agree, the scale is not finite, the window or the cap
/// is not positive, or the backend that
/// was asked for cannot run these inputs.
pub fn attention(q: &Tensor, k: &Tensor, v: &Tensor, options: &AttentionOptions) -> Result<Tensor> {
    let mut problem = Problem::new([q, k, v], options)?;
    let dtype = match q.dtype() {
        given @ (DType::F16 | DType::F32 | DType::F64) => {
            Modes::current().precision.operands(given)
        }
        other => other,
    };
    let needs = Needs {
        head_size: problem.head_size,
        value_size: problem.value_size,
        dtype,
        location: q.device().location(),
        mask_gradient: options.mask.as_ref().is_some_and(wants_gradient),
    };
    let (backend, _) = needs.choose(options.backend, &Process)?;
    if q.elem_count() == 0 || v.elem_count() == 0 {
        return zeros_from(OP, &[q, k, v], problem.output_shape(), q.dtype());
    }
    // Another handle of the same GPU has a stream of its own, with which ours would race.
    let operand = |x: &Tensor| converted(&moved(&as_recorded(x), q.device())?, dtype);
    let operands = [operand(q)?, operand(k)?, operand(v)?];
    if let Some(mask) = &options.mask {
        let bias = problem.bias_from(&as_recorded(mask), dtype)?;
        problem.bias = Some(moved(&bias, q.device())?);
    }
    let _hidden = unscoped();
    let [queries, k, v] = &operands;
    let output = match backend {
        AttentionBackend::Math => math::attend(&problem, queries, k, v),
        AttentionBackend::Fused => Ok(fused::attend(problem, [queries, k, v])?),
    };
    converted(&output?, q.dtype())
}

/// Causal attention for sequences that fill only the start of `k` and `v`. They are not tracked.
pub(crate) fn attend_within(
    inputs: [&Tensor; 3],
    ends: Ends,
    options: &AttentionOptions,
) -> Result<Tensor> {
    if options.mask.is_some() {
        let reason = "a DecodeCache takes no mask: each sequence has a length of its own";
        return Err(Error::argument(OP, reason).into());
    }
    let ([q, k, v], options) = (inputs, options.clone().causal(true));
    let problem = Problem::new(inputs, &options)?;
    match ends {
        _ if q.elem_count() == 0 => zeros_from(OP, &inputs, problem.output_shape(), q.dtype()),
        Ends::AtPositions(positions) => Ok(few::attend(&problem, inputs, Some(positions))?),
        Ends::Known(lengths) => {
            let sequence = |(index, &length)| {
                let filled = |all: &Tensor| all.narrow(0, index, 1)?.narrow(2, 0, length);
                attention(
                    &q.detach().narrow(0, index, 1)?,
                    &filled(k)?,
                    &filled(v)?,
                    &options,
                )
            };
            Tensor::cat(
                &lengths
                    .iter()
                    .enumerate()
                    .map(sequence)
                    .collect::<Result<Vec<_>>>()?,
                0,
            )
        }
    }
}

/// Where each sequence ends.
#[derive(Clone, Copy)]
pub(crate) enum Ends<'a> {
    /// At the last of its few queries, whose positions are on the device.
    AtPositions(&'a Tensor),
    Known(&'a [usize]),
}
