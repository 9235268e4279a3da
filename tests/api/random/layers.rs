//! Dropout and initial weights.

use candle_accelerator::nn;
use candle_accelerator::random::{self, Generator};
use candle_core::{DType, Device, ModuleT, Tensor, Var};
use candle_nn::init::{DEFAULT_KAIMING_NORMAL, DEFAULT_KAIMING_UNIFORM};
use candle_nn::{Init, VarBuilder, VarMap};

use super::{CPU, FLOATS, alone_on_each_device};
use crate::support::*;

on_each_device!(
    dropout_scales_what_it_keeps,
    dropout_of_a_view_equals_that_of_its_copy,
    the_gradient_meets_the_same_mask,
    dropout_handles_extreme_rates,
    every_init_is_served,
    known_variables_are_kept,
);

fn dropout_scales_what_it_keeps(device: &Device) -> Result<()> {
    let mask = Generator::new(1).dropout(&Tensor::ones(999, DType::F32, CPU)?, 0.75)?;
    assert!(values(&mask).iter().all(|value| [0.0, 4.0].contains(value)));
    for dtype in FLOATS {
        let x = Generator::new(2).randn(999, dtype, CPU)?;
        let dropped = Generator::new(1).dropout(&x.to_device(device)?, 0.75)?;
        assert_same(&dropped, &(x * mask.to_dtype(dtype)?)?);
    }
    Ok(())
}

fn dropout_of_a_view_equals_that_of_its_copy(device: &Device) -> Result<()> {
    for dtype in FLOATS {
        let base = counting(dtype)?;
        for (view, copy) in views(&base.to_device(device)?)?.iter().zip(views(&base)?) {
            let expected = Generator::new(1).dropout(&copy.force_contiguous()?, 0.3)?;
            assert_same(&Generator::new(1).dropout(view, 0.3)?, &expected);
        }
    }
    Ok(())
}

fn the_gradient_meets_the_same_mask(device: &Device) -> Result<()> {
    let mut generator = Generator::new(1);
    let x = Var::ones((7, 9), DType::F32, device)?;
    let factors = generator.rand((9, 7), DType::F32, device)?;
    let dropped = generator.dropout(&x.t()?, 0.5)?;
    generator.rand(5, DType::F32, device)?;

    let (before, weighted) = (generator.state(), (&dropped * &factors)?);
    for _ in 0..2 {
        let gradients = weighted.sum_all()?.backward()?;
        assert_same(gradients.get(&x).unwrap(), &weighted.t()?);
    }
    assert_eq!(generator.state(), before);
    Ok(())
}

fn dropout_handles_extreme_rates(device: &Device) -> Result<()> {
    let (mut generator, x) = (
        Generator::new(1),
        Tensor::new(&[1.0, f32::NAN, 3.0], device)?,
    );
    assert_same(&generator.dropout(&x, 0.0)?, &x);
    assert_fails(generator.dropout(&x, -0.1), &["dropout", "-0.1"]);
    assert_fails(nn::Dropout::new(1.5).forward(&x, true), &["dropout", "1.5"]);
    assert_fails(
        generator.dropout(&Tensor::new(&[1u32], device)?, 0.0),
        &["dropout", "U32"],
    );
    assert_eq!(generator.state(), Generator::new(1).state());
    assert_same(
        &generator.dropout(&x, 1.0)?,
        &Tensor::new(&[0.0, f32::NAN, 0.0], CPU)?,
    );
    Ok(())
}

#[needs(gpu)]
#[test]
fn the_layer_draws_from_the_default_generator_only_in_training() {
    alone_on_each_device(|device| {
        random::manual_seed(7);
        let (layer, x) = (
            nn::Dropout::new(0.25f32),
            Tensor::ones(99, DType::F32, device)?,
        );
        assert_same(&layer.forward_t(&x, false)?, &x);
        assert_same(
            &layer.forward_t(&x, true)?,
            &Generator::new(7).dropout(&x, 0.25)?,
        );
        Ok(())
    });
}

fn stock_model(builder: VarBuilder) -> candle_core::Result<()> {
    candle_nn::embedding(11, 8, builder.pp("embedding"))?;
    candle_nn::conv2d(2, 3, 3, Default::default(), builder.pp("convolution"))?;
    candle_nn::layer_norm(8, 1e-5, builder.pp("norm"))?;
    candle_nn::lstm(8, 4, Default::default(), builder.pp("lstm"))?;
    candle_nn::linear(8, 5, builder.pp("head")).map(drop)
}

#[needs(gpu)]
#[test]
fn a_stock_model_gets_the_same_weights_from_the_same_seed() {
    alone_on_each_device(|device| {
        let weights = |seed, device| -> Result<_> {
            random::manual_seed(seed);
            let variables = VarMap::new();
            stock_model(nn::var_builder(&variables, DType::F32, device))?;
            let named = variables.data().lock().unwrap();
            let named = named
                .iter()
                .map(|(name, variable)| (name.clone(), values(variable)));
            Ok(std::collections::BTreeMap::from_iter(named))
        };
        let first = weights(7, device)?;
        assert_eq!(first.len(), 11);
        assert!(first == weights(7, device)? && first == weights(7, CPU)?);
        assert!(first != weights(8, device)?);
        Ok(())
    });
}

fn every_init_is_served(device: &Device) -> Result<()> {
    for dtype in FLOATS {
        let builder = nn::var_builder_with(Generator::new(1), &VarMap::new(), dtype, device);
        let (mut g, shape) = (Generator::new(1), (3, 4, 2));
        // The gain is √2, and the fan is 8.
        let (std, bound) = (0.5, 3f64.sqrt() / 2.0);
        for (init, expected) in [
            (
                Init::Const(2.5),
                Tensor::full(2.5, shape, CPU)?.to_dtype(dtype)?,
            ),
            (
                Init::Randn {
                    mean: 1.0,
                    stdev: 2.0,
                },
                g.normal(1.0, 2.0, shape, dtype, CPU)?,
            ),
            (
                Init::Uniform { lo: -1.0, up: 3.0 },
                g.uniform(-1.0..3.0, shape, dtype, CPU)?,
            ),
            (
                DEFAULT_KAIMING_NORMAL,
                g.normal(0.0, std, shape, dtype, CPU)?,
            ),
            (
                DEFAULT_KAIMING_UNIFORM,
                g.uniform(-bound..bound, shape, dtype, CPU)?,
            ),
        ] {
            let got = builder.get_with_hints(shape, &format!("{init:?}"), init)?;
            assert!(got.is_variable() && got.device().same_device(device));
            assert_same(&got, &expected);
        }
    }
    Ok(())
}

fn known_variables_are_kept(device: &Device) -> Result<()> {
    let variables = VarMap::new();
    let builder = nn::var_builder_with(Generator::new(1), &variables, DType::F32, device);
    let first = builder.get_with_hints(3, "w", DEFAULT_KAIMING_NORMAL)?;
    assert_eq!(builder.get(3, "w")?.id(), first.id());
    assert_fails(builder.get(4, "w"), &["w", "[3]", "[4]"]);
    let bad = Init::Randn {
        mean: 0.0,
        stdev: -1.0,
    };
    assert_fails(builder.get_with_hints(3, "bias", bad), &["bias", "-1"]);
    assert!(builder.contains_tensor("w") && !builder.contains_tensor("bias"));
    assert_eq!(
        builder
            .get_with_hints((3, 0), "empty", DEFAULT_KAIMING_NORMAL)?
            .dims(),
        [3, 0]
    );
    assert_eq!(variables.all_vars().len(), 2);
    Ok(())
}
