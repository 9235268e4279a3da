//! Rounding to a narrow format, and its codes. `kernels/fp8_codec.cuh` is the GPU's twin.
//!
//! Everything here is branch-free `f32` and integer arithmetic, so loops over it vectorise.

use candle_core::DType;

use super::format::{Format, Specials};
use super::quantizer::Overflow;
use crate::dispatch::Float;

pub(super) const SIGN: u32 = 0x8000_0000;
pub(super) const EXPONENT: u32 = 0x7F80_0000;
pub(crate) const MANTISSA_BITS: u32 = 23;

/// A format and an overflow rule, as the constants that the arithmetic needs.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Codec {
    /// How many more mantissa bits an `f32` has.
    shift: u32,
    /// The bits of the smallest normal value. Subnormals share its spacing.
    min_normal: u32,
    pub(super) max: f32,
    /// Where magnitudes are clamped: `max` to saturate, else the value that would follow it.
    limit: f32,
    /// The smallest magnitude whose nearest value is past `max`.
    pub(super) overflows_from: f32,
    /// What the code after `max_code` means: infinity or NaN.
    past_max: f32,
    /// What NaN becomes: itself, or `max` in a format without one.
    nan_value: f32,
    /// Added to every value. `-0.0` changes nothing; `0.0` removes the sign of a zero.
    zero: f32,
    max_code: u32,
    nan_code: u32,
    sign_code: u32,
}

const _: () = assert!(size_of::<Codec>() == 44);

/// A rounded magnitude, held as its sum with a power of two so large that the `f32` values
/// near the sum are spaced as the format's are near the magnitude.
#[derive(Clone, Copy)]
pub(crate) struct Rounded {
    input: f32,
    clamped: f32,
    binade: u32,
    offset: f32,
    sum: f32,
}

impl Codec {
    pub(super) fn new(format: Format, overflow: Overflow) -> Self {
        let spec = format.spec();
        let sign_code = 1 << (format.bits() - 1);
        let (max_code, nan_code) = match spec.specials {
            Specials::Ieee => (sign_code - (1 << spec.mantissa_bits) - 1, sign_code - 1),
            Specials::Nan => (sign_code - 2, sign_code - 1),
            Specials::NanForNegativeZero => (sign_code - 1, sign_code),
            Specials::None => (sign_code - 1, sign_code - 1),
        };
        let shift = MANTISSA_BITS - spec.mantissa_bits;
        let min_normal = (128 - spec.bias) << MANTISSA_BITS;
        let max_bits = (max_code << shift) + min_normal - (1 << MANTISSA_BITS);
        let max = f32::from_bits(max_bits);
        let all_finite = spec.specials == Specials::None;
        let saturates = all_finite || overflow == Overflow::Saturate;
        // The midpoint itself goes to the even code.
        let overflows_from = max_bits + (1 << (shift - 1)) + u32::from(max_code % 2 == 0);
        Self {
            shift,
            min_normal,
            max,
            limit: f32::from_bits(max_bits + (u32::from(!saturates) << shift)),
            overflows_from: f32::from_bits(overflows_from),
            past_max: match spec.specials {
                Specials::Ieee => f32::INFINITY,
                _ => f32::NAN,
            },
            nan_value: if all_finite { max } else { f32::NAN },
            zero: if nan_code == sign_code { 0.0 } else { -0.0 },
            max_code,
            nan_code,
            sign_code,
        }
    }

    /// Whether [`Self::plain_value`] equals [`Self::value`] for every number.
    pub(super) fn is_plain(&self) -> bool {
        self.limit == self.max && self.zero.is_sign_negative()
    }

    /// The format, if the codec [is plain](Self::is_plain). No two such have the same largest value.
    #[cfg(feature = "cuda")]
    pub(super) fn plain_format(&self) -> Option<Format> {
        let is_this = |format: &Format| format.codec().is_plain() && format.max_value() == self.max;
        Format::ALL
            .iter()
            .copied()
            .find(is_this)
            .filter(|_| self.is_plain())
    }

    pub(super) fn has_nan(&self) -> bool {
        self.nan_value.is_nan()
    }

    /// Whether [`scale_back`] is a plain product for every code.
    #[inline(always)]
    pub(crate) fn stays_in_range<T: Float>(&self, inverse: f32) -> bool {
        self.max * inverse.abs() <= T::LARGEST
    }

