//! How other programs store narrow weights. `docs/fp8-checkpoints.md` has the table.
//!
//! One file can mix schemes, so each weight goes by its own tensors' names, dtypes and shapes. Whatever
//! its name, a block's scale multiplies the decoded code.

use candle_core::{DType, Device, Tensor};
use safetensors::Dtype;

use super::declared::Declared;
use super::files::Files;
use crate::checkpoint::scales::Encoding;
use crate::error::Result;
use crate::fp8::{Format, MxScale, Quantized, Scaling, pack};

/// What a layer's `weight` may have beside it as its scale.
const SCALES: [&str; 5] = [
    "weight_scale",
    "weight_scale_inv",
    "scale",
    "qscale_weight",
    "scale_weight",
];
/// Endings of tensors that change what a weight means in ways that we do not implement.
const FOREIGN_PARTS: [&str; 7] = [
    "pre_quant_scale",
    "svdquant_lora_a",
    "svdquant_lora_b",
    "weight_g_idx",
    ".qweight",
    ".qzeros",
    "weight.absmax",
];
/// Endings of tensors that mean nothing unless a weight has claimed them.
const OWNED_PARTS: [&str; 6] = [
    "weight_packed",
    "weight_scale",
    "weight_scale_inv",
    "weight_scale_2",
    "weight_global_scale",
    "qscale_weight",
];
const DEEPSEEK_BLOCK: Scaling = Scaling::Block {
    rows: 128,
    cols: 128,
};
const MX_GROUP: Scaling = Scaling::Block { rows: 1, cols: 32 };
const MX: Scaling = Scaling::Mx(MxScale::Floor);

/// A weight that another program quantised.
#[derive(Debug)]
pub(super) struct Published {
    /// Under which a model asks for it.
    pub name: String,
    /// As a model gets it.
    pub dims: Vec<usize>,
    codes: String,
    scales: String,
    upper: Option<UpperScale>,
    format: Format,
    scaling: Scaling,
    /// Whether the file has the last two axes the other way round.
    is_transposed: bool,
}

/// NVFP4's scale for the whole tensor.
#[derive(Debug)]
enum UpperScale {
    /// ModelOpt's.
    Factor(String),
    /// compressed-tensors'.
    Divisor(String),
}

impl Published {
    /// Every such weight, checked.
    pub(super) fn all(files: &Files) -> Result<Vec<Self>> {
        let declared = Declared::read(files)?;
        let ends_in =
            |name: &str, endings: &[&str]| endings.iter().any(|ending| name.ends_with(ending));
        if let Some(name) = files.names().find(|name| ends_in(name, &FOREIGN_PARTS)) {
            return Err(files.invalid(name, "belongs to a scheme that is not implemented"));
        }
        let mut all = Vec::new();
        for name in files.names().filter(|name| !is_auxiliary(name)) {
            if let Some(weight) = Self::of(files, name, &declared)? {
                weight.check(files)?;
                all.push(weight);
            }
        }
        let claimed = std::collections::BTreeSet::from_iter(all.iter().flat_map(Self::parts));
        let is_orphan = |name: &&str| {
            let is_narrow = files
                .holding(name)
                .is_some_and(|file| !file.is_quantized(name) && file.format(name).is_some());
            (is_narrow && name.ends_with("scale") || ends_in(name, &OWNED_PARTS))
                && !claimed.contains(*name)
        };
        match files.names().find(is_orphan) {
            Some(name) if !declared.is_uncompressed => {
                Err(files.invalid(name, "belongs to no weight in a layout that we know"))
            }
            _ => Ok(all),
        }
    }

