//! The scaled product.

mod benchmark;
mod library;

use candle_accelerator as accel;
use candle_accelerator::fp8::{
    Fallback, Format, MatmulPath, MxScale, Quantized, Quantizer, ScaledMatmul, Scaling,
};
use candle_core::{DType, Device, Tensor};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::support::{Result, assert_close, assert_fails, assert_same, values};

on_each_device!(
    every_pair_of_scalings_gives_the_product,
    one_row_and_an_inner_size_of_24,
    random_problems_give_the_product,
    blocks_stay_within_their_matrix,
    operands_may_start_anywhere,
    an_f32_bias_keeps_its_precision,
    a_nan_spoils_only_its_row,
    empty_products,
    the_bias_gets_its_gradient,
    the_path_names_its_reason,
    bad_arguments_are_refused,
);

const VECTORS: Scaling = Scaling::Block { rows: 1, cols: 128 };
const SQUARES: Scaling = Scaling::Block {
    rows: 128,
    cols: 128,
};
const MX: Scaling = Scaling::Mx(MxScale::Floor);

/// Values whose size changes every few rows and columns, so that no two scales are alike.
pub fn uneven(seed: u64, dims: &[usize]) -> Tensor {
    let mut rng = StdRng::seed_from_u64(seed);
    let cols = dims.last().copied().unwrap_or(1);
    let value = |index: usize| {
        let (row, col) = (index / cols, index % cols);
        let size = 1.0 + (row % 3 + row / 128 * 2 + col / 128) as f32 * 0.4;
        rng.random_range(-size..size)
    };
    let values: Vec<f32> = (0..dims.iter().product()).map(value).collect();
    Tensor::from_vec(values, dims, &Device::Cpu).unwrap()
}

/// Rounded on the CPU, so that these tests launch only the product's own kernels.
fn operand(
    seed: u64,
    dims: &[usize],
    format: Format,
    scaling: Scaling,
    device: &Device,
) -> Quantized {
    let rounded = Quantizer::new(format)
        .scaling(scaling)
        .quantize(&uneven(seed, dims));
    rounded.unwrap().to_device(device).unwrap()
}

fn e4m3(seed: u64, dims: &[usize], scaling: Scaling, device: &Device) -> Quantized {
    operand(seed, dims, Format::E4M3, scaling, device)
}

/// Ten times the compute capability; 0 for the CPU.
pub fn capability(device: &Device) -> u32 {
    match device.is_cuda() {
        true => accel::platform::current()
            .capability(0)
            .map(|it| it.major * 10 + it.minor)
            .unwrap(),
        false => 0,
    }
}

pub fn largest(tensor: &Tensor) -> f64 {
    values(tensor).into_iter().map(f64::abs).fold(0.0, f64::max)
}

/// Compares with the F64 product of the dequantised operands, and gives the path.
#[track_caller]
fn check(
    matmul: ScaledMatmul,
    x: &Quantized,
    w: &Quantized,
    bias: Option<&Tensor>,
) -> Result<MatmulPath> {
    let matmul = matmul.bias(bias);
    let (got, path) = (matmul.forward(x, w)?, matmul.path(x, w)?);
    let exact = |operand: &Quantized| operand.to_device(&Device::Cpu)?.dequantize(DType::F64);
    let mut expected = exact(x)?
        .unsqueeze(0)?
        .broadcast_matmul(&exact(w)?.t()?)?
        .squeeze(0)?;
    if let Some(bias) = bias {
        let bias = Tensor::new(values(&bias.to_dtype(got.dtype())?), &Device::Cpu)?;
        expected = expected.broadcast_add(&bias)?;
    }
    let exact_sums = path != MatmulPath::CublasLt && got.dtype().size_in_bytes() >= 4;
    let tolerance = if exact_sums { 2e-6 } else { 2f64.powi(-7) };
    assert!(got.device().same_device(x.codes().device()));
    assert_close(&got, &expected, tolerance * largest(&expected));
    Ok(path)
}

fn every_pair_of_scalings_gives_the_product(device: &Device) -> Result<()> {
    let wide = Scaling::Block { rows: 5, cols: 256 };
    let scalings = [Scaling::Tensor, Scaling::Row, VECTORS, SQUARES, wide, MX];
    // The first needs no padding at all; the second needs it on every axis.
    for [m, n, k] in [[8, 256, 512], [131, 133, 300]] {
        for (of_x, of_w) in scalings.iter().flat_map(|&x| scalings.map(|w| (x, w))) {
            let (x, w) = (
                e4m3(0, &[m, k], of_x, device),
                e4m3(1, &[n, k], of_w, device),
            );
            let path = check(ScaledMatmul::new(DType::F32), &x, &w, None)?;
            let one_scale_each = (of_x, of_w) == (Scaling::Tensor, Scaling::Tensor);
            let in_fp8 = match capability(device) {
                ..89 => false,
                89 => one_scale_each,
                90 => of_x != MX && of_w != MX,
                _ => continue,
            };
            assert_eq!(
                path == MatmulPath::CublasLt,
                in_fp8,
                "{of_x} by {of_w}: {path}"
            );
        }
    }
    Ok(())
}

