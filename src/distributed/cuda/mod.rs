//! A rank of several, on NCCL.

mod aborts;
mod links;
mod lobby;
mod message;
mod nccl;
mod poller;
mod rendezvous;
mod roll_call;
mod worker;

use std::fmt::Display;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use candle_core::{CudaDevice, Device, Storage, Tensor};

use self::aborts::Aborts;
use self::links::Links;
use self::message::UniqueId;
use self::nccl::{Call, Nccl};
use self::poller::Poller;
use self::roll_call::RollCall;
use self::worker::{Agreed, Answer, GRACE, Job, Request, Shared, Worker};
use super::Config;
use super::collective::{Announcement, Collective};
use super::config::STARTUP_TIMEOUT_VARIABLE;
use crate::dispatch::{gpu, with_element};
use crate::error::{During, Error, Result};
use crate::platform;
use crate::runtime::{self, outside_capture, refuse_in_capture};

/// How long a dropped rank waits for NCCL, which may itself wait for the other ranks.
const CLOSING_TIME: Duration = Duration::from_secs(5);
/// NCCL's search of the topology may need more than Rust's 2 MiB. Its guide says that this is enough.
const STACK_BYTES: usize = 8 << 20;

/// The caller's end of a [`Worker`].
#[derive(Debug)]
pub(super) struct Rank {
    config: Config,
    device: CudaDevice,
    requests: Sender<(Request, Answer)>,
    shared: Arc<Shared>,
    aborts: Aborts,
}

impl Rank {
    pub(super) fn of_process(config: &Config, device: &CudaDevice) -> Result<Self> {
        let nccl = Nccl::get()?;
        let (id, streams) = rendezvous::share_id(config, || nccl.unique_id())?;
        let links = Links::of_process(config.rank, streams, config.timeout)?;
        Ok(Self::start(config, id, std::slice::from_ref(device), vec![links])?.remove(0))
    }

    pub(super) fn of_threads(config: &Config, devices: &[CudaDevice]) -> Result<Vec<Self>> {
        let links = Links::of_threads(devices.len());
        Self::start(config, Nccl::get()?.unique_id()?, devices, links)
    }

    /// Starts one rank on each device.
    fn start(
        config: &Config,
        id: UniqueId,
        devices: &[CudaDevice],
        links: Vec<Links>,
    ) -> Result<Vec<Self>> {
        // Held here and not by the workers, which NCCL may never let go.
        let pass = |device| outside_capture("starting a communicator", runtime::ordinal(device));
        let _passes: Vec<_> = devices.iter().map(pass).collect::<Result<_>>()?;
        // Whatever may fail comes before any rank starts to wait for the others.
        let prepare = |device| {
            Nccl::get()?
                .admit(id)
                .and_then(|()| Aborts::from_now(device))
        };
        let aborts: Vec<_> = devices.iter().map(prepare).collect::<Result<_>>()?;

        let (shared, (joined, outcomes)) = (Shared::new(devices.len()), mpsc::channel());
        let mut ranks = Vec::new();
        let mut all = devices.iter().zip(links).zip(aborts);
        let spawned = all.try_for_each(|((device, links), aborts)| {
            let (requests, inbox) = mpsc::channel();
            let rank = Self {
                config: Config {
                    rank: links.rank,
                    ..config.clone()
                },
                device: device.clone(),
                requests,
                shared: shared.clone(),
                aborts,
            };
            ranks.push_mut(rank).spawn(id, links, inbox, joined.clone())
        });
        spawned
            .and_then(|()| await_all(&outcomes, devices.len(), config.startup_timeout))
            .inspect_err(|cause| shared.fail(cause))?;
        Ok(ranks)
    }

    fn spawn(
        &self,
        id: UniqueId,
        links: Links,
        inbox: Receiver<(Request, Answer)>,
        joined: Sender<Result<()>>,
    ) -> Result<()> {
        let Config {
            rank,
            world_size,
            timeout,
            ..
        } = self.config;
        let (stream, shared, aborts) =
            (self.device.cuda_stream(), self.shared.clone(), self.aborts);
        let work = move || {
            let join = || {
                stream
                    .context()
                    .bind_to_thread()
                    .during("cuCtxSetCurrent")?;
                let poller = Poller::start()?;
                Ok((
                    Nccl::get()?.join(id, rank, world_size, shared.clone())?,
                    poller,
                ))
            };
            match join() {
                Ok((comm, poller)) => {
                    let _ = joined.send(Ok(()));
                    let roll = RollCall::new(links, world_size);
                    Worker::new(comm, poller, roll, aborts, stream, shared, timeout).serve(inbox);
                }
                Err(cause) => drop(joined.send(Err(cause))),
            }
        };
        spawn_thread(format!("nccl-rank-{rank}"), work)
    }

