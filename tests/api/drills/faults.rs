//! Each library call of a workload fails in turn.
//!
//! By default only the first and the last call of each function do. `FULL_DRILLS=1` fails them all.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::thread;

use candle_accelerator::distributed::{Communicator, Reduction};
use candle_accelerator::fp8::{Format, Quantizer, ScaledMatmul, Scaling};
use candle_accelerator::nn::{self, AdamW, AttentionOptions};
use candle_accelerator::{
    self as accel, Error, Graph, Prefetch, SupportsDeviceTransfer, Timer, cuda, platform, random,
};
use candle_core::{DType, Device, Tensor, Var};
use candle_nn::Optimizer;

use crate::support::*;

/// Touches every feature, and gives a digest of all that it computed.
fn workload() -> accel::Result<u64> {
    accel::manual_seed(1);
    let (gpu, other) = (accel::device(0)?, accel::device(1)?);
    let mut digest = DefaultHasher::new();
    (
        cuda::properties(1)?.name,
        cuda::memory_info(0)?.total,
        platform::current().uuid(1)?,
    )
        .hash(&mut digest);
    // It has no `Result`, so it may only say less.
    assert!(!accel::doctor().to_string().is_empty());
    cuda::set_memory_limit(1, 64 << 20)?;

    let timer = Timer::start(&gpu)?;
    let mut results = accel::with_device(&gpu, || compute(&gpu))?;
    timer.stop()?;
    results.transfer(&other, true)?;
    results.extend(all_reduce()?);
    results.transfer(&Device::Cpu, false)?;
    for result in &results {
        values(result)
            .iter()
            .for_each(|value| value.to_bits().hash(&mut digest));
    }
    cuda::reset_peak_memory_stats(0)?;
    cuda::memory_stats(0)?;
    cuda::empty_cache()?;
    Ok(digest.finish())
}

fn compute(gpu: &Device) -> candle_core::Result<Vec<Tensor>> {
    let x = accel::randn((16, 32), DType::F32)?;
    let e4m3 = Quantizer::new(Format::E4M3)
        .scaling(Scaling::Tensor)
        .quantize(&x)?;
    let heads = x.reshape((1, 1, 16, 32))?;
    let mut results = vec![
        ScaledMatmul::new(DType::F32).forward(&e4m3, &e4m3)?,
        nn::attention(
            &heads,
            &heads,
            &heads,
            &AttentionOptions::new().causal(true),
        )?,
        random::default_generator(gpu)?.multinomial(&x.abs()?, 2, true)?,
        Tensor::clone(&*cuda::IntTensor::ones(3)?.cast::<cuda::kind::Half>()?),
    ];

    let weight = Var::from_tensor(&accel::ones(8, DType::F32)?)?;
    let step = |optimiser: &mut AdamW, inputs: &[Tensor]| {
        let loss = nn::dropout(&weight.mul(&inputs[0])?, 0.5)?.sum_all()?;
        optimiser.backward_step(&loss)?;
        Ok(vec![loss])
    };
    // SAFETY: this thread alone uses the GPU, and the weight outlives the graph.
    let mut graph =
        unsafe { Graph::capture(gpu, AdamW::new_lr(vec![weight.clone()], 0.1)?, step) }?;
    for batch in (1..4)
        .map(|index| Tensor::full(index as f32, 8, &Device::Cpu))
        .prefetch(gpu, 1)
    {
        graph.state_mut().set_learning_rate(0.2);
        results.extend(graph.run(&[&batch?])?);
    }
    results.push(weight.as_detached_tensor());
    Ok(results)
}

fn all_reduce() -> accel::Result<Vec<Tensor>> {
    let rank = |world: Communicator| {
        let own = accel::with_device(world.device(), || accel::full(world.rank() as f32 + 1.0, 4))?;
        let sum = world.all_reduce(&own, Reduction::Sum)?;
        world.barrier().map(|()| sum)
    };
    let ranks: Vec<_> = Communicator::for_devices([0, 1])?
        .into_iter()
        .map(|world| thread::spawn(move || rank(world)))
        .collect();
    let outcomes: Vec<_> = ranks.into_iter().map(|rank| rank.join().unwrap()).collect();
    outcomes.into_iter().collect()
}

