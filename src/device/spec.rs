//! The ways to name a device.

use std::ops::Deref;

use candle_core::{Device, DeviceLocation};

use super::current_gpu;
use crate::error::{Error, Location, Result};
use crate::runtime::{self, PerGpu};

/// Anything that names a device.
///
/// | Form | Meaning |
/// |---|---|
/// | `"cpu"`, `"cuda:1"`, as `&str` or `String` | That device. Letter case and outer spaces do not matter |
/// | `"cuda"` | The [current GPU](crate::cuda::current_device) |
/// | `usize`, `u32`, `i32`, `i64` | The GPU with that ordinal |
/// | [`DeviceLocation`] | That device |
/// | [`Device`], `&Device` | That very handle, even if it is not [ours](crate::device()) |
///
/// Naming a device opens nothing. The trait is sealed.
pub trait IntoDevice: sealed::Sealed {}

impl<T: sealed::Sealed> IntoDevice for T {}

mod sealed {
    pub trait Sealed {
        fn into_spec(self) -> crate::Result<super::Spec>;
    }
}

#[derive(Debug)]
pub enum Spec {
    Location(DeviceLocation),
    CurrentGpu,
    /// An error everywhere but in `cuda::set_device`.
    Negative(i64),
    Handle(Handle),
}

/// A `Device` that is cheap to move. Cloning a GPU's updates seven reference counts.
#[derive(Clone, Debug)]
pub enum Handle {
    Registered(&'static Device),
    Other(Box<Device>),
}

impl Handle {
    pub(super) fn of(device: &Device) -> Self {
        let registered = match device.location() {
            DeviceLocation::Cuda { gpu_id } => runtime::registered(gpu_id),
            _ => Some(&Device::Cpu),
        };
        let same = registered.filter(|registered| registered.same_device(device));
        same.map_or_else(|| Self::Other(Box::new(device.clone())), Self::Registered)
    }
}

impl Deref for Handle {
    type Target = Device;

    fn deref(&self) -> &Device {
        match self {
            Self::Registered(device) => device,
            Self::Other(device) => device,
        }
    }
}

impl Spec {
    fn gpu(gpu_id: usize) -> Self {
        Self::Location(DeviceLocation::Cuda { gpu_id })
    }

    #[inline]
    pub(super) fn parse(text: &str) -> Result<Self> {
        let name = text.trim();
        let (kind, index) = match name.split_at_checked("cuda".len()) {
            Some((kind, rest)) if rest.starts_with(':') => (kind, Some(&rest[1..])),
            _ => (name, None),
        };
        let is_cuda = kind.eq_ignore_ascii_case("cuda");
        let spec = match index {
            None if is_cuda => Some(Self::CurrentGpu),
            None if kind.eq_ignore_ascii_case("cpu") => Some(Self::Location(DeviceLocation::Cpu)),
            Some(index) if is_cuda && !index.starts_with('+') => index.parse().ok().map(Self::gpu),
            _ => None,
        };
        spec.ok_or_else(|| Error::InvalidDevice {
            input: text.to_owned(),
            reason: "expected `cpu`, `cuda`, or `cuda:N` with N from 0".into(),
        })
    }

    #[inline]
    pub(super) fn location(&self) -> Result<DeviceLocation> {
        match self {
            Self::Location(location) => Ok(*location),
            Self::CurrentGpu => Ok(DeviceLocation::Cuda {
                gpu_id: current_gpu()?,
            }),
            Self::Handle(device) => Ok(device.location()),
            Self::Negative(index) => Err(Error::InvalidDevice {
                input: index.to_string(),
                reason: "a GPU index cannot be negative".into(),
            }),
        }
    }

    pub(super) fn gpu_ordinal(&self) -> Result<usize> {
        match self.location()? {
            DeviceLocation::Cuda { gpu_id } => Ok(gpu_id),
            other => Err(Error::InvalidDevice {
                input: Location(other).to_string(),
                reason: "expected a CUDA device, such as `cuda` or `cuda:0`".into(),
            }),
        }
    }

