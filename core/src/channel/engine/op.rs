//! One operation's record, from its submission to the hand-over of its result.

use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::task::Waker;

use slab::Slab;
use smallvec::SmallVec;

use super::keys::{Pieces, Registered};
use super::one_sided::Access;
use super::{Engine, Happening, PeerIndex, Status, Timer};
use crate::backend::Span;
use crate::channel::error::text;
use crate::channel::wire::{Announcement, Offer, Outcome, Tag};
use crate::channel::{Error, Event, Result};
use crate::memory::{Buffer, Intent, MemoryError, MemoryKind, Stream};
use crate::{Backend, Host, Time};

/// Names an operation, and never a later one in the same place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::channel) struct OpId {
    index: u32,
    serial: u32,
}

/// Who gets an operation's result.
pub(in crate::channel) enum Owner {
    /// A handle, with the task that awaits it.
    Handle(Option<Waker>),
    /// An event with this token.
    Token(u64),
    Nobody,
}

/// What the caller asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Send,
    Recv,
    Write,
    Read,
    /// The engine's own work, and waits for counters and revocations.
    Other,
}

/// What an operation waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// A send: for the peer's receive.
    AwaitingPost,
    /// A paired send: for its streams.
    AwaitingStream,
    /// A send: for the peer to copy what it has been offered.
    AwaitingPull,
    /// A send: for grants, staging memory and delivery.
    Pushing,
    /// A receive: for the channel to open, and for its own or a later receive's streams.
    Unposted,
    /// A receive: for the sender's request, offer or bytes.
    AwaitingSender,
    /// A receive: for its copy from the sender.
    Pulling,
    /// A write or read: for its streams and its lease.
    AwaitingLease,
    /// A write or read: for its requests.
    Accessing,
    /// For a counter to reach a number.
    AwaitingCount(u32),
    /// A revocation: for the region's lessees and users.
    AwaitingRelease(u64),
    /// The result is known: for devices to let go.
    Draining,
    /// For its handle to take the result.
    Finished,
}

/// How the far side of the network gets at an operation's memory.
pub(super) enum Reach {
    Undecided,
    /// As it is. Over rails, these are its registrations.
    Direct(Pieces),
    /// Through staging memory.
    Staged,
}

/// An operation's bytes, in the order in which they travel.
pub(super) enum Layout {
    Whole(Span),
    /// Spans that are not empty, each with its offset in the whole.
    Scattered(Box<[(u64, Span)]>),
}

impl Layout {
    pub fn scattered(spans: impl Iterator<Item = Span>) -> Self {
        let placed = spans.filter(|span| !span.is_empty()).scan(0, |end, span| {
            let offset = std::mem::replace(end, *end + span.len);
            Some((offset, span))
        });
        Self::Scattered(placed.collect())
    }

    #[inline]
    pub fn len(&self) -> u64 {
        match self {
            Self::Whole(span) => span.len,
            Self::Scattered(spans) => spans.last().map_or(0, |(offset, span)| offset + span.len),
        }
    }

    /// The longest contiguous stretch at `offset`, of at most `limit` bytes.
    #[inline]
    pub fn run_at(&self, offset: u64, limit: u64) -> Span {
        let (start, span) = match self {
            Self::Whole(span) => (0, *span),
            Self::Scattered(spans) => spans[spans.partition_point(|&(at, _)| at <= offset) - 1],
        };
        let skip = offset - start;
        span.slice(skip, limit.min(span.len - skip))
    }

    /// The stretches of the `len` bytes at `offset`, each with its distance from there.
    pub fn runs(&self, offset: u64, len: u64) -> impl Iterator<Item = (u64, Span)> {
        let mut done = 0;
        std::iter::from_fn(move || {
            let run = (done < len).then(|| self.run_at(offset + done, len - done))?;
            done += run.len;
            Some((done - run.len, run))
        })
    }
}

pub(super) struct Op<B: Backend> {
    serial: u32,
    pub role: Role,
    pub state: State,
    pub owner: Owner,
    pub peer: Option<PeerIndex>,
    pub tag: Tag,
    /// The receiver's name for the transfer, once it is posted or paired.
    pub post: u32,

