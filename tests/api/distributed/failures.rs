//! Ranks that disagree, leave, die or are aborted.

use std::time::Instant;

use candle_accelerator::fp8;
use candle_accelerator::nn::{self, AdamW, Optimizer, TrainingState};

use super::*;

/// Makes every NCCL call, and checks each result that the communicator vouches for.
fn use_everything(world: Communicator) -> Result<()> {
    let x = Tensor::new(&[1f32, 2.0], world.device())?;
    let rank = world.rank() as f32;
    let results = [
        (world.all_reduce(&x, Reduction::Sum)?, vec![2.0, 4.0]),
        (world.broadcast(&x, 0)?, vec![1.0, 2.0]),
        (world.all_gather(&x)?, vec![1.0, 2.0, 1.0, 2.0]),
        (world.reduce_scatter(&x, Reduction::Max)?, vec![1.0 + rank]),
        (world.all_to_all(&x)?, vec![1.0 + rank; 2]),
    ];
    world.barrier()?;
    for (got, expected) in results {
        assert_eq!(got.to_vec1::<f32>()?, expected);
    }
    Ok(())
}

#[needs(gpusim, gpu)]
#[test]
fn each_failed_call_is_an_error_and_leaks_nothing() {
    let calls = [
        ("ncclGetUniqueId", 1),
        ("ncclGetVersion", 1),
        ("ncclCommInitRank", 2),
        ("ncclAllReduce", 4),
        ("ncclBroadcast", 2),
        ("ncclAllGather", 2),
        ("ncclReduceScatter", 2),
        ("ncclGroupStart", 2),
        ("ncclSend", 4),
        ("ncclRecv", 4),
        ("ncclGroupEnd", 2),
        ("ncclCommGetAsyncError", 4),
        ("cuEventRecord", 2),
        ("cuEventQuery", 2),
    ];
    Process::simulated().may_complain().run(|| {
        on_two_ranks(use_everything)?;
        for (function, count) in calls {
            for nth in 1..=count {
                sim::fail(&format!("{function}:2@{nth}"));
                let outcomes = match Communicator::for_devices([0, 1]) {
                    Ok(ranks) => on_threads(ranks, use_everything),
                    Err(error) => vec![Err(error.into())],
                };
                assert!(
                    outcomes.iter().all(Result::is_err),
                    "{function} {nth}: {outcomes:?}"
                );
                assert!(
                    format!("{outcomes:?}").contains(function),
                    "{function} {nth}: {outcomes:?}"
                );
            }
        }
        sim::fail("ncclCommDestroy:2");
        on_two_ranks(use_everything)?;
        sim::fail("ncclAllReduce:2,ncclCommAbort:2");
        assert_fails(on_two_ranks(use_everything), &["ncclAllReduce"]);

        sim::fail("");
        on_two_ranks(use_everything)?;
        for ordinal in 0..2 {
            accel::cuda::synchronize_device(ordinal)?;
            assert_eq!(accel::cuda::memory_stats(ordinal)?.allocated, 0);
        }
        Ok(())
    });
}

#[needs(gpusim, gpu)]
#[test]
fn a_collective_that_never_finishes_is_aborted() {
    let impatient = || {
        Process::simulated()
            .may_complain()
            .env("CANDLE_COLLECTIVE_TIMEOUT", "1")
    };
    // The other rank never makes the call.
    impatient().run(|| {
        let ranks = Communicator::for_devices([0, 1])?;
        assert_fails(
            ranks[0].barrier(),
            &["rank 1 did not call barrier", "within 1s"],
        );
        assert_fails(ranks[1].barrier(), &["was aborted", "did not call"]);
        Ok(())
    });
    // The kernel spins, and the host is not inside any call of ours.
    impatient().run(|| {
        sim::fail("cuEventQuery:NOT_READY");
        on_two_ranks(|world| {
            world.all_gather(&Tensor::new(1f32, world.device())?)?;
            for _ in 0..600 {
                if sim::count("ncclCommAbort") == 2 {
                    break;
                }
                std::thread::sleep(Duration::from_millis(50));
            }
            assert_eq!(sim::count("ncclCommAbort"), 2);
            assert_fails(world.synchronize(), &["all_gather did not finish in 1s"]);
            Ok(())
        })
    });
}

#[needs(two_gpus)]
#[test]
fn a_dropped_rank_fails_the_others_at_once() {
    Process::with_gpus(2).run(|| {
        let mut ranks = Communicator::for_devices([0, 1])?;
        ranks.pop();
        assert_fails(
            ranks[0].barrier(),
            &["rank 0 called barrier", "rank 1 has dropped"],
        );
        // No result is in doubt, so the run can still be saved.
        fp8::save(
            tempfile::NamedTempFile::new()?,
            [("x", sample(0, DType::F32, ranks[0].device())?)],
        )?;
        Ok(())
    });
}

#[needs(two_gpus)]
#[test]
fn calls_that_differ_are_named_on_every_rank() {
    in_a_world_of_two(|world| {
        let (rank, x) = (world.rank(), sample(0, DType::F32, world.device())?);
        assert_fails(
            world.all_gather(&x.narrow(0, 0, 3 - rank)?),
            &[
                "rank 0 called all_gather(F32 [3, 4])",
                "rank 1 called all_gather(F32 [2, 4])",
            ],
        );
        assert_fails(
            world.all_reduce(&x.narrow(0, 0, rank)?, Reduction::Sum),
            &["all_reduce(F32 [0, 4], Sum)", "all_reduce(F32 [1, 4], Sum)"],
        );
        assert_fails(world.broadcast(&x, rank), &["root 0", "root 1"]);
        // Rank 0 has a batch more.
        let outcome = match rank {
            0 => world.average_gradients(&VarMap::new(), &mut GradStore::default()),
            _ => world.barrier(),
        };
        assert_fails(
            outcome,
            &["call 4", "called average_gradients", "called barrier"],
        );
        assert_same(&world.all_reduce(&x, Reduction::Mean)?, &x);
        Ok(())
    });
}

