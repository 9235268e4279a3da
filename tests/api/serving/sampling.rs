//! The choice of tokens.

use candle_accelerator::cuda;
use candle_accelerator::random::{Generator, TokenSampler};
use candle_core::{DType, Device, Tensor};

use super::{FLOATS, normal};
use crate::support::*;

on_each_device!(
    greedy_takes_the_first_of_the_likeliest,
    bad_settings_are_named
);

fn samplers() -> [TokenSampler; 6] {
    let warm = TokenSampler::new(0.7);
    [
        warm,
        warm.top_k(5),
        warm.top_p(0.8),
        warm.top_k(4).top_p(0.9),
        TokenSampler::new(1e30).top_k(2),
        warm.top_p(1e-9),
    ]
}

#[test]
fn tokens_come_as_often_as_they_should() -> Result<()> {
    let logits = [
        0.5f32,
        -1.0,
        2.0,
        f32::NEG_INFINITY,
        1.5,
        -0.0,
        0.0,
        1.0,
        -30.0,
    ];
    // What each of the samplers keeps. The two zeros are a tie for the fifth place.
    let kept: [&[usize]; 6] = [
        &[0, 1, 2, 4, 5, 6, 7],
        &[0, 2, 4, 5, 6, 7],
        &[2, 4, 7],
        &[2, 4, 7],
        &[2, 4],
        &[2],
    ];
    let rows = Tensor::new(&logits, &Device::Cpu)?.broadcast_left(20_000)?;
    for (index, (sampler, kept)) in samplers().into_iter().zip(kept).enumerate() {
        let tokens = sampler
            .sample_with(&rows, &mut Generator::new(1))?
            .to_vec1::<u32>()?;
        let weight = |&token: &usize| {
            if index == 4 {
                1.0
            } else {
                (f64::from(logits[token]) / 0.7).exp()
            }
        };
        for token in 0..logits.len() {
            let share = if kept.contains(&token) {
                weight(&token) / kept.iter().map(weight).sum::<f64>()
            } else {
                0.0
            };
            let (count, mean) = (
                tokens
                    .iter()
                    .filter(|&&drawn| drawn as usize == token)
                    .count() as f64,
                20_000.0 * share,
            );
            assert!(
                (count - mean).abs() <= 4.0 * (mean * (1.0 - share)).sqrt(),
                "{sampler:?} gave {token} {count} times, not {mean}"
            );
        }
    }
    Ok(())
}

#[needs(gpu)]
#[test]
fn a_gpu_draws_the_tokens_of_the_cpu() -> Result<()> {
    let [gpu] = gpus();
    for (dtype, dims) in FLOATS.into_iter().zip([[6, 5003], [30, 7], [6, 1100]]) {
        let logits = (normal(0, &dims, dtype, &Device::Cpu) * 3.0)?;
        for sampler in samplers()
            .into_iter()
            .chain([TokenSampler::new(0.0), TokenSampler::new(0.05).top_k(900)])
        {
            let [mut ours, mut theirs] = [(); 2].map(|()| Generator::new(5));
            assert_same(
                &sampler.sample_with(&logits.to_device(&gpu)?, &mut theirs)?,
                &sampler.sample_with(&logits, &mut ours)?,
            );
            assert_eq!(ours.state(), theirs.state());
        }
    }
    Ok(())
}

fn greedy_takes_the_first_of_the_likeliest(device: &Device) -> Result<()> {
    let (logits, mut generator) = (
        Tensor::new(&[[1f32, -3.0], [5.0, -0.0], [5.0, 0.0]], device)?.t()?,
        Generator::new(0),
    );
    assert_eq!(
        TokenSampler::new(0.0)
            .sample_with(&logits, &mut generator)?
            .to_vec1::<u32>()?,
        [1, 1]
    );
    assert_eq!(generator.state(), Generator::new(0).state());

    let extremes = Tensor::new(&[f32::MIN, f32::MAX, 0.0], device)?;
    for temperature in [1e-300, 1.0] {
        assert_eq!(
            TokenSampler::new(temperature)
                .sample_with(&extremes, &mut generator)?
                .to_scalar::<u32>()?,
            1
        );
    }
    assert_eq!(
        samplers()[0]
            .sample_with(&logits.narrow(0, 0, 0)?, &mut generator)?
            .dims(),
        [0]
    );
    Ok(())
}

fn bad_settings_are_named(device: &Device) -> Result<()> {
    let (logits, plain) = (
        normal(0, &[2, 3], DType::F32, device),
        TokenSampler::new(1.0),
    );
    for (sampler, word) in [
        (TokenSampler::new(-1.0), "temperature"),
        (TokenSampler::new(f64::NAN), "temperature"),
        (plain.top_k(0), "top-k"),
        (plain.top_p(0.0), "top-p"),
        (plain.top_p(1.5), "top-p"),
    ] {
        assert_fails(sampler.sample(&logits), &[word]);
    }
    assert_fails(plain.sample(&logits.narrow(1, 0, 0)?), &["[2, 0]"]);
    assert_fails(plain.sample(&logits.to_dtype(DType::U32)?), &["U32"]);
    Ok(())
}

#[needs(gpu)]
#[test]
fn logits_with_no_distribution_are_an_error() {
    on_cpu_and_gpu(|device| {
        for bad in [
            [0.0, -f32::NAN],
            [f32::INFINITY, 0.0],
            [f32::NEG_INFINITY; 2],
        ] {
            for sampler in [TokenSampler::new(0.0), TokenSampler::new(1.0)] {
                let reported = sampler
                    .sample(&Tensor::new(&[[0.0, 1.0], bad], device)?)
                    .and_then(|tokens| {
                        assert_eq!(tokens.to_vec1::<u32>()?[1], u32::MAX);
                        Ok(cuda::synchronize_device(device)?)
                    });
                assert_fails(reported, &["row 1", "NaN"]);
            }
        }
        Ok(())
    });
}

#[needs(gpu)]
#[test]
fn each_replay_draws_what_an_eager_call_would() {
    on_cpu_and_gpu(|device| {
        let (logits, mut eager) = (normal(0, &[3, 50], DType::F32, device), Generator::new(3));
        for sampler in [samplers()[2], TokenSampler::new(0.0)] {
            let step = |generator: &mut Generator, inputs: &[Tensor]| {
                Ok(vec![sampler.sample_with(&inputs[0], generator)?])
            };
            let mut graph = graph(device, Generator::from_state(eager.state()), step);
            for _ in 0..5 {
                assert_same(
                    &graph.run(&[&logits])?[0],
                    &sampler.sample_with(&logits, &mut eager)?,
                );
            }
        }
        Ok(())
    });
}
