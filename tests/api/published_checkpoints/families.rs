//! Each publisher's layout, and the settings that are refused.

use std::fs;

use candle_accelerator::nn::{self, Fp8Checkpoint};
use candle_core::{DType, Device, Module, Tensor};
use safetensors::Dtype;
use serde_json::json;

use super::{
    Part, SCALE, SCALE_INV, WEIGHT, assert_loads_as, copy_of, counting, expected, filled, fixture,
    twos, weight_of, written,
};
use crate::support::*;

on_each_device!(
    modelopts_weights_equal_its_own,
    a_layer_on_published_codes_has_the_weights_results
);

const MODELOPT: [&str; 6] = ["tensor", "channel", "block", "mx", "nvfp4", "mxfp4"];

fn modelopts_weights_equal_its_own(device: &Device) -> Result<()> {
    for name in MODELOPT.map(|name| format!("modelopt-{name}")) {
        assert_loads_as(&Fp8Checkpoint::open(fixture(&name))?, &name, device)?;
        // Older versions describe the weights only in a file of their own.
        let folder = copy_of(&name)?;
        fs::remove_file(folder.path().join("config.json"))?;
        assert_loads_as(&Fp8Checkpoint::open(&folder)?, &name, device)?;
    }
    Ok(())
}

fn a_layer_on_published_codes_has_the_weights_results(device: &Device) -> Result<()> {
    const LAYER: &str = "model.layers.0.mlp.up_proj";
    for name in MODELOPT
        .into_iter()
        .flat_map(|name| [name.to_owned(), format!("modelopt-{name}")])
    {
        let weight = &expected(&name)?[&format!("{LAYER}.weight")];
        let vb = Fp8Checkpoint::open(fixture(&name))?.var_builder(weight.dtype(), device);
        let (layer, identity) = (
            nn::linear_no_bias(32, 32, vb.pp(LAYER))?,
            Tensor::eye(32, weight.dtype(), device)?,
        );
        for rows in [2, 32] {
            assert_close(
                &layer.forward(&identity.narrow(0, 0, rows)?)?,
                &weight.t()?.narrow(0, 0, rows)?,
                0.0,
            );
        }
    }
    Ok(())
}

/// Pairs of E2M1 codes: 1.5 in the low bits, and -6 in the high ones.
fn pairs(name: &'static str, dtype: Dtype, dims: &[usize]) -> Part {
    filled(name, dtype, dims, 0xF3)
}

