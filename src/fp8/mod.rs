//! Narrow floats: FP8, FP6 and FP4, with per-tensor, per-row, block, MX and NVFP4 scales.
//!
//! A [`Quantizer`] describes a recipe. [`Quantizer::emulate`] rounds a tensor as that recipe
//! would and keeps its dtype, which is all that a study of accuracy or a quantisation-aware
//! training run needs. [`Quantizer::quantize`] gives the codes and scales themselves, as a
//! [`Quantized`]. Both give the same bits on the CPU and on every GPU.
//!
//! ```
//! use candle_accelerator::candle_core::{DType, Device, Tensor};
//! use candle_accelerator::fp8::{Format, Quantizer, Scaling};
//!
//! let x = Tensor::new(&[[0.3f32, -17.0, 500.0], [0.1, 0.25, 3.5]], &Device::Cpu)?;
//! let e4m3 = Quantizer::new(Format::E4M3);
//! assert_eq!(e4m3.emulate(&x)?.to_vec2::<f32>()?[0], [0.3125, -16.0, 448.0]);
//!
//! let by_row = e4m3.scaling(Scaling::Row).quantize(&x)?;
//! assert_eq!(by_row.scale_inv().dims(), [2, 1]);
//! assert_eq!(by_row.dequantize(DType::F32)?.to_vec2::<f32>()?[1], [0.1015625, 0.25, 3.5]);
//! # Ok::<(), candle_accelerator::candle_core::Error>(())
//! ```

mod cast;
pub(crate) mod codec;
mod dequantize;
mod format;
mod fpemu;
#[cfg(feature = "cuda")]
mod launch;
pub(crate) mod pack;
mod quantized;
mod quantizer;
mod report;
mod scaling;
mod tiling;

pub use crate::checkpoint::{Checkpoint, Stored, save};
pub use crate::ops::scaled_matmul::{Fallback, MatmulPath, ScaledMatmul};
pub use format::Format;
pub use fpemu::{FpemuMode, FpemuOptions, fpemu};
pub use quantized::Quantized;
pub use quantizer::{Overflow, Quantizer, Rounding};
pub use report::ErrorReport;
pub use scaling::{MxScale, Scaling};

fn invalid(reason: impl Into<String>) -> crate::Error {
    crate::Error::argument("fp8", reason)
}
