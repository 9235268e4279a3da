//! The `llm_fp8` example, beside candle-transformers' Llama.

use std::fs;
use std::path::Path;

use candle_accelerator::fp8::{Format, Quantizer, Scaling};
use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::{Cache, Llama, LlamaConfig};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use super::source::llm::config::Config;
use super::source::llm::pretrained::Pretrained;
use super::source::llm::scheme::Scheme;
use super::source::llm_fp8::model::Model;
use super::source::llm_fp8::run;
use super::{tiny_config, tiny_llama};
use crate::support::{Result, assert_fails, gpus, test_file, values};

on_each_device!(a_llama_runs_on_rounded_weights);

const ROWS: Quantizer = Quantizer::new(Format::E2M1).scaling(Scaling::Row);
const TEXT: &str = "a b c a d b b c a d d a";

fn on_cpu(folder: &Path) -> Result<Model> {
    Ok(Model::new(
        Pretrained::open(folder)?,
        DType::F32,
        &Device::Cpu,
    ))
}

fn a_llama_runs_on_rounded_weights(device: &Device) -> Result<()> {
    let (folder, mut weights) = tiny_llama()?;
    let model = Model::new(Pretrained::open(folder.path())?, DType::F32, device);
    let tokens = model.source.tokens(TEXT, true)?;

    // By hand on the CPU: each token from the whole of its window so far, with no cache.
    for (_, weight) in weights
        .iter_mut()
        .filter(|(name, _)| name.contains("_proj"))
    {
        *weight = ROWS.emulate(&weight.to_dtype(DType::F32)?)?;
    }
    let config = serde_json::from_value::<LlamaConfig>(tiny_config())?.into_config(false);
    let llama = Llama::load(
        VarBuilder::from_tensors(weights, DType::F32, &Device::Cpu),
        &config,
    )?;
    let scores = |context: &[u32]| -> Result<Vec<f64>> {
        let mut cache = Cache::new(false, DType::F32, &config, &Device::Cpu)?;
        let logits = llama.forward(
            &Tensor::new(context, &Device::Cpu)?.unsqueeze(0)?,
            0,
            &mut cache,
        )?;
        Ok(values(&candle_nn::ops::log_softmax(&logits, 1)?))
    };
    let scheme = "e2m1:row".parse()?;
    for window in [1, 4, 100] {
        let mut expected = 0.0;
        for end in 1..tokens.len() {
            let context = &tokens[(end - 1) / window * window..end];
            expected -= scores(context)?[tokens[end] as usize] / (tokens.len() - 1) as f64;
        }
        let loss = run::loss(&model, scheme, &tokens, window)?;
        assert!((loss - expected).abs() < 1e-5, "{loss} for {expected}");
        assert!((loss - run::loss(&model, Scheme::Original, &tokens, window)?).abs() > 1e-4);
    }
    Ok(())
}

#[test]
fn a_saved_model_loads_with_the_same_loss() -> Result<()> {
    let (folder, _) = tiny_llama()?;
    let model = on_cpu(folder.path())?;
    let tokens = model.source.tokens(TEXT, true)?;
    for (index, name) in [
        "original",
        "e4m3:row",
        "e5m2:tensor",
        "e4m3:8x8",
        "e2m1:mx-floor",
        "e2m1:nvfp4",
    ]
    .iter()
    .enumerate()
    {
        let (scheme, target): (Scheme, _) =
            (name.parse()?, folder.path().join(format!("new/{index}")));
        assert_eq!(scheme.to_string(), *name);
        model.save(scheme, &target)?;
        assert_fails(model.save(scheme, &target), &["already exists"]);
        let reloaded = run::loss(&on_cpu(&target)?, Scheme::Original, &tokens, 8)?;
        assert!(
            (reloaded - run::loss(&model, scheme, &tokens, 8)?).abs() < 1e-6,
            "{name}"
        );

        let mut files = fs::read_dir(&target)?.map(|entry| entry.unwrap().path());
        let file = fs::read(
            files
                .find(|path| path.extension() == Some("safetensors".as_ref()))
                .unwrap(),
        )?;
        let survey = model.survey(scheme)?;
        let header = 8 + u64::from_le_bytes(file[..8].try_into()?) as usize;
        assert_eq!(survey.bytes, file.len() - header, "{name}");
        assert_eq!(survey.worst.is_none(), scheme == Scheme::Original);
    }
    Ok(())
}

