//! What a file says about its quantised tensors, and the parts that each is stored as.

use std::collections::BTreeMap;

use candle_core::DType;
use safetensors::Dtype;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::fp8::pack::packed_dims;
use crate::fp8::{Format, Quantized, Scaling};
use crate::{Error, dispatch};

/// Our key in the header's `__metadata__`.
pub(super) const KEY: &str = "candle_accelerator.fp8";
const VERSION: u64 = 1;

pub(super) type Descriptions = BTreeMap<String, Description>;

#[derive(Debug, Deserialize)]
#[serde(try_from = "Entry")]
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
}

/// What is stored under [`KEY`]. A later version may describe its tensors otherwise.
#[derive(Deserialize, Serialize)]
struct Document<Tensors> {
    version: u64,
    tensors: Tensors,
}

/// A [`Description`] as it is stored.
#[derive(Deserialize, Serialize)]
struct Entry {
    format: String,
    scaling: String,
    shape: Vec<usize>,
    two_levels: bool,
}

impl From<&Description> for Entry {
    fn from(description: &Description) -> Self {
        Self {
            format: description.format.to_string(),
            scaling: description.scaling.to_string(),
            shape: description.dims.clone(),
            two_levels: description.two_levels,
        }
    }
}

impl TryFrom<Entry> for Description {
    type Error = String;

    fn try_from(entry: Entry) -> Result<Self, String> {
        let reason = |error: Error| error.to_string();
        let format: Format = entry.format.parse().map_err(reason)?;
        let scaling: Scaling = entry.scaling.parse().map_err(reason)?;
        scaling.validate(format).map_err(reason)?;
        dispatch::checked_len(&entry.shape.as_slice().into(), DType::F64)
            .map_err(|_| "its shape is too large")?;
        if entry.two_levels && scaling != Scaling::Nvfp4 {
            return Err("only NVFP4 has two levels".into());
        }
        Ok(Self {
            format,
            scaling,
            dims: entry.shape,
            two_levels: entry.two_levels,
        })
    }
}

pub(super) fn encode(descriptions: &Descriptions) -> String {
    let entries = descriptions
        .iter()
        .map(|(name, own)| (name, Entry::from(own)));
    json!(Document {
        version: VERSION,
        tensors: BTreeMap::from_iter(entries),
    })
    .to_string()
}

/// The error is the reason.
pub(super) fn decode(text: &str) -> Result<Descriptions, String> {
    let malformed = |error| format!("{KEY} is malformed: {error}");
    let Document::<Option<Value>> { version, tensors } =
        serde_json::from_str(text).map_err(malformed)?;
    if version != VERSION {
        return Err(format!(
            "its format is version {version}, and this release reads version {VERSION}; \
             update candle-accelerator"
        ));
    }
    let entries: BTreeMap<String, Value> =
        serde_json::from_value(tensors.unwrap_or_default()).map_err(malformed)?;
    let described = |(name, entry)| match serde_json::from_value(entry) {
        Ok(description) => Ok((name, description)),
        Err(reason) => Err(format!("tensor {name:?}: {reason}")),
    };
    entries.into_iter().map(described).collect()
}
