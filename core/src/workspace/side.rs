//! The arenas and spills of one kind of memory. A mirrored workspace has two such sides.

use std::sync::Arc;

use super::Config;
use super::arena::{Arena, Effort, Pages, Want};
use super::backing::Backing;
use super::lease::{Home, Shared, Slot};
use super::ring::Ring;
use super::spills::Spills;
use crate::Backend;
use crate::memory::{Grant, MemoryError, MemoryKind};

type Result<T> = std::result::Result<T, MemoryError>;

/// The smallest chunk by which memory without pages grows.
const LEAST_CHUNK_BYTES: u64 = 2 << 20;

pub(super) struct Side<B: Backend> {
    /// The arena that is tried first.
    pub arena: Option<Arena<B>>,
    /// The others, if it grows by chunks.
    chunks: Vec<Arena<B>>,
    pub kind: MemoryKind,
    pub spills: Spills<B>,
    pub ring: Ring,
}

impl<B: Backend> Side<B> {
    pub fn new(kind: MemoryKind) -> Self {
        Self { arena: None, chunks: Vec::new(), kind, spills: Spills::new(), ring: Ring::default() }
    }

    pub fn arenas(&self) -> impl Iterator<Item = &Arena<B>> {
        self.arena.iter().chain(&self.chunks)
    }

    pub fn arenas_mut(&mut self) -> impl Iterator<Item = &mut Arena<B>> {
        self.arena.iter_mut().chain(&mut self.chunks)
    }

    pub fn capacity(&self) -> u64 {
        self.arenas().map(Arena::capacity).sum()
    }

    /// Sets up a growing side, and says whether there was memory for its first bytes.
    #[track_caller]
    pub fn start_growing(&mut self, shared: &Arc<Shared<B>>, config: &Config) -> Result<bool> {
        let bytes = config.initial_capacity();
        if let MemoryKind::Gpu(gpu) = self.kind
            && let Some(pages) = Pages::reserve(shared, gpu, config)?
        {
            let home = Home::on(shared, self.kind, Backing::Paged(pages));
            return self.arena.insert(Arena::new(home, config)).commit(bytes);
        }
        Ok(bytes == 0 || self.add_arena(shared, config, bytes)?)
    }

    /// Makes a new arena the first, and says whether there was memory for it.
    #[track_caller]
    pub fn add_arena(
        &mut self,
        shared: &Arc<Shared<B>>,
        config: &Config,
        capacity: u64,
    ) -> Result<bool> {
        let Some(home) = Home::allocate(shared, self.kind, capacity, config.alignment_bytes)?
        else {
            return Ok(false);
        };
        self.chunks.extend(self.arena.replace(Arena::new(home, config)));
        Ok(true)
    }

    /// Serves a request from whichever arena has room, which is tried first from then on.
    #[track_caller]
    pub fn alloc(
        &mut self,
        shared: &Shared<B>,
        want: &Want<'_, B>,
        config: &Config,
        live_bytes: u64,
        effort: Effort,
    ) -> Result<Option<Grant<B>>> {
        let Some(first) = &mut self.arena else {
            return Ok(None);
        };
        if let Some(grant) = first.alloc(shared, want) {
            return Ok(Some(grant));
        }
        let mut grant = first.alloc_slowly(shared, want, config, live_bytes, effort)?;
        for chunk in &mut self.chunks {
            if grant.is_some() {
                break;
            }
            grant = chunk.alloc_slowly(shared, want, config, live_bytes, effort)?;
            if grant.is_some() {
                std::mem::swap(first, chunk);
            }
        }
        Ok(grant)
    }

    /// Serves a request from a new chunk, unless the side grows by pages. Chunks get larger as the
    /// side does, so there are few.
    #[track_caller]
    pub fn alloc_in_new_chunk(
        &mut self,
        shared: &Arc<Shared<B>>,
        want: &Want<'_, B>,
        config: &Config,
        effort: Effort,
    ) -> Result<Option<Grant<B>>> {
        if self.arena.as_ref().is_some_and(Arena::is_paged) {
            return Ok(None);
        }
        // An empty chunk has just proved too small, and the new one takes over its bytes.
        let before = self.capacity();
        self.drop_empty_chunks(0);
        let generous = match effort {
            Effort::Usual => (before / 8).max(before - self.capacity()).max(LEAST_CHUNK_BYTES),
            Effort::Utmost => 0,
        };
        let bytes = want.size.max(generous).min(config.ceiling().saturating_sub(self.capacity()));
        if bytes < want.size || !self.add_arena(shared, config, bytes)? {
            return Ok(None);
        }
        Ok(self.arena.as_mut().and_then(|arena| arena.alloc(shared, want)))
    }

    /// Gives back what a growing side does not use, down to `floor_bytes`.
    #[track_caller]
    pub fn trim(&mut self, floor_bytes: u64) -> Result<()> {
        match &mut self.arena {
            Some(arena) if arena.is_paged() => return arena.trim(floor_bytes),
            _ => self.drop_empty_chunks(floor_bytes),
        }
        Ok(())
    }

    fn drop_empty_chunks(&mut self, floor_bytes: u64) {
        let mut surplus = self.capacity().saturating_sub(floor_bytes);
        self.chunks.extend(self.arena.take());
        self.chunks.retain(|chunk| {
            let goes = chunk.top() == 0 && chunk.capacity() <= surplus;
            surplus -= if goes { chunk.capacity() } else { 0 };
            !goes
        });
        self.arena = self.chunks.pop();
    }

    #[track_caller]
    pub fn free(&mut self, shared: &Shared<B>, slot: Slot<B>, size: u64) {
        if slot.lease().home.is_spill {
            return self.spills.free(slot);
        }
        match self.arenas_mut().find(|arena| arena.owns(&slot)) {
            Some(arena) => arena.free(shared, slot, size),
            // A larger arena has replaced its own.
            None => slot.retire(),
        }
    }

    /// The room that the requests since the last call needed.
    pub fn take_footprint(&mut self) -> u64 {
        let in_arenas: u64 = self.arenas_mut().map(|arena| std::mem::take(&mut arena.reach)).sum();
        in_arenas + std::mem::take(&mut self.spills.reach)
    }
}
