//! Sharing a channel's work out over its rails, and retiring it when it completes.

use std::ops::Range;

use smallvec::SmallVec;

use super::MAX_REQUESTS;
use super::rail::SEND_DEPTH;
use crate::backend::verbs::{Immediate, Operation, Payload, Remote, SendFlags, SendRequest, Sge};
use crate::channel::engine::lane::Cargo;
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

/// Some of a one-sided operation's segments, for one rail. It holds the operation.
pub(in crate::channel::engine) struct Batch {
    pub op: OpId,
    pub segments: Range<usize>,
    pub bytes: u64,
}

impl Batch {
    pub fn starting(op: OpId, segment: usize) -> Self {
        Self {
            op,
            segments: segment..segment,
            bytes: 0,
        }
    }
}

/// Work that one rail delivers whole, or that is repeated whole.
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
    /// Which of the peer's receives it uses, counted from the queue pair's first.
    pub receive: Option<u64>,
}

/// A work request before it borrows its payload.
pub(in crate::channel::engine) struct Request {
    rail: usize,
    id: u64,
    operation: Operation,
    source: Source,
    signaled: bool,
}

enum Source {
    Memory(Sge),
    Control(u64, u64),
    Nothing,
}

impl<B: Backend> Engine<B> {
    /// Posts as much of a channel's frames and units as its rails have room for.
    #[inline]
    pub(in crate::channel::engine) fn post_to_rails(&mut self, index: PeerIndex) {
        if self.peers[index].talks() {
            self.queue_control(index);
        }
        while !self.peers[index].is_closing()
            && let Some(requests) = self.peers[index].units.front().map(Unit::requests)
            && let Some(rail) = self.choose_rail(index, requests)
        {
            let unit = self.peers[index].units.pop_front().expect("it is there");
            self.queue_unit(index, rail, unit);
        }
        self.ring(index);
    }

    #[inline]
    fn queue_control(&mut self, index: PeerIndex) {
        loop {
            let peer = &mut self.peers[index];
            let control = &mut peer.control;
            if control.posted == control.end() {
                return;
            }
            control.rail = (control.rail).or_else(|| peer.rails.iter().position(|r| r.is_up()));
            let Some(number) = control.rail else { return };
            let rail = &peer.rails[number];
            let room = self.ports[rail.port].request_room;
            if !rail.is_up() || rail.requests == SEND_DEPTH {
                return;
            } else if room == 0 {
                return self.mark_blocked(index);
            }
            let start = control.posted;
            let end = control.end().min(start + u64::from(rail.inline_bytes));
            control.posted = end;
            // Idle rails must not sit on much of a port's room with requests that never complete.
            let signaled = rail.unsignaled + 1 >= SIGNAL_INTERVAL
                || room < MAX_REQUESTS / 2
                || (start < control.vital && control.vital <= end);
            self.queue(
                index,
                number,
                Operation::Send,
                Source::Control(start, end),
                signaled,
            );
            self.log(index, number, Unit::Control(end), true);
        }
    }

    /// The rail with the least payload outstanding, among those that have room.
    #[inline]
    fn choose_rail(&mut self, index: PeerIndex, requests: u32) -> Option<usize> {
        let (mut best, mut port_full) = (None, false);
        for (number, rail) in self.peers[index].rails.iter().enumerate() {
            let needed = requests + SIGNAL_INTERVAL;
            if !rail.is_up() || rail.requests + needed > SEND_DEPTH || rail.bytes >= WINDOW_BYTES {
                continue;
            } else if self.ports[rail.port].request_room < needed {
                port_full = true;
            } else if best.is_none_or(|(_, least)| rail.bytes < least) {
                best = Some((number, rail.bytes));
            }
        }
        if best.is_none() && port_full {
            self.mark_blocked(index);
        }
        best.map(|(number, _)| number)
    }

    #[inline]
    fn queue_unit(&mut self, peer: PeerIndex, rail: usize, unit: Unit) {
        let entry = &self.peers[peer].rails[rail];
        let (near, far) = (entry.port, entry.far_port);
        let uses_receive = match &unit {
            Unit::Cargo(cargo) => {
                let (to, landing) = (cargo.place.through(far), Immediate::new(cargo.landing));
                let (span, key) = (cargo.source, cargo.keys[near]);
                let write = Operation::WriteWithImmediate(to, landing);
                self.queue(peer, rail, write, Source::Memory(Sge { span, key }), true);
                true
            }
            Unit::Batch(batch) => self.queue_batch(peer, rail, batch),
            Unit::Control(_) | Unit::Probe => unreachable!("these are not queued as units"),
        };
        self.log(peer, rail, unit, uses_receive);
    }

    /// Says whether the batch ends with an immediate, which covers the writes before it (V23).
    fn queue_batch(&mut self, peer: PeerIndex, rail: usize, batch: &Batch) -> bool {
        let entry = &self.peers[peer].rails[rail];
        let access = self.ops[batch.op].access.as_ref().expect("it is one-sided");
        let (key, region) = (
            access.keys.local[entry.port],
            access.place.through(entry.far_port),
        );
        let id = entry.retired + entry.log.len() as u64;
        for index in batch.segments.clone() {
            let (segment, last) = (access.segments[index], index + 1 == batch.segments.end);
            let there = region.offset(segment.remote);
            let span = access.span.slice(segment.local, segment.len);
            self.scratch.requests.push(Request {
                rail,
                id,
                operation: match (access.intent, access.serial) {
                    (Intent::Read, _) => Operation::Read(there),
                    (_, Some(serial)) if last => {
                        Operation::WriteWithImmediate(there, Immediate::new(!SERIAL_MASK | serial))
                    }
                    _ => Operation::Write(there),
                },
                source: Source::Memory(Sge { span, key }),
                signaled: last,
            });
        }
        self.peers[peer].rails[rail].unsignaled = 0;
        access.serial.is_some()
    }

