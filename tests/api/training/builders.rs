//! Builders that round, pin and train a stock model's weights.

use candle_accelerator::fp8::{Format, Quantizer, Scaling};
use candle_accelerator::nn::{self, Fp8Recipe, Linear, VarBuilder, VarMap};
use candle_accelerator::{Precision, autocast};
use candle_core::{DType, Device, Module, Tensor};

use super::noise;
use crate::matmul::uneven;
use crate::support::*;

on_each_device!(
    only_selected_weights_are_rounded,
    pretrained_weights_become_variables,
    a_pinned_layer_stays_exact
);

const ROWS: Quantizer = Quantizer::new(Format::E2M1).scaling(Scaling::Row);

fn only_selected_weights_are_rounded(device: &Device) -> Result<()> {
    let (weight, ids) = (uneven(0, &[4, 8]), Tensor::new(&[1u32], &Device::Cpu)?);
    let tensors = [("net.a", &weight), ("net.b", &weight), ("net.ids", &ids)];
    let tensors = tensors.map(|(name, tensor)| (name.to_owned(), tensor.clone()));
    let stock = VarBuilder::from_tensors(tensors.into(), DType::F32, device);
    let vb = nn::emulate_weights(stock.pp("net"), ROWS, |name| {
        name == "net.a" || name == "net.ids"
    });

    let rounded = ROWS.emulate(&weight)?;
    assert_ne!(values(&rounded), values(&weight));
    assert_same(&vb.get((4, 8), "a")?, &rounded);
    assert_same(&vb.root().get_unchecked("net.a")?, &rounded);
    assert_same(&vb.get((4, 8), "b")?, &weight);
    assert_same(
        &vb.to_dtype(DType::BF16).get((4, 8), "a")?,
        &ROWS.emulate(&weight.to_dtype(DType::BF16)?)?,
    );
    assert!(vb.get((4, 8), "a")?.device().same_device(device));
    assert!(
        vb.clone()
            .set_device(Device::Cpu)
            .get((4, 8), "a")?
            .device()
            .is_cpu()
    );
    assert!(vb.contains_tensor("a") && !vb.contains_tensor("c"));
    assert_fails(vb.get((8, 4), "a"), &["net.a", "shape"]);
    assert_fails(
        vb.get_unchecked_dtype("ids", DType::U32),
        &["net.ids", "U32"],
    );
    Ok(())
}

/// BF16 weights of 16 by 16, which are loaded as F32.
pub fn pretrained(names: &[&str], device: &Device) -> VarBuilder<'static> {
    let weight = |(name, seed): (&&str, u64)| {
        (
            format!("{name}.weight"),
            noise(seed, &[16, 16], &Device::Cpu)
                .to_dtype(DType::BF16)
                .unwrap(),
        )
    };
    VarBuilder::from_tensors(
        names.iter().zip(0..).map(weight).collect(),
        DType::F32,
        device,
    )
}

fn pretrained_weights_become_variables(device: &Device) -> Result<()> {
    let (stored, variables) = (pretrained(&["net.a", "net.b"], device), VarMap::new());
    let vb = nn::as_variables(stored.pp("net"), &variables, |name| name == "net.a.weight");
    let [a, again, b] = ["a", "a", "b"].map(|name| vb.pp(name).get((16, 16), "weight").unwrap());
    assert!(a.is_variable() && a.id() == again.id() && !b.track_op());
    assert_same(&a, &stored.get_unchecked("net.a.weight")?);

    variables.all_vars()[0].set(&b)?;
    assert_same(&a, &b);
    assert_ne!(values(&stored.get_unchecked("net.a.weight")?), values(&b));
    assert_fails(
        vb.to_dtype(DType::F16).get((16, 16), "a.weight"),
        &["net.a.weight", "f16"],
    );
    Ok(())
}

fn a_pinned_layer_stays_exact(device: &Device) -> Result<()> {
    let (vb, x) = (
        pretrained(&["body", "my_head", "net.head"], device),
        noise(9, &[16, 16], device),
    );
    let build = |vb: VarBuilder| {
        let by_hand = Linear::new(vb.get((16, 16), "net.head.weight")?, None);
        Ok([
            nn::linear_no_bias(16, 16, vb.pp("body"))?,
            nn::linear_no_bias(16, 16, vb.pp("my_head"))?,
            by_hand,
        ])
    };
    let is_exact = |layer: &Linear| {
        let rounded = autocast(Precision::Fp8(Fp8Recipe::Rowwise), || layer.forward(&x)).unwrap();
        values(&rounded) == values(&layer.forward(&x).unwrap())
    };
    let trained = nn::as_variables(vb.clone(), &VarMap::new(), |_| true);
    let layers = nn::pin_precision(trained.clone(), Precision::F32, ["head"], build)?;
    assert_eq!(layers.each_ref().map(is_exact), [false, false, true]);
    assert!(layers[2].weight().is_variable());
    let converted = nn::Fp8Linear::from(layers[2].clone());
    assert_same(&converted.forward(&x)?, &layers[2].forward(&x)?);
    assert_eq!(build(trained)?.each_ref().map(is_exact), [false; 3]);

    assert_fails(
        nn::pin_precision(vb.clone(), Precision::F32, ["head", "tail"], build),
        &["\"tail\"", "my_head"],
    );
    let stock = |vb: VarBuilder| candle_nn::linear_no_bias(16, 16, vb.pp("body"));
    assert_fails(
        nn::pin_precision(vb, Precision::F32, ["body"], stock),
        &["\"body\"", "Linear"],
    );
    Ok(())
}
