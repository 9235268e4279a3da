//! Seeded tests over shapes, views, dtypes and recipes.

use std::collections::HashMap;

use candle_accelerator::fp8::{Format, MxScale, Overflow, Quantizer, Rounding, Scaling};
use candle_core::{DType, Device, Tensor};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::{E4M3, FLOATS, MX, decode_table, floats, recipes, sample};
use crate::support::{Result, assert_same, values};

on_each_device!(
    every_path_agrees_on_random_views,
    blocks_match_a_slow_model,
    rounding_toward_zero_matches_the_table,
);

fn random_quantizer(rng: &mut StdRng) -> Quantizer {
    let rows = *[1, 1, 2, 5, 128, usize::MAX].choose(rng).unwrap();
    let cols = *[1, 3, 16, 24, 32, 128, usize::MAX].choose(rng).unwrap();
    let block = Scaling::Block { rows, cols };
    let scalings = [
        Scaling::None,
        Scaling::Fixed(rng.random_range(0.1..300.0)),
        Scaling::Tensor,
        Scaling::Row,
        block,
        block,
        MX,
        Scaling::Mx(MxScale::Rceil),
        Scaling::Nvfp4,
    ];
    let (nearest, seed) = (Rounding::NearestEven, rng.random());
    let roundings = [
        nearest,
        nearest,
        Rounding::TowardZero,
        Rounding::Stochastic { seed },
    ];
    let scaling = *scalings.choose(rng).unwrap();
    loop {
        let quantizer = Quantizer::new(*Format::ALL.choose(rng).unwrap())
            .scaling(scaling)
            .rounding(*roundings.choose(rng).unwrap())
            .overflow(
                *[Overflow::Saturate, Overflow::NonFinite]
                    .choose(rng)
                    .unwrap(),
            )
            .power_of_two_scales(rng.random_bool(0.2));
        if quantizer.validate().is_ok() {
            return quantizer;
        }
    }
}

/// A tensor that is cut, transposed or broadcast, with a few values that are not ordinary.
fn random_view(rng: &mut StdRng, device: &Device) -> Result<Tensor> {
    let cols = *[1, 7, 16, 33, 64, 100, 128, 272].choose(rng).unwrap();
    let dims = [rng.random_range(1..4), rng.random_range(1..12), cols];
    let mut elements = floats(&sample(rng.random(), &dims));
    for odd in [0.0, -0.0, 3e4, 1e-41, f32::NEG_INFINITY, -f32::NAN] {
        if rng.random_bool(0.15) {
            let index = rng.random_range(0..elements.len());
            elements[index] = odd;
        }
    }
    let x = Tensor::from_vec(elements, &dims, &Device::Cpu)?;
    let x = x
        .to_dtype(*FLOATS.choose(rng).unwrap())?
        .to_device(device)?;
    let axis = rng.random_range(0..3);
    let start = rng.random_range(0..dims[axis]);
    Ok(match rng.random_range(0..6) {
        0 => x.narrow(axis, start, dims[axis] - start)?,
        1 => x.transpose(axis, (axis + 1) % 3)?,
        2 => x.narrow(axis, start, 1)?.broadcast_as(&dims)?,
        3 => x.flatten_all()?.narrow(0, start, x.elem_count() - start)?,
        _ => x,
    })
}

/// Holds every op on `x` to the codes and scales of a contiguous copy on the CPU.
pub fn assert_paths_agree(quantizer: Quantizer, x: &Tensor) -> Result<()> {
    println!("{quantizer:?} on {:?} {:?}", x.dtype(), x.layout());
    let copy = x.to_device(&Device::Cpu)?.force_contiguous()?;
    let (expected, quantized) = (quantizer.quantize(&copy)?, quantizer.quantize(x)?);
    assert_same(quantized.codes(), expected.codes());
    assert_same(quantized.scale_inv(), expected.scale_inv());
    let (packed, scale_inv) = quantizer.quantize_packed(x)?;
    assert_same(&packed, &expected.packed_codes()?);
    assert_same(&scale_inv, expected.scale_inv());
    let rounded = expected.dequantize(x.dtype())?;
    assert_same(&quantized.dequantize(x.dtype())?, &rounded);
    assert_same(&quantizer.emulate(x)?, &rounded);

    let report = quantizer.error_report(x)?;
    assert_eq!(report.saturated, quantizer.error_report(&copy)?.saturated);
    let pairs: Vec<_> = values(&copy).into_iter().zip(values(&rounded)).collect();
    let zeroed = pairs.iter().filter(|(x, y)| *x != 0.0 && *y == 0.0).count();
    assert_eq!(report.zeroed, zeroed as f64 / pairs.len() as f64);
    let signal: f64 = pairs.iter().map(|(x, _)| x * x).sum();
    let noise: f64 = pairs.iter().map(|(x, y)| (x - y).powi(2)).sum();
    if noise.is_normal() {
        assert!((report.snr_db - 10.0 * (signal / noise).log10()).abs() < 1e-9);
        assert_eq!(
            report.max_error,
            pairs.iter().map(|(x, y)| (x - y).abs()).fold(0.0, f64::max)
        );
    }

    if !x.layout().has_internal_overlap() {
        quantizer.emulate_in_place(x)?;
        assert_same(x, &rounded);
    }
    Ok(())
}

