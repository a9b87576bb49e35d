//! Safe work on buffers, in a stream's order.

use std::fmt;
use std::sync::Arc;

use super::timeline::RawStream;
use super::{Buffer, Fence, Intent, MemoryError, MemoryKind, Result, Timeline};
use crate::backend::gpu::{Condition, Kernel, Step, StreamKind, UserKernel};
use crate::backend::{Ptr, Span};
use crate::{Backend, Gpu, Pattern, Reduction};

/// A queue of work on one GPU. Clones are the same stream.
///
/// Each operation returns at once. It first makes the stream wait for other streams' work on its
/// buffers, so the caller needs no events.
pub struct Stream<B: Backend>(Arc<Handle<B>>);

struct Handle<B: Backend> {
    timeline: Arc<Timeline<B>>,
    /// Whether others enqueue work without saying so.
    wrapped: bool,
}

impl<B: Backend> Drop for Handle<B> {
    fn drop(&mut self) {
        self.timeline.close();
    }
}

/// Tells apart the streams that are alive. It has no order, which would differ from run to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamId(usize);

impl<B: Backend> Stream<B> {
    /// A new stream, which does not wait for the legacy default stream.
    #[track_caller]
    pub fn new(backend: &B, gpu: usize) -> Result<Self> {
        let raw = backend.gpu().create_stream(gpu, StreamKind::NonBlocking)?;
        Ok(Self::with(backend, raw, false))
    }

    /// Wraps a stream that other code uses too. gdrkit cannot count that code's work, so it never
    /// takes this stream for idle without asking the driver.
    pub fn wrap(backend: &B, raw: RawStream<B>) -> Self {
        Self::with(backend, raw, true)
    }

    /// [`wrap`](Self::wrap) of a GPU's legacy default stream.
    #[track_caller]
    pub fn legacy(backend: &B, gpu: usize) -> Result<Self> {
        Ok(Self::wrap(backend, backend.gpu().default_stream(gpu)?))
    }

    fn with(backend: &B, raw: RawStream<B>, wrapped: bool) -> Self {
        let timeline = Arc::new(Timeline::new(backend, raw));
        Self(Arc::new(Handle { timeline, wrapped }))
    }

    #[inline]
    pub(crate) fn timeline(&self) -> &Arc<Timeline<B>> {
        &self.0.timeline
    }

    /// A ticket that covers everything in the stream.
    #[inline]
    pub(crate) fn last_ticket(&self) -> u64 {
        if self.0.wrapped { self.timeline().count() } else { self.timeline().submitted() }
    }

    /// What its clones share.
    #[inline]
    pub fn id(&self) -> StreamId {
        StreamId(Arc::as_ptr(self.timeline()).addr())
    }

    /// The GPU that runs it.
    #[inline]
    pub fn gpu(&self) -> usize {
        self.timeline().gpu
    }

    /// The backend that it belongs to.
    #[inline]
    pub fn backend(&self) -> &B {
        &self.timeline().backend
    }

    /// How many submissions it has counted.
    #[inline]
    pub fn submissions(&self) -> u64 {
        self.timeline().submitted()
    }

    /// The stream, for the raw layer. After enqueuing work on it, call
    /// [`note_raw_work`](Self::note_raw_work) or [`Buffer::record_use`].
    #[inline]
    pub fn raw(&self) -> &RawStream<B> {
        &self.timeline().raw
    }

    /// Declares that work has been enqueued on [`raw`](Self::raw), so that fences cover it.
    #[inline]
    pub fn note_raw_work(&self) {
        self.timeline().count();
    }

    /// The point after all that the stream holds now. It is `None`, and costs no driver call, if
    /// nothing has been submitted since the stream was last seen idle.
    #[inline]
    #[track_caller]
    pub fn fence(&self) -> Result<Option<Fence<B>>> {
        let (timeline, ticket) = (self.timeline(), self.last_ticket());
        if timeline.has_passed(ticket) {
            return Ok(None);
        }
        timeline.seal(ticket)?;
        Ok(Some(Fence { timeline: Arc::clone(timeline), ticket }))
    }

    /// Holds this stream's later work until another stream has reached `fence`.
    #[track_caller]
    pub fn wait_fence(&self, fence: &Fence<B>) -> Result<()> {
        fence.timeline.hold(self.timeline(), fence.ticket)?;
        self.note_raw_work();
        Ok(())
    }