#[needs(two_gpus)]
#[test]
fn a_call_that_fails_on_one_rank_fails_on_all() {
    let body = |world: Communicator| {
        let x = sample(0, DType::F32, world.device())?;
        let own = |other: Tensor| if world.rank() == 1 { other } else { x.clone() };
        let on_cpu = own(x.to_device(&Device::Cpu)?);
        assert_fails(
            world.all_gather(&on_cpu),
            &["rank 1", "its tensor is on cpu"],
        );
        let huge = own(x.broadcast_left(1usize << 40)?);
        assert_fails(world.all_gather(&huge), &["out of memory on cuda:1"]);
        assert_same(&world.all_reduce(&x, Reduction::Mean)?, &x);
        Ok(())
    };
    Process::with_gpus(2)
        .may_complain()
        .run(|| on_two_ranks(body));
}

#[needs(two_gpus)]
#[test]
fn a_process_that_ends_between_calls_fails_the_others_at_once() -> Result<()> {
    const FATE: &str = "TEST_FATE_OF_RANK_1";
    if let Ok(fate) = std::env::var(FATE) {
        let world = Communicator::from_env()?;
        world.barrier()?;
        match (world.rank(), &*fate) {
            (0, _) => assert_fails(
                world.barrier(),
                &["rank 0 called barrier", "rank 1 has", &fate],
            ),
            (_, "died") => std::process::exit(0),
            _ => {}
        }
        return Ok(());
    }
    require_gpus(2);
    let test = std::thread::current().name().unwrap().to_owned();
    for fate in ["died", "dropped"] {
        let (port, start) = (free_port().to_string(), Instant::now());
        let outputs = on_threads(["0", "1"], |rank| {
            Command::new(std::env::current_exe()?)
                .args([&test, "--exact", "--nocapture"])
                .envs([
                    ("RANK", rank),
                    ("LOCAL_RANK", rank),
                    ("WORLD_SIZE", "2"),
                    (FATE, fate),
                ])
                .envs([("MASTER_ADDR", LOOPBACK), ("CANDLE_RENDEZVOUS_PORT", &port)])
                .stdin(Stdio::null())
                .output()
        });
        for output in outputs {
            let output = output?;
            assert!(output.status.success(), "{output:?}");
        }
        assert!(
            start.elapsed() < Duration::from_secs(120),
            "the limit was waited out"
        );
    }
    Ok(())
}

#[needs(gpusim, gpu)]
#[test]
fn a_call_that_is_in_progress_is_polled() {
    Process::simulated().may_complain().run(|| {
        let ranks = Communicator::for_devices([0, 1])?;
        sim::fail("ncclAllReduce:7");
        let outcomes = on_threads(ranks, |world| world.barrier());
        Ok(outcomes.into_iter().collect::<accel::Result<()>>()?)
    });
}

#[needs(gpusim, gpu)]
#[test]
fn after_an_abort_results_are_nan_and_nothing_steps_or_saves() {
    // The collective looks unfinished, and the work behind it waits until something reads.
    let process = Process::simulated().may_complain().env("GPUSIM_LAZY", "1");
    process.env("CANDLE_COLLECTIVE_TIMEOUT", "3").run(|| {
        let (ranks, vars) = (Communicator::for_devices([0, 1])?, VarMap::new());
        let layer =
            nn::linear_no_bias(2, 1, nn::var_builder(&vars, DType::F32, ranks[0].device()))?;
        let mut optimiser = AdamW::new_lr(vars.all_vars(), 0.1)?;
        let file = tempfile::NamedTempFile::new()?;
        let sound = TrainingState::of(&vars, &optimiser)?;
        sound.save(&file)?;
        let saved = std::fs::read(&file)?;

        let inputs = Vec::from_iter(
            ranks
                .iter()
                .map(|world| Tensor::new(&[[1f32, 2.0]], world.device())),
        );
        // Without its own abort, gpusim's NCCL writes the true sum, so any NaN is ours.
        sim::fail("cuEventQuery:NOT_READY,ncclCommAbort:2");
        let results = on_threads(ranks.iter().zip(inputs), |(world, x)| {
            world.all_reduce(&x?, Reduction::Sum)
        });
        assert_fails(ranks[0].synchronize(), &["all_reduce did not finish"]);
        while sim::count("ncclCommAbort") < 2 {
            std::thread::sleep(Duration::from_millis(10));
        }
        sim::fail("");
        let sum = results.into_iter().next().unwrap()?;
        assert!(values(&sum).iter().all(|value| value.is_nan()));
        drop(ranks);

        let (words, mut grads) = (
            ["collective was aborted", "all_reduce"],
            GradStore::default(),
        );
        grads.insert(layer.weight(), sum.clone());
        assert_fails(optimiser.step(&grads), &words);
        assert_fails(TrainingState::of(&vars, &optimiser), &words);
        assert_fails(fp8::save(&file, [("sum", sum)]), &words);
        assert_eq!(std::fs::read(&file)?, saved);
        sound.save(&file)?;

        on_two_ranks(use_everything)?;
        sound.restore(&vars, &mut optimiser)?;
        Ok(optimiser.backward_step(&layer.weight().sum_all()?)?)
    });
}
