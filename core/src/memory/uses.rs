//! The stream work that may still touch a buffer.

use std::sync::Arc;

use smallvec::SmallVec;

use super::timeline::is_over;
use super::{Fence, Stream, Timeline};
use crate::Backend;

/// What is about to be done to a buffer. Reads wait for writes; writes wait for both.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Intent {
    /// Reading only.
    Read,
    /// Writing, and perhaps reading.
    Write,
}

/// One stream's last access, and its last write, whose ticket is 0 if there was none.
struct Use<B: Backend> {
    last: Fence<B>,
    write_ticket: u64,
}

/// At most one entry for each stream.
pub(crate) struct Uses<B: Backend>(SmallVec<[Use<B>; 1]>);

impl<B: Backend> Uses<B> {
    /// One write, or nothing.
    #[inline(always)]
    pub(crate) fn written_at(fence: Option<Fence<B>>) -> Self {
        match fence {
            Some(last) => Self(SmallVec::from_buf([Use { write_ticket: last.ticket, last }])),
            None => Self::default(),
        }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether it is empty and owns no memory, so that it need not be dropped.
    #[inline]
    pub(crate) fn is_blank(&self) -> bool {
        !self.0.spilled() && self.0.is_empty()
    }

    /// Whether no other stream has any.
    #[inline]
    pub(crate) fn are_only_on(&self, stream: Option<&Stream<B>>) -> bool {
        let is_its = |entry: &Use<B>| {
            stream.is_some_and(|stream| Arc::ptr_eq(stream.timeline(), &entry.last.timeline))
        };
        self.is_blank() || self.0.iter().all(is_its)
    }

    /// Each stream with the ticket that an access has to wait for.
    #[inline]
    pub(crate) fn before(&self, intent: Intent) -> impl Iterator<Item = (&Arc<Timeline<B>>, u64)> {
        self.0.iter().map(move |entry| match intent {
            Intent::Read => (&entry.last.timeline, entry.write_ticket),
            Intent::Write => (&entry.last.timeline, entry.last.ticket),
        })
    }

    /// Notes work that may run beside what is noted already.
    #[inline]
    pub(crate) fn add(&mut self, timeline: &Arc<Timeline<B>>, ticket: u64, intent: Intent) {
        self.raise(timeline, ticket, if intent == Intent::Write { ticket } else { 0 });
    }

    #[inline]
    fn raise(&mut self, timeline: &Arc<Timeline<B>>, ticket: u64, write_ticket: u64) {
        match self.0.iter_mut().find(|entry| Arc::ptr_eq(&entry.last.timeline, timeline)) {
            Some(entry) => {
                entry.last.ticket = entry.last.ticket.max(ticket);
                entry.write_ticket = entry.write_ticket.max(write_ticket);
            }
            None => {
                let last = Fence { timeline: Arc::clone(timeline), ticket };
                self.0.push(Use { last, write_ticket });
            }
        }
    }

    /// Notes a write that has waited for everything noted so far.
    pub(crate) fn supersede(&mut self, timeline: &Arc<Timeline<B>>, ticket: u64) {
        self.0.retain(|entry| Arc::ptr_eq(&entry.last.timeline, timeline));
        self.add(timeline, ticket, Intent::Write);
    }

    /// Takes in another list, which must outlive any `std` lock: dropping it can call the backend.
    pub(crate) fn merge(&mut self, other: &Self) {
        for entry in &other.0 {
            self.raise(&entry.last.timeline, entry.last.ticket, entry.write_ticket);
        }
    }

    /// Forgets work that is known to have finished. It makes no driver call.
    #[inline]
    pub(crate) fn prune(&mut self) {
        if !self.is_empty() {
            self.0.retain(|entry| !entry.last.timeline.has_passed(entry.last.ticket));
        }
    }

    /// Takes out one stream's last access.
    #[inline]
    pub(crate) fn pop(&mut self) -> Option<Fence<B>> {
        if self.is_blank() {
            return None;
        }
        self.0.pop().map(|entry| entry.last)
    }

    /// Drops `memory` once all the work has finished, without waiting for that.
    pub(crate) fn retire(self, memory: impl Send + 'static) {
        drop(Retiring(Some((self, Box::new(memory)))));
    }
}

/// Dropping this hands it on to the next stream that is still busy.
struct Retiring<B: Backend>(Option<(Uses<B>, Box<dyn Send>)>);

impl<B: Backend> Drop for Retiring<B> {
    fn drop(&mut self) {
        let Some((mut uses, memory)) = self.0.take() else {
            return;
        };
        while let Some(fence) = uses.pop() {
            if !is_over(fence.poll()) {
                let rest = Box::new(Self(Some((uses, memory))));
                return fence.timeline.retire(fence.ticket, rest);
            }
        }
    }
}

impl<B: Backend> Default for Uses<B> {
    #[inline]
    fn default() -> Self {
        Self(SmallVec::new())
    }
}

impl<B: Backend> Clone for Uses<B> {
    #[inline]
    fn clone(&self) -> Self {
        let mut copy = Self::default();
        copy.merge(self);
        copy
    }
}
