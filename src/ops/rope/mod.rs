//! Rotary embeddings: each pair of a head's values is turned by its position's angle. The gradient
//! is the output's, turned back.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use candle_core::{D, Storage, Tensor};

use crate::dispatch::{self, Backward, Gradients, Layer, Op, kernel, wants_gradient};
use crate::error::{Error, Result};

const OP: &str = "rope";

#[derive(Clone, Copy)]
pub(crate) struct Rope {
    /// Whether a pair is two neighbours, and not one value from each half.
    pub interleaved: bool,
    /// 2 for `(batch, heads, length, size)`, and 1 for `(batch, length, heads, size)`.
    pub position_axis: usize,
}

impl Rope {
    /// Each table is `(positions, size / 2)` or `(batch, positions, size / 2)`. Any positions
    /// beyond the input's are not read.
    pub(crate) fn apply(
        self,
        x: &Tensor,
        cos: &Tensor,
        sin: &Tensor,
    ) -> candle_core::Result<Tensor> {
        let fits = |table: &Tensor| match (x.dims(), table.dims()) {
            (&[batch, _, _, size], [leading @ .., positions, pairs]) => {
                (leading.is_empty() || leading == [batch])
                    && *positions >= x.dims()[self.position_axis]
                    && 2 * pairs == size
            }
            _ => false,
        };
        if !(fits(cos) && fits(sin)) {
            let reason = format!(
                "the input must have four axes, and each table must be ([batch,] positions, size / 2) \
                 with enough positions, but the input is {:?}, cos is {:?} and sin is {:?}",
                x.dims(),
                cos.dims(),
                sin.dims()
            );
            return Err(Error::argument(OP, reason).into());
        }
        dispatch::apply_layer(self, &[x, cos, sin], x.shape())
    }

    fn turned(self, direction: f32, x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Storage> {
        kernel!(OP, with_narrow_float, rotate((self, direction); x, cos, sin))
    }
}

/// With the sign of the angles.
type Turn = (Rope, f32);

impl Op for Rope {
    type Saved = ();

    fn name(&self) -> &'static str {
        OP
    }

    fn forward(&self, inputs: &[&Tensor]) -> Result<(Storage, ())> {
        Ok((self.turned(1.0, inputs[0], inputs[1], inputs[2])?, ()))
    }

    fn backward(&self, pass: Backward<()>) -> Result<Gradients> {
        let grad_x = self.turned(-1.0, pass.grad, pass.inputs[1], pass.inputs[2])?;
        Ok(pass.shaped([Some(grad_x)]))
    }
}

impl Layer for Rope {
    /// Angles that are being learnt take the composed form.
    fn can_fuse(&self, inputs: &[&Tensor]) -> bool {
        !inputs[1..].iter().copied().any(wants_gradient)
    }

    fn composed(&self, inputs: &[Tensor]) -> candle_core::Result<Tensor> {
        let x = &inputs[0];
        let (batch, outer, inner, size) = x.dims4()?;
        let beside_x = |table: &Tensor| {
            let table = table.narrow(D::Minus2, 0, x.dim(self.position_axis)?)?;
            let table = if table.rank() == 2 {
                table.unsqueeze(0)?
            } else {
                table
            };
            table.unsqueeze(3 - self.position_axis)
        };
        let (cos, sin) = (beside_x(&inputs[1])?, beside_x(&inputs[2])?);
        let (pairs, axis) = match self.interleaved {
            true => (x.reshape((batch, outer, inner, size / 2, 2))?, 4),
            false => (x.reshape((batch, outer, inner, 2, size / 2))?, 3),
        };
        let (a, b) = (pairs.get_on_dim(axis, 0)?, pairs.get_on_dim(axis, 1)?);
        let first = (a.broadcast_mul(&cos)? - b.broadcast_mul(&sin)?)?;
        let second = (a.broadcast_mul(&sin)? + b.broadcast_mul(&cos)?)?;
        Tensor::stack(&[first, second], axis)?.reshape(x.shape())
    }
}
