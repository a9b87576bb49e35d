//! Making a NIC's writes visible to the GPU before an operation finishes (G10 to G13).

use std::collections::VecDeque;

use super::{MAX_RECEIVES, User};
use crate::backend::gpu::{GpuInfo, WritesOrdering};
use crate::backend::verbs::{Access, Completion, Operation, QpConfig, Remote, SendRequest, Sge};
use crate::channel::engine::op::Reach;
use crate::channel::engine::{Engine, OpId};
use crate::channel::error::text;
use crate::channel::{Error, Result};
use crate::memory::MemoryKind;
use crate::nic::Qp;
use crate::{Backend, Gpu, Verbs};

/// The reads in flight on one NIC. Each lands in a byte of its own.
pub(super) const DEPTH: u32 = 64;

/// What a GPU needs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::channel::engine) enum Flush {
    None,
    /// `cuFlushGPUDirectRDMAWrites`, once for all that a round has received.
    ByDriver,
    /// A read of the buffer through each NIC that wrote it.
    ByReading,
}

impl Flush {
    pub fn needed_by(gpu: &GpuInfo, for_waiting_work: bool) -> Self {
        match (gpu.split_path, gpu.writes_ordering) {
            // Enqueuing work after the completion is order enough (G9).
            (false, _) if !for_waiting_work => Self::None,
            (false, WritesOrdering::Owner | WritesOrdering::AllGpus) => Self::None,
            (false, WritesOrdering::None) if gpu.can_flush => Self::ByDriver,
            _ => Self::ByReading,
        }
    }
}

/// A queue pair that is connected to itself, made on first use.
pub(super) struct Flusher<B: Backend> {
    qp: Option<Qp<B>>,
    /// The first `posted` are in flight.
    reads: VecDeque<(OpId, Remote)>,
    posted: usize,
    count: u64,
}

impl<B: Backend> Default for Flusher<B> {
    fn default() -> Self {
        Self {
            qp: None,
            reads: VecDeque::new(),
            posted: 0,
            count: 0,
        }
    }
}

impl<B: Backend> Engine<B> {
    pub(in crate::channel::engine) fn flushes_by_reading(&self, memory: MemoryKind) -> bool {
        self.site.flush == Flush::ByReading && matches!(memory, MemoryKind::Gpu(_))
    }

    /// Holds an operation until what NICs have written to its memory is visible to the GPU.
    #[inline]
    pub(in crate::channel::engine) fn make_visible(&mut self, id: OpId) {
        let op = &mut self.ops[id];
        if self.site.flush == Flush::None || op.written_by == 0 || !op.on_gpu() {
            return;
        }
        self.stirred = true;
        if self.site.flush == Flush::ByDriver {
            op.holds += 1;
            return self.unflushed.push(id);
        }
        let Reach::Direct(pieces) = &op.reach else {
            unreachable!("NICs write only what they reach")
        };
        let place = pieces.0[0].1.place(pieces.0[0].0);
        for (index, port) in self.ports.iter_mut().enumerate() {
            if op.written_by & 1 << index != 0 {
                op.holds += 1;
                port.flusher.reads.push_back((id, place.through(index)));
            }
        }
    }

    /// Starts the flushes that have been asked for.
    #[inline]
    pub(in crate::channel::engine) fn flush(&mut self) {
        match self.site.flush {
            Flush::None => {}
            Flush::ByDriver => self.flush_by_driver(),
            Flush::ByReading => {
                for port in 0..self.ports.len() {
                    if let Err(error) = self.post_flush_reads(port) {
                        self.abandon_flushes(port, &error);
                    }
                }
            }
        }
    }

    fn flush_by_driver(&mut self) {
        // Finishing one operation can let a revocation ask for its own flush.
        while let Some(gpu) = self.config.gpu.filter(|_| !self.unflushed.is_empty()) {
            self.counters.flushes += 1;
            let result = (self.backend.gpu().flush_remote_writes(gpu)).map_err(Error::from);
            let flushed = self.unflushed.len();
            for index in 0..flushed {
                self.release(self.unflushed[index], result.clone());
            }
            self.unflushed.drain(..flushed);
        }
    }

    fn post_flush_reads(&mut self, index: usize) -> Result<()> {
        let (port, verbs) = (&mut self.ports[index], self.backend.verbs());
        let sink = port.slot(MAX_RECEIVES);
        let flusher = &mut port.flusher;
        while let Some(&(_, byte)) = flusher.reads.get(flusher.posted)
            && flusher.posted < DEPTH as usize
        {
            if port.broken {
                return Err(Error::Flush(text("the NIC has failed")));
            }
            let qp = match &flusher.qp {
                Some(qp) => qp,
                None => {
                    let config = QpConfig::new(&port.cq, DEPTH);
                    let qp = port.nic.create_qp(&config, Access::REMOTE_READ)?;
                    port.nic.connect(&qp, &port.nic.address(&qp))?;
                    port.users.insert(verbs.qp_number(&qp), User::Flush);
                    flusher.qp.insert(qp)
                }
            };
            let span = sink.span.slice(flusher.count % u64::from(DEPTH), 1);
            let sges = [Sge { span, ..sink }];
            let read = SendRequest::signaled(0, Operation::Read(byte), &sges);
            // SAFETY: nothing reads the sink, and no other read in flight has this byte of it. The
            // operation keeps its memory until the completion.
            unsafe { verbs.post_send(qp, &[read]) }.map_err(|refused| refused.error)?;
            flusher.posted += 1;
            flusher.count += 1;
            self.counters.flushes += 1;
        }
        Ok(())
    }

    pub(super) fn on_flushed(&mut self, port: usize, completion: Completion) {
        if let Err(failure) = completion.outcome {
            return self.abandon_flushes(port, &failure);
        }
        let flusher = &mut self.ports[port].flusher;
        let (id, _) = flusher.reads.pop_front().expect("it was posted");
        flusher.posted -= 1;
        self.release(id, Ok(()));
    }

    /// Fails the operations whose bytes cannot be shown to be visible.
    pub(super) fn abandon_flushes(&mut self, port: usize, cause: &dyn ToString) {
        let port = &mut self.ports[port];
        let Flusher { qp, reads, .. } = std::mem::take(&mut port.flusher);
        if let Some(qp) = qp {
            port.users.remove(&self.backend.verbs().qp_number(&qp));
        }
        let error = Error::Flush(text(cause.to_string()));
        for (id, _) in reads {
            self.release(id, Err(error.clone()));
        }
    }
}
