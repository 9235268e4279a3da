//! How the product uses cuBLASLt: streams, graphs, plans and failures.

use candle_accelerator::cuda::{self, GemmConfig};
use candle_accelerator::fp8::{Fallback, Format, MatmulPath, Quantizer, ScaledMatmul, Scaling};
use candle_accelerator::{self as accel, Graph};
use candle_core::{DType, Device, Tensor};

use super::{SQUARES, VECTORS, capability, check, e4m3, uneven};
use crate::support::{Process, Result, assert_fails, assert_same, cannot_run, gpus, sim};

#[needs(gpu)]
#[test]
fn threads_and_stock_handles_share_a_gpu() -> Result<()> {
    let [ours] = gpus();
    let stock = Device::new_cuda_with_stream(0)?;
    std::thread::scope(|scope| {
        let pairs = [
            [&ours, &ours],
            [&ours, &ours],
            [&stock, &stock],
            [&ours, &stock],
            [&stock, &ours],
        ];
        let threads = pairs.into_iter().zip(0..).map(|([of_x, of_w], seed)| {
            scope.spawn(move || -> Result<()> {
                for emulated in [false, true, false] {
                    let (x, w) = (
                        e4m3(seed, &[9, 40], Scaling::Row, of_x),
                        e4m3(9, &[20, 40], Scaling::Row, of_w),
                    );
                    let bias = uneven(2, &[20]).to_device(of_w)?;
                    check(
                        ScaledMatmul::new(DType::BF16).emulated(emulated),
                        &x,
                        &w,
                        Some(&bias),
                    )?;
                }
                Ok(())
            })
        });
        threads
            .collect::<Vec<_>>()
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap())
    })
}

#[needs(gpu)]
#[test]
fn a_graph_replays_the_product() {
    Process::with_gpus(1).run(|| {
        let gpu = accel::device(0)?;
        let (w, bias) = (
            e4m3(1, &[20, 200], SQUARES, &gpu),
            uneven(2, &[20]).to_device(&gpu)?,
        );
        let product = |x: &Tensor| {
            let x = Quantizer::new(Format::E4M3).scaling(VECTORS).quantize(x)?;
            ScaledMatmul::new(DType::F32).bias(&bias).forward(&x, &w)
        };
        let step = |_: &mut (), inputs: &[Tensor]| Ok(vec![product(&inputs[0])?]);
        // SAFETY: this process has one thread, and `w` and `bias` outlive the graph.
        let mut graph = unsafe { Graph::capture(&gpu, (), step) }?;
        for seed in 0..4 {
            let x = uneven(seed, &[3, 200]).to_device(&gpu)?;
            assert_same(&graph.run(&[&x])?[0], &product(&x)?);
        }
        assert!(graph.is_captured());
        Ok(())
    });
}

/// Runs `body` in a process of its own, on a simulated GPU with every scale mode.
#[track_caller]
fn on_simulated_hopper(process: Process, body: impl FnOnce(&Device) -> Result<()>) {
    process.run(|| match accel::device(0)? {
        gpu if capability(&gpu) == 90 => body(&gpu),
        _ => cannot_run("needs compute capability 9.0"),
    });
}

#[needs(gpusim, hopper)]
#[test]
fn a_repeated_product_is_one_library_call() {
    on_simulated_hopper(Process::simulated(), |gpu| {
        let bias = uneven(2, &[128]).to_dtype(DType::BF16)?.to_device(gpu)?;
        let matmul = ScaledMatmul::new(DType::BF16).bias(&bias);
        for (of_x, of_w, tables) in [
            (Scaling::Tensor, Scaling::Tensor, 0),
            (Scaling::Row, Scaling::Row, 0),
            (VECTORS, SQUARES, 1),
        ] {
            let (x, w) = (
                e4m3(0, &[8, 512], of_x, gpu),
                e4m3(1, &[128, 512], of_w, gpu),
            );
            matmul.forward(&x, &w)?;
            let names = [
                "cublasLtMatmul",
                "cublasLtMatmulAlgoGetHeuristic",
                "cuLaunchKernel",
                "host_synchronisations",
            ];
            let counts = sim::counted(names, || Ok(matmul.forward(&x, &w).map(drop)?));
            assert_eq!(counts, [1, 0, tables, 0], "{of_x} by {of_w}");
        }
        assert!(
            cuda::memory_stats(gpu)?.peak_allocated < 1 << 20,
            "the workspace is in the pool"
        );
        Ok(())
    });
}

#[needs(gpusim, hopper)]
#[test]
fn only_recent_plans_are_kept() {
    on_simulated_hopper(Process::simulated(), |gpu| {
        let of = |rows| e4m3(0, &[rows, 16], Scaling::Tensor, gpu);
        let (matmul, w) = (ScaledMatmul::new(DType::F32), of(16));
        let [made, destroyed] = sim::counted(
            ["cublasLtMatmulDescCreate", "cublasLtMatmulDescDestroy"],
            || {
                for rows in 2..=300 {
                    matmul.path(&of(1), &w)?;
                    matmul.path(&of(rows), &w)?;
                }
                Ok(())
            },
        );
        assert_eq!([made, made - destroyed], [300, 256]);
        Ok(())
    });
}

#[needs(gpusim, hopper)]
#[test]
fn a_refusal_falls_back_and_a_failure_is_an_error() {
    on_simulated_hopper(Process::simulated().may_complain(), |gpu| {
        let w = e4m3(1, &[20, 24], Scaling::Row, gpu);
        // Each size needs a plan of its own.
        let mut inputs = (1..).map(|rows| e4m3(0, &[rows, 24], Scaling::Row, gpu));
        let matmul = || ScaledMatmul::new(DType::BF16);
        let calls = [
            "cublasLtCreate",
            "cublasLtMatmulDescCreate",
            "cublasLtMatrixLayoutCreate",
            "cublasLtMatmulDescSetAttribute",
            "cublasLtMatmulPreferenceCreate",
            "cublasLtMatmulPreferenceSetAttribute",
            "cublasLtMatmulAlgoGetHeuristic",
            "cublasLtMatmul",
        ];
        for (call, x) in calls.into_iter().zip(&mut inputs) {
            sim::fail(&format!("{call}:14"));
            assert_fails(matmul().forward(&x, &w), &[call, "INTERNAL_ERROR"]);
            sim::fail("");
            assert_eq!(check(matmul(), &x, &w, None)?, MatmulPath::CublasLt);
        }
        let refusals = [
            "cublasLtMatmulDescSetAttribute:7",
            "cublasLtMatmulAlgoGetHeuristic:15",
            "cublasLtMatmul:15",
        ];
        for (rule, x) in refusals.into_iter().zip(&mut inputs) {
            sim::fail(rule);
            assert_eq!(
                check(matmul(), &x, &w, None)?,
                MatmulPath::Dequantized(Fallback::NoAlgorithm)
            );
        }
        assert_fails(
            cuda::gemm_benchmark(&GemmConfig::default().sizes(4, 4, 4)),
            &["no f32 algorithm"],
        );
        Ok(())
    });
}
