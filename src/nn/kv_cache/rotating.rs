//! Caches that keep only the latest positions.

use candle_core::{Device, Result, Tensor};
use candle_nn::kv_cache as stock;

use super::{joined, pair_of};
use crate::dispatch::wants_gradient;

/// The last `max_seq_len` positions of a sequence, in a ring.
#[derive(Clone, Debug)]
pub struct RotatingCache {
    /// It always has the positions and the values.
    ring: stock::RotatingCache,
    /// The filled part of the ring once more, with its history, from the first tracked tensor on.
    tracked: Option<Tensor>,
}

impl RotatingCache {
    /// An empty cache whose positions lie along `dim`.
    pub fn new(dim: usize, max_seq_len: usize) -> Self {
        let ring = stock::RotatingCache::new(dim, max_seq_len);
        Self {
            ring,
            tracked: None,
        }
    }

    /// Where in the ring the next position goes.
    pub fn offset(&self) -> usize {
        self.ring.offset()
    }

    /// The axis of the positions.
    pub fn dim(&self) -> usize {
        self.ring.dim()
    }

    /// How many positions have been appended, whether it still holds them or not.
    pub fn current_seq_len(&self) -> usize {
        self.ring.current_seq_len()
    }

    /// The size of the ring.
    pub fn max_seq_len(&self) -> usize {
        self.ring.max_seq_len()
    }

    /// The ring. Once it is tracked, only its filled part.
    pub fn all_data(&self) -> &Option<Tensor> {
        if self.tracked.is_some() {
            &self.tracked
        } else {
            self.ring.all_data()
        }
    }

    /// The filled part of the ring, if anything has been appended.
    pub fn current_data(&self) -> Result<Option<Tensor>> {
        self.tracked
            .clone()
            .map_or_else(|| self.ring.current_data(), |all| Ok(Some(all)))
    }

    /// Forgets every position.
    pub fn reset(&mut self) {
        self.ring.reset();
        self.tracked = None;
    }

    /// Adds positions, and gives the filled part of the ring, or `src` if that fills it alone.
    ///
    /// # Errors
    /// If they differ from the earlier ones on another axis.
    pub fn append(&mut self, src: &Tensor) -> Result<Tensor> {
        if self.tracked.is_none() && !wants_gradient(src) {
            return self.ring.append(src);
        }
        let (dim, size, new) = (self.dim(), self.max_seq_len(), src.dim(self.dim())?);
        let ring = if new >= size {
            src.narrow(dim, new - size, size)?
        } else {
            let filled = self.current_seq_len().min(size);
            let source_of = |place: usize| match (place + size - self.offset()) % size {
                index if index < new => (filled + index) as u32,
                _ => place as u32,
            };
            let sources =
                Tensor::from_iter((0..size.min(filled + new)).map(source_of), src.device())?;
            joined(self.current_data()?.as_ref(), src, dim)?
                .contiguous()?
                .index_select(&sources, dim)?
        };
        self.ring.append(&src.detach())?;
        self.tracked = Some(ring.clone());
        Ok(if new >= size { src.clone() } else { ring })
    }

    /// The position of each entry that [`append`](Self::append) would give for `seq_len` more.
    pub fn positions(&self, seq_len: usize) -> Vec<usize> {
        self.ring.positions(seq_len)
    }

    /// A U8 mask over those entries, which is 1 where one is hidden. A single position needs none.
    pub fn attn_mask(&self, seq_len: usize, device: &Device) -> Result<Option<Tensor>> {
        self.ring.attn_mask(seq_len, device)
    }
}

/// A [`RotatingCache`] for the keys and one for the values.
#[derive(Clone, Debug)]
pub struct RotatingKvCache {
    k: RotatingCache,
    v: RotatingCache,
}

impl RotatingKvCache {
    pair_of!(RotatingCache);

    /// [`RotatingCache::append`] for each.
    ///
    /// # Errors
    /// As that does.
    pub fn append(&mut self, k: &Tensor, v: &Tensor) -> Result<(Tensor, Tensor)> {
        Ok((self.k.append(k)?, self.v.append(v)?))
    }

    /// See [`RotatingCache::offset`].
    pub fn offset(&self) -> usize {
        self.k.offset()
    }

    /// See [`RotatingCache::attn_mask`].
    pub fn attn_mask(&self, seq_len: usize, device: &Device) -> Result<Option<Tensor>> {
        self.k.attn_mask(seq_len, device)
    }

    /// See [`RotatingCache::positions`].
    pub fn positions(&self, seq_len: usize) -> Vec<usize> {
        self.k.positions(seq_len)
    }
}
