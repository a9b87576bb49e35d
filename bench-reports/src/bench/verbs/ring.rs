//! How a buffer is divided among the requests in flight, and what it holds.

use gdrkit::Pattern;

/// Requests that share a cache line slow a NIC down.
const CACHE_LINE_BYTES: u64 = 64;
/// A buffer holds fewer slots rather than grow beyond this, which fits a small BAR1.
const ROOM_BYTES: u64 = 64 << 20;

/// The slots of one size of message. Each queue pair has `slots` of them, and uses them in turn.
#[derive(Clone, Copy, Debug)]
pub struct Ring {
    pub bytes: u64,
    pub slots: u64,
    qps: u64,
}

impl Ring {
    /// From `fewest` to `most` slots for each queue pair: as many as there is room for.
    pub fn new(bytes: u64, qps: u32, fewest: u64, most: u64) -> Self {
        let qps = u64::from(qps);
        let room = ROOM_BYTES / bytes.max(CACHE_LINE_BYTES) / qps;
        let slots = room.max(fewest).min(most);
        Self { bytes, slots, qps }
    }

    /// Where a queue pair's message number `sequence` lies.
    #[inline]
    pub fn offset(&self, qp: usize, sequence: u64) -> u64 {
        (sequence % self.slots * self.qps + qp as u64) * self.bytes.max(CACHE_LINE_BYTES)
    }

    /// How much of the buffer `messages` messages on each queue pair cover.
    pub fn used_bytes(&self, messages: u64) -> u64 {
        messages.min(self.slots) * self.qps * self.bytes.max(CACHE_LINE_BYTES)
    }

    /// What a source holds, and so what a zeroed target must hold afterwards: no zero in any message,
    /// and zeros in the padding between small ones.
    pub fn pattern(&self, seed: u64) -> Pattern {
        let mut tile =
            Pattern::seeded(seed ^ self.bytes << 20).to_vec(15 * CACHE_LINE_BYTES as usize);
        for (index, byte) in (0..).zip(&mut tile) {
            let is_padding = index % CACHE_LINE_BYTES >= self.bytes;
            *byte = if is_padding { 0 } else { *byte | 1 };
        }
        Pattern::new(&tile).expect("the tile is short enough")
    }
}
