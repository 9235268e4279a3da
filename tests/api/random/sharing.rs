//! One seed, for every way to build a model and over several devices.

use candle_accelerator::fp8::{Format, Quantizer};
use candle_accelerator::nn::{self, VarBuilder, VarMap, optim::sorted_vars};
use candle_accelerator::random::{self, Generator};
use candle_accelerator::{self as accel, cuda};
use candle_core::{DType, Device, Tensor};

use super::{CPU, alone_on_each_device};
use crate::support::*;

type Builder = fn(&VarMap, DType, &Device) -> VarBuilder<'static>;
const BUILDERS: [Builder; 2] = [nn::var_builder, VarBuilder::from_varmap];

fn weights(variables: &VarMap) -> Vec<Vec<f64>> {
    sorted_vars(variables)
        .iter()
        .map(|var| values(var))
        .collect()
}

fn every_layer(seed: u64, builder: Builder, device: &Device) -> Result<Vec<Vec<f64>>> {
    accel::manual_seed(seed);
    let variables = VarMap::new();
    let vb = builder(&variables, DType::F32, device);
    nn::linear(3, 2, vb.pp("linear"))?;
    nn::linear_no_bias(0, 5, vb.pp("empty"))?;
    nn::embedding(4, 3, vb.pp("embedding"))?;
    nn::conv2d(2, 2, 3, Default::default(), vb.pp("conv"))?;
    nn::conv_transpose1d(2, 2, 3, Default::default(), vb.pp("transposed"))?;
    nn::lstm(2, 2, Default::default(), vb.pp("lstm"))?;
    nn::gru(2, 2, Default::default(), vb.pp("gru"))?;
    let _ = nn::fp8_linear(16, 16, vb.pp("fp8"))?;
    let rounding = nn::emulate_weights(vb.clone(), Quantizer::new(Format::E4M3), |name| {
        name.ends_with("weight")
    });
    nn::linear(3, 2, rounding.pp("rounded"))?;
    // A variable that is there already draws nothing.
    nn::linear(3, 2, vb.pp("linear"))?;
    Ok(weights(&variables))
}

#[needs(gpu)]
#[test]
fn our_layers_follow_the_seed_from_a_stock_builder() {
    alone_on_each_device(|device| {
        let expected = every_layer(1, nn::var_builder, CPU)?;
        assert_eq!(every_layer(1, VarBuilder::from_varmap, device)?, expected);
        assert_ne!(every_layer(2, VarBuilder::from_varmap, device)?, expected);
        Ok(())
    });
}

#[needs(gpu)]
#[test]
fn the_seed_reaches_candles_own_draws_on_a_gpu() {
    Process::with_gpus(1).run(|| {
        let draw =
            || Ok::<_, accel::Error>(values(&Tensor::rand(0f32, 1., 8, &accel::device(0)?)?));
        // The GPU is not open yet.
        accel::manual_seed(1);
        let (first, second) = (draw()?, draw()?);
        cuda::manual_seed(2);
        assert_ne!(draw()?, first);
        cuda::manual_seed_all(1);
        assert_eq!(draw()?, first);
        random::fork_rng(|| {
            accel::manual_seed(1);
            Ok(())
        })?;
        assert_eq!(draw()?, second);
        Ok(())
    });
}

#[needs(two_gpus)]
#[test]
fn a_model_on_two_gpus_has_the_weights_that_it_has_on_one() {
    Process::with_gpus(2).run(|| {
        let build = |builder: Builder, places: [usize; 4]| -> Result<_> {
            let variables = VarMap::new();
            for (index, place) in places.into_iter().enumerate() {
                nn::linear(
                    4,
                    4,
                    builder(&variables, DType::F32, &accel::device(place)?).pp(index),
                )?;
            }
            Ok(weights(&variables))
        };
        accel::manual_seed(7);
        let expected = (build(nn::var_builder, [0; 4])?, random::state(0)?);
        for builder in BUILDERS {
            for places in [[0, 0, 1, 1], [1, 0, 1, 0]] {
                accel::manual_seed(7);
                assert_eq!((build(builder, places)?, random::state(0)?), expected);
            }
            // Replicas each have a map of their own.
            accel::manual_seed(7);
            assert_eq!(build(builder, [0; 4])?, expected.0);
            assert_eq!(build(builder, [1; 4])?, expected.0);
        }
        Ok(())
    });
}

#[needs(two_gpus)]
#[test]
fn dropout_masks_on_two_gpus_are_independent_and_leave_rand_alone() {
    Process::with_gpus(2).run(|| {
        let gpus = [accel::device(0)?, accel::device(1)?];
        let ones = Tensor::ones(10_000, DType::F32, CPU)?;
        let mut alone = Generator::new(7);
        let mask = alone.dropout(&ones, 0.5)?;
        let noise = alone.rand(9, DType::F32, CPU)?;
        for [first, second] in [[0, 1], [1, 0]].map(|order| order.map(|index| &gpus[index])) {
            accel::manual_seed(7);
            let once = nn::dropout(&ones.to_device(first)?, 0.5)?.to_device(CPU)?;
            let before = random::state(second)?;
            let twice = nn::dropout(&once.to_device(second)?, 0.5)?;
            assert_same(&once, &mask);
            assert_close(&twice.mean_all()?, &Tensor::new(1f32, CPU)?, 0.1);
            for gpu in &gpus {
                assert_same(
                    &accel::with_device(gpu, || accel::rand(9, DType::F32))?,
                    &noise,
                );
            }
            random::set_state(second, before)?;
            assert_same(&nn::dropout(&once.to_device(second)?, 0.5)?, &twice);
        }
        Ok(())
    });
}
