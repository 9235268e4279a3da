//! A process's place in a job, by hand or from a launcher's variables.

use std::fmt;
use std::net::Ipv6Addr;
use std::num::{NonZeroU16, NonZeroUsize};
use std::time::Duration;

use super::collective::ensure_rank;
use crate::env::{Environment, Process};
use crate::error::{Error, Result};

pub(super) const PORT_VARIABLE: &str = "CANDLE_RENDEZVOUS_PORT";
pub(super) const STARTUP_TIMEOUT_VARIABLE: &str = "CANDLE_STARTUP_TIMEOUT";
pub(super) const TIMEOUT_VARIABLE: &str = "CANDLE_COLLECTIVE_TIMEOUT";
pub(super) const SECRET_VARIABLE: &str = "CANDLE_JOB_SECRET";
const JOBS: [&str; 3] = [SECRET_VARIABLE, "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID"];
const RANKS: [&str; 2] = ["RANK", "SLURM_PROCID"];
const WORLD_SIZES: [&str; 3] = ["WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"];
const NODE_LISTS: [&str; 3] = [
    "SLURM_STEP_NODELIST",
    "SLURM_JOB_NODELIST",
    "SLURM_NODELIST",
];

/// torchrun's own store holds `MASTER_PORT`, and people give a second job the next port or the
/// next hundred, so ours is an odd distance away.
const PORT_OFFSET: u16 = 137;
const TORCHRUN_PORT: u16 = 29500;
const MAX_WORLD_SIZE: usize = 1 << 16;
/// As good as none, and safe to add to an `Instant`.
const MAX_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);

/// Who this rank is, where it meets the others, and how long it waits for them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Config {
    pub(super) rank: usize,
    pub(super) world_size: usize,
    pub(super) host: String,
    pub(super) port: u16,
    pub(super) startup_timeout: Duration,
    pub(super) timeout: Duration,
    pub(super) secret: Secret,
}

/// What the processes of one job share. It stays out of logs.
#[derive(Clone, Default, PartialEq, Eq)]
pub(super) struct Secret(pub(super) String);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

/// A world of one.
impl Default for Config {
    fn default() -> Self {
        Self::new(0, 1)
    }
}

impl Config {
    /// Rank `rank` of `world_size`, all on this machine.
    pub fn new(rank: usize, world_size: usize) -> Self {
        Self {
            rank,
            world_size,
            host: "127.0.0.1".into(),
            port: TORCHRUN_PORT + PORT_OFFSET,
            startup_timeout: Duration::from_secs(120),
            timeout: Duration::from_secs(600),
            secret: Secret::default(),
        }
    }

    /// What the launcher's variables say. With none of them, a world of one.
    ///
    /// | setting | the first that is set of |
    /// |---|---|
    /// | rank | `RANK`, `SLURM_PROCID` |
    /// | world size | `WORLD_SIZE`, `SLURM_STEP_NUM_TASKS`, `SLURM_NTASKS` |
    /// | host | `MASTER_ADDR`, the first of SLURM's nodes |
    /// | port | `CANDLE_RENDEZVOUS_PORT`, `MASTER_PORT` plus 137, one made from `SLURM_JOB_ID` |
    /// | [secret](Self::secret) | `CANDLE_JOB_SECRET`, `TORCHELASTIC_RUN_ID`, `SLURM_JOB_ID` |
    /// | time limits, in seconds | `CANDLE_STARTUP_TIMEOUT` and `CANDLE_COLLECTIVE_TIMEOUT` |
    ///
    /// # Errors
    /// [`Error::EnvironmentVariable`] if one is malformed, or is needed and missing.
    pub fn from_env() -> Result<Self> {
        Self::read(&Process)
    }

    /// The host name or IP address at which rank 0 listens, and the very port.
    pub fn address(self, host: impl Into<String>, port: u16) -> Self {
        Self {
            host: host.into(),
            port,
            ..self
        }
    }

    /// A text that all ranks of the job share. Rank 0 turns away a process that has another.
    pub fn secret(self, secret: impl Into<String>) -> Self {
        Self {
            secret: Secret(secret.into()),
            ..self
        }
    }

