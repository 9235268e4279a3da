//! Fine-tunes a Llama or a Qwen on a text or on JSON Lines, and writes a folder that transformers loads.
//!
//! ```sh
//! cargo run --release --example finetune -- chats.jsonl --lora 8 --output tuned
//! torchrun --no-python --nproc-per-node 2 target/release/examples/finetune book.txt --precision fp8
//! ```

mod args;
mod data;
mod history;
#[path = "../llm/mod.rs"]
mod llm;
mod run;
mod tuned;

use candle_accelerator::CachingAllocator;
use candle_accelerator::distributed::Communicator;
use clap::Parser;

#[global_allocator]
static ALLOCATOR: CachingAllocator = CachingAllocator;

fn main() -> anyhow::Result<()> {
    // Without a launcher, this is a world of one on the detected device.
    run::finetune(&args::Args::parse(), &Communicator::from_env()?)
}
