//! A LoRA step on a pretrained model. `scripts/lora_step.py` is the same with `peft`.

#[allow(dead_code, reason = "the examples use the rest")]
#[path = "../../examples/llm"]
mod llm {
    pub mod config;
    pub mod decoder;
}

use std::fs;
use std::path::Path;

use anyhow::Result;
use candle_accelerator::nn::{AdamW, Fp8Checkpoint, Lora, Optimizer};
use candle_accelerator::random::{self, Generator};
use candle_core::{DType, Device, Tensor};

use llm::config::Config;
use llm::decoder::Decoder;

const RANK: usize = 8;
const TOKENS: usize = 64;
const LAYERS: [&str; 7] = [
    "q_proj",
    "k_proj",
    "v_proj",
    "o_proj",
    "gate_proj",
    "up_proj",
    "down_proj",
];

pub fn step(
    model: &Path,
    dtype: DType,
    device: &Device,
    save: Option<&Path>,
) -> Result<impl FnMut() -> candle_core::Result<Tensor> + use<>> {
    random::manual_seed(0);
    let config = Config::parse(&serde_json::from_slice(&fs::read(
        model.join("config.json"),
    )?)?)?;
    let lora = Lora::new(RANK, 2.0 * RANK as f64, LAYERS);
    let weights = Fp8Checkpoint::open(model)?.var_builder(dtype, device);
    let decoder = lora.attach(weights, |vb| Decoder::new(&config, TOKENS, vb))?;
    let tokens = Generator::new(1).randint(
        0..config.vocab_size as i64,
        (1, TOKENS + 1),
        DType::I64,
        device,
    )?;
    if let Some(folder) = save {
        lora.save(folder)?;
        tokens.save_safetensors("tokens", folder.join("start.safetensors"))?;
    }
    let mut optimiser = AdamW::new_lr(lora.variables().all_vars(), 1e-4)?;
    Ok(move || {
        let sum =
            decoder.summed_loss(&tokens.narrow(1, 0, TOKENS)?, &tokens.narrow(1, 1, TOKENS)?)?;
        let loss = (sum / TOKENS as f64)?;
        optimiser.backward_step(&loss)?;
        Ok(loss.detach())
    })
}
