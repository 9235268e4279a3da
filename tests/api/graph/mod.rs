//! Graphs. A capture swallows other threads' work, so each GPU test has a process of its own.

mod failures;
mod repetition;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;
use std::time::Duration;

use candle_accelerator::nn::AdamW;
use candle_accelerator::{self as accel, Graph, Prefetch, SupportsDeviceTransfer, Timer, cuda};
use candle_core::{DType, Device, Tensor, Var};
use candle_nn::Optimizer;

use crate::support::*;

fn batch(index: usize) -> candle_core::Result<Tensor> {
    (accel::arange(0f32, 24.)? + index as f64)?
        .sin()?
        .reshape((6, 4))
}

fn train_step((weight, optimiser): &mut (Var, AdamW), inputs: &[Tensor]) -> Outputs {
    let loss = (inputs[0].matmul(&weight.t()?)?.tanh()? - 0.5)?
        .sqr()?
        .mean_all()?;
    optimiser.backward_step(&loss)?;
    Ok(vec![loss, weight.as_tensor().clone()])
}

fn model(device: &Device) -> Result<(Var, AdamW)> {
    let weight = Var::from_tensor(&batch(99)?.to_device(device)?)?;
    Ok((weight.clone(), AdamW::new_lr(vec![weight], 0.1)?))
}

fn replay_equals_eager(device: &Device, captures: bool) -> Result<()> {
    let (mut eager, mut graph) = (model(device)?, graph(device, model(device)?, train_step));
    let mut pairs = Vec::new();
    for index in 0..8 {
        let rate = 0.1 / (1 + index) as f64;
        eager.1.set_learning_rate(rate);
        graph.state_mut().1.set_learning_rate(rate);
        for (got, expected) in graph
            .run(&[&batch(index)?])?
            .into_iter()
            .zip(train_step(&mut eager, &[batch(index)?.to_device(device)?])?)
        {
            pairs.push((got, expected.copy()?));
        }
    }
    // Checked last, since later runs must leave earlier outputs alone.
    pairs
        .iter()
        .for_each(|(got, expected)| assert_same(got, expected));
    assert_eq!(graph.is_captured(), captures);
    assert_eq!(graph.into_state().1.steps()?, 8);
    Ok(())
}

#[needs(gpusim, gpu)]
#[test]
fn a_replayed_training_step_equals_the_eager_one() {
    on_cpu_and_gpu(|device| replay_equals_eager(device, device.is_cuda()));
    Process::simulated()
        .env("GPUSIM_POOLS", "0")
        .run(|| replay_equals_eager(&accel::device(0)?, false));
}

#[needs(gpu)]
#[test]
fn inputs_and_outputs_may_have_any_dtype_and_layout_but_keep_their_shapes() {
    on_cpu_and_gpu(|device| {
        let mut echo = graph(device, (), |(), inputs| Ok(inputs.to_vec()));
        let mut inputs = Vec::new();
        for dtype in DTYPES {
            inputs.extend(views(&counting(dtype)?.to_device(device)?)?);
        }
        for dims in [[5, 0], [0, 5]] {
            let empty = accel::zeros(&dims, DType::F32)?;
            inputs.extend([empty.t()?, empty]);
        }
        for _ in 0..3 {
            let outputs = echo.run(&inputs.iter().collect::<Vec<_>>())?;
            outputs
                .iter()
                .zip(&inputs)
                .for_each(|(got, expected)| assert_same(got, expected));
        }
        assert_fails(echo.run(&[&inputs[0]]), &["inputs must stay", "[3, 5, 7]"]);
        Ok(())
    });
}

#[needs(gpusim, gpu)]
#[test]
fn a_replay_is_one_launch_with_no_event_or_wait() {
    Process::simulated().run(|| {
        let gpu = accel::device(0)?;
        let (mut graph, x) = (
            graph(&gpu, model(&gpu)?, train_step),
            batch(0)?.to_device(&gpu)?,
        );
        (0..2).try_for_each(|_| graph.run(&[&x]).map(drop))?;
        let names = [
            "cuGraphLaunch",
            "kernel_launches",
            "cuEventRecord",
            "host_synchronisations",
        ];
        assert_eq!(
            sim::counted(names, || Ok(graph.run(&[&x]).map(drop)?)),
            [1, 0, 0, 0]
        );
        Ok(())
    });
}