/// The first run meets the fault. The second shows what it left behind.
fn faulty_then_clean() -> Result<()> {
    let describe = |outcome: accel::Result<u64>| match outcome {
        Ok(digest) => digest.to_string(),
        Err(Error::Unavailable(reason)) => format!("unavailable: {reason}"),
        Err(error) => format!("error: {error}"),
    };
    println!("\nfirst {}", describe(workload()));
    sim::fail("");
    // A destructor that failed leaves its error for the next call.
    let _ = (cuda::synchronize_device(0), cuda::synchronize_device(1));
    println!("second {}", describe(workload()));
    println!("held {}", sim::count("device_bytes_allocated"));
    Ok(())
}

fn line<'a>(output: &'a str, label: &str) -> &'a str {
    output
        .lines()
        .find_map(|line| line.strip_prefix(label))
        .unwrap()
        .trim()
}

/// A rule for `GPUSIM_FAIL` for each call to fail, given how often each function was called.
fn rules(calls: BTreeMap<String, u64>) -> Vec<String> {
    let codes = [
        ("cublasLt", 14),
        ("cublas", 0),
        ("curand", 0),
        ("cu", 999),
        ("nvml", 999),
        ("nccl", 3),
    ];
    let mut rules = Vec::new();
    for (function, count) in calls {
        // cuBLAS and cuRAND are candle's own business.
        let Some((_, code @ 1..)) = codes
            .iter()
            .find(|(prefix, _)| function.starts_with(prefix))
        else {
            continue;
        };
        let chosen: BTreeSet<_> = match std::env::var_os("FULL_DRILLS") {
            Some(_) => (1..=count).collect(),
            None => [1, count].into(),
        };
        rules.extend(
            chosen
                .iter()
                .map(|call| format!("{function}:{code}@{call}")),
        );
    }
    rules
}

#[needs(gpusim, gpu)]
#[test]
fn each_failed_call_gives_an_error_or_the_right_result() -> Result<()> {
    let counts = tempfile::NamedTempFile::new()?;
    let counted = Process::simulated()
        .env("GPUSIM_COUNTS", counts.path())
        .run(|| Ok(workload().map(drop)?));
    let clean = Process::simulated().run(faulty_then_clean);
    let mut all_rules = Vec::new();
    if counted.is_some() {
        let report: serde_json::Value = serde_json::from_reader(counts.reopen()?)?;
        all_rules = rules(serde_json::from_value(report["calls"].clone())?);
        let covers = |name| all_rules.iter().any(|rule| rule.starts_with(name));
        assert!(
            ["cuLaunchKernel", "ncclAllReduce", "nvmlInit"]
                .into_iter()
                .all(covers)
        );
        assert_eq!(
            covers("cublasLtMatmul"),
            platform::current().has_capability(89, 0)
        );
    }
    let outputs = Process::simulated().may_complain().run_for_each(
        "GPUSIM_FAIL",
        &all_rules,
        faulty_then_clean,
    );
    let Some(clean) = clean else { return Ok(()) };

    let mut wrong = Vec::new();
    for (rule, output) in all_rules.iter().zip(&outputs) {
        let [first, second, held] = ["first", "second", "held"].map(|label| line(output, label));
        let right = line(&clean, "first");
        // Availability is decided once, and a capture that cannot be ended holds its stream.
        let lasting = second.starts_with("unavailable") || rule.starts_with("cuStreamEndCapture");
        let could_not_free = rule.starts_with("cuMemFree");
        let verdicts = [
            (first == right || first.contains(": "), "a wrong result"),
            (!output.contains("panicked"), "a panic"),
            (second == right || lasting || could_not_free, "no recovery"),
            (
                held == line(&clean, "held") || lasting || could_not_free,
                "a leak",
            ),
        ];
        wrong.extend(
            verdicts
                .iter()
                .filter(|(fine, _)| !fine)
                .map(|(_, verdict)| format!("{rule}: {verdict}\n{output}")),
        );
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    Ok(())
}

#[needs(gpusim, gpu)]
#[test]
fn after_a_kernel_fault_every_error_says_to_restart() {
    Process::simulated().may_complain().run(|| {
        workload()?;
        let _scope = accel::set_device(0)?;
        let x = accel::ones(4, DType::F32)?;
        sim::fail("cuLaunchKernel:700@1");
        let errors = [
            accel::rand(4, DType::F32).map(drop).map_err(Error::from),
            accel::zeros(4, DType::F32).map(drop).map_err(Error::from),
            x.exp().map(drop).map_err(Error::from),
            x.clone().transfer(&Device::Cpu, false),
            Timer::start(0).map(drop),
            cuda::synchronize(),
            cuda::empty_cache(),
        ];
        errors
            .into_iter()
            .for_each(|error| assert_fails(error, &["ILLEGAL_ADDRESS", "must restart"]));
        Ok(())
    });
}
