//! Rows of a table by their indices. A row's gradient is the sum over its uses, in their order.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{Shape, Storage, Tensor};

use super::indices;
use crate::dispatch::{self, Backward, Gradients, Layer, Op, kernel};
use crate::error::{Error, Result};
use crate::runtime::Finding;

const OP: &str = Finding::BadIndex.op();

/// The result has the shape of `indices`, and then the table's width.
pub(crate) fn embedding(table: &Tensor, indices: &Tensor) -> candle_core::Result<Tensor> {
    let (op, shape) = Embedding::checked(table, indices)?;
    dispatch::apply_layer(op, &[table, indices], shape)
}

#[derive(Clone, Copy)]
pub(super) struct Embedding {
    rows: usize,
    /// The index that gives zeros.
    pub padding: i64,
}

impl Embedding {
    /// The op, and the shape of its result.
    pub(super) fn checked(table: &Tensor, indices: &Tensor) -> Result<(Self, Shape)> {
        let &[rows, width] = table.dims() else {
            let reason = format!("the table must be [rows, width], but is {:?}", table.dims());
            return Err(Error::argument(OP, reason));
        };
        let padding = indices::padding(OP, indices, rows)?;
        Ok((
            Self { rows, padding },
            indices.shape().clone().extend(&[width]),
        ))
    }

    pub(super) fn check(&self, indices: &[i64]) -> Result<()> {
        let is_bad = |&&index: &&i64| index as u64 >= self.rows as u64 && index != self.padding;
        let bad = indices.iter().find(is_bad);
        bad.map_or(Ok(()), |&index| {
            Err(Finding::BadIndex.error(index, self.rows))
        })
    }
}

impl Op for Embedding {
    type Saved = ();

    fn name(&self) -> &'static str {
        OP
    }

    fn forward(&self, inputs: &[&Tensor]) -> Result<(Storage, ())> {
        let (table, indices) = (inputs[0], inputs[1]);
        Ok((
            kernel!(OP, with_narrow_float, forward(*self; table, indices))?,
            (),
        ))
    }

    fn backward(&self, pass: Backward<()>) -> Result<Gradients> {
        let (grad, indices) = (pass.grad, pass.inputs[1]);
        let grad_table = kernel!(OP, with_narrow_float, backward(*self; grad, indices))?;
        Ok(pass.shaped([Some(grad_table)]))
    }
}

impl Layer for Embedding {
    fn widens(&self, inputs: &[&Tensor]) -> bool {
        inputs.iter().copied().any(dispatch::wants_gradient)
    }

    fn takes_integers(&self) -> bool {
        true
    }

    fn composed(&self, inputs: &[Tensor]) -> candle_core::Result<Tensor> {
        let (table, shape) = (inputs[0].contiguous()?, inputs[1].shape());
        let indices = indices::downloaded(&inputs[1])?;
        self.check(&indices)?;
        let for_candle = |&index: &i64| {
            if index == self.padding {
                u32::MAX
            } else {
                index as u32
            }
        };
        let indices = Tensor::from_iter(indices.iter().map(for_candle), table.device())?;
        table
            .index_select(&indices, 0)?
            .reshape(shape.clone().extend(&[table.dim(1)?]))
    }
}
