//! Who gets in at an endpoint's port. Every client here is a rank of the test's own simulated job.

use std::net::SocketAddr;
use std::time::Duration;

use fastrand::Rng;
use gdrkit::channel::scenarios::holds;
use gdrkit::channel::{
    Address, Config, Descriptor, Endpoint, Error, Listen, Notice, Refusal, Rights, Segment,
};
use gdrkit::memory::Buffer;
use gdrkit::{Pattern, Time, prelude::*};
use gdrkit_sim::{Rank, Sim, SimHost};

use crate::setup::{Setup, as_side, gpu_config};

const SECOND: Duration = Duration::from_secs(1);
const PREAMBLE: &[u8] = b"gdrkit\x01\x00";

type Socket = <SimHost as Host>::Socket;

/// Sends what the other end takes within a second.
fn say(host: &SimHost, socket: &Socket, mut bytes: &[u8]) {
    host.poll_until(host.now() + SECOND, || {
        bytes = &bytes[host.send(socket, bytes).unwrap_or(bytes.len())..];
        bytes.is_empty().then_some(())
    });
}

/// All that comes until the other end hangs up, which must be within ten seconds.
fn hear_out(host: &SimHost, socket: &Socket) -> Vec<u8> {
    let (mut heard, mut bytes) = (Vec::new(), [0; 256]);
    let ended = host.poll_until(host.now() + 10 * SECOND, || {
        loop {
            match host.recv(socket, &mut bytes) {
                Ok(None) => return None,
                Ok(Some(0)) | Err(_) => return Some(()),
                Ok(Some(len)) => heard.extend_from_slice(&bytes[..len]),
            }
        }
    });
    assert!(ended.is_some(), "the connection is still open");
    heard
}

/// Ranks 0 and 1 exchange buffers all the while that rank 2 misbehaves at the port of rank 0.
/// Returns how many connections were turned away.
fn job_beside(setup: Setup, client: impl Fn(&SimHost, SocketAddr)) -> u64 {
    let results = Sim::new(setup.cluster().nodes(3)).run(|rank| {
        if rank.index() == 2 {
            client(rank.backend().host(), rank.recv(0));
            rank.send(0, ());
            return 0;
        }
        setup.side(rank, |side| {
            if side.is_first() {
                rank.send(2, side.endpoint.address().socket());
            }
            loop {
                let deadline = side.after(SECOND);
                side.exchange(&side.channel);
                assert!(side.after(Duration::ZERO) < deadline);
                let over = side.is_first() && rank.try_recv::<()>(2).is_some();
                side.channel.notify(&[over.into()]).unwrap();
                if side.message() == [1] || over {
                    return side.endpoint.counters().turned_away;
                }
                side.linger(SECOND / 2);
            }
        })
    });
    results[0]
}

#[test]
fn random_bytes_leave_a_running_job_unharmed() {
    for setup in [Setup::Gdr, Setup::Tcp] {
        let turned_away = job_beside(setup, |host, address| {
            let mut random = Rng::with_seed(1);
            let connect = |round: usize| {
                let len = random.usize(..1 << (round % 16));
                let framed = [PREAMBLE, &(len as u32).to_le_bytes()].concat();
                let endless = [PREAMBLE, &u32::MAX.to_le_bytes()].concat();
                let mut bytes = [&[][..], PREAMBLE, &framed, &endless][round % 4].to_vec();
                bytes.extend(std::iter::repeat_with(|| random.u8(..)).take(len));
                let socket = host.connect(address).unwrap();
                say(host, &socket, &bytes);
                socket
            };
            for socket in (0..60).map(connect).collect::<Vec<_>>() {
                assert_eq!(hear_out(host, &socket), b"", "a stranger was told something");
            }
        });
        assert_eq!(turned_away, 60);
    }
}

#[test]
fn stalled_clients_are_dropped_and_keep_nobody_out() {
    let turned_away = job_beside(Setup::Gdr, |host, address| {
        let stall = |round: usize| {
            let socket = host.connect(address).unwrap();
            say(host, &socket, &PREAMBLE[..round % 9]);
            socket
        };
        for socket in (0..300).map(stall).collect::<Vec<_>>() {
            assert_eq!(hear_out(host, &socket), b"");
        }
    });
    assert_eq!(turned_away, 300);
}

