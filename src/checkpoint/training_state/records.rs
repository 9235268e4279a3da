//! The small parts of a training state, each of which is stored as a U8 tensor.

use std::collections::BTreeMap;

use crate::error::{Error, Result};

/// By their names in the file.
#[derive(Clone, Debug, Default)]
pub(super) struct Records(pub BTreeMap<String, Vec<u8>>);

pub(super) fn invalid(reason: String) -> Error {
    Error::data("training state", reason)
}

impl Records {
    pub(super) fn set(&mut self, key: impl Into<String>, bytes: impl Into<Vec<u8>>) {
        self.0.insert(key.into(), bytes.into());
    }

    pub(super) fn set_number(&mut self, key: impl Into<String>, number: u64) {
        self.set(key, number.to_le_bytes());
    }

    pub(super) fn has(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    pub(super) fn bytes(&self, key: &str) -> Result<&[u8]> {
        let bytes = self
            .0
            .get(key)
            .ok_or_else(|| invalid(format!("it has no {key:?}")))?;
        Ok(bytes)
    }

    pub(super) fn words<const N: usize>(&self, key: &str) -> Result<[u64; N]> {
        match self.bytes(key)?.as_chunks() {
            (words, []) if words.len() == N => Ok(std::array::from_fn(|index| {
                u64::from_le_bytes(words[index])
            })),
            _ => Err(invalid(format!("{key:?} must be {} bytes", 8 * N))),
        }
    }

    pub(super) fn number(&self, key: &str) -> Result<u64> {
        self.words(key).map(|[number]| number)
    }

    /// What follows `prefix` in the keys that have it.
    pub(super) fn after<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a str> {
        self.0
            .keys()
            .filter_map(move |key| key.strip_prefix(prefix))
    }
}
