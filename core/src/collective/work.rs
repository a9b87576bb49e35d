//! How callers learn that operations have ended.

use std::fmt;
use std::sync::Arc;

use super::error::Origin;
use super::{Cause, Result};
use crate::sync::{Condvar, Mutex};
use crate::{Backend, Host, Time};

/// How far one communicator has got. Its operations end in order, and after one fails all do.
pub(super) struct Ledger<H: Host> {
    entries: Mutex<H, Entries>,
    changed: Condvar<H>,
}

#[derive(Default)]
struct Entries {
    ended: u64,
    failure: Option<Breakdown>,
}

struct Breakdown {
    succeeded: u64,
    cause: Cause,
    /// The call that it struck, if any was pending.
    origin: Option<Origin>,
}

impl<H: Host> Ledger<H> {
    pub fn new(host: &H) -> Self {
        Self { entries: Mutex::new(host, Entries::default()), changed: Condvar::new(host) }
    }

    pub fn end_one(&self) {
        self.entries.lock().ended += 1;
        self.changed.notify_all();
    }

    /// Makes every operation that has not ended yet a failure.
    pub fn fail(&self, cause: &Cause, origin: Option<Origin>) {
        let mut entries = self.entries.lock();
        let (succeeded, cause) = (entries.ended, cause.clone());
        entries.failure.get_or_insert(Breakdown { succeeded, cause, origin });
    }

    pub fn has_ended(&self, count: u64) -> bool {
        self.entries.lock().ended >= count
    }

    /// Waits until `count` operations have ended.
    #[track_caller]
    pub fn wait(&self, count: u64) {
        let mut entries = self.entries.lock();
        while entries.ended < count {
            entries = self.changed.wait(entries, Time::NEVER);
        }
    }

    /// The failure, if it struck one of the first `count` operations, and the call that it struck.
    pub fn failure_within(&self, count: u64) -> Option<(Cause, Option<Origin>)> {
        let entries = self.entries.lock();
        let failure = entries.failure.as_ref().filter(|it| it.succeeded < count)?;
        Some((failure.cause.clone(), failure.origin))
    }
}

/// An operation that has been enqueued. Dropping this leaves it running.
///
/// A failure releases the stream like a success, and leaves the output unspecified. So before
/// trusting a result, ask this or [`Communicator::synchronize`](super::Communicator::synchronize).
pub struct Work<B: Backend> {
    pub(super) ledger: Arc<Ledger<B::Host>>,
    /// Its number on the communicator, from 1.
    pub(super) ticket: u64,
    pub(super) origin: Origin,
}

impl<B: Backend> Work<B> {
    /// Whether it has ended, well or not.
    pub fn is_done(&self) -> bool {
        self.ledger.has_ended(self.ticket)
    }

    /// Blocks until it has ended. Once its stream has reached it, the timeout bounds that.
    #[track_caller]
    pub fn wait(&self) -> Result<()> {
        self.ledger.wait(self.ticket);
        let failure = self.ledger.failure_within(self.ticket);
        failure.map_or(Ok(()), |(cause, _)| Err(self.origin.error(cause)))
    }
}

impl<B: Backend> fmt::Debug for Work<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Work({}, {})", self.origin.operation, self.origin.site)
    }
}
