//! Eight threads on two GPUs.

use std::thread;

use candle_accelerator::fp8::{Format, Quantizer, Scaling};
use candle_accelerator::random::Generator;
use candle_accelerator::{self as accel, SupportsDeviceTransfer, Timer, cuda};
use candle_core::{DType, Device};
use rand::prelude::*;

use crate::support::*;

/// Takes a tensor through random steps on the GPUs, and its twin through the same on the CPU.
fn wander(seed: u64) -> Result<()> {
    let mut dice = StdRng::seed_from_u64(seed);
    let shape = (dice.random_range(1..20), dice.random_range(1..200));
    let mut twin = Generator::new(seed).randn(shape, DType::F32, &Device::Cpu)?;
    let mut tensor =
        Generator::new(seed).randn(shape, DType::F32, &accel::device(seed as usize % 2)?)?;
    for _ in 0..30 {
        let _scope = accel::set_device(dice.random_range(0..2))?;
        match dice.random_range(0..7) {
            0 => tensor.transfer(&accel::current_device(), true)?,
            1 => {
                tensor = twin.clone();
                tensor.transfer(&accel::current_device(), true)?;
            }
            2 => {
                let scaling = *[Scaling::Row, Scaling::Tensor].choose(&mut dice).unwrap();
                let quantizer = Quantizer::new(Format::E4M3).scaling(scaling);
                (tensor, twin) = (
                    quantizer.emulate(&tensor.t()?)?,
                    quantizer.emulate(&twin.t()?)?,
                );
            }
            3 => (tensor, twin) = ((&tensor + &tensor)?, (&twin + &twin)?),
            4 => assert!(
                values(&accel::rand(64, DType::F32)?)
                    .iter()
                    .all(|x| (0.0..1.0).contains(x))
            ),
            5 => drop(Timer::time("cuda", || accel::zeros(1 << 16, DType::F32))?),
            _ => cuda::empty_cache()?,
        }
    }
    assert_same(&tensor, &twin);
    Ok(())
}

fn drill() -> Result<()> {
    let rounds = if std::env::var_os("FULL_DRILLS").is_some() {
        100
    } else {
        3
    };
    for round in 0..rounds {
        let threads: Vec<_> = (0..8)
            .map(|index| thread::spawn(move || wander(round * 8 + index)))
            .collect();
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap())?;
        cuda::empty_cache()?;
        for gpu in 0..2 {
            let stats = cuda::memory_stats(gpu)?;
            assert_eq!((stats.allocated, stats.reserved), (0, 0));
        }
    }
    Ok(())
}

#[needs(gpusim, gpu)]
#[test]
fn eight_threads_on_two_gpus_neither_race_nor_leak() {
    Process::with_gpus(2).env("GPUSIM_LAZY", "0").run(drill);
    Process::simulated().env("GPUSIM_LAZY", "1").run(drill);
}
