//! A cache in which each sequence of a batch is at a position of its own.

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::kv_cache::{self as stock, IndicesAndMask};

use super::Origin;
use crate::nn::refuse_gradients;
use crate::runtime::refuse_in_capture;

/// [`candle_nn::kv_cache::ScatteredKvCache`], which refuses a tensor whose gradient it would drop.
#[derive(Clone, Debug)]
pub struct ScatteredKvCache(stock::ScatteredKvCache, Origin);

impl ScatteredKvCache {
    /// Writes positions where `iam` says, and gives copies of all the keys and values.
    ///
    /// # Errors
    /// If the shapes do not fit, or if `k` or `v` wants a gradient.
    pub fn append(
        &mut self,
        k: &Tensor,
        v: &Tensor,
        iam: &IndicesAndMask,
    ) -> Result<(Tensor, Tensor)> {
        self.1.allows_appending()?;
        refuse_gradients("ScatteredKvCache", [k, v])?;
        // The next step overwrites the cache, but a tracked query's backward pass needs these values.
        let (keys, values) = self.0.append(k, v, iam)?;
        Ok((keys.copy()?, values.copy()?))
    }

    /// All the keys.
    pub fn k(&self) -> &Tensor {
        self.0.k()
    }

    /// All the values.
    pub fn v(&self) -> &Tensor {
        self.0.v()
    }
}

/// Makes each layer's [`ScatteredKvCache`], and keeps the positions that they share.
#[derive(Clone, Debug)]
pub struct ScatteredCacheBuilder(stock::ScatteredCacheBuilder);

impl ScatteredCacheBuilder {
    /// For `batch_size` sequences, of which the last `context` positions are kept.
    pub fn new(batch_size: usize, context: usize, dtype: DType, device: &Device) -> Result<Self> {
        stock::ScatteredCacheBuilder::new(batch_size, context, dtype, device).map(Self)
    }

    /// One layer's cache.
    pub fn make_cache(&self, num_heads: usize, head_dim: usize) -> Result<ScatteredKvCache> {
        Ok(ScatteredKvCache(
            self.0.make_cache(num_heads, head_dim)?,
            Origin::here(),
        ))
    }

    /// How far each sequence has come.
    pub fn positions(&self) -> &[usize] {
        self.0.positions()
    }

    /// Starts every sequence again.
    pub fn reset(&mut self) {
        self.0.reset();
    }

    /// The number of sequences.
    pub fn batch_size(&self) -> usize {
        self.0.batch_size()
    }

    /// Starts one sequence again.
    pub fn reset_batch_index(&mut self, batch_index: usize) {
        self.0.reset_batch_index(batch_index);
    }

    /// Advances the sequences that `batch_mask` picks, and says where their new positions go.
    pub fn indices_and_mask(
        &mut self,
        seq_len: usize,
        batch_mask: &[bool],
    ) -> Result<IndicesAndMask> {
        refuse_in_capture("ScatteredCacheBuilder::indices_and_mask")?;
        self.0.indices_and_mask(seq_len, batch_mask)
    }

    /// Where the caches are.
    pub fn device(&self) -> &Device {
        self.0.device()
    }
}
