//! Handles, scopes, the current GPU and the default device.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;
use std::thread;

use candle_accelerator::{self as accel, DeviceContext, Error, StandardDeviceContext, cuda};
use candle_core::{DType, Device, DeviceLocation, Tensor};

use crate::support::*;

on_each_device!(
    a_scope_places_constructors,
    a_new_thread_starts_on_the_cpu,
    errors_and_panics_restore_the_outer_device,
    the_innermost_live_guard_decides,
    another_thread_reads_finished_values,
    the_standard_context_uses_real_scopes,
);

fn is_current(device: &Device) -> bool {
    accel::current_device().same_device(device)
}

fn a_scope_places_constructors(device: &Device) -> Result<()> {
    let ones = accel::with_device(device, || accel::ones(2, DType::F32))?;
    assert!(ones.device().same_device(device));
    assert!(accel::current_device().is_cpu());
    Ok(())
}

fn a_new_thread_starts_on_the_cpu(device: &Device) -> Result<()> {
    let _scope = accel::set_device(device)?;
    assert!(
        thread::spawn(accel::current_device)
            .join()
            .unwrap()
            .is_cpu()
    );
    Ok(())
}

fn errors_and_panics_restore_the_outer_device(device: &Device) -> Result<()> {
    let _scope = accel::set_device(device)?;
    assert_fails(
        accel::with_device::<()>("cpu", || candle_core::bail!("inner")),
        &["inner"],
    );
    assert!(is_current(device));
    let panicking = || accel::with_device::<()>("cpu", || panic!("on purpose"));
    assert!(catch_unwind(AssertUnwindSafe(panicking)).is_err());
    assert!(is_current(device));
    Ok(())
}

fn the_innermost_live_guard_decides(device: &Device) -> Result<()> {
    let outer = accel::set_device(device)?;
    let middle = accel::set_device("cpu")?;
    let inner = accel::set_device(device)?;
    drop(outer);
    assert!(is_current(device));
    drop(inner);
    assert!(accel::current_device().is_cpu());
    let last = accel::set_device(device)?;
    drop((middle, accel::DeviceGuard::default()));
    assert!(is_current(device));
    drop(last);
    assert!(accel::current_device().is_cpu());
    Ok(())
}

fn another_thread_reads_finished_values(device: &Device) -> Result<()> {
    let device = device.clone();
    let write = move || accel::with_device(device, || accel::ones(1 << 16, DType::F32)? * 3.0);
    let written = thread::spawn(write).join().unwrap()?;
    let sum = thread::spawn(move || written.sum_all()?.to_scalar::<f32>())
        .join()
        .unwrap()?;
    assert_eq!(sum, 3.0 * 65536.0);
    Ok(())
}

fn the_standard_context_uses_real_scopes(device: &Device) -> Result<()> {
    let context: &dyn DeviceContext = &StandardDeviceContext;
    let _scope = context.set_device(device)?;
    assert!(context.current_device().same_device(device) && is_current(device));
    Ok(())
}

#[needs(gpu)]
#[test]
fn threads_that_open_a_gpu_at_once_share_one_handle() {
    Process::with_gpus(1).run(|| {
        let barrier = Barrier::new(8);
        let open = || (barrier.wait(), accel::device("cuda:0").unwrap()).1;
        let handles = thread::scope(|scope| {
            [(); 8]
                .map(|()| scope.spawn(open))
                .map(|t| t.join().unwrap())
        });
        assert!(handles.iter().all(|handle| handle.same_device(&handles[0])));
        Ok(())
    });
}

#[needs(two_gpus)]
#[test]
fn every_form_names_the_same_handle() -> Result<()> {
    let [_, gpu] = gpus();
    let handles = [
        accel::device(" CUDA:1 ")?,
        accel::device(String::from("cuda:1"))?,
        accel::device(1usize)?,
        accel::device(1u32)?,
        accel::device(1i32)?,
        accel::device(1i64)?,
        accel::device(DeviceLocation::Cuda { gpu_id: 1 })?,
        accel::device(&gpu)?,
    ];
    assert!(handles.iter().all(|handle| handle.same_device(&gpu)));
    Ok(())
}

