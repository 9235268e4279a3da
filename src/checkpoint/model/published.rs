//! How other programs store the scales of FP8 weights.
//!
//! Despite their names, `weight_scale` and `weight_scale_inv` both multiply the decoded code.

use std::collections::BTreeMap;

use candle_core::{CpuStorage, DType, Device, Tensor};
use serde_json::Value;

use super::files::Files;
use crate::dispatch;
use crate::error::Result;
use crate::fp8::{Format, Quantized, Scaling, Stored};

const SCALE: &str = "_scale";
const SCALE_INV: &str = "_scale_inv";
const ZERO_POINT: &str = "_zero_point";
/// Parts of schemes that are not plain FP8: packed codes, two levels of scale, reordered groups.
const FOREIGN_PARTS: [&str; 4] = [
    "weight_packed",
    "weight_global_scale",
    "weight_scale_2",
    "weight_g_idx",
];
const DEEPSEEK_BLOCK: Scaling = Scaling::Block {
    rows: 128,
    cols: 128,
};
const MX_GROUP: Scaling = Scaling::Block { rows: 1, cols: 32 };

/// What turns one weight's codes into values.
#[derive(Debug)]
pub(super) struct Scale {
    pub(super) name: String,
    pub(super) format: Format,
    pub(super) scaling: Scaling,
    /// The number of blocks along each of the weight's axes.
    pub(super) dims: Vec<usize>,
}

impl Scale {
    pub(super) fn read(&self, files: &Files) -> Result<Vec<f32>> {
        // MX checkpoints store E8M0 exponents as bytes.
        let values = numbers(files, &self.name, |byte| {
            2f64.powi(i32::from(byte) - 127) as f32
        })?;
        match values.iter().find(|value| !value.is_finite()) {
            Some(value) => Err(files.invalid(
                &self.name,
                format!("holds {value}, but scales must be finite"),
            )),
            None => Ok(values),
        }
    }
}

pub(super) fn zero_point(weight: &str) -> String {
    format!("{weight}{ZERO_POINT}")
}

/// The checked scale of every FP8 tensor that our own metadata does not describe.
pub(super) fn find_scales(files: &Files) -> Result<BTreeMap<String, Scale>> {
    if let Some(name) = files
        .names()
        .find(|name| FOREIGN_PARTS.iter().any(|part| name.ends_with(part)))
    {
        return Err(files.invalid(
            name,
            "belongs to a scheme other than plain FP8, which cannot be loaded",
        ));
    }
    let mut weights = Vec::new();
    for name in files.names().filter(|name| !name.ends_with(ZERO_POINT)) {
        let Some(file) = files.holding(name).filter(|file| !file.is_quantized(name)) else {
            continue;
        };
        let scales = [SCALE, SCALE_INV].map(|suffix| format!("{name}{suffix}"));
        let scales: Vec<_> = scales
            .into_iter()
            .filter(|scale| files.holding(scale).is_some())
            .collect();
        // Parameters such as `logit` and `logit_scale` have nothing to do with each other.
        if file.format(name).is_some() || name.ends_with("weight") && !scales.is_empty() {
            weights.push((name, file.format(name), scales));
        }
    }
    if weights.is_empty() {
        return Ok(BTreeMap::new());
    }

    let declared = Declared::from_config(&files.config()?);
    let mut found = BTreeMap::new();
    for (weight, format, scales) in weights {
        let reason = match (format, scales.as_slice()) {
            (Some(format), [scale]) => {
                found.insert(
                    weight.into(),
                    checked_scale(files, weight, format, scale, &declared)?,
                );
                continue;
            }
            (None, _) if declared.is_uncompressed => continue,
            (None, _) => "has a scale but is not FP8, so what its values mean is unknown".into(),
            (Some(format), []) => {
                format!("is {format}, but neither {weight}{SCALE} nor {weight}{SCALE_INV} exists")
            }
            (Some(_), _) => format!("has two scales: {}", scales.join(" and ")),
        };
        return Err(files.invalid(weight, reason));
    }
    Ok(found)
}

fn checked_scale(
    files: &Files,
    weight: &str,
    format: Format,
    name: &str,
    declared: &Declared,
) -> Result<Scale> {
    let [dims, stored] = [weight, name].map(|name| files.shape(name).unwrap_or_default());
    let candidates: &[Scaling] = match &declared.scalings[..] {
        [] if name.ends_with(SCALE) => &[Scaling::Tensor, Scaling::Row, DEEPSEEK_BLOCK, MX_GROUP],
        [] if stored.len() < 2 => &[Scaling::Tensor],
        [] => &[DEEPSEEK_BLOCK, MX_GROUP],
        declared => declared,
    };
    let mut fitting = candidates
        .iter()
        .copied()
        .filter(|&scaling| fits(scaling, dims, stored));
    let Some(scaling) = fitting.next() else {
        let needs = candidates
            .iter()
            .map(|scaling| format!("{:?} for {scaling} scaling", scaling.scale_dims(dims)));
        let needs = needs.collect::<Vec<_>>().join(", or ");
        let reason =
            format!("has shape {dims:?} and its scale {stored:?}, but the scale must be {needs}");
        return Err(files.invalid(weight, reason));
    };
    if let Some(other) = fitting.find(|&other| extent(other, dims) != extent(scaling, dims)) {
        return Err(files.invalid(
            weight,
            format!("has a scale that fits both {scaling} and {other} scaling"),
        ));
    }

    let offsets = zero_point(weight);
    if files.holding(&offsets).is_some()
        && numbers(files, &offsets, f32::from)?
            .iter()
            .any(|&offset| offset != 0.0)
    {
        return Err(files.invalid(&offsets, "is not zero, and asymmetric FP8 cannot be loaded"));
    }
    let scale = Scale {
        name: name.into(),
        format,
        scaling,
        dims: scaling.scale_dims(dims),
    };
    scale.read(files)?;
    Ok(scale)
}

