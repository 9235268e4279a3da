//! A model in each format: loading, measuring and saving it.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use candle_accelerator::fp8::{ErrorReport, Stored};
use candle_accelerator::nn::{self, VarBuilder};
use candle_core::{DType, Device};
use indicatif::ProgressIterator;

use super::llm::decoder::Decoder;
use super::llm::pretrained::Pretrained;
use super::llm::progress;
use super::llm::scheme::Scheme;

/// Embeddings, norms and the output head stay as they are, as in published FP8 models.
fn is_rounded(name: &str) -> bool {
    name.ends_with("_proj.weight")
}

pub struct Model {
    pub source: Pretrained,
    pub weights: VarBuilder<'static>,
}

/// What a scheme does to the weights.
pub struct Survey {
    /// Of the whole model's tensors in a checkpoint.
    pub bytes: usize,
    /// The tensor with the least signal for its noise.
    pub worst: Option<(String, ErrorReport)>,
}

impl Model {
    /// The model will run in `dtype` on `device`.
    pub fn new(source: Pretrained, dtype: DType, device: &Device) -> Self {
        let weights = source.weights.var_builder(dtype, device);
        Self { source, weights }
    }

    /// With rounded weights, for sequences of at most `positions` tokens.
    pub fn load(&self, scheme: Scheme, positions: usize) -> Result<Decoder> {
        let weights = match scheme.quantizer() {
            Some(quantizer) => nn::quantize_weights(self.weights.clone(), quantizer, is_rounded),
            None => self.weights.clone(),
        };
        Ok(Decoder::new(&self.source.config, positions, weights)?)
    }

    pub fn survey(&self, scheme: Scheme) -> Result<Survey> {
        let (mut bytes, mut reports) = (0, Vec::new());
        for name in self.names(format!("{scheme}: measuring")) {
            if let Some(quantizer) = scheme.quantizer().filter(|_| is_rounded(name)) {
                let weight = self.weights.get_unchecked(name)?;
                bytes += quantizer.quantize(&weight)?.size_in_bytes();
                reports.push((name.to_owned(), quantizer.error_report(&weight)?));
            } else {
                let elements: usize = self
                    .source
                    .weights
                    .shape(name)
                    .into_iter()
                    .flatten()
                    .product();
                bytes += elements * self.source.stored_dtype().size_in_bytes();
            }
        }
        let worst = reports
            .into_iter()
            .min_by(|a, b| a.1.snr_db.total_cmp(&b.1.snr_db));
        Ok(Survey { bytes, worst })
    }

    /// Makes a folder that [`Pretrained::open`] reads, as transformers does for most formats. It appears whole or not at all.
    pub fn save(&self, scheme: Scheme, target: &Path) -> Result<()> {
        ensure!(!target.exists(), "{} already exists", target.display());
        let parent = std::path::absolute(target)?.with_file_name("");
        fs::create_dir_all(&parent)?;
        // It has one name, so that what a killed run has left goes now.
        let name = format!(
            ".{}.partial",
            target.file_name().unwrap_or_default().display()
        );
        let _ = fs::remove_dir_all(parent.join(&name));
        let partial = tempfile::Builder::new()
            .prefix(&name)
            .rand_bytes(0)
            .tempdir_in(parent)?;

        // The device may have no room for a second model.
        let dtype = self.source.stored_dtype();
        let weights = self.source.weights.var_builder(dtype, &Device::Cpu);
        let mut tensors = Vec::new();
        for name in self.names(format!("{scheme}: saving")) {
            let weight = weights.get_unchecked(name)?;
            let stored: Stored = match scheme.quantizer().filter(|_| is_rounded(name)) {
                Some(quantizer) => quantizer.quantize(&weight)?.into(),
                None => weight.into(),
            };
            tensors.push((name, stored));
        }
        self.source.write(partial.path(), tensors, dtype)?;
        Ok(fs::rename(partial.path(), target)?)
    }

    fn names(&self, activity: String) -> impl Iterator<Item = &str> {
        let names = self.source.names();
        let bar = progress::bar(names.len(), activity);
        names.into_iter().progress_with(bar)
    }
}
