//! A cache for generating text, whose lengths stay on the device.

use std::cell::Cell;

use candle_core::{DType, Device, Result, Tensor};

use super::Origin;
use crate::dispatch::{self, checked_len};
use crate::error::Error;
use crate::exec::moved;
use crate::nn::{AttentionOptions, refuse_gradients};
use crate::ops::attention::few::{MAX_HEAD_SIZE, MAX_QUERIES};
use crate::ops::attention::{Ends, attend_within};
use crate::ops::kv_cache::{self as op, OP};
use crate::runtime::{Finding, refuse_in_capture};
use crate::tensor::zeros_on;

/// Attention takes no more keys.
const MAX_CAPACITY: usize = 1 << 29;

/// Room for the keys and values of every layer of a model, for a batch of sequences that each have a
/// length of their own.
///
/// Nothing about a step of up to eight tokens depends on the host. So it never waits for a GPU, and one
/// [`Graph`](crate::Graph) replays it at every length. Read each prompt into its
/// [`sequence`](Self::sequence), and then extend the whole batch a token at a time.
///
/// ```
/// use candle_accelerator::nn::{AttentionOptions, kv_cache::DecodeCache};
/// use candle_accelerator::{self as accel, candle_core::DType};
///
/// let device = accel::detect_default_device()?;
/// let _scope = accel::set_device(&device)?;
/// // A model of one layer, with one head of 8.
/// let model = |cache: &mut DecodeCache, batch: usize, tokens: usize| {
///     let x = accel::ones((batch, 1, tokens, 8), DType::F32)?;
///     cache.extend(tokens, |step| step.attend(0, &x, &x, &x, &AttentionOptions::new()))
/// };
///
/// let mut cache = DecodeCache::new(1, [2, 1, 100, 8], DType::F32, &device)?;
/// model(&mut cache.sequence(0)?, 1, 20)?;
/// model(&mut cache.sequence(1)?, 1, 5)?;
/// model(&mut cache, 2, 1)?;
/// assert_eq!(cache.lengths()?, [21, 6]);
/// # Ok::<(), accel::Error>(())
/// ```
#[derive(Debug)]
pub struct DecodeCache {
    layers: Vec<Tensor>,
    lengths: Tensor,
    capacity: usize,
    origin: Origin,
}

impl DecodeCache {
    /// An empty cache. Each layer's keys, and its values, are `[batch, kv_heads, capacity, head_size]`.
    ///
    /// # Errors
    /// If a size is zero, the head size is above 256 or the capacity above 2^29, the dtype is not F32, F16
    /// or BF16, memory runs out, or on Metal.
    pub fn new(layers: usize, dims: [usize; 4], dtype: DType, device: &Device) -> Result<Self> {
        let [
            batch @ (1..),
            heads @ (1..),
            capacity @ 1..=MAX_CAPACITY,
            size @ 1..=MAX_HEAD_SIZE,
        ] = dims
        else {
            let reason = format!(
                "the batch, heads, capacity and head size are {dims:?}, but none may be zero, the capacity \
                 above {MAX_CAPACITY}, or the head size above {MAX_HEAD_SIZE}"
            );
            return Err(Error::argument(OP, reason).into());
        };
        if !dispatch::runs_kernels(device.location()) {
            return Err(dispatch::no_kernel(OP, device).into());
        }
        dispatch::with_narrow_float!(dtype, OP, _T => checked_len(&(layers, 2, batch, heads, capacity, size).into(), dtype))?;
        let layer = |_| zeros_on(device, (batch, 2 * heads, capacity, size).into(), dtype);
        Ok(Self {
            layers: (0..layers).map(layer).collect::<Result<_>>()?,
            lengths: zeros_on(device, batch.into(), DType::U32)?,
            capacity,
            origin: Origin::here(),
        })
    }

    /// The most tokens that a sequence can have.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// How many tokens each sequence has. This waits for a GPU.
    ///
    /// # Errors
    /// Inside a graph capture.
    pub fn lengths(&self) -> Result<Vec<usize>> {
        refuse_in_capture("DecodeCache::lengths")?;
        let lengths = moved(&self.lengths, &Device::Cpu)?.to_vec1::<u32>()?;
        Ok(lengths.into_iter().map(|length| length as usize).collect())
    }

    /// One sequence as a batch of one. It shares this cache's memory and length, so a graph that
    /// holds the cache sees what is done to it.
    ///
    /// # Errors
    /// If the batch has no such sequence.
    pub fn sequence(&self, index: usize) -> Result<Self> {
        let batch = self.lengths.elem_count();
        if index >= batch {
            return Err(
                Error::argument(OP, format!("a batch of {batch} has no sequence {index}")).into(),
            );
        }
        let part = |all: &Tensor| all.narrow(0, index, 1);
        Ok(Self {
            layers: self.layers.iter().map(part).collect::<Result<_>>()?,
            lengths: part(&self.lengths)?,
            capacity: self.capacity,
            origin: Origin { ..self.origin },
        })
    }

