//! Continuing a batch of prompts.

use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use candle_accelerator::nn::kv_cache::DecodeCache;
use candle_accelerator::nn::{self, VarBuilder};
use candle_accelerator::random::TokenSampler;
use candle_accelerator::{Graph, cuda};
use candle_core::{Device, Tensor};

use super::llm::config::Config;
use super::llm::decoder::Decoder;
use super::llm::scheme::Scheme;

/// A prompt is read in parts of this many tokens, so that its activations stay small.
const PART: usize = 512;

/// `weights`, with the blocks' linear layers in one scheme, and the embedding and the head in another.
pub fn rounded(weights: VarBuilder<'static>, body: Scheme, head: Scheme) -> VarBuilder<'static> {
    let choices = [
        (body, &["_proj.weight"][..]),
        (head, &["embed_tokens.weight", "lm_head.weight"]),
    ];
    choices
        .into_iter()
        .fold(weights, |weights, (scheme, endings)| {
            match scheme.quantizer() {
                Some(quantizer) => nn::quantize_weights(weights, quantizer, |name| {
                    endings.iter().any(|ending| name.ends_with(ending))
                }),
                None => weights,
            }
        })
}

pub struct Job {
    pub prompts: Vec<Vec<u32>>,
    pub new_tokens: usize,
    pub end_tokens: Vec<u32>,
    pub sampler: TokenSampler,
}

impl Job {
    /// One that takes the longest prompt and the new tokens, or as many of those as the model allows.
    pub fn decoder(&self, config: &Config, weights: VarBuilder) -> Result<Decoder> {
        let most = config.max_position_embeddings;
        for length in self.prompts.iter().map(Vec::len) {
            ensure!(
                (1..=most).contains(&length),
                "a prompt has {length} tokens, but needs 1 to {most}"
            );
        }
        // The last new token is never read.
        let positions = self.longest_prompt().saturating_add(self.new_tokens - 1);
        Ok(Decoder::new(config, positions.min(most), weights)?)
    }

    /// Calls `emit` with each new token and the number of its prompt, until every text has ended.
    pub fn run(
        &self,
        decoder: &Decoder,
        device: &Device,
        mut emit: impl FnMut(usize, u32) -> Result<()>,
    ) -> Result<Rates> {
        let cache = decoder.cache(self.prompts.len())?;
        let steps = (self.new_tokens - 1).min(cache.capacity() - self.longest_prompt());

        let start = Instant::now();
        let read = |(index, prompt): (usize, &Vec<u32>)| {
            let mut sequence = cache.sequence(index)?;
            let mut logits = |part| {
                decoder.next_logits(&Tensor::new(part, device)?.unsqueeze(0)?, &mut sequence)
            };
            let (earlier, last) = prompt.split_at((prompt.len() - 1) / PART * PART);
            earlier
                .chunks(PART)
                .try_for_each(|part| logits(part).map(drop))?;
            logits(last)
        };
        let logits: candle_core::Result<Vec<_>> =
            self.prompts.iter().enumerate().map(read).collect();
        let mut tokens = self.sampler.sample(&Tensor::cat(&logits?, 0)?)?;
        device.synchronize()?;
        let prompt = Rate {
            tokens: self.prompts.iter().map(Vec::len).sum(),
            time: start.elapsed(),
        };

        let step = |cache: &mut DecodeCache, inputs: &[Tensor]| {
            Ok(vec![self.sampler.sample(
                &decoder.next_logits(&inputs[0].unsqueeze(1)?, cache)?,
            )?])
        };
        // SAFETY: no other thread uses the GPU, the decoder outlives the graph, and the cache changes in place.
        let mut graph = unsafe { Graph::capture(device, cache, step) }?;
        let (mut open, mut decoded, start) =
            (Vec::from_iter(0..self.prompts.len()), 0, Instant::now());
        for step in 0..=steps {
            let latest = tokens.to_vec1::<u32>()?;
            if device.is_cuda() {
                // This reports whatever the kernels have found, such as logits that are NaN.
                cuda::synchronize_device(device)?;
            }
            open.retain(|&sequence| !self.end_tokens.contains(&latest[sequence]));
            open.iter()
                .try_for_each(|&sequence| emit(sequence, latest[sequence]))?;
            if open.is_empty() || step == steps {
                break;
            }
            tokens = graph.run(&[&tokens])?.remove(0);
            decoded += open.len();
        }
        Ok(Rates {
            prompt,
            decoding: Rate {
                tokens: decoded,
                time: start.elapsed(),
            },
        })
    }

    fn longest_prompt(&self) -> usize {
        self.prompts.iter().map(Vec::len).max().unwrap_or(0)
    }
}

pub struct Rates {
    pub prompt: Rate,
    pub decoding: Rate,
}

pub struct Rate {
    tokens: usize,
    time: Duration,
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rate = self.tokens as f64 / self.time.as_secs_f64().max(f64::MIN_POSITIVE);
        write!(f, "{} tokens, {rate:.1} a second", self.tokens)
    }
}