    /// The caller's buffer, or a hold that keeps the memory.
    pub buffer: Option<Buffer<B>>,
    owns_buffer: bool,
    pub memory: MemoryKind,
    pub layout: Layout,
    pub len: u64,
    /// What the operation does to its memory.
    pub intent: Intent,
    pub reach: Reach,
    /// Registrations that have to outlive it.
    pub pins: SmallVec<[Arc<Registered<B>>; 1]>,

    /// Whether the stream work that it follows has finished.
    pub ready: bool,
    /// The bytes that a send has started to move, or that a receive has granted.
    pub issued: u64,
    /// The bytes that have got there.
    pub moved: u64,
    /// The requests, copies, flushes and staging slots that refer to it.
    pub holds: u32,
    /// One bit for each NIC that has written its memory.
    pub written_by: u8,
    /// See [`Post::confirm`](crate::channel::wire::Post::confirm).
    pub confirm: bool,
    /// Whether the sender wants grants.
    pub asked: bool,
    /// Whether it is in a queue for staging memory.
    pub hungry: bool,
    /// Whether one of its copies has failed.
    pub spoiled: bool,
    pub offer: Option<Box<Offer>>,

    /// The region of this endpoint that it uses.
    pub region: Option<u64>,
    pub access: Option<Box<Access>>,
    /// What to tell the caller when it succeeds.
    pub announcement: Option<Box<Announcement>>,

    /// Why this side wants it to end, which is its error if the peer agrees in time.
    pub gave_up: Option<Error>,
    result: Result<()>,
    deadline: Option<Time>,
    expired: bool,
    pub span: tracing::Span,
}

impl<B: Backend> Op<B> {
    /// An operation without memory.
    #[inline]
    pub fn new(role: Role, state: State, owner: Owner) -> Self {
        Self {
            serial: 0,
            role,
            state,
            owner,
            peer: None,
            tag: Tag::User(0),
            post: 0,
            buffer: None,
            owns_buffer: false,
            memory: MemoryKind::Host,
            layout: Layout::Whole(Span::default()),
            len: 0,
            intent: Intent::Read,
            reach: Reach::Undecided,
            pins: SmallVec::new(),
            ready: false,
            issued: 0,
            moved: 0,
            holds: 0,
            written_by: 0,
            confirm: false,
            asked: false,
            hungry: false,
            spoiled: false,
            offer: None,
            region: None,
            access: None,
            announcement: None,
            gave_up: None,
            result: Ok(()),
            deadline: None,
            expired: false,
            span: tracing::Span::none(),
        }
    }

    /// Gives it a buffer to hand back, or with `owned` false, one that only keeps the memory.
    #[inline]
    pub fn keep(&mut self, buffer: Buffer<B>, owned: bool) {
        self.memory = buffer.kind();
        self.buffer = Some(buffer);
        self.owns_buffer = owned;
    }

    #[inline]
    pub fn set_layout(&mut self, layout: Layout) {
        self.len = layout.len();
        self.layout = layout;
    }

    #[inline]
    pub fn peer(&self) -> PeerIndex {
        self.peer.expect("the operation belongs to a channel")
    }

    #[inline]
    pub fn on_gpu(&self) -> bool {
        matches!(self.memory, MemoryKind::Gpu(_))
    }

    #[inline]
    pub fn has_ended(&self) -> bool {
        matches!(self.state, State::Draining | State::Finished)
    }

    /// The result of a transfer that the peer has ended so.
    pub fn result_of(&mut self, outcome: Outcome) -> Result<()> {
        let expected = self.len;
        Err(match outcome {
            Outcome::Done => return Ok(()),
            Outcome::Cancelled => self.gave_up.take().unwrap_or(Error::PeerCancelled),
            Outcome::Mismatch { sent } => Error::LengthMismatch { sent, expected },
            Outcome::NoLane { reason } => Error::LaneUnavailable {
                reason: text(reason),
            },
        })
    }
}

pub(super) struct Ops<B: Backend> {
    slab: Slab<Op<B>>,
    next_serial: u32,
}

