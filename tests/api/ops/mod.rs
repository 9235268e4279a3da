//! Every op, on each device and dtype, against a plain definition. A new op is one entry of `table`.

mod borrowed;
mod channel_norms;
mod convolutions;
mod harness;
mod plain;
mod resampling;
mod table;

use candle_accelerator::Graph;
use candle_core::{DType, Device, Tensor};

use crate::support::{Process, Result, assert_same};
use harness::{Case, Lying, SMALL};
use table::table;

fn follow_their_definitions_in_any_layout(device: &Device) -> Result<()> {
    for entry in table() {
        for size in SMALL {
            let case = Case::new(&entry, size);
            for &lying in case.layouts() {
                case.check(device, lying)?;
            }
        }
    }
    Ok(())
}

fn follow_their_definitions_at_large_sizes(device: &Device) -> Result<()> {
    for entry in table() {
        for &size in entry.large {
            Case::new(&entry, size).check(device, Lying::Contiguous)?;
        }
    }
    Ok(())
}

fn find_only_the_wanted_gradients_and_repeat_their_bits(device: &Device) -> Result<()> {
    for entry in table() {
        let case = Case::new(&entry, SMALL[0]);
        let run = |tracked: &dyn Fn(usize) -> bool| {
            case.run(device, DType::F32, Lying::Contiguous, tracked)
        };
        let all = run(&|_| true)?;
        for (index, expected) in all.gradients.iter().enumerate() {
            let Some(expected) = expected else { continue };
            let alone = run(&|other| other == index)?;
            assert_same(&alone.output, &all.output);
            assert_same(alone.gradients[index].as_ref().unwrap(), expected);
            assert_eq!(
                alone.gradients.iter().flatten().count(),
                1,
                "{}",
                entry.name
            );
        }
        assert!(!run(&|_| false)?.output.track_op(), "{}", entry.name);
    }
    Ok(())
}

on_each_device!(
    follow_their_definitions_in_any_layout,
    follow_their_definitions_at_large_sizes,
    find_only_the_wanted_gradients_and_repeat_their_bits,
);

/// The other tests hold each gradient, whole, to the F64 one that this checks.
#[test]
fn gradients_are_the_finite_differences_of_the_definitions() -> Result<()> {
    for entry in table() {
        for size in SMALL {
            Case::new(&entry, size).check_finite_differences()?;
        }
    }
    Ok(())
}

#[test]
fn bits_do_not_depend_on_the_number_of_threads() -> Result<()> {
    let alone = rayon::ThreadPoolBuilder::new().num_threads(1).build()?;
    for entry in table() {
        for &size in entry.large {
            let case = Case::new(&entry, size);
            for dtype in [DType::F32, DType::BF16] {
                let run = || case.run(&Device::Cpu, dtype, Lying::Contiguous, &|_| true);
                let (one, all) = (alone.install(run)?, run()?);
                one.tensors()
                    .zip(all.tensors())
                    .for_each(|(a, b)| assert_same(a, b));
            }
        }
    }
    Ok(())
}

#[needs(gpu)]
#[test]
fn a_graph_replays_each_op_and_its_gradients() {
    Process::with_gpus(1).run(|| {
        let gpu = candle_accelerator::device(0)?;
        for entry in table().iter().filter(|entry| entry.repeats) {
            let case = Case::new(entry, SMALL[0]);
            let inputs = case.inputs(&gpu, DType::BF16, &|_| true)?;
            let cotangent = case.cotangent(&gpu)?;
            let step = |(): &mut (), _: &[Tensor]| -> candle_core::Result<Vec<Tensor>> {
                Ok(case
                    .differentiate(&inputs, &inputs, &cotangent)?
                    .tensors()
                    .cloned()
                    .collect())
            };
            let eager = step(&mut (), &[])?;
            // SAFETY: only this thread uses the GPU, and the inputs outlive the graph.
            let mut graph = unsafe { Graph::capture(&gpu, (), step) }?;
            for _ in 0..3 {
                graph
                    .run(&[])?
                    .iter()
                    .zip(&eager)
                    .for_each(|(a, b)| assert_same(a, b));
            }
            assert!(graph.is_captured(), "{}", entry.name);
        }
        Ok(())
    });
}
