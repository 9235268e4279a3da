//! Every file that we read or write. `docs/fp8.md` describes the layout of quantised tensors.

mod json;
mod metadata;
mod model;
pub(crate) mod peft;
mod read;
mod scales;
mod staged;
mod training_state;
mod write;

use candle_core::{DType, Tensor};

use crate::fp8::Quantized;

pub use model::Fp8Checkpoint;
pub use read::Checkpoint;
pub use staged::save_file;
pub use training_state::TrainingState;
pub use write::save;

/// The most that the safetensors library reads as a header.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// One named entry of a checkpoint.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Stored {
    /// Codes with their scales.
    Quantized(Quantized),
    /// An ordinary tensor.
    Plain(Tensor),
}

impl Stored {
    /// The values in `dtype`, whichever kind this is.
    ///
    /// # Errors
    /// As for [`Quantized::dequantize`] or [`Tensor::to_dtype`].
    pub fn to_tensor(&self, dtype: DType) -> candle_core::Result<Tensor> {
        match self {
            Self::Quantized(quantized) => quantized.dequantize(dtype),
            // candle's direct cast never returns.
            Self::Plain(tensor) if (tensor.dtype(), dtype) == (DType::F8E4M3, DType::F64) => {
                tensor.to_dtype(DType::F32)?.to_dtype(dtype)
            }
            Self::Plain(tensor) => tensor.to_dtype(dtype),
        }
    }
}

impl From<Quantized> for Stored {
    fn from(quantized: Quantized) -> Self {
        Self::Quantized(quantized)
    }
}

impl From<Tensor> for Stored {
    fn from(tensor: Tensor) -> Self {
        Self::Plain(tensor)
    }
}
