//! The `config.json` of a Llama or a Qwen.

use std::f32::consts::TAU;

use anyhow::{Result, ensure};
use candle_core::DType;
use serde::Deserialize;
use serde_json::{Value, json};

const MAX_LAYERS: usize = 4096;
/// No product of two sizes overflows.
const MAX_SIZE: usize = 1 << 24;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Family {
    Llama,
    Qwen2,
    Qwen3,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Config {
    pub model_type: Family,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f64,
    #[serde(default)]
    pub attention_bias: bool,
    #[serde(default)]
    pub mlp_bias: bool,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    pub pad_token_id: Option<i64>,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    rope_theta: Option<f32>,
    rope_scaling: Option<Stretch>,
    #[serde(flatten)]
    ending: Ending,
}

/// What `config.json` and `generation_config.json` both may say.
#[derive(Clone, Debug, Deserialize)]
pub struct Ending {
    eos_token_id: Option<OneOrMany>,
}

impl Ending {
    pub fn tokens(&self) -> &[u32] {
        match &self.eos_token_id {
            Some(OneOrMany::One(token)) => std::slice::from_ref(token),
            Some(OneOrMany::Many(tokens)) => tokens,
            None => &[],
        }
    }
}

/// How the rotary frequencies are lowered for long texts.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(tag = "rope_type", rename_all = "lowercase")]
enum Stretch {
    Default,
    Linear {
        factor: f32,
    },
    Llama3 {
        factor: f32,
        low_freq_factor: f32,
        high_freq_factor: f32,
        original_max_position_embeddings: f32,
    },
}

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged)]
enum OneOrMany {
    One(u32),
    Many(Vec<u32>),
}

impl Config {
    /// Refuses what the decoder would ignore, and so silently get wrong.
    pub fn parse(json: &Value) -> Result<Self> {
        ensure!(json.is_object(), "expected an object");
        let mut json = json.clone();
        // transformers 5 keeps all rotary settings here, and early versions said `type`.
        if json["rope_parameters"].is_object() {
            json["rope_scaling"] = json["rope_parameters"].clone();
        }
        if let Value::Object(rope) = json["rope_scaling"].clone() {
            json["rope_scaling"]["rope_type"] = json!(rope.get("rope_type").or(rope.get("type")));
            for key in ["rope_theta", "partial_rotary_factor"]
                .into_iter()
                .filter(|&key| rope.contains_key(key))
            {
                json[key] = rope[key].clone();
            }
        }
        for (key, usual) in [
            ("hidden_act", json!("silu")),
            ("partial_rotary_factor", json!(1.0)),
            ("rope_interleaved", json!(false)),
            ("use_sliding_window", json!(false)),
        ] {
            let value = &json[key];
            ensure!(
                value.is_null() || *value == usual,
                "{key} is {value}, but this decoder has only {usual}"
            );
        }
        let config: Self = serde_json::from_value(json)?;
        config.check_sizes()?;
        Ok(config)
    }

    fn check_sizes(&self) -> Result<()> {
        let (heads, groups) = (self.num_attention_heads, self.key_value_heads());
        let sizes = [
            heads,
            groups,
            self.hidden_size,
            self.intermediate_size,
            self.vocab_size,
            self.max_position_embeddings,
        ];
        let is_sane = |size: usize| (1..=MAX_SIZE).contains(&size);
        ensure!(
            sizes.into_iter().all(is_sane) && is_sane(self.head_size()),
            "a size is zero, or above {MAX_SIZE}"
        );
        ensure!(
            self.num_hidden_layers <= MAX_LAYERS,
            "there are more than {MAX_LAYERS} layers"
        );
        ensure!(
            heads.is_multiple_of(groups),
            "{heads} heads in {groups} groups do not come out even"
        );
        Ok(())
    }

    pub fn key_value_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub fn head_size(&self) -> usize {
        self.head_dim
            .unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    /// The tokens that end a text.
    pub fn end_tokens(&self) -> &[u32] {
        self.ending.tokens()
    }

    /// The angle by which each pair of a head turns from one position to the next.
    pub fn frequencies(&self) -> Vec<f32> {
        let (theta, size) = (self.rope_theta.unwrap_or(1e4), self.head_size());
        let plain = (0..size / 2).map(|pair| theta.powf((2 * pair) as f32 / size as f32).recip());
        let stretched = |frequency: f32| match self.rope_scaling {
            None | Some(Stretch::Default) => frequency,
            Some(Stretch::Linear { factor }) => frequency / factor,
            Some(Stretch::Llama3 {
                factor,
                low_freq_factor: low,
                high_freq_factor: high,
                original_max_position_embeddings: length,
            }) => {
                // A pair that turned often within the original length keeps its frequency.
                let kept = ((length * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                frequency * (kept + (1.0 - kept) / factor)
            }
        };
        plain.map(stretched).collect()
    }
}

/// The dtype that the model was published in.
pub fn stored_dtype(json: &Value) -> DType {
    match json["dtype"].as_str().or(json["torch_dtype"].as_str()) {
        Some("bfloat16") => DType::BF16,
        Some("float16") => DType::F16,
        _ => DType::F32,
    }
}
