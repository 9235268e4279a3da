//! What a model's configuration says about its weights, and whether we can honour it.

use std::collections::BTreeMap;

use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::files::{CONFIG, Files};
use crate::checkpoint::json::typed;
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
        let parse = |file, section| {
            Section::parse(section).map_err(|reason| files.refusal(format!("its {file} {reason}")))
        };
        let section = parse(CONFIG, section.unwrap_or(&Value::Null))?;
        let modelopt = parse(MODELOPT_CONFIG, &modelopt["quantization"])?;

        let by_group = section
            .schemes()
            .filter_map(|scheme| scheme.weights.as_ref()?.scaling());
        let overall = section.weight_block_size.and_then(|sides| match sides {
            None => Some(Scaling::Tensor),
            Some([rows, cols]) => block(rows, cols),
        });
        let by_layer =
            (section.algorithms().chain(modelopt.algorithms())).filter_map(Algorithm::scaling);
        let mut scalings: Vec<_> = by_group.chain(overall).chain(by_layer).collect();
        // Some configurations have a group for each layer.
        scalings.sort_by_key(|scaling| scaling.tile());
        scalings.dedup();
        Ok(Self {
            scalings,
            is_uncompressed: section.is_dense(),
        })
    }
}

/// Entries by their names. Like every setting here, they may be absent or null.
type Named<T> = Option<BTreeMap<String, T>>;

fn entries<T>(named: &Named<T>) -> impl Iterator<Item = &T> {
    named.iter().flat_map(BTreeMap::values)
}

/// A `quantization_config`, with the settings of every method that we know.
#[derive(Default, Deserialize)]
struct Section {
    /// bitsandbytes once wrote these two in place of a method.
    load_in_4bit: Option<bool>,
    load_in_8bit: Option<bool>,
    format: Option<String>,
    sparsity_config: Option<Sparsity>,
    config_groups: Named<Group>,
    transform_config: Option<Transforms>,
    /// Null, unlike an absent one, means one scale per tensor.
    #[serde(default, deserialize_with = "present")]
    weight_block_size: Option<Option<[i64; 2]>>,
    /// ModelOpt describes a model as a whole, or each of its layers.
    #[serde(flatten)]
    overall: Algorithm,
    quantized_layers: Named<Algorithm>,
}

fn present<'de, D: Deserializer<'de>, T: Deserialize<'de>>(from: D) -> Result<Option<T>, D::Error> {
    T::deserialize(from).map(Some)
}

#[derive(Deserialize)]
struct Sparsity {
    format: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a scheme of compressed-tensors'")]
enum Group {
    /// Only the layers, under the name of a scheme.
    Preset(#[expect(dead_code, reason = "only its shape matters")] Vec<IgnoredAny>),
    Scheme(Scheme),
}

#[derive(Deserialize)]
struct Scheme {
    format: Option<String>,
    weights: Option<Weights>,
}

#[derive(Deserialize)]
struct Weights {
    r#type: Option<String>,
    num_bits: Option<u32>,
    strategy: Option<String>,
    group_size: Option<i64>,
    block_structure: Option<[i64; 2]>,
}

#[derive(Deserialize)]
struct Transforms {
    config_groups: Named<Transform>,
}

#[derive(Deserialize)]
struct Transform {
    apply: Option<Vec<Application>>,
}

#[derive(Deserialize)]
struct Application {
    location: Option<String>,
}

#[derive(Default, Deserialize)]
struct Algorithm {
    quant_algo: Option<String>,
    group_size: Option<i64>,
    pre_quant_scale: Option<bool>,
    has_zero_point: Option<bool>,
}

impl Section {
    /// The error names a setting that would change the model's results, and that we do not implement.
    fn parse(json: &Value) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Method {
            quant_method: Option<String>,
        }
        if json.is_null() {
            return Ok(Self::default());
        }
        let malformed = |reason| format!("has a malformed quantisation: {reason}");
        // This comes first, since another method may mean anything by the other keys.
        let Method { quant_method } = typed(json).map_err(malformed)?;
        one_of("quant_method", quant_method, METHODS)?;
        let section: Self = typed(json).map_err(malformed)?;
        section.check().map(|()| section)
    }

