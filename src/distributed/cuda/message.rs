//! The two messages of start-up. Both have a fixed size, so no peer can make us allocate.
//!
//! Each starts with [`MAGIC`] and [`VERSION`]. Numbers are little-endian `u32`s.

use sha2::{Digest, Sha256};

use crate::distributed::config::{SECRET_VARIABLE, Secret};

/// NCCL's `ncclUniqueId`, which names a communicator that is about to be created.
pub(super) type UniqueId = [u8; ID_BYTES];

pub(super) const ID_BYTES: usize = 128;
const MAGIC: &[u8; 8] = b"CNDLACCL";
const VERSION: u32 = 2;

/// The SHA-256 digest of a job's secret.
pub(super) type JobId = [u8; 32];

pub(super) fn job_id(secret: &Secret) -> JobId {
    Sha256::digest(&secret.0).into()
}

/// Why rank 0 does not hand out the id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Refusal {
    #[error("two processes claim rank {rank}; give each its own RANK, and each job its own port")]
    RepeatedRank { rank: u32 },
    #[error("rank {rank} has a world size of {theirs}, but rank 0 has one of {ours}")]
    UnequalWorlds { rank: u32, theirs: u32, ours: u32 },
    #[error("rank {first} did not arrive in time ({count} missing in all)")]
    MissingRanks { first: u32, count: u32 },
    #[error("rank 0 failed; see its error")]
    RootFailed,
    #[error(
        "the rank 0 at that address is of another job; give each job its own port, and all ranks \
         of one job the same {SECRET_VARIABLE}"
    )]
    OtherJob,
}

/// What every other rank says to rank 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Hello {
    pub(super) rank: u32,
    pub(super) world_size: u32,
    pub(super) job: JobId,
}

impl Hello {
    pub(super) const BYTES: usize = 20 + size_of::<JobId>();

    pub(super) fn encode(self) -> Vec<u8> {
        [&frame(&[self.rank, self.world_size]), &self.job[..]].concat()
    }

    /// `None` for whatever is not a hello of this version.
    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let ([rank, world_size], job) = unframe(bytes)?;
        let job = job.try_into().ok()?;
        (rank < world_size).then_some(Self {
            rank,
            world_size,
            job,
        })
    }
}

/// Rank 0's answer: a kind, three details and the id. What a kind does not use is zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Reply(pub(super) Result<UniqueId, Refusal>);

impl Reply {
    pub(super) const BYTES: usize = 28 + ID_BYTES;

    pub(super) fn encode(self) -> Vec<u8> {
        let mut bytes = frame(&match self.0 {
            Ok(_) => [0, 0, 0, 0],
            Err(Refusal::RepeatedRank { rank }) => [1, rank, 0, 0],
            Err(Refusal::UnequalWorlds { rank, theirs, ours }) => [2, rank, theirs, ours],
            Err(Refusal::MissingRanks { first, count }) => [3, first, count, 0],
            Err(Refusal::RootFailed) => [4, 0, 0, 0],
            Err(Refusal::OtherJob) => [5, 0, 0, 0],
        });
        bytes.extend(self.0.unwrap_or([0; ID_BYTES]));
        bytes
    }

    /// `None` for whatever is not a reply of this version.
    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let (words, id) = unframe(bytes)?;
        let id = UniqueId::try_from(id).ok()?;
        Some(Self(match words {
            [0, 0, 0, 0] => Ok(id),
            _ if id != [0; ID_BYTES] => return None,
            [1, rank, 0, 0] => Err(Refusal::RepeatedRank { rank }),
            [2, rank, theirs, ours] => Err(Refusal::UnequalWorlds { rank, theirs, ours }),
            [3, first, count, 0] => Err(Refusal::MissingRanks { first, count }),
            [4, 0, 0, 0] => Err(Refusal::RootFailed),
            [5, 0, 0, 0] => Err(Refusal::OtherJob),
            _ => return None,
        }))
    }
}

fn frame(words: &[u32]) -> Vec<u8> {
    let words = [VERSION].into_iter().chain(words.iter().copied());
    MAGIC
        .iter()
        .copied()
        .chain(words.flat_map(u32::to_le_bytes))
        .collect()
}

/// The `N` numbers after the header, and the bytes after those.
fn unframe<const N: usize>(bytes: &[u8]) -> Option<([u32; N], &[u8])> {
    let body = bytes
        .strip_prefix(MAGIC)?
        .strip_prefix(&VERSION.to_le_bytes())?;
    let (words, rest) = body.split_at_checked(N * size_of::<u32>())?;
    let (words, _) = words.as_chunks();
    Some((std::array::from_fn(|i| u32::from_le_bytes(words[i])), rest))
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::StdRng};

    use super::*;

    const HELLO: Hello = Hello {
        rank: 3,
        world_size: 260,
        job: [5; 32],
    };
    const REPLIES: [Reply; 6] = [
        Reply(Ok([7; ID_BYTES])),
        Reply(Err(Refusal::RepeatedRank { rank: 1 })),
        Reply(Err(Refusal::UnequalWorlds {
            rank: 1,
            theirs: 3,
            ours: 2,
        })),
        Reply(Err(Refusal::MissingRanks { first: 2, count: 5 })),
        Reply(Err(Refusal::RootFailed)),
        Reply(Err(Refusal::OtherJob)),
    ];

    #[test]
    fn version_2_keeps_its_bytes() {
        let header = b"CNDLACCL\x02\0\0\0\x03\0\0\0\x04\x01\0\0";
        assert_eq!(HELLO.encode(), [&header[..], &[5; 32]].concat());
        let header = b"CNDLACCL\x02\0\0\0\x02\0\0\0\x01\0\0\0\x03\0\0\0\x02\0\0\0";
        assert_eq!(REPLIES[2].encode(), [&header[..], &[0; ID_BYTES]].concat());
    }

    #[test]
    fn messages_round_trip_at_their_fixed_sizes() {
        assert_eq!(HELLO.encode().len(), Hello::BYTES);
        assert_eq!(Hello::decode(&HELLO.encode()), Some(HELLO));
        for reply in REPLIES {
            assert_eq!(reply.encode().len(), Reply::BYTES);
            assert_eq!(Reply::decode(&reply.encode()), Some(reply));
        }
    }

    #[test]
    fn fuzzed_bytes_are_refused_or_mean_exactly_themselves() {
        let mut rng = StdRng::seed_from_u64(7);
        let mut seeds = REPLIES.map(Reply::encode).to_vec();
        seeds.push(HELLO.encode());
        let (mut hellos, mut replies) = (0, 0);
        for _ in 0..100_000 {
            let mut bytes = seeds[rng.random_range(..seeds.len())].clone();
            for _ in 0..rng.random_range(1..4) {
                let at = rng.random_range(..=bytes.len().min(40));
                match rng.random_range(0..6) {
                    0 => bytes.truncate(at),
                    1 => bytes.insert(at, rng.random()),
                    _ if at < bytes.len() => bytes[at] = rng.random(),
                    _ => {}
                }
            }
            if let Some(hello) = Hello::decode(&bytes) {
                assert!(hello.rank < hello.world_size);
                assert_eq!(hello.encode(), bytes);
                hellos += 1;
            }
            if let Some(reply) = Reply::decode(&bytes) {
                assert_eq!(reply.encode(), bytes);
                replies += 1;
            }
        }
        assert!(
            hellos > 100 && replies > 100,
            "the fuzzer got past too few headers"
        );
    }
}
