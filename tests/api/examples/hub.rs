//! The examples' downloads, from a hub on this machine.

use std::collections::HashMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use hf_hub::HFClientBuilder;
use serde_json::json;
use tempfile::TempDir;

use super::source::llm::hub::Hub;
use crate::support::*;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Default)]
struct Server {
    /// By the last part of their path. Every model but `gated` has them.
    files: HashMap<&'static str, String>,
    /// What downloads of the shard get, last first, before they get the shard.
    mishaps: Vec<&'static str>,
    requests: Vec<String>,
}

impl Server {
    fn reply(&mut self, request: String) -> String {
        let [method, path] = [0, 1].map(|n| request.split(' ').nth(n).unwrap().to_owned());
        self.requests.push(request);
        let file = path.rsplit('/').next().unwrap();
        match self.files.get(file) {
            _ if path.contains("gated") => "401 -\r\nContent-Length: 0\r\n\r\n".into(),
            None => "404 -\r\nContent-Length: 0\r\n\r\n".into(),
            Some(body) if method == "HEAD" => format!(
                "200 -\r\nETag: \"{file}\"\r\nX-Repo-Commit: {COMMIT}\r\nContent-Length: {}\r\n\r\n",
                body.len()
            ),
            Some(body) => match self.mishaps.pop_if(|_| file == "1.safetensors") {
                Some(mishap) => mishap.into(),
                None => format!("200 -\r\nContent-Length: {}\r\n\r\n{body}", body.len()),
            },
        }
    }
}

/// Its models have one shard, which their index calls `shard`.
fn hub_with(shard: &str) -> Result<(Hub, Arc<Mutex<Server>>, TempDir)> {
    let index = json!({"weight_map": {"a": shard, "b": shard}});
    let server = Arc::new(Mutex::new(Server {
        files: HashMap::from([
            ("config.json", "{}".into()),
            ("tokenizer.json", "{}".into()),
            ("tokenizer_config.json", "{}".into()),
            ("model.safetensors.index.json", index.to_string()),
            ("1.safetensors", "weights".into()),
        ]),
        ..Server::default()
    }));
    let (listener, cache) = (TcpListener::bind("127.0.0.1:0")?, tempfile::tempdir()?);
    let client = HFClientBuilder::new()
        .endpoint(format!("http://{}/", listener.local_addr()?))
        .token("made-up");
    let serving = server.clone();
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let request = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
            let reply = serving.lock().unwrap().reply(request.join("\n"));
            let reply = reply.replacen("\r\n", "\r\nConnection: close\r\n", 1);
            let _ = write!(&stream, "HTTP/1.1 {reply}");
        }
    });
    Ok((Hub::new(client, cache.path().into())?, server, cache))
}

fn fetch(hub: &Hub, name: &str) -> Result<PathBuf, String> {
    hub.fetch(name).map_err(|error| format!("{error:#}"))
}

#[test]
fn ranks_download_one_commit_once_and_then_need_no_network() -> Result<()> {
    let (hub, server, _cache) = hub_with("1.safetensors")?;
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| hub.fetch("org/model").unwrap());
        }
    });
    let requests = std::mem::take(&mut server.lock().unwrap().requests);
    let downloads = requests.iter().filter(|text| text.starts_with("GET"));
    assert_eq!(downloads.count(), 5);
    for request in requests {
        assert!(request.contains("Bearer made-up"));
        assert!(request.contains("/main/config.json") || request.contains(COMMIT));
    }

    let folder = hub.fetch("org/model")?;
    assert_eq!(fs::read(folder.join("1.safetensors"))?, b"weights");
    assert!(folder.join("tokenizer_config.json").exists());
    assert_eq!(server.lock().unwrap().requests, [""; 0]);
    Ok(())
}

#[test]
fn a_failed_download_is_not_kept() -> Result<()> {
    let (hub, server, _cache) = hub_with("1.safetensors")?;
    server.lock().unwrap().mishaps = vec![
        "200 -\r\nContent-Length: 7\r\n\r\nwei",
        "403 -\r\nContent-Length: 12\r\n\r\nlink expired",
    ];
    assert_fails(fetch(&hub, "org/model"), &["1.safetensors", "12 bytes"]);
    assert_fails(fetch(&hub, "org/model"), &["1.safetensors"]);
    let folder = hub.fetch("org/model")?;
    assert_eq!(fs::read(folder.join("1.safetensors"))?, b"weights");
    Ok(())
}

#[test]
fn what_cannot_be_fetched_is_named() -> Result<()> {
    let (hub, server, _cache) = hub_with("../outside")?;
    assert_fails(fetch(&hub, "org/gated"), &["org/gated", "HF_TOKEN"]);
    assert_fails(fetch(&hub, "org/odd"), &["../outside", "not a file name"]);
    for name in ["", "../model", "/model", "a/b/c", "a?b"] {
        assert_fails(fetch(&hub, name), &["neither a folder nor a model name"]);
    }
    server.lock().unwrap().files.clear();
    assert_fails(
        fetch(&hub, "org/misspelt"),
        &["org/misspelt", "config.json"],
    );
    Ok(())
}
