//! Hands NCCL's id from rank 0 to the others over TCP.
//!
//! Rank 0 answers only when every rank has arrived and they all agree, because NCCL's own
//! start-up would wait for ever for a rank that is missing, repeated or of another world.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::failure;
use super::lobby::{Lobby, is_transient};
use super::message::{Hello, Refusal, Reply, UniqueId, job_id};
use crate::distributed::Config;
use crate::distributed::config::PORT_VARIABLE;
use crate::error::Result;

const RETRY_INTERVAL: Duration = Duration::from_millis(50);
/// Keeps one address of a host from using up the time of its others.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// The connections, which stay open, by the rank that each leads to.
type Streams = Vec<(usize, TcpStream)>;

/// The id that `create` makes on rank 0, on every rank.
pub(super) fn share_id(
    config: &Config,
    create: impl FnOnce() -> Result<UniqueId>,
) -> Result<(UniqueId, Streams)> {
    let deadline = Instant::now() + config.startup_timeout;
    let hello = Hello {
        rank: config.rank as u32,
        world_size: config.world_size as u32,
        job: job_id(&config.secret),
    };
    let (host, port) = (config.host.as_str(), config.port);
    if hello.rank > 0 {
        return ask((host, port), hello, deadline);
    }
    let listener = listen(host, port).map_err(|error| {
        let remedy = match error.kind() {
            ErrorKind::AddrInUse | ErrorKind::PermissionDenied => {
                format!("if no other process is rank 0, choose another port with {PORT_VARIABLE}")
            }
            _ => "its MASTER_ADDR must be an address of its own machine".into(),
        };
        failure(format!(
            "rank 0 cannot listen at {host}, port {port}: {error}; {remedy}"
        ))
    })?;
    serve(listener, hello, deadline, create)
}

