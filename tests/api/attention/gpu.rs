//! What only a GPU has: launches, streams, a pool and graphs.

use super::*;

#[needs(gpusim, gpu)]
#[test]
fn fused_is_one_launch_and_never_waits() {
    Process::simulated().run(|| {
        let x = Tensor::zeros((1, 9, 2, 32), BF16, &accel::device(0)?)?.transpose(1, 2)?;
        let once = || Ok(attention(&x, &x, &x, &AttentionOptions::new().causal(true)).map(drop)?);
        assert_eq!(
            sim::counted(["kernel_launches", "host_synchronisations"], once),
            [1, 0]
        );
        Ok(())
    });
}

#[needs(gpusim, gpu)]
#[test]
fn a_failing_driver_call_is_an_error_and_leaks_nothing() {
    Process::simulated().may_complain().run(|| {
        let device = accel::device(0)?;
        // The odd offset forces a copy, and the head size a large shared memory.
        let x = Tensor::ones(2049, F32, &device)?
            .narrow(0, 1, 2048)?
            .reshape((1, 1, 16, 128))?;
        let once = || attention(&x, &x, &x, &AttentionOptions::new());
        let before = accel::cuda::memory_stats(0)?.allocated;
        for call in [
            "cuMemAllocAsync",
            "cuDeviceGetAttribute",
            "cuFuncSetAttribute",
            "cuLaunchKernel",
        ] {
            sim::fail(&format!("{call}:1"));
            assert!(once().is_err(), "{call}");
            sim::fail("");
            assert_same(&once()?, &x);
        }
        device.synchronize()?;
        assert_eq!(accel::cuda::memory_stats(0)?.allocated, before);
        Ok(())
    });
}

#[needs(gpu)]
#[test]
fn fused_memory_grows_linearly() {
    Process::with_gpus(1).run(|| {
        let device = accel::device(0)?;
        let peak = |length: usize| -> Result<usize> {
            let mut case = case([1, 1, 1, length, length, 32], F32, &device)?;
            case.causal = true;
            case.mask = Some(Tensor::ones(length, DType::U8, &device)?.broadcast_left(length)?);
            device.synchronize()?;
            accel::cuda::reset_peak_memory_stats(0)?;
            run(&case, Fused)?;
            Ok(accel::cuda::memory_stats(0)?.peak_allocated)
        };
        let (short, long) = (peak(50)?, peak(500)?);
        assert!(long <= 11 * short, "{short} bytes grew to {long}");
        Ok(())
    });
}

#[needs(gpu)]
#[test]
fn inputs_of_another_handle_do_not_race() {
    Process::with_gpus(1).run(|| {
        let mut case = case([1, 1, 1, 5, 5, 32], F32, &accel::device(0)?)?;
        let stock = Device::new_cuda(0)?;
        let rng = &mut StdRng::seed_from_u64(0);
        case.k = uniform(rng, case.k.dims(), F32, &stock)?.sin()?;
        case.mask = Some(uniform(rng, &[5, 5], F32, &stock)?.gt(0.0)?);
        check_both(&case)
    });
}

#[needs(gpu)]
#[test]
fn a_graph_replays_both_passes() {
    Process::with_gpus(1).run(|| {
        let device = accel::device(0)?;
        let rng = &mut StdRng::seed_from_u64(0);
        let x = Var::zeros((1, 2, 6, 32), F32, &device)?;
        let mask = uniform(rng, &[6], F32, &device)?.gt(-1.0)?;
        for &backend in AttentionBackend::ALL {
            let options = AttentionOptions::new()
                .causal(true)
                .visible_where(&mask)
                .backend(backend);
            let step = |(): &mut (), _: &[Tensor]| {
                let output = attention(&x, &x, &x, &options)?;
                Ok(vec![output.backward()?.remove(&x).unwrap(), output])
            };
            // SAFETY: this test is alone on its GPU, and what the step uses outlives the graph.
            let mut graph = unsafe { accel::Graph::capture(&device, (), step) }?;
            for _ in 0..4 {
                x.set(&uniform(rng, x.dims(), F32, &device)?)?;
                for (got, expected) in graph.run(&[])?.iter().zip(step(&mut (), &[])?) {
                    assert_same(got, &expected);
                }
            }
            assert!(graph.is_captured());
        }
        Ok(())
    });
}

#[needs(gpu)]
#[test]
fn layers_that_share_a_mask_keep_no_copy_of_it() {
    Process::with_gpus(1).run(|| {
        let device = accel::device(0)?;
        let x = Var::ones((1, 1, 200, 8), BF16, &device)?;
        let kept = |options: AttentionOptions| -> Result<usize> {
            let _output = attention(&x, &x, &x, &options)?;
            device.synchronize()?;
            Ok(accel::cuda::memory_stats(0)?.allocated)
        };
        let mask = Tensor::ones((200, 200), DType::U8, &device)?;
        let plain = AttentionOptions::new();
        assert_eq!(kept(plain.clone().visible_where(&mask))?, kept(plain)?);
        Ok(())
    });
}
