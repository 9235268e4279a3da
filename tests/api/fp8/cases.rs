//! Hard inputs, and what is refused.

use candle_accelerator::Error;
use candle_accelerator::fp8::{
    Format, FpemuOptions, MxScale, Overflow, Quantized, Quantizer, Rounding, Scaling, fpemu,
};
use candle_core::{DType, Device, Tensor, Var};
use half::bf16;

use super::{E4M3, MX, floats, recipes, sample};
use crate::support::{Result, assert_fails, assert_same, gpus, values};

on_each_device!(
    overflow_follows_the_rule,
    zeros_stay_zeros,
    tiny_blocks_have_finite_scales,
    a_non_finite_amax_spoils_its_block_only,
    one_nan_anywhere_is_the_amax,
    the_last_block_may_be_short,
    empty_tensors_and_scalars,
    gradients_go_straight_through,
    in_place_changes_only_the_view,
    stochastic_rounding_is_unbiased_and_stable,
    fp4_codes_pack_in_pairs,
    the_report_counts_what_was_lost,
    fpemu_is_a_front_door,
    nonsense_is_refused,
);

fn emulated(quantizer: Quantizer, x: &[f32], device: &Device) -> Result<Vec<f32>> {
    Ok(quantizer.emulate(&Tensor::new(x, device)?)?.to_vec1()?)
}

fn overflow_follows_the_rule(device: &Device) -> Result<()> {
    let (e5m2, strict) = (Quantizer::new(Format::E5M2), Overflow::NonFinite);
    assert_eq!(emulated(E4M3, &[464.0, 465.0], device)?, [448.0, 448.0]);
    let edge = emulated(E4M3.overflow(strict), &[464.0, 465.0], device)?;
    assert!(edge[0] == 448.0 && edge[1].is_nan());
    assert_eq!(emulated(e5m2, &[61440.0], device)?, [57344.0]);
    assert_eq!(
        emulated(e5m2.overflow(strict), &[61440.0], device)?,
        [f32::INFINITY]
    );

    let truncating = e5m2.overflow(strict).rounding(Rounding::TowardZero);
    assert_eq!(
        emulated(truncating, &[65535.0, -65536.0], device)?,
        [57344.0, f32::NEG_INFINITY]
    );
    Ok(())
}

fn zeros_stay_zeros(device: &Device) -> Result<()> {
    let zeros = Tensor::new(&[[0f32, -0.0], [-0.0, 0.0]], device)?.repeat((1, 24))?;
    let mixed = Tensor::cat(&[&zeros, &sample(0, (2, 48)).to_device(device)?], 0)?;
    for quantizer in recipes() {
        for quantizer in [
            quantizer,
            quantizer.rounding(Rounding::Stochastic { seed: 1 }),
        ] {
            assert_same(&quantizer.emulate(&zeros)?, &zeros);
            assert_same(&quantizer.quantize(&zeros)?.dequantize(DType::F32)?, &zeros);
            assert_same(&quantizer.emulate(&mixed)?.narrow(0, 0, 2)?, &zeros);
        }
    }
    Ok(())
}

fn tiny_blocks_have_finite_scales(device: &Device) -> Result<()> {
    let x = Tensor::new(&[[1e-40f32, -3e-41, 0.0]], device)?;
    for quantizer in recipes() {
        let quantized = quantizer.quantize(&x)?;
        assert!(
            values(quantized.scale_inv())
                .iter()
                .all(|scale| scale.is_finite() && *scale > 0.0)
        );
        assert!(
            values(&quantizer.emulate(&x)?)
                .iter()
                .all(|value| value.abs() < 1e-39)
        );
    }

    let x = Tensor::new(&[2f32.powi(-120); 32], device)?;
    let quantized = E4M3.scaling(MX).quantize(&x)?;
    assert_eq!(values(quantized.scale_inv()), [2f64.powi(-127)]);
    assert_same(&quantized.dequantize(DType::F32)?, &x);
    assert_same(&E4M3.scaling(MX).emulate(&x)?, &x);
    Ok(())
}

