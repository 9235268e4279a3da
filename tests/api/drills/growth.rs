//! Ten times the input costs about ten times as much, and a claimed size costs nothing.

use candle_accelerator::fp8::{Checkpoint, Format, MxScale, Quantizer, Scaling};
use candle_accelerator::nn::{self, AdamW, AttentionOptions, Fp8Checkpoint, TrainingState};
use candle_accelerator::random::{Generator, TorchGenerator};
use candle_accelerator::{self as accel, SupportsDeviceTransfer, cuda};
use candle_core::{DType, Device, Tensor, Var};
use candle_nn::Optimizer;

use crate::support::*;

type Op = fn(&Tensor) -> Result<Tensor>;

fn emulate(scaling: Scaling, x: &Tensor) -> Result<Tensor> {
    Ok(Quantizer::new(Format::E4M3).scaling(scaling).emulate(x)?)
}

/// Each takes rows of 64 values, and has work in proportion to them.
const OPS: [(&str, Op); 12] = [
    ("randn", |x| {
        Ok(Generator::new(0).randn(x.shape(), x.dtype(), x.device())?)
    }),
    ("randperm", |x| {
        Ok(Generator::new(0).randperm(x.elem_count(), DType::U32, x.device())?)
    }),
    ("torch randn", |x| {
        Ok(TorchGenerator::new(0).randn(x.shape(), x.dtype(), x.device())?)
    }),
    ("multinomial", |x| {
        Ok(Generator::new(0).multinomial(&x.flatten_all()?, 8, true)?)
    }),
    ("dropout", |x| Ok(nn::dropout(x, 0.5)?)),
    ("tensor scaling", |x| emulate(Scaling::Tensor, x)),
    ("strided rows", |x| emulate(Scaling::Row, &x.t()?)),
    ("tiles", |x| {
        emulate(Scaling::Block { rows: 128, cols: 1 }, x)
    }),
    ("mx", |x| emulate(Scaling::Mx(MxScale::Floor), x)),
    ("attention", |x| {
        let keys = x.unsqueeze(0)?.unsqueeze(0)?;
        Ok(nn::attention(
            &keys.narrow(2, 0, 4)?,
            &keys,
            &keys,
            &AttentionOptions::new(),
        )?)
    }),
    ("adamw", |x| {
        let weight = Var::from_tensor(x)?;
        AdamW::new_lr(vec![weight.clone()], 0.1)?.backward_step(&weight)?;
        Ok(weight.into_inner())
    }),
    ("download", |x| {
        let mut view = x.t()?;
        view.transfer(&Device::Cpu, false)?;
        Ok(view)
    }),
];

fn check_growth(
    device: &Device,
    what: &str,
    most: f64,
    cost: impl Fn(&dyn Fn()) -> f64,
) -> Result<()> {
    for (name, op) in OPS {
        let [small, large] = [256, 2560].map(|rows| {
            let x = Generator::new(0)
                .rand((rows, 64), DType::F32, device)
                .unwrap();
            cost(&|| drop(op(&x).unwrap()))
        });
        assert!(
            large <= most * small,
            "{what} of {name}: {small}, then {large}"
        );
    }
    Ok(())
}

/// A processor time, so that other processes do not count, and the least of several.
#[cfg(unix)]
fn seconds(work: &dyn Fn()) -> f64 {
    let now = || {
        let mut time = libc::timespec {
            tv_sec: 0,
            tv_nsec: 0,
        };
        // SAFETY: the result is a live local.
        unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
        time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
    };
    let once = |_| (-now(), work(), now());
    (0..7)
        .map(once)
        .map(|(start, (), end)| start + end)
        .fold(f64::MAX, f64::min)
}

#[test]
#[cfg(unix)]
fn on_the_cpu_time_and_memory_follow_the_work() {
    Process::new().env("RAYON_NUM_THREADS", "1").run(|| {
        check_growth(&Device::Cpu, "bytes", 12.0, |work| {
            allocations::during(work) as f64
        })?;
        // Caches and page faults need room. Quadratic growth would give 100.
        check_growth(&Device::Cpu, "seconds", 60.0, seconds)
    });
}

#[needs(gpu)]
#[test]
fn on_a_gpu_memory_follows_the_work() {
    Process::with_gpus(1).run(|| {
        check_growth(&accel::device(0)?, "peak bytes", 12.0, |work| {
            cuda::reset_peak_memory_stats(0).unwrap();
            work();
            cuda::memory_stats(0).unwrap().peak_allocated as f64
        })
    });
}

#[test]
#[cfg(target_os = "linux")]
fn files_that_claim_a_huge_size_are_refused_under_a_memory_cap() {
    Process::new().run(|| {
        let cap = libc::rlimit {
            rlim_cur: 256 << 20,
            rlim_max: 256 << 20,
        };
        // SAFETY: the limit is a live local, and this process ends with the test.
        assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_DATA, &cap) }, 0);
        let with_header = |len: u64, text: &str| [&len.to_le_bytes(), text.as_bytes()].concat();
        let terabyte =
            r#"{"w":{"dtype":"U8","shape":[1099511627776],"data_offsets":[0,1099511627776]}}"#;
        let file = tempfile::Builder::new().suffix(".safetensors").tempfile()?;
        for bytes in [
            with_header(u64::MAX, "{}"),
            with_header(99_000_000, "{}"),
            with_header(terabyte.len() as u64, terabyte),
        ] {
            std::fs::write(&file, bytes)?;
            let allocated = allocations::during(|| {
                assert_fails(Checkpoint::open(&file), &["invalid checkpoint"]);
                assert_fails(Fp8Checkpoint::open(&file), &["invalid checkpoint"]);
                assert_fails(TrainingState::load(&file), &["invalid checkpoint"]);
            });
            assert!(allocated < 1 << 20, "{allocated} bytes");
        }
        Ok(())
    });
}
