//! The checked sizes of one call, as both backends take them.

use std::ops::Range;

use candle_core::{DType, Layout, Shape, Tensor};

use super::{AttentionOptions, OP};
use crate::dispatch::{checked_len, ensure_same_location};
use crate::error::{Error, Result};

/// The kernels add two positions in 32 bits.
const MAX_LENGTH: usize = 1 << 29;

pub(super) struct Problem {
    pub batch: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub head_size: usize,
    pub value_size: usize,
    pub scale: f64,
    pub softcap: Option<f64>,
    /// Query `i` sees the keys from `i + trail` to `i + lead`.
    pub trail: isize,
    pub lead: isize,
}

impl Problem {
    /// Checks the masks too.
    pub(super) fn new([q, k, v]: [&Tensor; 3], options: &AttentionOptions) -> Result<Self> {
        ensure_same_location(OP, [q, k, v].into_iter().chain(options.masks.all()))?;
        let refuse = |rule: &str| {
            let [q, k, v] = [q, k, v].map(|x| format!("{:?} {:?}", x.dtype(), x.dims()));
            let reason = format!("{rule}, but q is {q}, k is {k} and v is {v}");
            Err(Error::argument(OP, reason))
        };
        let (&[batch, heads, queries, head_size], &[_, kv_heads, keys, _], &[_, _, _, value_size]) =
            (q.dims(), k.dims(), v.dims())
        else {
            return refuse("the inputs must have the axes (batch, heads, length, head size)");
        };
        if k.dtype() != q.dtype() || v.dtype() != q.dtype() {
            return refuse("the inputs must share a dtype");
        }
        if k.dims() != [batch, kv_heads, keys, head_size] {
            return refuse("k must have the batch and head size of q");
        }
        if v.dims() != [batch, kv_heads, keys, value_size] {
            return refuse("v must have the batch, heads and length of k");
        }
        if !heads.is_multiple_of(kv_heads) {
            return refuse("the heads of q must be a multiple of those of k");
        }
        if heads.max(queries).max(keys) > MAX_LENGTH {
            return refuse("there may be at most 2^29 heads, queries and keys");
        }
        if let Some(scale) = options.scale.filter(|&scale| !(scale as f32).is_finite()) {
            let reason = format!("the scale must be a finite F32, but is {scale:e}");
            return Err(Error::argument(OP, reason));
        }
        let softcap = options
            .softcap
            .filter(|&cap| !(cap > 0.0 && (cap as f32).is_normal()));
        if let Some(cap) = softcap {
            let reason = format!("the cap must be a positive, finite F32, but is {cap:e}");
            return Err(Error::argument(OP, reason));
        }
        if options.window == Some(0) {
            return Err(Error::argument(
                OP,
                "a sliding window must hold at least one key",
            ));
        }
        let own = keys as isize - queries as isize;
        let reach = options
            .window
            .map_or(MAX_LENGTH, |size| (size - 1).min(MAX_LENGTH)) as isize;
        let problem = Self {
            batch,
            heads,
            kv_heads,
            queries,
            keys,
            head_size,
            value_size,
            scale: options.scale.unwrap_or((head_size as f64).sqrt().recip()),
            softcap: options.softcap,
            trail: (own - reach).max(-(queries as isize)),
            lead: (if options.causal { own } else { own + reach }).min(keys as isize),
        };
        for shape in [q.shape(), k.shape(), v.shape(), &problem.output_shape()] {
            checked_len(shape, DType::F64)?;
        }
        options.masks.check(&problem.scores_shape())?;
        Ok(problem)
    }

    pub(super) fn output_shape(&self) -> Shape {
        (self.batch, self.heads, self.queries, self.value_size).into()
    }

    pub(super) fn scores_shape(&self) -> Shape {
        (self.batch, self.heads, self.queries, self.keys).into()
    }

    /// How many query heads share a key and value head.
    pub(super) fn group(&self) -> usize {
        self.heads / self.kv_heads
    }

    /// The fused backend's weights are at most `2^-headroom` until it divides by their total, so that
    /// no sum of weighted values overflows.
    pub(super) fn headroom(&self) -> f32 {
        (self.keys.next_power_of_two().ilog2() + 1) as f32
    }

    /// The keys that some queries see between them. It may be empty.
    pub(super) fn keys_for(&self, queries: Range<usize>) -> Range<usize> {
        self.keys_within(self.keys, queries)
    }

    /// The same, for a sequence that ends after `length` of the keys.
    #[inline(always)]
    pub(super) fn keys_within(&self, length: usize, queries: Range<usize>) -> Range<usize> {
        let unused = (self.keys - length) as isize;
        let key =
            |query: usize, offset: isize| query.saturating_add_signed(offset - unused).min(length);
        key(queries.start, self.trail)..key(queries.end, self.lead)
    }

    /// The queries that see any of some keys.
    pub(super) fn queries_for(&self, keys: Range<usize>) -> Range<usize> {
        let query =
            |key: usize, offset: isize| key.saturating_add_signed(-offset).min(self.queries);
        query(keys.start, self.lead)..query(keys.end, self.trail)
    }

    /// Whether positions alone hide any key from any query.
    pub(super) fn is_banded(&self) -> bool {
        self.keys_for(0..1).end < self.keys
            || self.keys_for(self.queries - 1..self.queries).start > 0
    }
}

/// The strides of a layout of four axes, with zero for an axis of size one so that it broadcasts.
pub(super) fn strides(layout: &Layout) -> [usize; 4] {
    std::array::from_fn(|axis| match layout.dims()[axis] {
        1 => 0,
        _ => layout.stride()[axis],
    })
}
