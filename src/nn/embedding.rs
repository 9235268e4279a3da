//! The embedding layer.

use candle_core::{D, Module, Result, Tensor};
use candle_nn::VarBuilder;

use crate::error::Error;

/// Rows of a table, by U8, U32 or I64 indices of any shape.
///
/// As in candle, the largest value of the indices' type is padding, and gives zeros. Any other index
/// that is out of range is an error. A GPU cannot say so at once: the row is NaN, and this crate's next
/// op, optimiser step or `synchronize` on that GPU fails, once the kernel has run.
#[derive(Clone, Debug)]
pub struct Embedding {
    table: Tensor,
    hidden_size: usize,
}

impl Embedding {
    /// A layer with a table of `[rows, hidden_size]`.
    pub fn new(embeddings: Tensor, hidden_size: usize) -> Self {
        super::builders::note_other_use(&embeddings);
        Self {
            table: embeddings,
            hidden_size,
        }
    }

    /// The table.
    pub fn embeddings(&self) -> &Tensor {
        &self.table
    }

    /// The length of a row.
    pub fn hidden_size(&self) -> usize {
        self.hidden_size
    }
}

impl Module for Embedding {
    fn forward(&self, indices: &Tensor) -> Result<Tensor> {
        if self.table.dim(D::Minus1)? != self.hidden_size {
            let reason = format!(
                "the table is {:?}, but the hidden size is {}",
                self.table.dims(),
                self.hidden_size
            );
            return Err(Error::argument("Embedding", reason).into());
        }
        crate::ops::embedding::embedding(&self.table, indices)
    }
}

/// A layer of `vb`'s `weight`, which has `in_size` rows of `out_size`, with candle-nn's initial values.
///
/// # Errors
/// If `vb` cannot give it in this size.
pub fn embedding(in_size: usize, out_size: usize, vb: VarBuilder) -> Result<Embedding> {
    let stock = candle_nn::embedding(in_size, out_size, vb)?;
    Ok(Embedding::new(stock.embeddings().clone(), out_size))
}