/// Why the first rank cannot open a channel to the second, which waits for nobody.
fn refusal(config: impl Fn(&Rank) -> Config, address: impl Fn(Address) -> Address) -> Error {
    let outcome = Setup::Gdr.sim().trace().try_run(|rank| {
        let endpoint = Endpoint::new(rank.backend(), config(rank)).unwrap();
        let peer = rank.all_gather(endpoint.address()).swap_remove(1);
        if rank.index() == 1 {
            let event = endpoint.wait_event(rank.backend().host().now() + SECOND);
            assert!(event.is_none(), "{event:?}");
            return None;
        }
        let buffer = Buffer::host(rank.backend(), 8).unwrap();
        let received = endpoint.channel(&address(peer)).recv(buffer, None);
        Some(received.wait().unwrap_err().error)
    });
    let events = &outcome.timeline.events;
    assert!(!events.iter().any(|event| event.name == "create_qp"));
    outcome.into_results().swap_remove(0).unwrap()
}

#[test]
fn another_jobs_token_is_refused_before_any_queue_pair_exists() {
    let error = refusal(|rank| gpu_config(rank).token([rank.index() as u8]), |address| address);
    assert!(matches!(error, Error::Refused { refusal: Refusal::Token, .. }), "{error}");
}

#[test]
fn an_address_without_its_secret_is_refused() {
    let error = refusal(gpu_config, |address| {
        let mut bytes = address.to_bytes();
        let in_the_secret = bytes.len() - 5;
        bytes[in_the_secret] ^= 1;
        Address::from_bytes(&bytes).unwrap()
    });
    assert!(matches!(error, Error::Refused { refusal: Refusal::Token, .. }), "{error}");
}

#[test]
fn an_endpoint_listens_on_loopback_unless_it_is_told_otherwise() {
    let error = refusal(
        |rank| Config::for_gpu(rank.gpu()),
        |address| {
            assert!(address.socket().ip().is_loopback());
            address
        },
    );
    assert!(error.to_string().contains("give it an interface"), "{error}");
}

#[test]
fn a_successor_on_the_same_port_refuses_the_old_address() {
    Sim::new(Setup::Gdr.cluster().nodes(1)).run(|rank| {
        let open = |config| Endpoint::new(rank.backend(), config).unwrap();
        let old = open(Config::for_host()).address();
        let mut same_port = Config::for_host();
        same_port.listen = Listen::At(old.socket());
        let (successor, client) = (open(same_port), open(Config::for_host()));
        successor.start_progress_thread().unwrap();
        let buffer = Buffer::host(rank.backend(), 8).unwrap();
        let error = client.channel(&old).recv(buffer, None).wait().unwrap_err().error;
        assert!(matches!(error, Error::Refused { refusal: Refusal::StaleAddress, .. }), "{error}");
    });
}

#[test]
fn cw14_another_version_is_refused_with_both_numbers() {
    const LATER: &[u8] = b"gdrkit\x07\x00";
    for &setup in Setup::APART {
        setup.sim().run(|rank| {
            let host = rank.backend().host();
            let endpoint = Endpoint::new(rank.backend(), setup.part(rank).config).unwrap();
            let listener = host.listen((endpoint.address().socket().ip(), 0).into()).unwrap();
            let own = endpoint.address().via(host.listener_address(&listener));
            let (real, fake) =
                rank.all_gather((endpoint.address(), own)).swap_remove(1 - rank.index());
            if rank.index() == 0 {
                let buffer = Buffer::host(rank.backend(), 8).unwrap();
                let error = endpoint.channel(&fake).recv(buffer, None).wait().unwrap_err().error;
                let versions = Refusal::Version { ours: 1, theirs: 7 };
                assert!(
                    matches!(error, Error::Refused { refusal, .. } if refusal == versions),
                    "{error}"
                );
                endpoint.start_progress_thread().unwrap();
            } else {
                let accepted = host.poll_until(Time::NEVER, || host.accept(&listener).unwrap());
                let (socket, _) = accepted.unwrap();
                say(host, &socket, LATER);
                hear_out(host, &socket);
                let socket = host.connect(real.socket()).unwrap();
                say(host, &socket, LATER);
                assert!(hear_out(host, &socket).starts_with(PREAMBLE));
            }
            rank.barrier();
        });
    }
}