#[needs(gpu)]
#[test]
fn a_stock_handle_is_used_as_it_is() {
    Process::with_gpus(1).run(|| {
        let stock = Device::new_cuda(0)?;
        let full = accel::with_device(&stock, || accel::full(2f32, 3))?;
        assert!(full.device().same_device(&stock) && !stock.same_device(&accel::device(0)?));
        assert_eq!(
            full.add(&Tensor::ones(3, DType::F32, &stock)?)?
                .to_vec1::<f32>()?,
            [3.0; 3]
        );
        Ok(())
    });
}

#[needs(gpusim, gpu)]
#[test]
fn bad_devices_are_shown() {
    for spec in ["cuda:-1", "cuda:", "tpu"] {
        assert_fails(accel::device(spec), &[spec]);
    }
    assert_fails(accel::device(-1), &["-1", "negative"]);
    assert_fails(cuda::set_device("cpu"), &["cpu", "expected a CUDA device"]);
    assert_fails(cuda::synchronize_device("cpu"), &["cpu"]);
    assert!(cuda::set_device(-1).is_ok());
    Process::simulated().env("GPUSIM_GPUS", "4").run(|| {
        assert_fails(accel::device("cuda:4"), &["cuda:4"]);
        assert_fails(cuda::memory_stats(4), &["cuda:4"]);
        Ok(())
    });
}

#[needs(gpusim, gpu)]
#[test]
fn the_current_gpu_follows_the_rank_then_scopes_and_selections() {
    Process::simulated()
        .env("GPUSIM_GPUS", "4")
        .env("LOCAL_RANK", "2")
        .run(|| {
            assert_eq!(cuda::current_device()?, 2);
            assert_eq!(
                accel::detect_default_device()?.location(),
                DeviceLocation::Cuda { gpu_id: 2 }
            );
            cuda::set_device(3)?;
            assert!(accel::current_device().is_cpu());
            accel::with_device("cuda:1", || {
                assert_eq!(cuda::current_device()?, 1);
                accel::with_device("cpu", || Ok(cuda::set_device("cuda:0")?))?;
                cuda::set_device(-1)?;
                assert_eq!(cuda::current_device()?, 0);
                assert!(is_current(&accel::device(1)?));
                Ok(())
            })?;
            assert!(accel::device("cuda")?.same_device(&accel::device(3)?));
            assert_eq!(thread::spawn(cuda::current_device).join().unwrap()?, 2);
            assert_eq!(
                sim::count("contexts_created"),
                3,
                "GPU 0 was selected, but never used"
            );
            Ok(())
        });
}

#[needs(gpusim, gpu)]
#[test]
fn a_scope_opens_only_its_gpu_and_then_makes_no_driver_call() {
    Process::simulated().run(|| {
        drop(accel::set_device("cuda:1")?);
        assert_eq!(sim::count("contexts_created"), 1);
        let calls = [
            "cuInit",
            "cuDeviceGetCount",
            "cuDeviceGet",
            "cuCtxGetCurrent",
            "cuDeviceGetAttribute",
        ];
        let made = sim::counted(calls, || {
            let _scope = accel::set_device("cuda:1")?;
            assert!(accel::current_device().is_cuda() && cuda::current_device()? == 1);
            Ok(())
        });
        assert_eq!(made, [0; 5]);
        Ok(())
    });
}

#[needs(gpu)]
#[test]
fn detection_reads_the_real_environment() {
    Process::new().env("CANDLE_DEVICE", "cuda:999").run(|| {
        let error = accel::detect_default_device().unwrap_err();
        assert!(
            matches!(error, Error::EnvironmentVariable { name, .. } if name == "CANDLE_DEVICE")
        );
        Ok(())
    });
    Process::with_gpus(1)
        .env("LOCAL_RANK", "999")
        .env("CUDA_VISIBLE_DEVICES", "0,1")
        .run(|| {
            let error = accel::detect_default_device().unwrap_err();
            assert!(
                matches!(error, Error::LocalRankOutOfRange { rank: 999, .. }),
                "{error}"
            );
            Ok(())
        });
}

#[needs(gpu)]
#[test]
fn typed_tensors_follow_a_scopes_stock_handle() {
    Process::with_gpus(1).run(|| {
        let stock = Device::new_cuda(0)?;
        let _scope = accel::set_device(&stock)?;
        let typed = cuda::FloatTensor::ones(99)?;
        assert!(typed.device().same_device(&stock));
        assert_eq!(
            values(&typed.add(&accel::ones(99, DType::F32)?)?),
            [2.0; 99]
        );
        Ok(())
    });
}
