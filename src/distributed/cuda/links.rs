//! The connections between the ranks' hosts: one from each rank to rank 0.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{failure, spawn_thread};
use crate::distributed::collective::Announcement;
use crate::error::Result;

/// Enough for a model with millions of variables.
const MAX_NOTE_BYTES: u64 = 16 << 20;

/// What one rank tells another. Between processes it is a line of JSON.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) enum Note {
    /// To rank 0.
    Announced(Announcement),
    /// From rank 0: the sums of the ranks' counts, or why the call is not made.
    Verdict(Result<Vec<u64>, String>),
    /// This rank has finished its collectives, and makes no more.
    Left(usize),
    /// This rank's connection has ended without a word.
    Lost(usize),
    Aborted(String),
}

/// With the rank at the other end of the link.
type Letter = (usize, Note);

enum Link {
    Thread(Sender<Letter>),
    Process(TcpStream),
}

impl Drop for Link {
    fn drop(&mut self) {
        if let Self::Process(stream) = self {
            // Ends the thread that reads it.
            let _ = stream.shutdown(Shutdown::Both);
        }
    }
}

/// One rank's ends.
pub(super) struct Links {
    pub(super) rank: usize,
    inbox: Receiver<Letter>,
    /// Keeps the inbox open, so that waiting on it always takes time.
    _own: Sender<Letter>,
    links: Vec<Link>,
}

impl Links {
    /// Those of each rank of a world within this process.
    pub(super) fn of_threads(world_size: usize) -> Vec<Self> {
        let (senders, inboxes): (Vec<_>, Vec<_>) = (0..world_size).map(|_| mpsc::channel()).unzip();
        let of_rank = |(rank, inbox)| {
            let others = if rank == 0 {
                &senders[1..]
            } else {
                &senders[..1]
            };
            Self {
                rank,
                inbox,
                _own: senders[rank].clone(),
                links: others.iter().cloned().map(Link::Thread).collect(),
            }
        };
        inboxes.into_iter().enumerate().map(of_rank).collect()
    }

    /// `streams` are those of the start-up exchange, by the rank that each leads to.
    pub(super) fn of_process(
        rank: usize,
        streams: impl IntoIterator<Item = (usize, TcpStream)>,
        timeout: Duration,
    ) -> Result<Self> {
        let (own, inbox) = mpsc::channel();
        let link = |(other, stream)| {
            let reader = prepare(&stream, timeout).map_err(|cause| {
                failure(format!(
                    "cannot keep the connection to rank {other}: {cause}"
                ))
            })?;
            let inbox = own.clone();
            spawn_thread("rank-link".into(), move || listen(other, reader, &inbox))?;
            Ok(Link::Process(stream))
        };
        let links = streams.into_iter().map(link).collect::<Result<_>>()?;
        Ok(Self {
            rank,
            inbox,
            _own: own,
            links,
        })
    }

    /// From rank 0 to all others, or from another to rank 0. The reader reports a broken link.
    pub(super) fn send(&self, note: &Note) {
        let mut line = None;
        for link in &self.links {
            match link {
                Link::Thread(inbox) => drop(inbox.send((self.rank, note.clone()))),
                Link::Process(stream) => {
                    let line = line.get_or_insert_with(|| format!("{}\n", serde_json::json!(note)));
                    if (&*stream).write_all(line.as_bytes()).is_err() {
                        let _ = stream.shutdown(Shutdown::Both);
                    }
                }
            }
        }
    }

    pub(super) fn receive(&self, patience: Duration) -> Option<Letter> {
        self.inbox.recv_timeout(patience).ok()
    }
}

/// Gives a second handle, to read from.
fn prepare(stream: &TcpStream, timeout: Duration) -> io::Result<TcpStream> {
    stream.set_nonblocking(false)?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(None)?;
    stream.set_write_timeout(Some(timeout).filter(|timeout| !timeout.is_zero()))?;
    stream.try_clone()
}

fn listen(rank: usize, stream: TcpStream, inbox: &Sender<Letter>) {
    let mut reader = BufReader::new(stream);
    let next = || {
        let mut line = String::new();
        (&mut reader)
            .take(MAX_NOTE_BYTES)
            .read_line(&mut line)
            .ok()?;
        serde_json::from_str(&line).ok()
    };
    let mut notes = std::iter::from_fn(next).chain([Note::Lost(rank)]);
    let _ = notes.try_for_each(|note| inbox.send((rank, note)));
}