    fn check(&self) -> Result<(), String> {
        one_of("load_in_4bit", self.load_in_4bit, &["false"])?;
        one_of("load_in_8bit", self.load_in_8bit, &["false"])?;
        one_of("format", self.format.as_ref(), FORMATS)?;
        if let Some(Sparsity { format }) = &self.sparsity_config {
            one_of("sparsity_config's format", format.as_ref(), &["dense"])?;
        }
        for scheme in self.schemes().filter(|_| !self.is_dense()) {
            one_of("format", scheme.format.as_ref(), FORMATS)?;
            if let Some(weights) = &scheme.weights {
                one_of("type", weights.r#type.as_ref(), &["float"])?;
                one_of("num_bits", weights.num_bits, &["4", "8"])?;
            }
        }
        for layer in self.algorithms() {
            one_of("quant_algo", layer.quant_algo.as_ref(), ALGORITHMS)?;
            one_of("pre_quant_scale", layer.pre_quant_scale, &["false"])?;
            one_of("has_zero_point", layer.has_zero_point, &["false"])?;
        }
        let transforms = self
            .transform_config
            .iter()
            .flat_map(|all| entries(&all.config_groups));
        for Application { location } in transforms.flat_map(|own| own.apply.iter().flatten()) {
            one_of("a location in transform_config", location.as_ref(), OFFLINE)?;
        }
        Ok(())
    }

    fn is_dense(&self) -> bool {
        self.format.as_deref() == Some("dense")
    }

    fn schemes(&self) -> impl Iterator<Item = &Scheme> {
        entries(&self.config_groups).filter_map(|group| match group {
            Group::Scheme(scheme) => Some(scheme),
            Group::Preset(_) => None,
        })
    }

    fn algorithms(&self) -> impl Iterator<Item = &Algorithm> {
        std::iter::once(&self.overall).chain(entries(&self.quantized_layers))
    }
}

fn one_of(key: &str, value: Option<impl ToString>, known: &[&str]) -> Result<(), String> {
    let is_known = |value: &String| {
        known
            .iter()
            .any(|known| known.eq_ignore_ascii_case(value.trim()))
    };
    match value.map(|value| value.to_string()) {
        Some(value) if !is_known(&value) => Err(format!(
            "sets {key} to {value:?}, which is not implemented; it may be {}",
            known.join(", ")
        )),
        _ => Ok(()),
    }
}

impl Weights {
    fn scaling(&self) -> Option<Scaling> {
        match (self.strategy.as_deref(), self.group_size) {
            _ if self.num_bits == Some(4) => None,
            (Some("channel"), _) | (None, Some(-1)) => Some(Scaling::Row),
            (Some("group") | None, Some(size @ 1..)) => block(1, size),
            (Some("tensor") | None, _) => Some(Scaling::Tensor),
            (Some("block"), _) => self
                .block_structure
                .and_then(|[rows, cols]| block(rows, cols)),
            (Some(_), _) => None,
        }
    }
}

impl Algorithm {
    fn scaling(&self) -> Option<Scaling> {
        let side = |usual| self.group_size.unwrap_or(usual);
        match self.quant_algo.as_deref()? {
            "FP8" => Some(Scaling::Tensor),
            "FP8_PER_CHANNEL_PER_TOKEN" => Some(Scaling::Row),
            "FP8_PB_WO" => block(side(128), side(128)),
            "MXFP8" => block(1, side(32)),
            _ => None,
        }
    }
}

fn block(rows: i64, cols: i64) -> Option<Scaling> {
    let side = |side| usize::try_from(side).ok().filter(|&side| side > 0);
    Some(Scaling::Block {
        rows: side(rows)?,
        cols: side(cols)?,
    })
}