    /// Holds this stream's later work until it may access `buffer`, for raw work that follows.
    #[track_caller]
    pub fn wait_buffer(&self, buffer: &Buffer<B>, intent: Intent) -> Result<()> {
        for (timeline, ticket) in buffer.uses().before(intent) {
            timeline.hold(self.timeline(), ticket)?;
        }
        Ok(())
    }

    /// [`Gpu::wait_value`]. Whoever waits for the stream's earlier work is not held up with it.
    ///
    /// # Safety
    /// As for [`Gpu::wait_value`].
    #[track_caller]
    pub unsafe fn wait_value(&self, flag: Ptr, condition: Condition, flush: bool) -> Result<()> {
        self.timeline().seal(self.submissions())?;
        // SAFETY: passed on to the caller.
        unsafe { self.backend().gpu().wait_value(self.raw(), flag, condition, flush) }?;
        self.note_raw_work();
        Ok(())
    }

    /// Blocks until all the stream's work has finished, and releases the memory that waited for it.
    #[track_caller]
    pub fn synchronize(&self) -> Result<()> {
        Ok(self.timeline().synchronize()?)
    }

    /// Writes a pattern over GPU or pinned memory.
    #[track_caller]
    pub fn fill(&self, target: &mut Buffer<B>, pattern: &Pattern) -> Result<()> {
        let kernel = Kernel::Fill { target: target.span(), pattern: pattern.clone() };
        self.run(&kernel, &[], target)
    }

    /// Copies between equally long buffers of any kinds. With pageable memory the driver may block.
    #[track_caller]
    pub fn copy(&self, target: &mut Buffer<B>, source: &Buffer<B>) -> Result<()> {
        target.check_same_len(source)?;
        let to = target.span().ptr;
        self.prepare(&[source], &mut [target])?;
        if !source.is_empty() {
            // SAFETY: the stream is ordered after all other work on both, which `record` extends.
            unsafe { self.backend().gpu().copy_async(self.raw(), to, source.span()) }?;
            self.record(&[source], &mut [target]);
        }
        Ok(())
    }

    /// `target = op(target, right)`, on equally long GPU or pinned buffers.
    #[track_caller]
    pub fn reduce(
        &self,
        target: &mut Buffer<B>,
        right: &Buffer<B>,
        reduction: Reduction,
    ) -> Result<()> {
        let left = target.span().ptr;
        self.reduce_operands(target, left, &[right], reduction)
    }

    /// `target = op(left, right)`, on equally long GPU or pinned buffers.
    #[track_caller]
    pub fn reduce_into(
        &self,
        target: &mut Buffer<B>,
        left: &Buffer<B>,
        right: &Buffer<B>,
        reduction: Reduction,
    ) -> Result<()> {
        self.reduce_operands(target, left.span().ptr, &[right, left], reduction)
    }

    /// `sources` starts with the right operand.
    #[track_caller]
    fn reduce_operands(
        &self,
        target: &mut Buffer<B>,
        left: Ptr,
        sources: &[&Buffer<B>],
        reduction: Reduction,
    ) -> Result<()> {
        target.check_elements(reduction)?;
        for source in sources {
            target.check_same_len(source)?;
            source.check_elements(reduction)?;
        }
        let right = sources[0].span().ptr;
        let kernel = Kernel::Reduce { target: target.span(), left, right, reduction };
        self.run(&kernel, sources, target)
    }

