//! A receive's transitions.
//!
//! | From | When | To |
//! |---|---|---|
//! | `Unposted` | the channel is open, and its own or a later receive's streams are ready | `AwaitingSender` |
//! | `Unposted` | it is given up | ended |
//! | `AwaitingSender` | its streams are ready, and the sender has asked | the same, with grants |
//! | `AwaitingSender` | all its bytes have arrived | ended, after the flush |
//! | `AwaitingSender` | the sender ends it, perhaps because it was withdrawn | ended |
//! | `AwaitingSender` | it has an offer, and its streams are ready | `Pulling` |
//! | `AwaitingSender` | it has an offer, and either side gives up | ended |
//! | `Pulling` | the copy has finished | ended |
//!
//! A posted receive never ends by this side's will alone, since the sender may be using a grant.

use super::op::{Reach, Role, State};
use super::staging::{Slot, Way};
use super::{Engine, OpId, Owner, PeerIndex, Status, Submission};
use crate::Backend;
use crate::backend::Span;
use crate::channel::error::text;
use crate::channel::wire::{Frame, Grant, Offer, Outcome, Place, Post, Tag};
use crate::channel::{Error, MAX_ADVERTISED, Result};
use crate::memory::Intent;

/// What a number in an immediate or a data frame stands for.
#[derive(Clone, Copy)]
pub(super) enum Landing {
    /// A receive, and its own memory.
    Receive(OpId),
    /// Staging memory for a stretch of one.
    Window(Window),
}

#[derive(Clone, Copy)]
pub(super) struct Window {
    pub op: OpId,
    pub slot: Slot,
    pub offset: u64,
    pub len: u64,
    filled: u64,
}

impl<B: Backend> Engine<B> {
    #[inline]
    pub fn recv(&mut self, status: &Status, submission: Submission<B>, owner: Owner) -> OpId {
        match self.submit(status, submission, Role::Recv, owner) {
            Ok(id) => self.start_recv(id),
            Err(id) => id,
        }
    }

    #[inline]
    pub(super) fn start_recv(&mut self, id: OpId) -> OpId {
        let op = &mut self.ops[id];
        (op.state, op.intent) = (State::Unposted, Intent::Write);
        let peer = &mut self.peers[op.peer()];
        peer.unposted.push_back(id);
        peer.ready_unposted += usize::from(op.ready);
        self.watch_streams(id);
        self.advance(id);
        id
    }

    #[inline]
    pub(super) fn advance_recv(&mut self, id: OpId) {
        let op = &self.ops[id];
        if op.state == State::Unposted {
            self.post_receives(op.peer());
        } else if op.ready && op.offer.is_some() {
            self.pulls_due.push(id);
        } else if op.ready && op.asked {
            if matches!(op.reach, Reach::Undecided)
                && let Err(reason) = self.choose_landing(id)
            {
                return self.refuse(id, reason);
            }
            self.grant_rest(id);
        }
    }

    /// Posts receives in the order of their submission, as far as the last one that is ready. So a
    /// busy stream holds up no other receive, and costs no extra frame unless it is overtaken.
    #[inline]
    pub(super) fn post_receives(&mut self, index: PeerIndex) {
        loop {
            let peer = &mut self.peers[index];
            let room = peer.landings.len() < MAX_ADVERTISED;
            if peer.ready_unposted == 0 || !room || !peer.is_open() || peer.is_closing() {
                return;
            }
            let id = peer.unposted.pop_front().expect("a ready one is there");
            if let Some(op) = self.ops.pending(id) {
                peer.ready_unposted -= usize::from(op.ready);
                op.state = State::AwaitingSender;
                op.post = peer.landings.insert(Landing::Receive(id)) as u32;
                // A socket takes bytes long before they arrive, and staged bytes are not yet in
                // the region that a later read would see.
                op.confirm = peer.rails.is_empty() || !matches!(op.tag, Tag::User(_));
                self.post(index, id);
            }
        }
    }

