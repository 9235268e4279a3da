//! The fused optimiser.

use candle_accelerator::distributed::Communicator;
use candle_accelerator::nn::AdamW;
use candle_core::{DType, Device, Tensor, Var};
use candle_nn::{Optimizer, ParamsAdamW};

use super::store;
use crate::support::*;

on_each_device!(
    it_matches_candle_over_100_steps,
    f64_parameters_match_candle,
    narrow_parameters_keep_f32_moments,
    parameters_without_a_gradient_are_skipped,
    bad_input_changes_nothing,
    small_updates_of_narrow_parameters_add_up,
    each_parameter_counts_its_own_steps,
    a_step_that_is_not_finite_changes_nothing,
    any_shape_and_any_alias_will_do,
);

fn wave(len: usize, phase: usize, device: &Device) -> candle_core::Result<Tensor> {
    let values = (0..len).map(|index| 3.0 * ((index * 7 + phase * 13) as f32).sin());
    Tensor::from_iter(values, device)
}

/// Trains parameters of these lengths on fixed gradients, with a falling learning rate.
fn train<O: Optimizer<Config = ParamsAdamW>>(
    lens: &[usize],
    steps: usize,
    dtype: DType,
    device: &Device,
) -> Result<Vec<Var>> {
    let wave = |len, phase| {
        wave(len, phase, &Device::Cpu)?
            .to_dtype(dtype)?
            .to_device(device)
    };
    let vars = lens
        .iter()
        .map(|&len| Var::from_tensor(&wave(len, len)?))
        .collect::<Result<Vec<_>, _>>()?;
    let mut optimiser = O::new(
        vars.clone(),
        ParamsAdamW {
            weight_decay: 0.1,
            ..Default::default()
        },
    )?;
    for step in 0..steps {
        optimiser.set_learning_rate(0.03 / (1 + step / 10) as f64);
        optimiser.step(&store(
            vars.iter()
                .map(|var| (var, wave(var.elem_count(), step).unwrap())),
        ))?;
    }
    Ok(vars)
}

fn it_matches_candle_over_100_steps(device: &Device) -> Result<()> {
    let many: Vec<_> = (1..=170).collect();
    for (lens, steps) in [(&[1, 33, 2049][..], 100), (&many, 3), (&[(1 << 17) + 3], 2)] {
        let expected = train::<candle_nn::AdamW>(lens, steps, DType::F32, &Device::Cpu)?;
        for (got, expected) in train::<AdamW>(lens, steps, DType::F32, device)?
            .iter()
            .zip(&expected)
        {
            assert_close(got, expected, 1e-6);
        }
    }
    Ok(())
}

fn f64_parameters_match_candle(device: &Device) -> Result<()> {
    let expected = train::<candle_nn::AdamW>(&[33], 20, DType::F64, &Device::Cpu)?;
    assert_close(
        &train::<AdamW>(&[33], 20, DType::F64, device)?[0],
        &expected[0],
        1e-12,
    );
    Ok(())
}

#[needs(gpu)]
#[test]
fn new_hyperparameters_reach_a_replay() {
    Process::with_gpus(1).run(|| {
        let gpu = candle_accelerator::device(0)?;
        let (x, twin) = (
            Var::from_tensor(&wave(9, 1, &gpu)?)?,
            Var::from_tensor(&wave(9, 1, &Device::Cpu)?)?,
        );
        let mut stock = candle_nn::AdamW::new_lr(vec![twin.clone()], 0.1)?;
        let step = |optimiser: &mut AdamW, _: &[Tensor]| {
            optimiser.backward_step(&x.sqr()?).map(|()| vec![])
        };
        // SAFETY: only this thread uses the GPU, and the variable outlives the graph.
        let mut graph = unsafe {
            candle_accelerator::Graph::capture(&gpu, AdamW::new_lr(vec![x.clone()], 0.1)?, step)
        }?;
        for beta1 in [0.9, 0.9, 0.5, 0.2] {
            let params = ParamsAdamW {
                lr: 0.1,
                beta1,
                beta2: beta1 / 2.0,
                eps: beta1,
                weight_decay: beta1,
            };
            stock.set_params(params.clone());
            stock.backward_step(&twin.sqr()?)?;
            graph.state_mut().set_params(params);
            graph.run(&[])?;
            assert_close(&x, &twin, 1e-6);
        }
        Ok(())
    });
}

