//! Saving a model so that other programs load it, or else refuse it.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use safetensors::Dtype;
use serde_json::{Value, json};

use super::declared::{OWN_METHOD, SECTIONS};
use super::files::{CONFIG, SINGLE};
use super::targets::{Targets, is_widened};
use crate::checkpoint::metadata::Part;
use crate::checkpoint::write::{Source, commit, plain_part, stage_parts, stage_tensors};
use crate::checkpoint::{Stored, json};
use crate::error::{Error, Result};
use crate::fp8::pack::packed_dims;
use crate::fp8::{Format, Quantized, Scaling};

const OP: &str = "Fp8Checkpoint::save";
/// transformers only warns of a method that it does not know, but fails if it finds no weights.
const OWN_FILE: &str = "model.candle-accelerator.safetensors";

pub(super) fn save(folder: &Path, config: &str, tensors: &[(String, Stored)]) -> Result<()> {
    let mut config = match json::parse(config.as_bytes()) {
        Ok(config) if config.is_object() => config,
        Ok(_) => {
            return Err(Error::argument(
                OP,
                "the configuration must be a JSON object",
            ));
        }
        Err(reason) => {
            return Err(Error::argument(
                OP,
                format!("the configuration is not JSON: {reason}"),
            ));
        }
    };
    // Whatever described the source's weights no longer holds.
    for (parent, key) in SECTIONS.iter().filter_map(|place| place.rsplit_once('/')) {
        config
            .pointer_mut(parent)
            .and_then(Value::as_object_mut)
            .and_then(|fields| fields.remove(key));
    }
    let layers = tensors.iter().filter_map(|(name, stored)| match stored {
        Stored::Quantized(weight) => {
            Some(Layer::of(name, weight).filter(|layer| is_widened(layer.name, &config)))
        }
        Stored::Plain(_) => None,
    });
    let layers: Option<Vec<_>> = layers.collect();

    let failed = |cause| Error::io(folder, cause);
    fs::create_dir_all(folder).map_err(failed)?;
    let file = if layers.is_some() { SINGLE } else { OWN_FILE };
    // Every program prefers `model.safetensors` to other weights, and none prefers our own file.
    let is_rival = |name: &str| match file {
        SINGLE => name == OWN_FILE,
        _ => {
            name != OWN_FILE && (name.contains(".safetensors") || name.starts_with("pytorch_model"))
        }
    };
    for entry in fs::read_dir(folder).map_err(failed)? {
        let other = entry.map_err(failed)?.file_name();
        let name = other.to_string_lossy();
        // No program reads a hidden file, such as what an interrupted save has left.
        if !name.starts_with('.') && is_rival(&name) {
            let reason = format!(
                "{} holds {}, which would be taken for these weights; remove it, or choose another folder",
                folder.display(),
                other.display()
            );
            return Err(Error::argument(OP, reason));
        }
    }
    let weights = match layers {
        Some(layers) => {
            let mut parts = Vec::new();
            for (name, stored) in tensors {
                if let Stored::Plain(tensor) = stored {
                    parts.push((plain_part(name, tensor)?, Source::Whole(tensor)));
                }
            }
            if !layers.is_empty() {
                config["quantization_config"] =
                    description(&layers, parts.iter().map(|(part, _)| part));
            }
            parts.extend(layers.iter().flat_map(Layer::parts));
            stage_parts(&folder.join(file), parts, None)?
        }
        None => {
            config["quantization_config"] = json!({ "quant_method": OWN_METHOD });
            stage_tensors(&folder.join(file), tensors)?
        }
    };
    commit([weights, json::stage(&folder.join(CONFIG), &config)?])
}

/// A weight in one of compressed-tensors' schemes.
struct Layer<'a> {
    name: &'a str,
    weight: &'a Quantized,
    format: &'static str,
    arguments: Value,
    scale_dtype: Dtype,
}

