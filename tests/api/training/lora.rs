//! Low-rank adapters.

use std::fs;

use candle_accelerator::nn::{self, Fp8Checkpoint, Fp8Recipe, Linear, Lora, VarBuilder, VarMap};
use candle_accelerator::{Precision, autocast};
use candle_core::{DType, Device, Module, Tensor, safetensors};
use serde_json::{Value, json};

use super::builders::pretrained;
use super::{backward, noise, variable};
use crate::examples::reference_decoder;
use crate::support::*;

on_each_device!(
    an_adapter_of_peft_gives_its_logits_and_gradients,
    the_fused_layer_is_its_three_products
);

const ADAPTER: &str = "reference/models/llama/adapter";

fn an_adapter_of_peft_gives_its_logits_and_gradients(device: &Device) -> Result<()> {
    let load = |file: &str| safetensors::load(test_file(file), device);
    let (inputs, expected) = (
        load("reference/models/llama/expected.safetensors")?,
        load(&format!("{ADAPTER}/expected.safetensors"))?,
    );
    let vb =
        Fp8Checkpoint::open(test_file("reference/models/llama"))?.var_builder(DType::F32, device);
    let logits = |vb: VarBuilder| {
        let decoder = reference_decoder("llama", vb)?;
        decoder.last_logits(&inputs["input_ids"])
    };
    let lora = Lora::load(test_file(ADAPTER), device)?;
    let output = lora.attach(vb.clone(), logits)?;
    assert_close(&output, &expected["output"], 1e-4);
    let gradients = (&output * &inputs["cotangent"])?.backward()?;
    let variables = lora.variables().data().lock().unwrap().clone();
    assert_eq!(variables.len(), expected.len() - 1);
    for (name, variable) in variables {
        assert_close(
            gradients.get(&variable).unwrap(),
            &expected[&format!("grad.{name}")],
            1e-3,
        );
    }

    let folder = tempfile::tempdir()?;
    lora.save(folder.path().join("new"))?;
    let again = Lora::load(folder.path().join("new"), device)?;
    assert_same(&again.attach(vb.clone(), logits)?, &output);
    let merged = again.merge(vb, logits)?;
    assert!(!merged.track_op());
    assert_close(&merged, &output, 1e-4);
    Ok(())
}

fn the_fused_layer_is_its_three_products(device: &Device) -> Result<()> {
    let fp8 = Precision::Fp8(Fp8Recipe::Tensorwise);
    for (dtype, precision, tolerance) in [
        (DType::F32, Precision::F32, 1e-5),
        (DType::F64, Precision::F32, 1e-5),
        (DType::F32, Precision::BF16, 1e-2),
        (DType::F32, fp8, 1e-2),
        (DType::BF16, fp8, 2e-2),
        (DType::F16, Precision::F32, 3e-3),
        (DType::F16, Precision::BF16, 1e-2),
    ] {
        let (base, lora) = (VarMap::new(), Lora::new(3, 6.0, ["up"]));
        let build = |vb: VarBuilder| nn::linear(16, 32, vb.pp("up"));
        let vb = nn::var_builder_with(
            candle_accelerator::random::Generator::new(0),
            &base,
            dtype,
            device,
        );
        let (layer, frozen) = (lora.attach(vb.clone(), build)?, build(vb)?);
        let input = variable(1, &[2, 8, 16], device);
        let x = input.to_dtype(dtype)?;
        assert_close(&layer.forward(&x)?, &frozen.forward(&x)?, 0.0);

        let part = |name: &str| lora.variables().data().lock().unwrap()[name].clone();
        let [down, up] = ["up.lora_A.weight", "up.lora_B.weight"].map(part);
        down.set(&noise(2, &[3, 16], device))?;
        up.set(&noise(3, &[32, 3], device))?;
        let got = autocast(precision, || layer.forward(&x))?;
        let change = x
            .to_dtype(DType::F32)?
            .broadcast_matmul(&(up.matmul(&down)? * 2.0)?.t()?)?;
        let expected = (autocast(precision, || frozen.forward(&x))? + change.to_dtype(dtype)?)?;
        let (gradients, exact) = (backward(&got)?, backward(&expected)?);
        let pairs =
            [&input, &down, &up].map(|var| (gradients.get(var).unwrap(), exact.get(var).unwrap()));
        for (got, expected) in pairs.into_iter().chain([(&got, &expected)]) {
            assert_eq!(got.dtype(), expected.dtype());
            assert_close(
                got,
                expected,
                tolerance * values(expected).into_iter().fold(0.0, f64::max),
            );
        }
        assert!(
            base.all_vars()
                .iter()
                .all(|var| gradients.get(var).is_none())
        );
    }
    Ok(())
}

