//! What each narrow format costs a language model.
//!
//! ```text
//! cargo run --release --example llm_fp8 -- README.md
//! cargo run --release --example llm_fp8 -- --format e4m3:row --save smol-fp8
//! ```

#[path = "../llm/mod.rs"]
mod llm;
mod model;
mod run;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use candle_accelerator as accel;
use candle_core::DType;
use clap::Parser;
use indicatif::HumanBytes;

use llm::pretrained::{DEFAULT_MODEL, Pretrained};
use llm::scheme::Scheme;
use model::Model;

/// Compares narrow formats on a Llama or a Qwen, or saves the model in one.
#[derive(Parser)]
struct Args {
    /// A UTF-8 file to measure perplexity on
    #[arg(required_unless_present = "save")]
    text: Option<PathBuf>,
    /// A name on the Hugging Face Hub, or a folder
    #[arg(long, default_value = DEFAULT_MODEL)]
    model: String,
    /// The rows of the table: `original` or FORMAT:SCALING
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "original,e4m3:tensor,e4m3:row,e4m3:128x128,e4m3:mx-floor,e2m3:mx-floor,e2m1:mx-floor,e2m1:nvfp4"
    )]
    compare: Vec<Scheme>,
    /// How much of the text to score
    #[arg(long, default_value = "2048")]
    max_tokens: NonZeroUsize,
    /// The text is scored in separate windows of this many tokens
    #[arg(long, default_value = "512")]
    context: NonZeroUsize,
    /// The format for --save
    #[arg(long, default_value = "e4m3:row")]
    format: Scheme,
    /// A new folder to save the quantised model in
    #[arg(long)]
    save: Option<PathBuf>,
    /// Such as cpu or cuda:1 [default: the GPU if there is one]
    #[arg(long)]
    device: Option<String>,
    /// The dtype that the model runs in
    #[arg(long, default_value = "f32", value_parser = ["f32", "bf16", "f16"])]
    dtype: String,
}

fn main() -> Result<()> {
    let args = Args::parse();
    // What can fail at once does so before the download.
    let text = args.text.as_deref().map(llm::text::read).transpose()?;
    if let Some(target) = &args.save {
        ensure!(!target.exists(), "{} already exists", target.display());
    }
    let device = args
        .device
        .as_ref()
        .map_or_else(accel::detect_default_device, accel::device)?;
    let dtype: DType = args.dtype.parse()?;

    let model = Model::new(Pretrained::find(&args.model)?, dtype, &device);

    if let Some(text) = text {
        compare(&model, &text, &args)?;
    }
    if let Some(target) = &args.save {
        let saved = model.save(args.format, target);
        saved.with_context(|| format!("saving {}", target.display()))?;
        println!("saved as {} in {}", args.format, target.display());
    }
    Ok(())
}

fn compare(model: &Model, text: &str, args: &Args) -> Result<()> {
    let mut tokens = model.source.tokens(text.trim_start(), true)?;
    let all = tokens.len();
    tokens.truncate(args.max_tokens.get());
    println!(
        "{} on {} of the text's {all} tokens\n",
        args.model,
        tokens.len()
    );
    println!(
        "{:<16} {:>9} {:>11} {:>11}  worst layer",
        "format", "loss", "perplexity", "size"
    );
    for &scheme in &args.compare {
        let loss = run::loss(model, scheme, &tokens, args.context.get())?;
        let survey = model.survey(scheme)?;
        let size = HumanBytes(survey.bytes as u64).to_string();
        let worst = survey.worst.map_or("-".into(), |(name, report)| {
            format!(
                "{} ({:.1} dB)",
                name.trim_end_matches(".weight"),
                report.snr_db
            )
        });
        println!(
            "{scheme:<16} {loss:>9.6} {:>11.3} {size:>11}  {worst}",
            loss.exp()
        );
    }
    Ok(())
}
