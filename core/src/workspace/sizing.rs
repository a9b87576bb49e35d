//! How large an arena is made, and when.

use super::heap::MAX_BYTES;
use super::{Allocation, Config, Learning, Reset, Spill};

/// A learned size.
pub(super) struct Size {
    pub capacity: u64,
    /// What one cycle of a ring may take; otherwise 0.
    pub slot: u64,
}

impl Config {
    pub(super) fn ceiling(&self) -> u64 {
        if self.max_bytes == 0 { MAX_BYTES - 1 } else { self.max_bytes }
    }

    fn with_headroom(&self, bytes: u64) -> u64 {
        match self.allocation {
            Allocation::Strict => bytes,
            Allocation::Overallocate => bytes.saturating_add((bytes as f64 * self.factor) as u64),
        }
    }

    pub(super) fn initial_capacity(&self) -> u64 {
        self.with_headroom(self.initial_bytes).min(self.ceiling())
    }

    /// The size for cycles that need up to `peak` bytes. The ceiling beats the floor.
    pub(super) fn size_for(&self, peak: u64) -> Size {
        let base = peak.min(self.ceiling());
        let (base, slot) = match self.reset {
            Reset::Scope => (base, 0),
            Reset::Ring => {
                let slot = (base * 13 / 10).next_multiple_of(self.alignment_bytes);
                (slot, slot)
            }
        };
        let capacity = self.with_headroom(base).max(self.min_bytes).min(self.ceiling());
        Size { capacity, slot }
    }

    pub(super) fn learns_a_size(&self) -> bool {
        self.learning != Learning::None && self.spill != Spill::Grow
    }

    /// Whether an unsized workspace is sized once it has closed `cycles` cycles.
    pub(super) fn has_watched_enough(&self, cycles: u64) -> bool {
        match self.learning {
            Learning::None | Learning::OverTime { cycles: 0 } => false,
            Learning::FirstLoop | Learning::Plan => true,
            Learning::OverTime { cycles: wanted } => cycles >= wanted,
        }
    }

    /// How many whole laps a ring counts after `cycles` closes.
    pub(super) fn laps_after(&self, cycles: u64) -> u64 {
        let lap = match self.allocation {
            Allocation::Strict => 1,
            Allocation::Overallocate => (self.factor + 1.0) as u64,
        };
        cycles.saturating_sub(1) / lap
    }
}