fn narrow_parameters_keep_f32_moments(device: &Device) -> Result<()> {
    for dtype in [DType::F16, DType::BF16] {
        let on_cpu = train::<AdamW>(&[301], 10, dtype, &Device::Cpu)?;
        assert_same(&train::<AdamW>(&[301], 10, dtype, device)?[0], &on_cpu[0]);

        // The square of this gradient is zero in F16, which would make the step enormous.
        let put = |value: f32| {
            Tensor::new(&[value], &Device::Cpu)?
                .to_dtype(dtype)?
                .to_device(device)
        };
        let x = Var::from_tensor(&put(1.0)?)?;
        AdamW::new_lr(vec![x.clone()], 0.25)?.step(&store([(&x, put(1e-4)?)]))?;
        assert_close(&x, &put(0.75)?, 0.01);
    }
    Ok(())
}

fn parameters_without_a_gradient_are_skipped(device: &Device) -> Result<()> {
    let [used, unused] = [(); 2].map(|()| Var::ones((2, 3), DType::F32, device).unwrap());
    let counter = Var::new(1u32, device)?;
    let params = ParamsAdamW {
        lr: 0.5,
        weight_decay: 0.5,
        ..Default::default()
    };
    let mut optimiser = AdamW::new(
        vec![used.clone(), unused.clone(), used.clone(), counter],
        params,
    )?;
    let strided = Tensor::new(&[[1f32, -1.], [-1., 1.], [1., 1.]], device)?.t()?;
    optimiser.step(&store([(&used, strided)]))?;
    assert_close(
        &used,
        &Tensor::new(&[[0.25f32, 1.25, 0.25], [1.25, 0.25, 0.25]], device)?,
        1e-6,
    );
    assert_eq!((values(&unused), optimiser.steps()?), (vec![1.0; 6], 1));
    Ok(())
}

fn bad_input_changes_nothing(device: &Device) -> Result<()> {
    let narrow = Var::zeros(1, DType::F8E4M3, device)?;
    assert_fails(AdamW::new_lr(vec![narrow], 0.1), &["AdamW", "F8E4M3"]);
    assert_fails(AdamW::new_lr(vec![], f64::NAN), &["lr", "NaN"]);
    assert_fails(
        AdamW::empty(ParamsAdamW {
            beta2: 1.0,
            ..Default::default()
        }),
        &["beta2", "is 1"],
    );

    let [a, b] = [(); 2].map(|()| Var::ones(3, DType::F32, device).unwrap());
    let mut optimiser = AdamW::new_lr(vec![a.clone(), b.clone()], 0.1)?;
    let misshapen = store([(&a, wave(3, 0, device)?), (&b, wave(4, 0, device)?)]);
    assert_fails(optimiser.step(&misshapen), &["gradient"]);
    assert_eq!((values(&a), optimiser.steps()?), (vec![1.0; 3], 0));
    Ok(())
}

#[needs(two_gpus)]
#[test]
fn parameters_may_be_on_several_devices() -> Result<()> {
    let [first, second] = gpus();
    let vars =
        [&first, &Device::Cpu, &second].map(|device| Var::ones(5, DType::F32, device).unwrap());
    let store = store(
        vars.iter()
            .map(|var| (var, wave(5, 1, var.device()).unwrap())),
    );
    AdamW::new_lr(vars.to_vec(), 0.1)?.step(&store)?;
    assert_ne!(values(&vars[0]), [1.0; 5]);
    vars.iter().for_each(|var| assert_same(var, &vars[0]));
    Ok(())
}

#[needs(gpusim, gpu)]
#[test]
fn eighty_tensors_take_one_launch_and_no_wait() {
    Process::simulated().run(|| {
        let gpu = candle_accelerator::device(0)?;
        let vars: Vec<_> = (1..=80)
            .map(|len| Var::ones(len, DType::F32, &gpu).unwrap())
            .collect();
        let store = store(vars.iter().map(|var| (var, var.ones_like().unwrap())));
        let mut optimiser = AdamW::new_lr(vars, 0.1)?;
        let counts = sim::counted(["optimiser_update", "host_synchronisations"], || {
            optimiser.set_learning_rate(0.2);
            Ok(optimiser.step(&store)?)
        });
        assert_eq!(counts, [1, 0]);
        Ok(())
    });
}

