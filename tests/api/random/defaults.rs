//! The default generators. All threads share them, so each test has a process of its own.

use std::collections::HashSet;
use std::panic::catch_unwind;
use std::thread;

use candle_accelerator as accel;
use candle_accelerator::random::{self, Generator};
use candle_core::{DType, Device, Tensor};

use super::{CPU, alone_on_each_device};
use crate::support::*;

fn draw(device: &Device) -> candle_core::Result<Tensor> {
    random::default_generator(device)?.rand(33, DType::F64, device)
}

#[needs(gpu)]
#[test]
fn a_seed_or_a_saved_state_repeats_the_draws() {
    alone_on_each_device(|device| {
        random::manual_seed(7);
        let (first, saved, second) = (draw(device)?, random::state(device)?, draw(device)?);
        assert_same(&first, &Generator::new(7).rand(33, DType::F64, CPU)?);
        assert_ne!(values(&first), values(&second));
        assert_eq!(random::initial_seed(device)?, 7);

        random::manual_seed(7);
        assert_same(&draw(device)?, &first);
        for device in [device, CPU] {
            random::set_state(device, saved)?;
            assert_same(&draw(device)?, &second);
        }
        Ok(())
    });
}

#[needs(gpu)]
#[test]
fn unseeded_runs_differ_and_tell_their_seed() {
    let run = |process: Process, spec: &str| {
        let output = process.run(|| {
            let (device, seed) = (accel::device(spec)?, random::initial_seed(spec)?);
            assert_same(
                &draw(&device)?,
                &Generator::new(seed).rand(33, DType::F64, CPU)?,
            );
            println!("<{seed}>");
            Ok(())
        })?;
        Some(output.split(['<', '>']).nth(1)?.to_owned())
    };
    let on_cpu = [(); 2].map(|()| run(Process::new(), "cpu"));
    let on_gpu = [(); 2].map(|()| run(Process::with_gpus(1), "cuda:0"));
    assert_ne!(on_cpu[0], on_cpu[1]);
    assert!(on_gpu[0].is_none() || on_gpu[0] != on_gpu[1]);
}

#[needs(gpusim, gpu)]
#[test]
fn seeds_and_states_open_no_gpu_and_apply_later() {
    Process::simulated().run(|| {
        assert_ne!(random::initial_seed(0)?, random::initial_seed(1)?);
        random::manual_seed(7);
        random::set_state(1, Generator::new(8).state())?;
        random::fork_rng(|| Ok(random::state(0)?))?;
        assert_eq!((random::initial_seed(0)?, random::initial_seed(1)?), (7, 8));
        assert_fails(random::state(99), &["cuda:99"]);
        assert_eq!(sim::count("contexts_created"), 0);

        for (ordinal, seed) in [(1, 8), (0, 7)] {
            assert_same(
                &draw(&accel::device(ordinal)?)?,
                &Generator::new(seed).rand(33, DType::F64, CPU)?,
            );
        }
        assert_eq!(random::state("cpu")?, Generator::new(7).state());
        Ok(())
    });
}

#[needs(gpu)]
#[test]
fn a_fork_restores_the_state_however_it_ends() {
    alone_on_each_device(|device| {
        // The first fork meets a generator that nothing has asked for yet.
        let inside = random::fork_rng(|| {
            let first = draw(device)?;
            random::manual_seed(1);
            Ok(first)
        })?;
        assert_same(&draw(device)?, &inside);

        let before = random::state(device)?;
        let failed = random::fork_rng(|| draw(device)?.reshape(5));
        let panicked = catch_unwind(|| {
            random::fork_rng::<()>(|| {
                random::manual_seed(2);
                panic!("on purpose")
            })
        });
        assert!(failed.is_err() && panicked.is_err());
        assert_eq!(random::state(device)?, before);
        Ok(())
    });
}

#[needs(gpu)]
#[test]
fn threads_never_get_overlapping_draws() {
    alone_on_each_device(|device| {
        random::manual_seed(7);
        let work = || Vec::from_iter((0..25).flat_map(|_| values(&draw(device).unwrap())));
        let drawn = thread::scope(|scope| {
            [(); 8]
                .map(|()| scope.spawn(work))
                .map(|thread| thread.join().unwrap())
        });
        let together: HashSet<_> = drawn.concat().into_iter().map(f64::to_bits).collect();
        assert_eq!(together.len(), 8 * 25 * 33);

        random::manual_seed(7);
        assert!(together == (0..8).flat_map(|_| work()).map(f64::to_bits).collect());
        Ok(())
    });
}

#[needs(gpu)]
#[test]
fn a_fork_leaves_other_threads_alone() {
    alone_on_each_device(|device| {
        random::manual_seed(7);
        let mut earlier = random::default_generator(device)?;
        let on_thread = |scopes: Option<accel::Scopes>| {
            let work = || scopes.map_or_else(|| draw(device), |scopes| scopes.run(|| draw(device)));
            thread::scope(|scope| scope.spawn(work).join().unwrap())
        };
        let (loaded, forked) = random::fork_rng(|| {
            random::manual_seed(1);
            let first = earlier.rand(33, DType::F64, device)?;
            Ok((
                on_thread(None)?,
                [first, on_thread(Some(accel::Scopes::current()))?],
            ))
        })?;
        for (seed, drawn) in [(7, [loaded, on_thread(None)?]), (1, forked)] {
            let mut expected = Generator::new(seed);
            for drawn in drawn {
                assert_same(&drawn, &expected.rand(33, DType::F64, CPU)?);
            }
        }
        Ok(())
    });
}
