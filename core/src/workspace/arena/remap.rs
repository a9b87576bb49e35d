//! When a free page is worth moving.
//!
//! Moving pages keeps the memory near the live bytes, but each move takes as long as thousands of
//! allocations. That suits a workload that is still finding its shape. Once the same shortage keeps
//! coming back, the pages are bought for good instead.

use rustc_hash::FxHashMap;

/// How often one shortage is met by moving. A plan needs a few steps before it takes over.
const RECURRENCES: u8 = 3;
/// A workload that never repeats may move each of its pages this often, on average.
const MOVES_PER_PAGE: u64 = 16;

#[derive(Default)]
pub(super) struct Remapping {
    /// How often a request has lacked pages, by the live bytes at the time and its size.
    shortages: FxHashMap<(u64, u64), u8>,
    /// Live bytes up to this are known territory, in which nothing moves.
    settled_bytes: u64,
    peak_live_bytes: u64,
    pub moved_pages: u64,
}

impl Remapping {
    /// Whether a request that lacks pages should get them by moving others.
    pub fn is_worthwhile(&mut self, live_bytes: u64, size: u64, mapped_pages: u64) -> bool {
        self.peak_live_bytes = self.peak_live_bytes.max(live_bytes + size);
        if self.peak_live_bytes <= self.settled_bytes
            || self.moved_pages > MOVES_PER_PAGE * mapped_pages
        {
            return false;
        }
        let count = self.shortages.entry((live_bytes, size)).or_default();
        *count += 1;
        if *count <= RECURRENCES {
            return true;
        }
        self.shortages = FxHashMap::default();
        self.settled_bytes = self.peak_live_bytes + self.peak_live_bytes / 8;
        false
    }
}