    /// The weight whose codes are this tensor, if they are.
    fn of(files: &Files, codes: &str, declared: &Declared) -> Result<Option<Self>> {
        let Some(file) = files
            .holding(codes)
            .filter(|file| !file.is_quantized(codes))
        else {
            return Ok(None);
        };
        let (stored, has_bytes) = (
            files.shape(codes).unwrap_or_default(),
            matches!(files.dtype(codes), Some(Dtype::U8 | Dtype::I8)),
        );
        let weight = |name: &str, dims, scales: &str, format, scaling| Self {
            name: name.into(),
            dims,
            codes: codes.into(),
            scales: scales.into(),
            upper: None,
            format,
            scaling,
            is_transposed: false,
        };

        // gpt-oss. transformers turns its experts round, and OpenAI's own code does not.
        for (blocks, scales, is_transposed) in
            [("_blocks", "_scales", true), (".blocks", ".scales", false)]
        {
            if let Some(name) = codes.strip_suffix(blocks).filter(|_| has_bytes) {
                let [leading @ .., _, groups, 16] = stored else {
                    return Err(files.invalid(
                        codes,
                        format!("must be [.., rows, groups, 16], but is {stored:?}"),
                    ));
                };
                let mut dims = [&stored[..=leading.len()], &[32 * groups]].concat();
                if is_transposed {
                    dims.swap(leading.len(), leading.len() + 1);
                }
                return Ok(Some(Self {
                    is_transposed,
                    ..weight(name, dims, &format!("{name}{scales}"), Format::E2M1, MX)
                }));
            }
        }

        let name = codes
            .strip_suffix("_packed")
            .filter(|name| name.ends_with("weight"))
            .unwrap_or(codes);
        let is_coded = has_bytes || file.format(codes).is_some();
        let mut scales = match name.strip_suffix("weight") {
            // A norm may have a `scale` that has nothing to do with its `weight`.
            Some(layer) => Vec::from_iter(
                SCALES[..if is_coded { 5 } else { 2 }]
                    .iter()
                    .map(|scale| format!("{layer}{scale}")),
            ),
            // Nor have parameters such as `logit` and `logit_scale`.
            None if !is_coded => return Ok(None),
            None => vec![format!("{name}_scale"), format!("{name}_scale_inv")],
        };
        scales.retain(|scale| files.holding(scale).is_some());
        let reason = match (file.format(codes), &scales[..], stored) {
            (_, [_, _, ..], _) => format!("has two scales: {}", scales.join(" and ")),
            (Some(format), [scale], _) => {
                let scaling = fitting(files, codes, scale, format, declared)?;
                return Ok(Some(weight(name, stored.into(), scale, format, scaling)));
            }
            (Some(format), [], _) => {
                format!("is {format}, but neither {name}_scale nor {name}_scale_inv exists")
            }
            (None, [], _) => return Ok(None),
            (None, [_], _) if declared.is_uncompressed => return Ok(None),
            (None, [scale], _) => {
                let scaling = four_bit_scaling(files, scale).filter(|_| has_bytes);
                let (Some(scaling), [leading @ .., pairs]) = (scaling, stored) else {
                    let reason = "has a scale but is not FP8, MXFP4 or NVFP4, so what its values mean is unknown";
                    return Err(files.invalid(codes, reason.to_owned()));
                };
                let packed = weight(
                    name,
                    [leading, &[2 * pairs]].concat(),
                    scale,
                    Format::E2M1,
                    scaling,
                );
                return Ok(Some(Self {
                    upper: UpperScale::of(files, name, scaling)?,
                    ..packed
                }));
            }
        };
        Err(files.invalid(codes, reason))
    }

    fn check(&self, files: &Files) -> Result<()> {
        if self.name != self.codes && files.holding(&self.name).is_some() {
            return Err(files.invalid(&self.name, format!("is also stored as {}", self.codes)));
        }
        let (needed, stored) = (
            self.scaling.scale_dims(&self.stored_dims()),
            files.shape(&self.scales),
        );
        if self.format.is_packed() && stored.is_some_and(|stored| stored != needed) {
            let reason = format!(
                "is {:?}, but {} in {} needs {needed:?}",
                stored.unwrap_or_default(),
                self.name,
                self.scaling
            );
            return Err(files.invalid(&self.scales, reason));
        }
        let offsets = self.zero_point();
        if files.holding(&offsets).is_some()
            && numbers(files, &offsets, false)?
                .iter()
                .any(|&offset| offset != 0.0)
        {
            return Err(files.invalid(
                &offsets,
                "is not zero, and asymmetric weights cannot be loaded",
            ));
        }
        self.read_scales(files).map(drop)
    }

