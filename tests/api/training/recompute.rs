//! Activation checkpointing.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use candle_accelerator::nn::kv_cache::KvCache;
use candle_accelerator::nn::{self, Fp8Recipe, Linear, recompute, recompute_many};
use candle_accelerator::random::{self, Generator};
use candle_accelerator::{self as accel, Precision, autocast, cuda};
use candle_core::{DType, Device, Module, Tensor, Var};
use rayon::prelude::*;

use super::{backward, noise, variable};
use crate::support::*;

on_each_device!(
    several_inputs_and_captured_tensors_get_their_gradients,
    batch_norm_counts_a_batch_once
);

type Block = Arc<dyn Fn(&Tensor) -> candle_core::Result<Tensor> + Send + Sync>;

/// Its variables are added to `vars`.
fn block(seed: u64, vars: &mut Vec<Var>, device: &Device) -> Block {
    let mut layer = |index| {
        let [weight, bias] =
            [&[16, 16][..], &[16]].map(|dims| variable(10 * seed + index, dims, device));
        vars.extend([weight.clone(), bias.clone()]);
        Linear::new(weight.into_inner(), Some(bias.into_inner()))
    };
    let layers = [0, 1, 2, 3, 4].map(&mut layer);
    Arc::new(move |x| {
        let mixed = layers
            .iter()
            .try_fold(x.clone(), |x, layer| layer.forward(&x)?.tanh())?;
        let own = Generator::new(seed).dropout(&nn::dropout(&mixed, 0.3)?, 0.2)?;
        (x + own)? + accel::randn(x.shape(), DType::F32)?
    })
}

#[needs(gpu)]
#[test]
fn every_gradient_and_draw_is_the_same() {
    on_cpu_and_gpu(|device| {
        let mut vars = Vec::new();
        let blocks = [1, 2].map(|seed| block(seed, &mut vars, device));
        let once = |block: Block| {
            Arc::new(move |x: &Tensor| {
                recompute(x, {
                    let block = block.clone();
                    move |x| block(x)
                })
            }) as Block
        };
        let chain = |[a, b]: [Block; 2]| Arc::new(move |x: &Tensor| a(&b(&a(x)?)?)) as Block;
        let recomputed = chain(blocks.clone().map(once));
        let models = [chain(blocks), recomputed.clone(), once(recomputed)];

        let input = variable(0, &[16, 16], device);
        for (x, precision) in [
            (input.as_tensor().clone(), Precision::F32),
            (
                input.as_detached_tensor(),
                Precision::Fp8(Fp8Recipe::Rowwise),
            ),
        ] {
            let runs = models.each_ref().map(|model| {
                accel::manual_seed(5);
                let output =
                    accel::with_device(device, || autocast(precision, || model(&x))).unwrap();
                let gradients = backward(&output).unwrap();
                (output, gradients, random::state(device).unwrap())
            });
            for (output, gradients, state) in &runs[1..] {
                assert_same(output, &runs[0].0);
                assert_eq!(*state, runs[0].2);
                for leaf in vars
                    .iter()
                    .map(Var::as_tensor)
                    .chain(x.track_op().then_some(&x))
                {
                    assert_close(
                        gradients.get(leaf).unwrap(),
                        runs[0].1.get(leaf).unwrap(),
                        2e-3,
                    );
                }
            }
        }
        Ok(())
    });
}

fn several_inputs_and_captured_tensors_get_their_gradients(device: &Device) -> Result<()> {
    let vars = [1, 2, 3, 4].map(|seed| variable(seed, &[3, 4], device));
    let ([a, b, c, unused], ids) = (
        vars.each_ref().map(|var| var.sin().unwrap()),
        Tensor::new(&[2u32, 0], device)?,
    );
    let block = move |x: &[Tensor]| ((&x[0] * &x[1])? * &c)?.index_select(&x[3], 0)?.t();
    let inputs = [&a, &b, &unused, &ids];
    let (got, expected) = (
        recompute_many(&inputs, block.clone())?,
        block(&inputs.map(Tensor::clone))?,
    );
    assert_same(&got, &expected);
    // A graph may be walked twice.
    for got in [backward(&got)?, backward(&got)?] {
        for var in &vars[..3] {
            assert_same(
                got.get(var).unwrap(),
                backward(&expected)?.get(var).unwrap(),
            );
        }
        assert!(got.get(&vars[3]).is_none());
    }
    assert_same(
        backward(&recompute(&vars[0], |x| Ok(x.clone()))?)?
            .get(&vars[0])
            .unwrap(),
        &noise(99, &[3, 4], device),
    );
    assert!(!recompute(&a.detach(), |x| x.sqr())?.track_op());
    Ok(())
}

#[needs(gpu)]
#[test]
fn a_block_may_span_devices() -> Result<()> {
    let [gpu] = gpus();
    let weight = variable(1, &[4], &Device::Cpu);
    let (x, captured) = (noise(2, &[4], &gpu), weight.clone());
    let output = recompute(&x, move |x| x * captured.to_device(x.device())?)?;
    assert_same(output.backward()?.get(&weight).unwrap(), &x);
    Ok(())
}

