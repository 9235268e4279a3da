//! Finding a model's files, and which of them holds each tensor.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::{fs, io};

use safetensors::Dtype;
use serde::Deserialize;
use serde_json::Value;

use crate::checkpoint::json::read_json;
use crate::checkpoint::staged::folder_of;
use crate::error::{Error, Result};
use crate::fp8::Checkpoint;

pub(super) const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
pub(super) const CONFIG: &str = "config.json";

#[derive(Deserialize)]
struct Index {
    /// The file of each tensor.
    weight_map: BTreeMap<String, String>,
}

#[derive(Debug)]
pub(super) struct Files {
    pub(super) folder: PathBuf,
    shards: Vec<Checkpoint>,
    shard_of: BTreeMap<String, usize>,
}

impl Files {
    pub(super) fn find(path: &Path) -> Result<Self> {
        if path.is_dir() {
            return match [SINGLE, INDEX]
                .map(|name| path.join(name))
                .iter()
                .find(|file| file.is_file())
            {
                Some(file) => Self::find(file),
                None => Self::listed(with_every_shard(safetensors_in(path)?)?),
            };
        }
        match has_extension(path, "json") {
            true => Self::indexed(path),
            false => Self::listed(vec![path.into()]),
        }
    }

    pub(super) fn listed(paths: Vec<PathBuf>) -> Result<Self> {
        let Some(first) = paths.first() else {
            return Err(Error::argument(
                "Fp8Checkpoint",
                "expected at least one file",
            ));
        };
        let mut files = Self {
            folder: folder_of(first).into(),
            shards: Vec::new(),
            shard_of: BTreeMap::new(),
        };
        for (number, path) in paths.iter().enumerate() {
            let shard = Checkpoint::open(path)?;
            for name in shard.names() {
                if let Some(other) = files.shard_of.insert(name.into(), number) {
                    let (first, second) = (paths[other].display(), path.display());
                    return Err(files.invalid(name, format!("is in both {first} and {second}")));
                }
            }
            files.shards.push(shard);
        }
        Ok(files)
    }

    fn indexed(path: &Path) -> Result<Self> {
        let invalid = |reason: String| Error::data(format!("index {}", path.display()), reason);
        let Index { weight_map } = read_json(path)?;
        if weight_map.is_empty() {
            return Err(invalid("its weight_map has no tensor".into()));
        }
        let mut by_file: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
        for (name, file) in &weight_map {
            // A downloaded index must not send us to other folders.
            if Path::new(file).file_name() != Some(file.as_ref()) {
                return Err(invalid(format!(
                    "tensor {name:?} is in {file:?}, which is not a file's name"
                )));
            }
            by_file.entry(file).or_default().push(name);
        }

        let folder = folder_of(path).to_owned();
        let (mut shards, mut shard_of) = (Vec::new(), BTreeMap::new());
        for (number, (file, names)) in by_file.into_iter().enumerate() {
            let shard = Checkpoint::open(folder.join(file))?;
            if let Some(name) = names.iter().find(|name| shard.shape(name).is_none()) {
                return Err(invalid(format!(
                    "tensor {name:?} should be in {file:?}, but is not"
                )));
            }
            // Where shards repeat a tensor, the index decides.
            let is_ours = |name: &&str| weight_map.get(*name).is_none_or(|listed| listed == file);
            shard_of.extend(
                shard
                    .names()
                    .filter(is_ours)
                    .map(|name| (name.to_owned(), number)),
            );
            shards.push(shard);
        }
        Ok(Self {
            folder,
            shards,
            shard_of,
        })
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.shard_of.keys().map(String::as_str)
    }

    pub(super) fn holding(&self, name: &str) -> Option<&Checkpoint> {
        Some(&self.shards[*self.shard_of.get(name)?])
    }

    pub(super) fn shape(&self, name: &str) -> Option<&[usize]> {
        self.holding(name)?.shape(name)
    }

    pub(super) fn dtype(&self, name: &str) -> Option<Dtype> {
        Some(self.holding(name)?.info(name).ok()?.dtype)
    }

    pub(super) fn bytes(&self, name: &str) -> Result<Vec<u8>> {
        self.holding(name)
            .ok_or_else(|| self.invalid(name, "is missing"))?
            .bytes(name)
    }

    /// A file beside the weights, or null if there is none.
    pub(super) fn json(&self, file: &str) -> Result<Value> {
        match read_json(&self.folder.join(file)) {
            Err(Error::Io { cause, .. }) if cause.kind() == io::ErrorKind::NotFound => {
                Ok(Value::Null)
            }
            json => json,
        }
    }

    pub(super) fn invalid(&self, name: &str, reason: impl Display) -> Error {
        self.refusal(format!("tensor {name:?} {reason}"))
    }

    pub(super) fn refusal(&self, reason: impl Display) -> Error {
        Error::data(format!("checkpoint in {}", self.folder.display()), reason)
    }
}

/// Refuses sorted files that are named like `model-00001-of-00004.safetensors`, if one of their series is missing.
fn with_every_shard(paths: Vec<PathBuf>) -> Result<Vec<PathBuf>> {
    let missing_beside = |path: &PathBuf| {
        let (start, count) = path.file_stem()?.to_str()?.rsplit_once("-of-")?;
        let (model, own) = start.rsplit_once('-')?;
        own.parse::<u32>().ok()?;
        let (last, width) = (count.parse::<u32>().ok()?, own.len());
        let extension = path.extension()?.display();
        let shard = |number: u32| {
            path.with_file_name(format!("{model}-{number:0width$}-of-{count}.{extension}"))
        };
        // Some series start at 0, as those of gpt-oss do, and then end at their count or one before.
        let starts_at_zero = paths.binary_search(&shard(0)).is_ok();
        (1..=last.saturating_sub(starts_at_zero.into()))
            .map(shard)
            .find(|shard| paths.binary_search(shard).is_err())
    };
    match paths.iter().find_map(missing_beside) {
        Some(shard) => Err(Error::data(
            format!("checkpoint in {}", folder_of(&shard).display()),
            format!(
                "its shard {} is missing",
                shard.file_name().unwrap_or_default().display()
            ),
        )),
        None => Ok(paths),
    }
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension()
        .is_some_and(|own| own.eq_ignore_ascii_case(extension))
}

/// Not the hidden files, such as those that macOS leaves beside each real one.
fn safetensors_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let mut paths: Vec<_> = entries
        .map_err(|cause| Error::io(folder, cause))?
        .iter()
        .filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."))
        .map(fs::DirEntry::path)
        .filter(|path| has_extension(path, "safetensors"))
        .collect();
    paths.sort();
    match paths.is_empty() {
        true => Err(Error::data(
            format!("checkpoint in {}", folder.display()),
            "it has no .safetensors file",
        )),
        false => Ok(paths),
    }
}
