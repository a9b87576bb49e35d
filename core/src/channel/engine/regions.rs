//! The owner's side of a region: leases, notices, served accesses and revocation.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::keys::Registered;
use super::layout::Layout;
use super::one_sided::check_range;
use super::op::{Op, Role, State};
use super::{Engine, OpId, Owner, PeerIndex, Timer};
use crate::backend::Span;
use crate::backend::verbs::Access;
use crate::channel::error::text;
use crate::channel::wire::{Announcement, Frame, Service, Tag, Terms, Written};
use crate::channel::{Descriptor, Error, Lane, Result, Rights};
use crate::memory::{Buffer, Intent, MemoryKind};
use crate::{Backend, Host};

pub(super) struct Exposed<B: Backend> {
    /// `None` if NICs do not reach it. It goes before the hold does.
    pub registered: Option<Arc<Registered<B>>>,
    hold: Buffer<B>,
    pub span: Span,
    rights: Rights,
    pub lessees: Vec<PeerIndex>,
    /// This endpoint's operations on it.
    pub users: usize,
    /// Whether a peer has had the keys to write it.
    lent_for_writing: bool,
    revocation: Option<OpId>,
}

/// What has come of a write with a notice. Its frame and its immediates come in any order.
#[derive(Default)]
pub(super) struct Arrival {
    batches: u32,
    written_by: u8,
    written: Option<Box<Written>>,
}

/// By the writer's serial number.
pub(super) type Arrivals = FxHashMap<u32, Arrival>;

impl<B: Backend> Engine<B> {
    pub fn expose(&mut self, buffer: &Buffer<B>, rights: Rights) -> Result<Descriptor> {
        let (span, memory) = (buffer.span(), buffer.kind());
        let on_gpu = matches!(memory, MemoryKind::Gpu(_));
        let required = matches!(self.config.lane, Some(Lane::Gdr | Lane::Rdma));
        let registered = match self.register_region(span, memory, rights) {
            Err(reason) if required || (on_gpu && self.config.require_gdr) => {
                return Err(Error::LaneUnavailable { reason });
            }
            Err(reason) => {
                tracing::warn!(%reason, "a region is not registered, so its accesses are staged");
                None
            }
            Ok(registered) => registered,
        };
        let exposed = Exposed {
            registered,
            hold: buffer.hold(),
            span,
            rights,
            lessees: Vec::new(),
            users: 0,
            lent_for_writing: false,
            revocation: None,
        };
        let region = self.backend.host().random();
        self.regions.insert(region, exposed);
        Ok(Descriptor { owner: self.door().address.id, region, len: span.len })
    }

    /// `None` where no registration could be of use.
    fn register_region(
        &mut self,
        span: Span,
        memory: MemoryKind,
        rights: Rights,
    ) -> Result<Option<Arc<Registered<B>>>, Arc<str>> {
        let by_nics = matches!(self.config.lane, None | Some(Lane::Gdr | Lane::Rdma));
        if span.is_empty() || self.ports.is_empty() || !by_nics {
            return Ok(None);
        } else if let Some(reason) = self.bars_nics(memory) {
            return Err(text(reason));
        }
        let mut remote = Access::empty();
        remote.set(Access::REMOTE_READ, rights.allow(Intent::Read));
        remote.set(Access::REMOTE_WRITE, rights.allow(Intent::Write));
        let access = self.exact_access(memory, Intent::Write, remote);
        self.register(span, memory, access).map(Some).map_err(text)
    }

    pub(super) fn on_attach(&mut self, peer: PeerIndex, region: u64) {
        let exposed = self.regions.get_mut(&region);
        let Some(exposed) = exposed.filter(|exposed| exposed.revocation.is_none()) else {
            return self.tell(peer, &Frame::Revoke { region });
        };
        exposed.lessees.push(peer);
        exposed.lent_for_writing |= exposed.rights.allow(Intent::Write);
        let registered = (exposed.registered.as_ref()).filter(|_| exposed.rights != Rights::None);
        let terms = Terms {
            len: exposed.span.len,
            memory: exposed.hold.kind(),
            rights: exposed.rights,
            place: registered.map(|registered| registered.keys.place(exposed.span)),
        };
        self.tell(peer, &Frame::Attached { region, terms });
    }

    /// Becomes the other half of an access that NICs cannot do alone.
    pub(super) fn on_serve(&mut self, peer: PeerIndex, service: Service) {
        let intent = match service.tag {
            Tag::Write(_) => Intent::Write,
            Tag::Read(_) | Tag::User(_) => Intent::Read,
        };
        let allowed = |exposed: &&mut Exposed<B>| {
            let fits = |&(at, len): &(u64, u64)| check_range(at, len, exposed.span.len).is_ok();
            let leased = exposed.lessees.contains(&peer) && exposed.rights.allow(intent);
            leased && service.ranges.iter().all(fits) && !matches!(service.tag, Tag::User(_))
        };
        let Some(exposed) = self.regions.get_mut(&service.region).filter(allowed) else {
            return self.accuse(peer, "it asked for an access that its lease does not allow");
        };
        exposed.users += 1;
        let (id, op) = (self.ops).add(Role::Other, State::Draining, Owner::Nobody);
        op.keep(exposed.hold.hold(), false);
        let spans = (service.ranges.iter()).map(|&(at, len)| exposed.span.slice(at, len));
        op.set_layout(Layout::scattered(spans));
        (op.tag, op.intent, op.ready) = (service.tag, intent, true);
        op.extras_mut().region = Some(service.region);
        self.adopt(id, peer, service.announcement);
        self.start_transfer(id);
    }

