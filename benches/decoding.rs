//! What decoding a token is made of, as shares of the speed of reading the same bytes, and what a
//! narrow weight costs in memory. It prints a Markdown table. Its argument is `cpu`, the default, or `cuda`.
//!
//! The inputs take turns, so that none is in a cache when it is needed. `RAYON_NUM_THREADS=1` gives the
//! one-thread figures.

#[path = "support/counting.rs"]
#[allow(dead_code, reason = "this needs no peak")]
mod counting;

use std::hint::black_box;
use std::time::Instant;

use anyhow::Result;
use candle_accelerator::fp8::{Format, MxScale, Quantizer, Scaling};
use candle_accelerator::nn::kv_cache::DecodeCache;
use candle_accelerator::nn::{self, AttentionOptions, Linear, VarBuilder};
use candle_accelerator::random::Generator;
use candle_accelerator::{self as accel, CachingAllocator, Graph, cuda};
use candle_core::{DType, Device, Module, Tensor};
use clap::Parser;
use rayon::prelude::*;

#[global_allocator]
static ALLOCATOR: counting::Counting<CachingAllocator> = counting::Counting(CachingAllocator);

const TURNS: usize = 9;

#[derive(Parser)]
struct Args {
    #[arg(default_value = "cpu")]
    device: String,
    /// The side of a weight, and half the length of a sequence
    #[arg(long, default_value_t = 4096)]
    side: usize,
    /// The bytes that take turns, which no cache should hold
    #[arg(long, default_value_t = 1 << 29)]
    bytes: usize,
    /// cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let device = accel::device(&args.device)?;
    let (dtype, on_cpu) = (
        if device.is_cpu() {
            DType::F32
        } else {
            DType::BF16
        },
        device.is_cpu(),
    );
    let [e4m3, e2m1] = [Format::E4M3, Format::E2M1].map(Quantizer::new);
    let (mx, tiles) = (
        Scaling::Mx(MxScale::Floor),
        Scaling::Block {
            rows: 128,
            cols: 128,
        },
    );

    println!(
        "| case | dtype | bytes a value | GB/s | share of reading | target |\n|---|---|---|---|---|---|"
    );
    let bench = Bench { args, device };
    for (name, quantizer, dtype, target) in [
        (
            "E4M3 by rows",
            Some(e4m3.scaling(Scaling::Row)),
            dtype,
            "0.7, in 1.1 bytes",
        ),
        ("E4M3, 128 by 128", Some(e4m3.scaling(tiles)), dtype, ""),
        ("MXFP8", Some(e4m3.scaling(mx)), dtype, ""),
        ("MXFP4", Some(e2m1.scaling(mx)), dtype, "0.4, in 0.6 bytes"),
        (
            "NVFP4",
            Some(e2m1.scaling(Scaling::Nvfp4)),
            dtype,
            "0.6 bytes",
        ),
        ("plain", None, DType::BF16, ""),
    ] {
        let target = if on_cpu { target } else { "0.85" };
        println!(
            "| one row, {name} | {dtype:?} | {} | {target} |",
            bench.product(quantizer, dtype)?
        );
    }
    let target = if on_cpu { "" } else { "0.7" };
    println!(
        "| one query, 32 heads of 128 sharing 8 | {dtype:?} | {} | {target} |",
        bench.attention(dtype)?
    );
    Ok(())
}

struct Bench {
    args: Args,
    device: Device,
}

impl Bench {
    fn product(&self, quantizer: Option<Quantizer>, dtype: DType) -> Result<String> {
        let (side, mut generator) = (self.args.side, Generator::new(0));
        let (x, weight) = (
            generator.randn((1, side), dtype, &self.device)?,
            generator.randn((side, side), dtype, &self.device)?,
        );
        let layer = || -> Result<Linear> {
            let vb = VarBuilder::from_tensors(
                [("weight".into(), weight.copy()?)].into(),
                dtype,
                &self.device,
            );
            let vb = quantizer.map_or(vb.clone(), |quantizer| {
                nn::quantize_weights(vb, quantizer, |_| true)
            });
            let layer = nn::linear_no_bias(side, side, vb)?;
            // Any lasting scratch counts.
            layer.forward(&x)?;
            Ok(layer)
        };
        let (before, mut layers) = (self.live_bytes()?, Vec::new());
        while self.live_bytes()?.saturating_sub(before) < self.args.bytes {
            layers.push(layer()?);
        }
        let bytes = self.live_bytes()? - before;
        self.figures(bytes, layers.len() * side * side, || {
            layers
                .iter()
                .try_for_each(|layer| layer.forward(&x).map(drop))
        })
    }

