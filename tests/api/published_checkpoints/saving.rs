//! Saving a model for other programs. `scripts/check_export.py` has transformers load such folders.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use candle_accelerator::fp8::{Format, MxScale, Quantizer, Scaling, Stored};
use candle_accelerator::nn::Fp8Checkpoint;
use candle_core::{DType, Device, Tensor};
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use super::{expected, fixture};
use crate::support::*;

const MX: Scaling = Scaling::Mx(MxScale::Floor);

/// The weights of the fixtures' Llama, and their values.
fn model(quantizer: impl Fn(&str) -> Quantizer) -> Result<Vec<(String, Stored)>> {
    let stored = |(name, weight): (String, _)| match name.contains("_proj") {
        true => Ok((name.clone(), quantizer(&name).quantize(&weight)?.into())),
        false => Ok((name, Stored::from(weight))),
    };
    expected("block")?
        .into_iter()
        .filter(|(name, _)| name != "logits")
        .map(stored)
        .collect()
}

/// Gives its `quantization_config`.
fn assert_round_trip(folder: &Path, tensors: Vec<(String, Stored)>) -> Result<Value> {
    Fp8Checkpoint::save(
        folder,
        &fs::read_to_string(fixture("block/config.json"))?,
        tensors.clone(),
    )?;
    let checkpoint = Fp8Checkpoint::open(folder)?;
    assert_eq!(checkpoint.names().count(), tensors.len());
    for (name, stored) in tensors {
        // NVFP4's upper scale is stored as its reciprocal.
        assert_close(
            &checkpoint
                .load(&name, &Device::Cpu)?
                .to_tensor(DType::F32)?,
            &stored.to_tensor(DType::F32)?,
            2e-7,
        );
    }
    let config: Value = serde_json::from_slice(&fs::read(folder.join("config.json"))?)?;
    assert_eq!(config["hidden_size"], 32);
    Ok(config["quantization_config"].clone())
}

type Outline = (Option<Dtype>, Vec<usize>);

/// Of the tensors that stand for weights. Float scales may have any width.
fn layout(folder: &Path) -> Result<BTreeMap<String, Outline>> {
    let bytes = fs::read(folder.join("model.safetensors"))?;
    let parts = SafeTensors::deserialize(&bytes)?
        .tensors()
        .into_iter()
        .filter(|(name, _)| name.contains("weight"));
    Ok(parts
        .map(|(name, part)| {
            (
                name,
                (
                    Some(part.dtype()).filter(|dtype| dtype.bitsize() == 8),
                    part.shape().into(),
                ),
            )
        })
        .collect())
}

#[test]
fn a_model_is_saved_as_compressed_tensors_would_save_it() -> Result<()> {
    for (name, format, scaling) in [
        ("tensor", Format::E4M3, Scaling::Tensor),
        ("channel", Format::E4M3, Scaling::Row),
        ("mx", Format::E4M3, MX),
        ("mxfp4", Format::E2M1, MX),
        ("nvfp4", Format::E2M1, Scaling::Nvfp4),
    ] {
        let folder = tempfile::tempdir()?;
        let ours = assert_round_trip(
            folder.path(),
            model(|_| Quantizer::new(format).scaling(scaling))?,
        )?;
        assert_eq!(layout(folder.path())?, layout(&fixture(name))?);
        let theirs: Value = serde_json::from_slice(&fs::read(fixture(name).join("config.json"))?)?;
        let arguments = ["type", "num_bits", "strategy", "group_size", "symmetric"]
            .map(|key| format!("/config_groups/group_0/weights/{key}"));
        for place in arguments
            .iter()
            .map(String::as_str)
            .chain(["/quant_method", "/quantization_status"])
        {
            let [ours, theirs] = [&ours, &theirs["quantization_config"]]
                .map(|config| config.pointer(place).filter(|value| !value.is_null()));
            assert_eq!(ours, theirs, "{name}: {place}");
        }
    }
    Ok(())
}

#[test]
fn layers_may_differ_in_their_schemes() -> Result<()> {
    let quantizer = |name: &str| match name {
        _ if name.contains("mlp") => Quantizer::new(Format::E2M1).scaling(Scaling::Nvfp4),
        _ if name.contains("q_proj") => Quantizer::new(Format::E4M3).scaling(Scaling::Row),
        _ => Quantizer::new(Format::E4M3).scaling(Scaling::Block { rows: 5, cols: 16 }),
    };
    let section = assert_round_trip(tempfile::tempdir()?.path(), model(quantizer)?)?;
    assert_eq!(section["format"], "mixed-precision");
    assert_eq!(section["config_groups"].as_object().unwrap().len(), 3);
    assert_eq!(section["ignore"], json!(["lm_head", "model.embed_tokens"]));
    Ok(())
}

