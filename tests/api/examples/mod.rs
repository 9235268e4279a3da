//! The language-model examples, on small models that the tests make.

#[path = "../../../examples"]
mod source {
    pub mod llm;
    pub mod llm_fp8 {
        pub use super::llm;
        pub mod model;
        pub mod run;
    }
    pub mod generate {
        pub use super::llm;
        pub mod run;
    }
    pub mod finetune {
        pub use super::llm;
        pub mod args;
        pub mod data;
        pub mod history;
        pub mod run;
        mod tuned;
    }
}

mod finetune;
mod generate;
mod hub;
mod llm;
mod llm_fp8;

use std::collections::HashMap;
use std::fs;

use candle_accelerator::nn::{VarBuilder, VarMap};
use candle_core::{DType, Device, Tensor};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::matmul::uneven;
use crate::support::{Result, test_file};
use source::llm::config::Config;
use source::llm::decoder::Decoder;

/// That of a folder of `tests/reference/models`.
pub fn reference_decoder(family: &str, vb: VarBuilder) -> candle_core::Result<Decoder> {
    let path = test_file(&format!("reference/models/{family}/config.json"));
    let mut json: Value = source::llm::text::read_json(&path).unwrap();
    json["model_type"] = family.into();
    Decoder::new(&Config::parse(&json).unwrap(), 32, vb)
}

fn tiny_config() -> Value {
    json!({
        "model_type": "llama", "hidden_size": 16, "intermediate_size": 40, "vocab_size": 4,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
        "rms_norm_eps": 1e-5, "max_position_embeddings": 32, "torch_dtype": "bfloat16",
    })
}

/// A folder with a random Llama that knows four words, and its weights.
fn tiny_llama() -> Result<(TempDir, HashMap<String, Tensor>)> {
    let folder = tempfile::tempdir()?;
    let mut weights = HashMap::new();
    let variables = VarMap::new();
    Decoder::new(
        &Config::parse(&tiny_config())?,
        1,
        VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu),
    )?;
    for (name, variable) in variables.data().lock().unwrap().clone() {
        let seed = crc32fast::hash(name.as_bytes()).into();
        weights.insert(
            name,
            (uneven(seed, variable.dims()) * 0.4)?.to_dtype(DType::BF16)?,
        );
    }
    let tokenizer = json!({
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": {"a": 0, "b": 1, "c": 2, "d": 3, "e": 4}, "unk_token": "a"},
    });
    candle_core::safetensors::save(&weights, folder.path().join("model.safetensors"))?;
    fs::write(folder.path().join("config.json"), tiny_config().to_string())?;
    fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string())?;
    Ok((folder, weights))
}
