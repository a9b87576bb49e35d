//! One operation's record. Records are reused in place: moving one costs as much as a transfer.

use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::task::Waker;

use super::PeerIndex;
use super::keys::{Pieces, Registered};
use super::layout::Layout;
use super::one_sided::Access;
use crate::backend::Span;
use crate::channel::error::text;
use crate::channel::wire::{Announcement, Offer, Outcome, Tag};
use crate::channel::{Error, Result};
use crate::memory::{Buffer, Intent, MemoryKind};
use crate::{Backend, Time};

/// Names an operation, and never a later one in the same place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(align(8))]
pub(in crate::channel) struct OpId {
    index: u32,
    serial: u32,
}

#[cfg(test)]
impl OpId {
    pub fn numbered(index: u32) -> Self {
        Self { index, serial: 0 }
    }
}

/// Who gets an operation's result.
#[derive(Clone, Copy)]
pub(in crate::channel) enum Owner {
    Handle,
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
    AwaitingCount,
    /// A revocation: for the region's lessees and users.
    AwaitingRelease,
    /// The result is known: for devices to let go.
    Draining,
    /// For its handle to take the result.
    Finished,
}

/// How the far side of the network gets at an operation's memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reach {
    Undecided,
    /// As it is, by its `pieces`.
    Direct,
    /// Through staging memory.
    Staged,
}

pub(super) struct Op<B: Backend> {
    serial: u32,
    pub role: Role,
    pub state: State,
    pub owner: Owner,
    /// [`NO_PEER`] unless it belongs to a channel.
    pub peer: PeerIndex,
    pub tag: Tag,
    /// The receiver's name for the transfer, once it is posted or paired.
    pub post: u32,

    /// The caller's buffer, or a hold that keeps the memory.
    pub buffer: Option<Buffer<B>>,
    pub owns_buffer: bool,
    pub memory: MemoryKind,
    pub layout: Layout,
    pub len: u64,
    /// What the operation does to its memory.
    pub intent: Intent,
    pub reach: Reach,
    pub pieces: Pieces,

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
    /// See [`Flags::CONFIRM`](crate::channel::wire::Flags::CONFIRM).
    pub confirm: bool,
    /// Whether the sender wants grants.
    pub asked: bool,
    /// Whether it is in a queue for staging memory.
    pub hungry: bool,
    /// Whether one of its copies has failed.
    pub spoiled: bool,
    /// Whether its deadline has passed.
    pub expired: bool,

    /// Whether `extras` may hold something.
    has_extras: bool,
    extras: Box<Extras<B>>,
}

/// The `peer` of a wait for a counter, of a revocation, and of an operation that was refused.
pub(super) const NO_PEER: PeerIndex = PeerIndex::MAX;

/// What a plain transfer that succeeds has no use for.
pub(super) struct Extras<B: Backend> {
    /// Registrations that have to outlive it.
    pub pins: Vec<Arc<Registered<B>>>,
    pub offer: Option<Offer>,
    /// The region of this endpoint that it uses.
    pub region: Option<u64>,
    pub access: Option<Box<Access>>,
    /// What to tell the caller when it succeeds.
    pub announcement: Option<Announcement>,
    /// The counter or the region that it waits for.
    pub awaited: u64,
    /// Why this side wants it to end, which is its error if the peer agrees in time.
    pub gave_up: Option<Error>,
    pub error: Option<Error>,
    pub deadline: Option<Time>,
    /// The task that awaits it.
    pub waker: Option<Waker>,
    pub span: Option<tracing::Span>,
}

impl<B: Backend> Extras<B> {
    fn new(pins: Vec<Arc<Registered<B>>>) -> Self {
        Self {
            pins,
            offer: None,
            region: None,
            access: None,
            announcement: None,
            awaited: 0,
            gave_up: None,
            error: None,
            deadline: None,
            waker: None,
            span: None,
        }
    }

    /// Empties them, and returns the operation's error.
    #[inline(never)]
    fn reset(&mut self) -> Option<Error> {
        let error = self.error.take();
        *self = Self::new(std::mem::take(&mut self.pins));
        error
    }
}

impl<B: Backend> Op<B> {
    fn vacant() -> Self {
        Self {
            serial: 0,
            role: Role::Other,
            state: State::Finished,
            owner: Owner::Nobody,
            peer: NO_PEER,
            tag: Tag::User(0),
            post: 0,
            buffer: None,
            owns_buffer: false,
            memory: MemoryKind::Host,
            layout: Layout::Whole(Span::default()),
            len: 0,
            intent: Intent::Read,
            reach: Reach::Undecided,
            pieces: Pieces::default(),
            ready: false,
            issued: 0,
            moved: 0,
            holds: 0,
            written_by: 0,
            confirm: false,
            asked: false,
            hungry: false,
            spoiled: false,
            expired: false,
            has_extras: false,
            extras: Box::new(Extras::new(Vec::new())),
        }
    }

    #[inline]
    pub fn extras(&self) -> Option<&Extras<B>> {
        self.has_extras.then_some(&self.extras)
    }

