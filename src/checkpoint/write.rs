//! Writing a checkpoint.

use std::path::Path;

use candle_core::{DType, Device, Tensor};
use safetensors::View;
use serde_json::{Map, json};

use super::metadata::{self, Description, Descriptions, Part};
use super::scales::Encoding;
use super::staged::Staged;
use super::{MAX_HEADER_BYTES, Stored};
use crate::fp8::Quantized;
use crate::{Error, Result, dispatch, exec, runtime};

/// Writes named tensors, quantised or plain and on any device, as one safetensors file.
///
/// It is written as by [`save_file`](crate::save_file), so an earlier one survives a failure. One
/// tensor at a time is copied to the host.
///
/// ```
/// use candle_accelerator::candle_core::{DType, Device, Tensor};
/// use candle_accelerator::fp8::{self, Checkpoint, Format, Quantizer, Scaling, Stored};
///
/// let weight = Tensor::new(&[[1f32, 3.5], [-7.0, 0.5]], &Device::Cpu)?;
/// let quantized = Quantizer::new(Format::E5M2).scaling(Scaling::Row).quantize(&weight)?;
/// let bias = Tensor::zeros(2, DType::F32, &Device::Cpu)?;
///
/// let folder = tempfile::tempdir()?;
/// let path = folder.path().join("layer.safetensors");
/// fp8::save(&path, [("weight", Stored::from(quantized)), ("bias", bias.into())])?;
///
/// let loaded = Checkpoint::open(&path)?.load("weight", &Device::Cpu)?.to_tensor(DType::F32)?;
/// assert_eq!(loaded.to_vec2::<f32>()?, weight.to_vec2::<f32>()?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
/// If two tensors would have one name in the file, an MX scale is not a power of two, a plain
/// tensor has one of candle's placeholder dtypes, the file cannot be written, or a collective
/// [was aborted](crate::distributed::Communicator#failure).
pub fn save(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (impl Into<String>, impl Into<Stored>)>,
) -> Result<()> {
    let named = tensors
        .into_iter()
        .map(|(name, stored)| (name.into(), stored.into()));
    commit([stage_tensors(path.as_ref(), &named.collect::<Vec<_>>())?])
}

/// Puts files that belong together in their places, unless the tensors in them may be void.
pub(super) fn commit(files: impl IntoIterator<Item = Staged>) -> Result<()> {
    runtime::aborted::refuse("saving")?;
    files.into_iter().try_for_each(Staged::commit)
}

/// Where a part's bytes come from.
pub(super) enum Source<'a> {
    Whole(&'a Tensor),
    Reciprocal(&'a Tensor),
    Codes(&'a Quantized),
    Scales(&'a Quantized),
}

fn refusal(name: &str, reason: &str) -> Error {
    Error::argument("fp8::save", format!("tensor {name:?} {reason}"))
}

pub(super) fn stage_tensors(path: &Path, tensors: &[(String, Stored)]) -> Result<Staged> {
    let (mut parts, mut descriptions) = (Vec::new(), Descriptions::new());
    for (name, stored) in tensors {
        match stored {
            Stored::Plain(tensor) => parts.push((plain_part(name, tensor)?, Source::Whole(tensor))),
            Stored::Quantized(quantized) => {
                let description = Description::of(quantized);
                let own = description.parts(name);
                parts.push((own.codes, Source::Codes(quantized)));
                parts.push((own.scales, Source::Scales(quantized)));
                parts.extend(
                    own.tensor_scale
                        .zip(quantized.tensor_scale.as_ref().map(Source::Whole)),
                );
                descriptions.insert(name.clone(), description);
            }
        }
    }
    stage_parts(path, parts, Some(&descriptions))
}

/// Without `descriptions`, the file is in another program's layout.
pub(super) fn stage_parts(
    path: &Path,
    mut parts: Vec<(Part, Source)>,
    descriptions: Option<&Descriptions>,
) -> Result<Staged> {
    // The widest come first, so that every part is aligned for a reader that maps the file.
    parts.sort_by(|(a, _), (b, _)| b.dtype.cmp(&a.dtype).then_with(|| a.name.cmp(&b.name)));
    let header = header(parts.iter().map(|(part, _)| part), descriptions)?;

    let failed = |cause| Error::io(path, cause);
    Staged::new(path, |file| {
        file.write_all(&header).map_err(failed)?;
        for (part, source) in parts.iter().filter(|(part, _)| !part.dims.contains(&0)) {
            file.write_all(&bytes(part, source)?).map_err(failed)?;
        }
        Ok(())
    })
}

pub(super) fn plain_part(name: &str, tensor: &Tensor) -> Result<Part> {
    let dtype = tensor.dtype();
    if matches!(
        dtype,
        DType::F4 | DType::F6E2M3 | DType::F6E3M2 | DType::F8E8M0
    ) {
        return Err(refusal(
            name,
            &format!("is {dtype:?}, whose values candle cannot read"),
        ));
    }
    dispatch::checked_len(tensor.shape(), dtype)?;
    Ok(Part {
        name: name.to_owned(),
        dtype: dtype.into(),
        dims: tensor.dims().to_vec(),
    })
}

/// The header, with its length before it. Equal contents give equal bytes.
fn header<'a>(
    parts: impl Iterator<Item = &'a Part>,
    descriptions: Option<&Descriptions>,
) -> Result<Vec<u8>> {
    let mut ours = json!({ "format": "pt" });
    if let Some(descriptions) = descriptions {
        ours[metadata::KEY] = metadata::encode(descriptions).into();
    }
    let mut entries = Map::from_iter([("__metadata__".to_owned(), ours)]);
    let mut start = 0;
    for Part { name, dtype, dims } in parts {
        let end = start + dims.iter().product::<usize>() as u128 * dtype.bitsize() as u128 / 8;
        let offsets = [start, end].map(|offset| u64::try_from(offset).ok());
        offsets[1].ok_or_else(|| refusal(name, "makes the file too large"))?;
        let entry = json!({ "dtype": dtype, "shape": dims, "data_offsets": offsets });
        if entries.insert(name.clone(), entry).is_some() {
            return Err(refusal(
                name,
                "would be in the file twice; scales take names of their own",
            ));
        }
        start = end;
    }
    let mut text = serde_json::Value::Object(entries).to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    if text.len() as u64 > MAX_HEADER_BYTES {
        return Err(Error::argument(
            "fp8::save",
            "too many tensors for one file; write several",
        ));
    }
    Ok([&(text.len() as u64).to_le_bytes(), &text[..]].concat())
}

fn bytes(part: &Part, source: &Source) -> Result<Vec<u8>> {
    // On the host, `View::data` has no copy left that could fail.
    let raw = |tensor: &Tensor| {
        Ok(exec::moved(&tensor.detach(), &Device::Cpu)?
            .data()
            .into_owned())
    };
    match source {
        Source::Whole(tensor) => raw(tensor),
        Source::Reciprocal(scale) => Ok(scale.to_scalar::<f32>()?.recip().to_le_bytes().into()),
        Source::Codes(quantized) => raw(&quantized.packed_codes()?),
        Source::Scales(Quantized {
            scale_inv,
            tensor_scale,
            ..
        }) => {
            let tensor_scale = tensor_scale.as_ref().map(Tensor::to_scalar).transpose()?;
            let encoding = Encoding::new(part.dtype, tensor_scale);
            encoding
                .encode(&scale_inv.flatten_all()?.to_vec1()?)
                .map_err(|scale| {
                    refusal(
                        &part.name,
                        &format!("holds {scale:?}, which is no {} value", part.dtype),
                    )
                })
        }
    }
}