    /// The tensors that it takes the place of. A model that knew a scale's name would apply it a second time.
    pub(super) fn parts(&self) -> impl Iterator<Item = String> {
        let upper = self
            .upper
            .as_ref()
            .map(|(UpperScale::Factor(name) | UpperScale::Divisor(name))| name.clone());
        [self.codes.clone(), self.scales.clone(), self.zero_point()]
            .into_iter()
            .chain(upper)
    }

    /// On the CPU.
    pub(super) fn load(&self, files: &Files) -> candle_core::Result<Quantized> {
        let (dims, bytes, (scales, tensor_scale)) = (
            self.stored_dims(),
            files.bytes(&self.codes)?,
            self.read_scales(files)?,
        );
        let codes = if self.format.is_packed() {
            pack::unpack(&bytes, &dims)?
        } else {
            bytes
        };
        let scales = Tensor::from_vec(scales, self.scaling.scale_dims(&dims), &Device::Cpu)?;
        let codes = Tensor::from_vec(codes, dims, &Device::Cpu)?;
        if self.is_transposed {
            return Quantized::from_parts(
                codes.t()?,
                scales.t()?,
                self.format,
                Scaling::Block { rows: 32, cols: 1 },
            );
        }
        let tensor_scale = tensor_scale
            .map(|scale| Tensor::new(scale, &Device::Cpu))
            .transpose()?;
        Ok(Quantized {
            tensor_scale,
            ..Quantized::from_parts(codes, scales, self.format, self.scaling)?
        })
    }

    fn stored_dims(&self) -> Vec<usize> {
        let (mut dims, rank) = (self.dims.clone(), self.dims.len());
        if self.is_transposed {
            dims.swap(rank - 2, rank - 1);
        }
        dims
    }

    fn zero_point(&self) -> String {
        format!("{}_zero_point", self.name)
    }

    /// Each block's whole scale, and any factor that they are E4M3 multiples of.
    fn read_scales(&self, files: &Files) -> Result<(Vec<f32>, Option<f32>)> {
        let single = |name: &str| match numbers(files, name, false)?[..] {
            [value] => Ok(value),
            _ => Err(files.invalid(name, "must hold one value")),
        };
        let (mut scales, mut factor) = (numbers(files, &self.scales, true)?, None);
        let mut blamed = &self.scales;
        let is_finite = |scales: &[f32]| scales.iter().all(|scale| scale.is_finite());
        match &self.upper {
            Some(UpperScale::Factor(name)) if is_finite(&scales) => {
                let upper = single(name)?;
                scales.iter_mut().for_each(|scale| *scale *= upper);
                (factor, blamed) = (Some(upper), name);
            }
            Some(UpperScale::Divisor(name)) if is_finite(&scales) => {
                let upper = single(name)?;
                // Dividing by infinity would make every weight zero.
                let upper = if upper.is_finite() { upper } else { f32::NAN };
                scales.iter_mut().for_each(|scale| *scale /= upper);
                blamed = name;
            }
            _ => {}
        }
        match scales.iter().find(|scale| !scale.is_finite()) {
            Some(scale) if *blamed == self.scales => {
                Err(files.invalid(blamed, format!("holds {scale}, but scales must be finite")))
            }
            Some(scale) => Err(files.invalid(
                blamed,
                format!("makes a scale {scale}, but scales must be finite"),
            )),
            None => Ok((scales, factor)),
        }
    }
}

impl UpperScale {
    fn of(files: &Files, weight: &str, scaling: Scaling) -> Result<Option<Self>> {
        let (factor, divisor) = (
            format!("{weight}_scale_2"),
            format!("{weight}_global_scale"),
        );
        match [&factor, &divisor].map(|name| files.holding(name).is_some()) {
            _ if scaling != Scaling::Nvfp4 => Ok(None),
            [true, false] => Ok(Some(Self::Factor(factor))),
            [false, true] => Ok(Some(Self::Divisor(divisor))),
            _ => Err(files.invalid(
                weight,
                format!("is NVFP4, and needs exactly one of {factor} and {divisor}"),
            )),
        }
    }
}