impl<B: Backend> Default for Ops<B> {
    fn default() -> Self {
        Self {
            slab: Slab::new(),
            next_serial: 0,
        }
    }
}

impl<B: Backend> Ops<B> {
    #[inline]
    pub fn insert(&mut self, mut op: Op<B>) -> OpId {
        let serial = self.next_serial;
        (op.serial, self.next_serial) = (serial, serial.wrapping_add(1));
        let index = self.slab.insert(op) as u32;
        OpId { index, serial }
    }

    pub fn len(&self) -> usize {
        self.slab.len()
    }

    /// The operation, unless it has ended: for ids from lists that do not hold it.
    #[inline]
    pub fn pending(&mut self, id: OpId) -> Option<&mut Op<B>> {
        (self.get(id)).filter(|op| !op.has_ended())
    }

    #[inline]
    fn get(&mut self, id: OpId) -> Option<&mut Op<B>> {
        (self.slab.get_mut(id.index as usize)).filter(|op| op.serial == id.serial)
    }

    /// The unfinished operations that pass a test.
    pub fn select(&self, test: impl Fn(&Op<B>) -> bool) -> Vec<OpId> {
        let chosen = (self.slab.iter()).filter(|(_, op)| op.state != State::Finished && test(op));
        let id = |(index, op): (usize, &Op<B>)| OpId {
            index: index as u32,
            serial: op.serial,
        };
        chosen.map(id).collect()
    }

    /// Forgets a finished operation, and returns what its owner gets.
    #[inline]
    fn remove(&mut self, id: OpId) -> (Result<()>, Option<Buffer<B>>) {
        let op = &mut self[id];
        let yield_ = (std::mem::replace(&mut op.result, Ok(())), op.buffer.take());
        self.slab.remove(id.index as usize);
        yield_
    }
}

impl<B: Backend> Index<OpId> for Ops<B> {
    type Output = Op<B>;

    #[inline]
    fn index(&self, id: OpId) -> &Op<B> {
        let op = &self.slab[id.index as usize];
        debug_assert_eq!(op.serial, id.serial);
        op
    }
}

impl<B: Backend> IndexMut<OpId> for Ops<B> {
    #[inline]
    fn index_mut(&mut self, id: OpId) -> &mut Op<B> {
        let op = &mut self.slab[id.index as usize];
        debug_assert_eq!(op.serial, id.serial);
        op
    }
}

/// A send's or a receive's memory, checked before the lock is taken.
pub(in crate::channel) struct Submission<B: Backend> {
    tag: u64,
    buffer: Buffer<B>,
    owned: bool,
    span: Span,
    check: Result<()>,
}

impl<B: Backend> Submission<B> {
    #[inline]
    pub fn whole(
        tag: u64,
        mut buffer: Buffer<B>,
        stream: Option<&Stream<B>>,
        intent: Intent,
    ) -> Self {
        let check = match intent {
            Intent::Read => buffer.check_readable(),
            Intent::Write => buffer.check_writable(),
        };
        if let Some(stream) = stream {
            buffer.order_after(stream);
        }
        Self {
            tag,
            span: buffer.span(),
            buffer,
            owned: true,
            check: check.map_err(Error::from),
        }
    }

    #[inline]
    pub fn part(tag: u64, buffer: &Buffer<B>, offset: u64, len: u64) -> Self {
        let span = buffer.span().ptr.offset(offset).span(len);
        let allocation = buffer.block().span;
        let check = if span.is_empty() || allocation.contains(span) {
            Ok(())
        } else {
            Err(Error::from(MemoryError::OutOfBounds {
                offset,
                len,
                buffer_len: allocation.end() - buffer.span().address(),
            }))
        };
        Self {
            tag,
            buffer: buffer.hold(),
            owned: false,
            span,
            check,
        }
    }
}

impl<B: Backend> Engine<B> {
    /// Records a send or a receive. `Err` holds one that has ended already.
    #[inline]
    pub(super) fn submit(
        &mut self,
        status: &Status,
        submission: Submission<B>,
        role: Role,
        owner: Owner,
    ) -> Result<OpId, OpId> {
        let Submission { tag, span, .. } = submission;
        let id = self.ops.insert(Op::new(role, State::Draining, owner));
        let op = &mut self.ops[id];
        op.keep(submission.buffer, submission.owned);
        op.set_layout(Layout::Whole(span));
        op.tag = Tag::User(tag);
        op.span = tracing::trace_span!("transfer", ?role, peer = %status.peer, tag, len = span.len);
        self.enrol(id, status, submission.check)
    }

