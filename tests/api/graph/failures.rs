//! What a run that fails has done.

use candle_accelerator::nn::{self, AdamW, Optimizer};
use candle_accelerator::{self as accel, Error, cuda, random};
use candle_core::{DType, Device, Tensor, Var};

use crate::support::*;

const MIB: usize = 1 << 20;

type Step = Box<dyn FnMut(&mut AdamW, &[Tensor]) -> Outputs>;

/// Takes a step and a draw, and gives `bytes` of output.
fn training(gpu: &Device, bytes: usize) -> Result<accel::Graph<AdamW, Step>> {
    let weight = Var::ones(8, DType::F32, gpu)?;
    let optimiser = AdamW::new_lr(vec![weight.clone()], 0.1)?;
    let step: Step = Box::new(move |optimiser, _| {
        let output = accel::zeros(bytes, DType::U8)?;
        optimiser.backward_step(&nn::dropout(&weight, 0.5)?.sum_all()?)?;
        Ok(vec![output])
    });
    Ok(graph(gpu, optimiser, step))
}

#[needs(gpu)]
#[test]
fn a_run_with_no_room_for_its_outputs_takes_no_step_and_no_draw() {
    Process::with_gpus(1).may_complain().run(|| {
        cuda::set_memory_limit(0, 32 * MIB)?;
        let mut graph = training(&accel::device(0)?, 4 * MIB)?;
        let mut kept = Vec::new();
        while let Ok(outputs) = graph.run(&[]) {
            kept.push(outputs);
        }
        let (runs, state) = (kept.len() as u64, random::state(0)?);
        for _ in 0..3 {
            assert!(Error::from(graph.run(&[]).unwrap_err()).is_out_of_memory());
        }
        assert_eq!((graph.state().steps()?, random::state(0)?), (runs, state));
        kept.clear();
        graph.run(&[])?;
        assert!(runs > 2 && graph.state().steps()? == runs + 1);
        Ok(())
    });
}

#[needs(gpusim, gpu)]
#[test]
fn a_launch_that_fails_gives_its_draws_back() {
    Process::simulated().may_complain().run(|| {
        let mut graph = training(&accel::device(0)?, 1)?;
        (0..3).try_for_each(|_| graph.run(&[]).map(drop))?;
        let state = random::state(0)?;
        sim::fail("cuGraphLaunch:2");
        assert!(Error::from(graph.run(&[]).unwrap_err()).is_out_of_memory());
        sim::fail("");
        assert_eq!((graph.state().steps()?, random::state(0)?), (3, state));
        graph.run(&[])?;
        assert_ne!(random::state(0)?, state);
        Ok(())
    });
}

#[needs(gpu)]
#[test]
fn a_first_run_that_loses_its_outputs_says_so_and_is_the_last() {
    Process::with_gpus(1).may_complain().run(|| {
        cuda::set_memory_limit(0, 32 * MIB)?;
        let mut graph = training(&accel::device(0)?, 20 * MIB)?;
        assert_fails(graph.run(&[]), &["the step was taken", "out of memory"]);
        assert_fails(
            graph.run(&[]),
            &["an earlier run failed", "the step was taken"],
        );
        assert_eq!(graph.into_state().steps()?, 1);
        Ok(())
    });
}

#[needs(gpusim, gpu)]
#[test]
fn a_temporary_may_take_most_of_the_gpu() {
    Process::simulated()
        .env("GPUSIM_MEMORY", "256M")
        .may_complain()
        .run(|| {
            let gpu = accel::device(0)?;
            let large = || accel::with_device(&gpu, || accel::zeros(150 * MIB, DType::U8));
            let mut graph = graph(&gpu, (), |(), _| Ok(vec![large()?.narrow(0, 7, 2)?]));
            for index in 0..5 {
                assert_eq!(values(&graph.run(&[])?[0]), [0.0; 2]);
                if index == 2 {
                    // This takes the graph's memory, and leaves it in the pool's cache.
                    large()?;
                }
            }
            assert!(graph.is_captured());
            Ok(())
        });
}

#[needs(gpu)]
#[test]
fn a_limit_that_comes_after_a_graph_names_it() {
    Process::with_gpus(1).run(|| {
        let gpu = accel::device(0)?;
        graph(&gpu, (), |(), x| Ok(vec![x[0].t()?.sum(0)?])).run(&[&super::batch(0)?])?;
        assert_fails(
            cuda::set_memory_limit(0, 64 * MIB),
            &["a graph has run", "before the first graph"],
        );
        Ok(())
    });
}

#[needs(gpu)]
#[test]
fn a_closure_that_fails_has_drawn_nothing_or_ends_the_graph() {
    on_cpu_and_gpu(|device| {
        let weight = Var::ones(8, DType::F32, device)?;
        let optimiser = AdamW::new_lr(vec![weight.clone()], 0.1)?;
        let mut graph = graph(device, optimiser, |optimiser, _| {
            optimiser.backward_step(&nn::dropout(&nn::dropout(&weight, 0.5)?, 0.5)?.sum_all()?)?;
            candle_core::bail!("too late")
        });
        let state = random::state(device)?;
        graph.state_mut().set_learning_rate(-1.0);
        (0..2).for_each(|_| assert_fails(graph.run(&[]), &["lr must be in"]));
        assert_eq!(random::state(device)?, state);

        graph.state_mut().set_learning_rate(0.1);
        assert_fails(graph.run(&[]), &["too late", "applied gradients"]);
        assert_fails(graph.run(&[]), &["an earlier run failed"]);
        assert_ne!(random::state(device)?, state);
        assert_eq!(graph.state().steps()?, 1);
        Ok(())
    });
}
