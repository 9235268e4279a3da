//! Reading the JSON that Python programs write.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde_json::Value;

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
    // Python writes this word for an infinite number, and the configurations of Mamba models hold it.
    let text = text
        .trim_start_matches('\u{feff}')
        .replace(" Infinity", " 1e308");
    serde_json::from_str(&text).map_err(|error| invalid(error.to_string()))
}
