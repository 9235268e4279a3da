//! How codes and variables get through the builders that wrap each other.

use candle_accelerator::Precision;
use candle_accelerator::fp8::{self, Format, Quantizer, Scaling};
use candle_accelerator::nn::var_builder::SimpleBackend;
use candle_accelerator::nn::{
    self, AdamW, Fp8Checkpoint, Init, Linear, Lora, Optimizer, VarBuilder, VarMap,
};
use candle_core::{DType, Device, Module, Shape, Tensor};

use super::{BY_ROWS, assert_near, is_weight, normal, weights};
use crate::support::*;

on_each_device!(
    adapters_train_over_narrow_weights,
    a_variable_is_rounded_afresh_or_refused
);

const SIDES: [usize; 2] = [256, 512];

fn layer(vb: VarBuilder) -> candle_core::Result<Linear> {
    nn::linear(SIDES[1], SIDES[0], vb)
}

/// Only a narrow layer has to make its weight.
fn is_narrow(layer: &Linear) -> bool {
    let alone = rayon::ThreadPoolBuilder::new()
        .num_threads(1)
        .build()
        .unwrap();
    alone.install(|| allocations::during(|| drop(layer.try_weight()))) >= 2 * SIDES[0] * SIDES[1]
}

/// A user's own wrapper.
struct Doubling(VarBuilder<'static>);

impl SimpleBackend for Doubling {
    fn get(
        &self,
        _: Shape,
        name: &str,
        _: Init,
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        self.get_unchecked(name, dtype, device)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> candle_core::Result<Tensor> {
        self.0.get_unchecked(name)? * 2.0
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.0.contains_tensor(name)
    }
}

fn doubled(vb: VarBuilder<'static>) -> VarBuilder<'static> {
    let device = vb.device().clone();
    VarBuilder::from_backend(Box::new(Doubling(vb)), DType::F32, device)
}

#[test]
fn codes_reach_a_layer_unless_a_wrapper_changes_the_weight() -> Result<()> {
    let (source, folder) = (
        weights(SIDES, DType::F32, &Device::Cpu),
        tempfile::tempdir()?,
    );
    let (weight, bias) = (
        source.get_unchecked("weight")?,
        source.get_unchecked("bias")?,
    );
    let path = folder.path().join("model.safetensors");
    fp8::save(
        &path,
        [
            ("weight", fp8::Stored::from(BY_ROWS.quantize(&weight)?)),
            ("bias", bias.into()),
        ],
    )?;
    let (rounded, fp4) = (
        BY_ROWS.emulate(&weight)?,
        Quantizer::new(Format::E2M1).scaling(Scaling::Nvfp4),
    );

    for vb in [
        nn::quantize_weights(source, BY_ROWS, is_weight),
        Fp8Checkpoint::open(path)?.var_builder(DType::F32, &Device::Cpu),
    ] {
        let renamed = vb
            .clone()
            .rename_f(|name| name.replace("old.", ""))
            .pp("old");
        let pinned = nn::pin_precision(vb.clone(), Precision::BF16, [""], layer)?;
        for (layer, narrow, expected) in [
            (layer(vb.clone())?, true, &rounded),
            (layer(renamed)?, true, &rounded),
            (pinned, true, &rounded),
            (
                layer(nn::emulate_weights(vb.clone(), fp4, |_| false))?,
                true,
                &rounded,
            ),
            (
                layer(nn::quantize_weights(vb.clone(), fp4, is_weight))?,
                true,
                &fp4.emulate(&rounded)?,
            ),
            (
                layer(nn::emulate_weights(vb.clone(), fp4, is_weight))?,
                false,
                &fp4.emulate(&rounded)?,
            ),
            (
                layer(nn::as_variables(vb.clone(), &VarMap::new(), is_weight))?,
                false,
                &rounded,
            ),
            (layer(doubled(vb.clone()))?, false, &(&rounded * 2.0)?),
            (
                candle_nn::linear(SIDES[1], SIDES[0], vb.clone())?.into(),
                false,
                &rounded,
            ),
        ] {
            assert_eq!(is_narrow(&layer), narrow);
            assert_same(layer.weight(), expected);
        }
        assert!(!is_narrow(&layer(vb.to_dtype(DType::F64))?));
        assert!(!is_narrow(
            &nn::embedding(SIDES[0], SIDES[1], vb.clone())?.tied_head()
        ));
        assert!(is_narrow(
            &nn::narrow_embedding(SIDES[0], SIDES[1], vb)?.tied_head()
        ));
    }
    Ok(())
}

fn adapters_train_over_narrow_weights(device: &Device) -> Result<()> {
    for dtype in [DType::F32, DType::F16] {
        let (source, lora) = (weights([24, 40], dtype, device), Lora::new(2, 4.0, [""]));
        let build = |vb: VarBuilder| nn::linear(40, 24, vb);
        let narrow = lora.attach(
            nn::quantize_weights(source.clone(), BY_ROWS, is_weight),
            build,
        )?;
        let wide = lora.attach(nn::emulate_weights(source, BY_ROWS, is_weight), build)?;

        let (x, variables) = (
            candle_core::Var::from_tensor(&normal(4, &[5, 40], dtype, device))?,
            lora.variables().all_vars(),
        );
        let mut optimiser = AdamW::new_lr(variables.clone(), 0.05)?;
        let loss = |layer: &Linear| layer.forward(&x)?.to_dtype(DType::F32)?.sqr()?.mean_all();
        let first = values(&loss(&narrow)?)[0];
        for _ in 0..8 {
            optimiser.backward_step(&loss(&narrow)?)?;
        }
        assert!(values(&loss(&narrow)?)[0] < 0.9 * first);
        let gradients = [loss(&narrow)?.backward()?, loss(&wide)?.backward()?];
        for variable in variables.iter().chain([&x]) {
            let [got, expected] = gradients
                .each_ref()
                .map(|all| all.get(variable).unwrap().to_dtype(dtype));
            assert_near(&got?, &expected?);
        }
    }
    Ok(())
}

#[needs(gpu)]
#[test]
fn an_adapter_keeps_no_wide_weight_under_it() {
    Process::with_gpus(1).run(|| {
        let device = candle_accelerator::device(0)?;
        let vb = nn::quantize_weights(weights(SIDES, DType::F32, &device), BY_ROWS, is_weight);
        let _adapted = Lora::new(2, 4.0, [""]).attach(vb, layer)?;
        candle_accelerator::cuda::synchronize()?;
        assert!(
            candle_accelerator::cuda::memory_stats(&device)?.allocated
                < 5 * SIDES[0] * SIDES[1] / 4
        );
        Ok(())
    });
}

fn a_variable_is_rounded_afresh_or_refused(device: &Device) -> Result<()> {
    for wrap in [nn::emulate_weights, nn::quantize_weights] {
        let variables = VarMap::new();
        let vb = wrap(
            nn::as_variables(weights([4, 8], DType::F32, device), &variables, |_| true),
            BY_ROWS,
            is_weight,
        );
        let (layer, x) = (
            nn::linear(8, 4, vb.clone())?,
            normal(4, &[6, 8], DType::F32, device),
        );
        let loss = || layer.forward(&x)?.sqr()?.mean_all();
        let (first, mut optimiser) = (
            values(&loss()?)[0],
            AdamW::new_lr(variables.all_vars(), 0.05)?,
        );
        for _ in 0..100 {
            optimiser.backward_step(&loss()?)?;
        }
        assert!(values(&loss()?)[0] < first / 100.0);
        let fresh = Linear::new(BY_ROWS.emulate(layer.weight())?, layer.bias().cloned());
        assert_same(&layer.forward(&x)?, &fresh.forward(&x)?);

        let words = ["being trained", "miss its updates"];
        assert_fails(vb.get((4, 8), "weight"), &words);
        assert_fails(candle_nn::linear(8, 4, vb.clone()), &words);
        assert_fails(nn::embedding(4, 8, vb.clone()), &words);
        assert_fails(nn::narrow_embedding(4, 8, vb.clone()), &words);
        assert_fails(nn::linear(8, 4, doubled(vb.clone())), &words);
        assert_fails(nn::linear(8, 4, wrap(vb, BY_ROWS, is_weight)), &words);
    }
    Ok(())
}