    #[inline]
    pub(super) fn open(self) -> Result<Handle> {
        static METAL: PerGpu<Device> = PerGpu::new();
        if let Self::Handle(device) = self {
            return Ok(device);
        }
        Ok(Handle::Registered(match self.location()? {
            DeviceLocation::Cpu => &Device::Cpu,
            DeviceLocation::Cuda { gpu_id } => runtime::open(gpu_id)?,
            DeviceLocation::Metal { gpu_id } => {
                METAL.get_or_try_init(gpu_id, || Ok(Device::new_metal(gpu_id)?))?
            }
        }))
    }
}

/// Where `spec` points. It opens nothing, and does not check that the device exists.
pub(crate) fn locate(spec: impl IntoDevice) -> Result<DeviceLocation> {
    spec.into_spec()?.location()
}

/// As [`locate`], for the functions that take only GPUs.
pub(crate) fn gpu_ordinal(spec: impl IntoDevice) -> Result<usize> {
    spec.into_spec()?.gpu_ordinal()
}

macro_rules! into_spec {
    ($($type:ty),+ => |$value:ident| $spec:expr) => {$(
        impl sealed::Sealed for $type {
            #[inline]
            fn into_spec(self) -> Result<Spec> {
                let $value = self;
                $spec
            }
        }
    )+};
}

into_spec!(&str, &String => |text| Spec::parse(text));
into_spec!(String => |text| Spec::parse(&text));
into_spec!(usize => |index| Ok(Spec::gpu(index)));
into_spec!(u32, i32 => |index| i64::from(index).into_spec());
into_spec!(i64 => |index| Ok(usize::try_from(index).map_or(Spec::Negative(index), Spec::gpu)));
into_spec!(DeviceLocation => |location| Ok(Spec::Location(location)));
into_spec!(&Device => |device| Ok(Spec::Handle(Handle::of(device))));
into_spec!(Device => |device| (&device).into_spec());

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn case_and_outer_spaces_are_ignored() {
        assert_eq!(locate(" CPU\r\n").unwrap(), DeviceLocation::Cpu);
        assert_eq!(gpu_ordinal("\tCuda:12 ").unwrap(), 12);
        assert!(matches!(Spec::parse(" CUDA "), Ok(Spec::CurrentGpu)));
    }

    #[test]
    fn malformed_text_is_shown_in_the_error() {
        let huge = "cuda:99999999999999999999999";
        for text in [
            "", "cuda:", "cuda:-1", "cuda:+1", "cuda:1:2", "cpu:0", "gpu", "1", huge,
        ] {
            let message = locate(text).unwrap_err().to_string();
            assert!(message.contains(&format!("{text:?}")), "{message}");
        }
    }

    #[test]
    fn fuzzed_text_is_refused_or_means_what_it_says() {
        let pieces = [
            "cuda", "CPU", ":", "0", "7", "-", "+", " ", "é", "\0", "\u{3000}",
        ];
        let mut rng = StdRng::seed_from_u64(0);
        for _ in 0..20_000 {
            let count = rng.random_range(0..6);
            let text: String = (0..count)
                .map(|_| *pieces.choose(&mut rng).unwrap())
                .collect();
            let clean = text.trim().to_lowercase();
            match Spec::parse(&text) {
                Ok(Spec::CurrentGpu) => assert_eq!(clean, "cuda"),
                Ok(Spec::Location(DeviceLocation::Cuda { gpu_id })) => {
                    assert_eq!(clean.strip_prefix("cuda:").unwrap().parse(), Ok(gpu_id));
                }
                Ok(_) => assert_eq!(clean, "cpu"),
                Err(error) => {
                    assert!(matches!(error, Error::InvalidDevice { input, .. } if input == text))
                }
            }
        }
    }
}
