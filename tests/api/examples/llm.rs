//! What the examples share: the decoder, texts and downloads.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::sync::mpsc;

use candle_accelerator::nn::{self, Fp8Checkpoint, VarMap};
use candle_core::{DType, Device, safetensors};
use serde_json::json;

use super::reference_decoder;
use super::source::llm::hub::Hub;
use super::source::llm::text;
use crate::support::*;

on_each_device!(the_decoder_has_transformers_logits_and_gradients);

fn the_decoder_has_transformers_logits_and_gradients(device: &Device) -> Result<()> {
    for family in ["llama", "qwen3"] {
        let (folder, variables) = (
            test_file(&format!("reference/models/{family}")),
            VarMap::new(),
        );
        let expected = safetensors::load(folder.join("expected.safetensors"), device)?;
        let vb = Fp8Checkpoint::open(folder)?.var_builder(DType::F32, device);
        let decoder = reference_decoder(family, nn::as_variables(vb, &variables, |_| true))?;
        let (mut cache, tokens) = (
            decoder.cache(expected["input_ids"].dim(0)?)?,
            &expected["input_ids"],
        );
        let cached = candle_accelerator::no_grad(|| {
            decoder.next_logits(&tokens.narrow(1, 0, 3)?, &mut cache)?;
            decoder.next_logits(&tokens.narrow(1, 3, tokens.dim(1)? - 3)?, &mut cache)
        })?;
        assert_close(&cached, &expected["output"], 1e-4);
        let output = decoder.last_logits(tokens)?;
        assert_close(&output, &expected["output"], 1e-4);
        let gradients = (output * &expected["cotangent"])?.backward()?;
        for (name, variable) in variables.data().lock().unwrap().iter() {
            assert_close(
                gradients.get(variable).unwrap(),
                &expected[&format!("grad.{name}")],
                1e-3,
            );
        }
    }
    Ok(())
}

#[test]
fn a_text_reads_the_same_from_any_editor() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let read = |bytes: &[u8]| {
        fs::write(&file, bytes)
            .map(|()| text::read(file.path()))
            .unwrap()
    };
    for saved in ["é\n\nb", "\u{feff}é\r\n\r\nb\r\n", "é\r\rb\r"] {
        assert_eq!(read(saved.as_bytes())?, "é\n\nb");
    }
    assert_eq!(read(b"\xff\xfe\xe9\0\r\0\n\0b\0")?, "é\nb");
    assert_eq!(read(b"\xfe\xff\0\xe9\0\n\0b")?, "é\nb");
    assert_fails(read(b"caf\xe9"), &["not UTF-8"]);
    Ok(())
}

/// A hub on this machine that gives these replies in turn, and the requests that it gets.
fn scripted_hub(cache: &Path, replies: Vec<String>) -> Result<(Hub, mpsc::Receiver<String>)> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let endpoint = format!("http://{}/", listener.local_addr()?);
    let (sender, requests) = mpsc::channel();
    std::thread::spawn(move || {
        for (reply, stream) in replies.into_iter().zip(listener.incoming().flatten()) {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let _ = sender.send(
                lines
                    .take_while(|line| !line.is_empty())
                    .collect::<Vec<_>>()
                    .join("\n"),
            );
            let _ = (&stream).write_all(reply.as_bytes());
        }
    });
    let (cache, token) = (cache.to_owned(), Some("made-up".into()));
    Ok((
        Hub {
            endpoint,
            cache,
            token,
        },
        requests,
    ))
}

#[test]
fn downloads_are_whole_and_happen_once() -> Result<()> {
    let reply = |status: u32, body: &str| {
        format!(
            "HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )
    };
    let index = |shard: &str| {
        reply(
            200,
            &json!({"weight_map": {"a": shard, "b": shard}}).to_string(),
        )
    };
    let small_files = || [reply(200, "{}"), reply(200, "{}"), reply(404, "")];
    let cut_short = reply(200, "weights").replace("weights", "wei");
    let replies = [
        &small_files()[..],
        &[
            index("1.safetensors"),
            cut_short,
            reply(200, "weights"),
            reply(200, "{}"),
            reply(404, ""),
            reply(404, ""),
            reply(404, ""),
            reply(401, ""),
            reply(404, ""),
        ],
        &small_files(),
        &[index("../outside")],
    ];
    let cache = tempfile::tempdir()?;
    let (hub, requests) = scripted_hub(cache.path(), replies.concat())?;

    assert_fails(hub.fetch("org/model"), &["1.safetensors"]);
    let part = cache.path().join("org--model/.1.safetensors.partial");
    assert!(part.exists() && !part.with_file_name("1.safetensors").exists());
    assert_eq!(
        fs::read(hub.fetch("org/model")?.join("1.safetensors"))?,
        b"weights"
    );
    assert!(!part.exists());
    for _ in 0..2 {
        hub.fetch("org/model")?;
        hub.fetch_extras("org/model")?;
    }
    assert!(
        cache
            .path()
            .join("org--model/tokenizer_config.json")
            .exists()
    );
    let requests: Vec<_> = requests.try_iter().collect();
    assert_eq!(requests.len(), 10);
    assert!(
        requests[0].starts_with("GET /org/model/resolve/main/config.json")
            && requests[0].contains("Bearer made-up")
    );

    let fetch = |name| hub.fetch(name).map_err(|error| format!("{error:#}"));
    assert_fails(fetch("org/gated"), &["HF_TOKEN"]);
    assert_fails(fetch("org/misspelt"), &["org/misspelt", "config.json"]);
    assert_fails(fetch("org/hostile"), &["../outside", "not a file name"]);
    for name in ["", "../model", "/model", "a/b/c", "a?b"] {
        assert_fails(fetch(name), &["neither a folder nor a model name"]);
    }
    Ok(())
}
