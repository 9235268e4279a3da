//! What `nn::recompute` saves and costs on a Llama of 24 layers, on the CPU.
//!
//! The activations are the most that a forward and backward pass holds at once, less its gradients.

#[path = "support/counting.rs"]
mod counting;
#[allow(dead_code, reason = "the examples use the rest")]
#[path = "../examples/llm"]
mod llm {
    pub mod config;
    pub mod decoder;
}

use std::time::Instant;

use anyhow::Result;
use candle_accelerator::random::Generator;
use candle_accelerator::{CachingAllocator, nn};
use candle_core::{DType, Device};
use serde_json::json;

use counting::Counting;
use llm::config::Config;
use llm::decoder::Decoder;

const BATCH: usize = 8;
const LENGTH: usize = 256;
const ROUNDS: usize = 5;

#[global_allocator]
static ALLOCATOR: Counting<CachingAllocator> = Counting(CachingAllocator);

fn main() -> Result<()> {
    let config = Config::parse(&json!({
        "model_type": "llama", "num_hidden_layers": 24, "hidden_size": 256, "num_attention_heads": 4,
        "intermediate_size": 704, "vocab_size": 8192, "max_position_embeddings": LENGTH, "rms_norm_eps": 1e-5,
    }))?;
    let variables = nn::VarMap::new();
    let vb = nn::var_builder(&variables, DType::F32, &Device::Cpu);
    let tokens = Generator::new(0).randint(0..8192, (BATCH, LENGTH), DType::U32, &Device::Cpu)?;

    let (mut seconds, mut bytes) = ([Vec::new(), Vec::new()], [0; 2]);
    for recomputes in [false, true].repeat(ROUNDS) {
        let decoder = Decoder::new(&config, LENGTH, vb.clone())?.recomputing(recomputes);
        let gradients: usize = variables
            .all_vars()
            .iter()
            .map(|var| 4 * var.elem_count())
            .sum();
        let start = Instant::now();
        let peak =
            counting::peak_bytes(|| decoder.summed_loss(&tokens, &tokens)?.backward().map(drop))?;
        seconds[usize::from(recomputes)].push(start.elapsed().as_secs_f64());
        bytes[usize::from(recomputes)] = peak - gradients;
    }
    let [plain, recomputed] = seconds.map(|mut all| {
        all.sort_by(f64::total_cmp);
        all[ROUNDS / 2]
    });
    let [all, kept] = bytes.map(|bytes| bytes as f64 / f64::from(1 << 20));
    println!(
        "activations: {all:.0} MiB, and {kept:.0} MiB with recompute: {:.2} of them (target: 0.2)",
        kept / all
    );
    println!(
        "time: {plain:.2} s, and {recomputed:.2} s with recompute: {:.2} times (target: 1.4)",
        recomputed / plain
    );
    Ok(())
}
