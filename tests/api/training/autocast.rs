//! `autocast`, `no_grad`, and how they pass between threads and into graphs.

use std::panic::catch_unwind;

use candle_accelerator::nn::loss::{CrossEntropy, Reduction};
use candle_accelerator::nn::{self, AttentionOptions, Fp8Linear, Fp8Recipe, Linear};
use candle_accelerator::{self as accel, Precision, Scopes, autocast, no_grad};
use candle_core::{DType, Device, Module, Tensor, Var};
use rayon::prelude::*;

use super::{backward, noise, variable};
use crate::support::*;

on_each_device!(
    fp8_gives_the_bits_of_fp8_linear,
    bf16_rounds_the_operands_and_nothing_else,
    attention_and_the_chunked_loss_run_in_bf16,
    no_layer_records_under_no_grad,
);

const FP8: Precision = Precision::Fp8(Fp8Recipe::Rowwise);

/// An input, a weight and a bias.
fn parts(dtype: DType, device: &Device) -> [Tensor; 3] {
    let part =
        |dims: &[usize]| Var::from_tensor(&noise(dims.len() as u64, dims, device).to_dtype(dtype)?);
    [&[2, 16, 32][..], &[48, 32], &[48]].map(|dims| part(dims).unwrap().into_inner())
}

/// The output, and the gradient of each input.
fn results(output: Tensor, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let gradients = backward(&output)?;
    Ok([output]
        .into_iter()
        .chain(
            inputs
                .iter()
                .map(|input| gradients.get(input).unwrap().clone()),
        )
        .collect())
}

fn rounded(tensor: &Tensor) -> Tensor {
    tensor
        .detach()
        .to_dtype(DType::BF16)
        .unwrap()
        .to_dtype(DType::F64)
        .unwrap()
}

fn fp8_gives_the_bits_of_fp8_linear(device: &Device) -> Result<()> {
    for (recipe, dtype) in [
        (Fp8Recipe::Tensorwise, DType::F32),
        (Fp8Recipe::Rowwise, DType::BF16),
    ] {
        let inputs @ [x, weight, bias] = &parts(dtype, device);
        let layer = Linear::new(weight.clone(), Some(bias.clone()));
        let expected = results(
            Fp8Linear::from(layer.clone()).recipe(recipe).forward(x)?,
            inputs,
        )?;
        let scoped = autocast(Precision::Fp8(recipe), || layer.forward(x))?;
        let pinned = autocast(Precision::BF16, || {
            layer.clone().pinned(Precision::Fp8(recipe)).forward(x)
        })?;
        for output in [scoped, pinned] {
            // The backward pass follows the forward one, whatever is open now.
            let got = autocast(Precision::BF16, || Ok(results(output, inputs)))??;
            got.iter()
                .zip(&expected)
                .for_each(|(got, expected)| assert_same(got, expected));
        }
        let exact = autocast(FP8, || autocast(Precision::F32, || layer.forward(x)))?;
        assert_same(&exact, &layer.forward(x)?);
        assert_ne!(values(&exact), values(&expected[0]));
    }
    Ok(())
}

fn bf16_rounds_the_operands_and_nothing_else(device: &Device) -> Result<()> {
    for (dtype, tolerance) in [(DType::F32, 1e-4), (DType::F16, 0.03)] {
        let inputs @ [x, weight, bias] = &parts(dtype, device);
        let layer = Linear::new(weight.clone(), Some(bias.clone()));
        let got = results(autocast(Precision::BF16, || layer.forward(x))?, inputs)?;
        assert!(got.iter().all(|tensor| tensor.dtype() == dtype));

        let exact_grad = noise(99, &[32, 48], device)
            .to_dtype(dtype)?
            .to_dtype(DType::F64)?;
        let (x, weight, grad) = (
            rounded(x).flatten_to(1)?,
            rounded(weight),
            rounded(&exact_grad),
        );
        let output = x
            .matmul(&weight.t()?)?
            .broadcast_add(&bias.to_dtype(DType::F64)?)?;
        let expected = [
            output,
            grad.matmul(&weight)?,
            grad.t()?.matmul(&x)?,
            exact_grad.sum(0)?,
        ];
        for (got, expected) in got.iter().zip(expected) {
            assert_close(got, &expected.reshape(got.shape())?, tolerance);
        }
    }
    let [x, weight, _] = parts(DType::F64, device);
    let output = autocast(Precision::BF16, || {
        Linear::new(weight.clone(), None).forward(&x)
    })?;
    assert_close(
        &output,
        &rounded(&x).broadcast_matmul(&rounded(&weight).t()?)?,
        1e-12,
    );
    Ok(())
}

fn attention_and_the_chunked_loss_run_in_bf16(device: &Device) -> Result<()> {
    let heads = [1, 2, 3].map(|seed| variable(seed, &[1, 2, 9, 16], device).into_inner());
    let attend =
        |[q, k, v]: &[Tensor; 3]| nn::attention(q, k, v, &AttentionOptions::new().causal(true));
    let by_hand = attend(&heads.each_ref().map(|x| x.to_dtype(DType::BF16).unwrap()))?
        .to_dtype(DType::F32)?;
    let got = results(autocast(FP8, || attend(&heads))?, &heads)?;
    got.iter()
        .zip(results(by_hand, &heads)?)
        .for_each(|(got, expected)| assert_same(got, &expected));

    let inputs = [
        variable(1, &[300, 8], device).into_inner(),
        variable(2, &[20, 8], device).into_inner(),
    ];
    let targets = Tensor::from_iter((0..300u32).map(|row| row % 20), device)?;
    let loss = CrossEntropy::new().reduction(Reduction::None);
    let chunked = autocast(FP8, || loss.of_linear(&inputs[0], &inputs[1], &targets))?;
    let logits = autocast(Precision::BF16, || {
        Linear::new(inputs[1].clone(), None).forward(&inputs[0])
    })?;
    let expected = results(loss.of(&logits, &targets)?, &inputs)?;
    for ((got, expected), tolerance) in results(chunked, &inputs)?
        .iter()
        .zip(expected)
        .zip([1e-5, 0.02, 0.02])
    {
        assert_eq!(got.dtype(), DType::F32);
        assert_close(got, &expected, tolerance);
    }
    Ok(())
}

