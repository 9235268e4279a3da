//! The thread that owns a rank's NCCL communicator.
//!
//! When a rank goes missing, NCCL's calls block and its kernels spin, both for ever. With the calls
//! on this thread, the caller can give up on one. Between calls the thread watches the kernels and
//! aborts them, which NCCL allows only while no other call is in progress.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use candle_core::{Storage, Tensor};
use cudarc::driver::CudaStream;

use super::aborts::Aborts;
use super::failure;
use super::nccl::{Call, Comm};
use super::poller::{Poller, back_off};
use super::roll_call::RollCall;
use crate::distributed::collective::Announcement;
use crate::distributed::config::TIMEOUT_VARIABLE;
use crate::error::{During, Error, Result};

const WATCH_INTERVAL: Duration = Duration::from_millis(100);
/// After a failure, earlier collectives get this long to finish, since an abort spoils them.
pub(super) const GRACE: Duration = Duration::from_secs(1);

pub(super) enum Request {
    /// With what NCCL is to do if the ranks agree.
    Call(Announcement, Option<Job>),
    Wait,
    Close,
}

pub(super) struct Job {
    pub(super) call: Call,
    /// They stay alive even if the caller has given up.
    pub(super) _buffers: (Tensor, Arc<Storage>),
}

/// A call that all ranks have made.
#[derive(Default)]
pub(super) struct Agreed {
    pub(super) number: u64,
    pub(super) sums: Vec<u64>,
}

pub(super) type Answer = Sender<Result<Agreed>>;

/// What the ranks within one process know of each other.
#[derive(Debug)]
pub(super) struct Shared {
    failure: OnceLock<String>,
    ranks: u64,
    /// Over all those ranks.
    launches: AtomicU64,
}

impl Shared {
    pub(super) fn new(ranks: usize) -> Arc<Self> {
        Arc::new(Self {
            failure: OnceLock::new(),
            ranks: ranks as u64,
            launches: AtomicU64::new(0),
        })
    }

    /// Only the first cause is kept.
    pub(super) fn fail(&self, cause: &Error) {
        self.first_cause(cause);
    }

    fn first_cause(&self, otherwise: &Error) -> &str {
        self.failure.get_or_init(|| match otherwise {
            Error::Distributed { reason } => reason.clone(),
            other => other.to_string(),
        })
    }

    pub(super) fn check(&self) -> Result<()> {
        match self.failure.get() {
            Some(cause) => Err(failure(format!("the communicator was aborted: {cause}"))),
            None => Ok(()),
        }
    }
}

pub(super) fn overdue(call: &str, limit: Duration) -> Error {
    failure(format!(
        "{call} did not finish in {limit:?}: a rank or a link has stopped \
         ({TIMEOUT_VARIABLE} sets the limit)"
    ))
}

struct Unfinished {
    op: &'static str,
    since: Instant,
}

pub(super) struct Worker {
    /// `None` once aborted.
    comm: Option<Comm>,
    poller: Poller,
    roll: RollCall,
    aborts: Aborts,
    stream: Arc<CudaStream>,
    shared: Arc<Shared>,
    timeout: Duration,
    unfinished: VecDeque<Unfinished>,
    launches: u64,
}

impl Worker {
    pub(super) fn new(
        comm: Comm,
        poller: Poller,
        roll: RollCall,
        aborts: Aborts,
        stream: Arc<CudaStream>,
        shared: Arc<Shared>,
        timeout: Duration,
    ) -> Self {
        Self {
            comm: Some(comm),
            poller,
            roll,
            aborts,
            stream,
            shared,
            timeout,
            unfinished: VecDeque::new(),
            launches: 0,
        }
    }

    pub(super) fn serve(mut self, requests: Receiver<(Request, Answer)>) {
        loop {
            let (request, answer) = match requests.recv_timeout(WATCH_INTERVAL) {
                Ok((request, answer)) => (Some(request), Some(answer)),
                Err(RecvTimeoutError::Timeout) => (None, None),
                Err(RecvTimeoutError::Disconnected) => return,
            };
            let done = |()| Ok(Agreed::default());
            let outcome = match request {
                Some(Request::Call(own, job)) => self.call(own, job),
                Some(Request::Wait) => self.wait().map(done),
                Some(Request::Close) => self.close().map(done),
                None if self.unfinished.is_empty() => self.listen().map(done),
                None => self.watch().map(done),
            };
            let outcome = outcome.inspect_err(|cause| self.abort(cause)).flatten();
            if let Some(answer) = answer {
                // A caller that gave up has already recorded its failure.
                let _ = answer.send(outcome);
            }
        }
    }