#[test]
fn addresses_and_descriptors_are_bytes_and_other_bytes_are_refused() {
    Setup::Gdr.sim().run(|rank| {
        as_side(rank, Setup::Gdr.part(rank), |side| {
            let region = side.endpoint.expose(side.seeded(8, 1), Rights::Read).unwrap();
            let (address, descriptor) = (side.peer.to_bytes(), region.descriptor().to_bytes());
            assert_eq!(Address::from_bytes(&address).unwrap(), side.peer);
            assert_eq!(Descriptor::from_bytes(&descriptor).unwrap(), region.descriptor());
            for len in 0..address.len() {
                assert!(Address::from_bytes(&address[..len]).is_err());
            }
            assert!(Address::from_bytes(&[&address[..], &[0]].concat()).is_err());
            assert!(matches!(Address::from_bytes(&descriptor), Err(Error::BadBytes { .. })));
            assert!(matches!(Descriptor::from_bytes(&address), Err(Error::BadBytes { .. })));
            holds(&region.revoke().wait().unwrap(), 1);
        });
    });
}

/// Passes bytes between two sockets until either closes, and spoils some after the first `intact`.
fn relay(host: &SimHost, sockets: [Socket; 2], intact: usize) {
    let mut random = Rng::with_seed(host.random());
    let (mut bytes, mut passed) = ([0; 4096], [0; 2]);
    host.poll_until(Time::NEVER, || {
        for from in 0..2 {
            loop {
                let len = match host.recv(&sockets[from], &mut bytes) {
                    Ok(None) => break,
                    Ok(Some(0)) | Err(_) => return Some(()),
                    Ok(Some(len)) => len,
                };
                for byte in &mut bytes[..len] {
                    passed[from] += 1;
                    if passed[from] > intact && random.u16(..400) == 0 {
                        *byte = [random.u8(..), random.u8(..8), *byte ^ 1, 0xff][random.usize(..4)];
                    }
                }
                say(host, &sockets[1 - from], &bytes[..len]);
            }
        }
        None
    });
}

/// What follows the handshake is trusted to be a peer's, but not to be right. Payloads may be wrong
/// here; the checker sees to it that no byte lands outside its buffer.
#[test]
fn cw14_spoiled_frames_end_the_channel_and_nothing_else() {
    let traffic = |rank: &Rank, endpoint: &Endpoint<_>, channel: gdrkit::channel::Channel<_>| {
        let (backend, memory) = (rank.backend(), Setup::Tcp.part(rank).memory);
        let filled = |kind, len| {
            let mut buffer = Buffer::new(backend, kind, len).unwrap();
            buffer.fill(&Pattern::seeded(1)).unwrap();
            buffer
        };
        let region = endpoint.expose(filled(memory, 64), Rights::ReadWrite).unwrap();
        rank.send(1 - rank.index(), region.descriptor());
        endpoint.start_progress_thread().unwrap();
        let theirs = rank.recv(1 - rank.index());
        let mut transfers = Vec::new();
        for kind in [memory, gdrkit::memory::MemoryKind::Host] {
            for len in [0, 5, 20] {
                transfers.push(channel.recv(filled(kind, len), None));
                transfers.push(channel.send(filled(kind, len), None));
            }
        }
        let write =
            channel.write(&region, &theirs, [Segment::page(8, 0, 1)], Notice::count(1), None);
        let read = channel.read(&region, &theirs, [Segment::page(8, 2, 3)], None);
        transfers[rank.index() + 2].cancel();
        let deadline = backend.host().now() + SECOND;
        drop([write, read].map(|access| access.wait_until(deadline)));
        for transfer in transfers {
            let mut buffer =
                (transfer.wait_until(deadline)).unwrap_or_else(|failed| failed.into_buffer());
            buffer.fill(&Pattern::byte(0)).unwrap();
        }
    };
    Sim::new(Setup::Tcp.cluster().nodes(3)).explore(0..40, |rank| {
        let host = rank.backend().host();
        let endpoint = Endpoint::new(rank.backend(), Setup::Tcp.part(rank).config).unwrap();
        let listener = host.listen((endpoint.address().socket().ip(), 0).into()).unwrap();
        let all = rank.all_gather((endpoint.address(), host.listener_address(&listener)));
        match rank.index() {
            0 => traffic(rank, &endpoint, endpoint.channel(&all[1].0.via(all[2].1))),
            1 => match endpoint.wait_event(Time::NEVER) {
                Some(gdrkit::channel::Event::Joined(channel)) => traffic(rank, &endpoint, channel),
                other => panic!("{other:?}"),
            },
            _ => {
                let accepted = host.poll_until(Time::NEVER, || host.accept(&listener).unwrap());
                relay(host, [accepted.unwrap().0, host.connect(all[1].0.socket()).unwrap()], 190);
            }
        }
    });
}