    /// Makes an operation one of a channel's, or ends it if it is faulty or the channel is over.
    #[inline]
    pub(super) fn enrol(
        &mut self,
        id: OpId,
        status: &Status,
        check: Result<()>,
    ) -> Result<OpId, OpId> {
        if let Some(error) = status.failure().cloned().or(check.err()) {
            self.end(id, Err(error));
            return Err(id);
        }
        self.ops[id].peer = Some(status.index);
        self.peers[status.index].ops += 1;
        Ok(id)
    }

    /// Moves an operation on, after something that it may have been waiting for.
    #[inline]
    pub(super) fn advance(&mut self, id: OpId) {
        let op = &self.ops[id];
        if op.peer.is_none_or(|peer| self.peers[peer].is_closing()) {
            return;
        }
        match op.state {
            State::AwaitingStream | State::Pushing => self.advance_send(id),
            State::Unposted | State::AwaitingSender => self.advance_recv(id),
            State::AwaitingLease => self.advance_access(id),
            _ => {}
        }
    }

    /// Fixes the result of an operation that the peer can no longer reach.
    #[inline]
    pub(super) fn end(&mut self, id: OpId, result: Result<()>) {
        let op = &mut self.ops[id];
        (op.state, op.result) = (State::Draining, result);
        if op.holds == 0 {
            self.finish(id);
        }
    }

    /// Takes one hold off an operation. An error replaces a success that it has ended with.
    #[inline]
    pub(super) fn release(&mut self, id: OpId, result: Result<()>) {
        let op = &mut self.ops[id];
        op.holds -= 1;
        if result.is_err() && op.result.is_ok() {
            op.result = result;
        }
        if op.holds == 0 && op.state == State::Draining {
            self.finish(id);
        }
    }

    fn finish(&mut self, id: OpId) {
        let op = &mut self.ops[id];
        op.state = State::Finished;
        op.pins.clear();
        if let Some(hold) = op.buffer.take_if(|_| !op.owns_buffer) {
            hold.drop_elsewhere();
        }
        if let Some(deadline) = op.deadline {
            self.timers.remove(&(deadline, Timer::Deadline(id)));
        }
        self.count(id);
        let op = &mut self.ops[id];
        let (peer, succeeded) = (op.peer, op.result.is_ok());
        if let Some(announcement) = op.announcement.take().filter(|_| succeeded) {
            self.announce(self.ops[id].peer(), *announcement);
        }
        if self.ops[id].region.is_some() {
            self.leave_regions(id);
        }
        if let Some(peer) = peer {
            self.peers[peer].ops -= 1;
            self.attend_if_closing(peer);
        }
        self.hand_over(id);
    }

    #[inline]
    fn count(&mut self, id: OpId) {
        let (op, counters) = (&self.ops[id], &mut self.counters);
        let (count, bytes) = match (&op.result, op.role) {
            (_, Role::Other) => return,
            (Err(error), _) => {
                tracing::debug!(parent: &op.span, %error, "an operation failed");
                counters.failed += 1;
                return;
            }
            (Ok(()), Role::Send) => (&mut counters.sends, &mut counters.bytes_sent),
            (Ok(()), Role::Write) => (&mut counters.writes, &mut counters.bytes_sent),
            (Ok(()), Role::Recv) => (&mut counters.recvs, &mut counters.bytes_received),
            (Ok(()), Role::Read) => (&mut counters.reads, &mut counters.bytes_received),
        };
        *count += 1;
        *bytes += op.len;
    }