fn a_non_finite_amax_spoils_its_block_only(device: &Device) -> Result<()> {
    let clean = floats(&sample(1, 64));
    for odd in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        let mut input = clean.clone();
        input[5] = odd;
        let x = Tensor::from_vec(input, (2, 32), device)?;
        for format in [Format::E4M3, Format::E5M2, Format::E2M1] {
            let round_trip = |scaling| -> Result<_> {
                let quantizer = Quantizer::new(format).scaling(scaling);
                let y = quantizer.emulate(&x)?;
                assert_same(&quantizer.quantize(&x)?.dequantize(DType::F32)?, &y);
                Ok((floats(&y), emulated(quantizer, &clean[32..], device)?))
            };
            let block = Scaling::Block { rows: 1, cols: 32 };
            for scaling in [Scaling::Row, block, MX, Scaling::Mx(MxScale::Rceil)] {
                let (y, alone) = round_trip(scaling)?;
                assert_eq!(y[32..], alone);
                if odd.is_infinite() && matches!(scaling, Scaling::Mx(_)) {
                    assert!((0..32).all(|i| y[i] == if i == 5 { odd } else { 0.0 }));
                } else {
                    assert!(y[..32].iter().all(|value| value.is_nan()));
                }
            }
            assert!(
                round_trip(Scaling::Tensor)?
                    .0
                    .iter()
                    .all(|value| value.is_nan())
            );
            if format == Format::E2M1 {
                assert!(
                    round_trip(Scaling::Nvfp4)?
                        .0
                        .iter()
                        .all(|value| value.is_nan())
                );
            }
        }
    }
    Ok(())
}

fn one_nan_anywhere_is_the_amax(device: &Device) -> Result<()> {
    for len in [32, 77, 600] {
        let element = |i| {
            if i % len == i / len {
                -bf16::NAN
            } else {
                bf16::MAX
            }
        };
        let x = Tensor::from_iter((0..len * len).map(element), device)?.reshape((len, len))?;
        let quantized = E4M3.scaling(Scaling::Row).quantize(&x)?;
        assert!(
            values(quantized.scale_inv())
                .iter()
                .all(|scale| scale.is_nan())
        );
    }
    Ok(())
}

fn the_last_block_may_be_short(device: &Device) -> Result<()> {
    let x = sample(2, (3, 33)).to_device(device)?;
    let quantized = E4M3.scaling(MX).quantize(&x)?;
    assert_eq!(
        (quantized.scale_inv().dims(), quantized.block()),
        (&[3, 2][..], (1, 32))
    );
    for (start, len) in [(0, 32), (32, 1)] {
        let alone = E4M3.scaling(MX).quantize(&x.narrow(1, start, len)?)?;
        assert_same(&quantized.codes().narrow(1, start, len)?, alone.codes());
    }
    Ok(())
}

fn empty_tensors_and_scalars(device: &Device) -> Result<()> {
    for quantizer in recipes() {
        for dims in [&[0][..], &[2, 0], &[0, 40], &[1 << 40, 0, 3]] {
            let x = candle_accelerator::with_device(device, || {
                candle_accelerator::zeros(dims, DType::F32)
            })?;
            let quantized = quantizer.quantize(&x)?;
            assert_eq!(quantizer.emulate(&x)?.dims(), dims);
            assert_eq!(quantized.dequantize(DType::F16)?.dims(), dims);
            assert_eq!(
                (
                    quantized.packed_codes()?.elem_count(),
                    quantized.size_in_bytes()
                ),
                (0, 0)
            );
            assert_eq!(quantizer.error_report(&x)?.max_error, 0.0);
            quantizer.emulate_in_place(&x)?;
        }
        let quantized = quantizer.quantize(&Tensor::new(0.7f32, device)?)?;
        assert_eq!(quantized.scale_inv().rank(), 0);
        let value = quantized.dequantize(DType::F32)?.to_scalar::<f32>()?;
        assert_eq!([value], *emulated(quantizer, &[0.7], device)?);
    }
    Ok(())
}

fn gradients_go_straight_through(device: &Device) -> Result<()> {
    let x = Var::new(&[[0.3f32, 1e4], [-1e-9, 7.0]], device)?;
    let weights = Tensor::new(&[[1f32, 2.0], [3.0, 4.0]], device)?;
    let grads = (E4M3.emulate(&x.t()?)? * &weights)?.sum_all()?.backward()?;
    assert_same(grads.get(&x).unwrap(), &weights.t()?);
    Ok(())
}

fn in_place_changes_only_the_view(device: &Device) -> Result<()> {
    let quantizer = E4M3.scaling(Scaling::Row);
    for (axis, dtype) in [(0, DType::F32), (1, DType::BF16), (1, DType::F64)] {
        let before = sample(3, (6, 9)).to_dtype(dtype)?;
        let whole = before.copy()?.to_device(device)?;
        quantizer.emulate_in_place(&whole.narrow(axis, 1, 4)?)?;
        let rounded = quantizer.emulate(&before.narrow(axis, 1, 4)?)?;
        let rest = before.narrow(axis, 5, before.dim(axis)? - 5)?;
        assert_same(
            &whole,
            &Tensor::cat(&[before.narrow(axis, 0, 1)?, rounded, rest], axis)?,
        );
    }

    let weight = Var::new(&[0.3f32], device)?;
    E4M3.emulate_in_place(&weight)?;
    assert_eq!(floats(&weight), [0.3125]);
    assert_fails(
        E4M3.emulate_in_place(&weight.reshape((1, 1))?),
        &["backward pass"],
    );
    assert_fails(
        E4M3.emulate_in_place(&weight.detach().broadcast_as(3)?),
        &["overlap"],
    );
    Ok(())
}

