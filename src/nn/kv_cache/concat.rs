//! Caches that make a longer tensor at each step.

use candle_core::{Result, Tensor};

use super::{Origin, joined};

/// Keys and values that grow by concatenation.
#[derive(Clone, Debug)]
pub struct ConcatKvCache {
    dim: usize,
    held: Option<(Tensor, Tensor)>,
    origin: Origin,
}

impl ConcatKvCache {
    /// An empty cache that grows along `dim`.
    pub fn new(dim: usize) -> Self {
        Self {
            dim,
            held: None,
            origin: Origin::here(),
        }
    }

    /// How many positions it holds.
    pub fn current_seq_len(&self) -> usize {
        self.k().and_then(|k| k.dim(self.dim).ok()).unwrap_or(0)
    }

    /// Whether nothing has been appended.
    pub fn is_empty(&self) -> bool {
        self.held.is_none()
    }

    /// The axis along which it grows.
    pub fn dim(&self) -> usize {
        self.dim
    }

    /// Adds positions, and gives all the keys and values.
    ///
    /// # Errors
    /// If they differ from the earlier ones on another axis. The cache is then as it was.
    pub fn append(&mut self, k: &Tensor, v: &Tensor) -> Result<(Tensor, Tensor)> {
        self.origin.allows_growing(self.is_empty())?;
        let all = (
            joined(self.k(), k, self.dim)?,
            joined(self.v(), v, self.dim)?,
        );
        Ok(self.held.insert(all).clone())
    }

    /// Forgets every position.
    pub fn reset(&mut self) {
        self.held = None;
    }

    /// The keys, if any have been appended.
    pub fn k(&self) -> Option<&Tensor> {
        self.held.as_ref().map(|(k, _)| k)
    }

    /// The values, if any have been appended.
    pub fn v(&self) -> Option<&Tensor> {
        self.held.as_ref().map(|(_, v)| v)
    }

    /// The keys, to replace.
    pub fn k_mut(&mut self) -> Option<&mut Tensor> {
        self.held.as_mut().map(|(k, _)| k)
    }

    /// The values, to replace.
    pub fn v_mut(&mut self) -> Option<&mut Tensor> {
        self.held.as_mut().map(|(_, v)| v)
    }

    /// The keys and the values, if any have been appended.
    pub fn into_inner(self) -> Option<(Tensor, Tensor)> {
        self.held
    }
}

/// One sequence as `(length, heads, 2 * head_dim)`, with each key beside its value.
#[derive(Clone, Debug)]
pub struct InterleavedKvCache {
    head_dim: usize,
    held: Option<Tensor>,
    origin: Origin,
}

impl InterleavedKvCache {
    /// An empty cache.
    pub fn new(head_dim: usize) -> Self {
        Self {
            head_dim,
            held: None,
            origin: Origin::here(),
        }
    }

    /// How many positions it holds.
    pub fn current_seq_len(&self) -> usize {
        self.kv().and_then(|all| all.dim(0).ok()).unwrap_or(0)
    }

    /// Whether nothing has been appended.
    pub fn is_empty(&self) -> bool {
        self.held.is_none()
    }

    /// Adds keys and values of `(1, heads, length, head_dim)`, and gives all that it holds.
    ///
    /// # Errors
    /// If they have another shape. The cache is then as it was.
    pub fn append(&mut self, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        self.origin.allows_growing(self.is_empty())?;
        let new = joined(Some(k), v, 3)?.squeeze(0)?.transpose(0, 1)?;
        let all = joined(self.kv(), &new, 0)?;
        Ok(self.held.insert(all).clone())
    }

    /// All that it holds, if anything has been appended.
    pub fn kv(&self) -> Option<&Tensor> {
        self.held.as_ref()
    }

    /// The size of a key.
    pub fn head_dim(&self) -> usize {
        self.head_dim
    }

    /// Forgets every position.
    pub fn reset(&mut self) {
        self.held = None;
    }
}
