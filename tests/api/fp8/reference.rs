//! Agreement with the established tools, as `tests/reference/README.md` records them.

use candle_accelerator::fp8::{Format, MxScale, Overflow, Quantized, Quantizer, Scaling};
use candle_core::{DType, Device, Tensor};

use super::{E4M3, decode_table, floats};
use crate::support::{Result, assert_same, reference, values};

on_each_device!(
    unscaled_codes_and_values,
    every_code_decodes,
    amax_scaling_gives_torchaos_training_codes,
    mx_gives_torchaos_codes,
    nvfp4_gives_torchaos_codes,
    power_of_two_scales_are_exact,
);

/// The code behind a NaN carries no information.
#[track_caller]
fn assert_same_codes(got: &Quantized, expected: &Tensor) {
    let decoded = values(&got.dequantize(DType::F32).unwrap());
    assert_eq!(got.codes().dims(), expected.dims());
    for (index, (a, b)) in values(got.codes())
        .into_iter()
        .zip(values(expected))
        .enumerate()
    {
        assert!(
            a == b || decoded[index].is_nan(),
            "code {index} of {got:?}: {a}, not {b}"
        );
    }
}

fn unscaled_codes_and_values(device: &Device) -> Result<()> {
    for &format in Format::ALL {
        let (file, table) = (
            reference(&format!("format_{format}")),
            decode_table(format)?,
        );
        let singles = file["f32.input_bits"]
            .to_vec1()?
            .into_iter()
            .map(f32::from_bits);
        let singles = Tensor::from_iter(singles, device)?;
        for x in [singles, file["f64.input"].to_device(device)?] {
            for (overflow, rule) in [
                (Overflow::Saturate, "saturating"),
                (Overflow::NonFinite, "nonsaturating"),
            ] {
                let quantizer = Quantizer::new(format).overflow(overflow);
                let expected = file[&format!("{}.{rule}", x.dtype().as_str())].to_vec1::<u8>()?;
                let codes = quantizer.quantize(&x)?.codes().to_vec1::<u8>()?;
                for ((input, &got), &expected) in values(&x).iter().zip(&codes).zip(&expected) {
                    let any_nan = input.is_nan() && table[usize::from(got)].is_nan();
                    assert!(
                        got == expected || any_nan,
                        "{quantizer:?} of {input:e}: {got:#x}"
                    );
                }
                let decoded = expected.iter().map(|&code| table[usize::from(code)]);
                let decoded = Tensor::from_iter(decoded, &Device::Cpu)?.to_dtype(x.dtype())?;
                assert_same(&quantizer.emulate(&x)?, &decoded);
            }
        }
    }
    Ok(())
}

fn every_code_decodes(device: &Device) -> Result<()> {
    for &format in Format::ALL {
        let table = decode_table(format)?;
        let largest = table
            .iter()
            .copied()
            .filter(|value| value.is_finite())
            .fold(0.0, f32::max);
        assert_eq!(
            (format.max_value(), 1 << format.bits()),
            (largest, table.len())
        );

        let (codes, one) = (
            Tensor::from_iter(0..=255u8, device)?,
            Tensor::new(&[1f32], device)?,
        );
        let all = Quantized::from_parts(codes, one, format, Scaling::None)?;
        let expected = Tensor::from_iter(table.iter().copied().cycle().take(256), &Device::Cpu)?;
        assert_same(&all.dequantize(DType::F32)?, &expected);
    }
    Ok(())
}

fn amax_scaling_gives_torchaos_training_codes(device: &Device) -> Result<()> {
    let block = |rows| E4M3.scaling(Scaling::Block { rows, cols: 128 });
    let mut cases = vec![
        ("scaled_extreme", "multiply.e4m3.1x128", block(1)),
        ("scaled_128x128", "multiply.e4m3.128x128", block(128)),
    ];
    for file in ["scaled_f32", "scaled_bf16"] {
        cases.extend([
            (file, "multiply.e4m3.tensor", E4M3.scaling(Scaling::Tensor)),
            (
                file,
                "multiply.e5m2.tensor",
                Quantizer::new(Format::E5M2).scaling(Scaling::Tensor),
            ),
            (file, "multiply.e4m3.row", E4M3.scaling(Scaling::Row)),
            (
                file,
                "multiply_pow2.e4m3.row",
                E4M3.scaling(Scaling::Row).power_of_two_scales(true),
            ),
            (file, "multiply.e4m3.1x128", block(1)),
        ]);
    }
    for (file, scheme, quantizer) in cases {
        let file = reference(file);
        let (codes, scale) = (
            &file[&format!("{scheme}.codes")],
            &file[&format!("{scheme}.scale")],
        );
        let x = file["input"].to_device(device)?;
        let quantized = quantizer.quantize(&x)?;
        assert_same_codes(&quantized, codes);

        // torchao's scale for an infinite amax is zero, and its values are NaN.
        let inverse = |scale: f32| if scale == 0.0 { f32::NAN } else { 1.0 / scale };
        let scale_inv: Vec<f32> = floats(scale).into_iter().map(inverse).collect();
        assert_same(
            quantized.scale_inv(),
            &Tensor::from_slice(&scale_inv, scale.shape(), device)?,
        );

        let (table, cols) = (decode_table(quantized.format())?, x.dim(1)?);
        let (block_rows, block_cols) = quantized.block();
        let expected = values(codes).into_iter().enumerate().map(|(index, code)| {
            let block = index / cols / block_rows * (cols / block_cols) + index % cols / block_cols;
            table[code as usize] * scale_inv[block]
        });
        let expected = Tensor::from_iter(expected, &Device::Cpu)?.reshape(x.shape())?;
        assert_same(&quantizer.emulate(&x)?, &expected.to_dtype(x.dtype())?);
    }
    Ok(())
}