fn every_path_agrees_on_random_views(device: &Device) -> Result<()> {
    let mut rng = StdRng::seed_from_u64(0);
    for _ in 0..300 {
        assert_paths_agree(random_quantizer(&mut rng), &random_view(&mut rng, device)?)?;
    }
    // Each dtype meets each kernel, whatever was drawn.
    for dtype in FLOATS {
        assert_paths_agree(
            recipes()[7],
            &sample(0, (3, 50)).to_dtype(dtype)?.to_device(device)?,
        )?;
    }
    Ok(())
}

/// Shapes that are shared among threads on the CPU, and among warps or teams on a GPU.
fn blocks_match_a_slow_model(device: &Device) -> Result<()> {
    const ALL: usize = usize::MAX;
    for (dims, (rows, cols)) in [
        ([1, 1, 140_001], (1, ALL)),
        ([1, 1, 140_001], (1, 32)),
        ([1, 2, 70_000], (1, 20_000)),
        ([1, 3, 16_384], (1, ALL)),
        ([2, 5, 1_000], (1, ALL)),
        ([1, 3, 4_500], (2, 128)),
        ([2, 300, 260], (128, 128)),
        ([1, 1_100, 130], (ALL, 3)),
        ([1, 301, 900], (299, 500)),
        ([3, 7, 40], (2, ALL)),
        ([3, 8, 40], (2, ALL)),
    ] {
        let x = sample(1, &dims);
        let elements = floats(&x);
        let block_of = |i: usize| {
            (
                i / dims[2] / dims[1],
                i / dims[2] % dims[1] / rows,
                i % dims[2] / cols,
            )
        };
        let mut amax = HashMap::new();
        for (index, value) in elements.iter().enumerate() {
            let largest = amax.entry(block_of(index)).or_insert(0f32);
            *largest = largest.max(value.abs());
        }
        let scales: Vec<f32> = (0..elements.len())
            .map(|i| 448.0 / amax[&block_of(i)])
            .collect();
        let scales = Tensor::from_vec(scales, &dims, &Device::Cpu)?;
        for rounding in [Rounding::NearestEven, Rounding::Stochastic { seed: 3 }] {
            let unscaled = E4M3.rounding(rounding);
            let expected = (unscaled.emulate(&(&x * &scales)?)? * scales.recip()?)?;
            let (quantizer, x) = (
                unscaled.scaling(Scaling::Block { rows, cols }),
                x.to_device(device)?,
            );
            assert_same(&quantizer.emulate(&x)?, &expected);
            assert_same(&quantizer.quantize(&x)?.dequantize(DType::F32)?, &expected);
        }
    }
    assert_paths_agree(recipes()[7], &sample(2, (70, 2_000)).to_device(device)?)
}

fn rounding_toward_zero_matches_the_table(device: &Device) -> Result<()> {
    for &format in Format::ALL {
        let mut table = decode_table(format)?;
        table.retain(|value| value.is_finite() && value.is_sign_positive());
        let around = |&value: &f32| {
            [
                value,
                value.next_up(),
                value.next_down().abs(),
                value * 1.06,
                value * 1.4,
            ]
        };
        let inputs: Vec<f32> = table.iter().flat_map(around).collect();
        let below = |x: &f32| *table.iter().rfind(|&value| value <= x).unwrap();
        let expected = Tensor::from_iter(inputs.iter().map(below), &Device::Cpu)?;

        let quantizer = Quantizer::new(format).rounding(Rounding::TowardZero);
        let x = Tensor::new(inputs, device)?;
        assert_same(&quantizer.emulate(&x)?, &expected);
        assert_eq!(
            floats(&quantizer.emulate(&x.neg()?)?),
            floats(&expected.neg()?)
        );
    }
    let just_below_one = Tensor::new(&[1f64.next_down()], device)?;
    assert_eq!(
        values(
            &E4M3
                .rounding(Rounding::TowardZero)
                .emulate(&just_below_one)?
        ),
        [0.9375]
    );
    Ok(())
}
