//! What a model's configuration says about its weights, and whether we can honour it.

use serde_json::Value;

use super::files::{CONFIG, Files};
use crate::error::Result;
use crate::fp8::Scaling;

const MODELOPT_CONFIG: &str = "hf_quant_config.json";
/// Where `config.json` may describe a quantisation.
pub(super) const SECTIONS: [&str; 3] = [
    "/quantization_config",
    "/text_config/quantization_config",
    "/compression_config",
];
/// The `quant_method` of a model that is in our own layout.
pub(super) const OWN_METHOD: &str = "candle-accelerator";

const METHODS: &[&str] = &[
    "compressed-tensors",
    "fbgemm_fp8",
    "fp8",
    "modelopt",
    "modelopt_fp4",
    "mxfp4",
    "mxfp8",
    OWN_METHOD,
];
/// compressed-tensors' formats.
const FORMATS: &[&str] = &[
    "dense",
    "float-quantized",
    "mixed-precision",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
];
/// ModelOpt's algorithms. Some differ only in their activations.
const ALGORITHMS: &[&str] = &[
    "FP8",
    "FP8_PB_WO",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "MIXED_PRECISION",
    "MXFP4",
    "MXFP8",
    "NVFP4",
    "W4A16_MXFP4",
    "W4A16_NVFP4",
    "W4A8_MXFP4_FP8",
    "W4A8_NVFP4_FP8",
];
/// The places of a transform that was folded into the weights before they were saved.
const OFFLINE: &[&str] = &["weight_input", "weight_output"];

pub(super) struct Declared {
    /// Empty if it names none.
    pub scalings: Vec<Scaling>,
    /// The scales were calibrated, but the weights were saved at full width.
    pub is_uncompressed: bool,
}

impl Declared {
    pub(super) fn read(files: &Files) -> Result<Self> {
        let (config, modelopt) = (files.json(CONFIG)?, files.json(MODELOPT_CONFIG)?);
        let is_filled =
            |section: &&Value| section.as_object().is_some_and(|fields| !fields.is_empty());
        let section = SECTIONS
            .iter()
            .filter_map(|place| config.pointer(place))
            .find(is_filled);
        let (section, modelopt) = (section.unwrap_or(&Value::Null), &modelopt["quantization"]);
        for (file, section) in [(CONFIG, section), (MODELOPT_CONFIG, modelopt)] {
            check(section).map_err(|reason| files.refusal(format!("its {file} {reason}")))?;
        }

        let by_group =
            members(&section["config_groups"]).filter_map(|group| of_group(&group["weights"]));
        let overall = section
            .get("weight_block_size")
            .and_then(|sides| match sides {
                Value::Null => Some(Scaling::Tensor),
                _ => block(&sides[0], &sides[1]),
            });
        let by_layer = [section, modelopt]
            .into_iter()
            .flat_map(with_layers)
            .filter_map(of_algorithm);
        let mut scalings: Vec<_> = by_group.chain(overall).chain(by_layer).collect();
        // Some configurations have a group for each layer.
        scalings.sort_by_key(|scaling| scaling.tile());
        scalings.dedup();
        Ok(Self {
            scalings,
            is_uncompressed: section["format"] == "dense",
        })
    }
}

/// The error names a setting that would change the model's results, and that we do not implement.
fn check(section: &Value) -> Result<(), String> {
    one_of(section, "quant_method", METHODS)?;
    // bitsandbytes once wrote these in place of a method.
    one_of(section, "load_in_4bit", &["false"])?;
    one_of(section, "load_in_8bit", &["false"])?;
    one_of(section, "format", FORMATS)?;
    one_of(&section["sparsity_config"], "format", &["dense"])
        .map_err(|reason| format!("{reason} in sparsity_config"))?;
    if section["format"] != "dense" {
        for group in members(&section["config_groups"]) {
            one_of(group, "format", FORMATS)?;
            one_of(&group["weights"], "type", &["float"])?;
            one_of(&group["weights"], "num_bits", &["4", "8"])?;
        }
    }
    for layer in with_layers(section) {
        one_of(layer, "quant_algo", ALGORITHMS)?;
        one_of(layer, "pre_quant_scale", &["false"])?;
        one_of(layer, "has_zero_point", &["false"])?;
    }
    let transforms = members(&section["transform_config"]["config_groups"])
        .flat_map(|group| members(&group["apply"]));
    for transform in transforms {
        one_of(transform, "location", OFFLINE)
            .map_err(|reason| format!("{reason} in transform_config"))?;
    }
    Ok(())
}

/// A setting that is absent or null is fine.
fn one_of(section: &Value, key: &str, known: &[&str]) -> Result<(), String> {
    let value = &section[key];
    let text = value
        .as_str()
        .map_or_else(|| value.to_string(), str::to_owned);
    match value.is_null()
        || known
            .iter()
            .any(|known| known.eq_ignore_ascii_case(text.trim()))
    {
        true => Ok(()),
        false => Err(format!(
            "sets {key} to {value}, which is not implemented; it may be {}",
            known.join(", ")
        )),
    }
}

/// Those of an object or of an array.
fn members(value: &Value) -> impl Iterator<Item = &Value> {
    let fields = value
        .as_object()
        .into_iter()
        .flat_map(|fields| fields.values());
    fields.chain(value.as_array().into_iter().flatten())
}

/// ModelOpt describes a model as a whole, or each of its layers.
fn with_layers(section: &Value) -> impl Iterator<Item = &Value> {
    std::iter::once(section).chain(members(&section["quantized_layers"]))
}

fn of_group(weights: &Value) -> Option<Scaling> {
    let in_groups = || block(&1.into(), &weights["group_size"]);
    match weights["strategy"].as_str() {
        _ if weights["num_bits"] == 4 || weights.is_null() => None,
        Some("tensor") => Some(Scaling::Tensor),
        Some("channel") => Some(Scaling::Row),
        Some("group") => in_groups(),
        Some("block") => block(
            &weights["block_structure"][0],
            &weights["block_structure"][1],
        ),
        None => in_groups().or(Some(if weights["group_size"] == -1 {
            Scaling::Row
        } else {
            Scaling::Tensor
        })),
        Some(_) => None,
    }
}

fn of_algorithm(layer: &Value) -> Option<Scaling> {
    let side = layer.get("group_size");
    match layer["quant_algo"].as_str()? {
        "FP8" => Some(Scaling::Tensor),
        "FP8_PER_CHANNEL_PER_TOKEN" => Some(Scaling::Row),
        "FP8_PB_WO" => block(side.unwrap_or(&128.into()), side.unwrap_or(&128.into())),
        "MXFP8" => block(&1.into(), side.unwrap_or(&32.into())),
        _ => None,
    }
}

fn block(rows: &Value, cols: &Value) -> Option<Scaling> {
    let side = |side: &Value| {
        usize::try_from(side.as_u64()?)
            .ok()
            .filter(|&side| side > 0)
    };
    Some(Scaling::Block {
        rows: side(rows)?,
        cols: side(cols)?,
    })
}
