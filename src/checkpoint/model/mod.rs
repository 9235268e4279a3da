//! FP8 and FP4 checkpoints, ours and published ones, as weights for any stock model.

mod declared;
mod export;
mod files;
mod published;
mod targets;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use candle_core::{DType, Device, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};

use self::files::{CONFIG, Files};
use self::published::Published;
use super::json::read_json;
use crate::error::Result;
use crate::fp8::Stored;
use crate::nn::builders::offer;

/// A model's weights, some or all of them in FP8 or FP4, in one safetensors file or several.
///
/// It reads what this crate, compressed-tensors and ModelOpt write, and the layouts of DeepSeek, Qwen,
/// Mistral and gpt-oss. Tensors that are not quantised load as they are. Every scale is checked on
/// opening, and each weight is read only when it is asked for.
///
/// ```
/// use candle_accelerator::candle_core::{DType, Device};
/// use candle_accelerator::nn::{self, Fp8Checkpoint};
///
/// let checkpoint = Fp8Checkpoint::open("tests/fixtures/published/block")?;
/// let vb = checkpoint.var_builder(DType::F32, &Device::Cpu);
/// let layer = nn::linear_no_bias(32, 32, vb.pp("model.layers.0.mlp.up_proj"))?;
/// # assert_eq!(layer.weight().dtype(), DType::F32);
/// # Ok::<(), candle_accelerator::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Fp8Checkpoint(Arc<Contents>);

#[derive(Debug)]
struct Contents {
    files: Files,
    /// The weights that another program quantised.
    published: BTreeMap<String, Published>,
    /// Without the parts that those are stored as.
    names: BTreeSet<String>,
}

impl Fp8Checkpoint {
    /// Opens a model's folder, its `model.safetensors.index.json`, or one safetensors file.
    /// A `config.json` in that folder gives the shape of the blocks.
    ///
    /// # Errors
    /// [`Error::Io`](crate::Error::Io) if a file cannot be read.
    /// [`Error::InvalidData`](crate::Error::InvalidData), which names the tensor or the setting, if a
    /// file is truncated, a scale is missing, misshapen or not finite, or the model needs something that
    /// is not implemented, such as AWQ or rotations of its activations.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::checked(Files::find(path.as_ref())?)
    }

    /// Opens these shards, with the `config.json` beside the first.
    ///
    /// # Errors
    /// As [`open`](Self::open), and if there is no file or two of them hold one tensor.
    pub fn from_files(paths: impl IntoIterator<Item: Into<PathBuf>>) -> Result<Self> {
        Self::checked(Files::listed(paths.into_iter().map(Into::into).collect())?)
    }

    fn checked(files: Files) -> Result<Self> {
        let (mut names, mut published) = (
            BTreeSet::from_iter(files.names().map(str::to_owned)),
            BTreeMap::new(),
        );
        for weight in Published::all(&files)? {
            for part in weight.parts() {
                names.remove(&part);
            }
            published.insert(weight.name.clone(), weight);
        }
        names.extend(published.keys().cloned());
        Ok(Self(Arc::new(Contents {
            files,
            published,
            names,
        })))
    }

    /// Writes a model's tensors, and `config` as its `config.json`, into `folder`, which is made if need be.
    ///
    /// The layout is compressed-tensors', which transformers loads. That holds matrices named `LAYER.weight`
    /// in E4M3 with any scaling, in MXFP4 and in NVFP4, the last three only in whole blocks. If anything
    /// else is quantised, the layout is that of [`fp8::save`](crate::fp8::save), under a file name and a
    /// `quant_method` that make other programs refuse the folder.
    ///
    /// # Errors
    /// As `fp8::save`. Also if `config` is not a JSON object, or the folder holds a model in the other layout.
    pub fn save(
        folder: impl AsRef<Path>,
        config: &str,
        tensors: impl IntoIterator<Item = (impl Into<String>, impl Into<Stored>)>,
    ) -> Result<()> {
        let named = tensors
            .into_iter()
            .map(|(name, stored)| (name.into(), stored.into()));
        export::save(folder.as_ref(), config, &named.collect::<Vec<_>>())
    }

    /// The `config.json` beside the weights, as JSON that serde reads. Python's `NaN` and `Infinity`
    /// become objects such as `{"__float__": "NaN"}`, as in transformers.
    ///
    /// # Errors
    /// If there is no such file.
    pub fn config(&self) -> Result<String> {
        let config: serde_json::Value = read_json(&self.0.files.folder.join(CONFIG))?;
        Ok(config.to_string())
    }

    /// The tensors, in alphabetical order. A quantised one is one entry with its scales.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.names.iter().map(String::as_str)
    }

    /// A tensor's shape, without reading it.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        match self.0.published.get(name) {
            Some(weight) => Some(&weight.dims),
            None => self.0.files.shape(self.0.names.get(name)?),
        }
    }

    /// Reads one tensor as it is stored, so that a quantised one stays small.
    ///
    /// # Errors
    /// If there is no such tensor, or reading it fails.
    pub fn load(&self, name: &str, device: &Device) -> candle_core::Result<Stored> {
        let Contents {
            files,
            published,
            names,
        } = &*self.0;
        match (published.get(name), files.holding(name)) {
            (Some(weight), _) => Ok(weight.load(files)?.to_device(device)?.into()),
            (None, Some(file)) if names.contains(name) => file.load(name, device),
            _ => Err(candle_core::Error::CannotFindTensor { path: name.into() }.bt()),
        }
    }

    /// A builder for a model that computes in `dtype`. This crate's [`linear`](crate::nn::linear()) and its
    /// kin keep a quantised weight's codes, as they do with [`quantize_weights`](crate::nn::quantize_weights).
    /// Whatever else asks gets the values, which are widened on `device`, one tensor at a time.
    pub fn var_builder(&self, dtype: DType, device: &Device) -> VarBuilder<'static> {
        VarBuilder::from_backend(Box::new(self.clone()), dtype, device.clone())
    }
}

impl SimpleBackend for Fp8Checkpoint {
    fn get(
        &self,
        expected: Shape,
        name: &str,
        _: Init,
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        match self.shape(name) {
            Some(dims) if dims != expected.dims() => {
                let (msg, got) = (format!("shape mismatch for {name}"), dims.into());
                Err(candle_core::Error::UnexpectedShape { msg, expected, got }.bt())
            }
            _ => self.get_unchecked(name, dtype, device),
        }
    }

    fn get_unchecked(
        &self,
        name: &str,
        dtype: DType,
        device: &Device,
    ) -> candle_core::Result<Tensor> {
        // Our kernels do not run on Metal, but the weights can go there once they are widened.
        if device.is_metal() {
            return self
                .get_unchecked(name, dtype, &Device::Cpu)?
                .to_device(device);
        }
        let Contents {
            files, published, ..
        } = &*self.0;
        let is_quantized = published.contains_key(name)
            || files
                .holding(name)
                .is_some_and(|file| file.is_quantized(name));
        if is_quantized
            && self
                .shape(name)
                .is_some_and(|dims| offer::wants_codes(dims, dtype, device))
            && let Stored::Quantized(codes) = self.load(name, &Device::Cpu)?
        {
            return Ok(offer::with_codes(codes, dtype, device)?);
        }
        self.load(name, device)?.to_tensor(dtype)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.0.names.contains(name)
    }
}