#[needs(gpu)]
#[test]
fn a_capture_that_fails_or_panics_leaves_the_gpu_usable() {
    Process::with_gpus(1).may_complain().run(|| {
        type Fault = fn(&Tensor) -> candle_core::Result<()>;
        let faults: [(Fault, &str); 11] = [
            (
                |_| Ok(cuda::memory_stats(0).map(drop)?),
                "memory_stats cannot",
            ),
            (
                |_| {
                    accel::manual_seed(1);
                    Ok(())
                },
                "manual_seed cannot",
            ),
            (|_| candle_core::bail!("midway"), "midway"),
            (|_| panic!("on purpose"), ""),
            (|x| x.to_vec2::<f32>().map(drop), "capture"),
            (|x| x.device().synchronize(), "CAPTURE"),
            (
                |_| Ok(cuda::empty_cache()?),
                "empty_cache cannot be captured",
            ),
            (
                |_| Ok(cuda::synchronize()?),
                "synchronize cannot be captured",
            ),
            (
                |_| Ok(cuda::reset_peak_memory_stats(0)?),
                "reset_peak_memory_stats cannot",
            ),
            (
                |x| Ok(Timer::start(x.device()).map(drop)?),
                "Timer::start cannot",
            ),
            (
                |x| Ok(x.clone().transfer(&Device::Cpu, false)?),
                "transfer cannot",
            ),
        ];
        let gpu = accel::device(0)?;
        for (fault, words) in faults {
            let mut graph = graph(&gpu, false, |faulty, inputs| {
                let doubled = (&inputs[0] * 2.0)?;
                if *faulty {
                    fault(&doubled)?;
                }
                Ok(vec![doubled])
            });
            let x = batch(1)?;
            graph.run(&[&x])?;
            *graph.state_mut() = true;
            match catch_unwind(AssertUnwindSafe(|| graph.run(&[&x]))) {
                Ok(result) => assert_fails(result, &[words]),
                Err(_) => assert_eq!(words, ""),
            }
            *graph.state_mut() = false;
            // These leave no graph to show what the step did, or let it go on past a refusal.
            if ["", "CAPTURE", "manual_seed cannot"].contains(&words) {
                assert_fails(graph.run(&[&x]), &["an earlier run failed"]);
                assert_same(&x.to_device(&gpu)?.neg()?, &x.neg()?);
                continue;
            }
            for _ in 0..3 {
                assert_same(&graph.run(&[&x])?[0], &(&x * 2.0)?);
            }
            assert!(graph.is_captured());
        }
        Ok(())
    });
}

#[needs(gpu)]
#[test]
fn what_would_replay_wrongly_is_refused() {
    Process::with_gpus(1).run(|| {
        let gpu = accel::device(0)?;
        let mut scheduled = graph(&gpu, model(&gpu)?, |model, inputs| {
            model.1.set_learning_rate(0.5);
            train_step(model, inputs)
        });
        scheduled.run(&[&batch(0)?])?;
        assert_fails(
            scheduled.run(&[&batch(0)?]),
            &["set_learning_rate cannot be captured"],
        );

        // SAFETY: it is refused.
        let stock = unsafe { Graph::capture(Device::new_cuda(0)?, (), |(), _| Ok(vec![])) };
        assert_fails(stock, &["tracks events"]);
        Ok(())
    });
}

#[needs(gpu)]
#[test]
fn another_thread_waits_for_the_capture() {
    Process::with_gpus(1).run(|| {
        let mut graph = graph(&accel::device(0)?, Vec::new(), |threads, inputs| {
            threads.push(thread::spawn(cuda::empty_cache));
            thread::sleep(Duration::from_millis(100));
            assert!(threads.len() == 1 || !threads[threads.len() - 1].is_finished());
            Ok(vec![inputs[0].neg()?])
        });
        for index in 0..3 {
            assert_same(&graph.run(&[&batch(index)?])?[0], &batch(index)?.neg()?);
        }
        Ok(graph
            .into_state()
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap())?)
    });
}

