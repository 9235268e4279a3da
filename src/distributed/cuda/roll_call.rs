//! Making sure that all ranks make the same call, before any of them hands it to NCCL.
//!
//! NCCL cannot tell that calls differ: it hangs, or mixes up values. So each rank announces its call
//! to rank 0, which gives all the same verdict. Only the hosts take part, and none waits for a GPU.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::failure;
use super::links::{Links, Note};
use crate::distributed::collective::Announcement;
use crate::error::Result;

/// The sums of the ranks' counts, or why the call is not made.
pub(super) type Verdict = Result<Vec<u64>, String>;

pub(super) struct RollCall {
    links: Links,
    world_size: usize,
    /// So far, with the one under way.
    pub(super) calls: u64,
    /// At rank 0, by rank. Another rank has only its own.
    announced: BTreeMap<usize, Announcement>,
    verdict: Option<Verdict>,
    /// The ranks that make no more calls, each with the time at which it was lost, if it was.
    gone: BTreeMap<usize, Option<Instant>>,
}

impl RollCall {
    pub(super) fn new(links: Links, world_size: usize) -> Self {
        Self {
            links,
            world_size,
            calls: 0,
            announced: BTreeMap::new(),
            verdict: None,
            gone: BTreeMap::new(),
        }
    }

    pub(super) fn announce(&mut self, own: Announcement) {
        self.calls += 1;
        if self.links.rank != 0 {
            self.links.send(&Note::Announced(own.clone()));
        }
        self.announced.insert(self.links.rank, own);
    }

    /// That on the call which this rank has announced, once there is one.
    pub(super) fn verdict(&mut self) -> Option<Verdict> {
        let rank = self.links.rank;
        let own = &self.announced.get(&rank)?.call;
        let is_complete = self.announced.len() == self.world_size && self.gone.is_empty();
        let verdict = if rank == 0 && is_complete {
            let verdict = judge(self.calls, &self.announced);
            self.links.send(&Note::Verdict(verdict.clone()));
            verdict
        } else if let Some(verdict) = self.verdict.take() {
            verdict
        } else {
            let (other, lost) = self.gone.first_key_value()?;
            let fate = match lost {
                Some(_) => "has died or lost its connection",
                None => "has dropped its communicator",
            };
            Err(format!(
                "rank {rank} called {own} as call {}, but rank {other} {fate}",
                self.calls
            ))
        };
        self.announced.clear();
        Some(verdict)
    }

    /// Whom this rank still waits for.
    pub(super) fn absentee(&self) -> String {
        match (1..self.world_size).find(|rank| !self.announced.contains_key(rank)) {
            Some(rank) if self.links.rank == 0 => format!("rank {rank}"),
            _ => "another rank".into(),
        }
    }

    /// A rank that was lost, and when.
    pub(super) fn lost(&self) -> Option<(usize, Instant)> {
        (self.gone.iter()).find_map(|(&rank, &when)| Some((rank, when?)))
    }

    /// Takes in all that has arrived, after waiting for something. It fails if a rank has aborted.
    pub(super) fn listen(&mut self, mut patience: Duration) -> Result<()> {
        while let Some((from, note)) = self.links.receive(patience) {
            patience = Duration::ZERO;
            match note {
                Note::Announced(theirs) => drop(self.announced.insert(from, theirs)),
                Note::Verdict(verdict) => self.verdict = Some(verdict),
                Note::Left(rank) | Note::Lost(rank) if self.gone.contains_key(&rank) => {}
                Note::Left(rank) | Note::Lost(rank) => {
                    let lost = matches!(note, Note::Lost(_)).then(Instant::now);
                    self.gone.insert(rank, lost);
                    if self.links.rank == 0 {
                        self.links.send(&note);
                    }
                }
                Note::Aborted(cause) => return Err(failure(cause)),
            }
        }
        Ok(())
    }

    pub(super) fn leave(&self) {
        self.links.send(&Note::Left(self.links.rank));
    }

    pub(super) fn abort(&self, cause: &str) {
        self.links.send(&Note::Aborted(cause.into()));
    }
}

