//! A front door for code ported from onnx-extended.

use candle_core::{Result, Tensor};

use super::cast::Emulate;
use super::{Format, Quantizer, Scaling};
use crate::dispatch;

/// The rounding modes of [`fpemu`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FpemuMode {
    /// `E4M3_RNE`: E4M3, to nearest even, saturating.
    #[default]
    E4M3Rne,
}

/// The options of [`fpemu`], with the names and defaults of `fpemu_cuda_forward`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FpemuOptions {
    /// The format and its rounding.
    pub mode: FpemuMode,
    /// Whether to overwrite the input, which is then also the result. False by default.
    pub inplace: bool,
    /// Values are multiplied by this before rounding, and scaled back after it. It has no effect
    /// with `block_norm`. 1 by default.
    pub scale: f32,
    /// Whether to flatten the tensor and give each run of `block_size` values its own scale, from
    /// its largest magnitude. False by default.
    pub block_norm: bool,
    /// The length of those runs; the last may be short. 1 by default.
    pub block_size: usize,
}

impl Default for FpemuOptions {
    fn default() -> Self {
        let mode = FpemuMode::default();
        Self {
            mode,
            inplace: false,
            scale: 1.0,
            block_norm: false,
            block_size: 1,
        }
    }
}

/// Rounds `input` as FP8 would, like onnx-extended's `fpemu_cuda_forward`, on the tensor's own
/// device. [`Quantizer`] does the work, and can do more.
///
/// # Errors
/// As for [`Quantizer::emulate`] and [`Quantizer::emulate_in_place`].
pub fn fpemu(input: &Tensor, options: FpemuOptions) -> Result<Tensor> {
    let quantizer = match options.mode {
        FpemuMode::E4M3Rne => Quantizer::new(Format::E4M3),
    };
    let scaling = match options.block_norm {
        true => Scaling::Block {
            rows: 1,
            cols: options.block_size,
        },
        false => Scaling::Fixed(options.scale),
    };
    let len = dispatch::checked_len(input.shape(), input.dtype())?;
    let emulate = Emulate::new(&quantizer.scaling(scaling), input, &[len])?;
    match options.inplace {
        true => emulate.apply_in_place(input).map(|()| input.clone()),
        false => emulate.apply(input),
    }
}