#[test]
fn a_broken_model_is_an_error_that_names_the_cause() -> Result<()> {
    let (folder, mut weights) = tiny_llama()?;
    for (key, value, words) in [
        ("model_type", json!("gemma"), "gemma"),
        ("hidden_act", json!("gelu"), "hidden_act"),
        ("rope_scaling", json!({"type": "yarn"}), "yarn"),
        ("num_key_value_heads", json!(3), "4 heads in 3 groups"),
        ("num_attention_heads", json!(0), "zero"),
    ] {
        let mut json = tiny_config();
        json[key] = value;
        assert_fails(Config::parse(&json), &[words]);
    }
    let mut json = tiny_config();
    json["rope_parameters"] = json!({"rope_type": "default", "rope_theta": 256.0});
    assert_eq!(Config::parse(&json)?.frequencies(), [1.0, 0.0625]);

    // Python writes this, under a key that is nothing to us.
    let config = tiny_config()
        .to_string()
        .replacen('{', "{\"limit\": NaN, ", 1);
    fs::write(folder.path().join("config.json"), config)?;
    let model = on_cpu(folder.path())?;
    assert_fails(model.source.tokens("e", true), &["tokenizer"]);
    assert_fails(run::loss(&model, Scheme::Original, &[1], 8), &["too short"]);
    assert_fails("e4m3".parse::<Scheme>(), &["FORMAT:SCALING"]);
    assert_fails("e4m3:nvfp4".parse::<Scheme>(), &["e2m1"]);
    drop(model);

    let lost = "model.layers.1.mlp.up_proj.weight";
    weights.remove(lost);
    candle_core::safetensors::save(&weights, folder.path().join("model.safetensors"))?;
    assert_fails(on_cpu(folder.path())?.load(Scheme::Original, 8), &[lost]);
    Ok(())
}

#[test]
fn a_mangled_config_never_panics() -> Result<()> {
    let (folder, _) = tiny_llama()?;
    let mut rng = StdRng::seed_from_u64(8);
    let keys: Vec<_> = tiny_config()
        .as_object()
        .unwrap()
        .keys()
        .cloned()
        .chain(["rope_parameters".into()])
        .collect();
    let odd = [
        json!(null),
        json!(0),
        json!(1),
        json!(16),
        json!(-1),
        json!(u64::MAX),
        json!("x"),
        json!({}),
    ];
    let mut outcomes = [0; 2];
    for _ in 0..300 {
        let mut json = tiny_config();
        for _ in 0..rng.random_range(1..3) {
            json[keys.choose(&mut rng).unwrap()] = odd.choose(&mut rng).unwrap().clone();
        }
        fs::write(folder.path().join("config.json"), json.to_string())?;
        let loss = on_cpu(folder.path())
            .and_then(|model| run::loss(&model, Scheme::Original, &[0, 1, 2], 8));
        outcomes[usize::from(loss.is_ok())] += 1;
    }
    assert!(!outcomes.contains(&0), "{outcomes:?}");
    Ok(())
}

fn smollm2_gives_torchaos_losses(device: &Device) -> Result<()> {
    let reference: Value = serde_json::from_slice(&fs::read(test_file("reference/smollm2.json"))?)?;
    let model = Model::new(
        Pretrained::find(reference["model"].as_str().unwrap())?,
        DType::F32,
        device,
    );
    let tokens = model
        .source
        .tokens(reference["text"].as_str().unwrap(), true)?;
    assert_eq!(json!(tokens), reference["ids"]);
    for (variant, scheme) in [
        ("f32", "original"),
        ("e4m3_row", "e4m3:row"),
        ("mxfp8_floor", "e4m3:mx-floor"),
        ("mxfp4_floor", "e2m1:mx-floor"),
    ] {
        let loss = run::loss(&model, scheme.parse()?, &tokens, tokens.len())?;
        let expected = reference["loss"][variant].as_f64().unwrap();
        println!("{variant}: {loss:.6}, and torchao {expected:.6}");
        assert!((loss - expected).abs() < 3e-4);
    }
    Ok(())
}

#[test]
#[ignore = "downloads SmolLM2, 270 MB"]
fn smollm2_on_the_cpu() -> Result<()> {
    smollm2_gives_torchaos_losses(&Device::Cpu)
}

#[test]
#[ignore = "downloads SmolLM2, 270 MB"]
fn smollm2_on_a_gpu() -> Result<()> {
    let [gpu] = gpus();
    smollm2_gives_torchaos_losses(&gpu)
}
