//! Scaled dot-product attention.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
pub(crate) mod few;
mod fused;
mod mask;
mod math;
mod problem;
mod room;
mod select;

use candle_core::{DType, Result, Tensor};

use crate::dispatch::{Modes, as_recorded, unscoped, zeros_from};
use crate::env::Process;
use crate::error::Error;
use crate::exec::moved;
use crate::tensor::converted;
use mask::Masks;
use problem::Problem;
pub(crate) use room::ensure_room;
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
    masks: Masks,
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

    /// A float mask, which is added to the scaled scores. Minus infinity hides a key.
    ///
    /// It must broadcast to `(batch, heads, queries, keys)`. Models differ on what 1 means in an
    /// integer mask, so that goes to [`visible_where`](Self::visible_where) or
    /// [`hidden_where`](Self::hidden_where), and is an error here. A key is seen only if all three,
    /// causality and the window allow it.
    pub fn mask(mut self, mask: &Tensor) -> Self {
        self.masks.added = Some(mask.clone());
        self
    }

    /// A U8, U32 or I64 mask that is non-zero where a query *may* see a key, as a tokenizer's
    /// `attention_mask` and PyTorch's boolean masks are. It broadcasts as [`mask`](Self::mask) does.
    pub fn visible_where(mut self, mask: &Tensor) -> Self {
        self.masks.visible = Some(mask.clone());
        self
    }

    /// A U8, U32 or I64 mask that is non-zero where a query may *not* see a key, as the causal masks
    /// of candle-transformers are. It broadcasts as [`mask`](Self::mask) does.
    pub fn hidden_where(mut self, mask: &Tensor) -> Self {
        self.masks.hidden = Some(mask.clone());
        self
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
/// A query that sees no key gives zeros, and a key or value that is hidden from a query may hold
/// anything, even NaN. Under [`autocast`](crate::autocast) it runs in BF16.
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
/// is not positive, a mask has the wrong kind of dtype, the backend that was asked for cannot run
/// these inputs, or memory runs out.
pub fn attention(q: &Tensor, k: &Tensor, v: &Tensor, options: &AttentionOptions) -> Result<Tensor> {
    let problem = Problem::new([q, k, v], options)?;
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
        mask_gradient: options.masks.learned().is_some(),
    };
    needs.ensure_dtype()?;
    if problem.output_shape().elem_count() == 0 || problem.keys == 0 {
        let zeros = |inputs: &[&Tensor]| zeros_from(OP, inputs, problem.output_shape(), q.dtype());
        let output = zeros(&[q, k, v])?;
        return match options.masks.learned() {
            Some(mask) => zeros(&[&output, mask]),
            None => Ok(output),
        };
    }
    if problem.head_size == 0 {
        // Every dot product is zero, as it is for heads of zeros.
        let zeros = |x: &Tensor| {
            let (batch, heads, length, _) = x.dims4()?;
            let shape = (batch, heads, length, problem.value_size);
            zeros_from(OP, &[x], shape.into(), x.dtype())
        };
        return attention(&zeros(q)?, &zeros(k)?, v, options);
    }
    let (backend, _) = needs.choose(options.backend, &Process)?;
    // Another handle of the same GPU has a stream of its own, with which ours would race.
    let operand = |x: &Tensor| converted(&moved(&as_recorded(x), q.device())?, dtype);
    let operands = [operand(q)?, operand(k)?, operand(v)?];
    let masks = options.masks.compact(q.device())?;
    let _hidden = unscoped();
    let output = match backend {
        AttentionBackend::Math => math::attend(&problem, &masks, operands.each_ref())?,
        AttentionBackend::Fused => fused::attend(problem, masks, operands.each_ref())?,
    };
    converted(&output, q.dtype())
}

/// Causal attention for sequences that fill only the start of `k` and `v`. They are not tracked.
pub(crate) fn attend_within(
    inputs: [&Tensor; 3],
    ends: Ends,
    options: &AttentionOptions,
) -> Result<Tensor> {
    if options.masks.all().next().is_some() {
        let reason = "a DecodeCache takes no mask: each sequence has a length of its own";
        return Err(Error::argument(OP, reason).into());
    }
    let ([q, k, v], options) = (inputs, options.clone().causal(true));
    let problem = Problem::new(inputs, &options)?;
    match ends {
        _ if q.elem_count() == 0 => zeros_from(OP, &inputs, problem.output_shape(), q.dtype()),
        Ends::AtPositions(positions) => Ok(few::attend(&problem, inputs, None, Some(positions))?),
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
