//! Scoring a text.

use anyhow::{Result, ensure};
use candle_core::Tensor;

use super::llm::progress;
use super::llm::scheme::Scheme;
use super::model::Model;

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
