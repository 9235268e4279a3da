//! Constructors, the backend, and errors across candle's type.

use candle_accelerator::cuda::{self, CudaBackend};
use candle_accelerator::random::{self, Generator};
use candle_accelerator::{self as accel, Error};
use candle_core::backend::BackendDevice;
use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, DType, Device, Shape, Storage, Tensor};

use crate::support::*;

on_each_device!(
    zeros_and_ones_serve_every_dtype,
    full_keeps_every_bit,
    arange_counts_up_to_its_end,
    tensor_takes_nested_data,
    sizes_that_overflow_are_errors,
);

fn zeros_and_ones_serve_every_dtype(device: &Device) -> Result<()> {
    let _scope = accel::set_device(device)?;
    for dtype in DTYPES {
        for len in [0, 1, 37, 4099] {
            for (tensor, value) in [
                (accel::zeros(len, dtype)?, 0.0),
                (accel::ones(len, dtype)?, 1.0),
            ] {
                assert!(tensor.device().same_device(device) && tensor.dtype() == dtype);
                assert_eq!(values(&tensor), vec![value; len]);
            }
        }
    }
    assert_fails(accel::zeros(2, DType::F4), &["zeros", "F4"]);
    Ok(())
}

fn full_keeps_every_bit(device: &Device) -> Result<()> {
    let _scope = accel::set_device(device)?;
    assert_eq!(
        accel::full(i64::MAX - 1, 5)?.to_vec1::<i64>()?,
        [i64::MAX - 1; 5]
    );
    assert_eq!(accel::full(-258i16, 11)?.to_vec1::<i16>()?, [-258; 11]);
    assert_eq!(
        accel::full(-0f32, ())?.to_scalar::<f32>()?.to_bits(),
        1 << 31
    );
    Ok(())
}

fn arange_counts_up_to_its_end(device: &Device) -> Result<()> {
    let _scope = accel::set_device(device)?;
    assert_eq!(
        accel::arange(0.5f32, 3.0)?.to_vec1::<f32>()?,
        [0.5, 1.5, 2.5]
    );
    assert_eq!(accel::arange(253u8, 255)?.to_vec1::<u8>()?, [253, 254]);
    assert_eq!(
        accel::arange(i64::MAX - 2, i64::MAX)?.to_vec1::<i64>()?,
        [i64::MAX - 2, i64::MAX - 1]
    );
    assert!(
        accel::arange(-30_000i16, 30_000)?
            .to_vec1::<i16>()?
            .into_iter()
            .eq(-30_000..30_000)
    );
    assert_eq!(accel::arange(3u32, 1)?.dims(), [0]);
    // Adding one stops making progress here.
    assert_eq!(
        accel::arange(half::bf16::ZERO, half::bf16::from_f32(512.0))?.dims(),
        [512]
    );
    assert_fails(accel::arange(0f32, f32::INFINITY), &["finite", "inf"]);
    assert_fails(accel::arange(i64::MIN, i64::MAX), &["too large"]);
    Ok(())
}

fn tensor_takes_nested_data(device: &Device) -> Result<()> {
    let _scope = accel::set_device(device)?;
    let matrix = accel::tensor(&[[1u32, 2], [3, 4]])?;
    assert!(matrix.device().same_device(device));
    assert_eq!(matrix.to_vec2::<u32>()?, [[1, 2], [3, 4]]);
    assert!(accel::tensor(vec![vec![1f32], vec![1.0, 2.0]]).is_err());
    Ok(())
}

fn sizes_that_overflow_are_errors(device: &Device) -> Result<()> {
    let _scope = accel::set_device(device)?;
    for dims in [
        vec![1 << 62],
        vec![1 << 32, 1 << 32],
        vec![0, usize::MAX, 2],
    ] {
        for result in [
            accel::zeros(&*dims, DType::F32),
            accel::ones(&*dims, DType::F32),
        ] {
            assert!(matches!(
                result.map_err(Error::from),
                Err(Error::TooLarge { .. })
            ));
        }
    }
    Ok(())
}

#[test]
fn the_host_running_out_of_memory_is_an_error() {
    assert!(Error::from(accel::ones(1 << 60, DType::U8).unwrap_err()).is_out_of_memory());
}

#[test]
fn errors_survive_candles_wrappers() {
    let ours = candle_core::Error::from(accel::device("tpu").unwrap_err());
    let wrapped = ours.context("loading").with_path("model.safetensors").bt();
    let outer = candle_core::Context::context(Err::<(), _>(wrapped), "starting");
    let error = Error::from(outer.unwrap_err());
    assert!(matches!(error.root(), Error::InvalidDevice { input, .. } if input == "tpu"));
    let words = ["starting: model.safetensors: loading: invalid device"];
    assert_fails(Err::<(), _>(error), &words);
    let full = accel::ones(1 << 60, DType::U8)
        .unwrap_err()
        .context("loading");
    assert!(Error::from(full).is_out_of_memory());

    let candles = Tensor::new(1f32, &Device::Cpu)
        .unwrap()
        .dims2()
        .unwrap_err();
    let message = candles.to_string();
    assert_eq!(
        candle_core::Error::from(Error::from(candles)).to_string(),
        message
    );
}

