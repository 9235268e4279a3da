//! Caches of keys and values, through which gradients flow.
//!
//! A cache that has been given a tracked tensor keeps its history until it is reset, so reset it
//! between training steps. [`ScatteredKvCache`] and [`DecodeCache`] refuse tracked tensors.
//!
//! Only a [`DecodeCache`] can grow from one replay of a [`Graph`](crate::Graph) to the next. The others
//! refuse the capture.

mod concat;
mod decode;
mod preallocated;
mod rotating;
mod scattered;

pub use candle_nn::kv_cache::{IndicesAndMask, RawInterleavedKvCache, rope_i_inplace};
pub use concat::{ConcatKvCache, InterleavedKvCache};
pub use decode::{DecodeCache, DecodeStep};
pub use preallocated::{Cache, KvCache};
pub use rotating::{RotatingCache, RotatingKvCache};
pub use scattered::{ScatteredCacheBuilder, ScatteredKvCache};

use candle_core::{Result, Tensor};

use crate::dispatch::as_recorded;
use crate::error::Error;
use crate::runtime::{Tape, is_capturing};

/// Where a cache was made, or cloned.
#[derive(Debug)]
struct Origin {
    /// Inside a block that [runs twice](super::recompute()).
    in_block: bool,
    /// Inside a graph's capture. So is one that starts from empty there.
    in_capture: bool,
}

impl Origin {
    fn here() -> Self {
        Self {
            in_block: Tape::is_running(),
            in_capture: is_capturing(),
        }
    }

    /// Both passes would append to a cache from outside, and no gradient would reach what it holds.
    fn allows_appending(&self) -> Result<()> {
        if self.in_block || !Tape::is_running() {
            return Ok(());
        }
        let reason = "the block appends to a cache that outlives it; train without the cache, or clone it in the block";
        Err(Error::unsupported("recompute", reason).into())
    }

    /// For a cache that keeps its length on the host, where no replay would change it.
    fn allows_growing(&mut self, is_empty: bool) -> Result<()> {
        self.allows_appending()?;
        self.in_capture = is_capturing() && (self.in_capture || is_empty);
        if self.in_capture || !is_capturing() {
            return Ok(());
        }
        let reason = "the step appends to a cache that grows, and every replay would write the same position; \
            use a DecodeCache";
        Err(Error::unsupported("Graph::run", reason).into())
    }
}

impl Clone for Origin {
    fn clone(&self) -> Self {
        Self::here()
    }
}

/// `new` after `old` along `dim`, contiguous.
fn joined(old: Option<&Tensor>, new: &Tensor, dim: usize) -> Result<Tensor> {
    let new = as_recorded(new).contiguous()?;
    old.map_or(Ok(new.clone()), |old| {
        Tensor::cat(&[&as_recorded(old).contiguous()?, &new], dim)
    })
}

/// Defines the methods of a pair of caches `k` and `v` that reach each of them.
macro_rules! pair_of {
    ($cache:ident) => {
        /// Empty caches that grow along `dim`.
        pub fn new(dim: usize, max_seq_len: usize) -> Self {
            let [k, v] = [(); 2].map(|()| $cache::new(dim, max_seq_len));
            Self { k, v }
        }

        /// The keys' cache.
        pub fn k_cache(&self) -> &$cache {
            &self.k
        }

        /// The values' cache.
        pub fn v_cache(&self) -> &$cache {
            &self.v
        }

        /// The keys' cache, to change.
        pub fn k_cache_mut(&mut self) -> &mut $cache {
            &mut self.k
        }

        /// The values' cache, to change.
        pub fn v_cache_mut(&mut self) -> &mut $cache {
            &mut self.v
        }

        /// The keys, if any have been appended.
        pub fn k(&self) -> Result<Option<Tensor>> {
            self.k.current_data()
        }

        /// The values, if any have been appended.
        pub fn v(&self) -> Result<Option<Tensor>> {
            self.v.current_data()
        }

        /// How many positions have been appended.
        pub fn current_seq_len(&self) -> usize {
            self.k.current_seq_len()
        }

        /// Forgets every position.
        pub fn reset(&mut self) {
            [&mut self.k, &mut self.v]
                .into_iter()
                .for_each($cache::reset);
        }
    };
}
use pair_of;
