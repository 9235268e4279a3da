//! The time and peak memory of both attention backends, and the time of what stock candle offers.
//!
//! A case has eight heads of size 64 unless its name says otherwise, and its last number is the
//! length. `cargo bench --bench attention -- memory` prints the memory in place of the times.

#[path = "support/counting.rs"]
mod counting;
mod support;

use std::alloc::System;

use candle_accelerator::cuda;
use candle_accelerator::nn::{AttentionBackend, AttentionOptions, attention};
use candle_core::{DType, Device, Result, Tensor, Var};
use candle_nn::attention::{AttnMask, flash_attn};
use candle_transformers::utils::repeat_kv;
use criterion::Criterion;

use counting::Counting;

const LENGTH: usize = 2048;

fn inputs(shapes: [[usize; 4]; 3], dtype: DType, device: &Device) -> Result<[Tensor; 3]> {
    let [q, k, v] = shapes.map(|shape| Tensor::randn(0f32, 1.0, &shape, device)?.to_dtype(dtype));
    Ok([q?, k?, v?])
}

fn forward(
    [q, k, v]: [Tensor; 3],
    options: &AttentionOptions,
) -> Result<impl FnMut() -> Result<Tensor>> {
    Ok(move || attention(&q, &k, &v, options))
}

fn training(inputs: [Tensor; 3], options: &AttentionOptions) -> Result<impl FnMut() -> Result<()>> {
    let [q, k, v] = inputs.each_ref().map(Var::from_tensor);
    let (q, k, v) = (q?, k?, v?);
    Ok(move || attention(&q, &k, &v, options)?.backward().map(drop))
}

#[derive(Clone, Copy, PartialEq)]
enum Sight {
    All,
    Padded,
    Causal,
}

impl Sight {
    const KEPT: u32 = 2000;

    fn options(self, backend: AttentionBackend, device: &Device) -> Result<AttentionOptions> {
        let options = AttentionOptions::new().backend(backend);
        Ok(match self {
            Self::All => options,
            Self::Padded => {
                options.visible_where(&Tensor::arange(0, LENGTH as u32, device)?.lt(Self::KEPT)?)
            }
            Self::Causal => options.causal(true),
        })
    }

    /// What stock code adds to the scores.
    fn bias(self, dtype: DType, device: &Device) -> Result<Option<Tensor>> {
        let keys = Tensor::arange(0, LENGTH as u32, device)?;
        let visible = match self {
            Self::All => return Ok(None),
            Self::Padded => keys.lt(Self::KEPT)?.repeat((LENGTH, 1))?,
            Self::Causal => keys.broadcast_le(&keys.unsqueeze(1)?)?,
        };
        visible
            .to_dtype(DType::F32)?
            .log()?
            .to_dtype(dtype)
            .map(Some)
    }
}

const SQUARE: [[usize; 4]; 3] = [[1, 8, LENGTH, 64]; 3];
const CACHE: [usize; 4] = [1, 8, LENGTH, 128];
const CASES: [(&str, [[usize; 4]; 3], Sight); 5] = [
    ("full", SQUARE, Sight::All),
    ("padded", SQUARE, Sight::Padded),
    ("causal", SQUARE, Sight::Causal),
    ("causal_128", [CACHE; 3], Sight::Causal),
    (
        "decode_32_heads_128",
        [[1, 32, 1, 128], CACHE, CACHE],
        Sight::All,
    ),
];

fn time(
    criterion: &mut Criterion,
    device: &Device,
    dtype: DType,
    backend: AttentionBackend,
) -> Result<()> {
    let variant = match backend {
        AttentionBackend::Fused => String::new(),
        other => format!(".{other}"),
    };
    for (case, shapes, sight) in CASES {
        let (name, options) = (
            format!("attention_{case}{variant}"),
            sight.options(backend, device)?,
        );
        support::measure(criterion, (&name, device, dtype, LENGTH), || {
            forward(inputs(shapes, dtype, device)?, &options)
        });
    }
    let (name, options) = (
        format!("attention_training{variant}"),
        Sight::Causal.options(backend, device)?,
    );
    support::measure(criterion, (&name, device, dtype, LENGTH), || {
        training(inputs(SQUARE, dtype, device)?, &options)
    });
    Ok(())
}

