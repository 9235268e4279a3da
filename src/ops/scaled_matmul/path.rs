//! The two ways to compute a product.

use std::fmt;

/// How a [`ScaledMatmul`](super::ScaledMatmul) is computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MatmulPath {
    /// cuBLASLt multiplies the codes on the FP8 tensor cores. Sizes that it does not take are
    /// padded.
    CublasLt,
    /// Both operands are dequantised to F32 (F64 for an F64 result) and then multiplied.
    Dequantized(Fallback),
}

/// Why a product does not run in FP8.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fallback {
    /// The operands are on the CPU.
    Cpu,
    /// Emulation was asked for.
    Requested,
    /// An operand has no elements.
    Empty,
    /// The GPU's compute capability is below 8.9.
    Capability,
    /// The formats are not E4M3 with E4M3 or E5M2.
    Formats,
    /// The result is F64.
    ResultType,
    /// The scales change along the inner axis other than at multiples of 128, as with MX and NVFP4.
    BlockWidth,
    /// There is more than one scale per operand, which needs capability 9.0 and cuBLAS 12.9.
    ScaleSupport,
    /// cuBLASLt has no algorithm for this product.
    NoAlgorithm,
}

impl fmt::Display for MatmulPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::CublasLt => f.write_str("FP8 on cuBLASLt"),
            Self::Dequantized(reason) => write!(f, "dequantised: {reason}"),
        }
    }
}

impl fmt::Display for Fallback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cpu => "the CPU has no FP8 product",
            Self::Requested => "emulation was asked for",
            Self::Empty => "an operand is empty",
            Self::Capability => "FP8 products need compute capability 8.9",
            Self::Formats => "FP8 products take E4M3 with E4M3 or E5M2",
            Self::ResultType => "FP8 products give F32, BF16 or F16",
            Self::BlockWidth => "FP8 products take blocks whose width is a multiple of 128",
            Self::ScaleSupport => {
                "row and block scales need compute capability 9.0 and cuBLAS 12.9"
            }
            Self::NoAlgorithm => "cuBLASLt has no algorithm for this product",
        })
    }
}
