//! Timing work on any device.

use std::fmt::Debug;
use std::time::{Duration, Instant};

use candle_core::Device;

use crate::device::{IntoDevice, device};
use crate::dispatch::on_device;
use crate::error::Result;

/// Measures how long a device takes over the work between two points.
///
/// GPU calls return before their work is done, so a clock on the host times only the queueing. A
/// timer uses CUDA events on a GPU and the monotonic clock elsewhere. Timers may overlap, nest and
/// cross threads. All threads share a GPU's stream, so their work in the interval counts too.
///
/// ```
/// use candle_accelerator::{self as accel, Timer, candle_core::DType};
///
/// let _scope = accel::set_device(accel::detect_default_device()?)?;
/// let x = accel::ones((64, 64), DType::F32)?;
/// let (product, elapsed) = Timer::time(x.device(), || x.matmul(&x))?;
/// println!("{product:?} took {elapsed:?}");
/// # Ok::<(), accel::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "a timer measures nothing until it is stopped"]
pub struct Timer(Box<dyn Clock>);

impl Timer {
    /// Waits for the work that the device already has, then starts.
    ///
    /// # Errors
    /// If the device cannot be used, or inside a graph capture.
    pub fn start(spec: impl IntoDevice) -> Result<Self> {
        let clock = match device(spec)? {
            metal @ Device::Metal(_) => HostClock::start(metal),
            other => on_device!(
                "Timer",
                &other,
                cpu => HostClock::start(Device::Cpu),
                cuda(device) => Ok(Box::new(cuda::EventClock::start(device.cuda_stream())?) as _),
            ),
        };
        clock.map(Self)
    }

    /// Waits for the work queued so far, and gives the time since the start. The timer runs on.
    ///
    /// # Errors
    /// If that work failed, or inside a graph capture.
    pub fn elapsed(&self) -> Result<Duration> {
        self.0.elapsed()
    }

    /// Waits for the work queued so far, and gives the time since the start.
    ///
    /// # Errors
    /// As [`elapsed`](Self::elapsed).
    pub fn stop(self) -> Result<Duration> {
        self.elapsed()
    }

    /// Runs `body`, and gives its result with the time that the device took.
    ///
    /// # Errors
    /// As [`start`](Self::start) and [`stop`](Self::stop), or that of `body`.
    pub fn time<T>(
        spec: impl IntoDevice,
        body: impl FnOnce() -> candle_core::Result<T>,
    ) -> candle_core::Result<(T, Duration)> {
        let timer = Self::start(spec)?;
        Ok((body()?, timer.stop()?))
    }
}

trait Clock: Debug + Send + Sync {
    fn elapsed(&self) -> Result<Duration>;
}

#[derive(Debug)]
struct HostClock {
    device: Device,
    start: Instant,
}

impl HostClock {
    fn start(device: Device) -> Result<Box<dyn Clock>> {
        device.synchronize()?;
        Ok(Box::new(Self {
            device,
            start: Instant::now(),
        }))
    }
}

impl Clock for HostClock {
    fn elapsed(&self) -> Result<Duration> {
        self.device.synchronize()?;
        Ok(self.start.elapsed())
    }
}

#[cfg(feature = "cuda")]
mod cuda {
    use std::sync::Arc;
    use std::time::Duration;

    use cudarc::driver::sys::CUevent_flags::CU_EVENT_DEFAULT;
    use cudarc::driver::{CudaEvent, CudaStream};

    use crate::error::{During, Result};
    use crate::runtime::outside_capture;

    #[derive(Debug)]
    pub(super) struct EventClock {
        stream: Arc<CudaStream>,
        start: CudaEvent,
    }

    impl EventClock {
        pub(super) fn start(stream: Arc<CudaStream>) -> Result<Self> {
            let _pass = outside_capture("Timer::start", stream.context().ordinal())?;
            stream.synchronize().during("cuStreamSynchronize")?;
            let start = stream
                .record_event(Some(CU_EVENT_DEFAULT))
                .during("cuEventRecord")?;
            // An event holds the time at which it ran, so it must run before the host goes on.
            start.synchronize().during("cuEventSynchronize")?;
            Ok(Self { stream, start })
        }
    }

    impl super::Clock for EventClock {
        fn elapsed(&self) -> Result<Duration> {
            let _pass = outside_capture("Timer::stop", self.stream.context().ordinal())?;
            let end = self
                .stream
                .record_event(Some(CU_EVENT_DEFAULT))
                .during("cuEventRecord")?;
            let milliseconds = self.start.elapsed_ms(&end).during("cuEventElapsedTime")?;
            Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
        }
    }
}
