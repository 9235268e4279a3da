//! Calls that hold a lock while other rayon tasks want it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use candle_accelerator::fp8::{Format, Quantizer};
use candle_accelerator::nn::{self, AdamW, Optimizer, VarBuilder, VarMap};
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor, Var};
use rayon::prelude::*;

use crate::support::*;

const CPU: &Device = &Device::Cpu;

/// The child is killed, and the test fails, if it hangs.
fn with_each_pool_size(test: fn() -> Result<()>) {
    for threads in ["1", "2", "8"] {
        let process = Process::new().env("RAYON_NUM_THREADS", threads);
        process.env("CANDLE_NUM_THREADS", threads).run(test);
    }
}

/// Runs `write` from rayon tasks and from a plain thread, while other tasks read `tensor`.
fn while_read(
    tensor: &Tensor,
    mut write: impl FnMut() -> candle_core::Result<()> + Send,
) -> Result<()> {
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                (0..8).into_par_iter().for_each(|index| match index % 2 {
                    0 => drop(tensor.sum_all().unwrap()),
                    // Both inputs share one storage.
                    _ => drop(nn::ops::silu_mul(tensor, tensor).unwrap()),
                });
            }
        });
        let outcome = (0..5).try_for_each(|_| write().and_then(|()| rayon::scope(|_| write())));
        done.store(true, Ordering::Relaxed);
        Ok(outcome?)
    })
}

#[test]
fn a_step_ends_while_its_parameter_is_read_and_is_its_own_gradient() {
    with_each_pool_size(|| {
        let weight = Var::ones((512, 512), DType::F32, CPU)?;
        let (mut optimiser, mut gradients) = (
            AdamW::new_lr(vec![weight.clone()], 0.01)?,
            GradStore::default(),
        );
        gradients.insert(&weight, weight.as_detached_tensor());
        while_read(&weight, || optimiser.step(&gradients))?;
        assert_eq!(optimiser.steps()?, 10);
        Ok(())
    });
}

#[test]
fn rounding_in_place_ends_while_the_tensor_is_read() {
    with_each_pool_size(|| {
        let tensor = Tensor::full(0.3f32, (512, 512), CPU)?.contiguous()?;
        while_read(&tensor, || {
            Quantizer::new(Format::E4M3).emulate_in_place(&tensor)
        })?;
        assert!(values(&tensor).iter().all(|&value| value == 0.3125));
        Ok(())
    });
}

#[test]
fn rayon_tasks_build_layers_from_one_builder() {
    with_each_pool_size(|| {
        for builder in [nn::var_builder, VarBuilder::from_varmap].repeat(3) {
            let variables = VarMap::new();
            let vb = builder(&variables, DType::F32, CPU);
            (0..8)
                .into_par_iter()
                .try_for_each(|index| nn::linear(512, 512, vb.pp(index)).map(drop))?;
            assert_eq!(variables.all_vars().len(), 16);
        }
        Ok(())
    });
}