#[needs(gpu)]
#[test]
fn a_dropped_graphs_memory_returns() {
    Process::with_gpus(1).run(|| {
        let mut graph = graph(&accel::device(0)?, (), |(), _| {
            accel::zeros(64 << 20, DType::U8).map(|_| vec![])
        });
        (0..3).try_for_each(|_| graph.run(&[]).map(drop))?;
        assert!(cuda::memory_stats(0)?.graph_reserved >= 64 << 20);
        drop(graph);
        cuda::empty_cache()?;
        let stats = cuda::memory_stats(0)?;
        assert_eq!((stats.reserved, stats.graph_reserved), (0, 0));
        Ok(())
    });
}

#[needs(gpu)]
#[test]
fn memory_stays_flat_over_ten_thousand_prefetched_steps() {
    Process::with_gpus(1).run(|| {
        let gpu = accel::device(0)?;
        let mut graph = graph(&gpu, model(&gpu)?, train_step);
        let mut readings = Vec::new();
        for (index, x) in (0..10_000).map(batch).prefetch(&gpu, 2).enumerate() {
            graph.run(&[&x?])?;
            if index % 1000 == 500 {
                cuda::synchronize()?;
                let pinned = sim::is_running().then(|| sim::count("pinned_bytes_allocated"));
                readings.push((cuda::memory_stats(0)?.allocated, pinned));
            }
        }
        assert!(
            readings.iter().all(|reading| *reading == readings[0]),
            "{readings:?}"
        );
        Ok(())
    });
}

#[needs(gpu)]
#[test]
fn a_bad_learning_rate_never_reaches_the_weights() {
    on_cpu_and_gpu(|device| {
        let (mut graph, x) = (graph(device, model(device)?, train_step), batch(0)?);
        (0..3).try_for_each(|_| graph.run(&[&x]).map(drop))?;
        let before = graph.state().0.copy()?;
        for rate in [f64::NAN, -1e-9, -1e-9] {
            graph.state_mut().1.set_learning_rate(rate);
            assert_fails(graph.run(&[&x]), &["AdamW", "lr must be in"]);
        }
        assert_same(&graph.state().0, &before);
        graph.state_mut().1.set_learning_rate(0.1);
        graph.run(&[&x])?;
        assert_eq!(graph.state().1.steps()?, 4);
        Ok(())
    });
}

#[needs(gpusim, gpu)]
#[test]
fn dropping_an_older_tensor_in_a_capture_is_explained() {
    Process::simulated().may_complain().run(|| {
        let mut graph = graph(&accel::device(0)?, None, |last, inputs| {
            *last = Some(inputs[0].neg()?);
            Ok(vec![inputs[0].exp()?])
        });
        graph.run(&[&batch(0)?])?;
        assert_fails(
            graph.run(&[&batch(0)?]),
            &["dropped a tensor that was made before"],
        );
        Ok(())
    });
}

#[needs(gpu)]
#[test]
fn the_step_gets_copies_of_its_inputs() {
    on_cpu_and_gpu(|device| {
        let mut graph = graph(device, (), |(), inputs| {
            inputs[0].slice_set(&(&inputs[0] * 2.0)?, 0, 0)?;
            Ok(inputs.to_vec())
        });
        let x = Tensor::new(&[1f32, 2.], device)?;
        for _ in 0..4 {
            assert_eq!(values(&graph.run(&[&x])?[0]), [2.0, 4.0]);
            assert_eq!(values(&x), [1.0, 2.0]);
        }
        Ok(())
    });
}

#[needs(gpu)]
#[test]
fn a_backward_pass_through_a_run_is_an_error() {
    on_cpu_and_gpu(|device| {
        let (weight, x) = (model(device)?.0, batch(0)?.to_device(device)?);
        let mut layer = graph(device, (), |(), x| {
            Ok(vec![(&x[0] * &*weight)?, x[0].neg()?])
        });
        let mut training = graph(device, model(device)?, train_step);
        let refusal = ["Graph::run", "no backward pass"];
        for _ in 0..4 {
            let outputs = layer.run(&[&x])?;
            assert_fails(outputs[0].sum_all()?.backward(), &refusal);
            assert!(!outputs[1].track_op());
            assert_fails(layer.run(&[&weight])?[1].sum_all()?.backward(), &refusal);
            assert!(accel::no_grad(
                || Ok(!layer.run(&[&weight])?[0].track_op())
            )?);
            // So that a sum of its losses builds no chain.
            assert!(!training.run(&[&x])?[0].track_op());
        }
        Ok(())
    });
}
