//! A buffer on its way out of an allocator.

use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use super::{Block, Buffer, Fence};
use crate::Backend;

/// The only handle to a new block. It is a quarter of a [`Buffer`], which takes longer to move
/// through a few calls than to allocate. Dropping it leaks the block.
#[must_use]
pub(crate) struct Grant<B: Backend> {
    block: NonNull<Block<B>>,
    /// Work on the memory's last life, which every access has to follow.
    after: Option<Fence<B>>,
}

impl<B: Backend> Grant<B> {
    /// # Safety
    /// The block counts one handle, which this becomes.
    #[inline(always)]
    pub(crate) unsafe fn new(block: NonNull<Block<B>>, after: Option<Fence<B>>) -> Self {
        Self { block, after }
    }

    /// [`Buffer::new`].
    #[track_caller]
    pub(crate) fn allocate(backend: &B, kind: super::MemoryKind, len: u64) -> super::Result<Self> {
        let buffer = ManuallyDrop::new(Buffer::new(backend, kind, len)?);
        // SAFETY: the new buffer was the only handle, has no work, and is forgotten.
        Ok(unsafe { Self::new(buffer.block_ptr(), None) })
    }

    #[inline(always)]
    pub(crate) fn block(&self) -> &Block<B> {
        // SAFETY: this handle keeps the block.
        unsafe { self.block.as_ref() }
    }

    #[inline(always)]
    pub(crate) fn into_buffer(self) -> Buffer<B> {
        let span = self.block().span;
        // SAFETY: this was the only handle.
        unsafe { Buffer::from_block(self.block, span, super::Uses::written_at(self.after)) }
    }
}
