//! Layers that read codes, beside the same layers on rounded weights.

use candle_accelerator::fp8::{Format, MxScale, Overflow, Quantizer, Scaling};
use candle_accelerator::nn::{self, Fp8Recipe, Linear, VarBuilder};
use candle_accelerator::{self as accel, Precision, cuda};
use candle_core::{DType, Device, Module, Tensor, Var};

use super::{BY_ROWS, FLOATS, assert_near, is_weight, normal, weights};
use crate::support::*;

on_each_device!(
    every_format_has_the_results_of_its_rounded_weights,
    sixteen_bit_weights_are_rounded_before_the_sums,
    any_layout_of_input_will_do,
    weights_that_are_not_finite_stay_so,
    weights_at_the_end_of_their_dtype_stay_finite,
    an_infinite_plain_weight_gives_infinity,
    autocast_rounds_the_activations,
    a_large_weight_is_widened_in_panels,
    a_table_and_its_head_share_their_codes,
    plain_weights_have_exact_sums,
);

const MX: Scaling = Scaling::Mx(MxScale::Floor);

fn schemes() -> Vec<Quantizer> {
    use Format::*;
    let block = |rows, cols| Scaling::Block { rows, cols };
    let by_rows = Format::ALL.iter().map(|&format| (format, Scaling::Row));
    let others = [
        (E4M3, Scaling::None),
        (E5M2, Scaling::Tensor),
        (E4M3, block(128, 128)),
        (E4M3, block(3, 16)),
        (E4M3, block(5, 7)),
        (E4M3, MX),
        (E3M2, MX),
        (E2M1, MX),
        (E2M1, Scaling::Nvfp4),
        (E2M1, block(2, 64)),
        (E2M1, block(1, 24)),
    ];
    by_rows
        .chain(others)
        .map(|(format, scaling)| Quantizer::new(format).scaling(scaling))
        .collect()
}

/// The narrow layer, and its twin.
fn layers(quantizer: Quantizer, vb: VarBuilder) -> Result<[Linear; 2]> {
    let (outputs, inputs) = vb.get_unchecked("weight")?.dims2()?;
    Ok([
        nn::linear(
            inputs,
            outputs,
            nn::quantize_weights(vb.clone(), quantizer, is_weight),
        )?,
        nn::linear(
            inputs,
            outputs,
            nn::emulate_weights(vb, quantizer, is_weight),
        )?,
    ])
}

/// The output, and the input's gradient.
fn pass(layer: &Linear, x: &Tensor) -> Result<[Tensor; 2]> {
    let x = Var::from_tensor(x)?;
    let y = layer.forward(&x)?;
    let gradients = (&y * normal(9, y.dims(), y.dtype(), y.device()))?.backward()?;
    Ok([y, gradients.get(&x).unwrap().clone()])
}

fn assert_twins([narrow, wide]: &[Linear; 2], x: &Tensor) -> Result<()> {
    for (got, expected) in pass(narrow, x)?.iter().zip(&pass(wide, x)?) {
        assert_near(got, expected);
    }
    Ok(())
}

fn every_format_has_the_results_of_its_rounded_weights(device: &Device) -> Result<()> {
    for (quantizer, dtype) in schemes()
        .into_iter()
        .flat_map(|quantizer| FLOATS.map(|dtype| (quantizer, dtype)))
    {
        for sides @ [_, inputs] in [[5, 37], [21, 72], [131, 288]] {
            println!("{quantizer:?}, {dtype:?}, {sides:?}");
            let layers = layers(quantizer, weights(sides, dtype, device))?;
            for rows in [1, 3, 8, 13] {
                assert_twins(&layers, &normal(4, &[rows, inputs], dtype, device))?;
            }
            assert_same(layers[0].weight(), layers[1].weight());
            assert_eq!(
                layers[0].clone().try_weight()?.id(),
                layers[0].weight().id()
            );
        }
    }
    Ok(())
}

