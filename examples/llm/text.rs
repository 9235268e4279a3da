//! Reading a user's text.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;

/// A file's text, without what differs between editors. It is UTF-8, unless a byte order mark says UTF-16.
pub fn read(path: &Path) -> Result<String> {
    let bytes = fs::read(path).with_context(|| format!("reading {}", path.display()))?;
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(
        !is_malformed,
        "{} is not {} text; save it as UTF-8",
        path.display(),
        encoding.name()
    );
    Ok(text.trim_end().replace("\r\n", "\n").replace('\r', "\n"))
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read(path)?).with_context(|| format!("reading {}", path.display()))
}