    /// How long to wait for all ranks to arrive, and again for NCCL to connect them. The default
    /// is two minutes.
    pub fn startup_timeout(self, limit: Duration) -> Self {
        Self {
            startup_timeout: limit.min(MAX_TIMEOUT),
            ..self
        }
    }

    /// How long a collective may stay unfinished before the communicator is aborted. The default
    /// is ten minutes.
    pub fn timeout(self, limit: Duration) -> Self {
        Self {
            timeout: limit.min(MAX_TIMEOUT),
            ..self
        }
    }

    pub(super) fn validate(&self, op: &'static str) -> Result<()> {
        ensure_rank(op, self.rank, self.world_size)?;
        if self.world_size > MAX_WORLD_SIZE {
            let reason = format!(
                "a world has at most {MAX_WORLD_SIZE} ranks, not {}",
                self.world_size
            );
            return Err(Error::argument(op, reason));
        }
        match self.port {
            0 => Err(Error::argument(
                op,
                "the ranks need a port that all know, not 0",
            )),
            _ => Ok(()),
        }
    }

    pub(super) fn with_timeouts_from(mut self, env: &impl Environment) -> Result<Self> {
        if let Some(limit) = seconds(env, STARTUP_TIMEOUT_VARIABLE)? {
            self = self.startup_timeout(limit);
        }
        if let Some(limit) = seconds(env, TIMEOUT_VARIABLE)? {
            self = self.timeout(limit);
        }
        Ok(self)
    }

    fn read(env: &impl Environment) -> Result<Self> {
        let (rank, world_size) = place(env)?;
        let config = Self::new(rank, world_size).with_timeouts_from(env)?;
        Ok(match world_size {
            1 => config,
            _ => config.address(host(env)?, port(env)?).secret(job(env)),
        })
    }
}

fn job(env: &impl Environment) -> String {
    // Without a rendezvous id, torchrun calls every run "none".
    let mut ids = JOBS.iter().filter_map(|name| env.get(name));
    ids.find(|id| id != "none").unwrap_or_default()
}

/// The rank and the world size.
fn place(env: &impl Environment) -> Result<(usize, usize)> {
    let rank = env.parse::<usize>(&RANKS, "a whole number from 0")?;
    let size = env.parse::<NonZeroUsize>(&WORLD_SIZES, "a whole number from 1")?;
    match (rank, size.map(|(name, size)| (name, size.get()))) {
        (Some((_, rank)), Some((_, size))) if rank < size => Ok((rank, size)),
        (Some((name, rank)), Some((size_name, size))) => Err(Error::variable(
            name,
            format!("is {rank}, but must be below {size_name}, which is {size}"),
        )),
        (None, Some((name @ "WORLD_SIZE", size @ 2..))) => Err(Error::variable(
            RANKS[0],
            format!("must be set when {name} is {size}"),
        )),
        // A program started by hand inside an allocation sees only half of SLURM's variables.
        (None, _) | (Some(("SLURM_PROCID", 0)), None) => Ok((0, 1)),
        (Some((name, _)), None) => Err(Error::variable(
            WORLD_SIZES[0],
            format!("must be set when {name} is"),
        )),
    }
}

fn host(env: &impl Environment) -> Result<String> {
    const NAME: &str = "MASTER_ADDR";
    if let Some(value) = env.get(NAME) {
        let host = value.trim_start_matches('[').trim_end_matches(']');
        return match is_host_name(host) || host.parse::<Ipv6Addr>().is_ok() {
            true => Ok(host.into()),
            false => Err(Error::variable(
                NAME,
                format!("is {value:?}, but must be one host name or IP address, without a port"),
            )),
        };
    }
    let Some((name, list)) = env.parse::<String>(&NODE_LISTS, "a list of nodes")? else {
        return Err(Error::variable(
            NAME,
            "must name rank 0's host when there are several ranks",
        ));
    };
    first_node(&list).ok_or_else(|| {
        Error::variable(
            name,
            format!("is {list:?}, which is not a list of nodes; set {NAME}"),
        )
    })
}

