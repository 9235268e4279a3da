//! A call that runs out of memory says so, and has changed nothing.

use std::fmt::Debug;

use candle_accelerator::fp8::{Format, Quantizer};
use candle_accelerator::nn::{self, AdamW, Optimizer, VarBuilder, VarMap};
use candle_accelerator::random::{self, Generator};
use candle_accelerator::{self as accel, Error, cuda};
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Module, Tensor, Var};

use crate::support::*;

/// Fails every allocation from the first on, then from the second, until `call` works. Gives the failures.
fn starve<T>(
    mut call: impl FnMut() -> candle_core::Result<T>,
    mut check: impl FnMut(Error) -> Result<()>,
) -> Result<u64> {
    for allowed in 0.. {
        sim::fail(&format!("cuMemAllocAsync:2@{}+", allowed + 1));
        let outcome = call();
        sim::fail("");
        match outcome {
            Ok(_) => return Ok(allowed),
            Err(error) => check(error.into())?,
        }
    }
    unreachable!()
}

/// As [`starve`], for a call that must leave `state` as it is until it works.
#[track_caller]
fn assert_atomic<T, S: PartialEq + Debug>(
    call: impl FnMut() -> candle_core::Result<T>,
    state: impl Fn() -> S,
) {
    let before = state();
    let failures = starve(call, |error| {
        assert!(error.is_out_of_memory(), "{error}");
        assert_eq!(state(), before);
        Ok(())
    });
    assert!(failures.unwrap() > 0);
    assert_ne!(state(), before);
}

#[needs(gpusim, gpu)]
#[test]
fn a_draw_that_fails_leaves_its_generator() {
    Process::simulated().may_complain().run(|| {
        let gpu = accel::device(0)?;
        let x = Generator::new(1).rand((3, 8), DType::BF16, &gpu)?.t()?;
        let generator = || random::default_generator(&gpu).unwrap();
        let state = || generator().state();
        assert_atomic(|| generator().randn(9, DType::F32, &gpu), state);
        assert_atomic(|| generator().bernoulli_each(&x), state);
        assert_atomic(|| generator().multinomial(&x, 2, false), state);
        assert_atomic(|| generator().multinomial(&x, 2, true), state);
        assert_atomic(|| nn::dropout(&x, 0.5), state);
        assert_atomic(|| random::TokenSampler::new(1.0).sample(&x), state);
        for builder in [nn::var_builder, VarBuilder::from_varmap] {
            let variables = VarMap::new();
            let build = || nn::linear_no_bias(4, 4, builder(&variables, DType::F32, &gpu));
            assert_atomic(build, || (state(), variables.all_vars().len()));
        }
        Ok(())
    });
}

fn optimiser_and_gradients(dtype: DType) -> Result<(Vec<Var>, AdamW, GradStore)> {
    let (gpu, mut gradients) = (accel::device(0)?, GradStore::default());
    let vars = Vec::from_iter((0..3).map(|_| Var::ones((2, 3), dtype, &gpu).unwrap()));
    for var in &vars {
        gradients.insert(var, Tensor::ones((3, 2), dtype, &gpu)?.t()?);
    }
    Ok((vars.clone(), AdamW::new_lr(vars, 0.1)?, gradients))
}

#[needs(gpusim, gpu)]
#[test]
fn a_step_that_fails_has_moved_nothing_or_is_the_last() {
    Process::simulated().may_complain().run(|| {
        let (vars, mut optimiser, gradients) = optimiser_and_gradients(DType::BF16)?;
        assert_atomic(
            || optimiser.step(&gradients),
            || Vec::from_iter(vars.iter().map(|var| values(var))),
        );
        assert_eq!(optimiser.steps()?, 1);

        // candle's ops allocate as they go.
        let (vars, mut optimiser, gradients) = optimiser_and_gradients(DType::F64)?;
        let (variables, names) = (VarMap::new(), ["a", "b", "c"].map(String::from));
        variables
            .data()
            .lock()
            .unwrap()
            .extend(names.into_iter().zip(vars));
        let until_torn = |error: Error| {
            if error.is_out_of_memory() {
                Ok(())
            } else {
                Err(error.into())
            }
        };
        let torn = starve(|| optimiser.step(&gradients), until_torn);
        assert_fails(torn, &["updated some parameters", "OUT_OF_MEMORY"]);
        assert_fails(optimiser.step(&gradients), &["updated some parameters"]);
        assert_fails(
            nn::TrainingState::of(&variables, &optimiser),
            &["updated some parameters"],
        );
        Ok(())
    });
}