/// `announced` has every rank.
fn judge(number: u64, announced: &BTreeMap<usize, Announcement>) -> Verdict {
    for (rank, Announcement { call, failure, .. }) in announced {
        if let Some(cause) = failure {
            return Err(format!("rank {rank} failed in {call}: {cause}"));
        }
    }
    let first = &announced[&0];
    let mut sums = vec![0u64; first.counts.len()];
    for (rank, Announcement { call, counts, .. }) in announced {
        if *call != first.call {
            return Err(format!(
                "ranks 0 and {rank} differ in call {number}: rank 0 called {}, but rank {rank} \
                 called {call}",
                first.call
            ));
        }
        for (sum, count) in sums.iter_mut().zip(counts) {
            *sum = sum.saturating_add(*count);
        }
    }
    Ok(sums)
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};
    use std::thread;

    use super::*;

    const LONG: Duration = Duration::from_secs(60);

    fn over_tcp(world_size: usize) -> Vec<RollCall> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (mut all, mut accepted) = (Vec::new(), Vec::new());
        for rank in 1..world_size {
            let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            accepted.push((rank, listener.accept().unwrap().0));
            all.push(Links::of_process(rank, [(0, stream)], LONG).unwrap());
        }
        all.insert(0, Links::of_process(0, accepted, LONG).unwrap());
        let roll = |links| RollCall::new(links, world_size);
        all.into_iter().map(roll).collect()
    }

    fn call(roll: &mut RollCall, name: &str) -> Verdict {
        roll.announce(Announcement {
            counts: vec![roll.links.rank as u64, 1],
            ..Announcement::of(name.into())
        });
        loop {
            match roll.verdict() {
                Some(verdict) => return verdict,
                None => roll.listen(LONG).unwrap(),
            }
        }
    }

    fn on_each<T: Send>(
        ranks: &mut [RollCall],
        body: impl Fn(&mut RollCall) -> T + Sync,
    ) -> Vec<T> {
        thread::scope(|scope| {
            let threads = Vec::from_iter(ranks.iter_mut().map(|roll| scope.spawn(|| body(roll))));
            threads.into_iter().map(|own| own.join().unwrap()).collect()
        })
    }

    #[test]
    fn all_of_four_ranks_get_one_verdict() {
        let mut ranks = over_tcp(4);
        for verdict in on_each(&mut ranks, |roll| {
            call(roll, if roll.links.rank == 2 { "b" } else { "a" })
        }) {
            let reason = verdict.unwrap_err();
            assert!(
                reason.contains("rank 0 called a, but rank 2 called b"),
                "{reason}"
            );
        }
        for verdict in on_each(&mut ranks, |roll| call(roll, "a")) {
            assert_eq!(verdict, Ok(vec![6, 4]));
        }
    }

    #[test]
    fn all_hear_of_a_rank_that_is_gone() {
        for (rank, leaves, fate) in [
            (0, true, "dropped"),
            (2, true, "dropped"),
            (0, false, "died"),
            (2, false, "died"),
        ] {
            let mut ranks = over_tcp(4);
            if leaves {
                ranks[rank].leave();
            }
            ranks.remove(rank);
            for verdicts in on_each(&mut ranks, |roll| [call(roll, "a"), call(roll, "a")]) {
                for reason in verdicts.map(Result::unwrap_err) {
                    assert!(
                        reason.contains(&format!("rank {rank} has {fate}")),
                        "{reason}"
                    );
                }
            }
        }
    }

    #[test]
    #[ignore = "a measurement, for docs/distributed.md"]
    fn time_of_a_roll_call() {
        const CALLS: u32 = 20_000;
        for size in [2, 8] {
            let in_threads = Links::of_threads(size).into_iter();
            let in_threads = in_threads.map(|links| RollCall::new(links, size)).collect();
            for (kind, mut ranks) in [("channels", in_threads), ("TCP", over_tcp(size))] {
                let start = Instant::now();
                on_each(&mut ranks, |roll| {
                    (0..CALLS)
                        .for_each(|_| assert!(call(roll, "all_reduce(F32 [1024], Sum)").is_ok()));
                });
                println!("{size} ranks over {kind}: {:?}", start.elapsed() / CALLS);
            }
        }
    }
}