/// Writers differ in whether they keep axes of size 1.
fn fits(scaling: Scaling, dims: &[usize], stored: &[usize]) -> bool {
    let needed = scaling.scale_dims(dims);
    match scaling {
        Scaling::Tensor => stored.iter().all(|&size| size == 1),
        Scaling::Row => stored == needed || Some(stored) == dims.split_last().map(|split| split.1),
        _ => stored == needed,
    }
}

/// The rows and columns of this weight that share a scale.
fn extent(scaling: Scaling, dims: &[usize]) -> (usize, usize) {
    let (rows, cols) = scaling.tile().unwrap_or((usize::MAX, usize::MAX));
    let size = |from_end| dims.iter().rev().nth(from_end).copied().unwrap_or(1);
    (rows.min(size(1)), cols.min(size(0)))
}

/// The values of a scale or a zero point.
fn numbers(files: &Files, name: &str, of_byte: fn(u8) -> f32) -> Result<Vec<f32>> {
    let file = files
        .holding(name)
        .ok_or_else(|| files.invalid(name, "is missing"))?;
    let stored: Stored = match file.format(name) {
        Some(format) if !file.is_quantized(name) => {
            let codes = file.codes(name, &Device::Cpu)?.flatten_all()?;
            let one = Tensor::ones(
                Scaling::None.scale_dims(codes.dims()),
                DType::F32,
                &Device::Cpu,
            )?;
            Quantized::from_parts(codes, one, format, Scaling::None)?.into()
        }
        _ => file.load(name, &Device::Cpu)?,
    };
    if let Stored::Plain(tensor) = &stored {
        match dispatch::as_cpu(&tensor.storage_and_layout().0)? {
            CpuStorage::U8(bytes) | CpuStorage::F8E8M0(bytes) => {
                return Ok(bytes.iter().copied().map(of_byte).collect());
            }
            CpuStorage::F16(_) | CpuStorage::BF16(_) | CpuStorage::F32(_) | CpuStorage::F64(_) => {}
            _ => {
                return Err(files.invalid(
                    name,
                    format!("is {:?}, but must be a float", tensor.dtype()),
                ));
            }
        }
    }
    Ok(stored.to_tensor(DType::F32)?.flatten_all()?.to_vec1()?)
}

/// What `config.json` says about the weights.
struct Declared {
    /// Empty if it names none.
    scalings: Vec<Scaling>,
    /// The scales were calibrated, but the weights were saved at full width.
    is_uncompressed: bool,
}

impl Declared {
    fn from_config(config: &Value) -> Self {
        let places = [
            "/quantization_config",
            "/text_config/quantization_config",
            "/compression_config",
        ];
        let section = places
            .iter()
            .find_map(|place| config.pointer(place).filter(|section| section.is_object()));
        let section = section.unwrap_or(&Value::Null);
        let groups = section["config_groups"]
            .as_object()
            .into_iter()
            .flat_map(|groups| groups.values());
        let by_group = groups.filter_map(|group| {
            let weights = &group["weights"];
            match weights["strategy"].as_str()? {
                "tensor" => Some(Scaling::Tensor),
                "channel" => Some(Scaling::Row),
                "group" => block(&Value::from(1), &weights["group_size"]),
                "block" => block(
                    &weights["block_structure"][0],
                    &weights["block_structure"][1],
                ),
                _ => None,
            }
        });
        let overall = section
            .get("weight_block_size")
            .and_then(|sides| match sides {
                Value::Null => Some(Scaling::Tensor),
                _ => block(&sides[0], &sides[1]),
            });
        let mut scalings: Vec<_> = by_group.chain(overall).collect();
        // Some configurations have a group for each layer.
        scalings.sort_by_key(|scaling| scaling.tile());
        scalings.dedup();
        Self {
            scalings,
            is_uncompressed: section["format"] == "dense",
        }
    }
}

fn block(rows: &Value, cols: &Value) -> Option<Scaling> {
    let side = |side: &Value| {
        usize::try_from(side.as_u64()?)
            .ok()
            .filter(|&side| side > 0)
    };
    Some(Scaling::Block {
        rows: side(rows)?,
        cols: side(cols)?,
    })
}
