//! What is true when a copy or a memset returns (S8, G6).

use std::cell::Cell;
use std::rc::Rc;

use gdrkit::Pattern;
use gdrkit::backend::gpu::{Kernel, MemoryKind};
use gdrkit::backend::{CudaCode, Result, Span};

use super::execute::{End, Work};
use crate::checker::Role;
use crate::memory::Data;
use crate::world::{Caller, Guard, World, transfer_time};

/// One end of a copy, as the call sees it.
pub(super) struct Side {
    end: End,
    kind: MemoryKind,
    sync_memops: bool,
}

impl Side {
    /// A slice of the caller's.
    pub fn slice(bytes: Rc<Cell<Data>>) -> Self {
        Self { end: End::Staged(bytes), kind: MemoryKind::Host, sync_memops: false }
    }

    fn gpu(&self) -> Option<usize> {
        match self.kind {
            MemoryKind::Gpu(gpu) => Some(gpu),
            MemoryKind::Host | MemoryKind::Pinned => None,
        }
    }
}

impl Caller {
    pub(super) fn side(&self, world: &mut World, span: Span) -> Result<Side> {
        let process = &world.processes[self.process as usize];
        if let Some(pieces) = process.space.resolve(span).filter(|pieces| !pieces.is_empty()) {
            return Ok(Side {
                end: End::Memory(span),
                kind: process.gpus.kind_of(&pieces[0].mapping, span),
                sync_memops: pieces[0].mapping.sync_memops.get(),
            });
        }
        if let Some(party) = world.cpu_party() {
            world.report_unmapped(self.process, &party, span);
        }
        Err(self
            .error(world, CudaCode::INVALID_VALUE)
            .with_detail(format!("{span:?} is not allocated")))
    }

    /// A copy in `stream`, or without one a plain copy.
    pub(super) fn copy<'a>(
        &'a self,
        mut world: Guard<'a>,
        stream: Option<usize>,
        (mut from, to): (Side, Side),
        len: u64,
    ) -> Result<()> {
        let own_gpu = world.processes[self.process as usize].gpu;
        let gpu = to.gpu().or(from.gpu());
        let is_complete_on_return = gpu.is_none()
            || stream.is_none()
                && (to.gpu().is_none()
                    || from.kind == MemoryKind::Pinned
                    || from.sync_memops
                    || to.sync_memops);
        if let (MemoryKind::Host, Some(_)) = (from.kind, to.gpu()) {
            world.cursor += transfer_time(len, world.cluster.host().memory_bytes_per_s);
            if let End::Memory(span) = from.end {
                from.end = End::Staged(Rc::new(world.cpu_load(self.process, span).into()));
            }
        }
        let model = world.cluster.gpu();
        let delay =
            if from.gpu().and(to.gpu()).is_some() { model.d2d_start } else { model.copy_start };
        let role = if stream.is_some() { Role::Copy } else { Role::PlainCopy };
        let (timing, what) = ((delay, model.stream_memop), world.call);
        let id =
            stream.unwrap_or_else(|| world.legacy_stream(self.process, gpu.unwrap_or(own_gpu)));
        world.enqueue(id, Work::Copy { from: from.end, to: to.end, len, role }, what, timing);
        match stream.is_none() || is_complete_on_return {
            true => self.after_plain_call(world, id, is_complete_on_return),
            false => Ok(()),
        }
    }

    pub(super) fn memset<'a>(
        &'a self,
        mut world: Guard<'a>,
        target: Span,
        value: u8,
    ) -> Result<()> {
        let side = self.side(&mut world, target)?;
        if side.kind == MemoryKind::Host {
            return Err(self
                .error(&world, CudaCode::INVALID_VALUE)
                .with_detail("the memory is pageable"));
        }
        let gpu = side.gpu().unwrap_or(world.processes[self.process as usize].gpu);
        let (id, model) = (world.legacy_stream(self.process, gpu), world.cluster.gpu());
        let (fill, timing) = (
            Kernel::Fill { target, pattern: Pattern::byte(value) },
            (model.kernel_start, model.stream_memop),
        );
        world.enqueue(id, Work::Kernel(fill, Role::PlainCopy), "memset", timing);
        self.after_plain_call(world, id, side.kind == MemoryKind::Pinned || side.sync_memops)
    }

    fn after_plain_call<'a>(
        &'a self,
        mut world: Guard<'a>,
        stream: usize,
        is_complete_on_return: bool,
    ) -> Result<()> {
        let (marker, gpu) = (world.marker(stream), world.gpus.streams[stream].gpu);
        match is_complete_on_return {
            true => drop(self.synchronize(world, &[marker])?),
            false => world.context(self.process, gpu).last_plain_copy = Some(marker),
        }
        Ok(())
    }
}
