//! Buffers of real bytes. Large ones are recycled, since fresh pages cost more than filling them.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};

const RECYCLED_FROM_BYTES: usize = 32 << 10;
const SPARE_BYTES: usize = 256 << 20;
const SPARE_COUNT: usize = 32;

thread_local! {
    static SPARES: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

pub(crate) struct Chunk(Vec<u8>);

impl Chunk {
    /// `len` arbitrary bytes, all of which the caller overwrites.
    pub fn new(len: usize) -> Self {
        let recycled = (len >= RECYCLED_FROM_BYTES).then(|| {
            SPARES.with_borrow_mut(|spares| {
                Some(spares.remove(spares.iter().rposition(|spare| spare.len() == len)?))
            })
        });
        Self(recycled.flatten().unwrap_or_else(|| vec![0; len]))
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        if self.0.len() < RECYCLED_FROM_BYTES {
            return;
        }
        // The spares are gone while the OS thread ends, and then there is nothing to keep.
        let _ = SPARES.try_with(|spares| {
            let spares = &mut *spares.borrow_mut();
            spares.push(std::mem::take(&mut self.0));
            while spares.len() > SPARE_COUNT
                || spares.iter().map(Vec::len).sum::<usize>() > SPARE_BYTES
            {
                spares.remove(0);
            }
        });
    }
}

impl Deref for Chunk {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Chunk {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}
