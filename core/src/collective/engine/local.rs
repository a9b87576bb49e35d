//! Reductions and copies: at once on the CPU, or on a stream of the engine's own.

use std::collections::VecDeque;

use super::execution::{Order, Token};
use crate::backend::Result;
use crate::backend::gpu::{EventKind, Kernel, StreamKind};
use crate::collective::schedule::Local;
use crate::{Backend, Gpu, Host, Reduction};

type Event<B> = <<B as Backend>::Gpu as Gpu>::Event;

pub struct Processor<B: Backend> {
    backend: B,
    stream: Option<<B::Gpu as Gpu>::Stream>,
    /// The end of each worker's enqueued steps, in the stream's order.
    running: VecDeque<(Event<B>, Token)>,
    spare: Vec<Event<B>>,
}

impl<B: Backend> Processor<B> {
    pub fn new(backend: &B, gpu: Option<usize>) -> Result<Self> {
        let stream = gpu.map(|gpu| backend.gpu().create_stream(gpu, StreamKind::NonBlocking));
        Ok(Self {
            backend: backend.clone(),
            stream: stream.transpose()?,
            running: VecDeque::new(),
            spare: Vec::new(),
        })
    }

    /// Says whether the steps have finished. If not, [`finished`](Self::finished) will give `token`.
    ///
    /// # Safety
    /// The steps lie in the order's memory, and nothing conflicts with them until they finish.
    pub unsafe fn run(&mut self, order: &Order<B>, steps: &[Local], token: Token) -> Result<bool> {
        let (host, gpu) = (self.backend.host(), self.backend.gpu());
        let stream = self.stream.as_ref().filter(|_| order.on_gpu && !steps.is_empty());
        let enqueued = steps.iter().try_for_each(|&step| {
            // SAFETY: passed on to the caller.
            unsafe {
                match (kernel(order, step), stream) {
                    (Kernel::Copy { target, source }, Some(stream)) => {
                        gpu.copy_async(stream, target, source)?
                    }
                    (kernel, Some(stream)) => gpu.run(stream, &kernel)?,
                    (Kernel::Copy { target, source }, None) => host.copy(target, source),
                    (Kernel::Reduce { target, left, right, reduction }, None) => {
                        host.reduce(target, left, right, reduction)
                    }
                    (_, None) => unreachable!("a step copies or reduces"),
                }
            }
            Ok(())
        });
        let Some(stream) = stream else {
            return Ok(true);
        };
        let marked = enqueued.and_then(|()| {
            let new = || gpu.create_event(gpu.stream_gpu(stream), EventKind::Ordering);
            let event = self.spare.pop().map_or_else(new, Ok)?;
            gpu.record_event(&event, stream).map(|()| event)
        });
        // With no event to wait for, what was enqueued must end before the buffers go back.
        let event = marked.inspect_err(|_| drop(gpu.synchronize_stream(stream)))?;
        self.running.push_back((event, token));
        Ok(false)
    }

    /// The next worker whose steps are over. A GPU that has failed runs nothing more.
    pub fn finished(&mut self) -> Option<(Token, Result<()>)> {
        let outcome = self.backend.gpu().query_event(&self.running.front()?.0);
        let (event, token) = self.running.pop_front_if(|_| outcome != Ok(false))?;
        self.spare.push(event);
        Some((token, outcome.map(drop)))
    }
}

fn kernel<B: Backend>(order: &Order<B>, step: Local) -> Kernel {
    let ptr = |at| order.buffer(at).span().ptr.offset(at.offset);
    match step {
        Local::Copy { target, source, len } => {
            Kernel::Copy { target: ptr(target), source: ptr(source).span(len) }
        }
        Local::Reduce { target, left, right, len, completes } => {
            let last = order.last_step.expect("only a call with arithmetic reduces");
            Kernel::Reduce {
                target: ptr(target).span(len),
                left: ptr(left),
                right: ptr(right),
                reduction: if completes { last } else { Reduction::new(last.data_type, last.op) },
            }
        }
    }
}
