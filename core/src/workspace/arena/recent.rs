//! Blocks that were just freed, and are kept whole for the next request of the same size.
//!
//! That request then costs no search, split or merge. The heap gets them back before it is found
//! short of anything. Such blocks scatter, so none are kept while the arena is still finding its size.

use crate::Backend;
use crate::workspace::heap::class_of;
use crate::workspace::lease::Slot;

/// Larger blocks go straight back to the heap, where holes of their size matter.
pub(super) const MOST_BYTES: u64 = 128 << 10;
/// How many frees must pass without a shortage of pages before blocks are kept.
const CALM_FREES: u32 = 2048;
const CLASSES: usize = class_of(MOST_BYTES) + 1;

pub(super) struct Recent<B: Backend> {
    stacks: Box<[Stack<B>; CLASSES]>,
    /// The stacks that have a size.
    in_use: Vec<usize>,
    frees_to_wait: u32,
}

/// Blocks of one size, which is the first of its class to be freed; or 0.
struct Stack<B: Backend> {
    size: u64,
    slots: Vec<Slot<B>>,
}

impl<B: Backend> Recent<B> {
    pub fn new() -> Self {
        let stacks = Box::new(std::array::from_fn(|_| Stack { size: 0, slots: Vec::new() }));
        Self { stacks, in_use: Vec::new(), frees_to_wait: 0 }
    }

    pub fn note_shortage(&mut self) {
        self.frees_to_wait = CALM_FREES;
    }

    /// Keeps a block of `size` bytes, or hands it back.
    #[inline(always)]
    pub fn keep(&mut self, size: u64, slot: Slot<B>) -> Option<Slot<B>> {
        let class = class_of(size);
        let Some(stack) = self.stacks.get_mut(class) else {
            return Some(slot);
        };
        if stack.size != size {
            if stack.size != 0 || self.frees_to_wait > 0 {
                self.frees_to_wait = self.frees_to_wait.saturating_sub(1);
                return Some(slot);
            }
            stack.size = size;
            self.in_use.push(class);
        }
        stack.slots.push(slot);
        None
    }

    /// The last block of `size` bytes that was kept, if it `will_do`.
    #[inline(always)]
    pub fn take(
        &mut self,
        size: u64,
        will_do: impl FnOnce(&mut Slot<B>) -> bool,
    ) -> Option<Slot<B>> {
        let stack = self.stacks.get_mut(class_of(size)).filter(|stack| stack.size == size)?;
        stack.slots.pop_if(will_do)
    }

    /// Any block, until none is left.
    pub fn take_any(&mut self) -> Option<Slot<B>> {
        loop {
            let stack = &mut self.stacks[*self.in_use.last()?];
            if let Some(slot) = stack.slots.pop() {
                return Some(slot);
            }
            stack.size = 0;
            self.in_use.pop();
        }
    }
}
