//! Rank 0's connections while it waits for the other ranks: whom it admits, and whom it turns away.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::message::{Hello, JobId, Refusal, Reply};
use crate::distributed::config::SECRET_VARIABLE;

pub(super) const ACCEPT_INTERVAL: Duration = Duration::from_millis(2);
/// Connections that have yet to say hello. Beyond this the oldest is closed; a rank tries again.
pub(super) const MAX_STRANGERS: usize = 128;

/// No connection blocks, so a silent one holds up nobody.
#[derive(Default)]
pub(super) struct Lobby {
    world_size: u32,
    job: JobId,
    /// Whether a process of another job was turned away.
    saw_other_job: bool,
    strangers: VecDeque<Stranger>,
    ranks: BTreeMap<u32, TcpStream>,
    refused: Option<TcpStream>,
}

impl Lobby {
    pub(super) fn new(own: Hello) -> Self {
        Self {
            world_size: own.world_size,
            job: own.job,
            ..Self::default()
        }
    }

    /// Waits until all ranks are present, or there is a reason to refuse them.
    pub(super) fn gather(
        &mut self,
        listener: &TcpListener,
        deadline: Instant,
    ) -> io::Result<Option<Refusal>> {
        loop {
            self.accept(listener)?;
            if let Err(refusal) = self.read_hellos() {
                return Ok(Some(refusal));
            }
            if self.missing() == 0 {
                self.ranks.retain(|_, stream| is_waiting(stream));
            }
            if self.missing() == 0 {
                return Ok(None);
            }
            if Instant::now() >= deadline {
                let first = (1..self.world_size).find(|rank| !self.ranks.contains_key(rank));
                return Ok(first.map(|first| Refusal::MissingRanks {
                    first,
                    count: self.missing(),
                }));
            }
            sleep(ACCEPT_INTERVAL);
        }
    }

    /// Adds what only rank 0 knows of why ranks may be missing.
    pub(super) fn explain(&self, refusal: Refusal, address: Option<SocketAddr>) -> String {
        match (refusal, address) {
            (Refusal::MissingRanks { .. }, _) if self.saw_other_job => format!(
                "{refusal}; a process with another job id was turned away, so give all ranks the \
                 same {SECRET_VARIABLE}"
            ),
            (Refusal::MissingRanks { .. }, Some(address)) if address.ip().is_loopback() => format!(
                "{refusal}; rank 0 listened at {address}, so for ranks on other machines set its \
                 MASTER_ADDR to the IP address by which they know it"
            ),
            _ => refusal.to_string(),
        }
    }

    /// Sends the id to the ranks, or a refusal to everyone, and gives each rank's connection.
    pub(super) fn answer(self, reply: Reply) -> impl Iterator<Item = (usize, TcpStream)> {
        let (is_refusal, reply) = (reply.0.is_err(), reply.encode());
        let strangers = self.strangers.iter().map(|stranger| &stranger.stream);
        let unwelcome = strangers.chain(&self.refused).filter(|_| is_refusal);
        for mut stream in self.ranks.values().chain(unwelcome) {
            // The reply fits in any socket's buffer, and a rank that misses it runs out of time.
            let _ = stream.write_all(&reply);
        }
        self.ranks
            .into_iter()
            .map(|(rank, stream)| (rank as usize, stream))
    }

    fn missing(&self) -> u32 {
        self.world_size - 1 - self.ranks.len() as u32
    }

    fn accept(&mut self, listener: &TcpListener) -> io::Result<()> {
        for stream in listener.incoming().take(MAX_STRANGERS) {
            let stream = match stream {
                Err(error)
                    if is_transient(&error) || error.kind() == ErrorKind::ConnectionAborted =>
                {
                    break;
                }
                stream => stream?,
            };
            stream.set_nonblocking(true)?;
            if self.strangers.len() == MAX_STRANGERS {
                self.strangers.pop_front();
            }
            self.strangers.push_back(Stranger {
                stream,
                received: Vec::new(),
            });
        }
        Ok(())
    }

    fn read_hellos(&mut self) -> Result<(), Refusal> {
        for _ in 0..self.strangers.len() {
            let Some(mut stranger) = self.strangers.pop_front() else {
                break;
            };
            match stranger.read_hello() {
                Ok(Some(hello)) => self.admit(hello, stranger.stream)?,
                Err(error) if is_transient(&error) => self.strangers.push_back(stranger),
                Ok(None) | Err(_) => {}
            }
        }
        Ok(())
    }

    fn admit(
        &mut self,
        Hello {
            rank,
            world_size,
            job,
        }: Hello,
        mut stream: TcpStream,
    ) -> Result<(), Refusal> {
        // Whatever else it says, it must not end this job.
        if job != self.job {
            self.saw_other_job = true;
            let _ = stream.write_all(&Reply(Err(Refusal::OtherJob)).encode());
            return Ok(());
        }
        let refusal = if world_size != self.world_size {
            Refusal::UnequalWorlds {
                rank,
                theirs: world_size,
                ours: self.world_size,
            }
        } else if rank == 0 || self.ranks.get(&rank).is_some_and(is_waiting) {
            Refusal::RepeatedRank { rank }
        } else {
            self.ranks.insert(rank, stream);
            return Ok(());
        };
        self.refused = Some(stream);
        Err(refusal)
    }
}

struct Stranger {
    stream: TcpStream,
    received: Vec<u8>,
}

impl Stranger {
    /// Keeps what has arrived when it would block.
    fn read_hello(&mut self) -> io::Result<Option<Hello>> {
        let wanted = Hello::BYTES - self.received.len();
        (&self.stream)
            .take(wanted as u64)
            .read_to_end(&mut self.received)?;
        Ok(Hello::decode(&self.received))
    }
}

/// Whether a rank that said hello is still there. One that was restarted may take its place.
fn is_waiting(stream: &TcpStream) -> bool {
    stream
        .peek(&mut [0])
        .is_err_and(|error| is_transient(&error))
}

pub(super) fn is_transient(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::WouldBlock | ErrorKind::TimedOut | ErrorKind::Interrupted
    )
}
