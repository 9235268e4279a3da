//! Saving and loading `Quantized` tensors.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use candle_accelerator::Error;
use candle_accelerator::fp8::{
    self, Checkpoint, Format, MxScale, Quantized, Quantizer, Scaling, Stored,
};
use candle_core::{DType, Device, Tensor};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use crate::fp8::{recipes, sample};
use crate::support::{Result, assert_fails, assert_same, cannot_run, test_file};

on_each_device!(every_recipe_comes_back_as_it_was_saved);

const FIXTURE: &str = "fixtures/fp8_v1.safetensors";
const KEY: &str = "candle_accelerator.fp8";

/// What the fixture holds.
fn contents() -> Result<BTreeMap<&'static str, Stored>> {
    let x = Tensor::from_iter(
        (0..3 * 35).map(|i| (i * i % 101 - 50) as f32 / 7.0),
        &Device::Cpu,
    )?;
    let x = x.reshape((3, 35))?;
    let quantized = |format, scaling| {
        Quantizer::new(format)
            .scaling(scaling)
            .quantize(&x)
            .map(Stored::from)
    };
    Ok(BTreeMap::from([
        (
            "block",
            quantized(Format::E4M3, Scaling::Block { rows: 2, cols: 16 })?,
        ),
        ("fixed", quantized(Format::E4M3Fnuz, Scaling::Fixed(0.3))?),
        (
            "mxfp4",
            quantized(Format::E2M1, Scaling::Mx(MxScale::Floor))?,
        ),
        (
            "mxfp6",
            quantized(Format::E2M3, Scaling::Mx(MxScale::Rceil))?,
        ),
        ("none", quantized(Format::E3M2, Scaling::None)?),
        ("nvfp4", quantized(Format::E2M1, Scaling::Nvfp4)?),
        ("plain", x.to_dtype(DType::BF16)?.into()),
        ("row", quantized(Format::E5M2, Scaling::Row)?),
        ("tensor", quantized(Format::E5M2Fnuz, Scaling::Tensor)?),
    ]))
}

#[track_caller]
fn assert_equal(got: &Stored, expected: &Stored) {
    match (got, expected) {
        (Stored::Plain(got), Stored::Plain(expected)) => assert_same(got, expected),
        (Stored::Quantized(got), Stored::Quantized(expected)) => {
            let summary = |q: &Quantized| (q.format(), q.scaling(), q.size_in_bytes());
            assert_eq!(summary(got), summary(expected));
            assert_same(got.codes(), expected.codes());
            assert_same(got.scale_inv(), expected.scale_inv());
        }
        _ => panic!("{got:?} is not {expected:?}"),
    }
}

/// A file's header and data.
fn split(file: &[u8]) -> (Value, &[u8]) {
    let (len, rest) = file.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*len) as usize);
    (serde_json::from_slice(header).unwrap(), data)
}

fn join(header: &Value, data: &[u8]) -> Vec<u8> {
    let header = header.to_string();
    [
        &(header.len() as u64).to_le_bytes(),
        header.as_bytes(),
        data,
    ]
    .concat()
}

/// The fixture, after `change` has seen its header and our metadata.
fn altered(change: impl FnOnce(&mut Value, &mut Value)) -> Vec<u8> {
    let file = fs::read(test_file(FIXTURE)).unwrap();
    let (mut header, data) = split(&file);
    let mut ours = serde_json::from_str(header["__metadata__"][KEY].as_str().unwrap()).unwrap();
    change(&mut header, &mut ours);
    header["__metadata__"] = json!({ KEY: Value::to_string(&ours) });
    join(&header, data)
}

fn open(bytes: &[u8]) -> candle_accelerator::Result<Checkpoint> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    Checkpoint::open(&file)
}

fn every_recipe_comes_back_as_it_was_saved(device: &Device) -> Result<()> {
    let extremes = Tensor::new(
        &[[1e-42f32], [f32::MAX], [f32::INFINITY], [f32::NAN]],
        &Device::Cpu,
    )?;
    let zeros = Tensor::zeros(20, DType::F32, &Device::Cpu)?;
    let inputs = [
        sample(0, (2, 3, 64)),
        sample(1, (5, 33)),
        sample(2, ()),
        sample(3, (2, 0)),
        extremes,
        zeros,
    ];
    let mut entries = BTreeMap::<String, Stored>::new();
    for (number, x) in inputs.iter().enumerate() {
        let x = x.to_device(device)?;
        for (kind, quantizer) in recipes().iter().enumerate() {
            entries.insert(
                format!("\"läyer\"\n{number}.{kind}"),
                quantizer.quantize(&x)?.into(),
            );
        }
        entries.insert(format!("plain.{number}"), x.into());
    }
    entries.insert(
        "view".into(),
        Tensor::arange(0i64, 6, device)?
            .reshape((2, 3))?
            .t()?
            .into(),
    );

    let folder = tempfile::tempdir()?;
    let path = folder.path().join("all.safetensors");
    fp8::save(&path, entries.clone())?;
    let checkpoint = Checkpoint::open(&path)?;
    assert!(checkpoint.names().eq(entries.keys()));
    let mut bytes = 0;
    for (name, expected) in &entries {
        assert_equal(&checkpoint.load(name, device)?, expected);
        bytes += match expected {
            Stored::Quantized(quantized) => quantized.size_in_bytes(),
            Stored::Plain(tensor) => tensor.elem_count() * tensor.dtype().size_in_bytes(),
            _ => unreachable!(),
        };
    }
    assert_eq!(split(&fs::read(&path)?).1.len(), bytes);
    Ok(())
}

