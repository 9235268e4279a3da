//! `torch.cuda` for [candle](candle_core), as an ordinary dependency.
//!
//! It hands out plain candle `Device`s and `Tensor`s, and its [`nn`] is a drop-in for candle-nn
//! with which existing models train.
//!
//! ```
//! use candle_accelerator::candle_core::DType;
//! use candle_accelerator::{self as accel, cuda, fp8};
//!
//! accel::manual_seed(7);
//! // The GPU of this rank, or else the CPU.
//! let _scope = accel::set_device(accel::detect_default_device()?)?;
//! // The same bits on every device.
//! let x = accel::randn((64, 128), DType::F32)?;
//! let y = fp8::Quantizer::new(fp8::Format::E4M3).scaling(fp8::Scaling::Row).emulate(&x)?;
//! assert_eq!(y.shape(), x.shape());
//! cuda::empty_cache()?;
//! # Ok::<(), accel::Error>(())
//! ```
//!
//! # One API in every build
//!
//! The default build needs no CUDA toolkit and runs on the CPU. The `cuda` feature adds the GPUs,
//! and on Linux that binary still starts on a machine without any. No item depends on the feature,
//! so your code needs no `cfg`. When a GPU cannot be used, [`cuda::availability`] says why, and
//! [`doctor()`] describes the whole machine.
//!
//! # One handle per GPU
//!
//! Get devices from [`device()`] or [`detect_default_device`], not from `Device::new_cuda`. Each
//! stock handle has its own stream, and candle does not check that an op's inputs share one, so
//! tensors from two handles race silently. Our handle is the same on every thread, and its tensors
//! can cross threads. To move them to another GPU, use [`SupportsDeviceTransfer`].
//!
//! # Where to look
//!
//! | To | See |
//! |---|---|
//! | train a model, with every gradient | [`nn`], [`nn::loss::CrossEntropy`], [`CachingAllocator`] |
//! | fine-tune one, or train it in BF16 or FP8 | [`autocast`], [`no_grad`], [`nn::Lora`], [`nn::optim`], [`nn::recompute()`] |
//! | choose where new tensors go | [`set_device`], [`with_device`], [`zeros`] and its kin |
//! | ask about the hardware | [`platform`], [`cuda::properties`] |
//! | see, return or bound GPU memory | [`cuda::memory_stats`], [`cuda::empty_cache`], [`cuda::set_memory_limit`] |
//! | repeat a run | [`manual_seed`], [`random`], [`nn::var_builder()`], [`nn::Dropout`] |
//! | stop and resume one | [`nn::TrainingState`] |
//! | make small steps fast | [`Graph`], [`nn::AdamW`], [`Prefetch`] |
//! | time GPU work | [`Timer`] |
//! | try FP8 | [`fp8`], [`nn::emulate_weights`], [`nn::Fp8Linear`], [`nn::Fp8Checkpoint`] |
//! | serve from FP8 or FP4 weights | [`nn::quantize_weights`], [`nn::kv_cache::DecodeCache`], [`random::TokenSampler`] |
//! | attend over long sequences | [`nn::attention()`] |
//! | train on several GPUs | [`distributed`] |
//!
//! # Errors
//!
//! What computes a tensor returns [`candle_core::Result`], and all else that can fail returns our
//! [`Result`]. `?` converts both ways, and keeps the typed [`Error`].

mod backend;
mod checkpoint;
pub mod cuda;
mod device;
mod dispatch;
pub mod distributed;
mod doctor;
mod env;
mod error;
mod exec;
pub mod fp8;
mod gemm_benchmark;
mod memory;
pub mod nn;
mod ops;
pub mod platform;
mod query;
pub mod random;
mod runtime;
mod tensor;

#[doc(no_inline)]
pub use nn as candle_nn;
pub use {::rand, candle_core, float8, half};

pub use checkpoint::save_file;
pub use device::{
    DeviceContext, DeviceGuard, IntoDevice, StandardDeviceContext, current_device,
    detect_default_device, device, device_name, set_device, with_device,
};
pub use dispatch::Precision;
pub use doctor::{DoctorReport, doctor};
pub use error::{Error, Result, Unavailable};
pub use exec::{
    Graph, HoldsTensors, Prefetch, Prefetched, Scopes, SupportsDeviceTransfer, Timer, autocast,
    no_grad,
};
/// An allocator that keeps freed CPU memory for reuse, which spares each training step its page
/// faults. A program opts in with one line:
///
/// ```
/// #[global_allocator]
/// static ALLOCATOR: candle_accelerator::CachingAllocator = candle_accelerator::CachingAllocator;
/// ```
///
#[doc(inline)]
pub use mimalloc::MiMalloc as CachingAllocator;
pub use random::manual_seed;
pub use tensor::typed::{dtype_availability, supports_dtype};
pub use tensor::{arange, full, ones, rand, randn, tensor, zeros};

/// The manual, so that its examples are doctests.
#[cfg(doctest)]
mod manual {
    macro_rules! pages {
        ($($name:ident: $path:literal,)+) => {$(
            #[doc = include_str!($path)]
            mod $name {}
        )+};
    }

    pages! {
        readme: "../README.md",
        attention: "../docs/attention.md",
        devices: "../docs/devices.md",
        distributed: "../docs/distributed.md",
        fp8: "../docs/fp8.md",
        fp8_checkpoints: "../docs/fp8-checkpoints.md",
        fp8_models: "../docs/fp8-models.md",
        graphs: "../docs/graphs.md",
        layers: "../docs/layers.md",
        memory: "../docs/memory.md",
        randomness: "../docs/randomness.md",
        serving: "../docs/serving.md",
        small_nets: "../docs/small-nets.md",
        training: "../docs/training.md",
    }
}
