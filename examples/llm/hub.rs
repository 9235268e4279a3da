//! Fetching a model from the Hugging Face Hub, once.
//!
//! This does not use `hf-hub`. Its light releases fail on mirrors that give an ETag only for `HEAD`,
//! and 1.0 would add over 130 crates to every build of the tests.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs, io};

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Deserialize;
use ureq::config::RedirectAuthHeaders;
use ureq::tls::{RootCerts, TlsConfig};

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
    pub endpoint: String,
    /// Holds a folder for each model.
    pub cache: PathBuf,
    pub token: Option<String>,
}

impl Hub {
    /// Reads `HF_ENDPOINT`, `HF_HOME` and `HF_TOKEN`.
    pub fn from_env() -> Result<Self> {
        let variable =
            |name| Some(env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty());
        let home = variable("HF_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(env::home_dir()?.join(".cache/huggingface")))
            .context("there is no home folder to keep models in: set HF_HOME")?;
        Ok(Self {
            endpoint: variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into()),
            cache: home.join("candle-accelerator"),
            token: variable("HF_TOKEN"),
        })
    }

    /// The folder with the model's configuration, tokenizer and weights. What is already there is
    /// not fetched again.
    pub fn fetch(&self, name: &str) -> Result<PathBuf> {
        let (folder, agent) = (self.folder(name)?, agent());
        let fetch = |file: &str| self.download(&agent, name, file);
        let require = |file: &str| -> Result<()> {
            ensure!(
                fetch(file)?,
                "{name} is not a folder, and {} has no {file} for it",
                self.endpoint
            );
            Ok(())
        };
        require("config.json")?;
        require("tokenizer.json")?;
        if folder.join(INDEX).exists() || !fetch(WEIGHTS)? {
            ensure!(fetch(INDEX)?, "{name} has no safetensors weights");
            shards(&folder.join(INDEX))?
                .iter()
                .try_for_each(|shard| require(shard))?;
        }
        Ok(folder)
    }

    /// Adds those of the [`EXTRAS`] that the model has. It asks only once, so later runs need no network.
    pub fn fetch_extras(&self, name: &str) -> Result<()> {
        let (marker, agent) = (self.folder(name)?.join(".extras"), agent());
        if !marker.exists() {
            for file in EXTRAS {
                self.download(&agent, name, file)?;
            }
            fs::write(marker, "")?;
        }
        Ok(())
    }

    fn folder(&self, name: &str) -> Result<PathBuf> {
        ensure!(
            name.split('/').count() <= 2 && name.split('/').all(is_plain_name),
            "{name:?} is neither a folder nor a model name such as HuggingFaceTB/SmolLM2-135M-Instruct"
        );
        Ok(self.cache.join(name.replace('/', "--")))
    }

    /// False if the server has no such file.
    fn download(&self, agent: &ureq::Agent, name: &str, file: &str) -> Result<bool> {
        let url = format!(
            "{}/{name}/resolve/main/{file}",
            self.endpoint.trim_end_matches('/')
        );
        self.save(agent, &url, &self.folder(name)?, file)
            .with_context(|| format!("fetching {url}"))
    }

    /// A file gets its name only once it is whole.
    fn save(&self, agent: &ureq::Agent, url: &str, folder: &Path, file: &str) -> Result<bool> {
        let path = folder.join(file);
        if path.exists() {
            return Ok(true);
        }
        let mut request = agent.get(url);
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let body = match request.call() {
            Err(ureq::Error::StatusCode(404)) => return Ok(false),
            Err(ureq::Error::StatusCode(status @ (401 | 403))) => {
                bail!(
                    "refused with status {status}: check the name, or set HF_TOKEN if the model is gated"
                )
            }
            response => response?.into_body(),
        };
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}")?;
        let bar = body
            .content_length()
            .map_or_else(ProgressBar::no_length, ProgressBar::new);
        let bar = bar.with_style(style).with_message(file.to_owned());

        fs::create_dir_all(folder).with_context(|| format!("creating {}", folder.display()))?;
        // Under one name, interrupted runs leave only one part. Ranks take turns with it.
        let part = folder.join(format!(".{file}.partial"));
        let mut partial = fs::File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .open(&part)?;
        partial
            .lock()
            .context("set HF_HOME to a folder whose files can be locked")?;
        if path.exists() {
            let _ = fs::remove_file(part);
            return Ok(true);
        }
        partial.set_len(0)?;
        io::copy(&mut bar.wrap_read(body.into_reader()), &mut partial)?;
        partial.sync_all()?;
        fs::rename(part, path)?;
        Ok(true)
    }
}

#[allow(deprecated, reason = "ring builds with only a C compiler")]
fn agent() -> ureq::Agent {
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let patience = Some(Duration::from_secs(60));
    ureq::Agent::config_builder()
        .tls_config(tls.build())
        // Weights come from another host, which must not see the token.
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .timeout_connect(patience)
        .timeout_per_read(patience)
        .build()
        .new_agent()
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