#[test]
fn version_1_is_read_and_written_as_in_the_fixture() -> Result<()> {
    let fixture = Checkpoint::open(test_file(FIXTURE))?;
    for (name, expected) in contents()? {
        assert_equal(&fixture.load(name, &Device::Cpu)?, &expected);
        assert_eq!(fixture.shape(name), Some(&[3, 35][..]));
    }
    let fresh = tempfile::NamedTempFile::new()?;
    fp8::save(&fresh, contents()?)?;
    let (fresh, fixture) = (fs::read(&fresh)?, fs::read(test_file(FIXTURE))?);
    assert_eq!(split(&fresh).1, split(&fixture).1);

    let file = SafeTensors::deserialize(&fresh)?;
    for (name, dtype, dims) in [
        ("block", Dtype::F8_E4M3, &[3, 35][..]),
        ("block_scale_inv", Dtype::F32, &[2, 3]),
        ("row", Dtype::F8_E5M2, &[3, 35]),
        ("mxfp4", Dtype::F4, &[3, 36]),
        ("mxfp4_scale_inv", Dtype::F8_E8M0, &[3, 2]),
        ("nvfp4_scale_inv", Dtype::F8_E4M3, &[3, 3]),
        ("nvfp4_tensor_scale", Dtype::F32, &[]),
    ] {
        let view = file.tensor(name)?;
        assert_eq!((view.dtype(), view.shape()), (dtype, dims));
    }
    Ok(())
}

#[test]
#[ignore = "needs PYTHON to name an interpreter with torch and safetensors"]
fn pytorch_reads_the_same_values() -> Result<()> {
    let Some(python) = std::env::var_os("PYTHON") else {
        cannot_run("PYTHON is not set");
    };
    let folder = tempfile::tempdir()?;
    let (ours, theirs) = (folder.path().join("ours"), folder.path().join("theirs"));
    fp8::save(&ours, contents()?)?;
    let script = test_file("fixtures/fp8_dequantize.py");
    assert!(
        std::process::Command::new(python)
            .args([&script, &ours, &theirs])
            .status()?
            .success()
    );
    let values = candle_core::safetensors::load(&theirs, &Device::Cpu)?;
    for (name, stored) in contents()? {
        assert_same(&values[name], &stored.to_tensor(DType::F32)?);
    }
    Ok(())
}

#[test]
fn a_failed_save_leaves_the_old_file() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.safetensors");
    fp8::save(&path, contents()?)?;
    let before = fs::read(&path)?;

    let (codes, three) = (
        Tensor::new(&[1u8], &Device::Cpu)?,
        Tensor::new(&[3f32], &Device::Cpu)?,
    );
    let not_mx = Quantized::from_parts(
        codes,
        three.clone(),
        Format::E4M3,
        Scaling::Mx(MxScale::Floor),
    )?;
    assert_fails(
        fp8::save(&path, [("w", not_mx)]),
        &["w_scale_inv", "3.0", "E8M0"],
    );
    for taken in ["row", "row_scale_inv", "__metadata__"] {
        let clash = contents()?
            .into_iter()
            .chain([(taken, three.clone().into())]);
        assert_fails(fp8::save(&path, clash), &[taken, "twice"]);
    }
    assert_eq!(fs::read(&path)?, before);
    assert_eq!(fs::read_dir(&folder)?.count(), 1);

    let ordinary = fs::File::create(folder.path().join("ordinary"))?;
    assert_eq!(
        fs::metadata(&path)?.permissions(),
        ordinary.metadata()?.permissions()
    );
    let nowhere = fp8::save(folder.path().join("absent/file"), contents()?);
    let nowhere = nowhere.unwrap_err();
    assert!(matches!(nowhere, Error::Io { .. }));
    assert!(
        std::error::Error::source(&nowhere)
            .unwrap()
            .is::<std::io::Error>()
    );
    Ok(())
}

