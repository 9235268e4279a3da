//! Loading FP8 and FP4 checkpoints into stock models.
//!
//! `scripts/make_published_fixtures.py` had compressed-tensors and ModelOpt write the fixtures.

mod families;
#[cfg(unix)]
mod files;
mod saving;

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use candle_accelerator::fp8::{self, Format, Quantizer, Scaling, Stored};
use candle_accelerator::nn::Fp8Checkpoint;
use candle_core::{DType, Device, Tensor};
use candle_transformers::models::llama::{Cache, Llama, LlamaConfig};
use rand::{Rng, SeedableRng, rngs::StdRng};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;
use tempfile::TempDir;

use crate::support::*;

on_each_device!(
    weights_equal_those_that_compressed_tensors_decompresses,
    a_stock_llama_gives_the_logits_of_transformers,
    deepseek_blocks_may_be_short_at_the_edges,
    our_own_shards_load_like_any_others,
);

fn fixture(name: &str) -> PathBuf {
    test_file("fixtures/published").join(name)
}

fn expected(name: &str) -> Result<HashMap<String, Tensor>> {
    Ok(candle_core::safetensors::load(
        fixture(name).join("expected.st"),
        &Device::Cpu,
    )?)
}

fn copy_of(name: &str) -> Result<TempDir> {
    let folder = TempDir::new()?;
    for entry in fs::read_dir(fixture(name))? {
        let entry = entry?;
        fs::write(
            folder.path().join(entry.file_name()),
            fs::read(entry.path())?,
        )?;
    }
    Ok(folder)
}

fn assert_loads_as(checkpoint: &Fp8Checkpoint, name: &str, device: &Device) -> Result<()> {
    for (name, weight) in expected(name)?.iter().filter(|(name, _)| *name != "logits") {
        let vb = checkpoint.var_builder(weight.dtype(), device);
        // ModelOpt drops the sign of a zero.
        assert_close(&vb.get(weight.shape(), name)?, weight, 0.0);
        assert!(!vb.contains_tensor(&format!("{name}_scale")));
    }
    Ok(())
}

fn weights_equal_those_that_compressed_tensors_decompresses(device: &Device) -> Result<()> {
    for name in ["tensor", "channel", "block", "mx", "nvfp4", "mxfp4"] {
        assert_loads_as(&Fp8Checkpoint::open(fixture(name))?, name, device)?;
    }
    Ok(())
}

fn a_stock_llama_gives_the_logits_of_transformers(device: &Device) -> Result<()> {
    let config: LlamaConfig = serde_json::from_slice(&fs::read(fixture("block/config.json"))?)?;
    let config = config.into_config(false);
    let model = Llama::load(
        Fp8Checkpoint::open(fixture("block"))?.var_builder(DType::F32, device),
        &config,
    )?;
    let mut cache = Cache::new(false, DType::F32, &config, device)?;
    let logits = model.forward(
        &Tensor::arange(0u32, 8, device)?.unsqueeze(0)?,
        0,
        &mut cache,
    )?;
    assert_close(&logits, &expected("block")?["logits"], 1e-4);
    Ok(())
}

#[test]
fn a_model_opens_by_its_index_its_files_or_a_folder_without_an_index() -> Result<()> {
    let folder = copy_of("block")?;
    let index = folder.path().join("model.safetensors.index.json");
    assert_loads_as(&Fp8Checkpoint::open(&index)?, "block", &Device::Cpu)?;

    let shards = (1..=4).map(|n| {
        folder
            .path()
            .join(format!("model-0000{n}-of-00004.safetensors"))
    });
    assert_loads_as(
        &Fp8Checkpoint::from_files(shards.clone())?,
        "block",
        &Device::Cpu,
    )?;
    assert_fails(
        Fp8Checkpoint::from_files(shards.clone().chain(shards)),
        &["is in both"],
    );

    fs::remove_file(index)?;
    fs::write(
        folder.path().join("._model-00001-of-00004.safetensors"),
        "from macOS",
    )?;
    let config = folder.path().join("config.json");
    let edited = fs::read_to_string(&config)?.replacen(
        '{',
        "\u{feff}{\"limit\": [NaN,-Infinity, Infinity],",
        1,
    );
    let edited = edited.replace('\n', "\r\n");
    let utf16 = Vec::from_iter(edited.encode_utf16().flat_map(u16::to_le_bytes));
    for bytes in [edited.as_bytes(), &utf16] {
        fs::write(&config, bytes)?;
        let checkpoint = Fp8Checkpoint::open(folder.path())?;
        assert_loads_as(&checkpoint, "block", &Device::Cpu)?;
        let standard: serde_json::Value = serde_json::from_str(&checkpoint.config()?)?;
        assert_eq!(standard["limit"][1], json!({ "__float__": "-Infinity" }));
    }

    for number in [4, 1] {
        let shard = format!("model-0000{number}-of-00004.safetensors");
        fs::remove_file(folder.path().join(&shard))?;
        assert_fails(Fp8Checkpoint::open(folder.path()), &[&shard, "is missing"]);
    }
    Ok(())
}

