//! Reading a checkpoint, one tensor at a time.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use candle_core::safetensors::Load;
use candle_core::{DType, Device, Tensor};
use safetensors::tensor::{Metadata, TensorInfo, TensorView};

use super::metadata::{self, Description, Descriptions, Part};
use super::scales::Encoding;
use super::{MAX_HEADER_BYTES, Stored};
use crate::fp8::{Format, Quantized, pack};
use crate::{Error, Result, dispatch, dispatch::simd, exec};

/// An open safetensors file, from [`save`](super::save) or from anywhere else.
///
/// Opening reads only the header, and each load only its own tensor. Threads can share it.
#[derive(Debug)]
pub struct Checkpoint {
    source: Source,
    header: Metadata,
    data_start: u64,
    /// `None` if this crate did not write the file.
    descriptions: Option<Descriptions>,
    names: BTreeSet<String>,
}

#[derive(Debug)]
struct Source {
    path: PathBuf,
    file: Mutex<File>,
    len: u64,
}

impl Source {
    fn invalid(&self, reason: impl Display) -> Error {
        Error::data(format!("checkpoint {}", self.path.display()), reason)
    }

    /// Sizes are checked against the file's before anything is allocated.
    fn read(&self, what: &str, start: u64, len: u64) -> Result<Vec<u8>> {
        let truncated = || self.invalid(format!("the file is truncated: it ends inside {what}"));
        if len > self.len.saturating_sub(start) {
            return Err(truncated());
        }
        let mut bytes = simd::allocate(usize::try_from(len).unwrap_or(usize::MAX))?;
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(start))
            .and_then(|_| file.by_ref().take(len).read_to_end(&mut bytes))
            .map_err(|cause| Error::io(&self.path, cause))?;
        if bytes.len() as u64 == len {
            Ok(bytes)
        } else {
            Err(truncated())
        }
    }

    /// The header, and where the data starts.
    fn header(&self) -> Result<(Metadata, u64)> {
        let prefix = self.read("its header", 0, 8)?;
        let len = prefix
            .iter()
            .rfold(0, |len, &byte| len << 8 | u64::from(byte));
        if len > MAX_HEADER_BYTES {
            return Err(self.invalid(format!(
                "it is not safetensors: it starts with \"{}\", which would mean a header of over \
                 {MAX_HEADER_BYTES} bytes (a Git LFS pointer or a failed download looks like this)",
                prefix.escape_ascii()
            )));
        }
        let header = serde_json::from_slice(&self.read("its header", 8, len)?)
            .map_err(|error| self.invalid(format!("its header is malformed: {error}")))?;
        Ok((header, 8 + len))
    }
}

