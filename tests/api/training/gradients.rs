//! Clipping, accumulation and schedules, and a whole loop of them beside PyTorch's.

use candle_accelerator::nn::optim::{Accumulator, Schedule, clip_grad_norm, missing_gradients};
use candle_accelerator::nn::{self, AdamW, Linear, Optimizer, ParamsAdamW};
use candle_accelerator::{self as accel, Precision};
use candle_core::{DType, Device, Module, Tensor, Var};

use super::{noise, store, variable};
use crate::support::*;

on_each_device!(
    the_loop_follows_pytorch_over_100_steps,
    clipping_sees_all_gradients_at_once,
    clipping_keeps_what_is_not_finite_in_sight,
    sums_are_f32_and_keep_no_graph,
);

fn the_loop_follows_pytorch_over_100_steps(device: &Device) -> Result<()> {
    let reference = reference("optimiser");
    let given = |name: &str| reference[name].to_device(device).unwrap();
    for (kind, schedule) in [
        ("cosine", Schedule::cosine(0.05, 10, 100)),
        ("linear", Schedule::linear(0.05, 10, 100)),
    ] {
        let names = ["weight", "bias", "seldom"];
        let vars = names.map(|name| Var::from_tensor(&given(name)).unwrap());
        let layer = Linear::new(
            vars[0].as_tensor().clone(),
            Some(vars[1].as_tensor().clone()),
        );
        let first = ParamsAdamW {
            lr: 0.05,
            weight_decay: 0.1,
            ..Default::default()
        };
        let second = ParamsAdamW {
            lr: 0.02,
            weight_decay: 0.0,
            beta1: 0.8,
            beta2: 0.95,
            ..first
        };
        let mut optimiser = AdamW::new(vars[..1].to_vec(), first)?;
        optimiser.add_group(vars[1..].to_vec(), second)?;
        let (mut accumulator, mut norms) = (Accumulator::new(vars.to_vec())?, Vec::new());
        for step in 0..100 {
            for part in 0..2 {
                let mut guess = layer.forward(&given("x").get(part)?)?;
                if step % 7 == 6 {
                    guess = guess.broadcast_add(&vars[2])?;
                }
                accumulator
                    .add(&(nn::loss::mse(&guess, &given("y").get(part)?)? / 2.0)?.backward()?)?;
            }
            let mut gradients = accumulator.take()?;
            norms.push(clip_grad_norm(&vars, &mut gradients, 1.0)?);
            optimiser.set_learning_rate(schedule.rate(step));
            optimiser.step(&gradients)?;
        }
        assert_close(
            &Tensor::stack(&norms, 0)?,
            &reference[&format!("{kind}.norms")],
            1e-5,
        );
        for (name, var) in names.iter().zip(&vars) {
            assert_close(var, &reference[&format!("{kind}.{name}")], 1e-5);
        }
    }
    Ok(())
}

fn clipping_sees_all_gradients_at_once(device: &Device) -> Result<()> {
    let dtypes = [DType::F32, DType::BF16, DType::F16, DType::F64];
    let many = (0..170).map(|len| (len, dtypes[len % 4]));
    let shapes = Vec::from_iter(many.chain([(70_001, DType::F32)]));
    let vars = Vec::from_iter(
        shapes
            .iter()
            .map(|&(len, dtype)| Var::zeros((2, len), dtype, device).unwrap()),
    );
    let gradient = |var: &Var| {
        let strided = noise(1, &[var.dims()[1], 2], &Device::Cpu)
            .to_dtype(var.dtype())
            .unwrap();
        strided.to_device(device).unwrap().t().unwrap()
    };
    let exact = Vec::from_iter(vars.iter().map(|var| values(&gradient(var))));
    let norm = exact
        .iter()
        .flatten()
        .map(|value| value * value)
        .sum::<f64>()
        .sqrt();
    for limit in [norm / 4.0, f64::INFINITY] {
        let mut gradients = store(vars.iter().map(|var| (var, gradient(var))));
        let twice = [&vars[..], &vars[..]].concat();
        let found = clip_grad_norm(&twice, &mut gradients, limit)?;
        assert!(found.device().same_device(device));
        assert!((f64::from(found.to_scalar::<f32>()?) / norm - 1.0).abs() < 1e-6);
        for (var, exact) in vars.iter().zip(&exact) {
            let (got, factor) = (gradients.get(var).unwrap(), (limit / norm).min(1.0));
            assert_eq!((got.dtype(), got.dims()), (var.dtype(), var.dims()));
            assert!(
                values(got)
                    .iter()
                    .zip(exact)
                    .all(|(got, exact)| (got - exact * factor).abs() < 1e-5)
            );
        }
    }
    Ok(())
}

