//! A user's file as sequences of tokens, and those as batches.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use candle_accelerator::random::Generator;
use candle_core::{Device, Tensor};
use rand::seq::SliceRandom;
use serde_json::Value;

use super::args::Args;
use super::llm::pretrained::Pretrained;
use super::llm::template::Template;

/// The target that the loss ignores.
const IGNORED: i64 = -100;
const MAX_VALIDATION: usize = 256;

#[derive(Clone, Debug, PartialEq)]
pub struct Sequence {
    pub tokens: Vec<u32>,
    /// How many tokens at the start are only read, and not learnt. At least one.
    pub given: usize,
}

impl Sequence {
    pub fn target_count(&self) -> usize {
        self.tokens.len().saturating_sub(self.given)
    }
}

pub struct Data {
    pub training: Vec<Sequence>,
    pub validation: Vec<Sequence>,
    /// How many records were longer than a sequence may be.
    pub cut_short: usize,
    /// `None` keeps the order of the file.
    shuffler: Option<Generator>,
    /// An epoch, and the order of the training sequences in it.
    order: Option<(usize, Vec<usize>)>,
}

impl Data {
    pub fn new(text: &str, model: &Pretrained, args: &Args) -> Result<Self> {
        let length = args.length.get();
        let mut all = match is_json_lines(&args.data) {
            true => records(text, model)?,
            false => windows(&model.tokens(text.trim_start(), true)?, length),
        };
        // The last token is only a target.
        let cut_short = all
            .iter()
            .filter(|sequence| sequence.tokens.len() > length + 1)
            .count();
        all.iter_mut()
            .for_each(|sequence| sequence.tokens.truncate(length + 1));
        all.retain(|sequence| sequence.target_count() > 0);
        ensure!(
            !all.is_empty(),
            "it has nothing to learn within the first {length} tokens of a sequence"
        );

        let shuffler = (!args.in_order).then(|| Generator::new(args.seed));
        if let Some(shuffler) = &shuffler {
            all.shuffle(&mut shuffler.derive(0));
        }
        let kept = (args.validation * all.len() as f64).ceil() as usize;
        let validation = all.split_off(all.len() - kept.min(MAX_VALIDATION).min(all.len() - 1));
        Ok(Self {
            training: all,
            validation,
            cut_short,
            shuffler,
            order: None,
        })
    }

    /// It depends on the step alone, so every rank and every resumed run gets the same.
    pub fn batch(&mut self, step: usize, size: usize) -> Vec<Sequence> {
        let count = self.training.len();
        let sequence = |position: usize| {
            let epoch = position / count;
            let known = self.order.take().filter(|(known, _)| *known == epoch);
            let (_, order) = self.order.insert(known.unwrap_or_else(|| {
                let mut order = Vec::from_iter(0..count);
                if let Some(shuffler) = &self.shuffler {
                    order.shuffle(&mut shuffler.derive(1 + epoch as u64));
                }
                (epoch, order)
            }));
            self.training[order[position % count]].clone()
        };
        (step * size..(step + 1) * size).map(sequence).collect()
    }
}

/// The inputs and the targets, filled up to the longest sequence.
pub fn tensors(sequences: &[Sequence], device: &Device) -> candle_core::Result<[Tensor; 2]> {
    let length = sequences
        .iter()
        .map(|sequence| sequence.tokens.len() - 1)
        .max()
        .unwrap_or(0);
    let (mut inputs, mut targets) = (Vec::new(), Vec::new());
    for Sequence { tokens, given } in sequences {
        for position in 0..length {
            inputs.push(tokens.get(position).copied().unwrap_or(0));
            let next = tokens.get(position + 1).filter(|_| position + 1 >= *given);
            targets.push(next.map_or(IGNORED, |&token| token.into()));
        }
    }
    let shape = (sequences.len(), length);
    Ok([
        Tensor::from_vec(inputs, shape, device)?,
        Tensor::from_vec(targets, shape, device)?,
    ])
}

fn is_json_lines(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    ["jsonl", "ndjson", "json"]
        .iter()
        .any(|known| extension.eq_ignore_ascii_case(known))
}

/// Each token but the first is the target of one window.
fn windows(tokens: &[u32], length: usize) -> Vec<Sequence> {
    let window = |start: usize| Sequence {
        tokens: tokens[start..tokens.len().min(start + length + 1)].to_vec(),
        given: 1,
    };
    (0..tokens.len()).step_by(length).map(window).collect()
}

fn records(text: &str, model: &Pretrained) -> Result<Vec<Sequence>> {
    let template = Template::of(model)?;
    if text.trim_start().starts_with('[') {
        let all: Vec<Value> =
            serde_json::from_str(text).context("expected a JSON list of objects")?;
        let read = |(record, number)| {
            sequence(record, model, &template).with_context(|| format!("record {number}"))
        };
        return all.iter().zip(1..).map(read).collect();
    }
    let read = |line: &str| {
        let record = serde_json::from_str(line).context("expected one JSON object on each line")?;
        sequence(&record, model, &template)
    };
    let lines = text
        .lines()
        .zip(1..)
        .filter(|(line, _)| !line.trim().is_empty());
    lines
        .map(|(line, number)| read(line).with_context(|| format!("line {number}")))
        .collect()
}

fn sequence(record: &Value, model: &Pretrained, template: &Template) -> Result<Sequence> {
    let ended = |text: &str| -> Result<_> {
        let (mut tokens, end) = (model.tokens(text, true)?, template.end_token(model));
        tokens.extend(end.filter(|end| tokens.last() != Some(end)));
        Ok(tokens)
    };
    let (tokens, given) = match ["messages", "prompt", "completion", "text"].map(|key| &record[key])
    {
        [Value::Array(messages), ..] => {
            let is_whole = |message: &Value| {
                message["role"].is_string()
                    && (message["content"].is_string() || message["tool_calls"].is_array())
            };
            ensure!(
                messages.iter().all(is_whole),
                "each of the `messages` needs a `role` and a `content`, as strings"
            );
            (model.tokens(&template.render(record, false)?, false)?, 1)
        }
        [
            Value::Null,
            Value::String(prompt),
            Value::String(completion),
            _,
        ] => {
            // A token that spans both is learnt.
            let (tokens, prompt) = (
                ended(&format!("{prompt}{completion}"))?,
                model.tokens(prompt, true)?,
            );
            let shared = tokens
                .iter()
                .zip(prompt)
                .take_while(|(a, b)| *a == b)
                .count();
            (tokens, shared.max(1))
        }
        [Value::Null, _, Value::Null, Value::String(text)] => (ended(text)?, 1),
        _ => {
            let keys = Vec::from_iter(
                record
                    .as_object()
                    .into_iter()
                    .flat_map(|fields| fields.keys()),
            );
            bail!(
                "expected an object with the string `text`, the strings `prompt` and `completion`, or the list `messages`, but its keys are {keys:?}"
            )
        }
    };
    Ok(Sequence { tokens, given })
}