    #[inline]
    fn post(&mut self, peer: PeerIndex, id: OpId) {
        let may_pull = self.may_pull(id);
        let op = &self.ops[id];
        let unasked = op.ready && op.len > 0 && !may_pull && self.choose_landing(id).is_ok();
        let op = &self.ops[id];
        let direct = matches!(op.reach, Reach::Direct(_));
        let eager = unasked && (direct || self.can_spare_slots(peer, op.len));
        let grant = eager.then(|| self.next_grant(id)).flatten();
        let op = &mut self.ops[id];
        op.asked = grant.is_some();
        let post = Post {
            id: op.post,
            tag: op.tag,
            len: op.len,
            memory: op.memory,
            may_pull,
            confirm: op.confirm,
            grant,
        };
        self.tell(peer, &Frame::Post(post));
        if grant.is_some() {
            self.grant_rest(id);
        }
    }

    #[inline]
    fn grant_rest(&mut self, id: OpId) {
        while let Some(grant) = self.next_grant(id) {
            let op = &self.ops[id];
            self.tell(op.peer(), &Frame::Grant { id: op.post, grant });
        }
    }

    /// `None` if all is granted, or staging memory has to be waited for.
    #[inline]
    fn next_grant(&mut self, id: OpId) -> Option<Grant> {
        let op = &self.ops[id];
        let (offset, left) = (op.issued, op.len - op.issued);
        let grant = match &op.reach {
            _ if left == 0 => return None,
            Reach::Direct(pieces) => {
                let piece = pieces.first_of(op.layout.run_at(offset, left));
                let whole = op.post;
                match piece {
                    Some((span, keys)) => (whole, span.len, keys.place(span)),
                    None => (whole, left, Place::default()),
                }
            }
            _ => {
                let peer = op.peer();
                let slot = self.take_slot(id, Way::In)?;
                let (span, keys) = self.staging.memory(slot);
                let len = left.min(span.len);
                let window = Landing::Window(Window {
                    op: id,
                    slot,
                    offset,
                    len,
                    filled: 0,
                });
                let landing = self.peers[peer].landings.insert(window) as u32;
                (landing, len, keys.place(span))
            }
        };
        let (landing, len, place) = grant;
        self.ops[id].issued += len;
        Some(Grant {
            landing,
            len,
            place,
        })
    }

    /// The host memory for a landing's next bytes, or `None` if it has been granted no more.
    pub(super) fn room_at(&self, peer: PeerIndex, landing: u32, limit: u64) -> Option<Span> {
        match *self.peers[peer].landings.get(landing as usize)? {
            Landing::Receive(id) => {
                let op = &self.ops[id];
                let granted = matches!(op.reach, Reach::Direct(_)) && op.moved < op.issued;
                (granted && !op.on_gpu()).then(|| op.layout.run_at(op.moved, limit))
            }
            Landing::Window(window) => {
                let (span, _) = self.staging.memory(window.slot);
                Some(span.slice(window.filled, limit.min(window.len - window.filled)))
            }
        }
    }

    /// Bytes have arrived for a landing. `written_by` has the bit of the NIC that wrote them.
    #[inline]
    pub(super) fn arrived(&mut self, peer: PeerIndex, landing: u32, len: u64, written_by: u8) {
        let landings = &mut self.peers[peer].landings;
        match landings.get_mut(landing as usize) {
            Some(&mut Landing::Receive(id))
                if self.ops[id].moved + len <= self.ops[id].issued
                    && matches!(self.ops[id].reach, Reach::Direct(_)) =>
            {
                self.ops[id].written_by |= written_by;
                self.stored(id, len);
            }
            Some(Landing::Window(window)) if window.filled + len <= window.len => {
                window.filled += len;
                if window.filled == window.len {
                    let window = *window;
                    landings.remove(landing as usize);
                    self.unstage(window);
                }
            }
            _ => self.accuse(peer, "bytes arrived that no grant allows"),
        }
    }

    /// Bytes are in a receive's own memory.
    #[inline]
    pub(super) fn stored(&mut self, id: OpId, len: u64) {
        let op = &mut self.ops[id];
        op.moved += len;
        if op.moved == op.len && op.state == State::AwaitingSender {
            let answer = op.confirm.then_some(Outcome::Done);
            self.make_visible(id);
            self.end_recv(id, answer, Ok(()));
        }
    }

