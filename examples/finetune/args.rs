//! The command line.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use candle_accelerator::Precision;
use candle_accelerator::nn::Fp8Recipe;
use candle_core::DType;
use clap::{Parser, ValueEnum};

use super::llm::pretrained::DEFAULT_MODEL;

/// Fine-tunes a Llama or a Qwen, in full or with LoRA.
#[derive(Parser)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    /// A UTF-8 text, or a .jsonl file whose lines have `text`, `prompt` and `completion`, or `messages`
    pub data: PathBuf,
    /// A name on the Hugging Face Hub, or a folder
    #[arg(long, default_value = DEFAULT_MODEL)]
    pub model: String,
    /// A new folder for the model, the plot and the checkpoint
    #[arg(long, default_value = "finetuned", value_name = "FOLDER")]
    pub output: PathBuf,
    /// Train adapters of this rank in place of the whole model
    #[arg(long, value_name = "RANK")]
    pub lora: Option<NonZeroUsize>,
    /// The adapters count for this over their rank [default: twice the rank]
    #[arg(long, requires = "lora")]
    pub alpha: Option<f64>,
    /// The layers that get adapters
    #[arg(
        long,
        requires = "lora",
        value_delimiter = ',',
        default_value = "q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj"
    )]
    pub layers: Vec<String>,
    /// bf16 and fp8 keep the model in BF16, and what is trained also in F32
    #[arg(long, default_value = "f32", ignore_case = true)]
    pub precision: Arithmetic,
    /// Run each block again in the backward pass, which saves memory
    #[arg(long)]
    pub recompute: bool,
    /// How many batches to train on [default: one pass over the data]
    #[arg(long)]
    pub steps: Option<NonZeroUsize>,
    /// The sequences of one step, over all ranks
    #[arg(long, default_value = "8")]
    pub batch: NonZeroUsize,
    /// The sequences that a rank holds at once
    #[arg(long, default_value = "4")]
    pub micro_batch: NonZeroUsize,
    /// The most tokens in a sequence
    #[arg(long, default_value = "256")]
    pub length: NonZeroUsize,
    /// The peak of the schedule [default: 2e-4 with LoRA, and else 2e-5]
    #[arg(long)]
    pub learning_rate: Option<f64>,
    /// The steps until that peak, after which the rate falls along a cosine [default: a twentieth]
    #[arg(long, value_name = "STEPS")]
    pub warm_up: Option<usize>,
    /// For the matrices only
    #[arg(long, default_value_t = 0.01)]
    pub weight_decay: f64,
    /// The largest norm of a step's gradients
    #[arg(long, default_value_t = 1.0)]
    pub clip: f64,
    /// The share of the sequences that is kept for the validation loss, up to 256 of them
    #[arg(long, default_value_t = 0.05, value_name = "SHARE")]
    pub validation: f64,
    /// Validate, plot and write the checkpoint after this many steps
    #[arg(long, default_value = "50", value_name = "STEPS")]
    pub every: NonZeroUsize,
    /// Fixes the order of the data and the adapters' first values
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
    /// Take the sequences in the order of the file
    #[arg(long)]
    pub in_order: bool,
    /// Write the checkpoint and stop, once this many steps of the run are done
    #[arg(long, value_name = "STEPS")]
    pub stop_after: Option<NonZeroUsize>,
    /// Go on from the checkpoint in the output folder; give the same settings again
    #[arg(long)]
    pub resume: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Arithmetic {
    F32,
    Bf16,
    Fp8,
}

impl Arithmetic {
    /// That of the model.
    pub fn dtype(self) -> DType {
        if self == Self::F32 {
            DType::F32
        } else {
            DType::BF16
        }
    }

    pub fn autocast(self) -> Precision {
        match self {
            Self::F32 => Precision::F32,
            Self::Bf16 => Precision::BF16,
            Self::Fp8 => Precision::Fp8(Fp8Recipe::Rowwise),
        }
    }
}

impl Args {
    /// What can fail at once does so before the download.
    pub fn check(&self, ranks: usize) -> Result<()> {
        ensure!(
            ranks <= self.batch.get(),
            "{ranks} ranks cannot split a batch of {}",
            self.batch
        );
        ensure!(
            (0.0..1.0).contains(&self.validation),
            "--validation must be from 0 to below 1, not {}",
            self.validation
        );
        for (flag, value) in [("learning-rate", self.peak_rate()), ("clip", self.clip)] {
            ensure!(value > 0.0, "--{flag} must be above 0, not {value}");
        }
        ensure!(
            !self.layers.iter().any(|layer| layer == "lm_head"),
            "lm_head cannot have an adapter, because the loss reads its weight itself"
        );
        let output = self.output.display();
        let is_used = self
            .output
            .read_dir()
            .is_ok_and(|mut entries| entries.next().is_some());
        match self.resume {
            true => ensure!(
                self.checkpoint().is_file(),
                "{output} has no checkpoint to resume from"
            ),
            false => ensure!(
                !is_used,
                "{output} is not empty: add --resume, or name another --output"
            ),
        }
        Ok(())
    }

    pub fn peak_rate(&self) -> f64 {
        self.learning_rate
            .unwrap_or(if self.lora.is_some() { 2e-4 } else { 2e-5 })
    }

    /// In a folder of its own, since some programs take every safetensors file for weights.
    pub fn checkpoint(&self) -> PathBuf {
        self.output.join("checkpoint/state.safetensors")
    }

    /// The settings that a resumed run must share with the first, besides its data and its steps.
    pub fn outline(&self) -> String {
        let adapters = (self.lora, self.alpha, &self.layers);
        let update = (self.peak_rate(), self.warm_up, self.weight_decay, self.clip);
        format!(
            "{:?}",
            (
                &self.model,
                adapters,
                update,
                self.precision,
                self.batch,
                self.seed,
                self.in_order
            )
        )
    }
}
