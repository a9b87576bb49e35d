//! Sharing a channel's work out over its rails, and retiring it when it completes.

use std::ops::Range;

use super::rail::Rail;
use super::{MAX_REQUESTS, Port, SEND_DEPTH};
use crate::backend::verbs::{Immediate, Operation, Payload, Remote, SendFlags, SendRequest, Sge};
use crate::channel::engine::lane::Cargo;
use crate::channel::engine::op::{Op, Ops};
use crate::channel::engine::peer::Peer;
use crate::channel::engine::{Engine, OpId, PeerIndex};
use crate::memory::Intent;
use crate::{Backend, Verbs};

pub(in crate::channel::engine) const MAX_BATCH_SEGMENTS: usize = 32;
/// An immediate above this is a write's serial number, and any other a landing.
pub(in crate::channel::engine) const SERIAL_MASK: u32 = u32::MAX >> 1;
/// At least one request in this many is signaled (V10). Data leaves as many places for frames.
const SIGNAL_INTERVAL: u32 = 16;
/// A rail takes no more payload beyond this, so that a slow one gets less, and frames get through.
const WINDOW_BYTES: u64 = 32 << 20;
const SHORT_BYTES: u64 = 4 << 10;

/// Some of a one-sided operation's segments, for one rail. It holds the operation.
#[derive(Clone)]
pub(in crate::channel::engine) struct Batch {
    pub op: OpId,
    pub segments: Range<usize>,
    pub bytes: u64,
}

impl Batch {
    pub fn starting(op: OpId, segment: usize) -> Self {
        Self { op, segments: segment..segment, bytes: 0 }
    }
}

/// Work that one rail delivers whole, or that is repeated whole.
#[derive(Clone)]
pub(in crate::channel::engine) enum Unit {
    /// The control stream, up to this offset.
    Control(u64),
    Cargo(Cargo),
    Batch(Batch),
    Probe,
}

impl Unit {
    #[inline]
    pub(super) fn bytes(&self) -> u64 {
        match self {
            Self::Cargo(cargo) => cargo.source.len,
            Self::Batch(batch) => batch.bytes,
            Self::Control(_) | Self::Probe => 0,
        }
    }

    #[inline]
    fn requests(&self) -> u32 {
        match self {
            Self::Batch(batch) => batch.segments.len() as u32,
            _ => 1,
        }
    }
}

/// A unit that has been posted.
pub(super) struct Sent {
    pub unit: Unit,
    /// Whether it uses one of the peer's receives.
    pub uses_receive: bool,
}

/// A work request before it borrows its payload.
pub(super) struct Request {
    id: u64,
    operation: Operation,
    source: Source,
    flags: SendFlags,
}

enum Source {
    Memory(Sge),
    Control(u64, u64),
    Nothing,
}

impl<B: Backend> Rail<B> {
    /// Adds a request of the unit that is logged next.
    #[inline(always)]
    fn queue(&mut self, operation: Operation, source: Source, signaled: bool) {
        let flags;
        (self.unsignaled, flags) = match signaled {
            true => (0, SendFlags::SIGNALED),
            false => (self.unsignaled + 1, SendFlags::empty()),
        };
        self.queued.push(Request {
            id: self.retired + self.log.len() as u64,
            operation,
            source,
            flags,
        });
    }

    #[inline(always)]
    fn log(&mut self, port: &mut Port<B>, unit: Unit, uses_receive: bool) {
        self.requests += unit.requests();
        self.bytes += unit.bytes();
        port.request_room -= unit.requests();
        self.produced += u64::from(uses_receive);
        self.log.push_back(Sent { unit, uses_receive });
    }

    /// Says whether the batch ends with an immediate, which covers the writes before it (V23).
    #[inline(never)]
    fn queue_batch(&mut self, batch: &Batch, op: &Op<B>) -> bool {
        let access = op.extras().and_then(|extras| extras.access.as_ref());
        let access = access.expect("it is one-sided");
        let (key, region) = (access.keys.local[self.port], access.place.through(self.far_port));
        for index in batch.segments.clone() {
            let (segment, last) = (access.segments[index], index + 1 == batch.segments.end);
            let there = region.offset(segment.remote);
            let operation = match (access.intent, access.serial) {
                (Intent::Read, _) => Operation::Read(there),
                (_, Some(serial)) if last => {
                    Operation::WriteWithImmediate(there, Immediate::new(!SERIAL_MASK | serial))
                }
                _ => Operation::Write(there),
            };
            let span = access.span.slice(segment.local, segment.len);
            self.queue(operation, Source::Memory(Sge { span, key }), last);
        }
        access.serial.is_some()
    }