    /// The inner error is a call that no rank has made, which does the communicator no harm.
    fn call(&mut self, own: Announcement, job: Option<Job>) -> Result<Result<Agreed>> {
        self.watch()?;
        let (call, start) = (own.call.clone(), Instant::now());
        self.roll.announce(own);
        let sums = loop {
            match self.roll.verdict() {
                Some(Ok(sums)) => break sums,
                Some(Err(reason)) => return Ok(Err(failure(reason))),
                None if start.elapsed() > self.timeout => {
                    return Err(failure(format!(
                        "{} did not call {call} within {:?} ({TIMEOUT_VARIABLE} sets the limit)",
                        self.roll.absentee(),
                        self.timeout
                    )));
                }
                None => {}
            }
            self.roll.listen(WATCH_INTERVAL)?;
            if start.elapsed() >= WATCH_INTERVAL {
                self.watch()?;
            }
        };
        if let Some(job) = &job {
            self.launch(job.call)?;
        }
        let number = self.roll.calls;
        Ok(Ok(Agreed { number, sums }))
    }

    fn launch(&mut self, call: Call) -> Result<()> {
        // SAFETY: `Rank::run` sized the buffers on this GPU and orders their release after this
        // stream, and the job holds them until now.
        unsafe { self.comm()?.enqueue(call, &self.stream) }?;
        let done = self.stream.record_event(None).during("cuEventRecord")?;
        let (op, since) = (call.collective.name(), Instant::now());
        self.unfinished.push_back(Unfinished { op, since });
        self.poller.follow(done);
        self.await_launches()
    }

    /// Waits until the other ranks of this process have launched too. A driver call that waits for
    /// a spinning kernel, as loading a module does, could otherwise keep one from launching its
    /// half. The time limit ends the wait.
    fn await_launches(&mut self) -> Result<()> {
        self.launches += 1;
        self.shared.launches.fetch_add(1, Ordering::AcqRel);
        let start = Instant::now();
        while self.shared.launches.load(Ordering::Acquire) < self.launches * self.shared.ranks {
            self.watch()?;
            back_off(start);
        }
        Ok(())
    }

    fn wait(&mut self) -> Result<()> {
        let start = Instant::now();
        loop {
            self.watch()?;
            if self.unfinished.is_empty() {
                return Ok(());
            }
            back_off(start);
        }
    }

    fn close(&mut self) -> Result<()> {
        self.wait()?;
        self.roll.leave();
        if let Some(comm) = self.comm.take() {
            comm.destroy();
        }
        Ok(())
    }

    /// Looks for a reason to abort, without asking NCCL.
    fn listen(&mut self) -> Result<()> {
        self.shared.check()?;
        if self.aborts.any() {
            return Err(failure("another communicator on this GPU was aborted"));
        }
        self.roll.listen(Duration::ZERO)
    }

    /// Looks for a reason to abort.
    fn watch(&mut self) -> Result<()> {
        self.listen()?;
        self.comm()?.check_health()?;
        self.forget_finished()?;
        let Some(&Unfinished { op, since }) = self.unfinished.front() else {
            return Ok(());
        };
        match self.roll.lost() {
            // A process may exit as soon as its own half has finished.
            Some((rank, when)) if when.elapsed() > GRACE => Err(failure(format!(
                "rank {rank} died or lost its connection during {op}"
            ))),
            _ if since.elapsed() > self.timeout => Err(overdue(op, self.timeout)),
            _ => Ok(()),
        }
    }

    fn forget_finished(&mut self) -> Result<()> {
        while let Some(outcome) = self.poller.next_finished() {
            self.unfinished.pop_front();
            outcome?;
        }
        Ok(())
    }

    fn abort(&mut self, cause: &Error) {
        let Some(comm) = self.comm.take() else {
            return;
        };
        let cause = self.shared.first_cause(cause).to_owned();
        self.roll.abort(&cause);
        let start = Instant::now();
        while !self.unfinished.is_empty() && start.elapsed() < GRACE {
            // The first failure is the one to report.
            let _ = self.forget_finished();
            back_off(start);
        }
        if !self.unfinished.is_empty() {
            self.aborts.record(cause);
            self.unfinished.clear();
        }
        drop(comm);
    }

    fn comm(&self) -> Result<&Comm> {
        self.comm
            .as_ref()
            .ok_or_else(|| failure("the communicator is closed"))
    }
}
