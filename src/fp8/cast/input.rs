//! What differs between the dtypes that the CPU's loops read.

use half::{bf16, f16};

use crate::dispatch::Float;
use crate::fp8::codec::SIGN;

/// A dtype that can be quantised.
pub(super) trait Input: Float {
    /// `self * scale`, in a form that rounds to a narrow format as the product does.
    #[inline(always)]
    fn scaled(self, scale: f32) -> f32 {
        self.widen() * scale
    }

    /// The bits of the largest magnitude, as an `f32`. As integers, these put NaN above every
    /// number.
    fn amax(block: &[Self]) -> u32;

    #[inline(always)]
    fn exact(self) -> f64 {
        self.widen().into()
    }
}

impl Input for f32 {
    #[inline(always)]
    fn amax(block: &[Self]) -> u32 {
        block.iter().fold(0, |max, x| max.max(x.to_bits() & !SIGN))
    }
}

macro_rules! half_input {
    ($($type:ty),+) => {$(
        impl Input for $type {
            /// Compares in 16 bits, of which a vector holds twice as many.
            #[inline(always)]
            fn amax(block: &[Self]) -> u32 {
                let max = block.iter().fold(0, |max, x| max.max(x.to_bits() & 0x7FFF));
                Self::from_bits(max).widen().to_bits()
            }
        }
    )+};
}
half_input!(f16, bf16);

impl Input for f64 {
    /// Rounds to odd: an inexact result gets its last bit set, so it is never taken for a tie.
    #[inline(always)]
    fn scaled(self, scale: f32) -> f32 {
        let product = self * f64::from(scale);
        let nearest = product as f32;
        let truncated = nearest.to_bits() - u32::from(f64::from(nearest).abs() > product.abs());
        f32::from_bits(truncated | u32::from(f64::from(nearest) != product))
    }

    #[inline(always)]
    fn amax(block: &[Self]) -> u32 {
        let max = block.iter().fold(0, |max, x| max.max(x.abs().to_bits()));
        Self::from_bits(max).scaled(1.0).to_bits() & !SIGN
    }

    #[inline(always)]
    fn exact(self) -> f64 {
        self
    }
}
