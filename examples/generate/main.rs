//! Streams text from a Llama or a Qwen, whose weights stay in FP8 or FP4.
//!
//! ```sh
//! cargo run --release --example generate -- --format e4m3:row "The capital of France is"
//! cargo run --release --example generate -- --chat --temperature 0.7 "Why is the sky blue?" "What is Rust?"
//! ```

#[path = "../llm/mod.rs"]
mod llm;
mod run;

use std::io::{self, Write};
use std::num::NonZeroUsize;

use anyhow::{Error, Result};
use candle_accelerator::random::TokenSampler;
use candle_accelerator::{self as accel, CachingAllocator, cuda};
use candle_core::{DType, Device};
use clap::Parser;
use indicatif::HumanBytes;
use serde_json::json;

use llm::pretrained::{DEFAULT_MODEL, Pretrained};
use llm::scheme::Scheme;
use llm::template::Template;
use run::Job;

#[global_allocator]
static ALLOCATOR: CachingAllocator = CachingAllocator;

/// Continues texts with a Llama or a Qwen, and says how fast and in how much memory.
#[derive(Parser)]
struct Args {
    /// Several are run as one batch
    #[arg(required = true)]
    prompts: Vec<String>,
    /// A name on the Hugging Face Hub, or a folder
    #[arg(long, default_value = DEFAULT_MODEL)]
    model: String,
    /// `original` for the weights as they are stored, or FORMAT:SCALING, such as e4m3:row or e2m1:nvfp4
    #[arg(long, default_value = "original")]
    format: Scheme,
    /// The same for the embedding and the head [default: e4m3:row if --format rounds]
    #[arg(long)]
    head_format: Option<Scheme>,
    /// Takes each prompt as a user's message, in the model's chat template
    #[arg(long)]
    chat: bool,
    /// The most tokens to add to a prompt
    #[arg(long, default_value = "128")]
    new_tokens: NonZeroUsize,
    /// Goes on past the token that ends a text
    #[arg(long)]
    endless: bool,
    /// 0 takes the likeliest token [default: 1 with --top-k or --top-p, and else 0]
    #[arg(long)]
    temperature: Option<f64>,
    /// Draws from only this many of the likeliest tokens
    #[arg(long)]
    top_k: Option<usize>,
    /// Draws from only the likeliest tokens whose probabilities add up to this
    #[arg(long)]
    top_p: Option<f64>,
    /// Repeats the draws of an earlier run
    #[arg(long)]
    seed: Option<u64>,
    /// Such as cpu or cuda:1 [default: the GPU if there is one]
    #[arg(long)]
    device: Option<String>,
    /// The dtype that the model computes in
    #[arg(long, default_value = "f32", value_parser = ["f32", "bf16", "f16"])]
    dtype: String,
}

fn main() -> Result<()> {
    let args = Args::parse();
    // What can fail at once does so before the download.
    let draws = args.top_k.is_some() || args.top_p.is_some();
    let sampler = TokenSampler::new(args.temperature.unwrap_or(draws.into()))
        .top_k(args.top_k)
        .top_p(args.top_p);
    sampler.validate()?;
    let device = args
        .device
        .as_ref()
        .map_or_else(accel::detect_default_device, accel::device)?;
    let dtype: DType = args.dtype.parse()?;
    if let Some(seed) = args.seed {
        accel::manual_seed(seed);
    }

    let model = Pretrained::find(&args.model)?;
    let template = Template::of(&model)?;
    let tokens = |prompt: &String| match args.chat {
        true => model.tokens(
            &template.render(
                &json!({"messages": [{"role": "user", "content": prompt}]}),
                true,
            )?,
            false,
        ),
        false => model.tokens(prompt, true),
    };
    let job = Job {
        prompts: args.prompts.iter().map(tokens).collect::<Result<_>>()?,
        new_tokens: args.new_tokens.get(),
        end_tokens: match args.endless {
            true => Vec::new(),
            false => model
                .end_tokens()?
                .into_iter()
                .chain(template.end_token(&model))
                .collect(),
        },
        sampler,
    };
    let head = match args.format {
        Scheme::Original => Scheme::Original,
        _ => "e4m3:row".parse()?,
    };
    let weights = run::rounded(
        model.weights.var_builder(dtype, &device),
        args.format,
        args.head_format.unwrap_or(head),
    );
    let decoder = job.decoder(&model.config, weights)?;

    // The first text appears as it grows, and the others at the end.
    let (mut streams, mut texts) = (Vec::new(), Vec::new());
    for (prompt, tokens) in args.prompts.iter().zip(&job.prompts) {
        let mut stream = model.tokenizer.decode_stream(true);
        // How a token is spelt can depend on those before it.
        for &token in tokens {
            stream.step(token).map_err(Error::msg)?;
        }
        streams.push(stream);
        texts.push(if args.chat {
            String::new()
        } else {
            prompt.clone()
        });
    }
    let mut out = io::stdout();
    let rates = job.run(&decoder, &device, |sequence, token| {
        texts[sequence].extend(streams[sequence].step(token).map_err(Error::msg)?);
        out.write_all(std::mem::take(&mut texts[0]).as_bytes())?;
        Ok(out.flush()?)
    })?;
    writeln!(out, "{}", texts.join("\n\n"))?;

    eprintln!("\nprompt: {}\ndecoding: {}", rates.prompt, rates.decoding);
    report_memory(&device)
}

fn report_memory(device: &Device) -> Result<()> {
    if let Some(usage) = memory_stats::memory_stats() {
        eprintln!("memory: {} resident", HumanBytes(usage.physical_mem as u64));
    }
    if device.is_cuda() {
        let stats = cuda::memory_stats(device)?;
        let [now, most] =
            [stats.allocated, stats.peak_allocated].map(|bytes| HumanBytes(bytes as u64));
        eprintln!("GPU memory: {now} of tensors, and {most} at most");
    }
    Ok(())
}
