//! Values at the ends of each dtype's range.

use candle_accelerator::fp8::{Format, MxScale, Quantizer, Rounding, Scaling};
use candle_core::{DType, Device, Tensor};
use half::{bf16, f16};

use super::properties::assert_paths_agree;
use super::{E4M3, MX};
use crate::support::{Result, values};

on_each_device!(
    finite_values_stay_finite,
    a_value_rounded_past_its_dtype_saturates,
    what_is_far_too_large_is_infinite
);

const RCEIL: Scaling = Scaling::Mx(MxScale::Rceil);

fn row(values: &[f32], dtype: DType, device: &Device) -> Result<Tensor> {
    let row = Tensor::from_iter(values.iter().copied().cycle().take(1024), &Device::Cpu)?;
    Ok(row.to_dtype(dtype)?.to_device(device)?)
}

fn finite_values_stay_finite(device: &Device) -> Result<()> {
    for (dtype, max) in [
        (DType::F16, f16::MAX.into()),
        (DType::BF16, bf16::MAX.into()),
        (DType::F32, f32::MAX),
        (DType::F64, f32::MAX),
    ] {
        let near_the_end = [1.0, -1.0, 0.98, -0.95, 0.9, 0.8, -0.7, 0.0].map(|share| share * max);
        for format in [Format::E4M3, Format::E5M2, Format::E2M1] {
            let plain = Quantizer::new(format);
            let fixed = Scaling::Fixed(0.8 * format.max_value() / max);
            let quantizers = [fixed, Scaling::Row, MX, RCEIL, Scaling::Nvfp4]
                .map(|scaling| plain.scaling(scaling))
                .into_iter()
                .chain([plain.scaling(Scaling::Tensor).power_of_two_scales(true)])
                .chain([plain
                    .scaling(RCEIL)
                    .rounding(Rounding::Stochastic { seed: 0 })]);
            for quantizer in quantizers.filter(|quantizer| quantizer.validate().is_ok()) {
                let x = row(&near_the_end, dtype, device)?;
                let rounded = values(&quantizer.emulate(&x)?);
                assert!(
                    rounded.iter().all(|y| y.is_finite()),
                    "{quantizer:?} in {dtype:?}"
                );
                assert_paths_agree(quantizer, &x)?;
            }
        }
    }
    Ok(())
}

fn a_value_rounded_past_its_dtype_saturates(device: &Device) -> Result<()> {
    let x = row(&[-64000.0, 1024.0], DType::F16, device)?;
    for quantizer in [
        E4M3.scaling(RCEIL),
        E4M3.scaling(Scaling::Row).power_of_two_scales(true),
    ] {
        assert_eq!(values(&quantizer.emulate(&x)?)[..2], [-65504.0, 1024.0]);
        assert_eq!(quantizer.error_report(&x)?.saturated, 0.5);
    }
    // The smallest code is nearly twice as much.
    let coarse = Quantizer::new(Format::E2M1).scaling(Scaling::Fixed(4.5e-6));
    assert_eq!(
        values(&coarse.emulate(&row(&[60000.0], DType::F16, device)?)?)[0],
        65504.0
    );
    Ok(())
}

fn what_is_far_too_large_is_infinite(device: &Device) -> Result<()> {
    let codes = E4M3
        .scaling(Scaling::Row)
        .quantize(&row(&[2e5], DType::F32, device)?)?;
    assert_eq!(values(&codes.dequantize(DType::F16)?)[0], f64::INFINITY);
    Ok(())
}