/// At one address only, which makes a second rank 0 collide with the first.
fn listen(host: &str, port: u16) -> io::Result<TcpListener> {
    let mut addresses: Vec<SocketAddr> = (host, port).to_socket_addrs()?.collect();
    // A machine's own name often leads to a loopback address too, though only there.
    addresses.sort_by_key(|address| (address.ip().is_loopback(), address.is_ipv6()));
    let is_foreign = |error: &io::Error| error.kind() == ErrorKind::AddrNotAvailable;
    let mut attempts = addresses.iter().map(TcpListener::bind);
    let listener = attempts.find(|attempt| !attempt.as_ref().is_err_and(is_foreign));
    let listener = listener.ok_or(ErrorKind::AddrNotAvailable)??;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

fn serve(
    listener: TcpListener,
    own: Hello,
    deadline: Instant,
    create: impl FnOnce() -> Result<UniqueId>,
) -> Result<(UniqueId, Streams)> {
    let mut lobby = Lobby::new(own);
    let address = listener.local_addr().ok();
    let gathered = lobby.gather(&listener, deadline);
    // A rank that goes on to start another communicator must not reach this listener.
    drop(listener);
    let (reply, outcome) = match gathered {
        Ok(None) => {
            let id = create();
            (id.as_ref().copied().or(Err(Refusal::RootFailed)), id)
        }
        Ok(Some(refusal)) => (Err(refusal), Err(failure(lobby.explain(refusal, address)))),
        Err(error) => (
            Err(Refusal::RootFailed),
            Err(failure(format!(
                "rank 0 cannot accept connections: {error}"
            ))),
        ),
    };
    let streams = lobby.answer(Reply(reply));
    Ok((outcome?, streams.collect()))
}

/// Keeps trying until the deadline: rank 0 may start later, and so may its name's DNS record.
fn ask((host, port): (&str, u16), hello: Hello, deadline: Instant) -> Result<(UniqueId, Streams)> {
    let rank = hello.rank;
    loop {
        let attempt = connect((host, port), deadline)
            .and_then(|stream| Ok((exchange(&stream, hello, deadline)?, stream)));
        let error = match attempt {
            Ok((Reply(reply), stream)) => return Ok((reply.map_err(failure)?, vec![(0, stream)])),
            Err(error) => error,
        };
        if Instant::now() + 2 * RETRY_INTERVAL >= deadline {
            return Err(failure(format!(
                "rank {rank} got no answer in time from rank 0 at {host}, port {port}: {error}"
            )));
        }
        sleep(RETRY_INTERVAL);
    }
}

fn connect(address: (&str, u16), deadline: Instant) -> io::Result<TcpStream> {
    let mut last_error = ErrorKind::AddrNotAvailable.into();
    for address in address.to_socket_addrs()? {
        let limit = time_left(deadline)
            .ok_or(ErrorKind::TimedOut)?
            .min(CONNECT_TIMEOUT);
        match TcpStream::connect_timeout(&address, limit) {
            // With nobody listening, TCP can connect a socket to itself.
            Ok(stream) if stream.local_addr()? == address => {}
            Ok(stream) => return Ok(stream),
            Err(error) => last_error = error,
        }
    }
    Err(last_error)
}

fn exchange(mut stream: &TcpStream, hello: Hello, deadline: Instant) -> io::Result<Reply> {
    stream.write_all(&hello.encode())?;
    let (mut reply, mut received) = ([0; Reply::BYTES], 0);
    while received < reply.len() {
        let waiting = || io::Error::other("the connection is open, so another rank may be missing");
        stream.set_read_timeout(Some(time_left(deadline).ok_or_else(waiting)?))?;
        match stream.read(&mut reply[received..]) {
            Ok(0) => return Err(io::Error::other("the connection was closed")),
            Ok(count) => received += count,
            Err(error) if is_transient(&error) => {}
            Err(error) => return Err(error),
        }
    }
    Reply::decode(&reply).ok_or_else(|| io::Error::other("another program answers there"))
}

fn time_left(deadline: Instant) -> Option<Duration> {
    Some(deadline.saturating_duration_since(Instant::now())).filter(|left| !left.is_zero())
}

#[cfg(test)]
mod tests {
    use std::thread::{JoinHandle, spawn};

    use super::super::lobby::{ACCEPT_INTERVAL, MAX_STRANGERS};
    use super::super::message::ID_BYTES;
    use super::*;

    const ID: UniqueId = [9; ID_BYTES];
    const HOST: &str = "127.0.0.1";
    const LONG: Duration = Duration::from_secs(60);
    const SHORT: Duration = Duration::from_millis(500);

    type Outcome = JoinHandle<Result<(UniqueId, Streams)>>;

    fn hello(rank: u32, world_size: u32) -> Hello {
        Hello {
            rank,
            world_size,
            job: [1; 32],
        }
    }

    fn listener() -> (TcpListener, u16) {
        let listener = listen(HOST, 0).unwrap();
        let port = listener.local_addr().unwrap().port();
        (listener, port)
    }

    fn root(listener: TcpListener, world_size: u32, limit: Duration) -> Outcome {
        spawn(move || {
            serve(
                listener,
                hello(0, world_size),
                Instant::now() + limit,
                || Ok(ID),
            )
        })
    }

    fn peer(port: u16, rank: u32, world_size: u32, limit: Duration) -> Outcome {
        spawn(move || {
            ask(
                (HOST, port),
                hello(rank, world_size),
                Instant::now() + limit,
            )
        })
    }

    fn say(port: u16, bytes: &[u8]) -> TcpStream {
        let mut stream = TcpStream::connect((HOST, port)).unwrap();
        stream.write_all(bytes).unwrap();
        stream
    }

    fn all_get_the_id(outcomes: impl IntoIterator<Item = Outcome>) {
        for outcome in outcomes {
            assert_eq!(outcome.join().unwrap().unwrap().0, ID);
        }
    }

    fn all_fail_with(cause: &str, outcomes: impl IntoIterator<Item = Outcome>) {
        for outcome in outcomes {
            let message = outcome.join().unwrap().unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }

    #[test]
    fn stray_connections_are_ignored() {
        let (listener, port) = listener();
        let root = root(listener, 3, LONG);
        let hello = hello(1, 3).encode();
        let _silent: Vec<_> = (0..MAX_STRANGERS + 8).map(|_| say(port, b"")).collect();
        let _partial = say(port, &hello[..11]);
        let _browser = say(port, b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n");
        drop(say(port, b""));
        all_get_the_id([root, peer(port, 1, 3, LONG), peer(port, 2, 3, LONG)]);
    }

    #[test]
    fn a_process_of_another_job_is_turned_away_and_ends_nothing() {
        let (listener, port) = listener();
        let root = root(listener, 2, LONG);
        for world_size in [2, 3] {
            let other = Hello {
                job: [2; 32],
                ..hello(1, world_size)
            };
            let outcome = spawn(move || ask((HOST, port), other, Instant::now() + LONG));
            all_fail_with("is of another job", [outcome]);
        }
        all_get_the_id([root, peer(port, 1, 2, LONG)]);
    }

    #[test]
    #[cfg_attr(not(target_os = "linux"), ignore = "needs a second loopback address")]
    fn rank_0_listens_only_where_its_address_leads() {
        // The short form is no `IpAddr`, so like a host's name it goes through the resolver.
        for host in ["127.0.0.2", "127.2"] {
            let (_other, port) = listener();
            let address = listen(host, port).unwrap().local_addr().unwrap();
            assert_eq!(address, SocketAddr::from(([127, 0, 0, 2], port)));
        }
    }

    #[test]
    fn a_hello_may_arrive_in_pieces() {
        let (listener, port) = listener();
        let root = root(listener, 2, LONG);
        let hello = hello(1, 2).encode();
        let mut stream = say(port, &hello[..5]);
        sleep(10 * ACCEPT_INTERVAL);
        stream.write_all(&hello[5..]).unwrap();
        all_get_the_id([root]);
    }

    #[test]
    fn a_restarted_rank_replaces_its_dead_connection() {
        let (listener, port) = listener();
        drop(say(port, &hello(1, 2).encode()));
        all_get_the_id([root(listener, 2, LONG), peer(port, 1, 2, LONG)]);
    }

    #[test]
    fn everyone_hears_of_a_missing_rank() {
        let (listener, port) = listener();
        let _third = say(port, &hello(3, 5).encode());
        let outcomes = [peer(port, 1, 5, LONG), root(listener, 5, 2 * SHORT)];
        all_fail_with("rank 2 did not arrive in time (2 missing in all)", outcomes);
    }

    #[test]
    fn everyone_hears_of_a_repeated_rank() {
        let (listener, port) = listener();
        let outcomes = [
            root(listener, 3, LONG),
            peer(port, 1, 3, LONG),
            peer(port, 1, 3, LONG),
        ];
        all_fail_with("two processes claim rank 1", outcomes);
    }

    #[test]
    fn everyone_hears_of_unequal_worlds() {
        let (listener, port) = listener();
        let outcomes = [root(listener, 2, LONG), peer(port, 2, 3, LONG)];
        all_fail_with(
            "rank 2 has a world size of 3, but rank 0 has one of 2",
            outcomes,
        );
    }

    #[test]
    fn everyone_hears_that_rank_0_has_no_id() {
        let (listener, port) = listener();
        let peer = peer(port, 1, 2, LONG);
        let outcome = serve(listener, hello(0, 2), Instant::now() + LONG, || {
            Err(failure("no id"))
        });
        assert!(outcome.unwrap_err().to_string().contains("no id"));
        all_fail_with("rank 0 failed", [peer]);
    }

    #[test]
    fn a_silent_rank_0_runs_out_of_time() {
        let (_listener, port) = listener();
        all_fail_with(
            "got no answer in time from rank 0",
            [peer(port, 1, 2, SHORT)],
        );
    }

    #[test]
    fn a_second_rank_0_finds_the_port_taken() {
        let (_listener, port) = listener();
        let config = Config::new(0, 2).address(HOST, port);
        let message = share_id(&config, || Ok(ID)).unwrap_err().to_string();
        assert!(
            message.contains("if no other process is rank 0"),
            "{message}"
        );
    }
}