    /// Whether its own queue takes that many requests for data, and leaves places for frames.
    #[inline]
    fn has_room_for(&self, requests: u32) -> bool {
        let places = self.requests + requests + SIGNAL_INTERVAL <= SEND_DEPTH;
        self.is_up() && places && self.bytes < WINDOW_BYTES
    }
}

impl<B: Backend> Peer<B> {
    /// Queues frames on the rail that carries them. `false` if its port has no room.
    #[inline(always)]
    fn queue_control(&mut self, ports: &mut [Port<B>]) -> bool {
        let (closing, control) = (self.is_closing(), &mut self.control);
        control.rail = (control.rail).or_else(|| self.rails.iter().position(Rail::is_up));
        let Some(rail) = control.rail.map(|rail| &mut self.rails[rail]) else {
            return true;
        };
        let port = &mut ports[rail.port];
        while control.posted < control.end() && rail.is_up() && rail.requests < SEND_DEPTH {
            if port.request_room == 0 {
                return false;
            }
            let start = control.posted;
            let end = control.end().min(start + u64::from(rail.inline_bytes));
            control.posted = end;
            // Idle rails must not sit on much of a port's room with requests that never complete.
            let signaled = rail.unsignaled + 1 >= SIGNAL_INTERVAL
                || port.request_room < MAX_REQUESTS / 2
                || closing;
            rail.queue(Operation::Send, Source::Control(start, end), signaled);
            rail.log(port, Unit::Control(end), true);
        }
        true
    }

    /// Queues each unit on the rail with the least payload outstanding, among those that have room.
    /// `false` if only their ports have none.
    #[inline(always)]
    fn queue_units(&mut self, ports: &mut [Port<B>], ops: &Ops<B>) -> bool {
        let one_rail = self.rails.len() == 1;
        while let Some(unit) = self.units.front() {
            let (requests, mut port_full) = (unit.requests(), false);
            let roomy = self.rails.iter_mut().filter(|rail| {
                let (own, shared) = (rail.has_room_for(requests), ports[rail.port].request_room);
                port_full |= own && shared < requests + SIGNAL_INTERVAL;
                own && shared >= requests + SIGNAL_INTERVAL
            });
            let Some(rail) = roomy.min_by_key(|rail| rail.bytes) else {
                return !port_full;
            };
            let uses_receive = match unit {
                Unit::Cargo(cargo) => {
                    let to = cargo.place.through(rail.far_port);
                    let (span, key) = (cargo.source, cargo.keys[rail.port]);
                    let write = Operation::WriteWithImmediate(to, Immediate::new(cargo.landing));
                    // A short write shares the completion of one that follows it at once.
                    let is_short = |unit: &Unit| matches!(unit, Unit::Cargo(it) if it.source.len <= SHORT_BYTES);
                    let is_followed = one_rail
                        && is_short(unit)
                        && self.units.get(1).is_some_and(is_short)
                        && rail.unsignaled + 1 < SIGNAL_INTERVAL
                        && rail.has_room_for(2 * SIGNAL_INTERVAL)
                        && rail.bytes + SHORT_BYTES < WINDOW_BYTES
                        && ports[rail.port].request_room > 2 * SIGNAL_INTERVAL;
                    rail.queue(write, Source::Memory(Sge { span, key }), !is_followed);
                    true
                }
                Unit::Batch(batch) => rail.queue_batch(batch, &ops[batch.op]),
                Unit::Control(_) | Unit::Probe => unreachable!("these are not queued as units"),
            };
            let unit = self.units.pop_front().expect("it is there");
            rail.log(&mut ports[rail.port], unit, uses_receive);
        }
        true
    }
}

impl<B: Backend> Engine<B> {
    /// Posts as much of a channel's frames and units as its rails have room for.
    #[inline(always)]
    pub(in crate::channel::engine) fn post_to_rails(&mut self, index: PeerIndex) {
        let peer = &mut self.peers[index];
        let has_frames = peer.control.posted < peer.control.end() && peer.talks();
        let frames_fit = !has_frames || peer.queue_control(&mut self.ports);
        let units_fit = peer.is_closing() || peer.queue_units(&mut self.ports, &self.ops);
        for rail in 0..peer.rails.len() {
            self.ring(index, rail);
        }
        self.release_told(index, self.peers[index].control.posted);
        if !frames_fit || !units_fit {
            self.mark_blocked(index);
        }
    }

