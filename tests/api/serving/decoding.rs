//! The decoding cache, beside plain attention over each whole sequence.

use candle_accelerator::nn::kv_cache::DecodeCache;
use candle_accelerator::nn::{self, AttentionBackend, AttentionOptions};
use candle_accelerator::{self as accel, cuda};
use candle_core::{DType, Device, Tensor, Var};

use super::{FLOATS, normal};
use crate::support::*;

on_each_device!(
    unequal_sequences_each_see_their_own_keys,
    a_few_queries_have_the_results_of_math,
    what_is_truncated_is_never_read,
    a_step_that_fails_leaves_the_lengths,
);

fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::F32 => 1e-5,
        DType::F16 => 3e-3,
        _ => 2e-2,
    }
}

fn math(inputs: [&Tensor; 3], options: &AttentionOptions) -> Result<Tensor> {
    let [q, k, v] = inputs.map(|input| input.to_dtype(DType::F32).unwrap());
    Ok(nn::attention(
        &q,
        &k,
        &v,
        &options.clone().backend(AttentionBackend::Math),
    )?)
}

fn extend(
    cache: &mut DecodeCache,
    [q, k, v]: [&Tensor; 3],
    options: &AttentionOptions,
) -> candle_core::Result<Tensor> {
    cache.extend(q.dim(2)?, |step| step.attend(0, q, k, v, options))
}

fn unequal_sequences_each_see_their_own_keys(device: &Device) -> Result<()> {
    let (plain, prompts) = (AttentionOptions::new(), [270, 1, 70]);
    let cases = [
        (64, 3, plain.clone()),
        (4, 1, plain.clone().sliding_window(20)),
        (200, 2, plain.softcap(2.0).scale(0.3)),
    ];
    for ((size, group, options), dtype) in cases.into_iter().zip(FLOATS) {
        let mut cache = DecodeCache::new(1, [3, 2, 300, size], dtype, device)?;
        // With the heads inside the positions, as a projection gives them.
        let all = [(0, 2 * group), (1, 2), (2, 2)].map(|(seed, heads)| {
            normal(seed, &[3, 300, heads, size], dtype, device)
                .transpose(1, 2)
                .unwrap()
        });
        let part = |sequence, start, len| {
            all.each_ref().map(|x| {
                x.narrow(0, sequence, 1)
                    .unwrap()
                    .narrow(2, start, len)
                    .unwrap()
            })
        };
        let check = |got: &Tensor, sequence, start: usize| -> Result<()> {
            let ([q, ..], [_, k, v]) = (
                part(sequence, start, got.dim(2)?),
                part(sequence, 0, start + got.dim(2)?),
            );
            assert_close(
                got,
                &math([&q, &k, &v], &options.clone().causal(true))?,
                tolerance(dtype),
            );
            Ok(())
        };
        for (sequence, length) in prompts.into_iter().enumerate() {
            check(
                &extend(
                    &mut cache.sequence(sequence)?,
                    part(sequence, 0, length).each_ref(),
                    &options,
                )?,
                sequence,
                0,
            )?;
        }
        for tokens in [1, 1, 5, 12, 8] {
            let lengths = cache.lengths()?;
            let new = |input: usize| {
                Tensor::cat(
                    &[0, 1, 2].map(|at| part(at, lengths[at], tokens)[input].clone()),
                    0,
                )
                .unwrap()
            };
            let got = extend(&mut cache, [&new(0), &new(1), &new(2)], &options)?;
            (0..3).try_for_each(|sequence| {
                check(&got.narrow(0, sequence, 1)?, sequence, lengths[sequence])
            })?;
        }
        assert_eq!(cache.lengths()?, prompts.map(|length| length + 27));
    }
    Ok(())
}

fn a_few_queries_have_the_results_of_math(device: &Device) -> Result<()> {
    for (dtype, (queries, keys, size)) in
        FLOATS
            .into_iter()
            .cycle()
            .zip([(1, 700, 128), (3, 300, 72), (8, 260, 256), (2, 1, 8)])
    {
        let draw = |seed, heads, length| normal(seed, &[2, heads, length, size], dtype, device);
        let (q, k, v) = (draw(0, 6, queries), draw(1, 2, keys), draw(2, 2, keys));
        let (plain, bias) = (
            AttentionOptions::new(),
            normal(3, &[2, 6, queries, keys], DType::F32, device),
        );
        let sparse = bias.narrow(1, 0, 1)?.gt(0.5)?;
        for options in [
            plain.clone(),
            plain.clone().causal(true).mask(&bias),
            plain.clone().visible_where(&sparse),
            plain.sliding_window(150),
        ] {
            assert_close(
                &nn::attention(&q, &k, &v, &options)?,
                &math([&q, &k, &v], &options)?,
                tolerance(dtype),
            );
        }
    }
    Ok(())
}

fn what_is_truncated_is_never_read(device: &Device) -> Result<()> {
    let (mut cache, options) = (
        DecodeCache::new(1, [1, 1, 16, 8], DType::F32, device)?,
        AttentionOptions::new(),
    );
    let (x, nan) = (
        normal(0, &[1, 1, 3, 8], DType::F32, device),
        Tensor::full(f32::NAN, (1, 1, 8, 8), device)?,
    );
    extend(&mut cache, [&x; 3], &options)?;
    let expected = extend(&mut cache, [&x; 3], &options)?;
    extend(&mut cache, [&nan; 3], &options)?;
    cache.truncate(3)?;
    assert_same(&extend(&mut cache, [&x; 3], &options)?, &expected);
    cache.truncate(usize::MAX)?;
    assert_eq!(cache.lengths()?, [6]);
    Ok(())
}