/// A tensor as a file holds it.
type Part = (&'static str, Dtype, Vec<usize>, Vec<u8>);

const WEIGHT: &str = "layer.weight";
const SCALE: &str = "layer.weight_scale";
const SCALE_INV: &str = "layer.weight_scale_inv";
/// 2 in E4M3 and in E5M2.
const TWO: u8 = 0x40;

fn filled(name: &'static str, dtype: Dtype, dims: &[usize], byte: u8) -> Part {
    let len = dims.iter().product::<usize>() * dtype.bitsize() / 8;
    (name, dtype, dims.to_vec(), vec![byte; len])
}

fn twos(dims: &[usize]) -> Part {
    filled(WEIGHT, Dtype::F8_E4M3, dims, TWO)
}

/// 1, 2, 3 and so on.
fn counting(name: &'static str, dims: &[usize]) -> Part {
    let values = (1..=dims.iter().product()).flat_map(|n: usize| (n as f32).to_le_bytes());
    (name, Dtype::F32, dims.to_vec(), values.collect())
}

fn written(parts: &[Part], quantization_config: Option<serde_json::Value>) -> Result<TempDir> {
    let folder = TempDir::new()?;
    let views = parts.iter().map(|(name, dtype, dims, bytes)| {
        (name, TensorView::new(*dtype, dims.clone(), bytes).unwrap())
    });
    fs::write(
        folder.path().join("model.safetensors"),
        safetensors::serialize(views, None)?,
    )?;
    if let Some(section) = quantization_config {
        fs::write(
            folder.path().join("config.json"),
            json!({ "quantization_config": section }).to_string(),
        )?;
    }
    Ok(folder)
}

fn weight_of(folder: impl AsRef<Path>, device: &Device) -> Result<Tensor> {
    Ok(Fp8Checkpoint::open(folder)?
        .var_builder(DType::F32, device)
        .get_unchecked(WEIGHT)?)
}

fn deepseek_blocks_may_be_short_at_the_edges(device: &Device) -> Result<()> {
    let (rows, cols) = (130, 300);
    let scale_at = |index: usize| 1 + index / cols / 128 * 3 + index % cols / 128;
    let expected = (0..rows * cols).map(|index| 2.0 * scale_at(index) as f32);
    let expected = Tensor::from_iter(expected, &Device::Cpu)?.reshape((rows, cols))?;
    let declared = json!({ "quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128] });
    for config in [None, Some(declared)] {
        let folder = written(&[twos(&[rows, cols]), counting(SCALE_INV, &[2, 3])], config)?;
        assert_same(&weight_of(&folder, device)?, &expected);
    }
    Ok(())
}

#[test]
fn each_writers_way_with_scales_is_understood() -> Result<()> {
    let zero_point = filled("layer.weight_zero_point", Dtype::F8_E4M3, &[2, 1], 0);
    let byte_zero_point = filled("layer.weight_zero_point", Dtype::U8, &[], 0);
    for (parts, expected) in [
        (
            vec![twos(&[2, 2]), counting(SCALE, &[]), byte_zero_point],
            [2., 2., 2., 2.],
        ),
        (vec![twos(&[2, 2]), counting(SCALE, &[])], [2., 2., 2., 2.]),
        (
            vec![twos(&[2, 2]), counting(SCALE_INV, &[])],
            [2., 2., 2., 2.],
        ),
        (vec![twos(&[2, 2]), counting(SCALE, &[2])], [2., 2., 4., 4.]),
        (
            vec![twos(&[2, 2]), counting(SCALE, &[2, 1]), zero_point],
            [2., 2., 4., 4.],
        ),
        (
            vec![twos(&[2, 1, 2]), counting(SCALE_INV, &[2, 1, 1])],
            [2., 2., 4., 4.],
        ),
        (
            vec![
                filled(WEIGHT, Dtype::F8_E5M2, &[2, 2], 0x44),
                counting(SCALE, &[1]),
            ],
            [4.; 4],
        ),
        (
            vec![
                twos(&[2, 2]),
                filled(SCALE_INV, Dtype::F8_E8M0, &[1, 1], 125),
            ],
            [0.5; 4],
        ),
    ] {
        assert_eq!(
            values(&weight_of(written(&parts, None)?, &Device::Cpu)?),
            expected,
            "{parts:?}"
        );
    }
    let no_blocks = Some(json!({ "weight_block_size": null }));
    for config in [no_blocks, Some(json!({ "quant_method": "fp8" })), None] {
        let per_tensor = written(&[twos(&[130, 1]), counting(SCALE_INV, &[1, 1])], config)?;
        assert_eq!(values(&weight_of(per_tensor, &Device::Cpu)?), [2.; 130]);
    }
    let calibrated = written(
        &[counting(WEIGHT, &[2, 1]), counting(SCALE, &[2, 1])],
        Some(json!({ "format": "dense" })),
    )?;
    assert_eq!(values(&weight_of(calibrated, &Device::Cpu)?), [1., 2.]);
    Ok(())
}

#[test]
fn a_weight_that_cannot_be_scaled_is_refused_on_opening() -> Result<()> {
    let scale = || counting(SCALE, &[1]);
    let blocks = |rows| json!({ "weights": { "strategy": "block", "block_structure": [rows, 4] } });
    for (parts, config, cause) in [
        (vec![twos(&[4, 4])], None, "neither layer.weight_scale nor"),
        (
            vec![twos(&[4, 4]), counting(SCALE, &[3, 1])],
            None,
            "[4, 1] for row scaling",
        ),
        (
            vec![twos(&[4, 4]), counting(SCALE, &[1, 4])],
            None,
            "its scale [1, 4]",
        ),
        (
            vec![twos(&[130, 4]), counting(SCALE_INV, &[3, 1])],
            None,
            "[2, 1] for 128x128",
        ),
        (
            vec![twos(&[4, 4]), counting(SCALE_INV, &[1, 1])],
            Some(json!({ "weight_block_size": [2, 2] })),
            "[2, 2] for 2x2",
        ),
        (
            vec![twos(&[4, 4]), counting(SCALE, &[2, 1])],
            Some(json!({ "config_groups": { "a": blocks(2), "b": blocks(3) } })),
            "both 2x4 and 3x4",
        ),
        (
            vec![twos(&[4, 4]), scale(), counting(SCALE_INV, &[1])],
            None,
            "two scales",
        ),
        (
            vec![twos(&[4, 4]), filled(SCALE, Dtype::F32, &[1], 0xff)],
            None,
            "holds NaN",
        ),
        (
            vec![twos(&[4, 4]), filled(SCALE, Dtype::I64, &[1], 1)],
            None,
            "must be a float",
        ),
        (
            vec![
                twos(&[4, 4]),
                scale(),
                counting("layer.weight_zero_point", &[1]),
            ],
            None,
            "asymmetric",
        ),
        (
            vec![twos(&[4, 4]), scale(), counting("layer.weight_g_idx", &[4])],
            None,
            "not implemented",
        ),
        (
            vec![
                filled("layer.weight_packed", Dtype::U8, &[4, 2], 1),
                scale(),
            ],
            None,
            "is not FP8",
        ),
        (
            vec![filled(WEIGHT, Dtype::I8, &[4, 4], 1), scale()],
            None,
            "is not FP8",
        ),
        (vec![counting(WEIGHT, &[4, 4]), scale()], None, "is not FP8"),
    ] {
        assert_fails(
            Fp8Checkpoint::open(written(&parts, config)?),
            &[WEIGHT, cause],
        );
    }
    Ok(())
}

#[test]
fn a_model_that_asks_for_something_else_is_told_so() -> Result<()> {
    let folder = written(&[twos(&[2, 4]), counting(SCALE, &[1])], None)?;
    let checkpoint = Fp8Checkpoint::open(&folder)?;
    assert_eq!(checkpoint.names().collect::<Vec<_>>(), [WEIGHT]);
    assert_eq!(
        (checkpoint.shape(WEIGHT), checkpoint.shape(SCALE)),
        (Some(&[2, 4][..]), None)
    );
    assert!(matches!(
        checkpoint.load(WEIGHT, &Device::Cpu)?,
        Stored::Quantized(_)
    ));
    let vb = checkpoint.var_builder(DType::F32, &Device::Cpu);
    assert_fails(vb.get((4, 2), WEIGHT), &["shape mismatch for layer.weight"]);
    assert_fails(vb.get(1, SCALE), &["cannot find", SCALE]);
    Ok(())
}

fn our_own_shards_load_like_any_others(device: &Device) -> Result<()> {
    let x = Tensor::arange(-32f32, 32.0, &Device::Cpu)?.reshape((2, 32))?;
    let row = Quantizer::new(Format::E5M2).scaling(Scaling::Row);
    let nvfp4 = Quantizer::new(Format::E2M1).scaling(Scaling::Nvfp4);
    let folder = TempDir::new()?;
    fp8::save(
        folder.path().join("1.safetensors"),
        [("a.weight", row.quantize(&x)?)],
    )?;
    let second = [
        ("b.weight", Stored::from(nvfp4.quantize(&x)?)),
        ("b.bias", x.clone().into()),
    ];
    fp8::save(folder.path().join("2.safetensors"), second)?;

    let vb = Fp8Checkpoint::open(&folder)?.var_builder(DType::F32, device);
    assert_same(&vb.get((2, 32), "a.weight")?, &row.emulate(&x)?);
    assert_same(&vb.get((2, 32), "b.weight")?, &nvfp4.emulate(&x)?);
    assert_same(&vb.get((2, 32), "b.bias")?, &x);
    Ok(())
}

#[test]
fn damaged_downloads_are_named() -> Result<()> {
    const SHARD: &str = "model-00004-of-00004.safetensors";
    const INDEX: &str = "model.safetensors.index.json";
    let after =
        |file: &str, damage: &dyn Fn(Vec<u8>) -> Option<Vec<u8>>| -> Result<Fp8Checkpoint> {
            let folder = copy_of("block")?;
            let path = folder.path().join(file);
            match damage(fs::read(&path)?) {
                Some(bytes) => fs::write(path, bytes)?,
                None => fs::remove_file(path)?,
            }
            Ok(Fp8Checkpoint::open(&folder)?)
        };
    let shortened = |bytes: Vec<u8>| Some(bytes[..bytes.len() - 9].to_vec());
    let pointing_to =
        |file| move |bytes| Some(String::from_utf8(bytes).ok()?.replace(SHARD, file).into());
    assert_fails(
        after(SHARD, &shortened),
        &[SHARD, "truncated", "lm_head.weight"],
    );
    assert_fails(after(SHARD, &|_| None), &[SHARD]);
    assert_fails(after(INDEX, &shortened), &[INDEX, "EOF"]);
    assert_fails(
        after(INDEX, &pointing_to("../other")),
        &["lm_head.weight", "not a file's name"],
    );
    assert_fails(
        after(INDEX, &pointing_to("model-00001-of-00004.safetensors")),
        &["lm_head.weight", "should be in"],
    );
    assert_fails(after("config.json", &shortened), &["config.json", "EOF"]);
    assert_fails(
        after("config.json", &|_| None),
        &["_proj.weight", "128x128"],
    );
    assert_fails(
        Fp8Checkpoint::open(TempDir::new()?),
        &["no .safetensors file"],
    );
    assert_fails(Fp8Checkpoint::from_files([""; 0]), &["at least one file"]);
    Ok(())
}

#[test]
fn whatever_opens_after_fuzzing_also_loads() -> Result<()> {
    let (folder, mut rng) = (copy_of("block")?, StdRng::seed_from_u64(6));
    let (mut opened, mut refused) = (0, 0);
    for file in [
        "config.json",
        "model.safetensors.index.json",
        "model-00002-of-00004.safetensors",
    ] {
        let path = folder.path().join(file);
        let original = fs::read(&path)?;
        let digits: Vec<_> = (0..original.len())
            .filter(|&at| original[at].is_ascii_digit())
            .collect();
        for _ in 0..300 {
            let mut bytes = original.clone();
            match rng.random_bool(0.5) {
                true => {
                    bytes[digits[rng.random_range(..digits.len())]] = rng.random_range(b'0'..=b'9')
                }
                false => bytes[rng.random_range(..original.len())] = rng.random(),
            }
            fs::write(&path, bytes)?;
            let Ok(checkpoint) = Fp8Checkpoint::open(&folder) else {
                refused += 1;
                continue;
            };
            let vb = checkpoint.var_builder(DType::F32, &Device::Cpu);
            for name in checkpoint.names() {
                assert_eq!(Some(vb.get_unchecked(name)?.dims()), checkpoint.shape(name));
            }
            opened += 1;
        }
        fs::write(&path, original)?;
    }
    assert!(opened > 100 && refused > 100, "{opened} and {refused}");
    Ok(())
}