fn is_host_name(text: &str) -> bool {
    !text.is_empty()
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
}

/// `gpu03` for SLURM's `gpu[03-05,9],login`.
fn first_node(mut list: &str) -> Option<String> {
    let mut node = String::new();
    loop {
        let (text, rest) = list.split_at(list.find(['[', ',']).unwrap_or(list.len()));
        node += text;
        let Some(ranges) = rest.strip_prefix('[') else {
            return is_host_name(&node).then_some(node);
        };
        let (ranges, rest) = ranges.split_once(']')?;
        node += ranges
            .split(['-', ','])
            .next()
            .filter(|first| first.parse::<u64>().is_ok())?;
        list = rest;
    }
}

fn port(env: &impl Environment) -> Result<u16> {
    const NAME: &str = "MASTER_PORT";
    match env.parse::<NonZeroU16>(&[PORT_VARIABLE, NAME], "a port from 1 to 65535")? {
        Some((NAME, port)) => Ok(port
            .get()
            .checked_add(PORT_OFFSET)
            .unwrap_or_else(|| port.get() - PORT_OFFSET)),
        Some((_, port)) => Ok(port.get()),
        None => {
            let number = |name| env.get(name)?.parse::<u32>().ok().map(u64::from);
            let job = number("SLURM_JOB_ID")
                .ok_or_else(|| Error::variable(NAME, "must be set when there are several ranks"))?;
            // Jobs and steps that share a node get different ports, below the ephemeral range.
            let step = number("SLURM_STEP_ID").unwrap_or(0);
            Ok(15_000 + ((job + 101 * step) % 10_000) as u16)
        }
    }
}

fn seconds(env: &impl Environment, name: &'static str) -> Result<Option<Duration>> {
    const EXPECTED: &str = "a number of seconds above 0";
    match env.parse::<f64>(&[name], EXPECTED)? {
        None => Ok(None),
        Some((_, seconds)) if seconds > 0.0 => Ok(Some(
            Duration::try_from_secs_f64(seconds).unwrap_or(MAX_TIMEOUT),
        )),
        Some((_, seconds)) => Err(Error::variable(
            name,
            format!("is {seconds}, but must be {EXPECTED}"),
        )),
    }
}

#[cfg(test)]
mod tests {
    use rand::seq::IndexedRandom;
    use rand::{Rng, SeedableRng, rngs::StdRng};

    use super::*;

    /// Reads `NAME=value` pairs with `;` between them.
    fn read(text: &str) -> Result<Config> {
        let pairs: Vec<_> = text
            .split(';')
            .filter_map(|pair| pair.split_once('='))
            .collect();
        Config::read(&pairs.as_slice())
    }

    #[test]
    fn launchers_give_a_place_and_an_address() {
        let slurm =
            "SLURM_PROCID=5;SLURM_NTASKS=16;SLURM_JOB_ID=120034;SLURM_JOB_NODELIST=gpu[03-05,9],x";
        for (text, rank, size, host, port) in [
            (
                "RANK=1;WORLD_SIZE=2;MASTER_ADDR=node-1;MASTER_PORT=29500",
                1,
                2,
                "node-1",
                29637,
            ),
            (
                "RANK= 1\r;WORLD_SIZE=\"2\";MASTER_ADDR='[::1]';MASTER_PORT=65535",
                1,
                2,
                "::1",
                65398,
            ),
            (
                "RANK=0;WORLD_SIZE=2;MASTER_ADDR=a;MASTER_PORT=1;CANDLE_RENDEZVOUS_PORT=7",
                0,
                2,
                "a",
                7,
            ),
            (slurm, 5, 16, "gpu03", 15034),
            (
                &format!(
                    "{slurm};SLURM_STEP_NUM_TASKS=8;SLURM_STEP_NODELIST=r[1-2]n[7,8];SLURM_STEP_ID=1"
                ),
                5,
                8,
                "r1n7",
                15135,
            ),
            (
                &format!("{slurm};RANK=2;WORLD_SIZE=3;MASTER_ADDR=a;MASTER_PORT=1000"),
                2,
                3,
                "a",
                1137,
            ),
        ] {
            assert_eq!(
                read(text).unwrap().secret(""),
                Config::new(rank, size).address(host, port),
                "{text}"
            );
        }
    }

