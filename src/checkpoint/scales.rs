//! Scales as the bytes of a file.

use safetensors::Dtype;

use crate::fp8::Format;
use crate::fp8::codec::{Codec, MANTISSA_BITS};

#[derive(Clone, Copy)]
pub(super) enum Encoding {
    F32,
    /// MX: an exponent alone.
    E8M0,
    /// NVFP4: a multiple of this tensor scale.
    E4M3(Codec, f32),
}

impl Encoding {
    pub(super) fn new(dtype: Dtype, tensor_scale: Option<f32>) -> Self {
        match tensor_scale {
            Some(tensor_scale) => Self::E4M3(Format::E4M3.codec(), tensor_scale),
            None if matches!(dtype, Dtype::F8_E8M0 | Dtype::U8) => Self::E8M0,
            None => Self::F32,
        }
    }

    /// The error is a scale that this encoding cannot hold exactly.
    pub(super) fn encode(self, scales: &[f32]) -> Result<Vec<u8>, f32> {
        let bytes: Vec<u8> = match self {
            Self::F32 => {
                return Ok(scales
                    .iter()
                    .flat_map(|scale| scale.to_le_bytes())
                    .collect());
            }
            Self::E8M0 => scales
                .iter()
                .map(|scale| (scale.to_bits() >> MANTISSA_BITS) as u8)
                .collect(),
            Self::E4M3(codec, unit) => scales
                .iter()
                .map(|scale| codec.code(codec.nearest(scale / unit)))
                .collect(),
        };
        let is_changed = |(old, new): &(f32, f32)| old != new && !(old.is_nan() && new.is_nan());
        match scales
            .iter()
            .copied()
            .zip(self.decode(&bytes))
            .find(is_changed)
        {
            Some((scale, _)) => Err(scale),
            None => Ok(bytes),
        }
    }

    pub(super) fn decode(self, bytes: &[u8]) -> Vec<f32> {
        match self {
            Self::F32 => bytes
                .as_chunks()
                .0
                .iter()
                .map(|&word| f32::from_le_bytes(word))
                .collect(),
            Self::E8M0 => bytes.iter().map(|&code| decode_e8m0(code)).collect(),
            Self::E4M3(codec, unit) => bytes
                .iter()
                .map(|&code| unit * codec.decode(code))
                .collect(),
        }
    }
}

fn decode_e8m0(code: u8) -> f32 {
    match code {
        0 => f32::MIN_POSITIVE / 2.0,
        u8::MAX => f32::NAN,
        _ => f32::from_bits(u32::from(code) << MANTISSA_BITS),
    }
}
