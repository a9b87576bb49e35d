//! Pairing one channel's sends with the peer's receives: by tag, and within a tag by age.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

use super::OpId;
use crate::channel::wire::Tag;

/// One half of a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Half {
    Send(OpId),
    /// By the receiver's name for it.
    Post(u32),
}

/// The halves that have no partner yet. Those of one tag are all of one kind.
#[derive(Default)]
pub(super) struct Matcher {
    waiting: FxHashMap<Tag, VecDeque<Half>>,
    /// Emptied queues, so that a new tag allocates nothing.
    spare: Vec<VecDeque<Half>>,
}

impl Matcher {
    /// Pairs a half with the oldest opposite one of its tag, or else keeps it.
    #[inline]
    pub fn pair(&mut self, tag: Tag, half: Half) -> Option<(OpId, u32)> {
        let mut entry = match self.waiting.entry(tag) {
            Entry::Occupied(entry) => entry,
            Entry::Vacant(entry) => {
                (entry.insert(self.spare.pop().unwrap_or_default())).push_back(half);
                return None;
            }
        };
        let queue = entry.get_mut();
        let ((Half::Send(send), Half::Post(post)) | (Half::Post(post), Half::Send(send))) =
            (queue[0], half)
        else {
            queue.push_back(half);
            return None;
        };
        queue.pop_front();
        if queue.is_empty() {
            self.spare.push(entry.remove());
        }
        Some((send, post))
    }

    /// Forgets a half that has no partner.
    pub fn remove(&mut self, tag: Tag, half: Half) {
        let Entry::Occupied(mut entry) = self.waiting.entry(tag) else {
            return;
        };
        let queue = entry.get_mut();
        if let Some(place) = queue.iter().position(|&waiting| waiting == half) {
            queue.remove(place);
        }
        if queue.is_empty() {
            self.spare.push(entry.remove());
        }
    }
}
