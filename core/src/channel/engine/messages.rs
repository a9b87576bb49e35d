//! What the caller hears of through its endpoint: events, small messages and counters.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::task::Waker;

use super::op::{Op, Role, State};
use super::{Engine, OpId, Owner, PeerIndex, Status};
use crate::Backend;
use crate::channel::wire::{Announcement, Frame};
use crate::channel::{Error, Event, MAX_MESSAGE_BYTES, Result};

/// The cost of the messages that a peer may have unread: their bytes, and a little for each.
pub(super) const MESSAGE_WINDOW: u32 = 1 << 20;
const MESSAGE_OVERHEAD: u32 = 32;
/// An endpoint that never takes events keeps no more than this many about peers.
const MAX_IGNORED_EVENTS: usize = 1 << 16;

/// An [`Event`] that holds no handle, which would keep the engine that it lies in alive.
pub(in crate::channel) enum Happening<B: Backend> {
    Joined(Arc<Status>),
    Message(Arc<Status>, Vec<u8>),
    Other(Event<B>),
}

#[derive(Default)]
struct Counter {
    count: u64,
    /// Each with the amount that it waits for. They are served in turn.
    waiting: VecDeque<(OpId, u64)>,
}

pub(super) struct Mailbox<B: Backend> {
    happenings: VecDeque<Happening<B>>,
    ever_read: bool,
    readers: Vec<Waker>,
    counters: BTreeMap<u32, Counter>,
}

impl<B: Backend> Default for Mailbox<B> {
    fn default() -> Self {
        Self {
            happenings: VecDeque::new(),
            ever_read: false,
            readers: Vec::new(),
            counters: BTreeMap::new(),
        }
    }
}

impl<B: Backend> Mailbox<B> {
    pub fn clear(&mut self) -> Self {
        std::mem::take(self)
    }
}

fn cost(message: &[u8]) -> u32 {
    message.len() as u32 + MESSAGE_OVERHEAD
}

impl<B: Backend> Engine<B> {
    #[inline]
    pub(super) fn report(&mut self, happening: Happening<B>) {
        let mailbox = &mut self.mailbox;
        let about_peers = matches!(
            happening,
            Happening::Joined(_) | Happening::Other(Event::Gone { .. })
        );
        if about_peers && !mailbox.ever_read && mailbox.happenings.len() >= MAX_IGNORED_EVENTS {
            return;
        }
        mailbox.happenings.push_back(happening);
        if !mailbox.readers.is_empty() {
            self.wakers.extend(mailbox.readers.drain(..));
        }
        self.stirred = true;
    }

    #[inline]
    pub fn take_happening(&mut self) -> Option<Happening<B>> {
        self.mailbox.ever_read = true;
        let happening = self.mailbox.happenings.pop_front()?;
        if let Happening::Message(status, bytes) = &happening
            && status.failure().is_none()
        {
            let debt = &mut self.peers[status.index].message_debt;
            *debt += cost(bytes);
            if *debt >= MESSAGE_WINDOW / 4 {
                let credit = Frame::Credit(std::mem::take(debt));
                self.tell(status.index, &credit);
            }
        }
        Some(happening)
    }

    pub fn has_happenings(&self) -> bool {
        !self.mailbox.happenings.is_empty()
    }

    pub fn wake_at_happening(&mut self, waker: &Waker) {
        let readers = &mut self.mailbox.readers;
        if !readers.iter().any(|reader| reader.will_wake(waker)) {
            readers.push(waker.clone());
        }
    }

    pub fn notify(&mut self, status: &Status, message: &[u8]) -> Result<()> {
        self.check_message(status, message)?;
        self.charge_for(status.index, message);
        self.tell(status.index, &Frame::Message(message.to_vec()));
        Ok(())
    }

    pub(super) fn check_message(&self, status: &Status, message: &[u8]) -> Result<()> {
        if let Some(error) = status.failure() {
            Err(error.clone())
        } else if message.len() > MAX_MESSAGE_BYTES {
            Err(Error::MessageTooLong { len: message.len() })
        } else if self.peers[status.index].message_room < cost(message).into() {
            Err(Error::Busy)
        } else {
            Ok(())
        }
    }

    pub(super) fn charge_for(&mut self, peer: PeerIndex, message: &[u8]) {
        self.peers[peer].message_room -= i64::from(cost(message));
    }

    pub(super) fn on_message(&mut self, peer: PeerIndex, bytes: Vec<u8>) {
        if bytes.len() > MAX_MESSAGE_BYTES {
            return self.accuse(peer, "a message is longer than the limit");
        }
        self.report(Happening::Message(
            Arc::clone(&self.peers[peer].status),
            bytes,
        ));
    }

    /// A peer's write has landed, and is visible.
    pub(super) fn announce(&mut self, peer: PeerIndex, announcement: Announcement) {
        if let Some((counter, amount)) = announcement.count {
            let count = &mut self.mailbox.counters.entry(counter).or_default().count;
            *count = count.saturating_add(amount);
            self.serve_counter(counter);
        }
        if let Some(message) = announcement.message {
            self.on_message(peer, message);
        }
    }

    pub fn expect(&mut self, counter: u32, count: u64) -> OpId {
        let op = Op::new(
            Role::Other,
            State::AwaitingCount(counter),
            Owner::Handle(None),
        );
        let id = self.ops.insert(op);
        (self.mailbox.counters.entry(counter).or_default().waiting).push_back((id, count));
        self.serve_counter(counter);
        id
    }

    pub(super) fn stop_expecting(&mut self, id: OpId, counter: u32, error: Error) {
        let waiting = &mut self.mailbox.counters.entry(counter).or_default().waiting;
        waiting.retain(|&(other, _)| other != id);
        self.end(id, Err(error));
        self.serve_counter(counter);
    }

    fn serve_counter(&mut self, number: u32) {
        let mut counter = self.mailbox.counters.remove(&number).unwrap_or_default();
        while let Some((id, amount)) = counter.waiting.pop_front_if(|(_, n)| *n <= counter.count) {
            counter.count -= amount;
            if self.ops.pending(id).is_some() {
                self.end(id, Ok(()));
            }
        }
        if counter.count > 0 || !counter.waiting.is_empty() {
            self.mailbox.counters.insert(number, counter);
        }
    }
}
