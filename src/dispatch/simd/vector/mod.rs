//! Sixteen F32 lanes, for loops that need instructions which the compiler does not find by itself.
//!
//! Every instruction set gives the same bits. Code that is generic over [`Vector`] must be
//! `#[inline(always)]` and free of closures, or it is compiled without the instructions.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod portable;

use candle_core::DType;

use super::isa::Isa;
use crate::dispatch::Float;

pub(crate) const LANES: usize = 16;

/// The value of each E2M1 code.
const E2M1: [f32; LANES] = [
    0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0,
];

/// Only [`with_vectors`] names an implementation, so whoever has one may use its instructions.
pub(crate) trait Vector: Copy {
    /// Whether sixteen of them and some operands fit in the registers, and not just four.
    const IS_PLENTIFUL: bool = false;

    fn splat(value: f32) -> Self;
    fn load<T: Float>(values: &[T; LANES]) -> Self;
    fn to_array(self) -> [f32; LANES];
    fn mul(self, other: Self) -> Self;
    fn sub(self, other: Self) -> Self;
    /// `self * factor + addend`, rounded once.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// Adds the upper half to the lower, until one lane is left.
    fn sum(self) -> f32;
    fn rounded_to_f16(self) -> Self;

    /// Reads each code as an F16 with the same sign, whose other bits are the code's, moved up by
    /// `shift`, which is 7 or 8.
    fn from_bytes(codes: &[u8; 2 * LANES], shift: u32) -> [Self; 2];

    /// The E2M1 codes in the low and in the high halves of the bytes, each times its scale and
    /// [rounded](Self::rounded).
    fn from_nibbles<T: Float>(codes: &[u8; LANES], scales: [f32; 2]) -> [Self; 2];

    /// The lanes of both in turn.
    #[inline(always)]
    fn interleave(self, other: Self) -> [Self; 2] {
        let (a, b, mut lanes) = (self.to_array(), other.to_array(), [[0.0; LANES]; 2]);
        for (lane, pair) in lanes
            .as_flattened_mut()
            .as_chunks_mut()
            .0
            .iter_mut()
            .enumerate()
        {
            *pair = [a[lane], b[lane]];
        }
        [Self::load::<f32>(&lanes[0]), Self::load::<f32>(&lanes[1])]
    }

    /// The first values, and zeros if there are too few.
    #[inline(always)]
    fn load_padded<T: Float>(values: &[T]) -> Self {
        if let Some(whole) = values.first_chunk() {
            return Self::load(whole);
        }
        let mut padded = [T::zero(); LANES];
        padded[..values.len()].copy_from_slice(values);
        Self::load(&padded)
    }

    /// To the nearest value of `T`, ties to even. For BF16, magnitudes must be below 2^111.
    #[inline(always)]
    fn rounded<T: Float>(self) -> Self {
        match T::DTYPE {
            DType::F16 => self.rounded_to_f16(),
            DType::BF16 => {
                // Veltkamp's splitting takes three instructions, where integers take five.
                let spread = self.mul(Self::splat(65537.0));
                spread.sub(spread.sub(self))
            }
            _ => self,
        }
    }
}

/// A loop that is generic over the instruction set.
pub(crate) trait VectorWork {
    fn run<V: Vector>(self);
}

/// Runs `work` with the best instruction set of this CPU.
pub(crate) fn with_vectors(work: impl VectorWork) {
    match Isa::current() {
        Isa::Portable => work.run::<portable::Portable>(),
        // SAFETY: `Isa::current` detected each feature that the function enables.
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2 => unsafe { avx2::run(work) },
        // SAFETY: as above.
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512 => unsafe { avx512::run(work) },
    }
}

/// What [`Vector::from_bytes`] keeps of a code that was extended with its sign and then shifted.
#[inline(always)]
fn half_mask(shift: u32) -> i16 {
    i16::MIN | 0x7F << shift
}

#[cfg(test)]
mod tests {
    use std::array::from_fn;

    use half::{bf16, f16};

    use super::*;
    use crate::dispatch::simd::testing::for_each_isa;
    use crate::fp8::Format;

    struct Checks;

    impl VectorWork for Checks {
        #[inline(always)]
        fn run<V: Vector>(self) {
            for (format, shift, factor) in [(Format::E4M3, 7, 256.0), (Format::E5M2, 8, 1.0)] {
                for codes in from_fn::<u8, 256, _>(|code| code as u8).as_chunks().0 {
                    let values = V::from_bytes(codes, shift).map(V::to_array);
                    for (&code, value) in codes.iter().zip(values.as_flattened()) {
                        let exact = format.codec().decode(code);
                        assert!(exact.is_nan() || exact.to_bits() == (value * factor).to_bits());
                    }
                }
            }

            let (codes, scales) = (from_fn(|code| (code | (15 - code) << 4) as u8), [0.3, 7.0]);
            let [low, high] = V::from_nibbles::<f32>(&codes, scales).map(V::to_array);
            for code in 0..LANES {
                let exact = Format::E2M1.codec().decode(code as u8);
                let bits = [low[code], high[15 - code]].map(f32::to_bits);
                assert_eq!(bits, scales.map(|scale| (exact * scale).to_bits()));
            }

            // Each tie of a binade and its neighbours, and the values just below a power of two.
            let near_ties =
                (0..1 << 11).flat_map(|high| [0, 1, 0xfff, 0xffe].map(|low| high << 12 | low));
            let values =
                Vec::from_iter(near_ties.map(|bits: u32| -f32::from_bits(bits | 120 << 23)));
            for values in values.as_chunks::<LANES>().0 {
                let (short, half) = (values.map(bf16::from_f32), values.map(f16::from_f32));
                let vector = V::load(values);
                assert_eq!(vector.rounded::<bf16>().to_array(), short.map(f32::from));
                assert_eq!(vector.rounded::<f16>().to_array(), half.map(f32::from));
                assert_eq!(V::load(&short).to_array(), short.map(f32::from));
                assert_eq!(V::load(&half).to_array(), half.map(f32::from));
                let mixed = vector.interleave(V::splat(1.0)).map(V::to_array);
                assert_eq!(
                    mixed.as_flattened(),
                    values.map(|value| [value, 1.0]).as_flattened()
                );
                assert_eq!(vector.sum(), portable::Portable::load(values).sum());
            }
        }
    }

    #[test]
    fn every_instruction_set_decodes_and_rounds_exactly() {
        for_each_isa(|_| with_vectors(Checks));
    }
}