    #[inline]
    pub fn extras_mut(&mut self) -> &mut Extras<B> {
        self.has_extras = true;
        &mut self.extras
    }

    /// Gives it a buffer to hand back, or with `owned` false, one that only keeps the memory.
    #[inline]
    pub fn keep(&mut self, buffer: Buffer<B>, owned: bool) {
        self.memory = buffer.kind();
        self.owns_buffer = owned;
        // There is none, and checking for one to drop would copy both.
        std::mem::forget(self.buffer.replace(buffer));
    }

    #[inline]
    pub fn set_layout(&mut self, layout: Layout) {
        self.len = layout.len();
        self.layout = layout;
    }

    #[inline]
    pub fn on_gpu(&self) -> bool {
        matches!(self.memory, MemoryKind::Gpu(_))
    }

    #[inline]
    pub fn has_ended(&self) -> bool {
        matches!(self.state, State::Draining | State::Finished)
    }

    /// Whether NICs have been told to touch its own memory.
    pub fn is_open_to_nics(&self) -> bool {
        self.state == State::Accessing || (self.reach == Reach::Direct && self.issued > 0)
    }

    #[inline]
    pub fn has_offer(&self) -> bool {
        self.extras().is_some_and(|extras| extras.offer.is_some())
    }

    #[inline]
    pub fn region(&self) -> Option<u64> {
        self.extras()?.region
    }

    #[inline]
    pub fn gave_up(&self) -> Option<Error> {
        self.extras()?.gave_up.clone()
    }

    /// The result of a transfer that the peer has ended so.
    pub fn result_of(&self, outcome: Outcome) -> Result<()> {
        let expected = self.len;
        Err(match outcome {
            Outcome::Done => return Ok(()),
            Outcome::Cancelled => self.gave_up().unwrap_or(Error::PeerCancelled),
            Outcome::Mismatch { sent } => Error::LengthMismatch { sent, expected },
            Outcome::NoLane { reason } => Error::LaneUnavailable { reason: text(reason) },
        })
    }
}

pub(super) struct Ops<B: Backend> {
    records: Vec<Op<B>>,
    vacant: Vec<u32>,
}

impl<B: Backend> Default for Ops<B> {
    fn default() -> Self {
        Self { records: Vec::new(), vacant: Vec::new() }
    }
}

impl<B: Backend> Ops<B> {
    /// A new operation, without memory or a channel.
    #[inline]
    pub fn add(&mut self, role: Role, state: State, owner: Owner) -> (OpId, &mut Op<B>) {
        let index = self.vacant.pop().unwrap_or_else(|| self.grow());
        let op = &mut self.records[index as usize];
        (op.role, op.state, op.owner, op.peer) = (role, state, owner, NO_PEER);
        (op.issued, op.moved, op.written_by, op.reach) = (0, 0, 0, Reach::Undecided);
        (op.ready, op.asked, op.hungry) = (false, false, false);
        (op.spoiled, op.expired) = (false, false);
        let serial = op.serial;
        (OpId { index, serial }, op)
    }

    #[cold]
    fn grow(&mut self) -> u32 {
        self.records.push(Op::vacant());
        self.records.len() as u32 - 1
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.records.len() - self.vacant.len()
    }

    /// The operation, unless it has ended: for ids from lists that do not hold it.
    #[inline]
    pub fn pending(&mut self, id: OpId) -> Option<&mut Op<B>> {
        self.unfinished(id).filter(|op| !op.has_ended())
    }

    #[inline]
    pub fn unfinished(&mut self, id: OpId) -> Option<&mut Op<B>> {
        let op = &mut self.records[id.index as usize];
        (op.serial == id.serial && op.state != State::Finished).then_some(op)
    }

    /// The unfinished operations that pass a test.
    pub fn select(&self, test: impl Fn(&Op<B>) -> bool) -> Vec<OpId> {
        let all = (0..).zip(&self.records);
        let chosen = all.filter(|(_, op)| op.state != State::Finished && test(op));
        let id = |(index, &Op { serial, .. }): (u32, &Op<B>)| OpId { index, serial };
        chosen.map(id).collect()
    }

    /// Forgets a finished operation, and returns what its owner gets.
    #[inline(always)]
    pub fn remove(&mut self, id: OpId) -> (Result<()>, Option<Buffer<B>>) {
        self.vacant.push(id.index);
        let op = &mut self[id];
        op.serial = op.serial.wrapping_add(1);
        let error = std::mem::take(&mut op.has_extras).then(|| op.extras.reset());
        (error.flatten().map_or(Ok(()), Err), op.buffer.take())
    }
}

impl<B: Backend> Index<OpId> for Ops<B> {
    type Output = Op<B>;

    #[inline]
    fn index(&self, id: OpId) -> &Op<B> {
        let op = &self.records[id.index as usize];
        debug_assert_eq!(op.serial, id.serial);
        op
    }
}

impl<B: Backend> IndexMut<OpId> for Ops<B> {
    #[inline]
    fn index_mut(&mut self, id: OpId) -> &mut Op<B> {
        let op = &mut self.records[id.index as usize];
        debug_assert_eq!(op.serial, id.serial);
        op
    }
}
