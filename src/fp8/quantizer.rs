//! The recipe, and what can be done with it.

use candle_core::Tensor;

use super::cast::{self, Emulate};
use super::codec::EXPONENT;
use super::{ErrorReport, Format, Quantized, Scaling, invalid};

/// How a value between two of the format's is rounded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Rounding {
    /// To the nearer, and on a tie to the even code.
    #[default]
    NearestEven,
    /// To the smaller magnitude.
    TowardZero,
    /// To either, with the probabilities that make the result unbiased.
    Stochastic {
        /// With an element's row-major index, this alone decides its random number. Pass a new
        /// seed at each training step.
        seed: u64,
    },
}

/// What becomes of a value that rounds past the format's largest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Overflow {
    /// The largest value, with the input's sign.
    #[default]
    Saturate,
    /// Infinity in E5M2, and NaN in the other 8-bit formats. The narrower ones have neither, and
    /// saturate.
    NonFinite,
}

/// A recipe for rounding tensors to a narrow format.
///
/// It takes F32, F64, F16 and BF16 tensors in any layout, and works on their own device. The
/// [module's page](super) has an example.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Quantizer {
    pub(super) format: Format,
    pub(super) scaling: Scaling,
    pub(super) rounding: Rounding,
    pub(super) overflow: Overflow,
    pub(super) power_of_two_scales: bool,
}

impl Quantizer {
    /// No scaling, rounding to nearest even, and saturation.
    pub const fn new(format: Format) -> Self {
        Self {
            format,
            scaling: Scaling::None,
            rounding: Rounding::NearestEven,
            overflow: Overflow::Saturate,
            power_of_two_scales: false,
        }
    }

    /// Sets which elements share a scale, and how it is chosen.
    pub const fn scaling(self, scaling: Scaling) -> Self {
        Self { scaling, ..self }
    }

    /// Sets how elements are rounded. Scales are not affected.
    pub const fn rounding(self, rounding: Rounding) -> Self {
        Self { rounding, ..self }
    }

    /// Sets what becomes of values that are too large.
    pub const fn overflow(self, overflow: Overflow) -> Self {
        Self { overflow, ..self }
    }

    /// Rounds `Tensor`, `Row` and `Block` scales down to a power of two, so that scaling itself
    /// adds no error.
    pub const fn power_of_two_scales(self, power_of_two_scales: bool) -> Self {
        Self {
            power_of_two_scales,
            ..self
        }
    }

    /// Checks the recipe before any tensor is at hand. Every method that takes one does so too.
    ///
    /// # Errors
    /// If a fixed scale is not finite and positive, a block is empty, the scaling is not defined
    /// for the format, or power-of-two scales are asked of a scaling that cannot have them.
    pub fn validate(&self) -> crate::Result<()> {
        self.scaling.validate(self.format)?;
        match self.scaling {
            _ if !self.power_of_two_scales => Ok(()),
            Scaling::Fixed(scale) if scale.to_bits() & !EXPONENT != 0 => Err(invalid(format!(
                "power-of-two scales were asked for, but the fixed scale is {scale:?}"
            ))),
            Scaling::Nvfp4 => Err(invalid(
                "NVFP4's scales are E4M3 values; for powers of two, use MX scaling with e2m1",
            )),
            _ => Ok(()),
        }
    }

    /// `x` after a round trip through the format, in its own dtype and shape.
    ///
    /// This has the bits of [`quantize`](Self::quantize) and then
    /// [`dequantize`](Quantized::dequantize), but is one pass. Gradients go straight through.
    ///
    /// # Errors
    /// If the recipe is not [valid](Self::validate), `x` is not a float tensor on the CPU or a
    /// CUDA GPU, or memory runs out.
    pub fn emulate(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        Emulate::new(self, x, x.dims())?.apply(x)
    }

    /// Overwrites `x` with what [`emulate`](Self::emulate) would return. Every view of its
    /// storage sees the change.
    ///
    /// # Errors
    /// As for `emulate`. Also if elements of `x` overlap, as after a broadcast, or if `x` is the
    /// result of a tracked op, whose backward pass may need its values. A `Var` is accepted.
    pub fn emulate_in_place(&self, x: &Tensor) -> candle_core::Result<()> {
        Emulate::new(self, x, x.dims())?.apply_in_place(x)
    }

    /// The codes and scales of `x`, on its device. They carry no gradient.
    ///
    /// # Errors
    /// As for [`emulate`](Self::emulate).
    pub fn quantize(&self, x: &Tensor) -> candle_core::Result<Quantized> {
        Ok(cast::quantize(self, x)?)
    }

    /// The [`packed_codes`](Quantized::packed_codes) and [`scale_inv`](Quantized::scale_inv) of
    /// [`quantize`](Self::quantize), for a product that reads FP4. On a GPU, MXFP4 and NVFP4 of
    /// BF16 are packed as they are rounded.
    ///
    /// # Errors
    /// As for [`emulate`](Self::emulate).
    pub fn quantize_packed(&self, x: &Tensor) -> candle_core::Result<(Tensor, Tensor)> {
        Ok(cast::quantize_packed(self, x)?)
    }

    /// How far [`emulate`](Self::emulate) would move `x`. It stores no rounded tensor, and on a
    /// GPU it waits for the result.
    ///
    /// # Errors
    /// As for `emulate`, and inside a graph capture.
    pub fn error_report(&self, x: &Tensor) -> crate::Result<ErrorReport> {
        Ok(cast::measure(self, x)?.report(x.elem_count()))
    }
}
