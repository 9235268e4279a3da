//! What a training step costs, in counts and bytes.

#[path = "../../../benches/training/llama.rs"]
mod llama;

use candle_accelerator::nn::loss::CrossEntropy;
use candle_accelerator::{self as accel, cuda};
use candle_core::{DType, Device, Tensor, Var};

use crate::support::{Process, Result, allocations, sim, values};
use llama::{Config, Trainer, Variant};

const TINY: Config = Config {
    layers: 2,
    heads: 2,
    head_size: 16,
    mlp: 48,
    vocabulary: 64,
    batch: 2,
    length: 8,
};

fn the_benchmarks_three_models_have_one_loss(device: &Device) -> Result<()> {
    let losses = |variant| -> Result<Vec<f64>> {
        let mut trainer = Trainer::new(TINY, variant, DType::F32, device)?;
        (0..3).map(|_| Ok(values(&trainer.step()?)[0])).collect()
    };
    let fused = losses(Variant::Fused)?;
    assert!(fused[2] < fused[0] - 0.05, "{fused:?}");
    for variant in [Variant::ChangedLine, Variant::Stock] {
        let other = losses(variant)?;
        assert!(
            fused.iter().zip(&other).all(|(a, b)| (a - b).abs() < 1e-4),
            "{fused:?} and {other:?}"
        );
    }
    Ok(())
}

on_each_device!(the_benchmarks_three_models_have_one_loss);

#[needs(gpusim, gpu)]
#[test]
fn a_step_takes_half_the_launches_of_candle_nn_and_never_waits() {
    Process::simulated()
        .run(|| {
            let gpu = accel::device(0)?;
            let cost = |variant| -> Result<([u64; 2], usize)> {
                let mut trainer = Trainer::new(TINY, variant, DType::F32, &gpu)?;
                trainer.step()?;
                cuda::reset_peak_memory_stats(&gpu)?;
                let counts = sim::counted(["kernel_launches", "host_synchronisations"], || {
                    Ok(trainer.step().map(drop)?)
                });
                let peak = cuda::memory_stats(&gpu)?.peak_allocated;
                println!(
                    "{variant:?}: {} launches, and a peak of {peak} bytes",
                    counts[0]
                );
                Ok((counts, peak))
            };
            let ([launches, waits], peak) = cost(Variant::Fused)?;
            let (([stock_launches, _], stock_peak), _) =
                (cost(Variant::Stock)?, cost(Variant::ChangedLine)?);
            assert!(2 * launches <= stock_launches && peak < stock_peak && waits == 0);
            Ok(())
        })
        .inspect(|output| print!("{output}"));
}

/// A training pass of `of_linear` over `tokens` rows and 4096 classes.
fn head(tokens: usize, device: &Device) -> Result<impl FnOnce()> {
    let (hidden, weight) = (
        Var::zeros((tokens, 4), DType::F32, device)?,
        Var::zeros((4096, 4), DType::F32, device)?,
    );
    let targets = Tensor::zeros(tokens, DType::U32, device)?;
    Ok(move || {
        drop(
            CrossEntropy::new()
                .of_linear(&hidden, &weight, &targets)
                .unwrap()
                .backward()
                .unwrap(),
        )
    })
}

const CHUNK_BYTES: usize = 256 * 4096 * 4;

#[test]
fn of_linear_holds_one_chunk_of_logits_on_the_cpu() -> Result<()> {
    let alone = rayon::ThreadPoolBuilder::new().num_threads(1).build()?;
    let work = head(2048, &Device::Cpu)?;
    // This counts what was freed too, and is still far below the eight chunks of all the logits.
    let bytes = alone.install(|| allocations::during(work));
    assert!(bytes < 4 * CHUNK_BYTES, "{bytes}");
    Ok(())
}

#[needs(gpu)]
#[test]
fn of_linear_holds_one_chunk_of_logits_on_a_gpu() {
    Process::with_gpus(1).run(|| {
        let gpu = accel::device(0)?;
        head(800, &gpu)?();
        let peak = cuda::memory_stats(&gpu)?.peak_allocated;
        assert!(peak < CHUNK_BYTES * 5 / 4, "{peak}");
        Ok(())
    });
}
