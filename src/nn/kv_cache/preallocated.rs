//! Caches that write into spare room.

use candle_core::{Result, Tensor};
use candle_nn::kv_cache as stock;

use super::{Origin, joined, pair_of};
use crate::dispatch::wants_gradient;

/// A sequence in a buffer, which grows by `max_seq_len` positions when it is full.
///
/// A gradient cannot pass through a write in place. So from its first tracked tensor on, it grows by
/// concatenation, and has no spare room.
#[derive(Clone, Debug)]
pub struct Cache {
    in_place: stock::Cache,
    tracked: Option<Tensor>,
    origin: Origin,
}

impl Cache {
    /// An empty cache that grows along `dim`.
    pub fn new(dim: usize, max_seq_len: usize) -> Self {
        let in_place = stock::Cache::new(dim, max_seq_len);
        Self {
            in_place,
            tracked: None,
            origin: Origin::here(),
        }
    }

    /// The axis along which it grows.
    pub fn dim(&self) -> usize {
        self.in_place.dim()
    }

    /// How many positions it holds.
    pub fn current_seq_len(&self) -> usize {
        match &self.tracked {
            Some(all) => all.dims()[self.dim()],
            None => self.in_place.current_seq_len(),
        }
    }

    /// How many positions it has room for.
    pub fn max_seq_len(&self) -> usize {
        self.in_place.max_seq_len().max(self.current_seq_len())
    }

    /// The buffer, with any spare room.
    pub fn all_data(&self) -> &Option<Tensor> {
        if self.tracked.is_some() {
            &self.tracked
        } else {
            self.in_place.all_data()
        }
    }

    /// The positions that it holds, if any have been appended.
    pub fn current_data(&self) -> Result<Option<Tensor>> {
        self.tracked
            .clone()
            .map_or_else(|| self.in_place.current_data(), |all| Ok(Some(all)))
    }

    /// Forgets every position.
    pub fn reset(&mut self) {
        self.in_place.reset();
        self.tracked = None;
    }

    /// Adds positions.
    ///
    /// # Errors
    /// If they differ from the earlier ones on another axis.
    pub fn append(&mut self, src: &Tensor) -> Result<()> {
        self.origin.allows_growing(self.all_data().is_none())?;
        src.dim(self.dim())?;
        if self.tracked.is_none() && !wants_gradient(src) {
            return self.in_place.append(&src.contiguous()?);
        }
        self.tracked = Some(joined(self.current_data()?.as_ref(), src, self.dim())?);
        self.in_place.reset();
        Ok(())
    }
}

/// A [`Cache`] for the keys and one for the values.
#[derive(Clone, Debug)]
pub struct KvCache {
    k: Cache,
    v: Cache,
}

impl KvCache {
    pair_of!(Cache);

    /// Adds positions, and gives all the keys and values.
    ///
    /// # Errors
    /// If they differ from the earlier ones on another axis.
    pub fn append(&mut self, k: &Tensor, v: &Tensor) -> Result<(Tensor, Tensor)> {
        let grown = |cache: &mut Cache, new: &Tensor| -> Result<Tensor> {
            cache.append(new)?;
            Ok(cache.current_data()?.unwrap_or_else(|| new.clone()))
        };
        Ok((grown(&mut self.k, k)?, grown(&mut self.v, v)?))
    }
}