    /// The posted receive with this number.
    fn receive(&self, peer: PeerIndex, post: u32) -> Option<OpId> {
        match self.peers[peer].landings.get(post as usize)? {
            &Landing::Receive(id) if self.ops[id].state == State::AwaitingSender => Some(id),
            _ => None,
        }
    }

    pub(super) fn on_ask(&mut self, peer: PeerIndex, post: u32) {
        if let Some(id) = self.receive(peer, post) {
            self.ops[id].asked = true;
            self.advance(id);
        }
    }

    pub(super) fn on_offer(&mut self, peer: PeerIndex, post: u32, offer: Box<Offer>) {
        let fresh = |&id: &OpId| self.ops[id].issued == 0;
        let Some(id) = self.receive(peer, post).filter(fresh) else {
            return self.accuse(peer, "an offer is for no receive that takes one");
        };
        self.ops[id].offer = Some(offer);
        match self.ops[id].gave_up.clone() {
            Some(error) => self.cancel_recv(id, error),
            None => self.advance(id),
        }
    }

    pub(super) fn on_retract(&mut self, peer: PeerIndex, post: u32) {
        let offered = |&id: &OpId| self.ops[id].offer.is_some();
        if let Some(id) = self.receive(peer, post).filter(offered) {
            self.end_recv(id, Some(Outcome::Cancelled), Err(Error::PeerCancelled));
        }
    }

    pub(super) fn on_send_ended(&mut self, peer: PeerIndex, post: u32, outcome: Outcome) {
        let Some(id) = self.receive(peer, post) else {
            return;
        };
        if outcome == Outcome::Done && self.ops[id].len > 0 {
            return self.accuse(peer, "a send succeeded without its bytes");
        }
        if self.ops[id].holds > 0 {
            self.close_windows(peer, Some(id));
        }
        let result = self.ops[id].result_of(outcome);
        self.end_recv(id, None, result);
    }

    /// Takes back the staging memory of one receive, or all, that the peer can no longer write.
    pub(super) fn close_windows(&mut self, peer: PeerIndex, of: Option<OpId>) {
        let mut windows = Vec::new();
        self.peers[peer]
            .landings
            .retain(|_, landing| match *landing {
                Landing::Window(window) if of.is_none_or(|id| id == window.op) => {
                    windows.push(window);
                    false
                }
                _ => true,
            });
        for window in windows {
            self.return_slot(window.op, window.slot);
        }
    }

    pub(super) fn cancel_recv(&mut self, id: OpId, error: Error) {
        let op = &self.ops[id];
        let peer = op.peer();
        match op.state {
            State::Unposted => {
                self.peers[peer].ready_unposted -= usize::from(op.ready);
                self.end(id, Err(error));
            }
            State::AwaitingSender if op.offer.is_some() => {
                self.end_recv(id, Some(Outcome::Cancelled), Err(error));
            }
            State::AwaitingSender => {
                let (id, outcome) = (op.post, Outcome::Cancelled);
                self.tell(peer, &Frame::Withdraw { id, outcome });
            }
            _ => {}
        }
    }

    /// Gives up a receive that the sender has asked for, since no allowed lane reaches it.
    fn refuse(&mut self, id: OpId, reason: String) {
        let op = &mut self.ops[id];
        op.asked = false;
        op.gave_up = Some(Error::LaneUnavailable {
            reason: text(&reason),
        });
        let (peer, id, outcome) = (op.peer(), op.post, Outcome::NoLane { reason });
        self.tell(peer, &Frame::Withdraw { id, outcome });
    }

    /// Ends a posted receive. The answer goes first, since its number may be used again at once.
    #[inline]
    pub(super) fn end_recv(&mut self, id: OpId, answer: Option<Outcome>, result: Result<()>) {
        let (peer, post) = (self.ops[id].peer(), self.ops[id].post);
        if let Some(outcome) = answer {
            self.tell(peer, &Frame::RecvEnded { id: post, outcome });
        }
        self.peers[peer].landings.remove(post as usize);
        self.end(id, result);
        self.post_receives(peer);
    }
}