/// Such a tensor may have an FP8 dtype without being a weight.
fn is_auxiliary(name: &str) -> bool {
    name.ends_with("_zero_point")
        || name.ends_with("scale")
        || SCALES.iter().any(|scale| name.ends_with(scale))
}

/// The scales' dtype tells the two apart, and both from INT8.
fn four_bit_scaling(files: &Files, scales: &str) -> Option<Scaling> {
    match files.dtype(scales)? {
        Dtype::U8 | Dtype::F8_E8M0 => Some(MX),
        Dtype::F8_E4M3 => Some(Scaling::Nvfp4),
        _ => None,
    }
}

/// The one scaling that gives an FP8 weight such a scale.
fn fitting(
    files: &Files,
    weight: &str,
    scale: &str,
    format: Format,
    declared: &Declared,
) -> Result<Scaling> {
    let [dims, stored] = [weight, scale].map(|name| files.shape(name).unwrap_or_default());
    let candidates: &[Scaling] = match &declared.scalings[..] {
        [] if scale.ends_with("_scale") => {
            &[Scaling::Tensor, Scaling::Row, DEEPSEEK_BLOCK, MX_GROUP]
        }
        [] => &[Scaling::Tensor, DEEPSEEK_BLOCK, MX_GROUP],
        declared => declared,
    };
    if let (&[experts @ (2..), rows @ (1..), cols @ (1..)], true) =
        (dims, candidates.contains(&Scaling::Tensor))
        && stored == [experts, 1, 1]
    {
        // Each expert counts as a tensor.
        return Ok(Scaling::Block { rows, cols });
    }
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
    let is_mx =
        extent(scaling, dims) == extent(MX, dims) && four_bit_scaling(files, scale) == Some(MX);
    Ok(if is_mx && MX.validate(format).is_ok() {
        MX
    } else {
        scaling
    })
}

/// Writers differ in their axes of size 1.
fn fits(scaling: Scaling, dims: &[usize], stored: &[usize]) -> bool {
    let needed = scaling.scale_dims(dims);
    match (scaling, stored) {
        (Scaling::Tensor, _) => stored.iter().all(|&size| size == 1),
        (Scaling::Row, _) => {
            stored == needed || Some(stored) == dims.split_last().map(|split| split.1)
        }
        // ModelOpt leaves one for each side of a block.
        (_, &[down, 1, across, 1]) if needed.len() == 2 => needed == [down, across],
        _ => stored == needed,
    }
}

/// The rows and columns of this weight that share a scale.
fn extent(scaling: Scaling, dims: &[usize]) -> (usize, usize) {
    let (rows, cols) = scaling.tile().unwrap_or((usize::MAX, usize::MAX));
    let size = |from_end| dims.iter().rev().nth(from_end).copied().unwrap_or(1);
    (rows.min(size(1)), cols.min(size(0)))
}

/// The values of a scale or a zero point. Plain bytes may be E8M0 `exponents`.
fn numbers(files: &Files, name: &str, exponents: bool) -> Result<Vec<f32>> {
    let file = files.holding(name).filter(|file| !file.is_quantized(name));
    let file = file.ok_or_else(|| files.invalid(name, "is missing"))?;
    match (file.info(name)?.dtype, file.format(name)) {
        (_, Some(format)) => {
            let codec = format.codec();
            Ok(file
                .bytes(name)?
                .into_iter()
                .map(|code| codec.decode(code))
                .collect())
        }
        (Dtype::U8 | Dtype::F8_E8M0, _) if exponents => {
            Ok(Encoding::E8M0.decode(&file.bytes(name)?))
        }
        (Dtype::U8, _) => Ok(file.bytes(name)?.into_iter().map(f32::from).collect()),
        (Dtype::F16 | Dtype::BF16 | Dtype::F32 | Dtype::F64, _) => Ok(file
            .load(name, &Device::Cpu)?
            .to_tensor(DType::F32)?
            .flatten_all()?
            .to_vec1()?),
        (other, _) => Err(files.invalid(name, format!("is {other}, but must be a float"))),
    }
}
