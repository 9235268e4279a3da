//! Indices and targets that are out of range.

use candle_accelerator::nn::loss::{self, CrossEntropy};
use candle_accelerator::nn::{AdamW, Embedding, Optimizer, ops};
use candle_accelerator::{self as accel, Graph, cuda};
use candle_core::{DType, Device, Module, Tensor, Var};

use crate::support::{Process, Result, assert_fails, values};

type Call = fn(&Tensor, &Tensor) -> candle_core::Result<Tensor>;

/// Each takes a 5 by 5 matrix, and five indices.
const CALLS: [(Call, &str); 4] = [
    (
        |table, ids| Embedding::new(table.clone(), 5).forward(ids),
        "a table of 5 rows",
    ),
    (loss::cross_entropy, "5 classes"),
    (loss::nll, "5 classes"),
    (
        |x, targets| CrossEntropy::new().of_linear(x, x, targets),
        "5 classes",
    ),
];

fn with_one(bad: i64, device: &Device) -> Tensor {
    Tensor::new(&[0, 1, bad, 3, 4], device).unwrap()
}

#[test]
fn the_cpu_refuses_them_at_once() -> Result<()> {
    for dtype in [DType::F32, DType::F64] {
        let matrix = Tensor::ones((5, 5), dtype, &Device::Cpu)?;
        for (call, limit) in CALLS {
            for bad in [5, -1, 1 << 32, i64::MIN] {
                assert_fails(
                    call(&matrix, &with_one(bad, &Device::Cpu)),
                    &[&format!(" {bad} is out of range"), limit],
                );
            }
        }
    }
    Ok(())
}

#[needs(gpu)]
#[test]
fn a_gpu_gives_nan_and_fails_the_next_call_once() {
    Process::with_gpus(1).run(|| {
        let gpu = accel::device(0)?;
        let matrix = Var::ones((5, 5), DType::F32, &gpu)?;
        let mut optimiser = AdamW::new_lr(vec![matrix.clone()], 0.1)?;
        let gradients = matrix.sqr()?.backward()?;
        for (call, limit) in CALLS {
            for (next, bad) in [5, -1, 1 << 32].into_iter().enumerate() {
                let result = call(&matrix, &with_one(bad, &gpu))?;
                assert!(values(&result).iter().any(|value| value.is_nan()));
                let error = match next {
                    0 => ops::silu(&matrix).map(drop),
                    1 => optimiser.step(&gradients),
                    _ => cuda::synchronize().map_err(Into::into),
                };
                assert_fails(
                    error,
                    &[
                        &format!(" {bad} is out of range"),
                        limit,
                        "earlier call on cuda:0",
                    ],
                );
                cuda::synchronize()?;
            }
        }
        assert_eq!(values(&matrix), [1.0; 25]);
        Ok(())
    });
}

#[needs(gpu)]
#[test]
fn a_replay_reports_them_too() {
    Process::with_gpus(1).run(|| {
        let gpu = accel::device(0)?;
        let layer = Embedding::new(Tensor::ones((5, 5), DType::F32, &gpu)?, 5);
        let step = |(): &mut (), ids: &[Tensor]| Ok(vec![layer.forward(&ids[0])?]);
        // SAFETY: only this thread uses the GPU, and the layer outlives the graph.
        let mut graph = unsafe { Graph::capture(&gpu, (), step) }?;
        let (good, bad) = (with_one(2, &gpu), with_one(7, &gpu));
        for _ in 0..2 {
            graph.run(&[&good])?;
        }
        // Whether the run itself sees the flag depends on how fast the GPU is.
        let outcome = graph
            .run(&[&bad])
            .and_then(|_| gpu.synchronize())
            .and_then(|()| graph.run(&[&good]));
        assert_fails(outcome, &["index 7 is out of range"]);
        assert_eq!(values(&graph.run(&[&good])?[0]), [1.0; 25]);
        Ok(())
    });
}

fn candles_padding_index_gives_zeros_and_no_gradient(device: &Device) -> Result<()> {
    for dtype in [DType::F32, DType::F64] {
        let table = Var::ones((2, 1), dtype, device)?;
        let rows = Embedding::new(table.as_tensor().clone(), 1)
            .forward(&Tensor::new(&[1, u32::MAX, 1], device)?)?;
        assert_eq!(values(&rows), [1.0, 0.0, 1.0]);
        assert_eq!(values(rows.backward()?.get(&table).unwrap()), [0.0, 2.0]);
    }
    // In a table of 256 rows, the last byte is a row like any other.
    let bytes = Embedding::new(Tensor::ones((256, 1), DType::F32, device)?, 1);
    assert_eq!(
        values(&bytes.forward(&Tensor::new(&[255u8], device)?)?),
        [1.0]
    );
    Ok(())
}

on_each_device!(candles_padding_index_gives_zeros_and_no_gradient);
