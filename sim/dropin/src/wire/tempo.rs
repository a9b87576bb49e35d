//! When a process hears of its messages.
//!
//! Each cache line that crosses cores costs about as much as the model's whole work on a request,
//! and waking a thread costs ten times that. So receipts are written at once but announced
//! together, and that of a short write waits for the next message, which in a ping-pong is the
//! answer. A poller looks for announcements, and now and then for what has merely been written.

use gdrkit_sim::fabric::Picos;

use super::MICROSECOND;
use super::peer::{Inbox, Peer};

/// Requests up to this length are short.
pub const SHORT_BYTES: u64 = 4096;
/// How long a poller leaves a receipt unannounced, at least.
const HOLD: Picos = 4 * MICROSECOND;
/// How long a message may lie unread before its reader's thread is woken, and again after that.
const PATIENCE: Picos = 20 * MICROSECOND;
const REMINDER: Picos = 1_000 * MICROSECOND;
/// How many answers in a row a program must have polled for, to be expected to do so again.
const HABIT: u32 = 4;

impl Peer {
    /// A process that polls reads its links itself, and waking its thread would only cost it a
    /// core. So that happens only if the thread has asked, or the messages stay unread.
    pub(super) fn notify(&mut self, now: Picos) {
        self.member.ring_if_asleep();
        self.due.get_or_insert((now + PATIENCE, self.link.written()));
    }

    pub fn remind(&mut self, now: Picos) {
        let Some((_, position)) = self.due.filter(|&(at, _)| at <= now) else {
            return;
        };
        let (read, written) = (self.link.read(), self.link.written());
        self.due = if read < position {
            self.member.ring();
            Some((now + REMINDER, position))
        } else {
            (read < written).then_some((now + PATIENCE, written))
        };
    }

    /// Whether it is polling for a receipt that it has not heard of. It then executes a write that
    /// comes with that receipt, sooner than a system call could land it.
    pub(super) fn is_listening(&self, now: Picos) -> bool {
        !self.link.is_announced() && self.awaits_since.is_some_and(|since| now < since + HOLD / 2)
    }
}

impl Inbox {
    /// The position up to which a program's own call reads.
    pub fn limit(&mut self, now: Picos) -> u64 {
        let announced = self.link.announced();
        if announced > self.link.position() {
            self.sample = (now, announced);
        } else if now > self.sample.0 + HOLD {
            let written = self.link.written();
            let (then, earlier) = std::mem::replace(&mut self.sample, (now, written));
            return if now > then + 2 * HOLD { written } else { earlier };
        }
        announced
    }
}

/// What a queue pair's program does after a post.
#[derive(Default)]
pub struct Habit {
    polled_for: u32,
    /// How often in a row it has soon broken the habit. Each time, it must keep it twice as long.
    lapses: u32,
    /// Set once it has followed a write that went with a receipt by another request, which the peer
    /// was then no longer listening for.
    pub sends_bursts: bool,
}

impl Habit {
    pub fn on_receipt(&mut self, is_polling: bool) {
        if is_polling {
            self.polled_for = self.polled_for.saturating_add(1);
            return;
        }
        if self.polled_for >= 16 * self.needed() {
            self.lapses = 0;
        } else if self.polls_for_answers() {
            self.lapses = (self.lapses + 1).min(20);
        }
        self.polled_for = 0;
    }

    pub fn polls_for_answers(&self) -> bool {
        self.polled_for >= self.needed()
    }

    fn needed(&self) -> u32 {
        HABIT << self.lapses
    }
}
