//! The NICs: what all channels share of each, and the completions that come from it.
//!
//! A [`Port`] has one completion queue and one shared receive queue, so polling costs the same for
//! any number of peers, and a connection adds only its queue pair: a [`Rail`]. Frames go as inline
//! sends, and cargo as writes with an immediate.

mod flush;
mod posting;
mod rail;

use rustc_hash::FxHashMap;

pub(super) use flush::Flush;
pub(super) use posting::{Batch, MAX_BATCH_SEGMENTS, Request, SERIAL_MASK, Unit};
pub(super) use rail::Rail;

use super::{Engine, PeerIndex};
use crate::backend::verbs::{Access, AsyncEvent, Completion, RecvRequest, Sge, Work};
use crate::channel::Result;
use crate::memory::{Buffer, Piece};
use crate::nic::{Cq, Nic, Srq};
use crate::{Backend, Host, Verbs};

/// The most bytes of the control stream in one send.
const CONTROL_BYTES: u32 = 220;
const SLOT_BYTES: u64 = 256;
/// The most receives that are posted, and the fewest. In between, their number follows the demand.
const MAX_RECEIVES: u32 = 1024;
const LEAST_RECEIVES: u32 = 16;
/// The requests that all rails of a port may have outstanding. Each has room for a completion.
const MAX_REQUESTS: u32 = 4096;
const POLL_BATCH: usize = 16;
/// A round takes at most this many batches from one port, so that the others get their turn.
const POLLS_PER_ROUND: u32 = 8;
/// Marks a receive's id, since a failed completion does not say which queue it is from (V34).
const RECEIVE: u64 = 1 << 63;

/// Whose queue pair a number is.
#[derive(Clone, Copy)]
enum User {
    Rail(PeerIndex, usize),
    Flush,
}

/// The fields are in the order of teardown.
pub(super) struct Port<B: Backend> {
    flusher: flush::Flusher<B>,
    srq: Srq<B>,
    cq: Cq<B>,
    /// A slot for each receive, and a last one for flushes to read into.
    slots: Piece,
    _memory: Buffer<B>,
    pub nic: Nic<B>,
    users: FxHashMap<u32, User>,
    completions: [Completion; POLL_BATCH],
    /// Slots that have been used and are not posted. Those from `fresh` on have never been.
    idle_slots: Vec<u32>,
    fresh: u32,
    receives_wanted: u32,
    request_room: u32,
    /// Whether the device or its queues have failed for good.
    broken: bool,
}

impl<B: Backend> Port<B> {
    #[track_caller]
    pub fn open(nic: Nic<B>) -> Result<Self> {
        let memory = Buffer::host(nic.backend(), u64::from(MAX_RECEIVES + 1) * SLOT_BYTES)?;
        let slots = memory.piece(&nic, Access::LOCAL_WRITE, 0)?;
        Ok(Self {
            flusher: flush::Flusher::default(),
            cq: nic.create_cq(MAX_REQUESTS + MAX_RECEIVES + flush::DEPTH)?,
            srq: (nic.backend().verbs()).create_srq(nic.domain(), MAX_RECEIVES, 1)?,
            slots: slots.expect("the buffer is gdrkit's own"),
            _memory: memory,
            nic,
            users: FxHashMap::default(),
            completions: [Completion::EMPTY; POLL_BATCH],
            idle_slots: Vec::new(),
            fresh: 0,
            receives_wanted: LEAST_RECEIVES,
            request_room: MAX_REQUESTS,
            broken: false,
        })
    }

    #[inline]
    fn slot(&self, index: u32) -> Sge {
        Sge {
            span: (self.slots.span).slice(u64::from(index) * SLOT_BYTES, SLOT_BYTES),
            key: self.slots.keys.local,
        }
    }

    #[inline]
    fn receives_posted(&self) -> u32 {
        self.fresh - self.idle_slots.len() as u32
    }

    /// Posts receives, once a good many are missing, so that one call serves many messages.
    #[inline]
    fn refill(&mut self, operations: usize) -> crate::backend::Result<()> {
        // Each operation brings a post or an immediate, and often a second of either.
        let expected = LEAST_RECEIVES as usize + 2 * operations;
        let wanted = (self.receives_wanted as usize)
            .max(expected)
            .min(MAX_RECEIVES as usize) as u32;
        if self.receives_posted() * 2 > wanted || self.users.is_empty() || self.broken {
            return Ok(());
        }
        self.post_receives(wanted)
    }

    fn post_receives(&mut self, wanted: u32) -> crate::backend::Result<()> {
        const LIST: usize = 16;
        while self.receives_posted() < wanted {
            let count = LIST.min((wanted - self.receives_posted()) as usize);
            let (mut slots, mut sges) = ([0; LIST], [Sge::default(); LIST]);
            for (slot, sge) in slots.iter_mut().zip(&mut sges).take(count) {
                *slot = self.idle_slots.pop().unwrap_or(self.fresh);
                self.fresh = self.fresh.max(*slot + 1);
                *sge = self.slot(*slot);
            }
            let requests: [RecvRequest<'_>; LIST] = std::array::from_fn(|i| RecvRequest {
                id: RECEIVE | u64::from(slots[i]),
                sges: &sges[i..=i],
            });
            let verbs = self.nic.backend().verbs();
            // SAFETY: a slot is read only between its completion and its next post, and the memory
            // outlives the queue.
            unsafe { verbs.post_srq_recv(&self.srq, &requests[..count]) }?;
        }
        Ok(())
    }
}