#[needs(gpusim, gpu)]
#[test]
fn a_weight_that_cannot_be_widened_fails_the_next_op() {
    Process::simulated().may_complain().run(|| {
        let (gpu, x) = (
            accel::device(0)?,
            Tensor::ones((2, 32), DType::F32, &Device::Cpu)?,
        );
        let vb = VarBuilder::from_tensors([("weight".into(), x.clone())].into(), DType::F32, &gpu);
        let layer = nn::linear_no_bias(
            32,
            2,
            nn::quantize_weights(vb, Quantizer::new(Format::E4M3), |_| true),
        )?;
        let x = x.to_device(&gpu)?;
        sim::fail("cuMemAllocAsync:2");
        let tied = nn::Linear::new(layer.weight().clone(), None);
        sim::fail("");
        assert!(Error::from(tied.forward(&x).unwrap_err()).is_out_of_memory());
        assert_same(layer.weight(), &x);
        Ok(())
    });
}

#[needs(gpu)]
#[test]
fn small_tensors_add_up_to_the_limit() {
    Process::with_gpus(1).may_complain().run(|| {
        cuda::set_memory_limit(0, 32 << 20)?;
        let (_scope, mut kept) = (accel::set_device(0)?, Vec::new());
        let error = loop {
            match accel::zeros(1024, DType::U8) {
                Ok(tensor) => kept.push(tensor),
                Err(error) => break error,
            }
        };
        assert!(
            (30 << 10..=32 << 10).contains(&kept.len()),
            "{}",
            kept.len()
        );
        assert_fails(
            Err::<(), _>(error),
            &["asked for 1.00 KiB", "32.00 MiB allowed"],
        );
        Ok(())
    });
}

#[test]
fn what_the_host_cannot_hold_is_an_error() {
    const HUGE: usize = 1 << 55;
    let (cpu, mut generator) = (&Device::Cpu, Generator::new(1));
    let broadcast = Tensor::new(0.5f32, cpu)
        .unwrap()
        .broadcast_as(HUGE)
        .unwrap();
    let nothing = |rows| Tensor::zeros((rows, 0), DType::F32, cpu).unwrap();
    let outcomes = [
        generator.randn(HUGE, DType::F32, cpu),
        generator.randperm(HUGE, DType::I64, cpu),
        generator.dropout(&broadcast, 0.5),
        generator.bernoulli_each(&broadcast),
        generator.multinomial(&broadcast.narrow(0, 0, 2).unwrap(), HUGE, true),
        accel::arange(0, HUGE as i64),
        nn::var_builder(&VarMap::new(), DType::F32, cpu).get(HUGE, "weight"),
        nn::embedding(
            HUGE,
            1,
            VarBuilder::from_varmap(&VarMap::new(), DType::F32, cpu),
        )
        .map(|_| nothing(1)),
        nn::Linear::new(nothing(1 << 27), None).forward(&nothing(1 << 28)),
        graph(cpu, (), |(), _| Ok(vec![]))
            .run(&[&broadcast])
            .map(|_| nothing(1)),
    ];
    for (index, outcome) in outcomes.into_iter().enumerate() {
        let error = Error::from(outcome.unwrap_err());
        assert!(error.is_out_of_memory(), "{index}: {error}");
    }
    assert_eq!(generator.state(), Generator::new(1).state());
}