impl Checkpoint {
    /// Reads the header, and checks it against the file's size.
    ///
    /// # Errors
    /// [`Error::Io`] if the file cannot be read. [`Error::InvalidData`] if it is not safetensors,
    /// is truncated or of a newer version, or has a quantised tensor whose scales are missing or
    /// misshapen. The message names the tensor.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_path(path.as_ref())
    }

    fn open_path(path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(|cause| Error::io(path, cause))?;
        let len = file
            .metadata()
            .map_err(|cause| Error::io(path, cause))?
            .len();
        let source = Source {
            path: path.to_owned(),
            file: Mutex::new(file),
            len,
        };
        let (header, data_start) = source.header()?;
        let ours = header
            .metadata()
            .as_ref()
            .and_then(|all| all.get(metadata::KEY));
        let descriptions = ours.map(|text| metadata::decode(text)).transpose();
        let descriptions = descriptions.map_err(|reason| source.invalid(reason))?;
        let mut this = Self {
            source,
            header,
            data_start,
            descriptions,
            names: BTreeSet::new(),
        };
        this.check_extents()?;
        this.names = this.entry_names()?;
        Ok(this)
    }

    fn check_extents(&self) -> Result<()> {
        let available = self.source.len - self.data_start;
        for name in self.header.offset_keys() {
            let TensorInfo {
                shape,
                data_offsets: (_, end),
                ..
            } = self.info(&name)?;
            if *end as u64 > available {
                return Err(self.source.invalid(format!(
                    "the file is truncated: tensor {name:?} ends {} bytes past it",
                    *end as u64 - available
                )));
            }
            dispatch::checked_len(&shape.as_slice().into(), DType::F64).map_err(|_| {
                self.source
                    .invalid(format!("tensor {name:?}: its shape is too large"))
            })?;
        }
        match available - self.header.data_len() as u64 {
            0 => Ok(()),
            extra => Err(self
                .source
                .invalid(format!("{extra} bytes follow its last tensor"))),
        }
    }

    /// The file's tensors, less the scales of quantised ones, whose parts are checked.
    fn entry_names(&self) -> Result<BTreeSet<String>> {
        let mut names = BTreeSet::from_iter(self.header.offset_keys());
        for (name, description) in self.descriptions.iter().flatten() {
            let parts = description.parts(name);
            self.check_part(name, &parts.codes)?;
            for part in [Some(parts.scales), parts.tensor_scale]
                .into_iter()
                .flatten()
            {
                self.check_part(name, &part)?;
                names.remove(&part.name);
            }
        }
        Ok(names)
    }

    fn check_part(&self, owner: &str, Part { name, dtype, dims }: &Part) -> Result<()> {
        let found = match self.header.info(name) {
            Some(info) if (info.dtype, &info.shape) == (*dtype, dims) => return Ok(()),
            Some(info) => format!("{} {:?}", info.dtype, info.shape),
            None => "missing".to_owned(),
        };
        let reason =
            format!("tensor {owner:?} needs {name:?} as {dtype} {dims:?}, but it is {found}");
        Err(self.source.invalid(reason))
    }

    /// The entries, in alphabetical order. A quantised tensor is one entry with its scales.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.names.iter().map(String::as_str)
    }

    /// Whether [`names`](Self::names) has this one.
    pub fn contains(&self, name: &str) -> bool {
        self.names.contains(name)
    }

    /// The shape of a tensor's values, from the header alone.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        Some(self.dims(name, self.header.info(name)?))
    }

    /// Whether [`load`](Self::load) gives a [`Quantized`] for this name.
    pub(super) fn is_quantized(&self, name: &str) -> bool {
        self.description(name).is_some()
    }

    /// The narrow format of a tensor, if it is quantised or has an FP8 dtype.
    pub fn format(&self, name: &str) -> Option<Format> {
        let dtype = self.header.info(name)?.dtype;
        let is_stored_so = |format: &Format| format.bits() == 8 && format.spec().stored_as == dtype;
        let described = self.description(name).map(|description| description.format);
        described.or_else(|| Format::ALL.iter().copied().find(is_stored_so))
    }

    /// Reads one entry onto `device`.
    ///
    /// # Errors
    /// If there is no such entry, candle lacks its dtype, or reading fails. Also for an FP8 tensor
    /// in another program's file, which may mean nothing without its scales: see
    /// [`codes`](Self::codes).
    pub fn load(&self, name: &str, device: &Device) -> candle_core::Result<Stored> {
        if let Some(description) = self.description(name) {
            return self
                .quantized(name, description)?
                .to_device(device)
                .map(Stored::Quantized);
        }
        let refused = |reason: String| self.source.invalid(format!("tensor {name:?} {reason}"));
        let TensorInfo { dtype, shape, .. } = self.info(name)?;
        if self.descriptions.is_none() && self.format(name).is_some() {
            Err(refused(format!(
                "is {dtype}, and the file does not say how it is scaled"
            )))?;
        }
        if DType::try_from(*dtype).is_err() && *dtype != safetensors::Dtype::U16 {
            Err(refused(format!(
                "is {dtype}, which candle has no dtype for"
            )))?;
        }
        let bytes = self.bytes(name)?;
        let host = TensorView::new(*dtype, shape.clone(), &bytes)?.load(&Device::Cpu)?;
        Ok(Stored::Plain(exec::moved(&host, device)?))
    }

    /// The codes of a tensor that has a [`format`](Self::format), as U8 with one to an element.
    /// With scales of your own reading, [`Quantized::from_parts`] takes them.
    ///
    /// # Errors
    /// If there is no such tensor, it has no narrow format, or reading fails.
    pub fn codes(&self, name: &str, device: &Device) -> candle_core::Result<Tensor> {
        let info = self.info(name)?;
        let format = self.format(name).ok_or_else(|| {
            self.source.invalid(format!(
                "tensor {name:?} is {}, not a narrow float",
                info.dtype
            ))
        })?;
        let dims = self.dims(name, info);
        let bytes = self.bytes(name)?;
        let codes = if format.is_packed() {
            pack::unpack(&bytes, dims)?
        } else {
            bytes
        };
        let host = Tensor::from_vec(codes, dims, &Device::Cpu)?;
        Ok(exec::moved(&host, device)?)
    }

    fn quantized(&self, name: &str, description: &Description) -> candle_core::Result<Quantized> {
        let (parts, device) = (description.parts(name), &Device::Cpu);
        let read = |part: Part| Ok::<_, Error>(Encoding::F32.decode(&self.bytes(&part.name)?)[0]);
        let tensor_scale = parts.tensor_scale.map(read).transpose()?;
        let encoding = Encoding::new(parts.scales.dtype, tensor_scale);
        let scale_inv = encoding.decode(&self.bytes(&parts.scales.name)?);
        Ok(Quantized {
            format: description.format,
            scaling: description.scaling,
            codes: self.codes(name, device)?,
            scale_inv: Tensor::from_vec(scale_inv, parts.scales.dims, device)?,
            tensor_scale: tensor_scale
                .map(|scale| Tensor::new(scale, device))
                .transpose()?,
        })
    }

    fn dims<'a>(&'a self, name: &str, info: &'a TensorInfo) -> &'a [usize] {
        self.description(name)
            .map_or(&info.shape, |description| &description.dims)
    }

    fn description(&self, name: &str) -> Option<&Description> {
        self.descriptions.as_ref()?.get(name)
    }

    pub(super) fn info(&self, name: &str) -> Result<&TensorInfo> {
        self.header.info(name).ok_or_else(|| {
            let path = self.source.path.display();
            Error::argument("fp8::Checkpoint", format!("{path} has no tensor {name:?}"))
        })
    }

    pub(super) fn bytes(&self, name: &str) -> Result<Vec<u8>> {
        let (start, end) = self.info(name)?.data_offsets;
        let what = format!("tensor {name:?}");
        self.source
            .read(&what, self.data_start + start as u64, (end - start) as u64)
    }
}