    pub(super) fn post_probe(&mut self, peer: PeerIndex, rail: usize) {
        // An empty write needs no key (V14).
        let write = Operation::Write(Remote::default());
        if self.ports[self.peers[peer].rails[rail].port].request_room == 0 {
            return self.take_down(peer, rail, "its NIC has no room for a probe".to_owned());
        }
        self.queue(peer, rail, write, Source::Nothing, true);
        self.log(peer, rail, Unit::Probe, false);
        self.ring(peer);
    }

    /// Adds the one request of the unit that is logged next.
    #[inline]
    fn queue(
        &mut self,
        peer: PeerIndex,
        rail: usize,
        operation: Operation,
        source: Source,
        signaled: bool,
    ) {
        let entry = &mut self.peers[peer].rails[rail];
        entry.unsignaled = if signaled { 0 } else { entry.unsignaled + 1 };
        self.scratch.requests.push(Request {
            rail,
            id: entry.retired + entry.log.len() as u64,
            operation,
            source,
            signaled,
        });
    }

    #[inline]
    fn log(&mut self, peer: PeerIndex, rail: usize, unit: Unit, uses_receive: bool) {
        let rail = &mut self.peers[peer].rails[rail];
        rail.requests += unit.requests();
        rail.bytes += unit.bytes();
        self.ports[rail.port].request_room -= unit.requests();
        let receive = uses_receive.then_some(rail.produced);
        rail.produced += u64::from(uses_receive);
        rail.log.push_back(Sent { unit, receive });
    }

    /// Posts the queued requests, with one call for each run on one rail.
    #[inline]
    fn ring(&mut self, index: PeerIndex) {
        let (peer, mut refused) = (&self.peers[index], Vec::new());
        let runs = self
            .scratch
            .requests
            .chunk_by(|one, next| one.rail == next.rail);
        for run in runs.flat_map(|run| run.chunks(2 * MAX_BATCH_SEGMENTS)) {
            let rail = run[0].rail;
            if refused.iter().any(|&(failed, _)| failed == rail) {
                continue;
            }
            let mut list = SmallVec::<[SendRequest<'_>; 2 * MAX_BATCH_SEGMENTS]>::new();
            list.extend(run.iter().map(|request| SendRequest {
                id: request.id,
                operation: request.operation,
                payload: match &request.source {
                    Source::Memory(sge) => Payload::Registered(std::slice::from_ref(sge)),
                    &Source::Control(start, end) => Payload::Inline(peer.control.bytes(start, end)),
                    Source::Nothing => Payload::Registered(&[]),
                },
                flags: if request.signaled {
                    SendFlags::SIGNALED
                } else {
                    SendFlags::empty()
                },
            }));
            let qp = peer.rails[rail].qp.as_ref().expect("the rail is up");
            // SAFETY: each unit holds its operation, and so its memory and keys, until it is
            // retired or the queue pair is destroyed; and an operation starts after its streams.
            if let Err(error) = unsafe { self.backend.verbs().post_send(qp, &list) } {
                refused.push((rail, error));
            }
        }
        self.scratch.requests.clear();
        // What was refused is in the log, and is repeated like anything else that did not arrive.
        for (rail, error) in refused {
            self.take_down(index, rail, error.to_string());
        }
    }

    /// The unit with this id has completed, and so have those before it (V22).
    #[inline]
    pub(super) fn retire(&mut self, index: PeerIndex, number: usize, id: u64) {
        loop {
            let rail = &mut self.peers[index].rails[number];
            let due = rail.retired <= id;
            let Some(Sent { unit, .. }) = rail.log.pop_front_if(|_| due) else {
                break;
            };
            rail.retired += 1;
            rail.requests -= unit.requests();
            rail.bytes -= unit.bytes();
            self.ports[rail.port].request_room += unit.requests();
            self.on_delivered(index, number, unit);
        }
        let peer = &self.peers[index];
        if !peer.units.is_empty() || peer.control.posted < peer.control.end() {
            self.mark_dirty(index);
        }
    }

    #[inline]
    pub(super) fn on_delivered(&mut self, peer: PeerIndex, rail: usize, unit: Unit) {
        let entry = &mut self.peers[peer].rails[rail];
        entry.delivered_bytes += unit.bytes();
        let port = entry.port;
        match unit {
            Unit::Control(end) => {
                self.peers[peer].control.acknowledge(end);
                self.attend_if_closing(peer);
            }
            Unit::Cargo(cargo) => self.delivered(&cargo),
            Unit::Batch(batch) => self.batch_delivered(&batch, port),
            Unit::Probe => self.on_probe_returned(peer, rail),
        }
    }

    /// Lets go of all that a closing channel has not delivered. Its queue pairs are destroyed.
    pub(in crate::channel::engine) fn discard_units(&mut self, index: PeerIndex) {
        let peer = &mut self.peers[index];
        let logged = peer.rails.iter_mut().flat_map(|rail| rail.log.drain(..));
        let units: Vec<_> = logged
            .map(|sent| sent.unit)
            .chain(peer.units.drain(..))
            .collect();
        for unit in units {
            match unit {
                Unit::Cargo(cargo) => self.unload(&cargo),
                Unit::Batch(batch) => self.release(batch.op, Ok(())),
                Unit::Control(_) | Unit::Probe => {}
            }
        }
    }
}
