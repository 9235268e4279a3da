//! The losses so far, which a resumed run carries on.

use std::fs;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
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
        let path = folder.join(LOSSES);
        let history = serde_json::from_value(text::read_json(&path)?);
        let mut history: Self = history.with_context(|| format!("reading {}", path.display()))?;
        history.training.retain(|&(step, _)| step < steps);
        history.validation.retain(|&(step, _)| step <= steps);
        Ok(history)
    }

    /// With a plot.
    pub fn write(&self, folder: &Path) -> Result<()> {
        // An interruption must not leave half a file to resume from.
        let mut file =
            tempfile::Builder::new().make_in(folder, |path| fs::File::create_new(path))?;
        file.write_all(&serde_json::to_vec(self)?)?;
        file.persist(folder.join(LOSSES))?;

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
        Ok(fs::write(
            folder.join("loss.svg"),
            plot::loss_curves("token", &curves)?,
        )?)
    }
}
