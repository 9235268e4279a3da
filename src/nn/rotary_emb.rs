//! Rotary position embeddings.
//!
//! `cos` and `sin` are `(positions, size / 2)` or `(batch, positions, size / 2)`, in the input's
//! dtype, and may have more positions than it. Each function fails if they do not fit.

use candle_core::{Result, Tensor};

use crate::ops::rope::Rope;
// In candle-nn only these have gradients. Here the fast ones do too.
pub use {rope as rope_slow, rope_i as rope_i_slow};

/// Turns `(batch, heads, length, size)`, pairing each value of the first half with one of the second.
pub fn rope(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    Rope {
        interleaved: false,
        position_axis: 2,
    }
    .apply(xs, cos, sin)
}

/// As [`rope`], pairing neighbours.
pub fn rope_i(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    Rope {
        interleaved: true,
        position_axis: 2,
    }
    .apply(xs, cos, sin)
}

/// As [`rope`], for `(batch, length, heads, size)`.
pub fn rope_thd(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    Rope {
        interleaved: false,
        position_axis: 1,
    }
    .apply(xs, cos, sin)
}
