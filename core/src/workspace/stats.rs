//! What a workspace counts.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A workspace's figures. Requests count at their size after rounding to the alignment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// What buffers hold now.
    pub live_bytes: u64,
    /// The most that they have held.
    pub peak_live_bytes: u64,
    /// What is taken from the backend now, mirror and spills included.
    pub reserved_bytes: u64,
    /// The most that has been taken.
    pub peak_reserved_bytes: u64,
    /// The arena's usable bytes. For one that grows, what it has so far.
    pub capacity_bytes: u64,
    /// The end of the arena's highest block; in a ring, where the next one goes.
    pub offset: u64,
    /// The same for the arena that serves host requests.
    pub host_offset: u64,
    /// What one cycle of a ring may take, once that is learned. ND4J calls it the block.
    pub slot_bytes: u64,
    /// How many times the outermost scope has closed.
    pub cycles: u64,
    /// The clock by which a ring's spills age. ND4J calls it the step.
    pub laps: u64,
    /// How many times the outermost scope has opened.
    pub generation: u64,
    /// The sum of this cycle's requests.
    pub cycle_bytes: u64,
    /// The sum of the last cycle's.
    pub last_cycle_bytes: u64,
    /// The largest such sum.
    pub peak_cycle_bytes: u64,
    /// The most room that a closed cycle needed, with freed blocks reused. Learning goes by this.
    pub peak_footprint_bytes: u64,
    /// Requests that were served outside the arena.
    pub external: Tally,
    /// Requests that overflowed a ring's slot. They are not page-locked.
    pub pinned: Tally,
    /// How often memory was allocated, mapped, unmapped or freed.
    pub driver_calls: u64,
    /// How many pages were given up in one place for use in another.
    pub remapped_pages: u64,
    /// How many steps followed a plan from their start to their end.
    pub planned_steps: u64,
}

/// Some blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// How many.
    pub count: u64,
    /// Their total size.
    pub bytes: u64,
}

/// Counts what is taken from the backend, by whichever thread takes or returns it.
#[derive(Default)]
pub(super) struct Meter {
    reserved: AtomicU64,
    peak: AtomicU64,
    calls: AtomicU64,
}

impl Meter {
    pub fn took(&self, bytes: u64) {
        self.peak.fetch_max(self.reserved.fetch_add(bytes, Relaxed) + bytes, Relaxed);
        self.calls.fetch_add(1, Relaxed);
    }

    pub fn returned(&self, bytes: u64) {
        self.reserved.fetch_sub(bytes, Relaxed);
        self.calls.fetch_add(1, Relaxed);
    }

    pub fn reserved_bytes(&self) -> u64 {
        self.reserved.load(Relaxed)
    }

    pub fn read_into(&self, stats: &mut Stats) {
        stats.reserved_bytes = self.reserved_bytes();
        stats.peak_reserved_bytes = self.peak.load(Relaxed);
        stats.driver_calls = self.calls.load(Relaxed);
    }
}
