//! This very test binary, on machines that lack one thing or another.
#![cfg(all(feature = "cuda", target_os = "linux"))]

use std::path::{Path, PathBuf};
use std::{env, fs};

use candle_accelerator::{self as accel, Error, Unavailable, cuda, platform};
use candle_core::{DType, Device, Tensor};

use crate::platform::machine;
use crate::support::{Process, Result, assert_fails, cannot_run, sim, values};

/// Part of the file name of every library that a machine may lack.
const LIBRARIES: [&str; 7] = [
    "libcuda.",
    "libnvidia-ml.",
    "libcublas.",
    "libcublasLt.",
    "libcurand.",
    "libcudart.",
    "libnvrtc.",
];

/// A simulated machine without these libraries. Empty files take their names, so that copies
/// which the system may have are out of reach too.
fn lacking(name: &str, missing: &[&str]) -> Process {
    if option_env!("BUILD_LAZY_LIBRARIES").is_none() {
        cannot_run("needs lazy linking");
    }
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let mut path: Vec<PathBuf> =
        env::split_paths(&env::var_os("LD_LIBRARY_PATH").unwrap_or_default()).collect();
    if sim::is_running() && path.first() != Some(&folder) {
        fs::create_dir_all(&folder).unwrap();
        for file in path.iter().flat_map(fs::read_dir).flatten().flatten() {
            let name = file.file_name().to_string_lossy().into_owned();
            if missing.iter().any(|start| name.starts_with(start)) {
                fs::write(folder.join(name), "").unwrap();
            }
        }
        path.insert(0, folder);
    }
    Process::simulated().env("LD_LIBRARY_PATH", env::join_paths(path).unwrap())
}

/// Checks that the program says why it has no GPU, and carries on with the CPU.
fn falls_back(process: Process, is_reason: fn(&Unavailable) -> bool, words: &[&str]) {
    let printed = process.run(|| {
        let Err(Error::Unavailable(reason)) = cuda::availability() else {
            panic!("CUDA is available");
        };
        assert!(is_reason(&reason), "{reason:?}");
        assert_fails(accel::device("cuda:0"), words);
        assert_fails(cuda::properties(0), words);
        assert_eq!((cuda::is_available(), cuda::device_count()), (false, 0));
        assert!(cuda::version().is_some());
        cuda::empty_cache()?;
        let report = accel::doctor().to_string();
        let mut expected = words.iter().chain(&["cpu, because CUDA is not available"]);
        assert!(expected.all(|word| report.contains(word)), "{report}");

        let _scope = accel::set_device(accel::detect_default_device()?)?;
        let x = accel::ones((2, 2), DType::F32)?;
        assert!(x.device().is_cpu());
        assert_eq!(values(&x.matmul(&x)?), [2.0; 4]);
        Ok(())
    });
    assert!(!printed.unwrap_or_default().contains("panicked"));
}

#[needs(gpusim, gpu)]
#[test]
fn with_no_libraries() {
    let process = lacking("no-libraries", &LIBRARIES);
    let is_reason = |reason: &_| matches!(reason, Unavailable::NoDriver { .. });
    falls_back(
        process,
        is_reason,
        &["libcuda.so.1", "install NVIDIA's driver"],
    );
}

#[needs(gpusim, gpu)]
#[test]
fn with_a_driver_but_no_toolkit() {
    let process = lacking("no-toolkit", &LIBRARIES[2..]);
    let is_reason = |reason: &_| matches!(reason, Unavailable::MissingLibraries { .. });
    falls_back(
        process,
        is_reason,
        &["libcublas.so.", "libcurand.so.", "LD_LIBRARY_PATH"],
    );
}

#[needs(gpusim, gpu)]
#[test]
fn with_a_stub_driver() {
    for nvml in ["0", "1"] {
        let process = Process::simulated()
            .env("GPUSIM_DRIVER", "0")
            .env("GPUSIM_NVML", nvml);
        falls_back(
            process,
            |reason| *reason == Unavailable::StubDriver,
            &["`stubs` folder"],
        );
    }
}

#[needs(gpusim, gpu)]
#[test]
fn with_no_gpus() {
    let process = Process::simulated().env("GPUSIM_GPUS", "0").may_complain();
    falls_back(
        process,
        |reason| *reason == Unavailable::NoGpu,
        &["no GPU", "nvidia-smi"],
    );
}

#[needs(gpusim, gpu)]
#[test]
fn with_every_gpu_hidden() {
    for (name, value) in [("CUDA_VISIBLE_DEVICES", ""), ("CUDA_DEVICE_ORDER", "pci")] {
        let process = Process::simulated().env(name, value).may_complain();
        let is_reason = |reason: &_| matches!(reason, Unavailable::Hidden { .. });
        falls_back(process, is_reason, &[&format!("{name}={value:?}")]);
    }
}

#[needs(gpusim, gpu)]
#[test]
fn with_a_driver_that_will_not_start() {
    let process = Process::simulated()
        .env("GPUSIM_FAIL", "cuInit:803")
        .may_complain();
    let is_reason = |reason: &_| matches!(reason, Unavailable::DriverFailed { code: 803, .. });
    falls_back(process, is_reason, &["SYSTEM_DRIVER_MISMATCH", "reboot"]);
}