fn no_layer_records_under_no_grad(device: &Device) -> Result<()> {
    for dtype in [DType::F32, DType::F64] {
        let [x, weight, bias] = &parts(dtype, device);
        let (heads, ids) = (x.unsqueeze(0)?, Tensor::zeros((2, 16), DType::U32, device)?);
        let (row, layer) = (
            weight.get(0)?,
            Linear::new(weight.clone(), Some(bias.clone())),
        );
        let math = AttentionOptions::new().backend(nn::AttentionBackend::Math);
        let all = || -> Outputs {
            Ok(vec![
                layer.forward(x)?,
                autocast(FP8, || layer.forward(x))?,
                Linear::new(weight.unsqueeze(0)?, Some(bias.clone())).forward(x)?,
                nn::Embedding::new(weight.clone(), 32).forward(&ids)?,
                nn::ops::rms_norm(x, &row, 1e-5)?,
                nn::ops::softmax(x, 1)?,
                nn::dropout(x, 0.0)?,
                nn::attention(&heads, &heads, &heads, &math)?,
                nn::loss::mse(x, x)?,
                CrossEntropy::new().of_linear(x, weight, &ids)?,
                nn::kv_cache::ConcatKvCache::new(1).append(x, x)?.0,
                nn::recompute(x, |x| x.sqr())?,
            ])
        };
        let (recorded, plain) = no_grad(|| {
            let outputs = all()?;
            Ok((
                Vec::from_iter(outputs.iter().map(Tensor::track_op)),
                outputs,
            ))
        })?;
        assert_eq!(recorded, [false; 12]);
        for (tracked, plain) in all()?.iter().zip(plain) {
            assert!(tracked.track_op());
            assert_close(tracked, &plain, 1e-5);
        }
        assert!(!no_grad(|| x.sqr())?.track_op());
        let loss = layer.forward(x)?;
        assert!(no_grad(|| loss.backward())?.get(weight).is_some());
    }
    Ok(())
}

#[test]
fn scopes_end_after_a_panic_and_stay_on_their_thread() -> Result<()> {
    let precision = || Scopes::current().precision();
    assert!(catch_unwind(|| autocast::<()>(FP8, || panic!("on purpose"))).is_err());
    assert_eq!(precision(), Precision::F32);

    let x = variable(0, &[2], &Device::Cpu);
    let state = || (precision(), nn::ops::silu(&x).unwrap().track_op());
    no_grad(|| {
        autocast(FP8, || {
            let scopes = Scopes::current();
            let seen = std::thread::scope(|scope| {
                scope.spawn(|| [state(), scopes.run(state), state()]).join()
            });
            assert_eq!(
                seen.unwrap(),
                [(Precision::F32, true), (FP8, false), (Precision::F32, true)]
            );
            Ok(())
        })
    })?;
    Ok(())
}

#[needs(two_gpus)]
#[test]
fn a_snapshot_carries_the_device() {
    let [_, gpu] = gpus();
    let scopes =
        accel::with_device(&gpu, || accel::with_device("cpu", || Ok(Scopes::current()))).unwrap();
    let seen = move || scopes.run(|| [accel::current_device(), accel::device("cuda").unwrap()]);
    let [current, selected] = std::thread::spawn(seen).join().unwrap();
    assert!(current.is_cpu() && selected.same_device(&gpu));
}

#[test]
fn no_scope_leaks_into_a_stolen_task() -> Result<()> {
    let layer = Linear::new(noise(1, &[512, 512], &Device::Cpu), None);
    let x = noise(2, &[256, 512], &Device::Cpu);
    let task = |_| {
        let seen = Scopes::current().precision();
        autocast(FP8, || layer.forward(&x)).map(|_| seen)
    };
    let pool = rayon::ThreadPoolBuilder::new().num_threads(4).build()?;
    let seen: Vec<_> = pool.install(|| {
        (0..64)
            .into_par_iter()
            .with_max_len(1)
            .map(task)
            .collect::<Result<_, _>>()
    })?;
    assert_eq!(seen, [Precision::F32; 64]);
    Ok(())
}

#[needs(gpu)]
#[test]
fn a_graph_keeps_the_scopes_that_it_started_with() {
    on_cpu_and_gpu(|device| {
        let (layer, x) = (
            Linear::new(noise(1, &[16, 16], device), None),
            noise(2, &[16, 16], device),
        );
        let step = |(): &mut (), inputs: &[Tensor]| Ok(vec![layer.forward(&inputs[0])?]);
        let expected = autocast(Precision::BF16, || layer.forward(&x))?;
        let mut at_capture = autocast(Precision::BF16, || Ok(graph(device, (), step)))?;
        let mut at_first_run = graph(device, (), step);
        autocast(Precision::BF16, || at_first_run.run(&[&x]))?;
        for precision in [Precision::F32, FP8, Precision::F32] {
            assert_same(
                &autocast(precision, || at_capture.run(&[&x]))?[0],
                &expected,
            );
            assert_same(
                &autocast(precision, || at_first_run.run(&[&x]))?[0],
                &expected,
            );
        }
        Ok(())
    });
}