fn batch_norm_counts_a_batch_once(device: &Device) -> Result<()> {
    let layer = || {
        nn::batch_norm(
            3,
            1e-5,
            nn::VarBuilder::from_varmap(&nn::VarMap::new(), DType::F32, device),
        )
    };
    let (plain, recomputed, x) = (layer()?, layer()?, variable(0, &[5, 3], device));
    let expected = backward(&plain.forward_train(&x)?)?;
    let layer = recomputed.clone();
    let got = backward(&recompute(&x, move |x| layer.forward_train(x))?)?;
    assert_same(got.get(&x).unwrap(), expected.get(&x).unwrap());
    assert_same(recomputed.running_mean(), plain.running_mean());
    assert_same(recomputed.running_var(), plain.running_var());
    Ok(())
}

#[test]
fn only_a_cache_of_the_blocks_own_can_grow() -> Result<()> {
    let (x, outer) = (
        variable(0, &[2, 3], &Device::Cpu),
        Arc::new(Mutex::new(KvCache::new(0, 8))),
    );
    let cache = outer.clone();
    let kept = recompute(&x, move |x| Ok(cache.lock().unwrap().append(x, x)?.0));
    assert_fails(kept, &["recompute", "cache"]);
    assert_eq!(outer.lock().unwrap().current_seq_len(), 0);
    let cloned = recompute(&x, move |x| {
        Ok(outer.lock().unwrap().clone().append(x, x)?.0)
    })?;
    assert_eq!(values(cloned.backward()?.get(&x).unwrap()), [1.0; 6]);
    Ok(())
}

#[needs(gpu)]
#[test]
fn a_block_that_does_not_repeat_is_an_error() {
    on_cpu_and_gpu(|device| {
        let (x, calls) = (variable(0, &[2], device), AtomicU32::new(1));
        let mask = Tensor::new(&[0.0, f32::NEG_INFINITY], device)?;
        let output = recompute(&x, move |x| {
            (x * f64::from(calls.fetch_add(1, Ordering::Relaxed)))? + &mask
        })?;
        let outcome = output
            .backward()
            .map_err(accel::Error::from)
            .and_then(|gradients| {
                assert!(
                    values(gradients.get(&x).unwrap())
                        .iter()
                        .all(|value| value.is_nan())
                );
                cuda::synchronize()
            });
        assert_fails(outcome, &["recompute", "another output"]);
        Ok(())
    });
}

#[needs(gpu)]
#[test]
fn twenty_four_blocks_take_a_fifth_of_the_memory() {
    Process::with_gpus(1).run(|| {
        let gpu = accel::device(0)?;
        let _scope = accel::set_device(&gpu)?;
        let blocks = Vec::from_iter((0..24).map(|seed| block(seed, &mut Vec::new(), &gpu)));
        let peak = |recomputes: bool| -> Result<usize> {
            let mut x = noise(0, &[256, 16], &gpu);
            cuda::reset_peak_memory_stats(&gpu)?;
            let before = cuda::memory_stats(&gpu)?.allocated;
            for block in blocks.iter().cloned() {
                x = if recomputes {
                    recompute(&x, move |x| block(x))?
                } else {
                    block(&x)?
                };
            }
            x.backward()?;
            Ok(cuda::memory_stats(&gpu)?.peak_allocated - before)
        };
        let (kept, all) = (peak(true)?, peak(false)?);
        assert!(5 * kept <= all, "{kept} of {all}");
        Ok(())
    });
}

#[test]
fn a_gradient_through_a_side_output_is_an_error() -> Result<()> {
    let (x, side) = (variable(0, &[3], &Device::Cpu), Arc::new(Mutex::new(None)));
    let slot = side.clone();
    let output = recompute(&x, move |x| {
        Ok(slot.lock().unwrap().insert(x.sqr()?).clone())
    })?;
    let side = side.lock().unwrap().take().unwrap();
    assert_fails(
        (output + side)?.backward(),
        &["recompute", "left the block"],
    );
    Ok(())
}

#[test]
fn blocks_in_one_pool_keep_their_draws_apart() -> Result<()> {
    let layer = nn::Fp8Linear::new(noise(1, &[512, 512], &Device::Cpu), None);
    let task = |seed| {
        let (x, layer) = (variable(seed, &[256, 512], &Device::Cpu), layer.clone());
        recompute(&x, move |x| nn::dropout(&layer.forward(x)?, 0.5))?
            .backward()
            .map(|store| store.get(&x).is_some())
    };
    let pool = rayon::ThreadPoolBuilder::new().num_threads(4).build()?;
    let tasks = (0..24u64).into_par_iter().map(task);
    assert_eq!(
        pool.install(|| tasks.collect::<Result<Vec<_>, _>>())?,
        [true; 24]
    );
    Ok(())
}