impl<B: Backend> Engine<B> {
    #[inline]
    pub(super) fn poll_ports(&mut self) {
        for port in 0..self.ports.len() {
            self.poll_port(port, POLLS_PER_ROUND);
        }
    }

    /// Handles completions until there is none, or `batches` of them have been taken.
    #[inline]
    fn poll_port(&mut self, index: usize, batches: u32) {
        for _ in 0..batches {
            let port = &mut self.ports[index];
            if port.broken {
                return;
            }
            let count = match self.backend.verbs().poll(&port.cq, &mut port.completions) {
                Ok(0) => return,
                Ok(count) => count,
                Err(error) => return self.break_port(index, &error),
            };
            self.worked = true;
            for place in 0..count {
                self.on_completion(index, self.ports[index].completions[place]);
            }
            let port = &mut self.ports[index];
            if port.receives_posted() == 0 {
                port.receives_wanted = MAX_RECEIVES.min(2 * port.fresh);
            }
            if count < POLL_BATCH {
                return;
            }
        }
    }

    #[inline]
    fn on_completion(&mut self, index: usize, completion: Completion) {
        let port = &mut self.ports[index];
        let slot = (completion.id & RECEIVE != 0).then_some(completion.id as u32);
        port.idle_slots.extend(slot);
        let (peer, rail) = match port.users.get(&completion.qp) {
            Some(&User::Rail(peer, rail)) => (peer, rail),
            Some(User::Flush) => return self.on_flushed(index, completion),
            // Its queue pair has been destroyed.
            None => return,
        };
        match (completion.outcome, slot) {
            (Err(failure), _) => self.on_request_failed(peer, rail, failure),
            (Ok(_), None) => self.retire(peer, rail, completion.id),
            (Ok(work), Some(slot)) => {
                self.peers[peer].rails[rail].consumed += 1;
                self.on_received(index, peer, slot, work);
            }
        }
    }

    #[inline]
    fn on_received(&mut self, port: usize, peer: PeerIndex, slot: u32, work: Work) {
        match work {
            Work::ReceivedWrite { len, immediate } => match immediate.value() {
                landing @ ..=SERIAL_MASK => self.arrived(peer, landing, len.into(), 1 << port),
                serial => self.batch_arrived(peer, serial & SERIAL_MASK, 1 << port),
            },
            Work::Received { len, .. } => {
                let mut bytes = [0; SLOT_BYTES as usize];
                let bytes = &mut bytes[..len as usize];
                // SAFETY: the slot's completion has been polled, and it is not posted again yet.
                unsafe { (self.backend.host()).read(self.ports[port].slot(slot).span.ptr, bytes) };
                self.on_control_bytes(peer, bytes);
            }
            _ => self.accuse(peer, "a receive completed as something else"),
        }
    }

    #[inline]
    pub(super) fn refill_ports(&mut self) {
        for port in 0..self.ports.len() {
            if let Err(error) = self.ports[port].refill(self.ops.len()) {
                self.break_port(port, &error);
            }
        }
    }

    pub(super) fn poll_async_events(&mut self) {
        for index in 0..self.ports.len() {
            while let Ok(Some(event)) =
                (self.backend.verbs()).poll_async_event(self.ports[index].nic.device())
            {
                self.worked = true;
                self.on_async_event(index, event);
            }
        }
    }

    fn on_async_event(&mut self, index: usize, event: AsyncEvent) {
        use AsyncEvent as E;
        let port = &self.ports[index];
        let rail_of = |qp| match port.users.get(&qp) {
            Some(&User::Rail(peer, rail)) => Some((peer, rail)),
            _ => None,
        };
        match event {
            E::LastReceiveReached { qp } => {
                if let Some((peer, rail)) = rail_of(qp) {
                    self.on_last_receive(peer, rail);
                }
            }
            E::QpFatal { qp } | E::QpRequestError { qp } | E::QpAccessError { qp } => {
                if let Some((peer, rail)) = rail_of(qp) {
                    self.take_down(peer, rail, format!("its queue pair failed: {event:?}"));
                }
            }
            E::PortError { port: number } if number == port.nic.port() => {
                self.take_port_down(index, &"its port went down");
            }
            E::PortActive { port: number } if number == port.nic.port() => {
                for (peer, rail) in self.rails_on(index) {
                    self.hasten(peer, rail);
                }
            }
            E::CqError | E::SrqError | E::DeviceFatal => {
                self.break_port(index, &format!("its NIC failed: {event:?}"));
            }
            _ => {}
        }
    }

    fn rails_on(&self, port: usize) -> Vec<(PeerIndex, usize)> {
        let rails = (self.peers.iter()).flat_map(|(index, peer)| {
            let on_port = peer
                .rails
                .iter()
                .enumerate()
                .filter(move |(_, rail)| rail.port == port);
            on_port.map(move |(rail, _)| (index, rail))
        });
        rails.collect()
    }

    fn take_port_down(&mut self, port: usize, cause: &dyn ToString) {
        for (peer, rail) in self.rails_on(port) {
            self.take_down(peer, rail, cause.to_string());
        }
    }

    #[cold]
    fn break_port(&mut self, port: usize, cause: &dyn ToString) {
        self.ports[port].broken = true;
        self.take_port_down(port, cause);
        self.abandon_flushes(port, cause);
    }
}