fn filled(var: &Var, value: f32) -> Tensor {
    let host = Tensor::full(value, var.shape(), &Device::Cpu)
        .unwrap()
        .to_dtype(var.dtype())
        .unwrap();
    host.to_device(var.device()).unwrap()
}

fn without_decay(lr: f64) -> ParamsAdamW {
    ParamsAdamW {
        lr,
        weight_decay: 0.0,
        ..Default::default()
    }
}

fn small_updates_of_narrow_parameters_add_up(device: &Device) -> Result<()> {
    for dtype in [DType::BF16, DType::F16] {
        let x = Var::ones(11, dtype, device)?;
        let mut optimiser = AdamW::new(vec![x.clone()], without_decay(1e-4))?;
        let mut steps =
            |count| (0..count).try_for_each(|_| optimiser.step(&store([(&x, filled(&x, 1.0))])));
        steps(100)?;
        assert_same(&x, &filled(&x, 0.99));
        // As when weights are loaded.
        x.set(&filled(&x, 0.5))?;
        steps(100)?;
        assert_same(&x, &filled(&x, 0.49));
    }
    Ok(())
}

fn each_parameter_counts_its_own_steps(device: &Device) -> Result<()> {
    let [busy, idle] = [(); 2].map(|()| Var::zeros(1, DType::F32, device).unwrap());
    let mut optimiser = AdamW::new(vec![busy.clone(), idle.clone()], without_decay(0.01))?;
    for var in [[&busy; 200].as_slice(), &[&idle; 20]].concat() {
        optimiser.step(&store([(var, filled(var, 1.0))]))?;
    }
    assert_close(&idle, &filled(&idle, -0.2), 1e-6);
    assert_eq!(optimiser.steps()?, 220);
    Ok(())
}

fn a_step_that_is_not_finite_changes_nothing(device: &Device) -> Result<()> {
    let run = |bad: &[f32]| -> Result<_> {
        let vars =
            [DType::F32, DType::BF16, DType::F64].map(|dtype| Var::ones(9, dtype, device).unwrap());
        let mut optimiser = AdamW::new_lr(vars[..1].to_vec(), 0.1)?;
        optimiser.add_group(vars[1..].to_vec(), without_decay(0.2))?;
        let all = |value| store(vars.iter().map(|var| (var, filled(var, value))));
        optimiser.step(&all(1.0))?;
        for (var, &value) in vars.iter().zip(bad) {
            let mut gradients = all(1.0);
            gradients.insert(var, filled(var, value));
            optimiser.step(&gradients)?;
        }
        optimiser.step(&all(-1e18))?;
        assert_eq!(
            (optimiser.steps()?, optimiser.skipped_steps()?),
            (2, bad.len() as u64)
        );
        Ok(vars.map(|var| values(&var)))
    };
    assert_eq!(
        run(&[f32::NAN, f32::INFINITY, f32::NEG_INFINITY])?,
        run(&[])?
    );
    Ok(())
}

#[needs(gpu)]
#[test]
fn fifty_skipped_steps_in_a_row_are_an_error() {
    on_cpu_and_gpu(|device| {
        let x = Var::ones(3, DType::F32, device)?;
        let step = |optimiser: &mut AdamW, inputs: &[Tensor]| {
            optimiser
                .step(&store([(&x, inputs[0].clone())]))
                .map(|()| vec![])
        };
        let mut graph = graph(device, AdamW::new_lr(vec![x.clone()], 0.1)?, step);
        let mut steps = |count, value| -> candle_accelerator::Result<()> {
            (0..count).try_for_each(|_| graph.run(&[&filled(&x, value)]).map(drop))?;
            if device.is_cuda() {
                candle_accelerator::cuda::synchronize()
            } else {
                Ok(())
            }
        };
        for value in [f32::NAN, 1.0, f32::NAN] {
            steps(49, value)?;
        }
        assert_fails(steps(1, f32::NAN), &["50 steps in a row", "not finite"]);
        steps(1, 1.0)?;
        assert_eq!(
            (graph.state().steps()?, graph.state().skipped_steps()?),
            (50, 99)
        );
        Ok(())
    });
}