impl<'a> Layer<'a> {
    fn of(name: &'a str, weight: &'a Quantized) -> Option<Self> {
        let (name, &[(1..), cols @ (1..)]) = (name.strip_suffix(".weight")?, weight.codes().dims())
        else {
            return None;
        };
        let in_groups = |strategy, size: usize| {
            cols.is_multiple_of(size)
                .then(|| json!({ "strategy": strategy, "group_size": size }))
        };
        let plain = |arguments| ("float-quantized", Some(arguments), Dtype::F32);
        let (format, arguments, scale_dtype) = match (weight.format(), weight.scaling()) {
            (Format::E4M3, Scaling::None | Scaling::Fixed(_) | Scaling::Tensor) => {
                plain(json!({ "strategy": "tensor" }))
            }
            (Format::E4M3, Scaling::Row) => plain(json!({ "strategy": "channel" })),
            (Format::E4M3, Scaling::Block { rows, cols }) => {
                plain(json!({ "strategy": "block", "block_structure": [rows, cols] }))
            }
            (Format::E4M3, Scaling::Mx(_)) => {
                ("mxfp8-quantized", in_groups("group", 32), Dtype::U8)
            }
            (Format::E2M1, Scaling::Mx(_)) => {
                ("mxfp4-pack-quantized", in_groups("group", 32), Dtype::U8)
            }
            (Format::E2M1, Scaling::Nvfp4) if weight.tensor_scale.is_some() => (
                "nvfp4-pack-quantized",
                in_groups("tensor_group", 16),
                Dtype::F8_E4M3,
            ),
            _ => return None,
        };
        let mut arguments = arguments?;
        arguments["type"] = "float".into();
        arguments["num_bits"] = weight.format().bits().into();
        arguments["symmetric"] = true.into();
        arguments["dynamic"] = false.into();
        arguments["scale_dtype"] = match scale_dtype {
            Dtype::U8 => "torch.uint8",
            Dtype::F8_E4M3 => "torch.float8_e4m3fn",
            _ => "torch.float32",
        }
        .into();
        Some(Self {
            name,
            weight,
            format,
            arguments,
            scale_dtype,
        })
    }

    fn parts(&self) -> impl Iterator<Item = (Part, Source<'a>)> {
        let (weight, dims) = (self.weight, self.weight.codes().dims());
        let part = |ending, dtype, dims| Part {
            name: format!("{}.{ending}", self.name),
            dtype,
            dims,
        };
        let codes = match weight.format().is_packed() {
            true => part("weight_packed", Dtype::U8, packed_dims(dims)),
            false => part("weight", Dtype::F8_E4M3, dims.into()),
        };
        let scale_dims = weight
            .scaling()
            .tile()
            .map_or(vec![1], |_| weight.scale_inv().dims().into());
        let upper = weight.tensor_scale.as_ref().map(|scale| {
            (
                part("weight_global_scale", Dtype::F32, vec![1]),
                Source::Reciprocal(scale),
            )
        });
        let scales = part("weight_scale", self.scale_dtype, scale_dims);
        [
            (codes, Source::Codes(weight)),
            (scales, Source::Scales(weight)),
        ]
        .into_iter()
        .chain(upper)
    }
}

/// compressed-tensors' `quantization_config`.
fn description<'a>(layers: &[Layer], plain: impl Iterator<Item = &'a Part>) -> Value {
    let mut schemes: BTreeMap<_, Vec<&Layer>> = BTreeMap::new();
    for layer in layers {
        schemes
            .entry((layer.format, layer.arguments.to_string()))
            .or_default()
            .push(layer);
    }
    let matrices = plain
        .filter(|part| part.dims.len() == 2)
        .filter_map(|part| part.name.strip_suffix(".weight"));
    let matrices = Vec::from_iter(matrices);
    let all = Targets::among(
        layers
            .iter()
            .map(|layer| layer.name)
            .chain(matrices.clone()),
    );
    let group = |(index, layers): (usize, &Vec<&Layer>)| {
        let targets = Vec::from_iter(layers.iter().map(|layer| all.pattern(layer.name)));
        let scheme = json!({ "targets": targets, "format": layers[0].format, "weights": layers[0].arguments });
        (format!("group_{index}"), scheme)
    };
    // vLLM wants every linear layer to be named, and a tied head has no tensor.
    let head = layers
        .iter()
        .all(|layer| layer.name != "lm_head")
        .then_some("lm_head");
    let is_uniform = layers.iter().all(|layer| layer.format == layers[0].format);
    json!({
        "quant_method": "compressed-tensors",
        "format": if is_uniform { layers[0].format } else { "mixed-precision" },
        "quantization_status": "compressed",
        "config_groups": serde_json::Map::from_iter(schemes.values().enumerate().map(group)),
        "ignore": std::collections::BTreeSet::from_iter(matrices.into_iter().chain(head)),
    })
}
