//! A rank of several, on NCCL.

mod message;
mod nccl;
mod poller;
mod rendezvous;
mod worker;

use std::fmt::Display;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use candle_core::cuda::CudaDType;
use candle_core::{CudaDevice, Shape, Storage, Tensor};

use self::message::UniqueId;
use self::nccl::{Call, Nccl};
use self::poller::Poller;
use self::worker::{Answer, GRACE, Request, Shared, Worker};
use super::Config;
use super::collective::Collective;
use super::config::STARTUP_TIMEOUT_VARIABLE;
use crate::dispatch::gpu::address;
use crate::dispatch::with_element;
use crate::dispatch::{checked_len, tensor_from};
use crate::error::{During, Error, Result};
use crate::platform;
use crate::runtime::{self, outside_capture, refuse_in_capture};

/// How long a dropped rank waits for NCCL, which may itself wait for the other ranks.
const CLOSING_TIME: Duration = Duration::from_secs(5);

/// The caller's end of a [`Worker`].
#[derive(Debug)]
pub(super) struct Rank {
    device: CudaDevice,
    requests: Sender<(Request, Answer)>,
    shared: Arc<Shared>,
    timeout: Duration,
}

impl Rank {
    pub(super) fn of_process(config: &Config, device: &CudaDevice) -> Result<Self> {
        let nccl = Nccl::get()?;
        let id = rendezvous::share_id(config, || nccl.unique_id())?;
        Ok(Self::start(config, id, std::slice::from_ref(device))?.remove(0))
    }

    pub(super) fn of_threads(config: &Config, devices: &[CudaDevice]) -> Result<Vec<Self>> {
        Self::start(config, Nccl::get()?.unique_id()?, devices)
    }

    /// Starts one rank on each device, from `config.rank` on.
    fn start(config: &Config, id: UniqueId, devices: &[CudaDevice]) -> Result<Vec<Self>> {
        // Held here and not by the workers, which NCCL may never let go.
        let pass = |device| outside_capture("starting a communicator", runtime::ordinal(device));
        let _passes: Vec<_> = devices.iter().map(pass).collect::<Result<_>>()?;
        let (shared, (joined, outcomes)) = (Shared::new(devices.len()), mpsc::channel());
        let mut ranks = Vec::new();
        let spawned = (config.rank..).zip(devices).try_for_each(|(rank, device)| {
            let config = Config {
                rank,
                ..config.clone()
            };
            ranks.push(Self::spawn(config, id, device, &shared, joined.clone())?);
            Ok(())
        });
        spawned
            .and_then(|()| await_all(&outcomes, devices.len(), config.startup_timeout))
            .inspect_err(|cause| shared.fail(cause))?;
        Ok(ranks)
    }

    fn spawn(
        config: Config,
        id: UniqueId,
        device: &CudaDevice,
        shared: &Arc<Shared>,
        joined: Answer,
    ) -> Result<Self> {
        let (requests, inbox) = mpsc::channel();
        let rank = Self {
            device: device.clone(),
            requests,
            shared: shared.clone(),
            timeout: config.timeout,
        };
        let (stream, shared) = (device.cuda_stream(), shared.clone());
        let name = format!("nccl-rank-{}", config.rank);
        let work = move || {
            let join = || {
                stream
                    .context()
                    .bind_to_thread()
                    .during("cuCtxSetCurrent")?;
                let poller = Poller::start()?;
                Ok((
                    Nccl::get()?.join(id, config.rank, config.world_size)?,
                    poller,
                ))
            };
            match join() {
                Ok((comm, poller)) => {
                    let _ = joined.send(Ok(()));
                    Worker::new(comm, poller, stream, shared, config.timeout).serve(inbox);
                }
                Err(cause) => drop(joined.send(Err(cause))),
            }
        };
        spawn_thread(name, work)?;
        Ok(rank)
    }

    /// `input` is contiguous and on this rank's GPU, and `shape` is the collective's result for it.
    pub(super) fn run(
        &self,
        collective: Collective,
        input: &Tensor,
        shape: Shape,
    ) -> Result<Tensor> {
        let op = collective.name();
        let _pass = outside_capture(op, runtime::ordinal(&self.device))?;
        self.shared.check()?;
        let (handle, dtype) = (input.device().as_cuda_device()?, input.dtype());
        let output_len = checked_len(&shape, dtype)?;
        let storage = with_element!(dtype, op, T => {
            runtime::alloc::<T>(handle, output_len).map(|room| T::wrap_cuda_slice(room, handle.clone()))
        })?;
        let output = tensor_from(Storage::Cuda(storage), shape);
        if output_len > 0 {
            let call = Call {
                collective,
                input: address(input)?,
                output: address(&output)?,
                len: input.elem_count(),
                dtype,
            };
            let request = Request::Enqueue(call, [input.clone(), output.clone()]);
            runtime::ordered(&self.device, [handle], || {
                self.ask(op, request, self.timeout)
            })?;
        }
        Ok(output)
    }

    pub(super) fn wait(&self) -> Result<()> {
        const OP: &str = "Communicator::synchronize";
        refuse_in_capture(OP)?;
        self.shared.check()?;
        // The worker's own limit ends first, and its error names the collective.
        self.ask(OP, Request::Wait, self.timeout + 2 * GRACE)
    }

    fn ask(&self, op: &str, request: Request, limit: Duration) -> Result<()> {
        // A forked child has no worker.
        platform::ensure_not_forked()?;
        let (answer, outcome) = mpsc::channel();
        // If the worker is gone, this drops `answer`, which ends the wait.
        drop(self.requests.send((request, answer)));
        let outcome = outcome
            .recv_timeout(limit)
            .unwrap_or_else(|_| Err(worker::overdue(op, limit)));
        outcome.inspect_err(|cause| self.shared.fail(cause))
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        if thread::panicking() {
            self.shared.fail(&failure("a rank panicked"));
        }
        let limit = if self.wait().is_ok() {
            CLOSING_TIME
        } else {
            2 * GRACE
        };
        let _pass = outside_capture("closing a communicator", runtime::ordinal(&self.device));
        let (answer, outcome) = mpsc::channel();
        // Not `ask`: that this rank closes slowly is no failure of the others.
        if self.requests.send((Request::Close, answer)).is_ok() {
            let _ = outcome.recv_timeout(limit);
        }
    }
}

/// The first failure is reported at once, as the other ranks may then never return.
fn await_all(outcomes: &Receiver<Result<()>>, count: usize, limit: Duration) -> Result<()> {
    let start = Instant::now();
    (0..count).try_for_each(|_| {
        outcomes.recv_timeout(limit.saturating_sub(start.elapsed())).unwrap_or_else(|_| {
            Err(failure(format!(
                "NCCL did not connect the ranks in {limit:?}: one of them failed, or cannot be \
                 reached (NCCL_DEBUG=INFO tells more, and {STARTUP_TIMEOUT_VARIABLE} sets the limit)"
            )))
        })
    })
}

fn spawn_thread(name: String, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let spawned = thread::Builder::new().name(name).spawn(work);
    spawned
        .map(drop)
        .map_err(|cause| failure(format!("cannot start a thread: {cause}")))
}

fn failure(reason: impl Display) -> Error {
    let reason = reason.to_string();
    Error::Distributed { reason }
}