#[test]
fn builders_compose() -> Result<()> {
    let (lora, extra, x) = (
        Lora::new(2, 2.0, ["a"]),
        VarMap::new(),
        noise(0, &[16, 16], &Device::Cpu),
    );
    let build = |vb: VarBuilder| nn::linear_no_bias(16, 16, vb.pp("a"));
    let pinned = |vb: VarBuilder| nn::pin_precision(vb, Precision::F32, ["a"], build);
    let vb = pretrained(&["a", "b"], &Device::Cpu);
    let outside = nn::pin_precision(vb.clone(), Precision::F32, ["a"], |vb| {
        lora.attach(vb, build)
    })?;
    for layer in [outside, lora.attach(vb.clone(), pinned)?] {
        let output = autocast(Precision::Fp8(Fp8Recipe::Rowwise), || layer.forward(&x))?;
        assert_close(&output, &build(vb.clone())?.forward(&x)?, 0.0);
        assert!(output.track_op());
    }
    let (_, trained) = lora.attach(vb, |vb| {
        let vb = nn::as_variables(vb, &extra, |name| name == "b.weight");
        Ok((build(vb.clone())?, vb.get_unchecked("b.weight")?))
    })?;
    assert!(trained.is_variable());
    Ok(())
}

#[test]
fn a_choice_that_cannot_be_kept_is_an_error() -> Result<()> {
    let vb = pretrained(&["net.q_proj", "table"], &Device::Cpu);
    let linear = |vb: VarBuilder| nn::linear_no_bias(16, 16, vb.pp("net.q_proj"));
    let attach = |rank, names: &[&str]| {
        Lora::new(rank, 1.0, names.iter().copied()).attach(vb.clone(), linear)
    };
    assert_fails(
        attach(2, &["q_proj", "proj"]),
        &["no layer named \"proj\"", "q_proj"],
    );
    assert_fails(attach(2, &[]), &["no layer is chosen"]);
    assert_fails(attach(0, &["q_proj"]), &["rank"]);
    assert_fails(attach(usize::MAX, &["q_proj"]), &["too large"]);

    let lora = Lora::new(2, 1.0, ["table"]);
    assert_fails(lora.save("never made"), &["attach"]);
    assert_fails(
        lora.merge(vb.clone(), |vb| vb.get_unchecked("table.weight")),
        &["attach"],
    );
    let transposed = |vb: VarBuilder| Ok(Linear::new(vb.get_unchecked("table.weight")?.t()?, None));
    let tied = |vb: VarBuilder| {
        Ok(Linear::new(
            nn::embedding(16, 16, vb.pp("table"))?.embeddings().clone(),
            None,
        ))
    };
    assert_fails(
        lora.attach(vb.clone(), transposed),
        &["\"table\"", "Linear"],
    );
    assert_fails(lora.attach(vb.clone(), tied), &["\"table\"", "Linear"]);

    let layer = attach(2, &["q_proj"])?;
    let bypassed =
        Tensor::ones((1, 16), DType::F32, &Device::Cpu)?.matmul(&layer.weight().contiguous()?)?;
    assert!(values(&bypassed).iter().all(|value| value.is_nan()));
    assert_fails(bypassed.backward(), &["net.q_proj", "misses its adapter"]);
    Ok(())
}

#[test]
fn an_adapter_that_we_would_get_wrong_is_refused_by_name() -> Result<()> {
    let (folder, source) = (tempfile::tempdir()?, test_file(ADAPTER));
    let [config, weights] = ["adapter_config.json", "adapter_model.safetensors"];
    let original: Value = serde_json::from_slice(&fs::read(source.join(config))?)?;
    fs::copy(source.join(weights), folder.path().join(weights))?;
    let load = |key: &str, value: Value| {
        let mut json = original.clone();
        json[key] = value;
        fs::write(folder.path().join(config), format!("\u{feff}{json:#}\r\n")).unwrap();
        Lora::load(&folder, &Device::Cpu)
    };
    for (key, value) in [
        ("use_dora", json!(true)),
        ("fan_in_fan_out", json!(true)),
        ("bias", json!("all")),
        ("alpha_pattern", json!({"q_proj": 1})),
        ("modules_to_save", json!(["lm_head"])),
        ("init_lora_weights", json!("pissa")),
        ("peft_type", json!("IA3")),
        ("yet_to_be_invented", json!(2)),
    ] {
        assert_fails(load(key, value), &[key]);
    }
    assert_fails(load("r", json!(4)), &["rank 4"]);
    let other_model = pretrained(&["model.layers.0.self_attn.q_proj"], &Device::Cpu);
    let unwrapping = |vb: VarBuilder| {
        Ok(nn::linear_no_bias(16, 16, vb.pp("model.layers.0.self_attn.q_proj")).unwrap())
    };
    assert_fails(
        load("lora_dropout", json!(0.1))?.attach(other_model, unwrapping),
        &["lora_A", "shape"],
    );

    let mut tensors = safetensors::load(source.join(weights), &Device::Cpu)?;
    tensors.insert(
        "base_model.model.lm_head.weight".into(),
        noise(0, &[1], &Device::Cpu),
    );
    safetensors::save(&tensors, folder.path().join(weights))?;
    assert_fails(Lora::load(&folder, &Device::Cpu), &["lm_head.weight"]);
    Ok(())
}
