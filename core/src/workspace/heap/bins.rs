//! Size classes, and which of them hold a hole.

use super::{NONE, NodeId};

/// Each power of two has this many classes, as a shift: holes in a class differ by under 2%.
const STEP_BITS: u32 = 6;
/// Sizes stay below this.
pub(crate) const MAX_BYTES: u64 = 1 << 48;
/// More than are needed, so that an index is kept in bounds by a mask.
const WORDS: usize = 64;
const CLASSES: usize = WORDS << STEP_BITS;

#[inline(always)]
pub(crate) const fn class_of(size: u64) -> usize {
    let shift = (size | 1 << STEP_BITS).ilog2() - STEP_BITS;
    (((shift as u64) << STEP_BITS) + (size >> shift)) as usize % CLASSES
}

/// The first hole of each class, under two levels of bits that say which classes have one.
pub(super) struct Bins {
    summary: u64,
    words: [u64; WORDS],
    heads: [NodeId; CLASSES],
}

impl Bins {
    pub fn new() -> Self {
        Self { summary: 0, words: [0; WORDS], heads: [NONE; CLASSES] }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.summary == 0
    }

    #[inline(always)]
    pub fn head(&self, class: usize) -> NodeId {
        self.heads[class]
    }

    /// Makes `node` the first of its class, and returns the one that was.
    #[inline(always)]
    pub fn push(&mut self, class: usize, node: NodeId) -> NodeId {
        let next = std::mem::replace(&mut self.heads[class], node);
        self.words[class / 64] |= 1 << (class % 64);
        self.summary |= 1 << (class / 64);
        next
    }

    /// Replaces the first hole of a class with the one after it.
    #[inline(always)]
    pub fn pop(&mut self, class: usize, next: NodeId) {
        let class = class % CLASSES;
        self.heads[class] = next;
        let word = &mut self.words[class / 64];
        *word &= !(u64::from(next == NONE) << (class % 64));
        self.summary &= !(u64::from(*word == 0) << (class / 64));
    }

    /// The next class above `class` that has a hole.
    #[inline(always)]
    pub fn above(&self, class: usize) -> Option<usize> {
        let (word, bit) = (class / 64, class % 64);
        let near = self.words[word] & (!1 << bit);
        if near != 0 {
            return Some(word * 64 + near.trailing_zeros() as usize);
        }
        let far = self.summary & (!1 << word);
        (far != 0).then(|| {
            let word = far.trailing_zeros() as usize;
            word * 64 + self.words[word].trailing_zeros() as usize
        })
    }
}
