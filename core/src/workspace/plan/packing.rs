//! Giving offsets to blocks whose lifetimes are known, so that they touch few pages.
//!
//! The best answer is NP-hard, so several are tried within a fixed amount of work. Each puts the
//! largest blocks in place one by one, in some order, and replays the rest through a heap in the
//! room that is left. The same problem always gets the same answer.

use std::cmp::Reverse;
use std::ops::Range;

use super::merge;
use crate::workspace::heap::{Heap, IDLE, MAX_BYTES, Pending};

/// The most blocks that are placed one by one, which takes quadratic time.
const MOST_SEARCHED: usize = 4096;
/// The most gaps between fixed blocks that those are tried in.
const MOST_GAPS: usize = 1024;
/// The work of all tries together, in comparisons of two blocks.
const BUDGET: usize = 100_000_000;
/// What replaying one block costs in that unit.
const REPLAY_COST: usize = 150;
const MOST_TRIES: usize = 64;

/// A block to place.
#[derive(Clone, Debug)]
pub(super) struct Item {
    pub size: u64,
    pub times: Range<u32>,
}

/// A block that has its place.
#[derive(Clone, Debug)]
pub(super) struct Placed {
    pub bytes: Range<u64>,
    pub times: Range<u32>,
}

#[derive(Debug, Default)]
pub(super) struct Problem {
    /// In the order of their starts.
    pub items: Vec<Item>,
    pub placed: Vec<Placed>,
    /// What is taken at all times, in rising order.
    pub fixed: Vec<Range<u64>>,
    pub page_bytes: u64,
}

pub(super) struct Packing {
    /// One for each item.
    pub offsets: Vec<u64>,
    /// The runs of pages that hold anything.
    pub pages: Vec<Range<u64>>,
    pub end: u64,
}

impl Packing {
    pub fn page_count(&self) -> u64 {
        self.pages.iter().map(|run| run.end - run.start).sum()
    }
}

/// One try.
struct Strategy {
    order: Vec<usize>,
    /// Blocks of this size and more stay out of the gaps between fixed blocks. A gap that is left
    /// alone costs no pages, and one that is used at the wrong times costs them all.
    gap_limit: u64,
}

impl Problem {
    pub fn solve(&self) -> Packing {
        let mut by_end: Vec<usize> = (0..self.items.len()).collect();
        by_end.sort_by_key(|&index| self.items[index].times.end);
        let mut largest = by_end.clone();
        largest.sort_by_key(|&index| (Reverse(self.items[index].size), index));
        largest.truncate(MOST_SEARCHED);
        let obstacles = self.obstacles();
        let cost = largest.len() * (largest.len() / 2 + obstacles.len())
            + REPLAY_COST * (self.items.len() + self.fixed.len());
        let (peak_time, peak_bytes) = self.peak(&by_end);
        let least = peak_bytes.div_ceil(self.page_bytes);

        let mut best = self.complete(vec![None; self.items.len()], &by_end);
        for attempt in 0..(BUDGET / cost.max(1)).clamp(1, MOST_TRIES) {
            if best.page_count() <= least + least / 200 {
                break;
            }
            let strategy = self.strategy(attempt as u64, &largest, peak_time);
            let packing = self.complete(self.search(&strategy, obstacles.clone()), &by_end);
            if packing.page_count() < best.page_count() {
                best = packing;
            }
        }
        best
    }

    /// The time at which the most bytes are live, and at least how many those are.
    fn peak(&self, by_end: &[usize]) -> (u32, u64) {
        let mut live: u64 = self.fixed.iter().map(|bytes| bytes.end - bytes.start).sum();
        let (mut peak, mut ended) =
            ((0, live), by_end.iter().map(|&index| &self.items[index]).peekable());
        for item in &self.items {
            while let Some(old) = ended.next_if(|old| old.times.end <= item.times.start) {
                live -= old.size;
            }
            live += item.size;
            if live > peak.1 {
                peak = (item.times.start, live);
            }
        }
        peak
    }

    /// What is in the way from the start, by offset. Small gaps are closed if there are many.
    fn obstacles(&self) -> Vec<Placed> {
        let mut gaps: Vec<u64> =
            self.fixed.windows(2).map(|pair| pair[1].start - pair[0].end).collect();
        gaps.sort_unstable_by_key(|&gap| Reverse(gap));
        let closed = gaps.get(MOST_GAPS).copied().unwrap_or(0);
        let widened = merge(self.fixed.iter().map(|bytes| bytes.start..bytes.end + closed));
        let fixed = widened
            .into_iter()
            .map(|bytes| Placed { bytes: bytes.start..bytes.end - closed, times: 0..u32::MAX });
        let mut obstacles: Vec<Placed> = fixed.chain(self.placed.iter().cloned()).collect();
        obstacles.sort_by_key(|placed| placed.bytes.start);
        obstacles
    }

