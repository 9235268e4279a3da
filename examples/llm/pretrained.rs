//! A model's folder, as transformers reads and writes it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, ensure};
use candle_accelerator::fp8::Stored;
use candle_accelerator::nn::Fp8Checkpoint;
use candle_accelerator::save_file;
use candle_core::DType;
use serde_json::Value;
use tokenizers::Tokenizer;

use super::config::{self, Config, Ending};
use super::hub::{EXTRAS, Hub};
use super::text;

pub const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

pub struct Pretrained {
    pub config: Config,
    pub tokenizer: Tokenizer,
    pub weights: Fp8Checkpoint,
    pub folder: PathBuf,
    json: Value,
}

impl Pretrained {
    /// A folder, or else a name on the Hugging Face Hub.
    pub fn find(model: &str) -> Result<Self> {
        if Path::new(model).is_dir() {
            return Self::open(model.as_ref());
        }
        Self::open(&Hub::from_env()?.fetch(model)?)
    }

    /// No weight is read yet.
    pub fn open(folder: &Path) -> Result<Self> {
        let reading = |file| format!("reading {}", folder.join(file).display());
        let weights = Fp8Checkpoint::open(folder)?;
        let json = serde_json::from_str(&weights.config()?)?;
        let config = Config::parse(&json).with_context(|| reading("config.json"))?;
        let tokenizer = text::read(&folder.join("tokenizer.json"))?.parse::<Tokenizer>();
        let mut tokenizer = tokenizer
            .map_err(Error::msg)
            .with_context(|| reading("tokenizer.json"))?;
        tokenizer
            .with_padding(None)
            .with_truncation(None)
            .map_err(Error::msg)?;
        Ok(Self {
            config,
            tokenizer,
            weights,
            folder: folder.to_owned(),
            json,
        })
    }

    /// With those that the tokenizer puts around a whole text, if `is_whole`.
    pub fn tokens(&self, text: &str, is_whole: bool) -> Result<Vec<u32>> {
        let encoding = self
            .tokenizer
            .encode_fast(text, is_whole)
            .map_err(Error::msg)?;
        let (tokens, known) = (encoding.get_ids(), self.config.vocab_size);
        ensure!(
            tokens.iter().all(|&token| (token as usize) < known),
            "the tokenizer does not belong to this model, which has only {known} tokens"
        );
        Ok(tokens.to_vec())
    }

    /// The tokens at which generation stops.
    pub fn end_tokens(&self) -> Result<Vec<u32>> {
        let mut tokens = self.config.end_tokens().to_vec();
        let path = self.folder.join("generation_config.json");
        if path.exists() {
            tokens.extend(text::read_json::<Ending>(&path)?.tokens());
        }
        Ok(tokens)
    }

    /// Those of the weights. Some files also hold a rotary table, or a copy of a tied embedding.
    pub fn names(&self) -> Vec<&str> {
        let is_spare = |name: &str| {
            name.ends_with(".inv_freq")
                || self.config.tie_word_embeddings && name == "lm_head.weight"
        };
        self.weights
            .names()
            .filter(|name| !is_spare(name))
            .collect()
    }

    pub fn stored_dtype(&self) -> DType {
        config::stored_dtype(&self.json)
    }

    /// Writes this model with other weights, whose plain ones have `dtype`, into a folder that exists.
    pub fn write(&self, folder: &Path, weights: Vec<(&str, Stored)>, dtype: DType) -> Result<()> {
        for file in ["tokenizer.json"].iter().chain(&EXTRAS) {
            if self.folder.join(file).exists() {
                save_file(folder.join(file), fs::read(self.folder.join(file))?)?;
            }
        }
        let mut json = self.json.clone();
        for key in ["dtype", "torch_dtype"] {
            json[key] = match dtype {
                DType::BF16 => "bfloat16".into(),
                DType::F16 => "float16".into(),
                _ => "float32".into(),
            };
        }
        Ok(Fp8Checkpoint::save(folder, &json.to_string(), weights)?)
    }
}