#[test]
fn deepseeks_and_mistrals_names_are_understood() -> Result<()> {
    let deepseek =
        json!({ "quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128] });
    let quarter = |name, dtype, dims: &[usize]| filled(name, dtype, dims, 125);
    let norm = || [counting("norm.weight", &[2]), counting("norm.scale", &[2])];
    for (parts, config, first) in [
        (
            vec![twos(&[130, 2]), quarter(SCALE_INV, Dtype::U8, &[2, 1])],
            Some(&deepseek),
            [0.5, 0.5],
        ),
        (
            vec![
                twos(&[130, 2]),
                quarter("layer.scale", Dtype::F8_E8M0, &[2, 1]),
            ],
            Some(&deepseek),
            [0.5, 0.5],
        ),
        (
            vec![
                twos(&[130, 2]),
                quarter("layer.scale", Dtype::F8_E8M0, &[2, 1]),
            ],
            None,
            [0.5, 0.5],
        ),
        (
            vec![
                pairs(WEIGHT, Dtype::I8, &[3, 32]),
                quarter("layer.scale", Dtype::F8_E8M0, &[3, 2]),
            ],
            Some(&deepseek),
            [0.375, -1.5],
        ),
        (
            vec![
                twos(&[130, 2]),
                counting("layer.qscale_weight", &[]),
                counting("layer.qscale_act", &[]),
            ],
            None,
            [2.0, 2.0],
        ),
        (
            vec![twos(&[130, 2]), counting("layer.scale_weight", &[1])],
            None,
            [2.0, 2.0],
        ),
        (
            vec![twos(&[130, 2]), counting(SCALE_INV, &[1, 1])],
            None,
            [2.0, 2.0],
        ),
    ] {
        let folder = written(&[&parts[..], &norm()].concat(), config.cloned())?;
        assert!(
            values(&weight_of(&folder, &Device::Cpu)?)
                .chunks(2)
                .all(|pair| pair == first),
            "{parts:?}"
        );
        let checkpoint = Fp8Checkpoint::open(&folder)?;
        assert_eq!(
            [parts[1].0, "norm.scale"].map(|name| checkpoint.shape(name).is_some()),
            [false, true]
        );
    }
    Ok(())
}

#[test]
fn gpt_oss_experts_come_as_each_of_its_programs_has_them() -> Result<()> {
    // Two experts of three outputs and 64 inputs, whose twelve blocks are scaled by 1, 2, 4 and so on.
    let value = |index: usize| [1.5f32, -6.0][index % 2] * (1 << (index / 32)) as f32;
    let stored = Tensor::from_iter((0..384).map(value), &Device::Cpu)?.reshape((2, 3, 64))?;
    for (name, blocks, scales, expected) in [
        (
            "experts.down_proj",
            "experts.down_proj_blocks",
            "experts.down_proj_scales",
            stored.t()?,
        ),
        (
            "mlp.mlp2_weight",
            "mlp.mlp2_weight.blocks",
            "mlp.mlp2_weight.scales",
            stored,
        ),
    ] {
        let parts = [
            pairs(blocks, Dtype::U8, &[2, 3, 2, 16]),
            (scales, Dtype::U8, vec![2, 3, 2], (127..139).collect()),
        ];
        let folder = written(&parts, Some(json!({ "quant_method": "mxfp4" })))?;
        let checkpoint = Fp8Checkpoint::open(&folder)?;
        assert_eq!(Vec::from_iter(checkpoint.names()), [name]);
        assert_same(
            &checkpoint
                .var_builder(DType::F32, &Device::Cpu)
                .get(expected.shape(), name)?,
            &expected,
        );
        assert_fails(
            Fp8Checkpoint::open(written(&parts[..1], None)?),
            &[scales, "missing"],
        );
    }
    Ok(())
}

#[test]
fn a_four_bit_weight_with_wrong_parts_is_refused() -> Result<()> {
    let codes = || pairs(WEIGHT, Dtype::U8, &[2, 16]);
    let e4m3 = |dims: &[usize]| filled(SCALE, Dtype::F8_E4M3, dims, super::TWO);
    let (factor, divisor) = ("layer.weight_scale_2", "layer.weight_global_scale");
    for (parts, words) in [
        (vec![codes(), e4m3(&[2, 2])], [WEIGHT, "exactly one of"]),
        (
            vec![
                codes(),
                e4m3(&[2, 2]),
                counting(factor, &[]),
                counting(divisor, &[1]),
            ],
            [WEIGHT, "exactly one of"],
        ),
        (
            vec![codes(), e4m3(&[2, 1]), counting(factor, &[])],
            [SCALE, "needs [2, 2]"],
        ),
        (
            vec![codes(), e4m3(&[2, 2]), counting(factor, &[2])],
            [factor, "one value"],
        ),
        (
            vec![codes(), e4m3(&[2, 2]), filled(divisor, Dtype::F32, &[1], 0)],
            [divisor, "finite"],
        ),
        (
            vec![codes(), filled(SCALE, Dtype::U8, &[2, 1], 255)],
            [SCALE, "NaN"],
        ),
        (
            vec![
                codes(),
                filled(SCALE, Dtype::U8, &[2, 1], 127),
                counting(factor, &[]),
            ],
            [factor, "belongs to no weight"],
        ),
        (
            vec![
                codes(),
                e4m3(&[2, 2]),
                counting(factor, &[]),
                counting("layer.pre_quant_scale", &[32]),
            ],
            ["pre_quant_scale", "not implemented"],
        ),
        (
            vec![pairs("layer.weight_packed", Dtype::U8, &[2, 16])],
            ["weight_packed", "belongs to no weight"],
        ),
        (
            vec![pairs("layer.qweight", Dtype::I32, &[2, 2])],
            ["qweight", "not implemented"],
        ),
        // ModelOpt's stacked experts.
        (
            vec![
                pairs("up", Dtype::U8, &[2, 16, 4]),
                filled("up_weight_scale", Dtype::U8, &[2, 1, 4], 127),
            ],
            ["up_weight_scale", "belongs to no weight"],
        ),
    ] {
        assert_fails(Fp8Checkpoint::open(written(&parts, None)?), &words);
    }
    Ok(())
}

#[test]
fn a_setting_that_would_change_the_results_is_refused_by_name() -> Result<()> {
    let rotated = |location| json!({ "config_groups": { "R4": { "type": "hadamard", "apply": [{ "location": "weight_input" }, { "location": location }] } } });
    // Whatever the weights are.
    let open = |section| {
        Fp8Checkpoint::open(written(&[counting(WEIGHT, &[2, 2])], Some(section)).unwrap())
    };
    for (section, words) in [
        (json!({ "quant_method": "awq" }), ["quant_method", "awq"]),
        (json!({ "quant_method": "gptq" }), ["quant_method", "gptq"]),
        (
            json!({ "quant_method": "hqq", "format": [] }),
            ["quant_method", "hqq"],
        ),
        (
            json!({ "weight_block_size": "128" }),
            ["weight_block_size", "malformed"],
        ),
        (json!({ "load_in_4bit": true }), ["load_in_4bit", "true"]),
        (
            json!({ "format": "pack-quantized" }),
            ["format", "pack-quantized"],
        ),
        (
            json!({ "config_groups": { "a": { "weights": { "type": "int" } } } }),
            ["type", "int"],
        ),
        (
            json!({ "sparsity_config": { "format": "sparse-24-bitmask" } }),
            ["sparsity_config", "sparse-24-bitmask"],
        ),
        (
            json!({ "transform_config": rotated("input") }),
            ["transform_config", "input"],
        ),
        (
            json!({ "transform_config": rotated("k_cache") }),
            ["transform_config", "k_cache"],
        ),
        (
            json!({ "quant_algo": "NVFP4_AWQ" }),
            ["quant_algo", "NVFP4_AWQ"],
        ),
        (
            json!({ "quant_algo": "NVFP4", "pre_quant_scale": true }),
            ["pre_quant_scale", "true"],
        ),
        (
            json!({ "quant_algo": "MIXED_PRECISION", "quantized_layers": { "a": { "quant_algo": "W4A16_AWQ" } } }),
            ["quant_algo", "W4A16_AWQ"],
        ),
    ] {
        assert_fails(open(section), &words);
    }
    for harmless in [
        json!(null),
        json!({}),
        json!({ "config_groups": { "FP8": ["Linear"] } }),
        json!({ "quant_method": "compressed-tensors", "config_groups": {}, "sparsity_config": {}, "transform_config": {} }),
        json!({ "transform_config": rotated("weight_output"), "sparsity_config": { "format": "dense" } }),
        json!({ "quant_method": "modelopt", "quant_algo": null, "kv_cache_quant_algo": "FP8" }),
    ] {
        open(harmless)?;
    }

    let folder = copy_of("modelopt-nvfp4")?;
    let path = folder.path().join("hf_quant_config.json");
    fs::write(
        &path,
        fs::read_to_string(&path)?.replace("NVFP4", "NVFP4_SVD"),
    )?;
    assert_fails(
        Fp8Checkpoint::open(&folder),
        &["hf_quant_config.json", "NVFP4_SVD"],
    );
    Ok(())
}

#[test]
fn the_stacked_experts_of_transformers_are_understood() -> Result<()> {
    const NAME: &str = "experts.up_proj";
    const SCALES: &str = "experts.up_proj_scale_inv";
    for (parts, corners) in [
        (
            [
                pairs(NAME, Dtype::I8, &[2, 3, 16]),
                filled(SCALES, Dtype::F8_E8M0, &[2, 3, 1], 125),
            ],
            [0.375, -1.5],
        ),
        (
            [
                filled(NAME, Dtype::F8_E4M3, &[2, 3, 32], 0x40),
                counting(SCALES, &[2, 1, 1]),
            ],
            [2.0, 4.0],
        ),
    ] {
        let folder = written(&parts, None)?;
        let all = values(
            &Fp8Checkpoint::open(&folder)?
                .var_builder(DType::F32, &Device::Cpu)
                .get((2, 3, 32), NAME)?,
        );
        assert_eq!([all[0], all[191]], corners);
    }
    Ok(())
}
