//! The `generate` example, beside candle-transformers' Llama.

use candle_accelerator::fp8::{Format, Quantizer, Scaling};
use candle_accelerator::nn::{self, VarBuilder};
use candle_accelerator::random::TokenSampler;
use candle_core::{DType, Device, Tensor};
use candle_transformers::models::llama::{Cache, Llama, LlamaConfig};

use super::source::generate::run::{Job, rounded};
use super::source::llm::pretrained::Pretrained;
use super::{tiny_config, tiny_llama};
use crate::support::*;

fn job(prompts: &[&[u32]], new_tokens: usize) -> Job {
    Job {
        prompts: prompts.iter().map(|prompt| prompt.to_vec()).collect(),
        new_tokens,
        end_tokens: Vec::new(),
        sampler: TokenSampler::new(0.0),
    }
}

/// Each prompt's new tokens.
fn continued(job: &Job, model: &Pretrained, device: &Device) -> Result<Vec<Vec<u32>>> {
    let weights = rounded(
        model.weights.var_builder(DType::F32, device),
        "e2m1:row".parse()?,
        "e2m1:row".parse()?,
    );
    let mut texts = vec![Vec::new(); job.prompts.len()];
    let rates = job.run(
        &job.decoder(&model.config, weights)?,
        device,
        |sequence, token| {
            texts[sequence].push(token);
            Ok(())
        },
    )?;
    assert!(
        [rates.prompt, rates.decoding]
            .iter()
            .all(|rate| rate.to_string().contains(" tokens, "))
    );
    Ok(texts)
}

#[needs(gpu)]
#[test]
fn a_batch_of_unequal_prompts_has_the_greedy_tokens_of_each_alone() {
    on_cpu_and_gpu(|device| {
        let (folder, weights) = tiny_llama()?;
        let (model, fp4) = (
            Pretrained::open(folder.path())?,
            Quantizer::new(Format::E2M1).scaling(Scaling::Row),
        );
        let vb = VarBuilder::from_tensors(weights, DType::F32, &Device::Cpu);
        let config = serde_json::from_value::<LlamaConfig>(tiny_config())?.into_config(false);
        let llama = Llama::load(
            nn::emulate_weights(vb, fp4, |name| !name.contains("norm")),
            &config,
        )?;
        let alone = |prompt: &Vec<u32>| {
            let mut tokens = prompt.clone();
            for _ in 0..8 {
                let mut cache = Cache::new(false, DType::F32, &config, &Device::Cpu)?;
                let logits = llama.forward(
                    &Tensor::new(&tokens[..], &Device::Cpu)?.unsqueeze(0)?,
                    0,
                    &mut cache,
                )?;
                tokens.push(logits.squeeze(0)?.argmax(0)?.to_scalar()?);
            }
            Ok(tokens.split_off(prompt.len()))
        };

        let mut job = job(&[&[1, 2], &[3, 0, 1, 1, 2, 0, 3, 3, 1, 0, 2], &[0]], 8);
        let expected = job.prompts.iter().map(alone).collect::<Result<Vec<_>>>()?;
        assert_eq!(continued(&job, &model, device)?, expected);

        job.end_tokens = vec![expected[1][2]];
        let until_end = |text: &Vec<u32>| {
            Vec::from_iter(
                text.iter()
                    .copied()
                    .take_while(|&token| token != expected[1][2]),
            )
        };
        assert_eq!(
            continued(&job, &model, device)?,
            Vec::from_iter(expected.iter().map(until_end))
        );
        Ok(())
    });
}

#[test]
fn a_text_stays_within_the_models_positions() -> Result<()> {
    let (folder, _) = tiny_llama()?;
    let run = |prompt: &[u32]| {
        continued(
            &job(&[prompt], usize::MAX),
            &Pretrained::open(folder.path())?,
            &Device::Cpu,
        )
    };
    assert_eq!([run(&[1; 30])?[0].len(), run(&[1; 32])?[0].len()], [3, 1]);
    assert_fails(run(&[]), &["0 tokens"]);
    assert_fails(run(&[1; 33]), &["33 tokens", "32"]);
    Ok(())
}

#[needs(gpusim, gpu)]
#[test]
fn a_token_is_one_graph_launch() {
    Process::simulated().run(|| {
        let (folder, device) = (tiny_llama()?.0, candle_accelerator::device(0)?);
        let model = Pretrained::open(folder.path())?;
        let counts = |tokens| {
            sim::counted(
                ["cuGraphLaunch", "narrow_nibbles_1_f32", "cache_advance"],
                || continued(&job(&[&[1]], tokens), &model, &device).map(drop),
            )
        };
        let ([few, kernels @ ..], [more, same @ ..]) = (counts(4), counts(14));
        assert_eq!((more - few, kernels), (10, same));
        assert!(!kernels.contains(&0));
        Ok(())
    });
}