fn clipping_keeps_what_is_not_finite_in_sight(device: &Device) -> Result<()> {
    let vars = [variable(0, &[2], device)];
    let clipped = |gradient: [f32; 2], limit| -> Result<_> {
        let mut gradients = store([(&vars[0], Tensor::new(&gradient, device)?)]);
        let norm = clip_grad_norm(&vars, &mut gradients, limit)?;
        Ok((values(&norm)[0], values(gradients.get(&vars[0]).unwrap())))
    };
    let (norm, huge) = clipped([3e30, 4e30], 1.0)?;
    assert!((norm / 5e30 - 1.0).abs() < 1e-6 && (huge[1] - 0.8).abs() < 1e-6);
    for bad in [f32::NAN, f32::INFINITY] {
        let (norm, gradient) = clipped([1.0, bad], 1.0)?;
        assert!(!norm.is_finite() && gradient[1].is_nan());
    }
    assert_fails(clipped([1.0; 2], -1.0), &["max_norm", "-1"]);
    assert_eq!(values(&clip_grad_norm(&vars, &mut store([]), 1.0)?), [0.0]);
    Ok(())
}

fn sums_are_f32_and_keep_no_graph(device: &Device) -> Result<()> {
    let vars =
        [DType::BF16, DType::F64, DType::F32].map(|dtype| Var::ones(5, dtype, device).unwrap());
    let mut accumulator = Accumulator::new(vars.to_vec())?;
    for round in [600, 2] {
        for _ in 0..round {
            // Each is tracked, as most of candle's gradients are.
            accumulator.add(&store(
                vars[..2].iter().map(|var| (var, var.as_tensor().clone())),
            ))?;
        }
        let sums = accumulator.take()?;
        for var in &vars[..2] {
            let sum = sums.get(var).unwrap();
            assert_eq!(
                (values(sum), sum.dtype(), sum.track_op()),
                (vec![f64::from(round); 5], var.dtype(), false)
            );
        }
        assert!(sums.get(&vars[2]).is_none());
    }
    assert_eq!(accumulator.take()?.get_ids().count(), 0);
    assert_fails(
        accumulator.add(&store([(&vars[2], noise(0, &[4], device))])),
        &["Accumulator", "gradient"],
    );
    Ok(())
}

/// Adapters, autocast, recomputation with dropout, accumulation, clipping and a schedule.
struct Loop {
    layer: Linear,
    vars: Vec<Var>,
    accumulator: Accumulator,
    optimiser: AdamW,
}

impl Loop {
    fn new(device: &Device) -> Result<Self> {
        accel::manual_seed(3);
        let (lora, vb) = (
            nn::Lora::new(2, 4.0, ["up"]),
            nn::var_builder(&nn::VarMap::new(), DType::F32, device),
        );
        let layer = lora.attach(vb, |vb| nn::linear(16, 16, vb.pp("up")))?;
        let vars = nn::optim::sorted_vars(lora.variables());
        let (accumulator, optimiser) = (
            Accumulator::new(vars.clone())?,
            AdamW::new_lr(vars.clone(), 0.1)?,
        );
        Ok(Self {
            layer,
            vars,
            accumulator,
            optimiser,
        })
    }

