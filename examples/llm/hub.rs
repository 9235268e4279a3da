//! Fetching a model from the Hugging Face Hub, once, into the cache that transformers uses.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientBuilder, HFClientSync, HFError};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Deserialize;

use super::text::read_json;

const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// What a model may have besides its configuration, tokenizer and weights.
pub const EXTRAS: [&str; 4] = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
];

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

pub struct Hub {
    client: HFClientSync,
    cache: PathBuf,
}

impl Hub {
    /// Reads `HF_ENDPOINT`, `HF_HOME` and `HF_TOKEN`. hf-hub would take a blank one as a value.
    pub fn from_env() -> Result<Self> {
        let variable =
            |name| Some(env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty());
        let home = variable("HF_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(env::home_dir()?.join(".cache/huggingface")))
            .context("there is no home folder to keep models in: set HF_HOME")?;
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let mut client = HFClientBuilder::new().endpoint(&endpoint);
        if let Some(token) = variable("HF_TOKEN") {
            client = client.token(token);
        }
        Self::new(client, home.join("hub")).with_context(|| format!("HF_ENDPOINT is {endpoint:?}"))
    }

    pub fn new(client: HFClientBuilder, cache: PathBuf) -> Result<Self> {
        let client = client.cache_dir(&cache).build_sync()?;
        Ok(Self { client, cache })
    }

    /// The model's folder. Once that is whole, this needs no network.
    pub fn fetch(&self, name: &str) -> Result<PathBuf> {
        ensure!(
            name.split('/').count() <= 2 && name.split('/').all(is_plain_name),
            "{name:?} is neither a folder nor a model name such as HuggingFaceTB/SmolLM2-135M-Instruct"
        );
        let missing =
            |file: &str| format!("{name} is not a folder, and the Hub has no {file} for it");
        let config = self.file(name, "main", "config.json")?;
        let mut folder = config.with_context(|| missing("config.json"))?;
        folder.pop();
        // The folder is named after a commit, from which the other files must come too.
        let commit = folder.file_name().unwrap_or_default().to_string_lossy();
        let fetch = |file: &str| self.file(name, &commit, file);
        let require = |file: &str| fetch(file)?.with_context(|| missing(file));

        require("tokenizer.json")?;
        if folder.join(INDEX).exists() || fetch(WEIGHTS)?.is_none() {
            let index = fetch(INDEX)?.with_context(|| missing("safetensors weights"))?;
            for shard in shards(&index)? {
                require(&shard)?;
            }
        }
        // hf-hub does not remember which files a mirror lacks.
        let asked = folder.join(".extras");
        if !asked.exists() {
            for file in EXTRAS {
                fetch(file)?;
            }
            let _ = fs::write(asked, "");
        }
        Ok(folder)
    }

    /// `None` if the model has no such file.
    fn file(&self, name: &str, revision: &str, file: &str) -> Result<Option<PathBuf>> {
        let (owner, model) = hf_hub::split_id(name);
        let model = self.client.model(owner, model);
        let request = || model.download_file().revision(revision).filename(file);
        match request().local_files_only(true).send() {
            Ok(path) => return Ok(Some(path)),
            Err(HFError::EntryNotFound { .. }) => return Ok(None),
            Err(_) => {}
        }

        let _turn = self.wait_for_other_ranks()?;
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}")?;
        let bar = ProgressBar::no_length()
            .with_style(style)
            .with_message(file.to_owned());
        let path = match request().progress(Shown(bar.clone())).send() {
            Err(HFError::EntryNotFound { .. }) => return Ok(None),
            Err(error @ (HFError::AuthRequired { .. } | HFError::Forbidden { .. })) => {
                bail!("{name}: check the name, or set HF_TOKEN if the model is gated. {error}")
            }
            found => found.with_context(|| format!("fetching {file} of {name}"))?,
        };
        // hf-hub keeps whatever a download's reply holds, an error page too.
        let size = fs::metadata(&path)?.len();
        if let Some(announced) = bar.length().filter(|&bytes| bytes != 0 && bytes != size) {
            fs::remove_file(fs::canonicalize(&path)?)?;
            let _ = fs::remove_file(path);
            bail!("the Hub sent {size} bytes for {file} of {name}, not {announced}: try again")
        }
        Ok(Some(path))
    }

    /// hf-hub's own lock gives up after ten seconds, which weights outlast.
    fn wait_for_other_ranks(&self) -> Result<fs::File> {
        let locks = self.cache.join(".locks");
        fs::create_dir_all(&locks)
            .and_then(|()| fs::File::create(locks.join("candle-accelerator.lock")))
            .and_then(|lock| lock.lock().map(|()| lock))
            .with_context(|| format!("locking {}: set HF_HOME to another folder", locks.display()))
    }
}

struct Shown(ProgressBar);

impl ProgressHandler for Shown {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else {
            return;
        };
        match event {
            DownloadEvent::Start { total_bytes, .. } => self.0.set_length(*total_bytes),
            DownloadEvent::Progress { files } => {
                self.0
                    .set_position(files.iter().map(|file| file.bytes_completed).sum());
            }
            DownloadEvent::AggregateProgress {
                bytes_completed, ..
            } => self.0.set_position(*bytes_completed),
            DownloadEvent::Complete => self.0.finish_and_clear(),
        }
    }
}

/// The files that an index refers to. The same one may come up many times.
fn shards(index: &Path) -> Result<Vec<String>> {
    let files = Vec::from_iter(read_json::<Index>(index)?.weight_map.into_values());
    match files.iter().find(|file| !is_plain_name(file)) {
        Some(file) => bail!("{}: {file:?} is not a file name", index.display()),
        None => Ok(files),
    }
}

/// Whether it is safe as one part of both a path and a URL.
fn is_plain_name(name: &str) -> bool {
    name.starts_with(|first| first != '.')
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}
