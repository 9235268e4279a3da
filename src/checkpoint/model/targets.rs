//! Which of a saved model's layers transformers will find and widen. Where it misses one, it takes
//! the codes for the weights, without a word.

use std::collections::HashMap;

use serde_json::Value;

/// These models' layers store `[in, out]`, and are not `torch.nn.Linear`.
const TRANSPOSED_MODELS: [&str; 5] = [
    "gpt2",
    "openai-gpt",
    "imagegpt",
    "clvp",
    "decision_transformer",
];

/// compressed-tensors widens linear layers, and embeddings that share their weights with nothing.
pub(super) fn is_widened(layer: &str, config: &Value) -> bool {
    let last = layer.rsplit('.').next().unwrap_or(layer);
    let is_router = matches!(last, "gate" | "router");
    let is_at_an_end = last.contains("emb") || matches!(last, "wte" | "shared" | "lm_head");
    let is_tied = is_at_an_end && config["tie_word_embeddings"] != false;
    let is_transposed = TRANSPOSED_MODELS
        .iter()
        .any(|name| config["model_type"] == *name);
    !(is_router || is_tied || is_transposed)
}

/// A model's matrices, by the ends of their names.
pub(super) struct Targets<'a>(HashMap<&'a str, Vec<&'a str>>);

impl<'a> Targets<'a> {
    pub(super) fn among(layers: impl Iterator<Item = &'a str>) -> Self {
        let mut by_end: HashMap<_, Vec<_>> = HashMap::new();
        for layer in layers {
            let (start, end) = split(layer);
            by_end.entry(end).or_default().push(start);
        }
        Self(by_end)
    }

    /// transformers changes how names start, for `AutoModel` and for models with several towers. So a
    /// pattern has the end, and only as much of the start as tells the towers apart.
    pub(super) fn pattern(&self, layer: &str) -> String {
        let (start, end) = split(layer);
        let rivals = Vec::from_iter(self.0[end].iter().filter(|other| **other != start));
        let is_own = |word: &&str| {
            rivals
                .iter()
                .all(|rival| rival.split('.').all(|other| other != *word))
        };
        let mut words = start
            .split('.')
            .filter(|word| !matches!(*word, "" | "model"));
        let anywhere = |name: &str| format!(r"(.*\.)?{}", name.replace('.', r"\."));
        let is_plain = layer
            .chars()
            .all(|c| c.is_alphanumeric() || "._-".contains(c));
        match words.find(is_own) {
            _ if is_plain && rivals.is_empty() => format!("re:{}$", anywhere(end)),
            Some(tower) if is_plain => format!(r"re:{}\.{}$", anywhere(tower), anywhere(end)),
            _ => layer.into(),
        }
    }
}

/// Before the list of blocks, as in `model.` and `layers.0.mlp.up_proj`.
fn split(layer: &str) -> (&str, &str) {
    let words = Vec::from_iter(layer.split_inclusive('.'));
    let is_number = |word: &&str| word.trim_end_matches('.').parse::<usize>().is_ok();
    let leading = match words.iter().position(is_number) {
        Some(number) => number.saturating_sub(1),
        None => layer.starts_with("model.").into(),
    };
    layer.split_at(words[..leading].concat().len())
}
