//! The thread that asks the driver whether a rank's collectives have finished.
//!
//! While another thread loads a module behind a spinning collective, even that question blocks. So
//! it cannot be asked by the thread that must notice the time limit and abort.

use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use cudarc::driver::CudaEvent;

use super::spawn_thread;
use crate::error::{During, Result};

pub(super) struct Poller {
    events: Sender<CudaEvent>,
    outcomes: Receiver<Result<()>>,
}

impl Poller {
    /// The thread ends with the poller, once the events that it has are done.
    pub(super) fn start() -> Result<Self> {
        let ((events, inbox), (outbox, outcomes)) = (mpsc::channel(), mpsc::channel());
        let work = move || {
            drop(
                inbox
                    .iter()
                    .try_for_each(|event| outbox.send(finish(event))),
            )
        };
        spawn_thread("nccl-poller".into(), work)?;
        Ok(Self { events, outcomes })
    }

    pub(super) fn follow(&self, event: CudaEvent) {
        drop(self.events.send(event));
    }

    /// One outcome for each event, in order.
    pub(super) fn next_finished(&self) -> Option<Result<()>> {
        self.outcomes.try_recv().ok()
    }
}

/// After a failed query it still waits, so that no unfinished collective is taken for finished.
fn finish(event: CudaEvent) -> Result<()> {
    poll(&event).inspect_err(|_| {
        let _ = event.synchronize();
    })
}

fn poll(event: &CudaEvent) -> Result<()> {
    event.context().bind_to_thread().during("cuCtxSetCurrent")?;
    let start = Instant::now();
    while !event.try_is_complete().during("cuEventQuery")? {
        back_off(start);
    }
    Ok(())
}

/// Overshoots a wait by at most an eighth, and spares the CPU during a long one.
pub(super) fn back_off(start: Instant) {
    thread::sleep((start.elapsed() / 8).min(Duration::from_millis(10)));
}
