//! Conversions between dtypes, and between the typed kinds.

pub(crate) mod cpu;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;

use candle_core::{DType, Storage, Tensor};

use crate::dispatch::{self, Backward, Gradients, Op, as_recorded, kernel, runs_kernels};
use crate::error::Result;

const OP: &str = "cast";

/// What a kind's bytes mean. The order is that of `kernels/cast.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    F32,
    F64,
    F16,
    BF16,
    F8E4M3,
    U8,
    I8,
    I32,
    I64,
    Truth,
}

impl Encoding {
    pub(super) const fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::F64 => DType::F64,
            Self::F16 => DType::F16,
            Self::BF16 => DType::BF16,
            Self::F8E4M3 => DType::F8E4M3,
            Self::U8 | Self::I8 | Self::Truth => DType::U8,
            Self::I32 => DType::I32,
            Self::I64 => DType::I64,
        }
    }

    fn of_narrow_float(dtype: DType) -> Option<Self> {
        let all = [Self::F32, Self::F16, Self::BF16];
        all.into_iter().find(|kind| kind.dtype() == dtype)
    }

    /// Whether candle can sum gradients in it.
    fn has_gradients(self) -> bool {
        matches!(self, Self::F32 | Self::F64 | Self::F16 | Self::BF16)
    }
}

/// `Tensor::to_dtype`, vectorised and on all cores where it can be.
pub(crate) fn converted(tensor: &Tensor, dtype: DType) -> candle_core::Result<Tensor> {
    match [tensor.dtype(), dtype].map(Encoding::of_narrow_float) {
        [Some(from), Some(to)] if runs_kernels(tensor.device().location()) => {
            cast(tensor, from, to)
        }
        _ => as_recorded(tensor).to_dtype(dtype),
    }
}

pub(super) fn cast(tensor: &Tensor, from: Encoding, to: Encoding) -> candle_core::Result<Tensor> {
    let source = match from.has_gradients() && to.has_gradients() {
        _ if from == to => return Ok(tensor.clone()),
        true => tensor.clone(),
        false => tensor.detach(),
    };
    Ok(dispatch::apply(
        Cast { from, to },
        &[&source],
        tensor.shape(),
    )?)
}

struct Cast {
    from: Encoding,
    to: Encoding,
}

impl Op for Cast {
    type Saved = ();

    fn name(&self) -> &'static str {
        OP
    }

    fn forward(&self, inputs: &[&Tensor]) -> Result<(Storage, ())> {
        let source = inputs[0];
        Ok((kernel!(OP, convert(self; source))?, ()))
    }

    fn backward(&self, pass: Backward<()>) -> Result<Gradients> {
        Ok(vec![Some(cast(pass.grad, self.to, self.from)?)])
    }
}
