//! The losses so far, which a resumed run carries on.

use std::path::Path;

use anyhow::Result;
use candle_accelerator::save_file;
use serde::{Deserialize, Serialize};

use super::llm::{plot, text};

const LOSSES: &str = "losses.json";

/// A loss with the number of steps before it. JSON has `None` for one that is not finite.
type Point = (usize, Option<f32>);

#[derive(Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct History {
    pub training: Vec<Point>,
    pub validation: Vec<Point>,
}

impl History {
    /// What a run had when it wrote its checkpoint after `steps`.
    pub fn read(folder: &Path, steps: usize) -> Result<Self> {
        let mut history: Self = text::read_json(&folder.join(LOSSES))?;
        history.training.retain(|&(step, _)| step < steps);
        history.validation.retain(|&(step, _)| step <= steps);
        Ok(history)
    }

    /// With a plot.
    pub fn write(&self, folder: &Path) -> Result<()> {
        save_file(folder.join(LOSSES), serde_json::to_vec(self)?)?;

        let known = |points: &[Point]| {
            points
                .iter()
                .filter_map(|&(step, loss)| Some((step, loss?)))
                .collect()
        };
        let curves = [
            ("training", known(&self.training)),
            ("validation", known(&self.validation)),
        ];
        Ok(save_file(
            folder.join("loss.svg"),
            plot::loss_curves("token", &curves)?,
        )?)
    }
}