    /// Launches the caller's own kernel or library call on buffers.
    ///
    /// A model that names no memory is taken to read all of `reads` and write all of `writes`. One
    /// that names memory outside them is refused. The launch itself is the caller's `unsafe` code,
    /// and must touch nothing else.
    #[track_caller]
    pub fn launch(
        &self,
        reads: &[&Buffer<B>],
        writes: &mut [&mut Buffer<B>],
        mut kernel: UserKernel<'_>,
    ) -> Result<()> {
        let readable = reads.iter().map(|buffer| (buffer.span(), Intent::Read));
        let given = readable.chain(writes.iter().map(|buffer| (buffer.span(), Intent::Write)));
        let given: Vec<_> = given.filter(|(span, _)| !span.is_empty()).collect();
        let touched: Vec<_> = kernel.model.iter().flat_map(accesses).collect();
        for &(span, intent) in touched.iter().filter(|(span, _)| !span.is_empty()) {
            let allows = |&(buffer, right): &(Span, Intent)| {
                buffer.contains(span) && (right == Intent::Write || intent == Intent::Read)
            };
            if !given.iter().any(allows) {
                return Err(MemoryError::Undeclared { kernel: kernel.name, span });
            }
        }
        if touched.is_empty() {
            kernel.model.extend(given.iter().map(|&(span, intent)| match intent {
                Intent::Read => Step::Read(span),
                Intent::Write => Step::Write(span),
            }));
        }
        self.prepare(reads, writes)?;
        // SAFETY: the stream is ordered after all other work on the buffers, which `record` extends,
        // and the model stays within them.
        let launched = unsafe { self.backend().gpu().launch(self.raw(), kernel) };
        // A library call that fails may have enqueued part of its work.
        self.record(reads, writes);
        Ok(launched?)
    }

    #[track_caller]
    fn run(&self, kernel: &Kernel, sources: &[&Buffer<B>], target: &mut Buffer<B>) -> Result<()> {
        if target.is_empty() {
            return target.check_writable();
        }
        let gpu = self.gpu();
        for kind in sources.iter().map(|source| source.kind()).chain([target.kind()]) {
            if kind != MemoryKind::Pinned && kind != MemoryKind::Gpu(gpu) {
                return Err(MemoryError::Unreachable { kind, gpu });
            }
        }
        self.prepare(sources, &mut [target])?;
        // SAFETY: the stream is ordered after all other work on the buffers, which `record` extends.
        unsafe { self.backend().gpu().run(self.raw(), kernel) }?;
        self.record(sources, &mut [target]);
        Ok(())
    }

    /// Orders the stream after other streams' work on the buffers.
    #[track_caller]
    fn prepare(&self, reads: &[&Buffer<B>], writes: &mut [&mut Buffer<B>]) -> Result<()> {
        for buffer in reads {
            buffer.check_readable()?;
            self.wait_buffer(buffer, Intent::Read)?;
        }
        for buffer in writes {
            buffer.check_writable()?;
            for (timeline, ticket) in buffer.uses_mut().before(Intent::Write) {
                timeline.hold(self.timeline(), ticket)?;
            }
        }
        Ok(())
    }

    /// Orders later work on the buffers after what has just been enqueued.
    fn record(&self, reads: &[&Buffer<B>], writes: &mut [&mut Buffer<B>]) {
        let ticket = self.timeline().count();
        for buffer in reads {
            buffer.add_use(self, ticket, Intent::Read);
        }
        for buffer in writes {
            buffer.uses_mut().supersede(self.timeline(), ticket);
        }
    }
}

/// The memory that one step of a model touches.
fn accesses(step: &Step) -> Vec<(Span, Intent)> {
    use Intent::{Read, Write};
    match step {
        Step::Read(span) => vec![(*span, Read)],
        Step::Write(span) => vec![(*span, Write)],
        Step::Compute { inputs, outputs, .. } => {
            let inputs = inputs.iter().map(|span| (*span, Read));
            inputs.chain(outputs.iter().map(|span| (*span, Write))).collect()
        }
        Step::Like(kernel) => match *kernel {
            Kernel::Fill { target, .. } => vec![(target, Write)],
            Kernel::Compare { actual, mismatches, .. } => {
                vec![(actual, Read), (mismatches.span(8), Write)]
            }
            Kernel::Copy { target, source } => {
                vec![(source, Read), (target.span(source.len), Write)]
            }
            Kernel::Reduce { target, left, right, .. } => {
                vec![(left.span(target.len), Read), (right.span(target.len), Read), (target, Write)]
            }
            Kernel::WaitFlag { flag, .. } => vec![(flag.span(8), Read)],
            Kernel::SetFlag { flag, .. } => vec![(flag.span(8), Write)],
            Kernel::Busy(_) => Vec::new(),
        },
    }
}

impl<B: Backend> Clone for Stream<B> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<B: Backend> fmt::Debug for Stream<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream(GPU {}, {} submissions)", self.gpu(), self.submissions())
    }
}
