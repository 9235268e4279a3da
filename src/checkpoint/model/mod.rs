//! FP8 checkpoints, ours and published ones, as weights for any stock model.

mod files;
mod published;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use candle_core::{DType, Device, Shape, Tensor};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};

use self::files::Files;
use self::published::Scale;
use crate::error::Result;
use crate::fp8::{Quantized, Stored};

/// A model's weights, some or all of them in FP8, in one safetensors file or several.
///
/// It reads what [`fp8::save`](crate::fp8::save) writes, the `weight_scale` of compressed-tensors,
/// and the `weight_scale_inv` of DeepSeek and Qwen. Tensors that are not quantised load as they
/// are. Every scale is checked on opening, and each weight is read only when it is asked for.
///
/// ```
/// use candle_accelerator::candle_core::{DType, Device};
/// use candle_accelerator::{candle_nn, nn::Fp8Checkpoint};
///
/// let checkpoint = Fp8Checkpoint::open("tests/fixtures/published/block")?;
/// let vb = checkpoint.var_builder(DType::F32, &Device::Cpu);
/// let layer = candle_nn::linear_no_bias(32, 32, vb.pp("model.layers.0.mlp.up_proj"))?;
/// # assert_eq!(layer.weight().dtype(), DType::F32);
/// # Ok::<(), candle_accelerator::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Fp8Checkpoint(Arc<Contents>);

#[derive(Debug)]
struct Contents {
    files: Files,
    /// Of each weight that another program quantised.
    scales: BTreeMap<String, Scale>,
    /// Without the scales, which a model that knows their names would apply a second time.
    names: BTreeSet<String>,
}

impl Fp8Checkpoint {
    /// Opens a model's folder, its `model.safetensors.index.json`, or one safetensors file.
    /// A `config.json` in that folder gives the shape of the blocks.
    ///
    /// # Errors
    /// [`Error::Io`](crate::Error::Io) if a file cannot be read.
    /// [`Error::InvalidData`](crate::Error::InvalidData), which names the tensor, if a file is
    /// truncated, a scale is missing, misshapen or not finite, or the scheme is not plain FP8.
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
        let scales = published::find_scales(&files)?;
        let mut names: BTreeSet<_> = files.names().map(str::to_owned).collect();
        for (weight, scale) in &scales {
            names.remove(&scale.name);
            names.remove(&published::zero_point(weight));
        }
        Ok(Self(Arc::new(Contents {
            files,
            scales,
            names,
        })))
    }

    /// The tensors, in alphabetical order. A quantised one is one entry with its scales.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.names.iter().map(String::as_str)
    }

    /// A tensor's shape, without reading it.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.0.files.shape(self.0.names.get(name)?)
    }

    /// Reads one tensor as it is stored, so that a quantised one stays small.
    ///
    /// # Errors
    /// If there is no such tensor, or reading it fails.
    pub fn load(&self, name: &str, device: &Device) -> candle_core::Result<Stored> {
        let Contents {
            files,
            scales,
            names,
        } = &*self.0;
        let Some(file) = files.holding(name).filter(|_| names.contains(name)) else {
            return Err(candle_core::Error::CannotFindTensor { path: name.into() }.bt());
        };
        let Some(scale) = scales.get(name) else {
            return file.load(name, device);
        };
        let scale_inv = Tensor::from_vec(scale.read(files)?, scale.dims.as_slice(), device)?;
        let codes = file.codes(name, device)?;
        Ok(Quantized::from_parts(codes, scale_inv, scale.format, scale.scaling)?.into())
    }

    /// A builder that gives every weight dequantised to `dtype`. The codes go to `device` and are
    /// widened there, one tensor at a time.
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
        self.load(name, device)?.to_tensor(dtype)
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.0.names.contains(name)
    }
}
