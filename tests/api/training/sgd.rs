//! SGD. The tests of AdamW cover more of what the two share.

use candle_accelerator::nn::{
    self, AdamW, Linear, Optimizer, ParamsSGD, SGD, TrainingState, VarMap,
};
use candle_accelerator::random::Generator;
use candle_core::{DType, Device, Module, Tensor, Var};

use super::{noise, store};
use crate::support::*;

on_each_device!(
    it_follows_pytorch_over_100_steps,
    small_updates_add_up_and_bad_ones_are_skipped,
    a_resumed_run_ends_with_the_same_bits
);

const HEAVY: ParamsSGD = ParamsSGD {
    lr: 0.1,
    momentum: 0.9,
    nesterov: true,
    weight_decay: 0.01,
};

fn it_follows_pytorch_over_100_steps(device: &Device) -> Result<()> {
    let (start, ends) = (reference("optimiser"), reference("small_nets"));
    for dtype in [DType::F32, DType::F64] {
        let given = |name: &str| start[name].to_dtype(dtype)?.to_device(device);
        for (name, momentum, nesterov) in [
            ("plain", 0.0, false),
            ("momentum", 0.9, false),
            ("nesterov", 0.9, true),
        ] {
            let (weight, bias) = (
                Var::from_tensor(&given("weight")?)?,
                Var::from_tensor(&given("bias")?)?,
            );
            let layer = Linear::new(weight.as_tensor().clone(), Some(bias.as_tensor().clone()));
            let first = ParamsSGD {
                lr: 0.004,
                momentum,
                nesterov,
                weight_decay: 0.1,
            };
            let mut optimiser = SGD::with_params(vec![weight.clone()], first)?;
            optimiser.add_group(
                vec![bias.clone()],
                ParamsSGD {
                    lr: 0.002,
                    weight_decay: 0.0,
                    ..first
                },
            )?;
            let (x, y) = (given("x")?, given("y")?);
            for step in 0..100 {
                optimiser.backward_step(&nn::loss::mse(
                    &layer.forward(&x.get(step % 2)?)?,
                    &y.get(step % 2)?,
                )?)?;
            }
            assert_close(&weight, &ends[&format!("{name}.weight")], 1e-5);
            assert_close(&bias, &ends[&format!("{name}.bias")], 1e-5);
        }
    }
    Ok(())
}

fn small_updates_add_up_and_bad_ones_are_skipped(device: &Device) -> Result<()> {
    let (x, mut optimiser) = (Var::ones(5, DType::BF16, device)?, SGD::empty(1e-3)?);
    optimiser.push(&x);
    let gradient = x.ones_like()?;
    optimiser.step(&store([(&x, (&gradient * f64::NAN)?)]))?;
    for _ in 0..125 {
        optimiser.step(&store([(&x, gradient.clone())]))?;
    }
    assert_eq!(values(&x), [0.875; 5]);
    assert_eq!([optimiser.steps()?, optimiser.skipped_steps()?], [125, 1]);
    assert_eq!(optimiser.into_inner()[0].id(), x.id());
    Ok(())
}

fn a_resumed_run_ends_with_the_same_bits(device: &Device) -> Result<()> {
    let (folder, x) = (
        tempfile::tempdir()?,
        noise(0, &[4, 3], device).to_dtype(DType::BF16)?,
    );
    let start = |seed, params| -> Result<_> {
        let variables = VarMap::new();
        let layer = nn::linear(
            3,
            2,
            nn::var_builder_with(Generator::new(seed), &variables, DType::BF16, device),
        )?;
        Ok((
            SGD::with_params(variables.all_vars(), params)?,
            variables,
            layer,
        ))
    };
    let train = |optimiser: &mut SGD, layer: &Linear| {
        (0..3).try_for_each(|_| optimiser.backward_step(&layer.forward(&x)?))
    };
    let (mut optimiser, variables, layer) = start(0, HEAVY)?;
    train(&mut optimiser, &layer)?;
    TrainingState::of(&variables, &optimiser)?.save(folder.path().join("run"))?;
    let saved = TrainingState::load(folder.path().join("run"))?;

    let (mut plain, others, other) = start(1, ParamsSGD::default())?;
    assert_fails(saved.restore(&others, &mut plain), &["velocity"]);
    assert_fails(
        saved.restore(&others, &mut AdamW::new_lr(others.all_vars(), 0.1)?),
        &["moment"],
    );
    assert_fails(saved.restore_weights(&VarMap::new()), &["bias", "missing"]);
    saved.restore_weights(&others)?;
    assert_same(other.weight(), layer.weight());

    let (mut resumed, others, other) = start(
        2,
        ParamsSGD {
            momentum: 0.5,
            ..Default::default()
        },
    )?;
    saved.restore(&others, &mut resumed)?;
    assert_eq!(resumed.groups(), [&HEAVY]);
    train(&mut optimiser, &layer)?;
    train(&mut resumed, &other)?;
    assert_same(other.weight(), layer.weight());
    Ok(())
}

#[needs(gpu)]
#[test]
fn a_graph_replays_it_at_each_rate() {
    on_cpu_and_gpu(|device| {
        let x = Var::new(&[0f32], device)?;
        let step = |optimiser: &mut SGD, _: &[Tensor]| {
            optimiser
                .backward_step(&(x.as_tensor() * 1.0)?)
                .map(|()| Vec::new())
        };
        let mut graph = graph(
            device,
            SGD::with_params(
                vec![x.clone()],
                ParamsSGD {
                    momentum: 0.5,
                    ..Default::default()
                },
            )?,
            step,
        );
        for rate in [1.0, 2.0, 4.0, 8.0] {
            graph.state_mut().set_learning_rate(rate);
            graph.run(&[])?;
        }
        assert_eq!(values(&x), [-(1.0 + 3.0 + 7.0 + 15.0)]);
        Ok(())
    });
}

#[test]
fn bad_settings_are_named() -> Result<()> {
    assert_fails(SGD::empty(-1.0), &["SGD", "lr"]);
    assert_fails(
        SGD::with_params(
            vec![],
            ParamsSGD {
                momentum: 1.0,
                ..HEAVY
            },
        ),
        &["momentum"],
    );
    assert_fails(
        SGD::with_params(
            vec![],
            ParamsSGD {
                momentum: 0.0,
                ..HEAVY
            },
        ),
        &["nesterov"],
    );
    let x = Var::new(1f32, &Device::Cpu)?;
    let mut optimiser = SGD::new(vec![x.clone()], 0.1)?;
    optimiser.push(&x);
    assert_fails(optimiser.backward_step(&x), &["already"]);
    Ok(())
}
