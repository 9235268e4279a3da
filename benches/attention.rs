//! The time and peak memory of both attention backends.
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

fn time(
    criterion: &mut Criterion,
    device: &Device,
    dtype: DType,
    backend: AttentionBackend,
) -> Result<()> {
    let full = AttentionOptions::new().backend(backend);
    let causal = full.clone().causal(true);
    let variant = match backend {
        AttentionBackend::Fused => String::new(),
        baseline => format!(".{baseline}"),
    };
    let padding = Tensor::arange(0, LENGTH as u32, device)?.lt(2000u32)?;
    let padded = full.clone().visible_where(&padding);
    let square = [[1, 8, LENGTH, 64]; 3];
    let cache = [1, 8, LENGTH, 128];
    for (case, shapes, options) in [
        ("full", square, &full),
        ("padded", square, &padded),
        ("causal", square, &causal),
        ("causal_128", [cache; 3], &causal),
        (
            "decode_32_heads_128",
            [[1, 32, 1, 128], cache, cache],
            &full,
        ),
    ] {
        let id = (
            &*format!("attention_{case}{variant}"),
            device,
            dtype,
            LENGTH,
        );
        support::measure(criterion, id, || {
            forward(inputs(shapes, dtype, device)?, options)
        });
    }
    let id = (
        &*format!("attention_training{variant}"),
        device,
        dtype,
        LENGTH,
    );
    support::measure(criterion, id, || {
        training(inputs(square, dtype, device)?, &causal)
    });
    Ok(())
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
