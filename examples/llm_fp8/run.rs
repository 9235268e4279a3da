//! Scoring a text, and continuing one.

use anyhow::{Error, Result, ensure};
use candle_core::Tensor;

use super::llm::progress;
use super::model::Model;
use super::scheme::Scheme;

/// The mean cross-entropy in nats of each token after the first, given up to `context` before it.
pub fn loss(model: &Model, scheme: Scheme, tokens: &[u32], context: usize) -> Result<f64> {
    ensure!(
        tokens.len() >= 2,
        "the text is too short to score: it needs two tokens"
    );
    let (inputs, targets) = (&tokens[..tokens.len() - 1], &tokens[1..]);
    let context = context
        .min(inputs.len())
        .clamp(1, model.source.config.max_position_embeddings);
    let decoder = model.load(scheme, context)?;

    let row = |tokens| Tensor::new(tokens, model.weights.device())?.unsqueeze(0);
    let bar = progress::bar(inputs.len(), format!("{scheme}: scoring"));
    let mut total = 0.0;
    for (inputs, targets) in inputs.chunks(context).zip(targets.chunks(context)) {
        total += f64::from(
            decoder
                .summed_loss(&row(inputs)?, &row(targets)?)?
                .to_scalar::<f32>()?,
        );
        bar.inc(inputs.len() as u64);
    }
    Ok(total / inputs.len() as f64)
}

/// The likeliest token each time, until the model ends its text or has added `limit` tokens.
pub fn generate(model: &Model, scheme: Scheme, prompt: &str, limit: usize) -> Result<String> {
    let (mut tokens, config) = (model.source.tokens(prompt, true)?, &model.source.config);
    let positions = config.max_position_embeddings;
    ensure!(
        (1..positions).contains(&tokens.len()),
        "the prompt has {} tokens, but needs at least 1 and fewer than {positions}",
        tokens.len()
    );
    let limit = limit.min(positions - tokens.len());
    let decoder = model.load(scheme, tokens.len() + limit)?;

    let bar = progress::bar(limit, format!("{scheme}: generating"));
    let (mut cache, mut seen) = (decoder.cache(), 0);
    for _ in bar.wrap_iter(0..limit) {
        let input = Tensor::new(&tokens[seen..], model.weights.device())?.unsqueeze(0)?;
        let next = decoder
            .next_logits(&input, &mut cache)?
            .squeeze(0)?
            .argmax(0)?
            .to_scalar()?;
        if config.end_tokens().contains(&next) {
            break;
        }
        seen = tokens.len();
        tokens.push(next);
    }
    model
        .source
        .tokenizer
        .decode(&tokens, true)
        .map_err(Error::msg)
}