fn one_row_and_an_inner_size_of_24(device: &Device) -> Result<()> {
    for [m, n, k] in [[1, 32, 64], [16, 32, 24], [1, 1, 24], [1, 1, 1]] {
        let (x, w) = (
            e4m3(0, &[m, k], Scaling::Tensor, device),
            e4m3(1, &[n, k], Scaling::Tensor, device),
        );
        let bias = uneven(2, &[n]).to_device(device)?;
        let path = check(ScaledMatmul::new(DType::BF16), &x, &w, Some(&bias))?;
        assert_eq!(
            path == MatmulPath::CublasLt,
            capability(device) >= 89,
            "{path}"
        );
    }
    Ok(())
}

fn random_problems_give_the_product(device: &Device) -> Result<()> {
    let mut rng = StdRng::seed_from_u64(6);
    let formats = [
        Format::E4M3,
        Format::E4M3,
        Format::E5M2,
        Format::E4M3Fnuz,
        Format::E2M1,
    ];
    let scalings = [
        Scaling::None,
        Scaling::Fixed(0.5),
        Scaling::Tensor,
        Scaling::Row,
        VECTORS,
        SQUARES,
    ];
    for seed in 0..150 {
        let [m, n, k] = [40, 150, 280].map(|most| rng.random_range(1..most));
        let [x, w] = [(seed, m), (!seed, n)].map(|(seed, rows)| {
            let (format, scaling) = (formats.choose(&mut rng), scalings.choose(&mut rng));
            operand(
                seed,
                &[rows, k],
                *format.unwrap(),
                *scaling.unwrap(),
                device,
            )
        });
        let dtype = *[DType::F32, DType::BF16, DType::F16, DType::F64]
            .choose(&mut rng)
            .unwrap();
        let bias = uneven(seed, &[n]).to_device(device)?;
        let matmul = ScaledMatmul::new(dtype).fast_accumulation(rng.random());
        assert_eq!(matmul.forward(&x, &w)?.dtype(), dtype);
        check(matmul, &x, &w, rng.random_bool(0.5).then_some(&bias))?;
    }
    Ok(())
}

fn blocks_stay_within_their_matrix(device: &Device) -> Result<()> {
    let matmul = ScaledMatmul::new(DType::F32);
    let w = e4m3(1, &[16, 256], SQUARES, device);
    for scaling in [
        Scaling::Tensor,
        Scaling::Row,
        Scaling::Block { rows: 2, cols: 128 },
        SQUARES,
    ] {
        for dims in [&[256][..], &[3, 5, 256], &[2, 2, 1, 256]] {
            check(matmul.clone(), &e4m3(0, dims, scaling, device), &w, None)?;
        }
    }
    Ok(())
}

fn operands_may_start_anywhere(device: &Device) -> Result<()> {
    let shifted = |tensor: &Tensor| {
        let flat = tensor.flatten_all()?;
        let longer = Tensor::cat(&[&flat.narrow(0, 0, 1)?, &flat], 0)?.to_device(device)?;
        longer.narrow(0, 1, flat.dim(0)?)?.reshape(tensor.shape())
    };
    for scaling in [Scaling::Tensor, Scaling::Row, SQUARES] {
        let [x, w] = [0, 1].map(|seed| {
            let it = e4m3(seed, &[128, 512], scaling, &Device::Cpu);
            Quantized::from_parts(
                shifted(it.codes())?,
                shifted(it.scale_inv())?,
                it.format(),
                scaling,
            )
        });
        let (x, w) = (x?, w?);
        let bias = (uneven(2, &[128]) * 50.0)?.to_dtype(DType::BF16)?;
        let strided = Tensor::stack(&[&bias, &bias.neg()?], 1)?
            .to_device(device)?
            .t()?
            .get(1)?;
        for bias in [shifted(&bias)?, strided] {
            check(ScaledMatmul::new(DType::BF16), &x, &w, Some(&bias))?;
        }
    }
    Ok(())
}

fn an_f32_bias_keeps_its_precision(device: &Device) -> Result<()> {
    let zeros = Tensor::zeros((1, 16), DType::F32, &Device::Cpu)?;
    let x = Quantizer::new(Format::E4M3)
        .quantize(&zeros)?
        .to_device(device)?;
    let bias = uneven(2, &[16]).to_device(device)?;
    let y = ScaledMatmul::new(DType::F32)
        .bias(&bias)
        .forward(&x, &e4m3(1, &[16, 16], Scaling::Tensor, device))?;
    assert_same(&y.squeeze(0)?, &bias);
    Ok(())
}

fn a_nan_spoils_only_its_row(device: &Device) -> Result<()> {
    let x = Tensor::new(&[[1.0, f32::NAN], [1.0, 2.0], [0.0, 0.0]], &Device::Cpu)?;
    let x = Quantizer::new(Format::E4M3)
        .scaling(Scaling::Row)
        .quantize(&x)?
        .to_device(device)?;
    let y = values(
        &ScaledMatmul::new(DType::F32).forward(&x, &e4m3(1, &[2, 2], Scaling::Row, device))?,
    );
    assert!(
        y[..2].iter().all(|y| y.is_nan()) && y[2..4].iter().all(|y| y.is_normal()),
        "{y:?}"
    );
    assert_eq!(y[4..], [0.0; 2]);
    Ok(())
}