#[test]
#[ignore = "fills 4 GiB"]
fn kernels_index_past_two_to_the_32() {
    Process::with_gpus(1).env("GPUSIM_MEMORY", "6G").run(|| {
        use accel::SupportsDeviceTransfer;
        let len = (1 << 32) + 21;
        let mut tail = accel::with_device(0, || accel::full(7u8, len))?.narrow(0, len - 64, 64)?;
        tail.transfer(&Device::Cpu, false)?;
        assert_eq!(tail.to_vec1::<u8>()?, [7; 64]);
        Ok(())
    });
}

#[needs(gpu)]
#[test]
fn the_backend_makes_plain_tensors_on_the_shared_handle() {
    Process::with_gpus(1).run(|| {
        let (backend, shape) = (CudaBackend::new(0)?, Shape::from(3));
        assert!(
            backend.device().same_device(&accel::device(0)?)
                && backend.same_device(&CudaBackend::new(0)?)
        );
        let tensor =
            |storage| Tensor::from_storage(Storage::Cuda(storage), 3, BackpropOp::none(), false);
        assert_eq!(
            values(&tensor(backend.zeros_impl(&shape, DType::I32)?)),
            [0.0; 3]
        );
        assert_eq!(
            values(&tensor(backend.storage_from_slice(&[1i16, 2, 3])?)),
            [1.0, 2.0, 3.0]
        );
        assert_eq!(
            values(&tensor(
                backend.storage_from_cpu_storage_owned(CpuStorage::U8(vec![4; 3]))?
            )),
            [4.0; 3]
        );
        // SAFETY: it is never read.
        let blank = unsafe { backend.alloc_uninit(&shape, DType::F16) }?;
        assert_eq!(tensor(blank).dtype(), DType::F16);

        backend.set_seed(5)?;
        assert_eq!(
            (backend.get_current_seed()?, random::initial_seed(0)?),
            (5, 5)
        );
        let mut twin = Generator::new(5);
        let uniform = tensor(backend.rand_uniform(&shape, DType::BF16, -1.0, 3.0)?);
        assert_same(
            &uniform,
            &twin.uniform(-1.0..3.0, 3, DType::BF16, &Device::Cpu)?,
        );
        let normal = tensor(backend.rand_normal(&shape, DType::F64, 2.0, 0.5)?);
        assert_same(
            &normal,
            &twin.normal(2.0, 0.5, 3, DType::F64, &Device::Cpu)?,
        );
        Ok(backend.synchronize()?)
    });
}

#[needs(two_gpus)]
#[test]
fn seeds_reach_the_constructors_of_the_devices_that_they_name() {
    Process::with_gpus(2).run(|| {
        let check = |seeds: [u64; 3]| {
            for (device, seed) in ["cpu", "cuda:0", "cuda:1"].into_iter().zip(seeds) {
                let _scope = accel::set_device(device)?;
                let mut twin = Generator::new(seed);
                random::fork_rng(|| {
                    assert_same(
                        &accel::rand(9, DType::F16)?,
                        &twin.rand(9, DType::F16, &Device::Cpu)?,
                    );
                    assert_same(
                        &accel::randn(9, DType::F32)?,
                        &twin.randn(9, DType::F32, &Device::Cpu)?,
                    );
                    Ok(())
                })?;
            }
            anyhow::Ok(())
        };
        accel::manual_seed(1);
        check([1, 1, 1])?;
        cuda::manual_seed_all(2);
        check([1, 2, 2])?;
        cuda::set_device(1)?;
        cuda::manual_seed(3);
        check([1, 2, 3])
    });
}

#[test]
fn seeding_gpus_is_silent_without_any() {
    Process::new()
        .env("CUDA_VISIBLE_DEVICES", "")
        .may_complain()
        .run(|| {
            accel::manual_seed(1);
            cuda::manual_seed(2);
            cuda::manual_seed_all(3);
            assert_eq!(random::initial_seed("cpu")?, 1);
            assert!(CudaBackend::new(0).is_err());
            Ok(())
        });
}

#[test]
fn arange_stays_below_its_end_after_rounding() -> Result<()> {
    assert_eq!(accel::arange(0.1f32, 1.1)?.to_vec1::<f32>()?, [0.1]);
    assert_eq!(accel::arange(0.1f32, 1.2)?.to_vec1::<f32>()?, [0.1, 1.1]);
    assert_eq!(accel::arange(0.1f32, -0.1)?.dims(), [0]);
    Ok(())
}

#[cfg(feature = "cuda")]
#[needs(gpu)]
#[test]
fn a_16_bit_product_leaves_candles_math_mode_as_it_was() {
    use candle_core::cuda::cudarc::cublas::sys::{cublasGetMathMode, cublasMath_t};

    Process::with_gpus(1).run(|| {
        let gpu = accel::device(0)?;
        let x = candle_core::Tensor::ones((64, 64), DType::BF16, &gpu)?;
        let y = x.apply(&accel::nn::Linear::new(x.clone(), None))?;
        assert_eq!(values(&y), [64.0; 4096]);
        let (blas, mut mode) = (
            gpu.as_cuda_device()?.cublas_handle(),
            cublasMath_t::CUBLAS_PEDANTIC_MATH,
        );
        // SAFETY: the handle is live, and the result is a live local.
        unsafe { cublasGetMathMode(*blas.handle(), &mut mode) }.result()?;
        assert_eq!(mode, cublasMath_t::CUBLAS_DEFAULT_MATH);
        Ok(())
    });
}