fn sixteen_bit_weights_are_rounded_before_the_sums(device: &Device) -> Result<()> {
    for quantizer in [
        BY_ROWS,
        Quantizer::new(Format::E2M1).scaling(Scaling::Nvfp4),
    ] {
        for dtype in [DType::F16, DType::BF16] {
            let [narrow, wide] = layers(quantizer, weights([64, 64], dtype, device))?;
            // Two terms have only one sum, and it cancels, so an unrounded weight would show.
            let x = Tensor::new(&[[3f32, -3.0]], device)?
                .pad_with_zeros(1, 30, 32)?
                .to_dtype(dtype)?;
            assert_same(&narrow.forward(&x)?, &wide.forward(&x)?);
        }
    }
    Ok(())
}

fn any_layout_of_input_will_do(device: &Device) -> Result<()> {
    let layers @ [narrow, wide] = &layers(BY_ROWS, weights([9, 40], DType::F32, device))?;
    let base = normal(4, &[2, 41, 41], DType::F32, device);
    for x in [
        base.narrow(2, 1, 40)?.narrow(1, 0, 2)?,
        base.get(0)?.narrow(0, 0, 40)?.narrow(1, 1, 3)?.t()?,
        base.get(1)?.get(3)?.narrow(0, 0, 40)?,
        base.narrow(2, 0, 1)?.broadcast_as((2, 41, 40))?,
    ] {
        assert_near(&narrow.forward(&x)?, &wide.forward(&x)?);
    }
    let empty = Var::from_tensor(&normal(0, &[0, 40], DType::F32, device))?;
    assert_eq!(narrow.forward(&empty)?.dims(), [0, 9]);
    assert!(narrow.forward(&empty)?.track_op());
    for layer in layers {
        assert_fails(layer.forward(&base), &["[2, 41, 41]", "[9, 40]"]);
        assert_fails(
            layer.forward(&normal(0, &[40], DType::BF16, device)),
            &["BF16", "F32"],
        );
    }
    Ok(())
}

fn weights_that_are_not_finite_stay_so(device: &Device) -> Result<()> {
    let weight =
        Tensor::new(&[[1e6f32], [f32::NAN], [2.0], [1e30]], device)?.pad_with_zeros(1, 0, 31)?;
    let vb = VarBuilder::from_tensors(
        [("weight".into(), weight.contiguous()?)].into(),
        DType::F32,
        device,
    );
    let unscaled = Format::ALL
        .iter()
        .map(|&format| Quantizer::new(format).overflow(Overflow::NonFinite));
    for quantizer in unscaled.chain([BY_ROWS, BY_ROWS.scaling(MX)]) {
        let [narrow, wide] = [nn::quantize_weights, nn::emulate_weights]
            .map(|wrap| nn::linear_no_bias(32, 4, wrap(vb.clone(), quantizer, is_weight)).unwrap());
        let x = Tensor::ones((1, 32), DType::F32, device)?;
        assert_same(&narrow.forward(&x)?, &wide.forward(&x)?);
    }
    Ok(())
}

#[test]
fn many_rows_lose_no_bit_of_an_activation() -> Result<()> {
    let identity = [("weight".into(), Tensor::eye(40, DType::F32, &Device::Cpu)?)];
    let vb = VarBuilder::from_tensors(identity.into(), DType::F32, &Device::Cpu);
    let layer = nn::linear_no_bias(
        40,
        40,
        nn::quantize_weights(vb, Quantizer::new(Format::E4M3), is_weight),
    )?;
    let x = normal(4, &[35, 40], DType::F32, &Device::Cpu);
    assert_same(&layer.forward(&x)?, &x);
    for odd in [f32::INFINITY, f32::from_bits(0x7F80_0001)] {
        let x = Tensor::full(odd, (35, 1), &Device::Cpu)?.pad_with_zeros(1, 0, 39)?;
        assert_same(&layer.forward(&x)?.narrow(1, 0, 1)?, &x.narrow(1, 0, 1)?);
    }
    Ok(())
}

