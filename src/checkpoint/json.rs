//! The JSON that Python programs read and write.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use jiter::JsonValue;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::staged::Staged;
use crate::error::{Error, Result};

/// The index of a model with a million tensors is about this large.
const MAX_JSON_BYTES: u64 = 100_000_000;

pub(super) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let invalid = |reason: String| Error::data(format!("JSON in {}", path.display()), reason);
    let file = File::open(path).map_err(|cause| Error::io(path, cause))?;
    let mut bytes = Vec::new();
    let len = file
        .take(MAX_JSON_BYTES + 1)
        .read_to_end(&mut bytes)
        .map_err(|cause| Error::io(path, cause))?;
    if len as u64 > MAX_JSON_BYTES {
        return Err(invalid(format!("it is over {MAX_JSON_BYTES} bytes")));
    }
    parse(&bytes).and_then(|json| typed(&json)).map_err(invalid)
}

/// The error names the key at fault.
pub(super) fn typed<T: DeserializeOwned>(json: &Value) -> Result<T, String> {
    serde_path_to_error::deserialize(json).map_err(|error| error.to_string())
}

pub(super) fn stage(path: &Path, json: &Value) -> Result<Staged> {
    Staged::of(path, format!("{json:#}\n").as_bytes())
}

/// Python writes `NaN` and `Infinity`, which the configurations of Mamba models hold. They become
/// `{"__float__": "Infinity"}`, as transformers 5 spells them.
pub(super) fn parse(bytes: &[u8]) -> Result<Value, String> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        return Err(format!("it is not {} text", encoding.name()));
    }
    let bytes = text.as_bytes();
    let value = JsonValue::parse(bytes, true).map_err(|error| error.description(bytes))?;
    Ok(standard(&value))
}

fn standard(value: &JsonValue) -> Value {
    match value {
        JsonValue::Null => Value::Null,
        JsonValue::Bool(value) => json!(value),
        JsonValue::Int(value) => json!(value),
        JsonValue::Float(value) if value.is_finite() => json!(value),
        JsonValue::Float(value) => {
            json!({ "__float__": value.to_string().replace("inf", "Infinity") })
        }
        JsonValue::Str(text) => json!(text),
        JsonValue::Array(items) => items.iter().map(standard).collect(),
        JsonValue::Object(fields) => (fields.iter())
            .map(|(key, value)| (key.as_ref(), standard(value)))
            .collect(),
    }
}
