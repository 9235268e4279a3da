//! One rank's end of a world, and its collectives.

use std::sync::Arc;

use candle_core::{CudaDevice, DType, Device, Tensor};

use super::collective::{Announcement, Collective};
use super::cuda::Rank;
use super::exchange::Exchange;
use super::{Config, Reduction};
use crate::device::{IntoDevice, detect_default_device, device};
use crate::dispatch::{self, as_recorded};
use crate::env::Process;
use crate::error::{Error, Location, Result};
use crate::{exec, platform, runtime, tensor};

const DEFAULT_BUCKET_SIZE: usize = 25 << 20;

/// One rank's connection to the others.
///
/// Every rank must make the same collective calls in the same order, with the same shapes and
/// dtypes. A collective takes a tensor of any layout on this rank's GPU, and returns a new one. The
/// host waits until the other ranks have made the call too, but not for any GPU: the collective is
/// queued on the stream like any other op. A world of one returns a copy, on any device.
///
/// Gradients flow back through a collective, and are those of the sum of all the ranks' losses. That
/// takes a collective too, so if one rank's `backward` passes through it, every rank's must.
///
/// # Failure
/// If the ranks' calls differ, or one rank cannot make its call, all get an error and nothing is
/// queued. The communicator stays usable, unless a rank has left.
///
/// A failed NCCL call, or a collective that outlasts [`Config::timeout`], aborts the communicator,
/// and every later call is an error. If collectives were unfinished, their results are NaN, or all
/// bits set for integers. This crate's optimisers and saves then refuse, until the process makes a
/// new communicator.
#[derive(Debug)]
pub struct Communicator {
    rank: usize,
    world_size: usize,
    device: Device,
    pub(super) bucket_size: usize,
    /// `None` in a world of one.
    nccl: Option<Arc<Rank>>,
}

impl Communicator {
    /// Joins the job that [`Config::from_env`] describes, on the device of
    /// [`detect_default_device`]. Without a launcher, this is a world of one.
    ///
    /// # Errors
    /// Those of the two functions, and of [`new`](Self::new).
    pub fn from_env() -> Result<Self> {
        Self::new(&Config::from_env()?, detect_default_device()?)
    }

    /// Joins a job, and returns once all its ranks have.
    ///
    /// # Errors
    /// With several ranks: if `spec` is not a GPU or NCCL is missing, and [`Error::Distributed`]
    /// if a rank is late, repeated, of another job, or has another world size.
    pub fn new(config: &Config, spec: impl IntoDevice) -> Result<Self> {
        const OP: &str = "Communicator::new";
        config.validate(OP)?;
        let own = device(spec)?;
        let nccl = match config.world_size {
            1 => None,
            _ => Some(Arc::new(Rank::of_process(
                config,
                &shared_handle(OP, &own)?,
            )?)),
        };
        runtime::aborted::forget();
        Ok(Self::assemble(config.rank, config.world_size, own, nccl))
    }

    /// A world within this process, with one rank for each device, in order. Move each to a thread
    /// of its own. The time limits come from the variables that [`Config::from_env`] reads.
    ///
    /// # Errors
    /// If there is no device. With several: if they are not different GPUs, or NCCL is missing
    /// or older than 2.23.4.
    pub fn for_devices(specs: impl IntoIterator<Item: IntoDevice>) -> Result<Vec<Self>> {
        const OP: &str = "Communicator::for_devices";
        let devices = specs.into_iter().map(device).collect::<Result<Vec<_>>>()?;
        let size = devices.len();
        let config = Config::new(0, size).with_timeouts_from(&Process)?;
        let mut ranks = match size {
            0 => return Err(Error::argument(OP, "a world needs at least one device")),
            1 => Vec::new(),
            _ => {
                let handles = devices.iter().map(|own| shared_handle(OP, own));
                let handles = handles.collect::<Result<Vec<_>>>()?;
                ensure_distinct(OP, &devices)?;
                Rank::of_threads(&config, &handles)?
            }
        }
        .into_iter()
        .map(Arc::new);
        runtime::aborted::forget();
        let assemble = |(rank, own)| Self::assemble(rank, size, own, ranks.next());
        Ok(devices.into_iter().enumerate().map(assemble).collect())
    }

    /// Another handle to a rank, for a backward pass.
    pub(super) fn of(nccl: Arc<Rank>) -> Self {
        let (rank, world_size, device) = nccl.place();
        Self::assemble(rank, world_size, device, Some(nccl))
    }