fn autocast_rounds_the_activations(device: &Device) -> Result<()> {
    for (dtype, rows) in [
        (DType::F32, 2),
        (DType::F32, 20),
        (DType::F16, 2),
        (DType::BF16, 20),
    ] {
        let x = normal(4, &[rows, 64], dtype, device);
        for quantizer in [BY_ROWS, Quantizer::new(Format::E2M1).scaling(MX)] {
            let [narrow, wide] = layers(quantizer, weights([48, 64], dtype, device))?;
            if dtype != DType::F16 {
                let in_bf16 = [&narrow, &wide].map(|layer| layer.clone().pinned(Precision::BF16));
                assert_twins(&in_bf16, &x)?;
            }
            for (recipe, rounding) in [
                (Fp8Recipe::Tensorwise, BY_ROWS.scaling(Scaling::Tensor)),
                (Fp8Recipe::Rowwise, BY_ROWS.power_of_two_scales(true)),
            ] {
                let [y, gradient] = pass(&narrow.clone().pinned(Precision::Fp8(recipe)), &x)?;
                let [expected, exact] = pass(&wide, &rounding.emulate(&x)?)?;
                let size = |tensor| values(tensor).into_iter().map(f64::abs).fold(0.0, f64::max);
                assert_close(&y, &expected, size(&expected) / 100.0);
                assert_close(&gradient, &exact, size(&exact) / 7.0);
                assert_ne!(values(&y), values(&narrow.forward(&x)?));
            }
        }
    }
    Ok(())
}

fn a_large_weight_is_widened_in_panels(device: &Device) -> Result<()> {
    let layers = layers(
        BY_ROWS.scaling(MX),
        weights([2100, 4128], DType::F32, device),
    )?;
    assert_twins(&layers, &normal(4, &[14, 4128], DType::F32, device))?;
    if device.is_cpu() {
        assert_twins(&layers, &normal(4, &[70, 4128], DType::F32, device))?;
    }
    Ok(())
}

fn a_table_and_its_head_share_their_codes(device: &Device) -> Result<()> {
    for (quantizer, dtype) in schemes().into_iter().zip(FLOATS.into_iter().cycle()) {
        let vb = nn::quantize_weights(weights([11, 44], dtype, device), quantizer, is_weight);
        let [narrow, wide] = [
            nn::narrow_embedding(11, 44, vb.clone())?,
            nn::embedding(11, 44, vb)?,
        ];
        let indices = Tensor::new(&[[10u32, 0, u32::MAX], [3, 3, 7]], device)?;
        for indices in [indices.t()?, indices.narrow(0, 0, 0)?] {
            assert_same(&narrow.forward(&indices)?, &wide.forward(&indices)?);
        }
        assert_twins(
            &[narrow.tied_head(), wide.tied_head()],
            &normal(4, &[2, 44], dtype, device),
        )?;
        assert_same(narrow.embeddings(), wide.embeddings());
        assert_eq!(narrow.tied_head().weight().id(), narrow.embeddings().id());
    }
    Ok(())
}

#[needs(gpu)]
#[test]
fn an_index_beyond_a_narrow_table_is_an_error() {
    on_cpu_and_gpu(|device| {
        let vb = nn::quantize_weights(weights([11, 44], DType::F32, device), BY_ROWS, is_weight);
        let looked_up = nn::narrow_embedding(11, 44, vb)?.forward(&Tensor::new(&[11u32], device)?);
        let reported = looked_up.and_then(|_| Ok(cuda::synchronize_device(device)?));
        assert_fails(reported, &["index 11", "11 rows"]);
        Ok(())
    });
}

fn plain_weights_have_exact_sums(device: &Device) -> Result<()> {
    for (dtype, rows) in FLOATS
        .into_iter()
        .flat_map(|dtype| [1, 2, 4, 11, 45].map(|rows| (dtype, rows)))
    {
        for sides @ [outputs, inputs] in [[7, 1208], [301, 232], [3, 19]] {
            let (vb, x) = (
                weights(sides, dtype, device),
                normal(4, &[rows, inputs], dtype, device),
            );
            let layer = nn::linear(inputs, outputs, vb)?;
            let exact = |tensor: &Tensor| tensor.to_device(&Device::Cpu)?.to_dtype(DType::F64);
            let expected =
                Linear::new(exact(layer.weight())?, layer.bias().map(exact).transpose()?)
                    .forward(&exact(&x)?)?;
            assert_near(&layer.forward(&x)?, &expected.to_dtype(dtype)?);
        }
    }
    Ok(())
}

