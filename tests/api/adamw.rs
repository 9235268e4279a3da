//! The fused optimiser.

use candle_accelerator::nn::AdamW;
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor, Var};
use candle_nn::{Optimizer, ParamsAdamW};

use crate::support::*;

on_each_device!(
    it_matches_candle_over_100_steps,
    f64_parameters_match_candle,
    narrow_parameters_keep_f32_moments,
    parameters_without_a_gradient_are_skipped,
    bad_input_changes_nothing,
);

fn wave(len: usize, phase: usize, device: &Device) -> candle_core::Result<Tensor> {
    let values = (0..len).map(|index| 3.0 * ((index * 7 + phase * 13) as f32).sin());
    Tensor::from_iter(values, device)
}

fn gradients<'a>(pairs: impl IntoIterator<Item = (&'a Var, Tensor)>) -> Result<GradStore> {
    let mut store = Var::new(0f32, &Device::Cpu)?.backward()?;
    for (parameter, gradient) in pairs {
        store.insert(parameter, gradient);
    }
    Ok(store)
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
        optimiser.step(&gradients(
            vars.iter()
                .map(|var| (var, wave(var.elem_count(), step).unwrap())),
        )?)?;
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
        AdamW::new_lr(vec![x.clone()], 0.25)?.step(&gradients([(&x, put(1e-4)?)])?)?;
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
    optimiser.step(&gradients([(&used, strided)])?)?;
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
    let misshapen = gradients([(&a, wave(3, 0, device)?), (&b, wave(4, 0, device)?)])?;
    assert_fails(optimiser.step(&misshapen), &["gradient"]);
    assert_eq!((values(&a), optimiser.steps()?), (vec![1.0; 3], 0));
    Ok(())
}

#[test]
fn parameters_may_be_on_several_devices() -> Result<()> {
    let Some([first, second]) = gpus() else {
        return Ok(());
    };
    let vars =
        [&first, &Device::Cpu, &second].map(|device| Var::ones(5, DType::F32, device).unwrap());
    let store = gradients(
        vars.iter()
            .map(|var| (var, wave(5, 1, var.device()).unwrap())),
    )?;
    AdamW::new_lr(vars.to_vec(), 0.1)?.step(&store)?;
    assert_ne!(values(&vars[0]), [1.0; 5]);
    vars.iter().for_each(|var| assert_same(var, &vars[0]));
    Ok(())
}

#[test]
fn eighty_tensors_take_one_launch_and_no_wait() {
    Process::simulated().run(|| {
        let gpu = candle_accelerator::device(0)?;
        let vars: Vec<_> = (1..=80)
            .map(|len| Var::ones(len, DType::F32, &gpu).unwrap())
            .collect();
        let store = gradients(vars.iter().map(|var| (var, var.ones_like().unwrap())))?;
        let mut optimiser = AdamW::new_lr(vars, 0.1)?;
        let counts = sim::counted(["adamw_update", "host_synchronisations"], || {
            optimiser.set_learning_rate(0.2);
            Ok(optimiser.step(&store)?)
        });
        assert_eq!(counts, [1, 0]);
        Ok(())
    });
}
