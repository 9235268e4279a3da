//! Tests that choose the instruction set.

use std::ops::RangeInclusive;

use candle_core::{DType, Device, Result, Tensor};
use rayon::prelude::*;

use crate::dispatch::simd::testing::for_each_isa;
use crate::fp8::codec::{EXPONENT, SIGN};
use crate::fp8::{Format, MxScale, Overflow, Quantizer, Rounding, Scaling};

/// Few enough to stay on this thread, where the choice of instruction set holds, and for the
/// allocator to keep their pages between batches.
const BATCH: usize = 1 << 12;

/// Asserts that the inputs with these bits all give `code`, and its `value`.
fn check_range(
    quantizer: Quantizer,
    bits: RangeInclusive<u32>,
    code: u32,
    value: f32,
) -> Result<()> {
    for first in bits.clone().step_by(BATCH) {
        let len = (bits.end() - first + 1).min(BATCH as u32);
        let x = Tensor::from_iter((0..len).map(|i| f32::from_bits(first + i)), &Device::Cpu)?;
        let codes = quantizer.quantize(&x)?.codes().to_vec1::<u8>()?;
        let values = quantizer.emulate(&x)?.to_vec1::<f32>()?;
        let codes_differ = codes.iter().fold(0, |any, &got| any | got ^ code as u8);
        let values_agree = values.iter().fold(true, |all, got| {
            all & ((got.to_bits() == value.to_bits()) | (got.is_nan() & value.is_nan()))
        });
        assert!(
            codes_differ == 0 && values_agree,
            "{quantizer:?} from {first:#x}"
        );
    }
    Ok(())
}

/// Checks the magnitudes that `part` picks from each range that has one code.
fn check_thresholds(
    format: Format,
    part: impl Fn(u32, u32) -> Vec<RangeInclusive<u32>>,
) -> Result<()> {
    let path = format!("tests/reference/format_{format}.safetensors");
    let file = candle_core::safetensors::load(path, &Device::Cpu)?;
    let table: Vec<f32> = file["decode_bits"]
        .to_vec1()?
        .into_iter()
        .map(f32::from_bits)
        .collect();
    let thresholds = file["f32.threshold_bits"].to_vec1::<u32>()?;
    let (largest, sign_code) = (thresholds.len() as u32 - 1, table.len() as u32 / 2);
    let starts = [&[0], &thresholds[..], &[EXPONENT + 1, SIGN]].concat();
    let (all_finite, unsigned_zero) = (format.bits() < 8, table[sign_code as usize].is_nan());
    let overflows = &[Overflow::Saturate, Overflow::NonFinite][..if all_finite { 1 } else { 2 }];
    for (&overflow, negative) in overflows.iter().flat_map(|rule| [(rule, 0), (rule, 1)]) {
        for (magnitude, range) in (0..).zip(starts.windows(2)) {
            let code = match magnitude {
                0 if unsigned_zero => 0,
                _ if range[0] > EXPONENT => sign_code - u32::from(!unsigned_zero),
                _ if overflow == Overflow::Saturate => {
                    magnitude.min(largest) | (negative * sign_code)
                }
                _ => magnitude | (negative * sign_code),
            };
            for bits in part(
                range[0] | (negative * SIGN),
                (range[1] - 1) | (negative * SIGN),
            ) {
                check_range(
                    Quantizer::new(format).overflow(overflow),
                    bits,
                    code,
                    table[code as usize],
                )?;
            }
        }
    }
    Ok(())
}

#[test]
fn inputs_near_each_threshold_round_to_their_side() {
    let ends = |first, last| vec![first..=first + 40, last - 40..=last];
    for &format in Format::ALL {
        for_each_isa(|_| check_thresholds(format, ends).unwrap());
    }
}

#[test]
#[ignore = "takes minutes even with --release"]
fn every_f32_rounds_to_its_side_of_the_thresholds() {
    Format::ALL.par_iter().for_each(|&format| {
        for_each_isa(|isa| {
            check_thresholds(format, |first, last| vec![first..=last]).unwrap();
            println!("{format}, {isa:?}: all 2^32 inputs agree");
        });
    });
}

#[test]
fn every_instruction_set_gives_the_same_bits() -> Result<()> {
    let x = Tensor::from_iter((0..999).map(|i| (i as f32).tan()), &Device::Cpu)?;
    let scalings = [
        Scaling::Row,
        Scaling::Mx(MxScale::Floor),
        Scaling::Mx(MxScale::Rceil),
        Scaling::Nvfp4,
    ];
    for dtype in [DType::F32, DType::F64, DType::F16, DType::BF16] {
        for rounding in [
            Rounding::NearestEven,
            Rounding::TowardZero,
            Rounding::Stochastic { seed: 1 },
        ] {
            for scaling in scalings {
                let quantizer = Quantizer::new(Format::E2M1)
                    .scaling(scaling)
                    .rounding(rounding);
                let (x, mut results) = (x.to_dtype(dtype)?, Vec::new());
                for_each_isa(|_| {
                    results.push(quantizer.emulate(&x));
                    results.push(
                        quantizer
                            .quantize(&x)
                            .and_then(|codes| codes.dequantize(dtype)),
                    );
                });
                let bits = |y: Result<Tensor>| -> Result<Vec<u64>> {
                    Ok(y?
                        .to_dtype(DType::F64)?
                        .to_vec1()?
                        .into_iter()
                        .map(f64::to_bits)
                        .collect())
                };
                let results = results.into_iter().map(bits).collect::<Result<Vec<_>>>()?;
                assert!(
                    results.iter().all(|result| *result == results[0]),
                    "{quantizer:?}"
                );
            }
        }
    }
    Ok(())
}