    /// Forgets all but the first `length` tokens of each sequence. With zero, the cache is empty again.
    ///
    /// # Errors
    /// If the device fails.
    pub fn truncate(&mut self, length: usize) -> Result<()> {
        let shortened = self.lengths.minimum(length.min(self.capacity) as u32)?;
        self.lengths.slice_set(&shortened, 0, 0)
    }

    /// Adds `tokens` to every sequence. `model` must [attend](DecodeStep::attend) in each layer, and if it
    /// fails, the lengths stay as they were. For more than eight tokens, this waits for a GPU.
    ///
    /// # Errors
    /// That of `model`. Also if it leaves a layer out, `tokens` is zero, or more than eight are captured in
    /// a graph. If a sequence has no room, nothing is written. A GPU cannot say so at once for eight tokens
    /// or fewer: attention gives NaN, and this crate's next call on that GPU fails, once the step has run.
    pub fn extend<R>(
        &mut self,
        tokens: usize,
        model: impl FnOnce(&DecodeStep) -> Result<R>,
    ) -> Result<R> {
        self.origin.allows_appending()?;
        let ends = match tokens {
            0 => return Err(Error::argument(OP, "a step needs at least one token").into()),
            _ if tokens > self.capacity => {
                return Err(Finding::FullCache.error(0, self.capacity).into());
            }
            1..=MAX_QUERIES => None,
            _ => Some(self.ends_after(tokens)?),
        };
        let step = DecodeStep {
            layers: &self.layers,
            positions: op::positions(&self.lengths, tokens, self.capacity)?,
            ends,
            attended: vec![Cell::new(false); self.layers.len()],
        };
        let output = model(&step)?;
        if let Some(layer) = step.attended.iter().position(|attended| !attended.get()) {
            let reason = format!("the step left out layer {layer}, so its keys would be missing");
            return Err(Error::argument(OP, reason).into());
        }
        op::advance(&self.lengths, &step.positions)?;
        Ok(output)
    }

    fn ends_after(&self, tokens: usize) -> Result<Vec<usize>> {
        refuse_in_capture("a DecodeCache's step of more than eight tokens")?;
        let ends = Vec::from_iter(self.lengths()?.into_iter().map(|length| length + tokens));
        match ends.iter().position(|&end| end > self.capacity) {
            Some(full) => Err(Finding::FullCache.error(full as i64, self.capacity).into()),
            None => Ok(ends),
        }
    }
}

/// The tokens that a [`DecodeCache`] is being extended by.
#[derive(Debug)]
pub struct DecodeStep<'a> {
    layers: &'a [Tensor],
    positions: Tensor,
    /// Known only for many tokens.
    ends: Option<Vec<usize>>,
    attended: Vec<Cell<bool>>,
}

impl DecodeStep<'_> {
    /// Each token's place in its sequence, as U32 `[batch, tokens]`. Look rotary tables up with an
    /// [`Embedding`](crate::nn::Embedding): [`rope`](crate::nn::rotary_emb::rope) takes what that gives.
    pub fn positions(&self) -> &Tensor {
        &self.positions
    }

    /// Stores a layer's new keys and values, and gives the [`attention`](crate::nn::attention()) of `q` over
    /// each sequence so far. It is always causal. All are `[batch, heads, tokens, head_size]`, in any layout.
    ///
    /// # Errors
    /// If there is no such layer, a tensor does not fit the cache or wants a gradient, or `options` has a mask.
    pub fn attend(
        &self,
        layer: usize,
        q: &Tensor,
        k: &Tensor,
        v: &Tensor,
        options: &AttentionOptions,
    ) -> Result<Tensor> {
        refuse_gradients(OP, [q, k, v])?;
        let refuse = |reason| Err(Error::argument(OP, reason).into());
        let Some(stored) = self.layers.get(layer) else {
            return refuse(format!(
                "a cache of {} layers has no layer {layer}",
                self.layers.len()
            ));
        };
        let ((batch, both, _, size), tokens) = (stored.dims4()?, self.positions.dim(1)?);
        let (heads, dtype) = (both / 2, stored.dtype());
        let dims = [batch, heads, tokens, size];
        if [k, v]
            .iter()
            .any(|new| new.dims() != dims || new.dtype() != dtype)
            || q.dims().get(2) != Some(&tokens)
        {
            return refuse(format!(
                "k and v must be {dtype:?} {dims:?}, and q must have as many tokens, but q is {q:?}, k is {k:?} and v is {v:?}"
            ));
        }
        op::store(stored, k, v, &self.positions)?;
        let ends = self
            .ends
            .as_deref()
            .map_or(Ends::AtPositions(&self.positions), Ends::Known);
        let output = attend_within(
            [
                q,
                &stored.narrow(1, 0, heads)?,
                &stored.narrow(1, heads, heads)?,
            ],
            ends,
            options,
        )?;
        self.attended[layer].set(true);
        Ok(output)
    }
}
