//! From tensors to a kernel: the checks, the locks, and the choice of device and dtype.

use std::ops::Deref;

use candle_core::{Device, Storage, StorageRef, Tensor};

use super::ensure_same_location;
use crate::error::{Error, Result, Unavailable};

/// Evaluates the arm for a device. The second is compiled only with the `cuda` feature.
macro_rules! on_device {
    ($op:expr, $device:expr, cpu => $cpu:expr, cuda($handle:pat) => $cuda:expr $(,)?) => {
        match $device {
            candle_core::Device::Cpu => $cpu,
            #[cfg(feature = "cuda")]
            candle_core::Device::Cuda($handle) => $cuda,
            other => Err($crate::dispatch::no_kernel($op, other)),
        }
    };
}

/// Calls `cpu::function::<T>(arguments, views)` or `cuda::function::<T>(device, arguments, views)`.
///
/// The inputs come after the semicolon. Each is a `&Tensor`, which becomes a [`View`], or an
/// `Option` of one. The first decides the device and, unless a dtype is given, `T`. `$dtypes` names
/// the macro that lists what `T` may be; without it, the function is not generic.
macro_rules! kernel {
    ($op:expr, $function:ident($($argument:expr),*; $($input:ident),+)) => {
        $crate::dispatch::kernel!(
            @locked $op, locks, [$($input),+],
            cpu::$function($($argument,)* $($input.view(&locks)),+),
            device => cuda::$function(device, $($argument,)* $($input.view(&locks)),+)
        )
    };
    ($op:expr, $dtypes:ident, $function:ident($($argument:expr),*; $first:ident $(, $input:ident)*)) => {
        $crate::dispatch::kernel!(
            $op, $dtypes($first.dtype()), $function($($argument),*; $first $(, $input)*)
        )
    };
    ($op:expr, $dtypes:ident($dtype:expr), $function:ident($($argument:expr),*; $($input:ident),+)) => {
        $crate::dispatch::kernel!(
            @locked $op, locks, [$($input),+],
            $crate::dispatch::$dtypes!($dtype, $op, T => {
                cpu::$function::<T>($($argument,)* $($input.view(&locks)),+)
            }),
            device => $crate::dispatch::$dtypes!($dtype, $op, T => {
                cuda::$function::<T>(device, $($argument,)* $($input.view(&locks)),+)
            })
        )
    };
    (@locked $op:expr, $locks:ident, [$($input:ident),+], $cpu:expr, $device:ident => $cuda:expr) => {{
        use $crate::dispatch::{Locks, Operand};
        Locks::new($op, &[$($input.tensor()),+]).and_then(|$locks| {
            $crate::dispatch::on_device!(
                $op,
                $locks.device(),
                cpu => $cpu,
                cuda($device) => $locks.ordered($device, || $cuda),
            )
        })
    }};
}

pub(crate) use {kernel, on_device};

pub(crate) fn no_kernel(op: &'static str, device: &Device) -> Error {
    match device {
        Device::Cuda(_) => Unavailable::NotCompiled.into(),
        _ => Error::unsupported(op, "runs on the CPU and on CUDA, not on Metal"),
    }
}

/// The read locks of a kernel's inputs, of which there is at least one.
pub(crate) struct Locks<'a>(Vec<(&'a Tensor, StorageRef<'a>)>);

impl<'a> Locks<'a> {
    pub(crate) fn new(op: &'static str, inputs: &[Option<&'a Tensor>]) -> Result<Self> {
        crate::runtime::report_deferred()?;
        let tensors = || inputs.iter().flatten().copied();
        ensure_same_location(op, tensors())?;
        // Inputs may share storage, and a second plain read would wait behind a writer that waits
        // for the first. So each lock is found while none is held, and then taken recursively.
        let locks: Vec<_> = tensors()
            .map(|tensor| StorageRef::rwlock(&tensor.storage_and_layout().0))
            .collect();
        let guards = locks.into_iter().map(|lock| lock.read_recursive());
        Ok(Self(tensors().zip(guards).collect()))
    }

    pub(crate) fn device(&self) -> &'a Device {
        self.0[0].0.device()
    }

    /// Runs `work` on `device`'s stream, in order with the streams of inputs from other handles.
    #[cfg(feature = "cuda")]
    pub(crate) fn ordered<R>(
        &self,
        device: &candle_core::CudaDevice,
        work: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        super::gpu::with_addresses(device, self.0.iter().map(|(tensor, _)| *tensor), work)
    }
}

/// A tensor whose storage is locked for reading.
#[derive(Clone, Copy)]
pub(crate) struct View<'a> {
    tensor: &'a Tensor,
    storage: &'a Storage,
    /// Where the kernel runs, which may be another handle of the tensor's GPU.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    pub(super) worker: &'a Device,
}

impl<'a> View<'a> {
    pub(crate) fn storage(self) -> &'a Storage {
        self.storage
    }
}

impl Deref for View<'_> {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        self.tensor
    }
}

/// An input of [`kernel!`].
pub(crate) trait Operand<'a>: Copy {
    type View<'v>;

    fn tensor(self) -> Option<&'a Tensor>;

    /// `locks` must have been made from this operand, among others.
    fn view<'v>(self, locks: &'v Locks) -> Self::View<'v>;
}

impl<'a> Operand<'a> for &'a Tensor {
    type View<'v> = View<'v>;

    fn tensor(self) -> Option<&'a Tensor> {
        Some(self)
    }

    fn view<'v>(self, locks: &'v Locks) -> View<'v> {
        let held = locks.0.iter().find(|(tensor, _)| tensor.id() == self.id());
        let (tensor, storage) = held.expect("every operand is locked");
        View {
            tensor,
            storage,
            worker: locks.device(),
        }
    }
}

impl<'a> Operand<'a> for Option<&'a Tensor> {
    type View<'v> = Option<View<'v>>;

    fn tensor(self) -> Self {
        self
    }

    fn view<'v>(self, locks: &'v Locks) -> Option<View<'v>> {
        self.map(|tensor| tensor.view(locks))
    }
}
