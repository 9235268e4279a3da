//! What a file says about its quantised tensors, and the parts that each is stored as.

use std::collections::BTreeMap;
use std::str::FromStr;

use candle_core::DType;
use safetensors::Dtype;
use serde_json::{Map, Value, json};

use crate::fp8::pack::packed_dims;
use crate::fp8::{Format, Quantized, Scaling};
use crate::{Error, dispatch};

/// Our key in the header's `__metadata__`.
pub(super) const KEY: &str = "candle_accelerator.fp8";
const VERSION: u64 = 1;

pub(super) type Descriptions = BTreeMap<String, Description>;

#[derive(Debug)]
pub(super) struct Description {
    pub(super) format: Format,
    pub(super) scaling: Scaling,
    pub(super) dims: Vec<usize>,
    /// Whether the scales are E4M3 values under a tensor scale.
    two_levels: bool,
}

/// One tensor of the file.
#[derive(Debug)]
pub(super) struct Part {
    pub(super) name: String,
    pub(super) dtype: Dtype,
    pub(super) dims: Vec<usize>,
}

pub(super) struct Parts {
    pub(super) codes: Part,
    pub(super) scales: Part,
    pub(super) tensor_scale: Option<Part>,
}

impl Description {
    pub(super) fn of(quantized: &Quantized) -> Self {
        Self {
            format: quantized.format(),
            scaling: quantized.scaling(),
            dims: quantized.codes().dims().to_vec(),
            two_levels: quantized.tensor_scale.is_some(),
        }
    }

    pub(super) fn parts(&self, name: &str) -> Parts {
        let part = |suffix, dtype, dims| Part {
            name: format!("{name}{suffix}"),
            dtype,
            dims,
        };
        let mut dims = self.dims.clone();
        if self.format.is_packed() {
            // safetensors counts codes, not bytes.
            dims = packed_dims(&dims);
            dims.last_mut().into_iter().for_each(|bytes| *bytes *= 2);
        }
        let scale_dtype = match self.scaling {
            Scaling::Mx(_) => Dtype::F8_E8M0,
            _ if self.two_levels => Dtype::F8_E4M3,
            _ => Dtype::F32,
        };
        Parts {
            codes: part("", self.format.spec().stored_as, dims),
            scales: part(
                "_scale_inv",
                scale_dtype,
                self.scaling.scale_dims(&self.dims),
            ),
            tensor_scale: self
                .two_levels
                .then(|| part("_tensor_scale", Dtype::F32, Vec::new())),
        }
    }

    fn to_json(&self) -> Value {
        json!({
            "format": self.format.to_string(),
            "scaling": self.scaling.to_string(),
            "shape": self.dims,
            "two_levels": self.two_levels,
        })
    }

    fn from_json(json: &Value) -> Result<Self, String> {
        fn parsed<T: FromStr<Err = Error>>(json: &Value, key: &str) -> Result<T, String> {
            let text = json[key].as_str().ok_or(format!("it has no {key}"))?;
            text.parse().map_err(|error: Error| error.to_string())
        }
        let (format, scaling): (Format, Scaling) =
            (parsed(json, "format")?, parsed(json, "scaling")?);
        scaling
            .validate(format)
            .map_err(|error| error.to_string())?;
        let dims: Vec<usize> = serde_json::from_value(json["shape"].clone())
            .map_err(|_| "its shape is not a list of sizes")?;
        dispatch::checked_len(&dims.as_slice().into(), DType::F64)
            .map_err(|_| "its shape is too large")?;
        let two_levels = json["two_levels"]
            .as_bool()
            .filter(|&two_levels| !two_levels || scaling == Scaling::Nvfp4)
            .ok_or("two_levels must be false, or true with NVFP4")?;
        Ok(Self {
            format,
            scaling,
            dims,
            two_levels,
        })
    }
}

pub(super) fn encode(descriptions: &Descriptions) -> String {
    let entries = descriptions
        .iter()
        .map(|(name, entry)| (name.clone(), entry.to_json()));
    json!({ "version": VERSION, "tensors": entries.collect::<Map<_, _>>() }).to_string()
}

/// The error is the reason.
pub(super) fn decode(text: &str) -> Result<Descriptions, String> {
    let json: Value =
        serde_json::from_str(text).map_err(|error| format!("{KEY} is not JSON: {error}"))?;
    let version = json["version"]
        .as_u64()
        .ok_or(format!("{KEY} has no version"))?;
    if version != VERSION {
        return Err(format!(
            "its format is version {version}, and this release reads version {VERSION}; \
             update candle-accelerator"
        ));
    }
    let entries = json["tensors"]
        .as_object()
        .ok_or(format!("{KEY} lists no tensors"))?;
    let described = |(name, entry): (&String, _)| match Description::from_json(entry) {
        Ok(description) => Ok((name.clone(), description)),
        Err(reason) => Err(format!("tensor {name:?}: {reason}")),
    };
    entries.iter().map(described).collect()
}
