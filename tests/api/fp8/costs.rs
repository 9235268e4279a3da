//! What an op allocates, launches and waits for.

use candle_accelerator::fp8::{Rounding, Scaling};
use candle_accelerator::{self as accel, Error, Graph};
use candle_core::{DType, Tensor};

use super::{E4M3, MX, recipes, sample};
use crate::support::{Process, Result, allocations, assert_same, sim};

/// Asserts that `op` allocates `bytes`, beside the few that describe a tensor.
#[track_caller]
fn assert_allocates<T>(bytes: usize, op: impl FnOnce() -> candle_core::Result<T>) {
    let allocated = allocations::during(|| drop(op().unwrap()));
    assert!(
        (bytes..bytes + 1500).contains(&allocated),
        "{allocated} bytes, not {bytes}"
    );
}

#[test]
fn the_cpu_allocates_only_outputs_and_scales() -> Result<()> {
    // Small enough to stay on this thread.
    let x = sample(0, (101, 1000))
        .narrow(0, 1, 100)?
        .to_dtype(DType::BF16)?;
    for quantizer in recipes() {
        for quantizer in [
            quantizer,
            quantizer.rounding(Rounding::Stochastic { seed: 0 }),
        ] {
            let (len, quantized) = (x.elem_count(), quantizer.quantize(&x)?);
            assert_allocates(2 * len, || quantizer.emulate(&x));
            assert_allocates(len + 4 * quantized.scale_inv().elem_count(), || {
                quantizer.quantize(&x)
            });
            assert_allocates(2 * len, || quantized.dequantize(DType::BF16));
            assert_allocates(0, || quantizer.emulate_in_place(&x));
            assert_allocates(0, || Ok(quantizer.error_report(&x)?));
        }
    }
    Ok(())
}

#[needs(gpu)]
#[test]
fn a_graph_replays_casts_with_fresh_scales() {
    Process::with_gpus(1).run(|| {
        let round_trips = |x: &Tensor| -> candle_core::Result<Vec<Tensor>> {
            let decoded = recipes()[7].quantize(x)?.dequantize(DType::F32)?;
            Ok(vec![
                decoded,
                E4M3.scaling(Scaling::Tensor).emulate(&x.t()?)?,
            ])
        };
        let step = |refusals: &mut usize, inputs: &[Tensor]| {
            let report = E4M3.error_report(&inputs[0]);
            *refusals += usize::from(matches!(report, Err(Error::Capturing { .. })));
            let random = E4M3
                .rounding(Rounding::Stochastic { seed: 0 })
                .emulate(&inputs[0]);
            *refusals +=
                usize::from(random.is_err_and(|error| error.to_string().contains("stochastic")));
            round_trips(&inputs[0])
        };
        // SAFETY: this process has no other work, and the step uses only its input.
        let mut graph = unsafe { Graph::capture(&accel::device(0)?, 0, step) }?;
        for round in 0..6 {
            let x = (sample(round, (130, 130)) / (1 + round) as f64)?;
            for (got, expected) in graph.run(&[&x])?.iter().zip(round_trips(&x)?) {
                assert_same(got, &expected);
            }
        }
        assert!(graph.is_captured());
        assert_eq!(graph.into_state(), 4);
        Ok(())
    });
}

#[needs(gpusim, gpu)]
#[test]
fn ops_make_the_fewest_passes_and_never_wait() {
    Process::simulated().run(|| {
        let gpu = accel::device(0)?;
        let counts = [
            "kernel_launches",
            "cuMemAllocAsync",
            "host_synchronisations",
        ];
        // An amax pass is two launches, as its result starts from zero.
        for (quantizer, cols, launches) in [
            (E4M3, 16_400, 1),
            (E4M3.scaling(MX), 16_400, 1),
            (
                E4M3.scaling(Scaling::Block {
                    rows: 128,
                    cols: 128,
                }),
                16_400,
                1,
            ),
            (E4M3.scaling(Scaling::Row), 16_384, 1),
            (E4M3.scaling(Scaling::Row), 16_400, 3),
            (E4M3.scaling(Scaling::Tensor), 16_400, 3),
        ] {
            let x = sample(0, (2, cols)).to_device(&gpu)?;
            let (amax, quantized) = (launches / 2, quantizer.quantize(&x)?);
            assert_eq!(
                sim::counted(counts, || Ok(quantizer.emulate(&x).map(drop)?)),
                [launches, amax + 1, 0]
            );
            assert_eq!(
                sim::counted(counts, || Ok(quantizer.quantize(&x).map(drop)?)),
                [launches, amax + 2, 0]
            );
            assert_eq!(
                sim::counted(counts, || Ok(quantizer.emulate_in_place(&x)?)),
                [launches, amax, 0]
            );
            assert_eq!(
                sim::counted(counts, || Ok(quantized.dequantize(DType::F32).map(drop)?)),
                [1, 1, 0]
            );
        }
        Ok(())
    });
}

#[needs(gpusim, gpu)]
#[test]
fn an_empty_tensor_launches_nothing() {
    Process::simulated().run(|| {
        let empty = accel::with_device(0, || accel::zeros((2, 0), DType::F32))?;
        let launches = sim::counted(["kernel_launches"], || {
            for quantizer in recipes() {
                quantizer.emulate(&empty)?;
                quantizer.emulate_in_place(&empty)?;
                quantizer.error_report(&empty)?;
                quantizer.quantize(&empty)?.dequantize(DType::F32)?;
            }
            Ok(())
        });
        assert_eq!(launches, [0]);
        Ok(())
    });
}
