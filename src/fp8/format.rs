//! The element formats.

use std::fmt;
use std::str::FromStr;

use safetensors::Dtype;

use super::codec::Codec;
use super::quantizer::Overflow;
use crate::Error;

/// A narrow floating-point format, named by its exponent and mantissa bits.
///
/// It prints as, and parses from, its name in lower case: `e4m3`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    /// Eight bits, up to 448, with NaN and no infinity. PyTorch's `float8_e4m3fn`.
    E4M3,
    /// Eight bits, up to 57344, with NaN and infinity. PyTorch's `float8_e5m2`.
    E5M2,
    /// Eight bits, up to 240, with one NaN in place of negative zero.
    E4M3Fnuz,
    /// Eight bits, up to 57344, with one NaN in place of negative zero.
    E5M2Fnuz,
    /// Six bits, up to 7.5, all finite.
    E2M3,
    /// Six bits, up to 28, all finite.
    E3M2,
    /// Four bits, up to 6, all finite.
    E2M1,
}

/// Which codes are not finite numbers.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Specials {
    /// The highest exponent holds infinity and NaN.
    Ieee,
    /// The highest magnitude is NaN.
    Nan,
    NanForNegativeZero,
    None,
}

/// All that the rest of the module knows about a format.
pub(crate) struct Spec {
    name: &'static str,
    exponent_bits: u32,
    pub(super) mantissa_bits: u32,
    pub(super) bias: u32,
    pub(super) specials: Specials,
    /// How a checkpoint stores the codes. PyTorch has no six-bit dtype to read.
    pub(crate) stored_as: Dtype,
}

impl Format {
    /// Every format, the widest first.
    pub const ALL: &[Self] = &[
        Self::E4M3,
        Self::E5M2,
        Self::E4M3Fnuz,
        Self::E5M2Fnuz,
        Self::E2M3,
        Self::E3M2,
        Self::E2M1,
    ];

    pub(crate) const fn spec(self) -> Spec {
        use Specials::{Ieee, Nan, NanForNegativeZero as Fnuz, None};
        let (name, exponent_bits, mantissa_bits, bias, specials, stored_as) = match self {
            Self::E4M3 => ("e4m3", 4, 3, 7, Nan, Dtype::F8_E4M3),
            Self::E5M2 => ("e5m2", 5, 2, 15, Ieee, Dtype::F8_E5M2),
            Self::E4M3Fnuz => ("e4m3fnuz", 4, 3, 8, Fnuz, Dtype::F8_E4M3FNUZ),
            Self::E5M2Fnuz => ("e5m2fnuz", 5, 2, 16, Fnuz, Dtype::F8_E5M2FNUZ),
            Self::E2M3 => ("e2m3", 2, 3, 1, None, Dtype::U8),
            Self::E3M2 => ("e3m2", 3, 2, 3, None, Dtype::U8),
            Self::E2M1 => ("e2m1", 2, 1, 1, None, Dtype::F4),
        };
        Spec {
            name,
            exponent_bits,
            mantissa_bits,
            bias,
            specials,
            stored_as,
        }
    }

    /// The width of a code, sign included: 8, 6 or 4.
    pub const fn bits(self) -> u32 {
        1 + self.spec().exponent_bits + self.spec().mantissa_bits
    }

    /// The largest finite value.
    pub fn max_value(self) -> f32 {
        self.codec().max
    }

    /// Whether a checkpoint has two codes to a byte.
    pub(crate) fn is_packed(self) -> bool {
        self.bits() == 4
    }

    /// The saturating codec, which also serves to decode.
    pub(crate) fn codec(self) -> Codec {
        Codec::new(self, Overflow::Saturate)
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.spec().name)
    }
}

impl FromStr for Format {
    type Err = Error;

    /// Letter case and outer spaces are ignored.
    fn from_str(text: &str) -> Result<Self, Error> {
        let is_named = |format: &Self| format.spec().name.eq_ignore_ascii_case(text.trim());
        Self::ALL.iter().copied().find(is_named).ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|format| format.spec().name).collect();
            super::invalid(format!(
                "{text:?} is not a format; use one of {}",
                names.join(", ")
            ))
        })
    }
}