    /// The rank, the world size and the device.
    pub(super) fn place(&self) -> (usize, usize, Device) {
        let device = Device::Cuda(self.device.clone());
        (self.config.rank, self.config.world_size, device)
    }

    /// Gives the sums of the ranks' counts, if all make the same call.
    pub(super) fn agree(&self, own: Announcement) -> Result<Vec<u64>> {
        Ok(self.ask(&own.call.clone(), Request::Call(own, None))?.sums)
    }

    /// `input` is contiguous and on this rank's GPU. Gives the result, which has `len` values, and
    /// the number of the call.
    pub(super) fn run(
        &self,
        collective: Collective,
        call: &str,
        input: &Tensor,
        len: usize,
    ) -> Result<(Storage, u64)> {
        let op = collective.name();
        let _pass = outside_capture(op, runtime::ordinal(&self.device))?;
        self.shared.check()?;
        let (handle, dtype) = (input.device().as_cuda_device()?, input.dtype());
        let (output, address) = with_element!(dtype, op, T => {
            runtime::alloc::<T>(handle, len).map(|room| {
                let address = gpu::or_null(Some(&room));
                (Arc::new(gpu::storage(room, handle)), address)
            })
        })?;
        let own = Announcement::of(call.into());
        let agreed = if len == 0 {
            self.ask(call, Request::Call(own, None))?
        } else {
            let job = Job {
                call: Call {
                    collective,
                    input: gpu::address(input)?,
                    output: address,
                    len: input.elem_count(),
                    dtype,
                },
                _buffers: (input.clone(), output.clone()),
            };
            let mut is_queued = false;
            let outcome = runtime::ordered(&self.device, [handle], || {
                let agreed = self.ask(call, Request::Call(own, Some(job)))?;
                is_queued = true;
                let bytes = len * dtype.size_in_bytes();
                self.aborts.guard(&self.device, address, bytes)?;
                Ok(agreed)
            });
            outcome.inspect_err(|cause| {
                // The other ranks have gone on, so a retry would pair with their next call.
                if is_queued {
                    self.shared.fail(cause);
                }
            })?
        };
        let output =
            Arc::into_inner(output).ok_or_else(|| failure("NCCL's thread kept a result"))?;
        Ok((output, agreed.number))
    }

    pub(super) fn wait(&self) -> Result<()> {
        const OP: &str = "Communicator::synchronize";
        refuse_in_capture(OP)?;
        self.ask(OP, Request::Wait).map(drop)
    }

    fn ask(&self, call: &str, request: Request) -> Result<Agreed> {
        // A forked child has no worker.
        platform::ensure_not_forked()?;
        self.shared.check()?;
        let (answer, outcome) = mpsc::channel();
        // If the worker is gone, this drops `answer`, which ends the wait.
        drop(self.requests.send((request, answer)));
        // The worker's own limit ends first, unless it is blocked in NCCL, and its error says more.
        let cause = match outcome.recv_timeout(self.config.timeout + 2 * GRACE) {
            Ok(outcome) => return outcome,
            Err(RecvTimeoutError::Timeout) => worker::overdue(call, self.config.timeout),
            Err(RecvTimeoutError::Disconnected) => failure("the thread that calls NCCL has ended"),
        };
        self.shared.fail(&cause);
        Err(cause)
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        if thread::panicking() {
            self.shared
                .fail(&failure(format!("rank {} panicked", self.config.rank)));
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
    let spawned = thread::Builder::new()
        .name(name)
        .stack_size(STACK_BYTES)
        .spawn(work);
    spawned
        .map(drop)
        .map_err(|cause| failure(format!("cannot start a thread: {cause}")))
}

fn failure(reason: impl Display) -> Error {
    let reason = reason.to_string();
    Error::Distributed { reason }
}
