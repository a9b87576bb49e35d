//! A word that threads share.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::Host;

/// A 64-bit atomic whose loads acquire and whose stores release.
///
/// A change ends other threads' [`idle`](Host::idle), so a loop may poll it.
pub struct Atomic<H: Host> {
    host: H,
    edge: H::Edge,
    value: AtomicU64,
}

impl<H: Host> Atomic<H> {
    /// An atomic that holds `value`.
    pub fn new(host: &H, value: u64) -> Self {
        Self { host: host.share(), edge: host.new_edge(), value: AtomicU64::new(value) }
    }

    /// The value.
    #[inline]
    #[track_caller]
    pub fn load(&self) -> u64 {
        self.host.checkpoint();
        self.host.acquire(&self.edge);
        self.value.load(Ordering::Acquire)
    }

    /// Replaces the value.
    #[inline]
    #[track_caller]
    pub fn store(&self, value: u64) {
        self.host.checkpoint();
        self.value.store(value, Ordering::Release);
        self.changed();
    }

    /// Adds, wrapping, and returns the old value.
    #[inline]
    #[track_caller]
    pub fn fetch_add(&self, amount: u64) -> u64 {
        self.host.checkpoint();
        self.host.acquire(&self.edge);
        let old = self.value.fetch_add(amount, Ordering::AcqRel);
        self.changed();
        old
    }

    /// Replaces the value if it is `expected`. Either way the result holds the old value.
    #[inline]
    #[track_caller]
    pub fn compare_exchange(&self, expected: u64, new: u64) -> Result<u64, u64> {
        self.host.checkpoint();
        self.host.acquire(&self.edge);
        self.value
            .compare_exchange(expected, new, Ordering::AcqRel, Ordering::Acquire)
            .inspect(|_| self.changed())
    }

    #[inline]
    fn changed(&self) {
        self.host.release(&self.edge);
        self.host.wake_idlers();
    }
}
