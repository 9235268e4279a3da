//! The masks of one call, and the bias that they come to.

use candle_core::{DType, Device, Shape, Tensor};

use super::{OP, ensure_room};
use crate::dispatch::{as_recorded, wants_gradient};
use crate::error::{Error, Result};
use crate::exec::moved;

#[derive(Clone, Debug, Default)]
pub(super) struct Masks {
    pub added: Option<Tensor>,
    pub visible: Option<Tensor>,
    pub hidden: Option<Tensor>,
}

impl Masks {
    pub(super) fn all(&self) -> impl Iterator<Item = &Tensor> {
        self.added.iter().chain(&self.visible).chain(&self.hidden)
    }

    /// The float mask, if it wants a gradient.
    pub(super) fn learned(&self) -> Option<&Tensor> {
        self.added.as_ref().filter(|mask| wants_gradient(mask))
    }

    pub(super) fn check(&self, scores: &Shape) -> Result<()> {
        use DType::*;
        let refuse = |reason: String| Err(Error::argument(OP, reason));
        for mask in self.all() {
            let mut axes = mask.dims().iter().rev().zip(scores.dims().iter().rev());
            if mask.rank() > 4 || axes.any(|(size, full)| size != full && *size != 1) {
                return refuse(format!(
                    "a mask of shape {:?} does not broadcast to (batch, heads, queries, keys) = {scores:?}",
                    mask.dims()
                ));
            }
        }
        if let Some(dtype) = self.added.as_ref().map(Tensor::dtype)
            && !matches!(dtype, F16 | BF16 | F32 | F64)
        {
            return refuse(format!(
                "`mask` is added to the scores, so it must be F16, BF16, F32 or F64, not {dtype:?}; \
                 give an integer mask to `AttentionOptions::visible_where` if 1 means visible, or to \
                 `hidden_where` if 1 means hidden"
            ));
        }
        let methods = [
            ("visible_where", &self.visible),
            ("hidden_where", &self.hidden),
        ];
        for (method, mask) in methods {
            if let Some(dtype) = mask.as_ref().map(Tensor::dtype)
                && !matches!(dtype, U8 | U32 | I64)
            {
                return refuse(format!(
                    "`{method}` takes U8, U32 or I64, not {dtype:?}; give a float mask to `mask`"
                ));
            }
        }
        Ok(())
    }

    /// The same masks on `device`'s handle, with four axes and their broadcasts undone, so that a
    /// padding mask does not grow to the size of the scores.
    pub(super) fn compact(&self, device: &Device) -> Result<Self> {
        let compact = |mask: &Tensor| {
            let mut mask = as_recorded(mask);
            while mask.rank() < 4 {
                mask = mask.unsqueeze(0)?;
            }
            for axis in 0..4 {
                if mask.stride()[axis] == 0 {
                    mask = mask.narrow(axis, 0, 1)?;
                }
            }
            moved(&mask, device)
        };
        // An integer mask has no gradient, but may keep the graph of what it was made from.
        let integers = |mask: &Tensor| compact(&mask.detach());
        Ok(Self {
            added: self.added.as_ref().map(compact).transpose()?,
            visible: self.visible.as_ref().map(integers).transpose()?,
            hidden: self.hidden.as_ref().map(integers).transpose()?,
        })
    }

    /// What [compact](Self::compact) masks add to the scores. It is contiguous, and each of its four
    /// axes has the scores' size or size one.
    pub(super) fn bias(&self, dtype: DType) -> Result<Option<Tensor>> {
        let Some(first) = self.all().next() else {
            return Ok(None);
        };
        let size = |axis| self.all().map(|mask| mask.dims()[axis]).fold(1, usize::max);
        let (shape, device) = (Shape::from_dims(&[0, 1, 2, 3].map(size)), first.device());
        let copies = self.all().count().min(2);
        ensure_room("the mask", &shape, copies * dtype.size_in_bytes(), device)?;

        let mut bias = match &self.added {
            Some(added) if added.dtype() == DType::F64 && dtype != DType::F64 => {
                // A finite entry must not become infinite.
                let is_finite = added.abs()?.lt(f64::INFINITY)?;
                is_finite
                    .where_cond(&added.clamp(f32::MIN, f32::MAX)?, added)?
                    .to_dtype(dtype)?
            }
            Some(added) => added.to_dtype(dtype)?,
            None => Tensor::zeros((), dtype, device)?,
        };
        if let Some(visible) = &self.visible {
            bias = kept_where(visible, &bias.broadcast_as(&shape)?, f32::NEG_INFINITY)?;
        }
        if let Some(hidden) = &self.hidden {
            let bias_of_all = bias.broadcast_as(&shape)?;
            let nothing = filled_like(&bias_of_all, f32::NEG_INFINITY)?;
            bias = (hidden.broadcast_as(&shape)?).where_cond(&nothing, &bias_of_all)?;
        }
        Ok(Some(bias.contiguous()?))
    }
}

/// `values` where `kept`, which broadcasts to them, is non-zero, and `otherwise` elsewhere.
pub(super) fn kept_where(
    kept: &Tensor,
    values: &Tensor,
    otherwise: f32,
) -> candle_core::Result<Tensor> {
    (kept.broadcast_as(values.shape())?).where_cond(values, &filled_like(values, otherwise)?)
}

/// It takes the memory of one element.
fn filled_like(like: &Tensor, value: f32) -> candle_core::Result<Tensor> {
    Tensor::full(value, (), like.device())?
        .to_dtype(like.dtype())?
        .broadcast_as(like.shape())
}
