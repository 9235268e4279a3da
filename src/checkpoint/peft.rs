//! LoRA adapters in the folder that Hugging Face's PEFT reads and writes.

use std::collections::BTreeMap;
use std::path::Path;

use candle_core::{DType, Device, Tensor};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::json::{self, read_json};
use super::{Checkpoint, write};
use crate::error::{Error, Result};

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
const PREFIX: &str = "base_model.model.";
/// A, which is `[rank, in]`, and B, which is `[out, rank]`.
pub(crate) const PARTS: [&str; 2] = [".lora_A.weight", ".lora_B.weight"];

/// Settings that we follow, or that change nothing of what stored adapters compute. The tensors'
/// names say which layers have one. Any other setting must be off.
const UNDERSTOOD: [&str; 17] = [
    "r",
    "lora_alpha",
    "use_rslora",
    "base_model_name_or_path",
    "auto_mapping",
    "eva_config",
    "exclude_modules",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "lora_dropout",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "target_modules",
    "task_type",
];

/// Under PEFT's names.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Settings {
    pub r: usize,
    pub lora_alpha: f64,
    #[serde(default)]
    pub use_rslora: bool,
    pub base_model_name_or_path: Option<String>,
    pub task_type: Option<String>,
}

impl Settings {
    pub(crate) fn check(&self) -> Result<(), String> {
        match self.r {
            0 => Err("the rank must be at least 1".into()),
            _ if !self.lora_alpha.is_finite() => Err(format!("alpha is {}", self.lora_alpha)),
            _ => Ok(()),
        }
    }

    pub(crate) fn scale(&self) -> f64 {
        let rank = self.r as f64;
        self.lora_alpha / if self.use_rslora { rank.sqrt() } else { rank }
    }
}

pub(crate) fn part_name(layer: &str, part: &str) -> String {
    format!("{layer}{part}")
}

/// `tensors` go by their [`part_name`]s.
pub(crate) fn save(
    folder: &Path,
    settings: &Settings,
    tensors: BTreeMap<String, Tensor>,
) -> Result<()> {
    let mut config = serde_json::json!(settings);
    config["peft_type"] = "LORA".into();
    config["target_modules"] = tensors
        .keys()
        .filter_map(|name| name.strip_suffix(PARTS[0]))
        .collect();

    std::fs::create_dir_all(folder).map_err(|cause| Error::io(folder, cause))?;
    let named = tensors
        .into_iter()
        .map(|(name, tensor)| (format!("{PREFIX}{name}"), tensor.into()));
    write::commit([
        write::stage_tensors(&folder.join(WEIGHTS), &Vec::from_iter(named))?,
        json::stage(&folder.join(CONFIG), &config)?,
    ])
}

/// With each layer's [`PARTS`], in F32.
pub(crate) fn load(
    folder: &Path,
    device: &Device,
) -> Result<(Settings, BTreeMap<String, [Tensor; 2]>)> {
    let invalid = |reason: String| Error::data(format!("adapter in {}", folder.display()), reason);
    let settings = parse(read_json(&folder.join(CONFIG))?).map_err(invalid)?;
    let file = Checkpoint::open(folder.join(WEIGHTS))?;
    let mut adapters = BTreeMap::new();
    for name in file.names() {
        let layer = PARTS
            .iter()
            .find_map(|part| name.strip_prefix(PREFIX)?.strip_suffix(part));
        let layer = layer
            .ok_or_else(|| invalid(format!("{name:?} is no part of a linear layer's adapter")))?;
        if adapters.contains_key(layer) {
            continue;
        }
        let [down, up] = PARTS.map(|part| format!("{PREFIX}{layer}{part}"));
        match (file.shape(&down), file.shape(&up)) {
            (Some(&[a, _]), Some(&[_, b])) if [a, b] == [settings.r; 2] => {}
            (a, b) => {
                let rank = settings.r;
                return Err(invalid(format!(
                    "{layer:?} needs an A and a B of rank {rank}, but has {a:?} and {b:?}"
                )));
            }
        }
        let [down, up] = [down, up].map(|name| file.load(&name, device)?.to_tensor(DType::F32));
        adapters.insert(layer.to_owned(), [down?, up?]);
    }
    match adapters.is_empty() {
        true => Err(invalid(format!("{WEIGHTS} holds no tensor"))),
        false => Ok((settings, adapters)),
    }
}

fn parse(config: Value) -> Result<Settings, String> {
    if config["peft_type"] != "LORA" {
        return Err(format!(
            "its peft_type is {}, not \"LORA\"",
            config["peft_type"]
        ));
    }
    let mut all = config.as_object().into_iter().flatten();
    if let Some((key, value)) = all.find(|(key, value)| !is_implemented(key, value)) {
        return Err(format!(
            "it has {key} = {value}, which this crate does not implement"
        ));
    }
    let settings: Settings = json::typed(&config).map_err(|error| format!("{CONFIG}: {error}"))?;
    settings.check().map(|()| settings)
}

fn is_implemented(key: &str, value: &Value) -> bool {
    match (key, value) {
        ("peft_type", _) | (_, Value::Null | Value::Bool(false)) => true,
        ("bias", _) => value == "none",
        // The other methods, such as PiSSA, change the pretrained weights too.
        ("init_lora_weights", Value::String(method)) => {
            ["gaussian", "eva", "orthogonal"].contains(&&**method)
        }
        ("init_lora_weights", _) => true,
        (_, Value::Array(items)) if items.is_empty() => true,
        (_, Value::Object(fields)) if fields.is_empty() => true,
        _ => UNDERSTOOD.contains(&key),
    }
}