fn the_bias_gets_its_gradient(device: &Device) -> Result<()> {
    let e4m3 = Quantizer::new(Format::E4M3).scaling(Scaling::Tensor);
    let codes = |dims: &[usize]| e4m3.quantize(&uneven(0, dims).to_device(device)?);
    for (of_result, of_bias) in [
        (DType::BF16, DType::F32),
        (DType::F32, DType::F16),
        (DType::F64, DType::F64),
    ] {
        let bias = candle_core::Var::zeros(16, of_bias, device)?;
        let matmul = ScaledMatmul::new(of_result).bias(bias.as_tensor());
        let y = matmul.forward(&codes(&[2, 3, 32])?, &codes(&[16, 32])?)?;
        let gradients = (y * 2.0)?.backward()?;
        assert_same(gradients.get(&bias).unwrap(), &(bias.ones_like()? * 12.0)?);
    }
    Ok(())
}

fn empty_products(device: &Device) -> Result<()> {
    let empty = |rows, cols| {
        Quantizer::new(Format::E4M3).quantize(&accel::with_device(device, || {
            accel::ones((rows, cols), DType::F32)
        })?)
    };
    let matmul = ScaledMatmul::new(DType::F16);
    for [m, n, k] in [[0, 3, 16], [2, 0, 16], [0, 0, 0]] {
        let y = matmul.forward(&empty(m, k)?, &empty(n, k)?)?;
        assert_eq!((y.dims(), y.dtype()), (&[m, n][..], DType::F16));
    }
    let bias = Tensor::new(&[1f32, 2.0, 3.0], device)?;
    let sums_of_nothing = matmul.bias(&bias).forward(&empty(2, 0)?, &empty(3, 0)?)?;
    assert_eq!(values(&sums_of_nothing), [1.0, 2.0, 3.0, 1.0, 2.0, 3.0]);
    Ok(())
}

fn the_path_names_its_reason(device: &Device) -> Result<()> {
    let plain = e4m3(0, &[16, 64], Scaling::Tensor, device);
    let e5m2 = operand(0, &[16, 64], Format::E5M2, Scaling::Tensor, device);
    let f32 = || ScaledMatmul::new(DType::F32);
    for (matmul, x, w, reason) in [
        (f32().emulated(true), &plain, &plain, Fallback::Requested),
        (f32(), &e5m2, &e5m2, Fallback::Formats),
        (
            ScaledMatmul::new(DType::F64),
            &plain,
            &plain,
            Fallback::ResultType,
        ),
        (
            f32(),
            &plain,
            &e4m3(0, &[16, 64], MX, device),
            Fallback::BlockWidth,
        ),
    ] {
        let reason = match capability(device) {
            0 => Fallback::Cpu,
            ..89 if reason != Fallback::Requested => Fallback::Capability,
            _ => reason,
        };
        assert_eq!(check(matmul, x, w, None)?, MatmulPath::Dequantized(reason));
    }
    for (x, w) in [(&plain, &e5m2), (&e5m2, &plain)] {
        assert_eq!(
            check(f32(), x, w, None)? == MatmulPath::CublasLt,
            capability(device) >= 89
        );
    }
    Ok(())
}

fn bad_arguments_are_refused(device: &Device) -> Result<()> {
    let of = |dims: &[usize]| e4m3(0, dims, Scaling::Tensor, device);
    let (x, matmul) = (of(&[2, 16]), ScaledMatmul::new(DType::F32));
    assert_fails(matmul.forward(&x, &of(&[16, 2])), &["[2, 16]", "[16, 2]"]);
    assert_fails(matmul.path(&x, &of(&[1, 2, 16])), &["[n, k]"]);
    assert_fails(matmul.forward(&of(&[]), &x), &["[..., k]"]);
    assert_fails(
        ScaledMatmul::new(DType::U8).forward(&x, &x),
        &["result", "U8"],
    );
    let with_bias = |bias: Tensor| matmul.clone().bias(&bias).forward(&x, &x);
    assert_fails(
        with_bias(Tensor::new(&[0f32; 3], device)?),
        &["bias must be [2]", "[3]"],
    );
    assert_fails(
        with_bias(Tensor::new(&[0u32; 2], device)?),
        &["bias", "U32"],
    );
    if device.is_cuda() {
        assert_fails(
            matmul.forward(&x, &x.to_device(&Device::Cpu)?),
            &["cuda:0", "cpu"],
        );
    }
    let tall = Tensor::ones((1 << 23, 1), DType::U8, &Device::Cpu)?;
    let tall = Quantized::from_parts(
        tall,
        Tensor::new(&[[1f32]], &Device::Cpu)?,
        Format::E2M1,
        Scaling::None,
    )?;
    let tall = tall.to_device(device)?;
    assert_fails(
        matmul.forward(&tall, &tall),
        &[if device.is_cpu() {
            "out of memory"
        } else {
            "too large"
        }],
    );
    Ok(())
}
