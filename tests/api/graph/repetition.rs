//! A step replays as its closure would run, or is refused.

use std::collections::HashMap;

use candle_accelerator::fp8::{Format, Quantizer, Rounding};
use candle_accelerator::nn::kv_cache::{Cache, ConcatKvCache, RotatingCache};
use candle_accelerator::nn::{self, Optimizer};
use candle_accelerator::rand::Rng;
use candle_accelerator::random::Generator;
use candle_accelerator::{self as accel, cuda};
use candle_core::quantized::{GgmlDType, QMatMul, QTensor};
use candle_core::{DType, Device, Module, Tensor, Var};

use super::batch;
use crate::support::*;

/// The first run works, and the second fails with `words`. Gives the outcome of a third.
#[track_caller]
fn refused<S>(
    state: S,
    words: &str,
    mut step: impl FnMut(&mut S, &Tensor) -> candle_core::Result<Tensor>,
) -> Outputs {
    let (gpu, x) = (accel::device(0)?, batch(0)?);
    let mut graph = graph(&gpu, state, |state, x| Ok(vec![step(state, &x[0])?]));
    graph.run(&[&x])?;
    assert_fails(graph.run(&[&x]), &[words]);
    graph.run(&[&x])
}

#[needs(gpu)]
#[test]
fn a_step_that_counts_on_the_host_is_refused_for_good() {
    Process::with_gpus(1).run(|| {
        let (gpu, words) = (accel::device(0)?, "other work in a second capture");
        let weight = Var::ones((6, 4), DType::F32, &gpu)?;
        let table = batch(1)?.to_device(&gpu)?;
        let next = |count: &mut usize| std::mem::replace(count, *count + 1);
        let stock = candle_nn::AdamW::new_lr(vec![weight.clone()], 0.1)?;
        let outcomes = [
            refused(stock, words, |optimiser, x| {
                let loss = (x * &*weight)?.sum_all()?;
                optimiser.backward_step(&loss).map(|()| loss)
            }),
            refused(0, words, |count, x| x * next(count) as f64),
            refused(0, words, |count, _| table.get(next(count))),
            refused(0, words, |count, x| x.neg()?.get(next(count))?.exp()),
            refused(0, words, |count, _| {
                nn::ops::softmax_last_dim(&table.get(next(count))?)
            }),
            refused(0, words, |count, x| {
                Generator::new(next(count) as u64).dropout(x, 0.5)
            }),
        ];
        for outcome in outcomes {
            assert_fails(
                outcome,
                &["an earlier run failed", "on the host but not on the GPU"],
            );
        }
        // Only the first run moved it.
        assert!(
            values(&weight)
                .iter()
                .all(|value| (value - 1.0).abs() < 0.11)
        );
        Ok(cuda::synchronize()?)
    });
}

#[needs(gpusim, gpu)]
#[test]
fn a_step_that_keeps_its_tensors_is_refused_for_good() {
    Process::simulated().may_complain().run(|| {
        let mut kept = Vec::new();
        let outcome = refused(&mut kept, "keeps a tensor that it made", |kept, x| {
            kept.push(x.neg()?);
            x.exp()
        });
        assert_fails(outcome, &["an earlier run failed"]);

        // As the cache of candle-transformers' Llama does.
        let mut cache = batch(0)?.to_device(&accel::device(0)?)?;
        let outcome = refused(&mut cache, "dropped a tensor", |cache, x| {
            **cache = Tensor::cat(&[&**cache, x], 0)?;
            x.exp()
        });
        assert_fails(outcome, &["an earlier run failed"]);
        Ok(cuda::synchronize()?)
    });
}