    pub(super) fn post_probe(&mut self, peer: PeerIndex, number: usize) {
        let rail = &mut self.peers[peer].rails[number];
        let port = &mut self.ports[rail.port];
        if port.request_room == 0 {
            return self.take_down(peer, number, "its NIC has no room for a probe".to_owned());
        }
        // An empty write needs no key (V14).
        rail.queue(Operation::Write(Remote::default()), Source::Nothing, true);
        rail.log(port, Unit::Probe, false);
        self.ring(peer, number);
    }

    /// Posts a rail's queued requests, in one call.
    #[inline(always)]
    fn ring(&mut self, index: PeerIndex, number: usize) {
        let Peer { rails, control, .. } = &mut self.peers[index];
        let rail = &mut rails[number];
        if rail.queued.is_empty() {
            return;
        }
        let mut list: Vec<SendRequest<'_>> = std::mem::take(&mut self.scratch.requests);
        list.extend(rail.queued.iter().map(|request| SendRequest {
            id: request.id,
            operation: request.operation,
            payload: match &request.source {
                Source::Memory(sge) => Payload::Registered(std::slice::from_ref(sge)),
                &Source::Control(start, end) => Payload::Inline(control.bytes(start, end)),
                Source::Nothing => Payload::Registered(&[]),
            },
            flags: request.flags,
        }));
        let qp = rail.qp.as_ref().expect("the rail is up");
        // SAFETY: each unit holds its operation, and so its memory and keys, until it is retired or
        // the queue pair is destroyed; and an operation starts after its streams.
        let posted = unsafe { self.backend.verbs().post_send(qp, &list) };
        list.clear();
        // Collecting in place keeps the allocation, and ends the borrows.
        self.scratch.requests = list.into_iter().map(|_| unreachable!()).collect();
        rail.queued.clear();
        // What was refused is in the log, and is repeated like anything else that did not arrive.
        if let Err(error) = posted {
            self.take_down(index, number, error.to_string());
        }
    }

    /// The unit with this id has completed, and so have those before it (V22).
    #[inline(always)]
    pub(super) fn retire(&mut self, index: PeerIndex, number: usize, id: u64) {
        loop {
            let peer = &mut self.peers[index];
            let rail = &mut peer.rails[number];
            let Some(Sent { unit, .. }) = rail.log.front().filter(|_| rail.retired <= id) else {
                if !peer.units.is_empty() || peer.control.posted < peer.control.end() {
                    self.mark_dirty(index);
                }
                return;
            };
            let unit = unit.clone();
            rail.log.pop_front();
            rail.retired += 1;
            rail.requests -= unit.requests();
            rail.bytes -= unit.bytes();
            rail.delivered_bytes += unit.bytes();
            self.ports[rail.port].request_room += unit.requests();
            self.on_delivered(index, number, unit);
        }
    }

    #[inline(always)]
    pub(super) fn on_delivered(&mut self, peer: PeerIndex, rail: usize, unit: Unit) {
        match unit {
            Unit::Control(end) => {
                self.peers[peer].control.acknowledge(end);
                self.attend_if_closing(peer);
            }
            Unit::Cargo(cargo) => self.delivered(&cargo),
            Unit::Batch(batch) => self.batch_delivered(batch, self.peers[peer].rails[rail].port),
            Unit::Probe => self.on_probe_returned(peer, rail),
        }
    }

    /// Lets go of all that a closing channel has not delivered. Its queue pairs are destroyed.
    pub(in crate::channel::engine) fn discard_units(&mut self, index: PeerIndex) {
        let peer = &mut self.peers[index];
        let logged = peer.rails.iter_mut().flat_map(|rail| rail.log.drain(..));
        let units: Vec<_> = logged.map(|sent| sent.unit).chain(peer.units.drain(..)).collect();
        for unit in units {
            match unit {
                Unit::Cargo(cargo) => self.unload(&cargo),
                Unit::Batch(batch) => self.release(batch.op),
                Unit::Control(_) | Unit::Probe => {}
            }
        }
    }
}