    /// Tells the owner that there is a verdict.
    #[inline]
    fn hand_over(&mut self, id: OpId) {
        self.stirred = true;
        let op = &mut self.ops[id];
        match op.owner {
            Owner::Handle(ref mut waker) => self.wakers.extend(waker.take()),
            _ if op.state != State::Finished => {}
            Owner::Token(token) => {
                let (result, buffer) = self.ops.remove(id);
                self.report(Happening::Other(Event::Done {
                    token,
                    result,
                    buffer,
                }));
            }
            Owner::Nobody => self.orphans.extend(self.ops.remove(id).1),
        }
    }

    /// Whether the operation has finished, or its deadline has passed.
    #[inline]
    pub fn has_verdict(&self, id: OpId) -> bool {
        self.ops[id].state == State::Finished || self.ops[id].expired
    }

    #[inline]
    pub fn take_finished(&mut self, id: OpId) -> Option<(Result<()>, Option<Buffer<B>>)> {
        (self.ops[id].state == State::Finished).then(|| self.ops.remove(id))
    }

    /// The handle is gone.
    pub fn abandon(&mut self, id: OpId) {
        self.ops[id].owner = Owner::Nobody;
        self.hand_over(id);
    }

    /// Notes the task that awaits the operation, and says whether it is the first.
    pub fn wake_at_verdict(&mut self, id: OpId, waker: &Waker) -> bool {
        let owner = Owner::Handle(Some(waker.clone()));
        let earlier = std::mem::replace(&mut self.ops[id].owner, owner);
        if !self.has_deadline(id) {
            self.set_deadline(id, self.backend.host().now() + self.config.timeout);
        }
        matches!(earlier, Owner::Handle(None))
    }

    pub fn has_deadline(&self, id: OpId) -> bool {
        self.ops[id].deadline.is_some()
    }

    pub fn set_deadline(&mut self, id: OpId, deadline: Time) {
        if let Some(earlier) = self.ops[id].deadline.replace(deadline) {
            self.timers.remove(&(earlier, Timer::Deadline(id)));
        }
        if self.ops[id].state != State::Finished {
            self.set_timer(deadline, Timer::Deadline(id));
        }
    }

    /// The deadline has passed, so the owner hears now, even if the buffer is not free yet.
    pub fn expire(&mut self, id: OpId) {
        if let Some(op) = self.ops.get(id).filter(|op| op.state != State::Finished) {
            op.expired = true;
            self.hand_over(id);
            self.give_up(id, Error::TimedOut);
        }
    }

    pub fn cancel(&mut self, id: OpId) {
        self.give_up(id, Error::Cancelled);
    }

    /// Ends an operation as soon as that is safe, unless it is too far on.
    fn give_up(&mut self, id: OpId, error: Error) {
        let Some(op) = self.ops.pending(id).filter(|op| op.gave_up.is_none()) else {
            return;
        };
        op.gave_up = Some(error.clone());
        let closing = op.peer.is_some_and(|peer| self.peers[peer].is_closing());
        match (op.role, op.state) {
            (_, State::AwaitingRelease(_)) => return,
            (_, State::AwaitingCount(counter)) => return self.stop_expecting(id, counter, error),
            _ if closing => return,
            (_, State::AwaitingLease) => return self.end(id, Err(error)),
            (Role::Send, _) => self.cancel_send(id, error),
            (Role::Recv, _) => self.cancel_recv(id, error),
            _ => {}
        }
        if self.ops.pending(id).is_some() {
            self.set_timer(self.answer_due(), Timer::Unanswered(id));
        }
    }

    /// Ends the channels that keep an operation from ending, which takes no help from their peers.
    pub(super) fn cut_off_for(&mut self, id: OpId) {
        let Some(op) = self.ops.pending(id) else {
            return;
        };
        let (peers, cause) = match op.state {
            State::AwaitingRelease(region) => (
                self.regions[&region].lessees.clone(),
                "it did not release a revoked region in time",
            ),
            _ => (
                vec![op.peer()],
                "it did not let go of a cancelled operation in time",
            ),
        };
        for peer in peers {
            self.lose(peer, cause);
        }
    }

    /// Finishes an operation whose holds can no longer be released one by one.
    pub(super) fn force_finish(&mut self, id: OpId) {
        if let Some(op) = self.ops.get(id).filter(|op| op.state != State::Finished) {
            op.holds = 0;
            self.end(id, Err(Error::Closed));
        }
    }
}