    fn strategy(&self, attempt: u64, largest: &[usize], peak_time: u32) -> Strategy {
        let mut order = largest.to_vec();
        // Later tries shake the first ones' orders, each size by a factor of its own.
        let shaken = |size: u64| match attempt / 8 {
            0 => size as f64,
            _ => {
                size as f64
                    * (1.0
                        + (xxhash_rust::xxh3::xxh3_64_with_seed(&size.to_le_bytes(), attempt)
                            % 1024) as f64
                            / 256.0)
            }
        };
        order.sort_by_cached_key(|&index| {
            let Item { size, times } = &self.items[index];
            let (size, length) = (shaken(*size), f64::from(times.end - times.start));
            let at_peak = times.contains(&peak_time);
            let key = match attempt % 4 {
                0 => (false, size, length),
                1 => (at_peak, if at_peak { length } else { size }, size),
                2 => (false, size * length, size),
                _ => (at_peak, size, length),
            };
            // Positive floats are in the order of their bits.
            Reverse((key.0, key.1.to_bits(), key.2.to_bits()))
        });
        let gap_limit =
            if attempt % 8 < 4 { u64::MAX } else { self.page_bytes << (attempt / 8 % 4) };
        Strategy { order, gap_limit }
    }

    /// Puts each block of the order at the lowest offset that is free throughout its life.
    fn search(&self, strategy: &Strategy, mut placed: Vec<Placed>) -> Vec<Option<u64>> {
        let above_gaps = placed.iter().map(|other| other.bytes.end).max().unwrap_or(0);
        let mut offsets = vec![None; self.items.len()];
        for &index in &strategy.order {
            let Item { size, times } = self.items[index].clone();
            let mut offset = if size < strategy.gap_limit { 0 } else { above_gaps };
            for other in &placed {
                if other.bytes.start >= offset + size {
                    break;
                } else if other.times.start < times.end && times.start < other.times.end {
                    offset = offset.max(other.bytes.end);
                }
            }
            let at = placed.partition_point(|other| other.bytes.start < offset);
            placed.insert(at, Placed { bytes: offset..offset + size, times });
            offsets[index] = Some(offset);
        }
        offsets
    }

    /// Places the remaining items by best fit, where nothing else ever is.
    fn complete(&self, mut offsets: Vec<Option<u64>>, by_end: &[usize]) -> Packing {
        let mut heap = Heap::new(MAX_BYTES - 1);
        for bytes in self.covered(&offsets) {
            let spot = heap
                .next_fit(bytes.start, bytes.end - bytes.start, IDLE)
                .expect("it is above the others");
            heap.take(spot, bytes.end - bytes.start);
        }
        let mut nodes = vec![None; self.items.len()];
        let mut ended = by_end.iter().peekable();
        for (index, item) in self.items.iter().enumerate() {
            while let Some(&old) =
                ended.next_if(|&&old| self.items[old].times.end <= item.times.start)
            {
                nodes[old].into_iter().for_each(|node| heap.free(node, Pending::default()));
            }
            if offsets[index].is_none() {
                let spot = heap.find(item.size, IDLE).expect("the step has fitted a smaller heap");
                (nodes[index], offsets[index]) =
                    (Some(heap.take(spot, item.size).0), Some(spot.offset));
            }
        }
        let covered = self.covered(&offsets);
        let pages = covered
            .iter()
            .map(|bytes| bytes.start / self.page_bytes..bytes.end.div_ceil(self.page_bytes));
        Packing {
            pages: merge(pages),
            end: covered.last().map_or(0, |bytes| bytes.end),
            offsets: offsets.into_iter().flatten().collect(),
        }
    }

    /// The bytes that are taken at any time.
    fn covered(&self, offsets: &[Option<u64>]) -> Vec<Range<u64>> {
        let items = offsets
            .iter()
            .zip(&self.items)
            .filter_map(|(offset, item)| offset.map(|at| at..at + item.size));
        let others = self.placed.iter().map(|placed| &placed.bytes).chain(&self.fixed);
        let mut ranges: Vec<Range<u64>> = items.chain(others.cloned()).collect();
        ranges.sort_unstable_by_key(|bytes| bytes.start);
        merge(ranges)
    }
}
