//! Launching our kernels.

use std::sync::Arc;

use candle_core::{CudaDevice, DType};
use cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
use cudarc::driver::{CudaFunction, CudaStream, LaunchArgs, LaunchConfig, PushKernelArg};

use crate::error::{During, Error, Result};
use crate::platform;

/// The PTX of `kernels/$name.cu`, as a [`Module`].
macro_rules! module {
    ($name:literal) => {
        $crate::runtime::Module {
            name: concat!("candle_accelerator::", $name),
            ptx: include_str!(concat!(env!("OUT_DIR"), "/", $name, ".ptx")),
        }
    };
}
pub(crate) use module;

/// One file of kernels, which each handle loads at its first use.
///
/// A launch reads `MODULE.kernel(device, "name")?.arg(&input).arg(&mut output).launch(grid)`.
pub(crate) struct Module {
    pub name: &'static str,
    pub ptx: &'static str,
}

impl Module {
    pub(crate) fn kernel(&self, device: &CudaDevice, name: &str) -> Result<Kernel> {
        platform::ensure_not_forked()?;
        super::bind(device)?;
        let function = device.get_or_load_custom_func(name, self.name, self.ptx)?;
        Ok(Kernel {
            function: function.into_cuda_function(),
            stream: device.cuda_stream(),
        })
    }

    /// Whether it was compiled for at least this compute capability, such as 89 for 8.9.
    pub(crate) fn is_for(&self, capability: u32) -> bool {
        let target = self
            .ptx
            .split_once(".target sm_")
            .map_or("", |(_, rest)| rest);
        let number = target.split(|c: char| !c.is_ascii_digit()).next();
        number.and_then(|number| number.parse().ok()) >= Some(capability)
    }

    /// The kernel `{name}_{dtype}`, such as `rand_bf16`.
    pub(crate) fn kernel_for(
        &self,
        device: &CudaDevice,
        name: &str,
        dtype: DType,
    ) -> Result<Kernel> {
        self.kernel(device, &format!("{name}_{}", dtype.as_str()))
    }
}

/// A one-dimensional grid. Kernels index it with 64 bits.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grid {
    blocks: usize,
    threads: u32,
    shared_bytes: u32,
}

impl Grid {
    pub(crate) fn new(blocks: usize, threads: u32) -> Self {
        Self {
            blocks,
            threads,
            shared_bytes: 0,
        }
    }

    /// At least `count` threads.
    pub(crate) fn threads(count: usize) -> Self {
        Self::new(count.div_ceil(256), 256)
    }

    /// At least one thread for each 16 bytes of `len` values.
    pub(crate) fn packets<T>(len: usize) -> Self {
        Self::threads(len.div_ceil(16 / size_of::<T>()))
    }

    /// As [`packets`](Self::packets), for rows that each start a packet of their own.
    pub(crate) fn row_packets<T>(rows: usize, width: usize) -> Self {
        Self::threads(rows * width.div_ceil(16 / size_of::<T>()))
    }

    pub(crate) fn shared_bytes(self, shared_bytes: u32) -> Self {
        Self {
            shared_bytes,
            ..self
        }
    }
}

pub(crate) struct Kernel {
    function: CudaFunction,
    stream: Arc<CudaStream>,
}

impl Kernel {
    /// Starts the argument list.
    pub(crate) fn arg<'a, T>(&'a self, arg: T) -> Launch<'a>
    where
        LaunchArgs<'a>: PushKernelArg<T>,
    {
        let args = self.stream.launch_builder(&self.function);
        Launch {
            function: &self.function,
            args,
        }
        .arg(arg)
    }
}

#[must_use = "nothing runs until `launch` is called"]
pub(crate) struct Launch<'a> {
    function: &'a CudaFunction,
    args: LaunchArgs<'a>,
}

impl<'a> Launch<'a> {
    /// Adds a slice or a plain value. A `u64` serves as a raw or null pointer.
    pub(crate) fn arg<T>(mut self, arg: T) -> Self
    where
        LaunchArgs<'a>: PushKernelArg<T>,
    {
        self.args.arg(arg);
        self
    }

    /// Queues the kernel, unless the grid is empty.
    ///
    /// The arguments must match the kernel's parameters, and their lengths must be true. No type
    /// can check that, so this stays private to the crate, and a test launches every kernel.
    pub(crate) fn launch(mut self, grid: Grid) -> Result<()> {
        const DEFAULT_SHARED_BYTES: u32 = 48 << 10;
        if grid.blocks == 0 {
            return Ok(());
        }
        let blocks = i32::try_from(grid.blocks).map_err(|_| {
            Error::unsupported(
                "launch",
                format!("{} blocks do not fit in a grid", grid.blocks),
            )
        })?;
        if grid.shared_bytes > DEFAULT_SHARED_BYTES {
            self.function
                .set_attribute(
                    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                    grid.shared_bytes as i32,
                )
                .during("cuFuncSetAttribute")?;
        }
        let config = LaunchConfig {
            grid_dim: (blocks as u32, 1, 1),
            block_dim: (grid.threads, 1, 1),
            shared_mem_bytes: grid.shared_bytes,
        };
        // SAFETY: only our own kernels get here, with the arguments that they declare, and each
        // stays within the lengths that it is given. The slices are freed in stream order.
        unsafe { self.args.launch(config) }.during("cuLaunchKernel")?;
        Ok(())
    }
}
