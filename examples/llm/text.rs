//! Reading a user's text.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// A UTF-8 file's text, without what differs between editors.
pub fn read(path: &Path) -> Result<String> {
    let text = fs::read_to_string(path)
        .with_context(|| format!("reading {} as UTF-8 text", path.display()))?;
    ensure!(
        !text.contains('\0'),
        "{} is not UTF-8 text: it has zero bytes",
        path.display()
    );
    let text = text.trim_start_matches('\u{feff}').trim_end();
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

pub fn read_json(path: &Path) -> Result<Value> {
    serde_json::from_str(&read(path)?).with_context(|| format!("reading {}", path.display()))
}
