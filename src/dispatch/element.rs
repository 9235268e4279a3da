//! The Rust types behind candle's dtypes, so that an op is written once for all of them.

use candle_core::WithDType;
use half::{bf16, f16};

#[cfg(feature = "cuda")]
mod bounds {
    use candle_core::cuda::CudaDType;
    use cudarc::driver::{DeviceRepr, ValidAsZeroBits};

    pub trait OnGpu: CudaDType + DeviceRepr + ValidAsZeroBits {}
    impl<T: CudaDType + DeviceRepr + ValidAsZeroBits> OnGpu for T {}
}

#[cfg(not(feature = "cuda"))]
mod bounds {
    pub trait OnGpu {}
    impl<T> OnGpu for T {}
}

/// What a tensor can hold on every device.
pub(crate) trait Element: WithDType + bounds::OnGpu {}
impl<T: WithDType + bounds::OnGpu> Element for T {}

/// F32, F64, F16 or BF16.
///
/// Unlike `half`'s, these conversions have no branches or calls, so loops over them vectorise.
pub(crate) trait Float: Element {
    /// The largest value that an `f32` holds too.
    const LARGEST: f32 = match Self::DTYPE {
        candle_core::DType::F16 => f16::MAX.to_f32_const(),
        candle_core::DType::BF16 => bf16::MAX.to_f32_const(),
        _ => f32::MAX,
    };

    /// To `f32`: exact, except that F64 rounds to nearest even.
    fn widen(self) -> f32;
    /// From `f32`, rounding to nearest even.
    fn narrow(value: f32) -> Self;

    /// The same slice, if this type is `T`.
    #[inline(always)]
    fn as_slice_of<T: Float>(values: &[Self]) -> Option<&[T]> {
        // SAFETY: each of these types has a dtype of its own, so they are the same type.
        (Self::DTYPE == T::DTYPE).then(|| unsafe { &*(std::ptr::from_ref(values) as *const [T]) })
    }
}

impl Float for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        value
    }
}

impl Float for f64 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self as f32
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        value.into()
    }
}

impl Float for bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        let bits = value.to_bits();
        let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
        let kept = if value.is_nan() { 0x7fc0_0000 } else { rounded };
        Self::from_bits((kept >> 16) as u16)
    }
}

/// The difference between the exponent biases of f32 and f16, in f32's exponent field.
const F16_REBIAS: u32 = (127 - 15) << 23;
const F16_SMALLEST_NORMAL: f32 = 1.0 / 16384.0;

impl Float for f16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        let bits = u32::from(self.to_bits());
        let magnitude = bits & 0x7fff;
        let rebias = if magnitude >= 0x7c00 {
            2 * F16_REBIAS
        } else {
            F16_REBIAS
        };
        let normal = (magnitude << 13) + rebias;
        let subnormal = (magnitude as i32 as f32 * (F16_SMALLEST_NORMAL / 1024.0)).to_bits();
        let widened = if magnitude < 0x400 { subnormal } else { normal };
        f32::from_bits(widened | (bits & 0x8000) << 16)
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        let magnitude = value.abs();
        let bits = magnitude.to_bits();
        let normal = ((bits + 0xfff + (bits >> 13 & 1)).wrapping_sub(F16_REBIAS) >> 13).min(0x7c00);
        // Next to 0.5 an f32 has the spacing of f16's subnormals, so the addition rounds to them.
        let subnormal = (magnitude + 0.5).to_bits() - 0.5f32.to_bits();
        let number = if magnitude < F16_SMALLEST_NORMAL {
            subnormal
        } else {
            normal
        };
        let kept = if value.is_nan() { 0x7e00 } else { number };
        Self::from_bits((kept | value.to_bits() >> 16 & 0x8000) as u16)
    }
}

/// Evaluates `$body`, a `Result`, with `$t` naming the type of `$dtype`. Others than those listed
/// are an error that names `$op`.
macro_rules! with_dtype {
    ($dtype:expr, $op:expr, [$($name:ident: $type:ty),+], $t:ident => $body:expr) => {
        match $dtype {
            $(candle_core::DType::$name => {
                type $t = $type;
                $body
            })+
            other => Err($crate::Error::unsupported(
                $op,
                format!("expected one of {}, but got {other:?}", stringify!($($name),+)),
            )
            .into()),
        }
    };
}

/// [`with_dtype`] for F32, F16 and BF16.
macro_rules! with_narrow_float {
    ($dtype:expr, $op:expr, $t:ident => $body:expr) => {
        $crate::dispatch::with_dtype!(
            $dtype, $op, [F32: f32, F16: half::f16, BF16: half::bf16], $t => $body
        )
    };
}

/// [`with_dtype`] for every [`Float`].
macro_rules! with_float {
    ($dtype:expr, $op:expr, $t:ident => $body:expr) => {
        $crate::dispatch::with_dtype!(
            $dtype, $op, [F32: f32, F64: f64, F16: half::f16, BF16: half::bf16], $t => $body
        )
    };
}

/// [`with_dtype`] for every [`Element`].
macro_rules! with_element {
    ($dtype:expr, $op:expr, $t:ident => $body:expr) => {
        $crate::dispatch::with_dtype!(
            $dtype,
            $op,
            [
                U8: u8, U32: u32, I16: i16, I32: i32, I64: i64, F8E4M3: float8::F8E4M3,
                F16: half::f16, BF16: half::bf16, F32: f32, F64: f64
            ],
            $t => $body
        )
    };
}

pub(crate) use {with_dtype, with_element, with_float, with_narrow_float};

#[cfg(test)]
mod tests {
    use super::*;

    fn same(a: f32, b: f32) -> bool {
        a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan()
    }

    #[test]
    fn widening_equals_half_for_every_value() {
        for bits in 0..=u16::MAX {
            assert!(same(
                f16::from_bits(bits).widen(),
                f16::from_bits(bits).to_f32()
            ));
            assert!(same(
                bf16::from_bits(bits).widen(),
                bf16::from_bits(bits).to_f32()
            ));
        }
    }

    #[test]
    fn narrowing_equals_half_around_every_tie() {
        for high in 0..1u32 << 20 {
            for low in [0, 1, 0xfff] {
                let value = f32::from_bits(high << 12 | low);
                assert!(same(
                    f16::narrow(value).to_f32(),
                    f16::from_f32(value).to_f32()
                ));
                assert!(same(
                    bf16::narrow(value).to_f32(),
                    bf16::from_f32(value).to_f32()
                ));
            }
        }
    }
}
