//! A peer that is killed or frozen while transfers go both ways.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use gdrkit::channel::scenarios::Part;
use gdrkit::channel::{Address, Channel, Endpoint, Error, Failed, Transfer};
use gdrkit::memory::Buffer;
use gdrkit::{Backend, Host, Pattern, Time};
use gdrkit_hw::Hardware;
use nix::sys::signal::Signal;

use crate::peer::{Line, Peer};
use crate::setup::{PATIENCE, Setup};

const BYTES: u64 = 2 << 20;
const IN_FLIGHT: usize = 8;
/// A frozen peer is waited for this long, and then as long again before it is cut off.
const DEADLINE: Duration = Duration::from_secs(1);
/// What a busy machine may add to a wait.
const SLACK: Duration = Duration::from_secs(5);

/// Sends and receives in turn, oldest first, each of which is submitted again when it finishes.
struct Exchange {
    pending: VecDeque<(bool, Transfer<Hardware>)>,
    channel: Channel<Hardware>,
    _endpoint: Endpoint<Hardware>,
}

impl Exchange {
    fn start(hardware: &Hardware, part: Part, line: &Line) -> Self {
        let endpoint = Endpoint::new(hardware, part.config.peer_timeout(DEADLINE)).unwrap();
        let peer = Address::from_bytes(&line.swap(&endpoint.address().to_bytes())).unwrap();
        let mut exchange = Self {
            pending: VecDeque::new(),
            channel: endpoint.channel(&peer),
            _endpoint: endpoint,
        };
        for sends in [true, false].into_iter().cycle().take(IN_FLIGHT) {
            let mut buffer = Buffer::new(hardware, part.memory, BYTES).unwrap();
            buffer.fill(&Pattern::seeded(sends.into())).unwrap();
            exchange.submit(sends, buffer);
        }
        exchange
    }

    fn submit(&mut self, sends: bool, buffer: Buffer<Hardware>) {
        let transfer = match sends {
            true => self.channel.send(buffer, None),
            false => self.channel.recv(buffer, None),
        };
        self.pending.push_back((sends, transfer));
    }

    /// A transfer that succeeds has all its bytes, whatever has become of the peer.
    fn step(&mut self, deadline: Time) -> Result<(), Failed<Hardware>> {
        let (sends, transfer) = self.pending.pop_front().unwrap();
        let mut buffer = transfer.wait_until(deadline)?;
        assert_eq!(buffer.compare(&Pattern::seeded(1), 1).unwrap(), 0);
        if !sends {
            buffer.fill(&Pattern::byte(0)).unwrap();
        }
        self.submit(sends, buffer);
        Ok(())
    }
}

/// The victim's part.
pub fn exchange_until_the_end(hardware: &Hardware, part: Part, line: &Line) {
    let mut exchange = Exchange::start(hardware, part, line);
    while exchange.step(hardware.host().now() + PATIENCE).is_ok() {}
}

/// Every transfer ends in an error by its deadline, and every buffer comes back.
pub fn survive(hardware: &Hardware, setup: Setup, signal: Signal) {
    let (host, peer) = (hardware.host(), Peer::start(setup));
    peer.line.swap(b"exchange until the end");
    let mut exchange = Exchange::start(hardware, setup.part(hardware, true), &peer.line);
    for _ in 0..IN_FLIGHT {
        exchange.step(host.now() + PATIENCE).unwrap();
    }

    peer.signal(signal);
    let (start, killed) = (Instant::now(), signal == Signal::SIGKILL);
    // A death is noticed by itself, long before this deadline.
    let deadline = host.now() + if killed { PATIENCE } else { DEADLINE };
    let mut failures = Vec::new();
    while !exchange.pending.is_empty() {
        failures.extend(exchange.step(deadline).err());
    }
    let (noticed, first_error) = (start.elapsed(), failures[0].error.clone());
    assert!(noticed < DEADLINE + SLACK, "the errors took {noticed:?}");
    for failed in failures {
        match failed.error {
            Error::PeerLost { .. } => {}
            Error::TimedOut if !killed => {}
            ref error => panic!("expected the loss of the peer, got: {error}"),
        }
        assert_eq!(failed.into_buffer().len(), BYTES);
    }
    let returned = start.elapsed();
    assert!(returned < 2 * DEADLINE + SLACK, "the buffers took {returned:?}");
    print!("errors after {noticed:.1?}, buffers after {returned:.1?} ({first_error}) ");
}