#[test]
fn with_gpus_that_cannot_run_the_target() {
    let target = env!("BUILD_TARGET");
    if target == "75" {
        cannot_run("needs a GPU older than the target");
    }
    let built_for = format!("built for {}.{}", &target[..1], &target[1..2]);
    let words = ["capability 7.5", &built_for, "CUDA_COMPUTE_CAP=75"];
    let is_reason = |reason: &_| matches!(reason, Unavailable::WrongTarget { .. });
    falls_back(machine("t4,t4"), is_reason, &words);

    machine("t4,h100")
        .env("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
        .run(|| {
            assert_eq!(cuda::device_count(), 2);
            assert_fails(accel::device(0), &words);
            assert_eq!(cuda::properties(0)?.name, "Tesla T4");
            assert!(platform::current().warnings()[0].contains("cuda:0 (7.5)"));
            assert_eq!(
                values(&accel::with_device(1, || accel::ones(2, DType::F32))?),
                [1.0; 2]
            );
            assert_eq!(sim::count("contexts_created"), 1);
            Ok(())
        });
}

#[needs(gpu)]
#[test]
fn a_stock_handle_works_before_any_call_of_ours() {
    Process::with_gpus(1).run(|| {
        let x = Tensor::new(&[[1f32, 2.], [3., 4.]], &Device::new_cuda(0)?)?;
        assert_eq!(values(&x.matmul(&x)?), [7., 10., 15., 22.]);
        // SAFETY: the harness's other thread only waits, and the driver has read its variables.
        unsafe { env::set_var("CUDA_VISIBLE_DEVICES", "") };
        assert!(
            platform::current().device_count() > 0,
            "it is too late to hide GPUs"
        );
        Ok(())
    });
}

/// Each kind of stub gives a value that is valid for its type.
#[needs(gpusim, gpu)]
#[test]
fn calls_into_a_missing_library_fail_cleanly() {
    use cudarc::{cublas, cublaslt, curand, driver, nvrtc};

    let process = lacking("no-libraries-for-cudarc", &LIBRARIES);
    process.run(|| {
        assert_fails(Device::new_cuda(0), &["CUDA_ERROR_STUB_LIBRARY"]);
        assert_fails(driver::result::init(), &["CUDA_ERROR_STUB_LIBRARY"]);
        assert_fails(cublas::result::create_handle(), &["NOT_INITIALIZED"]);
        assert_fails(cublaslt::result::create_handle(), &["NOT_INITIALIZED"]);
        assert_fails(curand::result::create_generator(), &["NOT_INITIALIZED"]);
        assert_fails(nvrtc::compile_ptx(""), &["INTERNAL_ERROR"]);
        let status = cublas::sys::cublasStatus_t::CUBLAS_STATUS_SUCCESS;
        // SAFETY: neither takes a pointer, and the name is a static string.
        unsafe {
            assert_eq!(cublaslt::sys::cublasLtGetVersion(), 0);
            assert!(!std::ffi::CStr::from_ptr(cublas::sys::cublasGetStatusName(status)).is_empty());
        }
        Ok(())
    });
}

/// Runs `body` in a forked child, which must neither fail nor hang.
fn in_a_fork(body: impl FnOnce() -> Result<()>) {
    // SAFETY: glibc keeps the allocator usable in the child, which leaves through `_exit`.
    unsafe {
        let child = libc::fork();
        assert!(child >= 0);
        if child == 0 {
            libc::alarm(300);
            let outcome =
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| body().unwrap()));
            libc::_exit(outcome.is_err().into());
        }
        let mut status = -1;
        libc::waitpid(child, &mut status, 0);
        assert_eq!(status, 0, "the forked child failed or hung");
    }
}

#[needs(gpu)]
#[test]
fn a_fork_after_the_driver_started_is_an_error() {
    Process::with_gpus(1).run(|| {
        let device = accel::device(0)?;
        in_a_fork(|| {
            assert!(!cuda::is_available());
            assert_fails(cuda::availability(), &["forked"]);
            assert_fails(accel::device(0), &["forked"]);
            assert_fails(cuda::memory_stats(0), &["forked"]);
            assert_fails(
                accel::with_device(&device, || accel::ones(2, DType::F32)),
                &["forked"],
            );
            assert_eq!(values(&accel::ones(2, DType::F32)?), [1.0; 2]);
            Ok(())
        });
        assert_eq!(values(&Tensor::zeros(2, DType::F32, &device)?), [0.0; 2]);
        Ok(())
    });
    Process::with_gpus(1).may_complain().run(|| {
        let _stock = Device::new_cuda(0)?;
        in_a_fork(|| {
            assert_fails(accel::device(0), &["forked"]);
            Ok(())
        });
        Ok(())
    });
}

#[test]
fn a_fork_after_counting_gpus_can_use_them() {
    machine("h100,h100").run(|| {
        assert_eq!(platform::current().device_count(), 2);
        in_a_fork(|| {
            assert_eq!(
                values(&accel::with_device(1, || accel::zeros(2, DType::F32))?),
                [0.0; 2]
            );
            Ok(())
        });
        Ok(())
    });
}