fn stochastic_rounding_is_unbiased_and_stable(device: &Device) -> Result<()> {
    const DRAWS: usize = 1 << 14;
    let stochastic = |seed| E4M3.rounding(Rounding::Stochastic { seed });
    let tiny = 2f32.powi(-9);
    for (value, near, far) in [
        (1.03, 1.0, 1.125),
        (-31.5, -30.0, -32.0),
        (tiny / 8.0, 0.0, tiny),
        (0.5, 0.5, 1.0),
    ] {
        let draws = emulated(stochastic(7), &[value; DRAWS], device)?;
        assert!(draws.iter().all(|draw| [near, far].contains(draw)));
        let share = draws.iter().filter(|&&draw| draw == far).count() as f32 / DRAWS as f32;
        let chance = (value - near) / (far - near);
        let deviation = (chance * (1.0 - chance) / DRAWS as f32).sqrt();
        assert!(
            (share - chance).abs() <= 4.0 * deviation,
            "{value}: {share}, not {chance}"
        );
    }

    // Element `i` goes up if word `i` of Philox stream 2^64 - 1 is in the lower half.
    let ups = |seed| -> Result<u64> {
        let draws = emulated(stochastic(seed), &[1.0625; 64], device)?;
        Ok(draws
            .iter()
            .fold(0, |bits, &draw| bits << 1 | u64::from(draw > 1.0)))
    };
    assert_eq!(
        [ups(7)?, ups(u64::MAX - 1)?],
        [0xab6d_69a5_042e_7f27, 0x947d_b9f2_d3e6_b93a]
    );
    Ok(())
}

fn fp4_codes_pack_in_pairs(device: &Device) -> Result<()> {
    let e2m1 = Quantizer::new(Format::E2M1);
    let odd = e2m1.quantize(&Tensor::new(
        &[[0.5f32, -6.0, 1.0], [1.5, 2.0, -0.5]],
        device,
    )?)?;
    assert_eq!(
        odd.packed_codes()?.to_vec2::<u8>()?,
        [[0xF1, 0x02], [0x43, 0x09]]
    );
    assert_eq!(odd.size_in_bytes(), 4 + 4);
    for dims in [(7, 35), (3, 50)] {
        let x = sample(4, dims);
        let packed = |x| e2m1.quantize(x)?.packed_codes();
        assert_same(&packed(&x.to_device(device)?)?, &packed(&x)?);
    }
    Ok(())
}

fn the_report_counts_what_was_lost(device: &Device) -> Result<()> {
    let x = Tensor::new(&[0f32, 1e-4, 17.0, 464.0, 465.0, -548.0, 2.0, 2.0], device)?;
    let report = E4M3.error_report(&x)?;
    assert_eq!(
        (report.max_error, report.saturated, report.zeroed),
        (100.0, 0.25, 0.125)
    );
    let text = "SNR 18.4 dB, largest error 1.00e2, 25.00% saturated, 12.50% became zero";
    assert_eq!(report.to_string(), text);
    assert_eq!(E4M3.error_report(&E4M3.emulate(&x)?)?.snr_db, f64::INFINITY);
    assert_eq!(
        E4M3.scaling(Scaling::Tensor).error_report(&x)?.saturated,
        0.0
    );

    let spoilt = E4M3.error_report(&Tensor::new(&[1.0, f32::NAN, 1e9], device)?)?;
    assert!(spoilt.snr_db.is_nan() && spoilt.max_error.is_nan());
    Ok(())
}

fn fpemu_is_a_front_door(device: &Device) -> Result<()> {
    let x = sample(5, (7, 5)).to_device(device)?.t()?;
    let defaults = FpemuOptions::default();
    assert_same(&fpemu(&x, defaults)?, &E4M3.emulate(&x)?);
    let scaled = FpemuOptions {
        scale: 100.0,
        ..defaults
    };
    assert_same(
        &fpemu(&x, scaled)?,
        &E4M3.scaling(Scaling::Fixed(100.0)).emulate(&x)?,
    );

    let blocks = FpemuOptions {
        block_norm: true,
        block_size: 4,
        ..scaled
    };
    let runs = E4M3.scaling(Scaling::Block { rows: 1, cols: 4 });
    let expected = runs.emulate(&x.flatten_all()?)?.reshape(x.shape())?;
    assert_same(&fpemu(&x, blocks)?, &expected);
    assert_fails(
        fpemu(
            &x,
            FpemuOptions {
                block_size: 0,
                ..blocks
            },
        ),
        &["empty"],
    );

    assert_eq!(
        fpemu(
            &x,
            FpemuOptions {
                inplace: true,
                ..blocks
            }
        )?
        .id(),
        x.id()
    );
    assert_same(&x, &expected);
    Ok(())
}