    fn micro_batch(&mut self, x: &[Tensor]) -> Outputs {
        let layer = self.layer.clone();
        let block = move |x: &Tensor| nn::dropout(&layer.forward(x)?, 0.25);
        let y = accel::autocast(Precision::Fp8(nn::Fp8Recipe::Rowwise), || {
            nn::recompute(&x[0], block)
        })?;
        self.accumulator
            .add(&y.sqr()?.mean_all()?.backward()?)
            .map(|()| vec![])
    }

    fn update(&mut self) -> Outputs {
        let mut gradients = self.accumulator.take()?;
        let norm = clip_grad_norm(&self.vars, &mut gradients, 0.01)?;
        self.optimiser.step(&gradients).map(|()| vec![norm])
    }

    fn whole_step(&mut self, x: &[Tensor]) -> Outputs {
        self.micro_batch(x)?;
        self.micro_batch(x)?;
        self.update()
    }
}

#[needs(gpu)]
#[test]
fn a_graph_holds_a_whole_step_or_one_micro_batch() {
    on_cpu_and_gpu(|device| {
        let rate = |step| Schedule::cosine(0.1, 1, 6).rate(step);
        let batch = |step| noise(step, &[16, 16], device);
        let mut eager = Loop::new(device)?;
        for step in 0..5 {
            eager.optimiser.set_learning_rate(rate(step));
            eager.whole_step(&[batch(step)])?;
        }
        let mut whole = graph(device, Loop::new(device)?, Loop::whole_step);
        for step in 0..5 {
            whole.state_mut().optimiser.set_learning_rate(rate(step));
            whole.run(&[&batch(step)])?;
        }
        let mut part = graph(device, Loop::new(device)?, Loop::micro_batch);
        for step in 0..5 {
            (0..2).try_for_each(|_| part.run(&[&batch(step)]).map(drop))?;
            part.state_mut().optimiser.set_learning_rate(rate(step));
            part.state_mut().update()?;
        }
        assert!(values(&eager.vars[1]).iter().all(|&value| value != 0.0));
        for replayed in [whole.state(), part.state()] {
            replayed
                .vars
                .iter()
                .zip(&eager.vars)
                .for_each(|(got, expected)| assert_same(got, expected));
        }
        Ok(())
    });
}

#[needs(gpusim, gpu)]
#[test]
fn no_part_of_a_step_waits_for_the_gpu() {
    Process::simulated().run(|| {
        let gpu = accel::device(0)?;
        let (mut run, x) = (Loop::new(&gpu)?, [noise(0, &[16, 16], &gpu)]);
        run.whole_step(&x)?;
        let waits = sim::counted(["host_synchronisations"], || {
            run.optimiser.set_learning_rate(0.2);
            Ok(run.whole_step(&x).map(drop)?)
        });
        assert_eq!(waits, [0]);
        Ok(())
    });
}

#[test]
fn a_schedule_stays_at_its_final_rate() {
    let schedule = Schedule::cosine(1.0, 0, 10).final_rate(0.5);
    assert_eq!(
        [0, 5, 10, u64::MAX].map(|step| schedule.rate(step)),
        [1.0, 0.75, 0.5, 0.5]
    );
    assert_eq!(
        [1, 4, 5].map(|step| Schedule::linear(1.0, 4, 0).rate(step)),
        [0.25, 0.0, 0.0]
    );
}

#[test]
fn missing_gradients_are_named_in_order() -> Result<()> {
    let variables = nn::VarMap::new();
    let vb = nn::VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
    let [_, used, _] = ["c", "b", "a"].map(|name| vb.get(1, name).unwrap());
    vb.to_dtype(DType::U32).get(1, "counter")?;
    assert_eq!(
        missing_gradients(&variables, &used.sqr()?.backward()?),
        ["a", "c"]
    );
    Ok(())
}