#[test]
fn damage_is_an_error_that_names_the_tensor() -> Result<()> {
    let file = fs::read(test_file(FIXTURE))?;
    assert_fails(open(&file[..file.len() - 1]), &["truncated", "\"nvfp4\""]);
    assert_fails(open(&file[..100]), &["truncated", "header"]);
    assert_fails(open(&[]), &["truncated"]);
    assert_fails(open(&[&file[..], b"\n"].concat()), &["1 bytes follow"]);
    assert_fails(
        open(b"version https://git-lfs.github.com/spec/v1\n"),
        &["Git LFS"],
    );
    assert_fails(
        Checkpoint::open(Path::new("absent.safetensors")),
        &["absent.safetensors"],
    );

    let renamed = altered(|header, _| {
        header["other"] = header
            .as_object_mut()
            .unwrap()
            .remove("row_scale_inv")
            .unwrap();
    });
    assert_fails(open(&renamed), &["\"row\"", "row_scale_inv", "missing"]);
    let misshapen = altered(|header, _| header["block_scale_inv"]["shape"] = json!([3, 2]));
    assert_fails(open(&misshapen), &["\"block\"", "[2, 3]", "[3, 2]"]);
    let unknown = altered(|_, ours| ours["tensors"]["row"]["format"] = json!("e9m9"));
    assert_fails(open(&unknown), &["\"row\"", "e9m9"]);
    assert_fails(
        open(&altered(|_, ours| ours["version"] = json!(2))),
        &["version 2", "update"],
    );
    assert_fails(
        open(&file)?.load("absent", &Device::Cpu),
        &["no tensor \"absent\""],
    );
    Ok(())
}

#[test]
fn another_programs_fp8_is_never_loaded_unscaled() -> Result<()> {
    let file = fs::read(test_file(FIXTURE))?;
    let (mut header, data) = split(&file);
    header["__metadata__"] = json!({ "format": "pt" });
    let foreign = open(&join(&header, data))?;
    assert!(foreign.contains("row_scale_inv") && foreign.contains("row"));
    assert_fails(
        foreign.load("block", &Device::Cpu),
        &["\"block\"", "how it is scaled"],
    );
    assert_fails(foreign.codes("plain", &Device::Cpu), &["BF16"]);

    let (codes, format) = (
        foreign.codes("row", &Device::Cpu)?,
        foreign.format("row").unwrap(),
    );
    let scale_inv = foreign
        .load("row_scale_inv", &Device::Cpu)?
        .to_tensor(DType::F32)?;
    assert_equal(
        &Quantized::from_parts(codes, scale_inv, format, Scaling::Row)?.into(),
        &contents()?["row"],
    );
    Ok(())
}

/// Were any of these sizes believed, the error would be one of memory.
#[test]
fn huge_claims_are_refused_before_any_allocation() {
    let tensor = |shape: &[u64], bytes: u64| {
        join(
            &json!({ "w": { "dtype": "U8", "shape": shape, "data_offsets": [0, bytes] } }),
            &[],
        )
    };
    for file in [
        u64::MAX.to_le_bytes().to_vec(),
        99_999_999u64.to_le_bytes().to_vec(),
        tensor(&[1 << 50], 1 << 50),
        tensor(&[1 << 40, 1 << 40], 0),
        tensor(&[0, 1 << 40, 1 << 40], 0),
        altered(|_, ours| ours["tensors"]["mxfp4"]["shape"] = json!([1u64 << 25, 1u64 << 25])),
        altered(|_, ours| ours["tensors"]["mxfp4"]["shape"] = json!([0, u64::MAX])),
    ] {
        assert!(matches!(open(&file), Err(Error::InvalidData { .. })));
    }
}

/// Replaces one value somewhere in `json`.
fn mutate(json: &mut Value, rng: &mut StdRng) {
    let mut children: Vec<&mut Value> = match json {
        Value::Array(items) => items.iter_mut().collect(),
        Value::Object(entries) => entries.values_mut().collect(),
        _ => Vec::new(),
    };
    if !children.is_empty() && rng.random_bool(0.9) {
        return mutate(
            children.swap_remove(rng.random_range(0..children.len())),
            rng,
        );
    }
    let others = json!([
        null,
        true,
        false,
        0,
        1,
        36,
        -1,
        1.5,
        u64::MAX,
        [],
        [105],
        [35, 3],
        {},
        "",
        "F4",
        "U8",
        "F8_E4M3",
        "e2m1",
        "e4m3",
        "nvfp4",
        "row",
        "0x0",
        "1x18446744073709551615",
        "fixed:nan",
        "mx-floor"
    ]);
    *json = others.as_array().unwrap().choose(rng).unwrap().clone();
}

#[test]
fn fuzzed_files_load_or_fail_cleanly() -> Result<()> {
    let (mut rng, mut opened) = (StdRng::seed_from_u64(0), 0);
    let names = [
        "block",
        "mxfp4",
        "mxfp4_scale_inv",
        "nvfp4_tensor_scale",
        "plain",
    ];
    for round in 0..1500 {
        let mut file = altered(|header, ours| match round % 3 {
            0 => mutate(ours, &mut rng),
            1 => mutate(&mut header[*names.choose(&mut rng).unwrap()], &mut rng),
            _ => {}
        });
        if round % 3 == 2 {
            let index = rng.random_range(0..file.len());
            file[index] = rng.random();
        }
        match open(&file) {
            Err(error) => assert!(matches!(error, Error::InvalidData { .. }), "{error}"),
            Ok(checkpoint) => {
                opened += 1;
                for name in checkpoint.names().filter(|name| {
                    matches!(
                        checkpoint.load(name, &Device::Cpu),
                        Ok(Stored::Quantized(_))
                    )
                }) {
                    checkpoint.load(name, &Device::Cpu)?.to_tensor(DType::F32)?;
                }
            }
        }
    }
    assert!((100..1400).contains(&opened), "{opened} files opened");
    Ok(())
}