fn nonsense_is_refused(device: &Device) -> Result<()> {
    let x = Tensor::new(&[[1f32; 40]; 2], device)?;
    let (fixed, nvfp4) = (|scale| E4M3.scaling(Scaling::Fixed(scale)), recipes()[7]);
    let mut cases = vec![
        (
            E4M3.scaling(Scaling::Block { rows: 0, cols: 4 }),
            "0 by 4 is empty",
        ),
        (E4M3.scaling(Scaling::Nvfp4), "e2m1 only"),
        (
            Quantizer::new(Format::E4M3Fnuz).scaling(MX),
            "not defined for e4m3fnuz",
        ),
        (nvfp4.power_of_two_scales(true), "use MX"),
        (fixed(3.0).power_of_two_scales(true), "fixed scale is 3.0"),
    ];
    let scales = [0.0, -1.0, f32::NAN, f32::INFINITY, 1e-40];
    cases.extend(scales.map(|scale| (fixed(scale), "finite and positive")));
    for (quantizer, cause) in cases {
        assert!(matches!(
            quantizer.validate(),
            Err(Error::InvalidArgument { .. })
        ));
        assert_fails(quantizer.emulate(&x), &[cause]);
        assert_fails(quantizer.emulate_in_place(&x), &[cause]);
        assert_fails(quantizer.quantize(&x), &[cause]);
        assert_fails(quantizer.error_report(&x), &[cause]);
    }

    let quantized = E4M3.scaling(MX).quantize(&x)?;
    let (codes, scales) = (quantized.codes(), quantized.scale_inv());
    assert_fails(E4M3.emulate(codes), &["fp8::emulate", "F32", "U8"]);
    assert_fails(E4M3.emulate_in_place(codes), &["U8"]);
    assert_fails(E4M3.quantize(codes), &["U8"]);
    assert_fails(quantized.dequantize(DType::I64), &["I64"]);
    assert_fails(
        E4M3.emulate(&x.broadcast_as((1 << 62, 2, 40))?),
        &["too large"],
    );

    let join = |codes: &Tensor, scaling| {
        Quantized::from_parts(codes.clone(), scales.clone(), Format::E4M3, scaling)
    };
    assert_fails(join(&x, MX), &["U8 codes"]);
    assert_fails(join(codes, Scaling::Row), &["[2, 1]", "[2, 2]"]);
    let strided = join(&codes.t()?.contiguous()?.t()?, MX)?;
    assert!(strided.codes().is_contiguous());
    assert_same(&strided.dequantize(DType::F32)?, &x);
    Ok(())
}

#[test]
fn names_parse_as_they_print() -> Result<()> {
    for &format in Format::ALL {
        assert_eq!(format!(" {format:?}\n").parse::<Format>()?, format);
    }
    for text in [
        "none",
        "fixed:0.1",
        "tensor",
        "row",
        "1x128",
        "mx-floor",
        "mx-rceil",
        "nvfp4",
    ] {
        assert_eq!(text.to_uppercase().parse::<Scaling>()?.to_string(), text);
    }
    assert_fails("fp8".parse::<Format>(), &["\"fp8\"", "e4m3, e5m2"]);
    for text in ["", "mx", "x", "1x", "fixed:", "1x2x3", "-1x4"] {
        assert_fails(text.parse::<Scaling>(), &["is not a scaling", "ROWSxCOLS"]);
    }
    Ok(())
}

#[needs(two_gpus)]
#[test]
fn quantized_tensors_move_between_devices() -> Result<()> {
    let [first, second] = gpus();
    let host = recipes()[7].quantize(&sample(6, (3, 40)))?;
    let moved = host.to_device(&first)?.to_device(&second)?;
    assert!(moved.codes().device().same_device(&second));
    assert_same(
        &moved.dequantize(DType::F32)?,
        &host.dequantize(DType::F32)?,
    );

    let (codes, scales) = (moved.codes().clone(), host.scale_inv().clone());
    assert_fails(
        Quantized::from_parts(codes, scales, host.format(), host.scaling()),
        &["cuda:1", "cpu"],
    );
    Ok(())
}