    fn attention(&self, dtype: DType) -> Result<String> {
        let (length, mut generator) = (2 * self.args.side, Generator::new(0));
        let values = 2 * 8 * length * 128;
        let layers = self.args.bytes.div_ceil(values * dtype.size_in_bytes());
        let mut cache = DecodeCache::new(layers, [1, 8, length, 128], dtype, &self.device)?;
        let (q, kv) = (
            generator.randn((1, 32, 1, 128), dtype, &self.device)?,
            generator.randn((1, 8, 1, 128), dtype, &self.device)?,
        );
        let options = AttentionOptions::new();

        // What the cache holds does not change the work, so it is filled with one head's attention, and a short reach.
        let filler = kv.broadcast_as((1, 8, length - 1, 128))?;
        let short = options.clone().sliding_window(1);
        cache.extend(length - 1, |step| {
            (0..layers).try_for_each(|layer| {
                step.attend(layer, &filler, &filler, &filler, &short)
                    .map(drop)
            })
        })?;
        self.figures(
            layers * values * dtype.size_in_bytes(),
            layers * values,
            || {
                cache.extend(1, |step| {
                    (0..layers)
                        .try_for_each(|layer| step.attend(layer, &q, &kv, &kv, &options).map(drop))
                })?;
                cache.truncate(length - 1)
            },
        )
    }

    /// The middle cells of a row, for `work` that reads `bytes`. It is a graph, as in decoding.
    fn figures(
        &self,
        bytes: usize,
        values: usize,
        mut work: impl FnMut() -> candle_core::Result<()>,
    ) -> Result<String> {
        // SAFETY: no other thread uses the GPU, and the caller keeps the work's tensors alive.
        let mut graph = unsafe {
            Graph::capture(&self.device, (), |(), _: &[Tensor]| {
                work().map(|()| Vec::new())
            })
        }?;
        let yardstick = Tensor::ones(bytes / 4, DType::U32, &self.device)?;
        let mut times = [Vec::new(), Vec::new()];
        for _ in 0..TURNS {
            times[0].push(self.seconds(|| Ok(graph.run(&[]).map(drop)?))?);
            // A GPU's copy reads and writes, at about the speed of reading twice as much.
            times[1].push(
                self.seconds(|| read(&yardstick))? / if self.device.is_cpu() { 1.0 } else { 2.0 },
            );
        }
        let [ours, reading] =
            times.map(|mut times| *times.select_nth_unstable_by(TURNS / 2, f64::total_cmp).1);
        Ok(format!(
            "{:.3} | {:.1} | {:.2}",
            bytes as f64 / values as f64,
            bytes as f64 / ours / 1e9,
            reading / ours
        ))
    }

    fn seconds(&self, work: impl FnOnce() -> Result<()>) -> Result<f64> {
        self.device.synchronize()?;
        let start = Instant::now();
        work()?;
        self.device.synchronize()?;
        Ok(start.elapsed().as_secs_f64())
    }

    fn live_bytes(&self) -> Result<usize> {
        if self.device.is_cpu() {
            return Ok(counting::live_bytes());
        }
        cuda::synchronize_device(&self.device)?;
        Ok(cuda::memory_stats(&self.device)?.allocated)
    }
}

/// On the CPU it takes one word of each cache line, which brings the whole line in.
fn read(tensor: &Tensor) -> Result<()> {
    let (storage, _) = tensor.storage_and_layout();
    let candle_core::Storage::Cpu(words) = &*storage else {
        return Ok(tensor.copy().map(drop)?);
    };
    let parts = words.as_slice::<u32>()?.par_chunks(1 << 22);
    black_box(
        parts
            .map(|part| part.iter().step_by(16).fold(0, |all, word| all ^ word))
            .max(),
    );
    Ok(())
}