#[needs(gpu)]
#[test]
fn a_cache_that_grows_is_refused_unless_the_step_empties_it() {
    Process::with_gpus(1).run(|| {
        let words = "use a DecodeCache";
        refused(Cache::new(0, 99), words, |cache, x| {
            cache.append(x).map(|()| x.clone())
        })?;
        refused(RotatingCache::new(0, 6), words, |cache, x| cache.append(x))?;
        refused(ConcatKvCache::new(0), words, |cache, x| {
            cache.append(x, x)?.0.sum(0)
        })?;

        let mut graph = graph(&accel::device(0)?, ConcatKvCache::new(0), |cache, x| {
            cache.append(&x[0], &x[0])?;
            let (keys, _) = cache.append(&x[0].neg()?, &x[0])?;
            cache.reset();
            Ok(vec![keys])
        });
        for x in (0..4).map(batch) {
            let x = x?;
            assert_same(&graph.run(&[&x])?[0], &Tensor::cat(&[&x, &x.neg()?], 0)?);
        }
        Ok(())
    });
}

#[needs(gpu)]
#[test]
fn draws_that_a_replay_would_freeze_are_refused() {
    Process::with_gpus(1).run(|| {
        let generator = || Generator::new(1);
        let outcomes = [
            refused(generator(), "a draw on the host", |g, x| {
                match g.random_bool(0.5) {
                    true => x.neg(),
                    false => x.exp(),
                }
            }),
            refused(generator(), "cloning", |g, x| g.clone().dropout(x, 0.5)),
            refused(generator(), "set_state", |g, x| {
                g.set_state(generator().state());
                g.dropout(x, 0.5)
            }),
        ];
        for outcome in outcomes {
            assert_fails(outcome, &["an earlier run failed"]);
        }
        let quantizer = Quantizer::new(Format::E4M3).rounding(Rounding::Stochastic { seed: 1 });
        refused((), "stochastic rounding cannot be captured", |(), x| {
            quantizer.emulate(x)
        })?;
        Ok(())
    });
}

#[needs(gpu)]
#[test]
fn a_generator_that_the_step_makes_starts_again_in_each_run() {
    on_cpu_and_gpu(|device| {
        let draw = |device: &Device| {
            let mut generator = Generator::new(7);
            let factor = f64::from(generator.random_range(1..9));
            generator.randn(5, DType::F32, device)? * factor
        };
        let mut graph = graph(device, (), |(), _| Ok(vec![draw(device)?]));
        for _ in 0..5 {
            assert_same(&graph.run(&[])?[0], &draw(&Device::Cpu)?);
        }
        Ok(())
    });
}

#[needs(gpu)]
#[test]
fn work_in_the_order_of_a_hash_map_is_the_same_work() {
    Process::with_gpus(1).run(|| {
        let mut graph = graph(&accel::device(0)?, (), |(), x| {
            let factors: HashMap<_, _> = (0..20).map(|index| (index, index as f64)).collect();
            let mut outputs = vec![x[0].clone(); 20];
            for (index, factor) in factors {
                outputs[index] = (&x[0] * factor)?;
            }
            Ok(outputs)
        });
        for index in 0..3 {
            assert_same(&graph.run(&[&batch(index)?])?[2], &(batch(index)? * 2.0)?);
        }
        assert!(graph.is_captured());
        Ok(())
    });
}

#[needs(gpusim, gpu)]
#[test]
fn candles_quantised_product_is_captured_without_its_shared_scratch() {
    Process::simulated().run(|| {
        let gpu = accel::device(0)?;
        let weight = Generator::new(1).randn((8, 256), DType::F32, &Device::Cpu)?;
        let stored = QTensor::quantize_onto(&weight, GgmlDType::Q8_0, &gpu)?;
        let layer = QMatMul::from_qtensor(stored)?;
        let mut graph = graph(&gpu, (), |(), x| Ok(vec![layer.forward(&x[0])?]));
        for seed in 0..4 {
            let x = Generator::new(seed).rand((1, 256), DType::F32, &Device::Cpu)?;
            assert_close(&graph.run(&[&x])?[0], &x.matmul(&weight.t()?)?, 0.3);
        }
        // In the warm-up, and in both captures.
        assert_eq!(sim::count("dequantize_mul_mat_vec_q8_0_cuda"), 3);
        Ok(())
    });
}
