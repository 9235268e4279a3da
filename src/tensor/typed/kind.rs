//! The markers that tell one [`Typed`] tensor from another.

use std::fmt::Debug;

use candle_core::{DType, WithDType};
use float8::F8E4M3;
use half::{bf16, f16};

#[cfg(doc)]
use super::Typed;
use crate::tensor::cast::Encoding;

/// What a [`Typed`] tensor holds. The trait is sealed.
pub trait Kind: sealed::Sealed + Copy + Debug + Send + Sync + 'static {
    /// One element, on the host.
    type Value: Copy + Debug + PartialEq + Send + Sync + sealed::Stored;
    /// The name of its alias, such as `HalfTensor`.
    const NAME: &'static str;
    /// The dtype that stores it.
    const DTYPE: DType = Self::ENCODING.dtype();
}

/// The kinds whose values candle's ops read correctly: all but [`Char`].
pub trait Native: Kind {}

pub(super) mod sealed {
    pub trait Sealed {
        const ENCODING: super::Encoding;
    }

    pub trait Stored {
        type As: super::WithDType;
        fn store(self) -> Self::As;
        fn load(stored: Self::As) -> Self;
    }
}

macro_rules! kinds {
    ($($(#[$doc:meta])* $kind:ident: $value:ty, $encoding:ident $(, $native:ident)?;)+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub enum $kind {}

        impl sealed::Sealed for $kind {
            const ENCODING: Encoding = Encoding::$encoding;
        }

        impl Kind for $kind {
            type Value = $value;
            const NAME: &'static str = concat!(stringify!($kind), "Tensor");
        }

        $(impl $native for $kind {})?
    )+};
}

kinds! {
    /// F32.
    Float: f32, F32, Native;
    /// F64.
    Double: f64, F64, Native;
    /// F16.
    Half: f16, F16, Native;
    /// BF16.
    BFloat16: bf16, BF16, Native;
    /// F8E4M3.
    Float8: F8E4M3, F8E4M3, Native;
    /// U8.
    Byte: u8, U8, Native;
    /// The bits of `i8`, in U8.
    Char: i8, I8;
    /// I32.
    Int: i32, I32, Native;
    /// I64.
    Long: i64, I64, Native;
    /// U8, where all but zero is true.
    Bool: bool, Truth, Native;
}

macro_rules! stored {
    ($($value:ty),+ => $as:ty, $store:expr, $load:expr) => {$(
        impl sealed::Stored for $value {
            type As = $as;

            fn store(self) -> Self::As {
                $store(self)
            }

            fn load(stored: Self::As) -> Self {
                $load(stored)
            }
        }
    )+};
}

stored!(f32, f64, f16, bf16, F8E4M3, u8, i32, i64 => Self, std::convert::identity, std::convert::identity);
stored!(i8 => u8, i8::cast_unsigned, u8::cast_signed);
stored!(bool => u8, u8::from, |byte| byte != 0);
