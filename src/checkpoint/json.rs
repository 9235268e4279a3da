//! Reading the JSON that Python programs write.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use jiter::JsonValue;
use serde_json::{Value, json};

use crate::error::{Error, Result};

/// The index of a model with a million tensors is about this large.
const MAX_JSON_BYTES: u64 = 100_000_000;

pub(super) fn read_json(path: &Path) -> Result<Value> {
    let invalid = |reason: String| Error::data(format!("JSON in {}", path.display()), reason);
    let file = File::open(path).map_err(|cause| Error::io(path, cause))?;
    let mut text = String::new();
    let len = file
        .take(MAX_JSON_BYTES + 1)
        .read_to_string(&mut text)
        .map_err(|cause| Error::io(path, cause))?;
    if len as u64 > MAX_JSON_BYTES {
        return Err(invalid(format!("it is over {MAX_JSON_BYTES} bytes")));
    }
    parse(&text).map_err(invalid)
}

/// Python writes `NaN` and `Infinity`, which the configurations of Mamba models hold. They become
/// `{"__float__": "Infinity"}`, as transformers 5 spells them.
pub(super) fn parse(text: &str) -> Result<Value, String> {
    let bytes = text.trim_start_matches('\u{feff}').as_bytes();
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
