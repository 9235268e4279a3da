//! A text as a sequence of character ids.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};

use crate::model::CONTEXT;

pub struct Corpus {
    /// Sorted, so that a character's id is its place.
    pub alphabet: Vec<char>,
    pub ids: Vec<u32>,
}

impl Corpus {
    /// The file's text, or the built-in one.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else {
            return Self::new(include_str!("text.txt"));
        };
        let read = || Self::new(&crate::text::read(path)?);
        read().with_context(|| format!("cannot train on {}", path.display()))
    }

    fn new(text: &str) -> Result<Self> {
        let lines = text.trim_end().lines();
        let characters = lines.flat_map(|line| line.trim_end().chars().chain(['\n']));
        let alphabet = Vec::from_iter(characters.clone().fold(BTreeSet::new(), |mut seen, c| {
            seen.insert(c);
            seen
        }));
        let id = |c| alphabet.partition_point(|&other| other < c) as u32;
        let ids: Vec<u32> = characters.map(id).collect();
        ensure!(
            ids.len() > CONTEXT,
            "the text needs more than {CONTEXT} characters, but has {}",
            ids.len()
        );
        Ok(Self { alphabet, ids })
    }

    /// How many places a window can start at.
    pub fn windows(&self) -> usize {
        self.ids.len() - CONTEXT
    }

    /// The windows at `starts`, and the characters that follow each of their positions.
    pub fn batch(&self, starts: &[usize], device: &Device) -> Result<(Tensor, Tensor)> {
        let shifted = |by: usize| {
            let ids = starts
                .iter()
                .flat_map(|start| &self.ids[start + by..][..CONTEXT]);
            Tensor::from_iter(ids.copied(), device)
        };
        Ok((shifted(0)?.reshape(((), CONTEXT))?, shifted(1)?))
    }

    /// The text of `ids`, without control characters that a terminal would act on.
    pub fn decode(&self, ids: &[u32]) -> String {
        let characters = ids.iter().map(|&id| self.alphabet[id as usize]);
        characters
            .filter(|&c| !c.is_control() || matches!(c, '\n' | '\t'))
            .collect()
    }
}