    #[test]
    fn a_job_is_known_by_its_secret_or_its_launchers_id() {
        let place = "RANK=0;WORLD_SIZE=2;MASTER_ADDR=a;MASTER_PORT=1;SLURM_JOB_ID=7";
        for (more, secret) in [
            ("TORCHELASTIC_RUN_ID=none", "7"),
            ("TORCHELASTIC_RUN_ID=run-1", "run-1"),
            (
                "TORCHELASTIC_RUN_ID=run-1;CANDLE_JOB_SECRET=made-up",
                "made-up",
            ),
        ] {
            let config = read(&format!("{place};{more}")).unwrap();
            assert_eq!(config.secret.0, secret);
            assert!(!format!("{config:?}").contains("made-up"));
        }
    }

    #[test]
    fn a_lone_process_needs_no_address() {
        for text in [
            "",
            "RANK=;WORLD_SIZE=",
            "WORLD_SIZE=1",
            "RANK=0;WORLD_SIZE=1",
            "SLURM_PROCID=0",
            "SLURM_NTASKS=8",
        ] {
            assert_eq!(read(text).unwrap(), Config::default(), "{text}");
        }
    }

    #[test]
    fn time_limits_are_in_seconds() {
        let config = read("CANDLE_STARTUP_TIMEOUT=0.5;CANDLE_COLLECTIVE_TIMEOUT=inf").unwrap();
        assert_eq!(
            (config.startup_timeout, config.timeout),
            (Duration::from_millis(500), MAX_TIMEOUT)
        );
    }

    #[test]
    fn the_variable_at_fault_is_named() {
        for (text, blamed) in [
            ("RANK=1", "WORLD_SIZE"),
            ("WORLD_SIZE=2", "RANK"),
            ("RANK=-1;WORLD_SIZE=2", "RANK"),
            ("RANK=2;WORLD_SIZE=2", "RANK"),
            ("RANK=0;WORLD_SIZE=0", "WORLD_SIZE"),
            ("RANK=0;WORLD_SIZE=2", "MASTER_ADDR"),
            ("RANK=0;WORLD_SIZE=2;MASTER_ADDR=a:29500", "MASTER_ADDR"),
            ("RANK=0;WORLD_SIZE=2;MASTER_ADDR=a", "MASTER_PORT"),
            (
                "RANK=0;WORLD_SIZE=2;MASTER_ADDR=a;MASTER_PORT=65536",
                "MASTER_PORT",
            ),
            (
                "SLURM_PROCID=0;SLURM_NTASKS=2;SLURM_NODELIST=gpu[1",
                "SLURM_NODELIST",
            ),
            ("CANDLE_STARTUP_TIMEOUT=nan", "CANDLE_STARTUP_TIMEOUT"),
            ("CANDLE_COLLECTIVE_TIMEOUT=10m", "CANDLE_COLLECTIVE_TIMEOUT"),
        ] {
            let outcome = read(text);
            assert!(
                matches!(&outcome, Err(Error::EnvironmentVariable { name, .. }) if name == blamed),
                "{text}: {outcome:?}"
            );
        }
    }

    #[test]
    fn fuzzed_node_lists_give_a_host_name_or_nothing() {
        let mut rng = StdRng::seed_from_u64(3);
        let pieces = ["gpu", "07", "[", "]", "-", ",", "[1-3]", "é", " "];
        let found = (0..20_000).filter_map(|_| {
            let list: String = (0..rng.random_range(0..7))
                .map(|_| *pieces.choose(&mut rng).unwrap())
                .collect();
            let node = first_node(&list)?;
            assert!(
                is_host_name(&node) && node.len() <= list.len(),
                "{list}: {node}"
            );
            Some(node)
        });
        assert!(found.count() > 1000);
    }
}