fn e8m0(codes: &Tensor) -> Result<Tensor> {
    let table = reference("format_e8m0")["decode_bits"].to_vec1::<u32>()?;
    let scales = values(codes)
        .into_iter()
        .map(|code| f32::from_bits(table[code as usize]));
    Ok(Tensor::from_iter(scales, &Device::Cpu)?.reshape(codes.shape())?)
}

fn mx_gives_torchaos_codes(device: &Device) -> Result<()> {
    for (file, family) in [
        ("scaled_f32", "mx"),
        ("scaled_bf16", "mx"),
        ("scaled_extreme", "mx_consistent"),
    ] {
        let file = reference(file);
        let x = file["input"].to_device(device)?;
        for format in [
            Format::E4M3,
            Format::E5M2,
            Format::E2M3,
            Format::E3M2,
            Format::E2M1,
        ] {
            for (rule, name) in [(MxScale::Floor, "floor"), (MxScale::Rceil, "rceil")] {
                let expected = |key| &file[&format!("{family}.{format}.{name}.{key}")];
                let quantizer = Quantizer::new(format).scaling(Scaling::Mx(rule));
                let quantized = quantizer.quantize(&x)?;
                assert_same_codes(&quantized, expected("codes"));
                assert_same(quantized.scale_inv(), &e8m0(expected("scale"))?);
                let rounded = finite_where(&file["input"], expected("dequantised"))?;
                assert_same(&quantized.dequantize(x.dtype())?, &rounded);
                assert_same(&quantizer.emulate(&x)?, &rounded);
            }
        }
    }
    Ok(())
}

/// torchao lets a finite input round up to 2^128, which is infinite. We saturate.
fn finite_where(input: &Tensor, rounded: &Tensor) -> Result<Tensor> {
    let saturated = |(x, y): (f32, f32)| match x.is_finite() {
        true => y.clamp(f32::MIN, f32::MAX),
        false => y,
    };
    let values = super::floats(input)
        .into_iter()
        .zip(super::floats(rounded))
        .map(saturated);
    Ok(Tensor::from_iter(values, &Device::Cpu)?
        .reshape(rounded.shape())?
        .to_dtype(rounded.dtype())?)
}

fn nvfp4_gives_torchaos_codes(device: &Device) -> Result<()> {
    let quantizer = Quantizer::new(Format::E2M1).scaling(Scaling::Nvfp4);
    for file in ["scaled_f32", "scaled_bf16"].map(reference) {
        let expected = |key| &file[&format!("nvfp4.two_level.{key}")];
        let x = file["input"].to_device(device)?;
        let quantized = quantizer.quantize(&x)?;
        assert_same(quantized.codes(), expected("codes"));
        assert_same(&quantized.packed_codes()?, expected("packed"));
        assert_same(&quantized.dequantize(x.dtype())?, expected("dequantised"));
        assert_same(&quantizer.emulate(&x)?, expected("dequantised"));
    }
    Ok(())
}

/// torchao goes through a rounded logarithm, and is off by one at some of these.
fn power_of_two_scales_are_exact(device: &Device) -> Result<()> {
    let file = reference("scaled_log2_boundaries");
    let x = file["amax"].unsqueeze(1)?.to_device(device)?;
    let rceil = E4M3.scaling(Scaling::Mx(MxScale::Rceil)).quantize(&x)?;
    assert_same(&rceil.scale_inv().squeeze(1)?, &e8m0(&file["rceil.exact"])?);
    let floored = E4M3
        .scaling(Scaling::Row)
        .power_of_two_scales(true)
        .quantize(&x)?;
    assert_same(
        &floored.scale_inv().squeeze(1)?,
        &file["pow2.exact"].recip()?,
    );
    Ok(())
}
