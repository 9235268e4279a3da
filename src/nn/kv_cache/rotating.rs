//! Caches that keep only the latest positions.

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::kv_cache as stock;

use super::{Origin, pair_of};
use crate::dispatch::as_recorded;

/// The last `max_seq_len` positions of a sequence, in a ring.
///
/// Each step makes a new ring. Overwriting the old one would change keys that the backward pass of an
/// earlier step still needs, even if only its queries are tracked.
#[derive(Clone, Debug)]
pub struct RotatingCache {
    dim: usize,
    /// The filled part.
    ring: Option<Tensor>,
    /// A cache of one byte for each position, which works out the places and the masks.
    places: stock::RotatingCache,
    origin: Origin,
}

impl RotatingCache {
    /// An empty cache whose positions lie along `dim`.
    pub fn new(dim: usize, max_seq_len: usize) -> Self {
        let places = stock::RotatingCache::new(0, max_seq_len);
        Self {
            dim,
            ring: None,
            places,
            origin: Origin::here(),
        }
    }

    /// Where in the ring the next position goes.
    pub fn offset(&self) -> usize {
        self.places.offset()
    }

    /// The axis of the positions.
    pub fn dim(&self) -> usize {
        self.dim
    }

    /// How many positions have been appended, whether it still holds them or not.
    pub fn current_seq_len(&self) -> usize {
        self.places.current_seq_len()
    }

    /// The size of the ring.
    pub fn max_seq_len(&self) -> usize {
        self.places.max_seq_len()
    }

    /// The filled part of the ring: there is no spare room.
    pub fn all_data(&self) -> &Option<Tensor> {
        &self.ring
    }

    /// The filled part of the ring, if anything has been appended.
    pub fn current_data(&self) -> Result<Option<Tensor>> {
        Ok(self.ring.clone())
    }

    /// Forgets every position.
    pub fn reset(&mut self) {
        self.places.reset();
        self.ring = None;
    }

    /// Adds positions, and gives the filled part of the ring, or `src` if that fills it alone.
    ///
    /// # Errors
    /// If they differ from the earlier ones on another axis. The cache is then as it was.
    pub fn append(&mut self, src: &Tensor) -> Result<Tensor> {
        self.origin.allows_growing(self.ring.is_none())?;
        let src = &as_recorded(src);
        let (dim, size, new) = (self.dim, self.max_seq_len(), src.dim(self.dim)?);
        let ring = match &self.ring {
            Some(old) if new == 0 => return Ok(old.clone()),
            Some(old) if new < size => {
                let (offset, filled) = (self.offset(), old.dim(dim)?);
                let fitting = new.min(size - offset);
                let parts = [
                    (src, fitting..new),
                    (old, new - fitting..offset),
                    (src, 0..fitting),
                    (old, offset + fitting..filled),
                ];
                let parts = parts.into_iter().filter(|(_, range)| !range.is_empty());
                let parts = parts
                    .map(|(from, range)| from.narrow(dim, range.start, range.len())?.contiguous());
                Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, dim)?
            }
            _ => src
                .narrow(dim, new.saturating_sub(size), new.min(size))?
                .contiguous()?,
        };
        self.places
            .append(&Tensor::zeros(new, DType::U8, &Device::Cpu)?)?;
        self.ring = Some(ring.clone());
        Ok(if new >= size { src.clone() } else { ring })
    }

    /// The position of each entry that [`append`](Self::append) would give for `seq_len` more.
    pub fn positions(&self, seq_len: usize) -> Vec<usize> {
        self.places.positions(seq_len)
    }

    /// A U8 mask over those entries, which is 1 where one is hidden. A single position needs none.
    pub fn attn_mask(&self, seq_len: usize, device: &Device) -> Result<Option<Tensor>> {
        self.places.attn_mask(seq_len, device)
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
