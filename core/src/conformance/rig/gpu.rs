//! The rig's GPU half.

use std::fmt::Display;

use super::{Check, QUIET, Rig, skip};
use crate::backend::gpu::{Condition, EventKind, GpuInfo, Kernel, MemoryKind, StreamKind};
use crate::backend::{Result, Span};
use crate::{Backend, Gpu, HostExt, Pattern};

pub type Stream<B> = <<B as Backend>::Gpu as Gpu>::Stream;
type Event<B> = <<B as Backend>::Gpu as Gpu>::Event;

impl<B: Backend> Rig<'_, B> {
    pub(super) fn find_gpu(&self) -> Check<GpuInfo> {
        let devices = self.cuda.devices();
        let devices = devices.map_err(|error| skip(format_args!("no GPU: {}", error.cause())))?;
        let info = devices.get(self.gpu()).cloned();
        info.ok_or_else(|| skip(format_args!("there is no GPU {}", self.gpu())))
    }

    pub fn gpu(&self) -> usize {
        self.setup.gpu
    }

    pub fn gpu_info(&self) -> &GpuInfo {
        self.gpu.as_ref().expect("the case needs a GPU")
    }

    /// Another GPU's index.
    pub fn second_gpu(&self) -> Check<usize> {
        let other = (0..self.cuda.devices()?.len()).find(|&gpu| gpu != self.gpu());
        other.ok_or_else(|| skip("there is only one GPU"))
    }

    #[track_caller]
    pub fn device(&self, len: u64) -> Check<Span> {
        self.alloc(MemoryKind::Gpu(self.gpu()), len)
    }

    #[track_caller]
    pub fn pinned(&self, len: u64) -> Check<Span> {
        self.alloc(MemoryKind::Pinned, len)
    }

    /// A pinned word that holds 0.
    #[track_caller]
    pub fn flag(&self) -> Check<Span> {
        let flag = self.pinned(8)?;
        self.store(flag, 0);
        Ok(flag)
    }

    /// A flag to [`hold`](Self::hold) streams at. It opens when the case ends, at the latest.
    #[track_caller]
    pub fn gate(&self) -> Check<Span> {
        let gate = self.flag()?;
        self.held.borrow_mut().gates.push(gate);
        Ok(gate)
    }

    /// Holds the stream's later work until the gate opens. Allocating may wait for the GPU, so a
    /// case does all of that first.
    #[track_caller]
    pub fn hold(&self, stream: &Stream<B>, gate: Span) -> Check {
        Ok(self.wait_value(stream, gate, Condition::Equal(1), false)?)
    }

    #[track_caller]
    pub fn open(&self, gate: Span) {
        self.store(gate, 1);
    }

    /// A non-blocking stream.
    #[track_caller]
    pub fn stream(&self) -> Check<Stream<B>> {
        Ok(self.cuda.create_stream(self.gpu(), StreamKind::NonBlocking)?)
    }

    #[track_caller]
    pub fn event(&self) -> Check<Event<B>> {
        Ok(self.cuda.create_event(self.gpu(), EventKind::Ordering)?)
    }

    /// Orders `later`'s next work after `earlier`'s work so far.
    #[track_caller]
    pub fn order(&self, earlier: &Stream<B>, later: &Stream<B>) -> Check {
        let gpu = self.cuda.stream_gpu(earlier);
        let event = self.cuda.create_event(gpu, EventKind::Ordering)?;
        self.cuda.record_event(&event, earlier)?;
        Ok(self.cuda.wait_event(later, &event)?)
    }

    /// Waits for a stream, but not for ever.
    #[track_caller]
    pub fn drain(&self, stream: &Stream<B>) -> Check {
        self.wait("end of the stream's work", || Ok(self.cuda.query_stream(stream)?.then_some(())))
    }

    /// Expects a stream not to finish.
    #[track_caller]
    pub fn is_held(&self, what: impl Display, stream: &Stream<B>) -> Check {
        self.host.sleep(QUIET);
        self.confirm(format_args!("{what} waits"), !self.cuda.query_stream(stream)?);
        Ok(())
    }

    #[track_caller]
    pub fn run(&self, stream: &Stream<B>, kernel: Kernel) -> Result<()> {
        // SAFETY: see the module's comment.
        unsafe { self.cuda.run(stream, &kernel) }
    }

    /// Keeps a stream busy for long enough that the CPU overtakes it.
    #[track_caller]
    pub fn delay(&self, stream: &Stream<B>) -> Result<()> {
        self.run(stream, Kernel::Busy(QUIET))
    }

    /// Launches a kernel that writes the pattern of `seed`.
    #[track_caller]
    pub fn produce(&self, stream: &Stream<B>, target: Span, seed: u64) -> Result<()> {
        let pattern = Pattern::seeded(seed);
        self.run(stream, Kernel::Fill { target, pattern })
    }

    /// Launches a kernel that copies.
    #[track_caller]
    pub fn consume(&self, stream: &Stream<B>, target: Span, source: Span) -> Result<()> {
        let target = target.slice(0, source.len).ptr;
        self.run(stream, Kernel::Copy { target, source })
    }

    #[track_caller]
    pub fn copy_async(&self, stream: &Stream<B>, target: Span, source: Span) -> Result<()> {
        // SAFETY: see the module's comment; the slice checks the length.
        unsafe { self.cuda.copy_async(stream, target.slice(0, source.len).ptr, source) }
    }

    #[track_caller]
    pub fn copy(&self, target: Span, source: Span) -> Result<()> {
        // SAFETY: see the module's comment; the slice checks the length.
        unsafe { self.cuda.copy(target.slice(0, source.len).ptr, source) }
    }

    #[track_caller]
    pub fn memset(&self, target: Span, value: u8) -> Result<()> {
        // SAFETY: see the module's comment.
        unsafe { self.cuda.memset(target, value) }
    }

    #[track_caller]
    pub fn wait_value(
        &self,
        stream: &Stream<B>,
        flag: Span,
        condition: Condition,
        flush: bool,
    ) -> Result<()> {
        // SAFETY: see the module's comment.
        unsafe { self.cuda.wait_value(stream, flag.ptr, condition, flush) }
    }

    #[track_caller]
    pub fn write_value(&self, stream: &Stream<B>, flag: Span, value: u64) -> Result<()> {
        // SAFETY: see the module's comment.
        unsafe { self.cuda.write_value(stream, flag.ptr, value) }
    }

    /// The bytes of GPU memory, after a stream's work.
    #[track_caller]
    pub fn fetch(&self, stream: &Stream<B>, span: Span) -> Check<Vec<u8>> {
        self.drain(stream)?;
        let mut bytes = vec![0; span.len as usize];
        // SAFETY: see the module's comment.
        unsafe { self.cuda.download(&mut bytes, span.ptr)? };
        Ok(bytes)
    }

    /// Expects GPU memory to hold the pattern of `seed` after a stream's work.
    #[track_caller]
    pub fn gpu_holds(&self, what: &str, stream: &Stream<B>, span: Span, seed: u64) -> Check {
        let wrong = Pattern::seeded(seed).mismatches(&self.fetch(stream, span)?, 1);
        self.expect(format_args!("wrong bytes in {what}"), wrong, 0);
        Ok(())
    }
}
