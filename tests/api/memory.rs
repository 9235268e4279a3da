//! The pool: statistics, the cache, limits and running out.

use std::thread;

use candle_accelerator::cuda::{self, MemoryStats};
use candle_accelerator::{self as accel, Error};
use candle_core::{DType, Device, Tensor};

use crate::support::*;

const MIB: usize = 1 << 20;

fn bytes(count: usize) -> candle_core::Result<Tensor> {
    accel::with_device(0, || accel::zeros(count, DType::U8))
}

#[test]
fn empty_cache_succeeds_without_a_gpu() {
    Process::new()
        .env("CUDA_VISIBLE_DEVICES", "")
        .may_complain()
        .run(|| {
            assert!(cuda::empty_cache().is_ok());
            assert!(matches!(cuda::memory_stats(0), Err(Error::Unavailable(_))));
            Ok(())
        });
}

#[needs(gpusim, gpu)]
#[test]
fn asking_opens_no_gpu() {
    Process::simulated().run(|| {
        cuda::empty_cache()?;
        cuda::synchronize()?;
        cuda::reset_peak_memory_stats(0)?;
        assert_eq!(cuda::memory_stats(0)?, MemoryStats::default());
        assert_eq!(sim::count("contexts_created"), 0);

        accel::with_device(1, || accel::zeros(8, DType::F32))?;
        cuda::empty_cache()?;
        assert_eq!(sim::count("contexts_created"), 1);
        Ok(())
    });
}

#[needs(gpu)]
#[test]
fn statistics_follow_stock_tensors() {
    Process::with_gpus(1).run(|| {
        let tensor = Tensor::zeros(64 * MIB, DType::U8, &accel::device(0)?)?;
        assert_eq!(cuda::memory_stats(0)?.allocated, 64 * MIB);
        drop(tensor);
        cuda::synchronize()?;
        let cached = cuda::memory_stats(0)?;
        assert_eq!((cached.allocated, cached.peak_allocated), (0, 64 * MIB));
        assert!(cached.reserved >= 64 * MIB);
        assert!(
            cached
                .to_string()
                .starts_with("allocated 0.00 MiB (peak 64.00 MiB), reserved ")
        );

        cuda::empty_cache()?;
        cuda::reset_peak_memory_stats(0)?;
        assert_eq!(cuda::memory_stats(0)?, MemoryStats::default());
        Ok(())
    });
}

#[needs(gpu)]
#[test]
fn statistics_see_a_gpu_that_only_a_stock_handle_opened() {
    Process::with_gpus(1).run(|| {
        let _tensor = Tensor::zeros(MIB, DType::U8, &Device::new_cuda(0)?)?;
        assert_eq!(cuda::memory_stats(0)?.allocated, MIB);
        Ok(cuda::empty_cache()?)
    });
}

#[needs(gpu)]
#[test]
fn memory_dropped_on_another_thread_returns_to_the_driver() {
    Process::with_gpus(1).run(|| {
        let live = accel::with_device(0, || accel::full(5u32, 1000))?;
        let before = cuda::memory_stats(0)?.reserved;
        let large = bytes(256 * MIB)?;
        thread::spawn(move || drop(large)).join().unwrap();
        thread::spawn(cuda::empty_cache).join().unwrap()?;
        assert_eq!(cuda::memory_stats(0)?.reserved, before);
        assert_eq!(live.to_vec1::<u32>()?, [5; 1000]);
        Ok(())
    });
}

#[needs(gpusim, gpu)]
#[test]
fn a_warm_pool_reserves_nothing_more() {
    Process::simulated().run(|| {
        let cycle = || (drop(bytes(64 * MIB)?), Ok(cuda::synchronize()?)).1;
        cycle()?;
        let counts = sim::counted(["physical_reservations", "physical_releases"], || {
            (0..5).try_for_each(|_| cycle())
        });
        assert_eq!(counts, [0, 0]);
        Ok(())
    });
}

#[needs(gpu)]
#[test]
fn running_out_is_typed_and_recoverable() {
    Process::with_gpus(1).may_complain().run(|| {
        let _live = bytes(32 * MIB)?;
        let error = Error::from(bytes(1 << 40).unwrap_err());
        assert!(matches!(error, Error::OutOfMemory { requested, .. } if requested == 1 << 40));
        assert!(error.is_out_of_memory());
        let words = [
            "cuda:0",
            "1024.00 GiB",
            "32.00 MiB allocated",
            "reserved",
            "free",
        ];
        assert_fails(Err::<(), _>(error), &words);

        let stock = Tensor::zeros(1 << 40, DType::U8, &accel::device(0)?).unwrap_err();
        assert!(Error::from(stock).is_out_of_memory());
        assert_eq!(bytes(MIB)?.dims(), [MIB]);
        Ok(())
    });
}

#[needs(gpusim, gpu)]
#[test]
fn a_failed_allocation_trims_and_tries_again() {
    Process::simulated().may_complain().run(|| {
        drop(bytes(128 * MIB)?);
        sim::fail("cuMemAllocAsync:2@1");
        let _small = bytes(MIB)?;
        assert!(cuda::memory_stats(0)?.reserved < 128 * MIB);
        Ok(())
    });
}

#[needs(gpu)]
#[test]
fn a_limit_holds_for_stock_tensors_and_can_be_lifted() {
    Process::with_gpus(1).may_complain().run(|| {
        cuda::set_memory_limit(0, 150 * MIB)?;
        assert_eq!(cuda::memory_stats(0)?.limit, Some(128 * MIB));
        let stock = Tensor::zeros(151 * MIB, DType::U8, &accel::device(0)?).unwrap_err();
        assert!(Error::from(stock).is_out_of_memory());
        assert_fails(bytes(151 * MIB), &["128.00 MiB allowed by the limit"]);

        let live = bytes(100 * MIB)?;
        assert_fails(cuda::set_memory_limit(0, 512 * MIB), &["still hold"]);
        drop(live);
        assert_fails(cuda::set_memory_limit(0, 0), &["0 bytes", "32.00 MiB"]);
        for limit in [512 * MIB, usize::MAX] {
            cuda::set_memory_limit(0, limit)?;
            drop(bytes(256 * MIB)?);
        }
        assert_eq!(cuda::memory_stats(0)?.limit, None);
        Ok(())
    });
}

#[needs(gpusim, gpu)]
#[test]
fn a_gpu_without_pools_works_and_says_what_it_lacks() {
    Process::simulated().env("GPUSIM_POOLS", "0").run(|| {
        assert_eq!(bytes(0)?.dims(), [0]);
        assert_eq!(bytes(3)?.to_vec1::<u8>()?, [0; 3]);
        assert_fails(cuda::memory_stats(0), &["no memory pools", "no statistics"]);
        assert_fails(cuda::set_memory_limit(0, 64 * MIB), &["no memory pools"]);
        Ok(cuda::empty_cache()?)
    });
}
