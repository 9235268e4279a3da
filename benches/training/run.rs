//! Times whole training steps, and prints one line of JSON. They are those of a small Llama, of a CNN,
//! or of LoRA on a pretrained model. `scripts/compare.py` runs it beside PyTorch.

#[path = "cnn.rs"]
mod cnn;
#[path = "llama.rs"]
mod llama;
#[path = "lora.rs"]
mod lora;

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use candle_accelerator::{self as accel, Precision, cuda};
use candle_core::{DType, Device, Tensor};
use clap::Parser;

use llama::{Config, Trainer, Variant};

const CONFIG: Config = Config {
    layers: 4,
    heads: 4,
    head_size: 64,
    mlp: 704,
    vocabulary: 8192,
    batch: 8,
    length: 256,
};

#[derive(Parser)]
struct Args {
    #[arg(long, default_value = "fused")]
    variant: Variant,
    /// Train adapters on the model in this folder, in place of the small Llama
    #[arg(long, value_name = "FOLDER")]
    lora: Option<PathBuf>,
    /// Train a residual CNN, in place of the small Llama
    #[arg(long, conflicts_with = "lora")]
    cnn: bool,
    /// Multiply in BF16, whatever the dtype
    #[arg(long)]
    autocast: bool,
    #[arg(long, default_value = "cpu")]
    device: String,
    #[arg(long, default_value = "f32")]
    dtype: DType,
    #[arg(long, default_value_t = 6)]
    steps: usize,
    /// Write the first weights and the batch into this folder, for a peer to start from
    #[arg(long, value_name = "FOLDER")]
    save: Option<PathBuf>,
    /// cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

/// Forward, backward and the update. It gives the loss.
type Step = Box<dyn FnMut() -> candle_core::Result<Tensor>>;

fn small_llama(args: &Args, device: &Device) -> Result<Step> {
    let mut trainer = Trainer::new(CONFIG, args.variant, args.dtype, device)?;
    if let Some(folder) = &args.save {
        let weights = trainer.weights.all().into_iter().enumerate();
        let mut tensors: HashMap<_, _> = weights
            .map(|(index, weight)| (index.to_string(), weight.into_inner()))
            .collect();
        tensors.insert("tokens".into(), trainer.tokens.to_dtype(DType::I64)?);
        candle_core::safetensors::save(&tensors, folder.join("start.safetensors"))?;
    }
    Ok(Box::new(move || trainer.step()))
}

pub fn main() -> Result<()> {
    let args = Args::parse();
    let device = accel::device(&args.device)?;
    let before = resident("VmRSS:");
    let mut step: Step = match &args.lora {
        Some(model) => Box::new(lora::step(
            model,
            args.dtype,
            &device,
            args.save.as_deref(),
        )?),
        None if args.cnn => Box::new(cnn::step(args.dtype, &device, args.save.as_deref())?),
        None => small_llama(&args, &device)?,
    };
    let precision = if args.autocast {
        Precision::BF16
    } else {
        Precision::F32
    };
    // The peak is that of the steps, and not that of loading.
    let _ = std::fs::write("/proc/self/clear_refs", "5");

    let (mut seconds, mut losses) = (Vec::new(), Vec::new());
    for _ in 0..args.steps {
        device.synchronize()?;
        let start = Instant::now();
        losses.push(accel::autocast(precision, &mut step)?.to_scalar::<f32>()?);
        seconds.push(start.elapsed().as_secs_f64());
    }
    let peak = match device {
        Device::Cuda(_) => Some(cuda::memory_stats(&device)?.peak_allocated),
        _ => resident("VmHWM:")
            .zip(before)
            .map(|(peak, before)| peak - before),
    };
    println!(
        "{}",
        serde_json::json!({ "seconds": seconds, "losses": losses, "peak": peak })
    );
    Ok(())
}

/// A figure in bytes of the process's memory, which Linux keeps.
fn resident(field: &str) -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status
        .split_whitespace()
        .skip_while(|&word| word != field)
        .nth(1)?;
    Some(1024 * kibibytes.parse::<usize>().ok()?)
}