    /// Rounds to nearest, ties to even: the addition does it.
    #[inline(always)]
    pub(crate) fn nearest(&self, input: f32) -> Rounded {
        let magnitude = input.abs();
        // Unlike `f32::min`, this keeps NaN, and is one instruction.
        let clamped = if magnitude > self.limit {
            self.limit
        } else {
            magnitude
        };
        let binade = (clamped.to_bits() & EXPONENT).max(self.min_normal);
        let offset = f32::from_bits(binade + (self.shift << MANTISSA_BITS));
        Rounded {
            input,
            clamped,
            binade,
            offset,
            sum: clamped + offset,
        }
    }

    /// Rounds away from zero when past `threshold` of the way there, so 1 rounds toward zero.
    #[inline(always)]
    pub(super) fn directed(&self, input: f32, threshold: f32) -> Rounded {
        let mut rounded = self.nearest(input);
        let Rounded {
            clamped,
            binade,
            offset,
            sum,
            ..
        } = rounded;
        let below = sum.to_bits() - u32::from(sum - offset > clamped);
        let excess = clamped - (f32::from_bits(below) - offset);
        let spacing = f32::from_bits(binade - ((MANTISSA_BITS - self.shift) << MANTISSA_BITS));
        rounded.sum = f32::from_bits(below + u32::from(excess > threshold * spacing));
        rounded
    }

    /// The value, for a codec that [`Self::is_plain`]. NaN stays NaN.
    #[inline(always)]
    pub(super) fn plain_value(rounded: Rounded) -> f32 {
        with_sign(rounded.sum - rounded.offset, rounded.input.to_bits() & SIGN)
    }

    /// Equals `decode(code(rounded))`.
    #[inline(always)]
    pub(super) fn value(&self, rounded: Rounded) -> f32 {
        let magnitude = rounded.sum - rounded.offset;
        let magnitude = if magnitude > self.max {
            self.past_max
        } else {
            magnitude
        };
        let value = with_sign(magnitude, rounded.input.to_bits() & SIGN) + self.zero;
        if rounded.input.is_nan() {
            self.nan_value
        } else {
            value
        }
    }

    #[inline(always)]
    pub(crate) fn code(&self, rounded: Rounded) -> u8 {
        let steps = rounded.sum.to_bits().wrapping_sub(rounded.offset.to_bits());
        let magnitude = steps.wrapping_add((rounded.binade - self.min_normal) >> self.shift);
        let has_sign = rounded.input.is_sign_negative() & (magnitude | self.zero.to_bits() != 0);
        let code = magnitude | if has_sign { self.sign_code } else { 0 };
        let code = if rounded.input.is_nan() {
            self.nan_code
        } else {
            code
        };
        // Every code fits. With a plain cast, the compiler would narrow each term separately.
        code.cast_signed().clamp(0, 0xFF) as u8
    }

    /// Bits above the format's width are ignored.
    #[inline(always)]
    pub(crate) fn decode(&self, code: u8) -> f32 {
        let code = u32::from(code);
        let magnitude = code & (self.sign_code - 1);
        // Read with an exponent one too high, a normal is doubled and a subnormal gains the
        // leading one. This avoids subnormal `f32` arithmetic, which is slow on many CPUs.
        let raised = f32::from_bits((magnitude << self.shift) + self.min_normal);
        let (normal, subnormal) = (raised * 0.5, raised - f32::from_bits(self.min_normal));
        let value = if subnormal < normal {
            subnormal
        } else {
            normal
        };
        let value = if magnitude > self.max_code {
            self.past_max
        } else {
            value
        };
        let is_nan = (magnitude > self.max_code + 1) | (code == self.nan_code);
        let value = if is_nan { self.nan_value } else { value };
        with_sign(value, if code & self.sign_code == 0 { 0 } else { SIGN })
    }
}

#[inline(always)]
fn with_sign(magnitude: f32, sign: u32) -> f32 {
    f32::from_bits(magnitude.to_bits() | sign)
}

/// A code's value times its block's inverse scale.
///
/// Rounding can carry a finite value past the largest of `T`, by up to as much again, and it then
/// becomes that largest. In F32's range only half again is possible, and more must stay infinite,
/// since that is how an MX block holds infinity.
#[inline(always)]
pub(crate) fn scale_back<T: Float>(value: f32, inverse: f32) -> T {
    let half_limit = if T::DTYPE == DType::F16 {
        T::LARGEST
    } else {
        0.75 * T::LARGEST
    };
    let (product, is_near) = (value * inverse, (0.5 * value * inverse).abs() < half_limit);
    T::narrow(if is_near & (product.abs() > T::LARGEST) {
        T::LARGEST.copysign(product)
    } else {
        product
    })
}

/// A random word as a threshold for [`Codec::directed`], uniform in [0, 1).
#[inline(always)]
pub(super) fn threshold(word: u32) -> f32 {
    (word >> 8) as i32 as f32 / (1 << 24) as f32
}