#[test]
fn a_step_without_any_gradient_is_an_error() -> Result<()> {
    let [own, other] = [(); 2].map(|()| Var::ones(2, DType::F32, &Device::Cpu).unwrap());
    let mut optimiser = AdamW::new_lr(vec![own.clone()], 0.1)?;
    assert_fails(
        optimiser.backward_step(&other.sqr()?),
        &["none of its 1 parameters has a gradient"],
    );
    let (variables, mut none) = (candle_nn::VarMap::new(), store([]));
    variables.data().lock().unwrap().insert("own".into(), own);
    Communicator::new(&Default::default(), "cpu")?.average_gradients(&variables, &mut none)?;
    assert_fails(optimiser.step(&none), &["has a gradient"]);
    assert_eq!(optimiser.steps()?, 0);
    Ok(())
}

fn any_shape_and_any_alias_will_do(device: &Device) -> Result<()> {
    let vars =
        [&[5, 0][..], &[], &[2, 3]].map(|dims| Var::zeros(dims, DType::BF16, device).unwrap());
    vars[1..]
        .iter()
        .try_for_each(|var| var.set(&filled(var, 1.0)))?;
    let mut optimiser = AdamW::new(vars.to_vec(), without_decay(0.5))?;
    optimiser.step(&store(
        vars.iter().map(|var| (var, var.as_detached_tensor())),
    ))?;
    assert_eq!(
        vars.map(|var| values(&var)),
        [vec![], vec![0.5], vec![0.5; 6]]
    );
    Ok(())
}

#[test]
fn one_rate_moves_every_group() -> Result<()> {
    let var = || vec![Var::ones(1, DType::F32, &Device::Cpu).unwrap()];
    let rates = |optimiser: &AdamW| Vec::from_iter(optimiser.groups().iter().map(|group| group.lr));
    let first = var();
    let mut optimiser = AdamW::new_lr(first.clone(), 0.5)?;
    optimiser.add_group(var(), without_decay(2.0))?;
    optimiser.set_learning_rate(0.0);
    assert_eq!(rates(&optimiser), [0.0, 0.0]);
    optimiser.set_learning_rate(0.25);
    optimiser.add_group(var(), without_decay(8.0))?;
    assert_fails(
        optimiser.add_group(first, without_decay(1.0)),
        &["another group"],
    );
    assert_fails(
        optimiser.add_group(var(), without_decay(-1.0)),
        &["lr", "-1"],
    );
    assert_eq!(rates(&optimiser), [0.25, 1.0, 4.0]);

    let mut from_zero = AdamW::new_lr(var(), 0.0)?;
    for rate in [0.0, 3.0] {
        from_zero.add_group(var(), without_decay(rate))?;
    }
    from_zero.set_learning_rate(0.5);
    assert_eq!(rates(&from_zero), [0.5, 0.5, 3.0]);
    Ok(())
}

#[needs(gpu)]
#[test]
fn a_captured_optimiser_takes_no_new_group() {
    Process::with_gpus(1).run(|| {
        let gpu = candle_accelerator::device(0)?;
        let [x, late] = [(); 2].map(|()| Var::ones(3, DType::F32, &gpu).unwrap());
        let step = |optimiser: &mut AdamW, _: &[Tensor]| {
            optimiser.backward_step(&x.sqr()?).map(|()| vec![])
        };
        let mut graph = graph(&gpu, AdamW::new_lr(vec![x.clone()], 0.1)?, step);
        (0..2).try_for_each(|_| graph.run(&[]).map(drop))?;
        assert_fails(
            graph
                .state_mut()
                .add_group(vec![late.clone()], without_decay(0.1)),
            &["graph"],
        );
        Ok(graph
            .into_state()
            .add_group(vec![late], without_decay(0.1))?)
    });
}
