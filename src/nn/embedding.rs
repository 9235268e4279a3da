//! The embedding layer.

use candle_core::{D, Module, Result, Tensor, TensorId};
use candle_nn::VarBuilder;

use super::Linear;
use super::builders::offer::{Offer, asking};
use crate::error::Error;
use crate::exec::holds_tensors;
use crate::ops::linear::Weight;

/// Rows of a table, by U8, U32 or I64 indices of any shape.
///
/// As in candle, the largest value of the indices' type is padding, and gives zeros. Any other index
/// that is out of range is an error. A GPU cannot say so at once: the row is NaN, and this crate's next
/// op, optimiser step or `synchronize` on that GPU fails, once the kernel has run.
#[derive(Clone, Debug)]
pub struct Embedding {
    table: Weight,
    /// That of the tensor that a builder gave, under which it may have left a note for a tied head.
    id: TensorId,
    hidden_size: usize,
}

impl Embedding {
    /// A layer with a table of `[rows, hidden_size]`.
    pub fn new(embeddings: Tensor, hidden_size: usize) -> Self {
        super::builders::note_other_use(&embeddings);
        Self {
            id: embeddings.id(),
            table: Weight::Wide(embeddings),
            hidden_size,
        }
    }

    /// The table. A narrow one is widened, as by [`Linear::weight`].
    pub fn embeddings(&self) -> &Tensor {
        super::linear::wide_or_deferred(&self.table)
    }

    /// A layer without a bias whose weight is this table. It shares the values, or the codes.
    pub fn tied_head(&self) -> Linear {
        Linear::noted(self.id, self.table.clone(), None)
    }

    /// The length of a row.
    pub fn hidden_size(&self) -> usize {
        self.hidden_size
    }
}

holds_tensors!(Embedding { table });

impl Module for Embedding {
    fn forward(&self, indices: &Tensor) -> Result<Tensor> {
        let table = match &self.table {
            Weight::Wide(table) => table,
            Weight::Narrow(table) => return Ok(table.look_up(indices)?),
        };
        if table.dim(D::Minus1)? != self.hidden_size {
            let reason = format!(
                "the table is {:?}, but the hidden size is {}",
                table.dims(),
                self.hidden_size
            );
            return Err(Error::argument("Embedding", reason).into());
        }
        crate::ops::embedding::embedding(table, indices)
    }
}

/// A layer of `vb`'s `weight`, which has `in_size` rows of `out_size`, with candle-nn's initial values.
///
/// # Errors
/// If `vb` cannot give it in this size.
pub fn embedding(in_size: usize, out_size: usize, vb: VarBuilder) -> Result<Embedding> {
    let stock = candle_nn::embedding(in_size, out_size, super::builders::seeded(vb))?;
    Ok(Embedding::new(stock.embeddings().clone(), out_size))
}

/// As [`embedding()`], but a table from [`quantize_weights`](super::quantize_weights) or an
/// [`Fp8Checkpoint`](super::Fp8Checkpoint) stays in its codes. Take a head from
/// [`tied_head`](Embedding::tied_head), since [`embeddings`](Embedding::embeddings) would widen it.
///
/// # Errors
/// If `vb` cannot give it in this size.
pub fn narrow_embedding(in_size: usize, out_size: usize, vb: VarBuilder) -> Result<Embedding> {
    let (mut layer, answer) = asking(|| embedding(in_size, out_size, vb))?;
    answer.ensure_not_stale(layer.embeddings())?;
    if let Some(Offer::Narrow(narrow)) = answer.for_weight(layer.embeddings()) {
        layer.table = Weight::Narrow(narrow);
    }
    Ok(layer)
}