#[test]
fn a_product_on_the_cpu_never_holds_the_wide_weight() -> Result<()> {
    let [narrow, _] = layers(BY_ROWS, weights([1024, 2048], DType::F32, &Device::Cpu))?;
    let alone = rayon::ThreadPoolBuilder::new().num_threads(1).build()?;
    for (rows, most) in [(1, 32 << 10), (16, 4 << 20)] {
        let x = normal(4, &[rows, 2048], DType::F32, &Device::Cpu);
        let bytes = alone.install(|| allocations::during(|| drop(narrow.forward(&x).unwrap())));
        assert!(bytes < most, "{bytes} bytes for {rows} rows");
    }
    Ok(())
}

#[needs(gpusim, gpu)]
#[test]
fn a_weight_takes_little_more_than_its_codes_and_a_row_takes_one_launch() {
    Process::simulated().run(|| {
        let (device, sides, count) = (accel::device(0)?, [256, 512], 256.0 * 512.0);
        let stats = || cuda::synchronize().and_then(|()| cuda::memory_stats(&device));
        let x = normal(4, &[1, 512], DType::BF16, &device);
        let fp4 = Quantizer::new(Format::E2M1);
        for (quantizer, most) in [
            (BY_ROWS, 1.02),
            (BY_ROWS.scaling(MX), 1.05),
            (fp4.scaling(MX), 0.55),
            (fp4.scaling(Scaling::Nvfp4), 0.58),
        ] {
            let vb =
                nn::quantize_weights(weights(sides, DType::BF16, &device), quantizer, is_weight);
            let before = stats()?.allocated;
            let layer = nn::linear(512, 256, vb)?;
            let names = ["kernel_launches", "cublasGemmEx", "host_synchronisations"];
            assert_eq!(
                sim::counted(names, || Ok(layer.forward(&x).map(drop)?)),
                [1, 0, 0]
            );
            let each = (stats()?.allocated - before) as f64 / count;
            assert!(each < most, "{each} bytes a weight for {quantizer:?}");

            let in_fp8 = layer.pinned(Precision::Fp8(Fp8Recipe::Rowwise));
            let [calls] = sim::counted(["cublasLtMatmul"], || Ok(in_fp8.forward(&x).map(drop)?));
            assert_eq!(calls, u64::from(quantizer == BY_ROWS));
        }
        Ok(())
    });
}

fn weights_at_the_end_of_their_dtype_stay_finite(device: &Device) -> Result<()> {
    let weight = (Tensor::eye(32, DType::F32, device)? * -64000.0)?.to_dtype(DType::F16)?;
    let vb = VarBuilder::from_tensors([("weight".into(), weight)].into(), DType::F16, device);
    let rceil = Quantizer::new(Format::E4M3).scaling(Scaling::Mx(MxScale::Rceil));
    let layer = nn::linear_no_bias(32, 32, nn::quantize_weights(vb, rceil, |_| true))?;
    for rows in [1, 40] {
        let y = layer.forward(&Tensor::ones((rows, 32), DType::F16, device)?)?;
        assert_eq!(values(&y), vec![-65504.0; rows * 32]);
    }
    assert_eq!(values(layer.weight())[0], -65504.0);
    Ok(())
}

fn an_infinite_plain_weight_gives_infinity(device: &Device) -> Result<()> {
    let weight = Tensor::full(half::bf16::INFINITY, (3, 72), device)?.contiguous()?;
    let y = Linear::new(weight, None).forward(&Tensor::ones((1, 72), DType::BF16, device)?)?;
    assert_eq!(values(&y), [f64::INFINITY; 3]);
    Ok(())
}