    fn assemble(rank: usize, world_size: usize, device: Device, nccl: Option<Arc<Rank>>) -> Self {
        Self {
            rank,
            world_size,
            device,
            bucket_size: DEFAULT_BUCKET_SIZE,
            nccl,
        }
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn world_size(&self) -> usize {
        self.world_size
    }

    /// This rank's device.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Combines the ranks' tensors element by element, and gives every rank the result.
    ///
    /// # Errors
    /// For I16 and F8E4M3, for a mean of integers, for a tensor on another device, inside a graph
    /// capture, and on [failure](Self#failure).
    pub fn all_reduce(&self, tensor: &Tensor, reduction: Reduction) -> candle_core::Result<Tensor> {
        Ok(self.run(Collective::AllReduce(reduction), tensor)?)
    }

    /// Gives every rank the tensor of rank `root`. The others' tensors give only shape and dtype.
    ///
    /// # Errors
    /// If there is no such rank, and as [`all_gather`](Self::all_gather).
    pub fn broadcast(&self, tensor: &Tensor, root: usize) -> candle_core::Result<Tensor> {
        Ok(self.run(Collective::Broadcast { root }, tensor)?)
    }

    /// Joins the ranks' tensors along the first axis, in rank order. Scalars make a vector.
    ///
    /// # Errors
    /// For a tensor on another device, inside a graph capture, and on [failure](Self#failure).
    pub fn all_gather(&self, tensor: &Tensor) -> candle_core::Result<Tensor> {
        Ok(self.run(Collective::AllGather, tensor)?)
    }

    /// Combines the ranks' tensors, cuts the result into equal parts along the first axis, and
    /// gives part `i` to rank `i`.
    ///
    /// # Errors
    /// If the world size does not divide the first axis, and as [`all_reduce`](Self::all_reduce).
    pub fn reduce_scatter(
        &self,
        tensor: &Tensor,
        reduction: Reduction,
    ) -> candle_core::Result<Tensor> {
        Ok(self.run(Collective::ReduceScatter(reduction), tensor)?)
    }

    /// Cuts each rank's tensor into equal parts along the first axis, and sends part `i` to rank
    /// `i`, which joins what it gets in rank order.
    ///
    /// # Errors
    /// If the world size does not divide the first axis, and as [`all_gather`](Self::all_gather).
    pub fn all_to_all(&self, tensor: &Tensor) -> candle_core::Result<Tensor> {
        Ok(self.run(Collective::AllToAll, tensor)?)
    }

    /// Waits until every rank has called this, and has finished the work that it queued before.
    ///
    /// # Errors
    /// Inside a graph capture, and on [failure](Self#failure).
    pub fn barrier(&self) -> Result<()> {
        if self.nccl.is_none() {
            return Ok(self.device.synchronize()?);
        }
        self.jointly("barrier", || {
            let token = tensor::zeros_on(&self.device, ().into(), DType::U8)?;
            self.run_for(
                Some("barrier"),
                Collective::AllReduce(Reduction::Max),
                &token,
            )
        })?;
        self.synchronize()
    }

    /// Waits for this rank's collectives. If it succeeds, all their results are valid.
    ///
    /// # Errors
    /// Inside a graph capture, and on [failure](Self#failure).
    pub fn synchronize(&self) -> Result<()> {
        self.nccl.as_ref().map_or(Ok(()), |nccl| nccl.wait())
    }

    fn run(&self, collective: Collective, input: &Tensor) -> Result<Tensor> {
        self.jointly(collective.name(), || self.run_for(None, collective, input))
    }

    /// Runs the steps of a call. If one fails on this rank alone, the others are told in its place.
    pub(super) fn jointly<T>(&self, call: &str, steps: impl FnOnce() -> Result<T>) -> Result<T> {
        steps().inspect_err(|cause| {
            if !matches!(cause.root(), Error::Distributed { .. }) {
                // This rank's own error says more than the verdict.
                let _ = self.agree(Announcement {
                    failure: Some(cause.to_string()),
                    ..Announcement::of(call.into())
                });
            }
        })
    }

    /// A step that only the hosts take. It gives the sums of the ranks' counts.
    pub(super) fn agree(&self, own: Announcement) -> Result<Vec<u64>> {
        match &self.nccl {
            Some(nccl) => nccl.agree(own),
            None => Ok(own.counts),
        }
    }

    /// A step of [`jointly`](Self::jointly). `purpose` is the larger call that it is part of, if any.
    pub(super) fn run_for(
        &self,
        purpose: Option<&str>,
        collective: Collective,
        input: &Tensor,
    ) -> Result<Tensor> {
        let shape = collective.check(input, self.world_size)?;
        let Some(nccl) = &self.nccl else {
            return Ok(copy(input)?.reshape(shape)?);
        };
        let (own, given) = (self.device.location(), input.device().location());
        if own != given {
            let (rank, own, given) = (self.rank, Location(own), Location(given));
            let reason = format!("rank {rank} is on {own}, but its tensor is on {given}");
            return Err(Error::argument(collective.name(), reason));
        }
        let call = collective.describe(input);
        let exchange = Exchange {
            rank: Arc::downgrade(nccl),
            collective,
            call: match purpose {
                Some(purpose) => format!("{purpose} ({call})"),
                None => call,
            },
            shape: shape.clone(),
        };
        dispatch::apply(exchange, &[input], shape)
    }
}

/// Collectives go on the registry's stream: a stock handle's stream differs on every thread.
fn shared_handle(op: &'static str, own: &Device) -> Result<CudaDevice> {
    if own.is_cuda() {
        return Ok(device(own.location())?.as_cuda_device()?.clone());
    }
    let cause = platform::availability()
        .err()
        .map(|cause| format!(" ({cause})"));
    let reason = format!(
        "each of several ranks needs a GPU, but this one is on {}{}",
        Location(own.location()),
        cause.unwrap_or_default()
    );
    Err(Error::unsupported(op, reason))
}

fn ensure_distinct(op: &'static str, devices: &[Device]) -> Result<()> {
    let locations: Vec<_> = devices.iter().map(Device::location).collect();
    match (1..locations.len()).find(|&rank| locations[..rank].contains(&locations[rank])) {
        Some(rank) => Err(Error::argument(
            op,
            format!(
                "{} is listed twice, but each rank needs its own GPU",
                Location(locations[rank])
            ),
        )),
        None => Ok(()),
    }
}

/// The values in row-major order, with no gradient history.
pub(super) fn contiguous(tensor: &Tensor) -> Result<Tensor> {
    match tensor.is_contiguous() {
        true => Ok(tensor.detach()),
        false => copy(&tensor.detach()),
    }
}

fn copy(tensor: &Tensor) -> Result<Tensor> {
    match tensor.device() {
        Device::Metal(_) => Ok(as_recorded(tensor).force_contiguous()?),
        device => exec::copied(tensor, device),
    }
}
