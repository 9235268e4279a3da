//! FP8 casts beside a copy of the same tensor.
//!
//! The targets for F32, as multiples of `clone`:
//!
//! | case | CPU, one thread, 2^20: AVX-512; AVX2 | GPU, 2^28 |
//! |---|---|---|
//! | `fake_e4m3` | 1.7; 2.6 | 1.11 |
//! | `dynamic_e4m3` | 2.5; 3.5 | 1.67 |
//! | `row_e4m3` | 1.7; 3.5 | 1.05 |
//! | `long_row_e4m3`, `nvfp4_fake` | | 1.67 |
//! | `mxfp8_fake` | 1.7; 5.5 | 1.05 |
//! | `1x128_e4m3` | 3.5; 5.5 | 1.11 |
//! | `128x128_e4m3` | | 1.05 |

mod support;

use candle_accelerator::fp8::{Format, MxScale, Quantizer, Rounding, Scaling};
use candle_core::{DType, Device, Result, Tensor};
use criterion::Criterion;

const COLS: usize = 1024;
const E4M3: Quantizer = Quantizer::new(Format::E4M3);
const MXFP8: Quantizer = E4M3.scaling(Scaling::Mx(MxScale::Floor));
const ROUND_TRIPS: [(&str, Quantizer); 9] = [
    ("fake_e4m3", E4M3),
    ("dynamic_e4m3", E4M3.scaling(Scaling::Tensor)),
    ("row_e4m3", E4M3.scaling(Scaling::Row)),
    (
        "1x128_e4m3",
        E4M3.scaling(Scaling::Block { rows: 1, cols: 128 }),
    ),
    (
        "128x128_e4m3",
        E4M3.scaling(Scaling::Block {
            rows: 128,
            cols: 128,
        }),
    ),
    ("mxfp8_fake", MXFP8),
    (
        "nvfp4_fake",
        Quantizer::new(Format::E2M1).scaling(Scaling::Nvfp4),
    ),
    ("fake_e4m3fnuz", Quantizer::new(Format::E4M3Fnuz)),
    (
        "stochastic_e4m3",
        E4M3.rounding(Rounding::Stochastic { seed: 0 }),
    ),
];

/// Times `op` on what `prepare` makes of a matrix of normal values.
fn case<I, R>(
    criterion: &mut Criterion,
    id @ (_, device, dtype, elements): (&str, &Device, DType, usize),
    prepare: impl Fn(Tensor) -> Result<I>,
    op: impl Fn(&I) -> Result<R> + Copy,
) {
    support::measure(criterion, id, || {
        let x = Tensor::randn(0f32, 1.0, (elements / COLS, COLS), device)?;
        let input = prepare(x.to_dtype(dtype)?)?;
        Ok(move || op(&input))
    });
}

fn casts(criterion: &mut Criterion, device: &Device, dtype: DType, elements: usize) {
    let id = |case| (case, device, dtype, elements);
    case(criterion, id("clone"), Ok, Tensor::copy);
    for (name, quantizer) in ROUND_TRIPS {
        case(criterion, id(name), Ok, move |x| quantizer.emulate(x));
    }
    let long_rows = |x: Tensor| x.reshape(((), elements.min(1 << 15)));
    case(criterion, id("long_row_e4m3"), long_rows, |x| {
        E4M3.scaling(Scaling::Row).emulate(x)
    });
    case(criterion, id("in_place_e4m3"), Ok, |x| {
        E4M3.emulate_in_place(x)
    });
    case(criterion, id("report_e4m3"), Ok, |x| {
        Ok(E4M3.error_report(x)?)
    });
    for (encode, decode, quantizer) in [
        ("encode_e4m3", "decode_e4m3", E4M3),
        ("mxfp8_encode", "mxfp8_decode", MXFP8),
    ] {
        case(criterion, id(encode), Ok, move |x| quantizer.quantize(x));
        case(
            criterion,
            id(decode),
            |x| quantizer.quantize(&x),
            move |codes| codes.dequantize(dtype),
        );
    }
    let fp4 = Quantizer::new(Format::E2M1);
    for (name, scaling) in [
        ("mxfp4_packed", Scaling::Mx(MxScale::Floor)),
        ("nvfp4_packed", Scaling::Nvfp4),
    ] {
        case(criterion, id(name), Ok, move |x| {
            fp4.scaling(scaling).quantize_packed(x)
        });
    }
    if device.is_cpu() {
        // candle 0.11 cannot find its own kernels for this dtype on a GPU.
        case(criterion, id("fake_e4m3.candle"), Ok, |x| {
            x.to_dtype(DType::F8E4M3)?.to_dtype(dtype)
        });
    }
}

fn main() {
    let mut criterion = support::criterion();
    for device in support::devices() {
        for dtype in [DType::F32, DType::BF16] {
            for &elements in support::sizes(&device) {
                casts(&mut criterion, &device, dtype, elements);
            }
        }
    }
    criterion.final_summary();
}