#[test]
fn what_that_layout_cannot_hold_is_hidden_from_other_programs() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let section = assert_round_trip(
        folder.path(),
        model(|_| Quantizer::new(Format::E3M2).scaling(MX))?,
    )?;
    assert_eq!(section, json!({ "quant_method": "candle-accelerator" }));
    assert!(!folder.path().join("model.safetensors").exists());

    let plain = || expected("block").unwrap();
    assert_fails(
        Fp8Checkpoint::save(&folder, "{}", plain()),
        &["model.candle-accelerator.safetensors"],
    );
    assert_fails(Fp8Checkpoint::save(&folder, "[]", plain()), &["object"]);
    assert_fails(Fp8Checkpoint::save(&folder, "{", plain()), &["not JSON"]);

    let tensors = plain()
        .into_iter()
        .map(|(name, tensor)| (name, tensor.into()));
    assert_eq!(
        assert_round_trip(&folder.path().join("plain"), tensors.collect())?,
        Value::Null
    );
    Ok(())
}

/// The configuration that a model of these layers is saved with. Those that start with `!` stay wide.
fn saved_config(config: &str, layers: &[&str]) -> Result<Value> {
    let (folder, weight) = (
        tempfile::tempdir()?,
        Tensor::ones((2, 2), DType::F32, &Device::Cpu)?,
    );
    let codes = Quantizer::new(Format::E4M3).quantize(&weight)?;
    let tensors = layers.iter().map(|layer| match layer.strip_prefix('!') {
        Some(layer) => (format!("{layer}.weight"), Stored::from(weight.clone())),
        None => (format!("{layer}.weight"), codes.clone().into()),
    });
    Fp8Checkpoint::save(&folder, config, tensors)?;
    Ok(serde_json::from_slice(&fs::read(
        folder.path().join("config.json"),
    )?)?)
}

#[test]
fn layers_are_found_however_transformers_starts_their_names() -> Result<()> {
    let layers = [
        "language_model.model.layers.0.q",
        "!vision_tower.encoder.layers.0.q",
        "model.layers.1.k",
        "model.last",
    ];
    assert_eq!(
        saved_config("{}", &layers)?["quantization_config"]["config_groups"]["group_0"]["targets"],
        json!([
            r"re:(.*\.)?language_model\.(.*\.)?layers\.0\.q$",
            r"re:(.*\.)?layers\.1\.k$",
            r"re:(.*\.)?last$"
        ])
    );
    Ok(())
}

#[test]
fn layers_that_transformers_would_not_widen_are_hidden_from_it() -> Result<()> {
    for (config, layer, method) in [
        (
            r#"{"model_type": "gpt2"}"#,
            "h.0.attn.c_attn",
            "candle-accelerator",
        ),
        ("{}", "model.layers.0.mlp.gate", "candle-accelerator"),
        ("{}", "model.embed_tokens", "candle-accelerator"),
        (
            r#"{"tie_word_embeddings": false}"#,
            "model.embed_tokens",
            "compressed-tensors",
        ),
    ] {
        assert_eq!(
            saved_config(config, &[layer])?["quantization_config"]["quant_method"],
            method,
            "{layer}"
        );
    }
    Ok(())
}

#[test]
fn a_configuration_keeps_numbers_that_are_not_finite() -> Result<()> {
    let config = saved_config(r#"{"limit": [0.5, Infinity, -Infinity, NaN]}"#, &[])?;
    let tagged = |name| json!({ "__float__": name });
    assert_eq!(
        config["limit"],
        json!([0.5, tagged("Infinity"), tagged("-Infinity"), tagged("NaN")])
    );
    Ok(())
}

#[test]
fn old_weights_that_would_be_preferred_stop_a_save() -> Result<()> {
    for old in [
        "model.safetensors.index.json",
        "pytorch_model.bin",
        "consolidated.safetensors",
    ] {
        let folder = tempfile::tempdir()?;
        fs::write(folder.path().join(old), "")?;
        assert_fails(
            Fp8Checkpoint::save(&folder, "{}", model(|_| Quantizer::new(Format::E5M2))?),
            &[old],
        );
        assert!(!folder.path().join("config.json").exists());
    }
    Ok(())
}
