//! Holds models of candle-transformers, unchanged, to PyTorch's outputs and gradients.
//!
//! Each argument is a folder of `tests/reference/models`. One that has an `adapter` is also checked
//! with that, against peft. It runs on the detected device.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_accelerator::candle_core::{
    DType, Device, Error, Result as CandleResult, Tensor, safetensors,
};
use candle_accelerator::nn::{self, Fp8Checkpoint, Lora, VarBuilder, VarMap};
use candle_transformers::models::{bert, llama, qwen3};

type Tensors = HashMap<String, Tensor>;

fn output(family: &str, config: &str, vb: VarBuilder, inputs: &Tensors) -> CandleResult<Tensor> {
    let ids = inputs["input_ids"].to_dtype(DType::U32)?;
    Ok(match family {
        "llama" => {
            let config = serde_json::from_str::<llama::LlamaConfig>(config)
                .map_err(Error::wrap)?
                .into_config(false);
            let mut cache = llama::Cache::new(false, DType::F32, &config, vb.device())?;
            llama::Llama::load(vb, &config)?.forward(&ids, 0, &mut cache)?
        }
        "qwen3" => {
            let mut model = qwen3::ModelForCausalLM::new(
                &serde_json::from_str(config).map_err(Error::wrap)?,
                vb,
            )?;
            model.forward(&ids, 0)?.squeeze(1)?
        }
        "bert" => {
            let model =
                bert::BertModel::load(vb, &serde_json::from_str(config).map_err(Error::wrap)?)?;
            model.forward(&ids, &ids.zeros_like()?, Some(&inputs["attention_mask"]))?
        }
        other => return Err(Error::msg(format!("no model is called {other:?}"))),
    })
}

/// Whether no element is off by more than `share` of the largest expected one, plus `floor`.
fn agrees(got: &Tensor, expected: &Tensor, share: f64, floor: f64) -> Result<bool> {
    let largest = expected.abs()?.max_all()?.to_scalar::<f32>()?;
    let within = (got - expected)?
        .abs()?
        .le(share * f64::from(largest) + floor)?;
    Ok(within.min_all()?.to_scalar::<u8>()? == 1)
}

/// Gives the names of the weights whose gradients are wrong or missing.
fn check(folder: &Path, adapted: bool, device: &Device) -> Result<Vec<String>> {
    let mut expected = safetensors::load(folder.join("expected.safetensors"), device)?;
    let vb = Fp8Checkpoint::open(folder)?.var_builder(DType::F32, device);
    let config = std::fs::read_to_string(folder.join("config.json"))?;
    let family = folder.file_name().unwrap_or_default().to_string_lossy();
    let run = |vb: VarBuilder| output(&family, &config, vb, &expected);
    let (folder, variables) = (folder.to_owned(), VarMap::new());
    let (output, variables, folder) = if adapted {
        let folder = folder.join("adapter");
        let lora = Lora::load(&folder, device)?;
        let output = lora.attach(vb, run)?;
        expected.extend(safetensors::load(
            folder.join("expected.safetensors"),
            device,
        )?);
        (output, lora.variables().clone(), folder)
    } else {
        (
            run(nn::as_variables(vb, &variables, |_| true))?,
            variables,
            folder,
        )
    };
    let weights = variables
        .data()
        .lock()
        .expect("no thread has panicked")
        .clone();
    ensure!(
        agrees(&output, &expected["output"], 1e-4, 0.0)?,
        "the output differs"
    );

    let gradients = (output * &expected["cotangent"])?.sum_all()?.backward()?;
    let mut wrong = Vec::new();
    for (name, weight) in &weights {
        let expected = &expected[&format!("grad.{name}")];
        if !gradients
            .get(weight)
            .map_or(Ok(false), |got| agrees(got, expected, 1e-3, 1e-5))?
        {
            wrong.push(name.clone());
        }
    }
    let (right, place) = (
        weights.len() - wrong.len(),
        candle_accelerator::device_name(device),
    );
    println!(
        "{} on {place}: {right} of {} gradients are PyTorch's",
        folder.display(),
        weights.len()
    );
    Ok(wrong)
}

fn main() -> Result<()> {
    let device = candle_accelerator::detect_default_device()?;
    let folders: Vec<_> = std::env::args().skip(1).collect();
    ensure!(!folders.is_empty(), "name at least one model's folder");
    let mut wrong = Vec::new();
    for folder in folders {
        let path = Path::new(&folder);
        wrong.extend(check(path, false, &device).context(folder.clone())?);
        if path.join("adapter").exists() {
            wrong.extend(check(path, true, &device).context(folder)?);
        }
    }
    ensure!(wrong.is_empty(), "wrong or missing gradients: {wrong:?}");
    Ok(())
}