/// Attention as candle-transformers' Llama composes it, in F32. Only the unfused softmax has a gradient.
fn composed([q, k, v]: [&Tensor; 3], bias: Option<&Tensor>) -> Result<Tensor> {
    let (dtype, groups) = (q.dtype(), q.dim(1)? / k.dim(1)?);
    let repeated = |x: &Tensor| repeat_kv(x.clone(), groups)?.to_dtype(DType::F32);
    let scores = (q.to_dtype(DType::F32)?.matmul(&repeated(k)?.t()?)? / (q.dim(3)? as f64).sqrt())?;
    let scores = bias.map_or(Ok(scores.clone()), |bias| scores.broadcast_add(bias))?;
    let weights = match scores.track_op() {
        true => candle_nn::ops::softmax(&scores, 3)?,
        false => candle_nn::ops::softmax_last_dim(&scores)?,
    };
    weights.matmul(&repeated(v)?)?.to_dtype(dtype)
}

fn time_stock(criterion: &mut Criterion, device: &Device, dtype: DType) {
    for (case, shapes, sight) in CASES {
        let name = format!("attention_{case}.candle");
        support::measure(criterion, (&name, device, dtype, LENGTH), || {
            let (inputs, bias) = (
                inputs(shapes, dtype, device)?,
                sight.bias(DType::F32, device)?,
            );
            Ok(move || composed(inputs.each_ref(), bias.as_ref()))
        });
        if !device.is_cpu() {
            continue;
        }
        support::measure(
            criterion,
            (&format!("{name}_flash"), device, dtype, LENGTH),
            || {
                // It wants the positions before the heads.
                let [q, k, v] = inputs(shapes.map(|[b, h, s, d]| [b, s, h, d]), dtype, device)?;
                let mask = match sight {
                    Sight::Causal => AttnMask::causal(),
                    _ => sight
                        .bias(dtype, device)?
                        .map_or(AttnMask::None, AttnMask::Mask),
                };
                let attend = if dtype == DType::F32 {
                    flash_attn::<f32>
                } else {
                    flash_attn::<half::bf16>
                };
                let scale = (shapes[0][3] as f32).sqrt().recip();
                Ok(move || attend(&q, &k, &v, scale, mask.clone(), None, None))
            },
        );
    }
    support::measure(
        criterion,
        ("attention_training.candle", device, dtype, LENGTH),
        || {
            let [q, k, v] = inputs(SQUARE, dtype, device)?
                .each_ref()
                .map(Var::from_tensor);
            let (q, k, v, bias) = (q?, k?, v?, Sight::Causal.bias(DType::F32, device)?);
            Ok(move || composed([&q, &k, &v], bias.as_ref())?.backward())
        },
    );
}

#[global_allocator]
static ALLOCATOR: Counting<System> = Counting(System);

/// The most memory that `work` holds at once.
fn peak_bytes(device: &Device, work: impl FnOnce() -> Result<()>) -> Result<usize> {
    if device.is_cpu() {
        return counting::peak_bytes(work);
    }
    device.synchronize()?;
    cuda::reset_peak_memory_stats(device)?;
    let before = cuda::memory_stats(device)?.allocated;
    work()?;
    Ok(cuda::memory_stats(device)?.peak_allocated - before)
}

/// One causal F32 head, forward and backward, at a length and at ten times that.
fn memory(device: &Device, backend: AttentionBackend) -> Result<()> {
    let options = AttentionOptions::new().causal(true).backend(backend);
    let peak = |length| {
        let work = training(
            inputs([[1, 1, length, 64]; 3], DType::F32, device)?,
            &options,
        )?;
        peak_bytes(device, work)
    };
    // The first call also allocates what libraries keep.
    peak(200)?;
    let (short, long) = (peak(200)?, peak(2000)?);
    println!(
        "memory of {backend} on {:?}: {short} bytes at length 200, {long} at 2000: {:.1} times",
        device.location(),
        long as f64 / short as f64
    );
    Ok(())
}

fn main() -> Result<()> {
    let mut criterion = support::criterion();
    let devices = support::devices();
    for device in &devices {
        for dtype in [DType::F32, DType::BF16] {
            for &backend in AttentionBackend::ALL {
                time(&mut criterion, device, dtype, backend)?;
            }
            time_stock(&mut criterion, device, dtype);
        }
    }
    if std::env::args().any(|argument| argument == "memory") {
        for device in &devices {
            for &backend in AttentionBackend::ALL {
                memory(device, backend)?;
            }
        }
    }
    Ok(())
}