    /// Makes an operation of the engine's own the peer's, to be announced when it succeeds.
    fn adopt(&mut self, id: OpId, peer: PeerIndex, announcement: Announcement) {
        self.ops[id].peer = peer;
        self.ops[id].extras_mut().announcement = Some(announcement);
        self.peers[peer].ops += 1;
    }

    pub(super) fn on_written(&mut self, peer: PeerIndex, written: Box<Written>) {
        let serial = written.serial;
        self.peers[peer].arrivals.entry(serial).or_default().written = Some(written);
        self.advance_arrival(peer, serial);
    }

    /// One batch of a write has landed. `written_by` has the bit of its NIC.
    #[inline(never)]
    pub(super) fn batch_arrived(&mut self, peer: PeerIndex, serial: u32, written_by: u8) {
        let arrival = self.peers[peer].arrivals.entry(serial).or_default();
        arrival.batches += 1;
        arrival.written_by |= written_by;
        self.advance_arrival(peer, serial);
    }

    fn advance_arrival(&mut self, peer: PeerIndex, serial: u32) {
        let arrivals = &mut self.peers[peer].arrivals;
        let arrival = arrivals.get_mut(&serial).expect("it has just been noted");
        let batches = arrival.batches;
        let Some(written) = arrival.written.take_if(|written| written.batches == batches) else {
            return;
        };
        let (id, op) = (self.ops).add(Role::Other, State::Draining, Owner::Nobody);
        // A region that has gone since was flushed as it went.
        if let Some(exposed) = self.regions.get_mut(&written.region)
            && written.probe < exposed.span.len
        {
            exposed.users += 1;
            op.extras_mut().region = Some(written.region);
            exposed.prepare_flush(op, written.probe, arrival.written_by);
        }
        arrivals.remove(&serial);
        self.adopt(id, peer, written.announcement);
        self.make_visible(id);
        self.end(id, Ok(()));
    }

    pub fn revoke(&mut self, region: u64, buffer: Buffer<B>) -> OpId {
        let (id, op) = (self.ops).add(Role::Other, State::AwaitingRelease, Owner::Handle);
        op.keep(buffer, true);
        op.extras_mut().awaited = region;
        let Some(exposed) = self.regions.get_mut(&region) else {
            // The endpoint has closed.
            self.end(id, Ok(()));
            return id;
        };
        exposed.revocation = Some(id);
        let lessees = exposed.lessees.clone();
        if !lessees.is_empty() {
            self.set_timer(self.answer_due(), Timer::Unanswered(id));
        }
        for peer in lessees {
            self.tell(peer, &Frame::Revoke { region });
        }
        self.advance_revocation(region);
        id
    }

    pub(super) fn on_released(&mut self, peer: PeerIndex, region: u64) {
        if let Some(exposed) = self.regions.get_mut(&region) {
            exposed.lessees.retain(|&lessee| lessee != peer);
            self.advance_revocation(region);
        }
    }

    /// The peer's queue pairs are gone, so its leases mean nothing any more.
    pub(super) fn end_leases_of(&mut self, peer: PeerIndex) {
        let leased = (self.regions.iter()).filter(|(_, exposed)| exposed.lessees.contains(&peer));
        for region in leased.map(|(&region, _)| region).collect::<Vec<_>>() {
            self.on_released(peer, region);
        }
    }

    pub(super) fn advance_revocation(&mut self, region: u64) {
        let exposed = &self.regions[&region];
        let free = exposed.lessees.is_empty() && exposed.users == 0;
        let Some(id) = exposed.revocation.filter(|_| free) else {
            return;
        };
        let exposed = self.regions.remove(&region).expect("it is there");
        if exposed.lent_for_writing {
            // Writes without a notice have not been flushed.
            exposed.prepare_flush(&mut self.ops[id], 0, u8::MAX);
        }
        drop(exposed);
        self.make_visible(id);
        self.end(id, Ok(()));
    }
}

impl<B: Backend> Exposed<B> {
    /// Gives an operation what [`Engine::make_visible`] needs for this region.
    fn prepare_flush(&self, op: &mut Op<B>, probe: u64, written_by: u8) {
        if let Some(registered) = &self.registered {
            (op.pieces).set_one(self.span.slice(probe, 1), registered.keys);
            (op.memory, op.written_by) = (self.hold.kind(), written_by);
            op.extras_mut().pins.push(Arc::clone(registered));
        }
    }
}
