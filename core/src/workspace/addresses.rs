//! A workspace behind `malloc` and `free`, for runtimes that launch their own work on raw addresses.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use super::{Config, Result, Stats, Workspace, WorkspaceError};
use crate::Backend;
use crate::backend::Span;
use crate::memory::{Buffer, Stream};
use crate::sync::Mutex;

/// A [`Workspace`] that is always open, that any thread may call, and whose blocks go by address.
///
/// It cannot see the work on a block, so it follows the rule of PyTorch's allocator: at its free, a
/// block may be in use by all that has been enqueued on its own stream, and on the streams that were
/// [recorded](Self::record_stream) for it.
///
/// ```
/// use gdrkit::memory::Stream;
/// use gdrkit::workspace::{AddressAllocator, Config, WorkspaceError};
///
/// fn twice<B: gdrkit::Backend>(backend: &B) -> Result<(), WorkspaceError> {
///     let allocator = AddressAllocator::new(backend, "runtime", Config::default())?;
///     let stream = Stream::legacy(backend, 0)?;
///     let first = allocator.alloc(&stream, 4096)?.address();
///     allocator.free(first)?;
///     assert_eq!(allocator.alloc(&stream, 4096)?.address(), first);
///     Ok(())
/// }
/// ```
pub struct AddressAllocator<B: Backend>(Mutex<B::Host, State<B>>);

struct State<B: Backend> {
    blocks: FxHashMap<u64, Lent<B>>,
    workspace: Workspace<B>,
}

struct Lent<B: Backend> {
    buffer: Buffer<B>,
    streams: SmallVec<[Stream<B>; 1]>,
}

impl<B: Backend> Lent<B> {
    fn into_buffer(mut self) -> Buffer<B> {
        for stream in &self.streams {
            stream.note_raw_work();
            self.buffer.order_after(stream);
        }
        self.buffer
    }
}

impl<B: Backend> AddressAllocator<B> {
    /// Creates and opens a workspace.
    #[track_caller]
    pub fn new(backend: &B, name: &str, config: Config) -> Result<Self> {
        let workspace = Workspace::named(backend, name, config)?;
        workspace.open_unguarded();
        Ok(Self(Mutex::new(backend.host(), State { blocks: FxHashMap::default(), workspace })))
    }

    /// `len` bytes that work on `stream` may use from now on. No bytes have the address 0.
    #[track_caller]
    pub fn alloc(&self, stream: &Stream<B>, len: u64) -> Result<Span> {
        let mut state = self.0.lock();
        let buffer = state.workspace.alloc_on(stream, len)?;
        let span = buffer.span();
        if len > 0 {
            state
                .blocks
                .insert(span.address(), Lent { buffer, streams: smallvec![stream.clone()] });
        }
        Ok(span)
    }

    /// Declares that `stream` uses the block at `address` too, and says whether there is one.
    pub fn record_stream(&self, address: u64, stream: &Stream<B>) -> bool {
        let mut state = self.0.lock();
        let Some(Lent { streams, .. }) = state.blocks.get_mut(&address) else {
            return false;
        };
        if streams.iter().all(|known| known.id() != stream.id()) {
            streams.push(stream.clone());
        }
        true
    }

    /// Frees the block that starts at `address`, without waiting. The address 0 is ignored.
    #[track_caller]
    pub fn free(&self, address: u64) -> Result<()> {
        let state = &mut *self.0.lock();
        match state.blocks.entry(address) {
            Entry::Occupied(block) => state.workspace.free(block.remove().into_buffer()),
            Entry::Vacant(_) if address == 0 => {}
            Entry::Vacant(_) => return Err(WorkspaceError::NoSuchBlock(address)),
        }
        Ok(())
    }

    /// See [`Workspace::end_step`].
    #[track_caller]
    pub fn end_step(&self) -> Result<()> {
        self.0.lock().workspace.end_step()
    }

    /// See [`Workspace::trim`].
    #[track_caller]
    pub fn trim(&self) -> Result<()> {
        self.0.lock().workspace.trim()
    }

    /// The workspace's figures.
    #[track_caller]
    pub fn stats(&self) -> Stats {
        self.0.lock().workspace.stats()
    }
}

impl<B: Backend> Drop for State<B> {
    fn drop(&mut self) {
        let mut blocks: Vec<_> = self.blocks.drain().collect();
        blocks.sort_unstable_by_key(|(address, _)| *address);
        for (_, block) in blocks {
            self.workspace.free(block.into_buffer());
        }
    }
}