fn a_step_that_fails_leaves_the_lengths(device: &Device) -> Result<()> {
    let (mut cache, plain) = (
        DecodeCache::new(2, [1, 1, 16, 8], DType::F32, device)?,
        AttentionOptions::new(),
    );
    let x = normal(0, &[1, 1, 2, 8], DType::F32, device);
    assert_fails(extend(&mut cache, [&x; 3], &plain), &["left out layer 1"]);
    assert_fails(
        cache.extend(2, |step| step.attend(2, &x, &x, &x, &plain)),
        &["no layer 2"],
    );
    assert_fails(
        cache.extend(3, |step| step.attend(0, &x, &x, &x, &plain)),
        &["[1, 1, 3, 8]"],
    );
    assert_fails(
        extend(&mut cache, [&x, &x, &x.to_dtype(DType::BF16)?], &plain),
        &["F32", "bf16"],
    );
    assert_fails(
        extend(
            &mut cache,
            [Var::from_tensor(&x)?.as_tensor(), &x, &x],
            &plain,
        ),
        &["gradient"],
    );
    assert_fails(
        extend(&mut cache, [&x; 3], &plain.clone().mask(&x)),
        &["no mask"],
    );
    assert_fails(cache.extend(0, |_| Ok(())), &["at least one token"]);
    assert_fails(cache.extend(usize::MAX, |_| Ok(())), &["full"]);
    assert_fails(cache.sequence(1), &["no sequence 1"]);
    assert_eq!(cache.lengths()?, [0]);

    assert_fails(
        DecodeCache::new(1, [1, 1, 0, 8], DType::F32, device),
        &["zero"],
    );
    assert_fails(
        DecodeCache::new(1, [1, 1, 8, 264], DType::F32, device),
        &["256"],
    );
    assert_fails(
        DecodeCache::new(1, [1, 1, 8, 8], DType::F64, device),
        &["F64"],
    );
    assert_fails(
        DecodeCache::new(1, [1 << 40, 1 << 40, 8, 8], DType::F32, device),
        &["1099511627776"],
    );
    Ok(())
}

#[needs(gpu)]
#[test]
fn one_graph_replays_every_token_until_the_cache_is_full() {
    on_cpu_and_gpu(|device| {
        let (options, token) = (AttentionOptions::new(), |seed| {
            normal(seed, &[2, 1, 1, 16], DType::F32, device)
        });
        let prompted = || -> Result<_> {
            let cache = DecodeCache::new(1, [2, 1, 300, 16], DType::F32, device)?;
            for (sequence, length) in [(0, 3), (1, 294)] {
                let prompt = normal(9, &[1, 1, length, 16], DType::F32, device);
                extend(&mut cache.sequence(sequence)?, [&prompt; 3], &options)?;
            }
            Ok(cache)
        };
        let mut eager = prompted()?;
        let mut graph = graph(device, prompted()?, |cache, inputs| {
            Ok(vec![extend(cache, [&inputs[0]; 3], &options)?])
        });
        for x in (0..6).map(token) {
            assert_same(
                &graph.run(&[&x])?[0],
                &extend(&mut eager, [&x; 3], &options)?,
            );
        }
        assert_eq!(graph.is_captured(), device.is_cuda());

        let overflowed = graph.run(&[&token(6)]).and_then(|outputs| {
            assert!(values(&outputs[0]).iter().all(|value| value.is_nan()));
            Ok(cuda::synchronize_device(device)?)
        });
        assert_fails(overflowed, &["cache is full", "sequence 1", "300"]);
        assert_eq!(graph.state().lengths()?, [9, 300]);
        assert_fails(
            graph.state_mut().extend(9, |_| Ok(())),
            &["cache is full", "sequence 1"],
        );

        // One sequence starts again, and the other goes on.
        for cache in [graph.state(), &eager] {
            cache.sequence(1)?.truncate(0)?;
        }
        assert_same(
            &graph.run(&[&token(7)])?[0],
            &extend(&mut eager, [&token(7); 3], &options)?,
        );
        assert_eq!(graph.state().lengths()?, [10, 1]);
        Ok(())
    });
}

#[needs(gpusim, gpu)]
#[test]
fn a_step_never_waits_and_a_long_one_is_not_captured() {
    Process::simulated().run(|| {
        let (device, options) = (accel::device(0)?, AttentionOptions::new());
        let mut cache = DecodeCache::new(1, [1, 1, 4096, 64], DType::BF16, &device)?;
        let x = |tokens| normal(0, &[1, 1, tokens, 64], DType::BF16, &device);
        let (one, many) = (x(1), x(9));
        let names = [
            "attention_few_bf16",
            "attention_join_bf16",
            "host_synchronisations",
        ];
        assert_eq!(
            sim::counted(names, || Ok(
                extend(&mut cache, [&one; 3], &options).map(drop)?
            )),
            [1, 1, 0]
        );

        let mut graph = graph(&device, cache, |cache, inputs| {
            Ok(vec![extend(cache, [&inputs[0]; 3], &options)?])
        });
        graph.run(&[&many])?;
        assert_fails(graph.run(&[&many]), &["more than eight tokens"]);
        Ok(())
    });
}
