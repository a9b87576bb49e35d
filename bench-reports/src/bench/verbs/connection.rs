//! One end of a raw connection: queue pairs, their completion queue, and two registered buffers.

use anyhow::{Context, Result, anyhow};
use gdrkit::backend::gpu::MemoryKind;
use gdrkit::backend::verbs::{
    Access, Completion, Immediate, Operation, Payload, QpConfig, RecvRequest, Remote, SendFlags,
    SendRequest, Sge, Work,
};
use gdrkit::memory::Buffer;
use gdrkit::nic::{Cq, Link, Nic, Qp, QpAddress};
use gdrkit::{Backend, Pattern, Verbs};
use serde::{Deserialize, Serialize};

use super::{Ring, Verb};
use crate::bench::Refusal;

/// What one end must hold.
pub struct Needs {
    pub qps: u32,
    pub send_depth: u32,
    pub recv_depth: u32,
    /// The longest inline message that is wanted. It applies only to host memory (V12).
    pub inline_bytes: u32,
    /// The size of each buffer.
    pub bytes: u64,
    /// Whether data leaves this end.
    pub source: bool,
    /// Whether data arrives here.
    pub target: bool,
}

/// What the other end must know.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Card {
    pub qps: Vec<QpAddress>,
    source: Remote,
    target: Remote,
}

struct Area<B: Backend> {
    buffer: Buffer<B>,
    whole: Sge,
    remote: Remote,
}

/// The queue pairs are dropped first, which takes the buffers back from the NIC (V42).
pub struct Connection<B: Backend> {
    qps: Vec<Qp<B>>,
    cq: Cq<B>,
    source: Area<B>,
    target: Area<B>,
    pub nic: Nic<B>,
    inline_bytes: u64,
    peer: Card,
}

/// One request for a send queue.
#[derive(Clone, Copy)]
pub struct Request {
    pub verb: Verb,
    pub qp: usize,
    pub sequence: u64,
    pub signaled: bool,
    /// Whether a write uses up a receive, and so tells the target.
    pub announced: bool,
}

/// What a completion means.
#[derive(Clone, Copy)]
pub enum Finished {
    /// A queue pair's requests are done, up to and including this one.
    Request { qp: usize, sequence: u64 },
    /// One of its receives is used up.
    Receive { qp: usize },
}

const SEQUENCE_BITS: u32 = 48;

impl<B: Backend> Area<B> {
    fn new(nic: &Nic<B>, kind: MemoryKind, bytes: u64) -> Result<Self> {
        let buffer = Buffer::new(nic.backend(), kind, bytes);
        let buffer = buffer.with_context(|| format!("cannot allocate {bytes} bytes"))?;
        // Only completions tell a target of its data, so the order in which writes land is free.
        let rights = Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_READ;
        let piece = buffer.piece(nic, rights | Access::RELAXED_ORDERING, 0)?;
        let (whole, remote) = piece.map(|piece| (piece.sge(), piece.remote())).unwrap_or_default();
        Ok(Self { buffer, whole, remote })
    }

    #[inline]
    fn slot(&self, offset: u64, ring: &Ring) -> Sge {
        let span = self.whole.span.slice(offset, ring.bytes);
        Sge { span, ..self.whole }
    }

    /// Lends the first `bytes` bytes, or none of a buffer that this end does not need.
    fn with_start<T>(&mut self, bytes: u64, action: impl FnOnce(&mut Buffer<B>) -> T) -> T {
        if self.buffer.len() <= bytes {
            return action(&mut self.buffer);
        }
        let rest = self.buffer.split_off(bytes);
        let result = action(&mut self.buffer);
        assert!(self.buffer.join(rest).is_ok(), "the parts were just split");
        result
    }
}

impl<B: Backend> Connection<B> {
    pub fn new(nic: Nic<B>, kind: MemoryKind, needs: &Needs) -> Result<Self> {
        let area = |needed| Area::new(&nic, kind, if needed { needs.bytes } else { 0 });
        let (source, target) = (area(needs.source)?, area(needs.target)?);
        let entries = needs.qps * (needs.send_depth + needs.recv_depth);
        let cq = nic
            .create_cq(entries)
            .with_context(|| format!("--qps and --depth need a queue of {entries} completions"))?;
        let mut config = QpConfig::new(&cq, needs.send_depth);
        config.capacity.recv_depth = needs.recv_depth;
        if !matches!(kind, MemoryKind::Gpu(_)) {
            config.capacity.inline_bytes = needs.inline_bytes;
        }
        let rights = Access::REMOTE_WRITE | Access::REMOTE_READ;
        let mut qps = Vec::new();
        while qps.len() < needs.qps as usize {
            match nic.create_qp(&config, rights) {
                Ok(qp) => qps.push(qp),
                // No call gives a device's limit on inline data.
                Err(_) if config.capacity.inline_bytes > 0 => config.capacity.inline_bytes /= 2,
                Err(error) => return Err(error.into()),
            }
        }
        Ok(Self {
            inline_bytes: config.capacity.inline_bytes.into(),
            qps,
            cq,
            source,
            target,
            nic,
            peer: Card::default(),
        })
    }

    pub fn card(&self) -> Card {
        Card {
            qps: self.qps.iter().map(|qp| self.nic.address(qp)).collect(),
            source: self.source.remote,
            target: self.target.remote,
        }
    }

    /// Connects, for messages of at most `largest` bytes.
    pub fn connect(&mut self, peer: &Card, largest: u64) -> Result<Link> {
        let (own, theirs) = (self.qps.len(), peer.qps.len());
        anyhow::ensure!(own == theirs, "this rank has {own} queue pairs, and its peer {theirs}");
        self.peer = peer.clone();
        let mut link = None;
        for (qp, address) in self.qps.iter().zip(&peer.qps) {
            link = Some(self.nic.connect(qp, address)?);
        }
        let link = link.context("there is no queue pair")?;
        let limit = link.max_message_bytes;
        if largest > limit {
            let reason = format!(
                "each size is one message, and the NICs allow at most {limit} bytes, not {largest}"
            );
            return Err(Refusal(reason).into());
        }
        Ok(link)
    }

    pub fn qps(&self) -> usize {
        self.qps.len()
    }

    pub fn host(&self) -> &B::Host {
        self.nic.backend().host()
    }

    /// Fills the source's slots with `pattern` and the target's with zeros. Nothing is in flight.
    pub fn reset(&mut self, ring: &Ring, pattern: &Pattern) -> Result<()> {
        let bytes = ring.used_bytes(u64::MAX);
        self.source.with_start(bytes, |slots| slots.fill(pattern))?;
        Ok(self.target.with_start(bytes, |slots| slots.fill(&Pattern::byte(0)))?)
    }

    /// The bytes that `messages` messages on each queue pair have left wrong. Nothing is in flight.
    pub fn wrong_bytes(&mut self, ring: &Ring, messages: u64, pattern: &Pattern) -> Result<u64> {
        let bytes = ring.used_bytes(messages);
        Ok(self.target.with_start(bytes, |slots| slots.compare(pattern, 1))?)
    }

    #[inline]
    pub fn post(&self, ring: &Ring, request: Request) -> Result<()> {
        let offset = ring.offset(request.qp, request.sequence);
        let (there, announcement) = (self.peer.target.offset(offset), Immediate::new(0));
        let (operation, local) = match request.verb {
            Verb::Write if request.announced => {
                (Operation::WriteWithImmediate(there, announcement), &self.source)
            }
            Verb::Write => (Operation::Write(there), &self.source),
            Verb::Send => (Operation::Send, &self.source),
            Verb::Read => (Operation::Read(self.peer.source.offset(offset)), &self.target),
        };
        let mut flags = SendFlags::empty();
        flags.set(SendFlags::SIGNALED, request.signaled);
        flags.set(SendFlags::INLINE, request.verb != Verb::Read && ring.bytes <= self.inline_bytes);
        let requests = [SendRequest {
            id: (request.qp as u64) << SEQUENCE_BITS | request.sequence,
            operation,
            payload: Payload::Registered(&[local.slot(offset, ring)]),
            flags,
        }];
        // SAFETY: the buffers outlive the queue pairs, and the CPU and GPU touch them only while
        // nothing is in flight. Callers keep no more requests in flight than there are slots.
        Ok(unsafe { self.verbs().post_send(&self.qps[request.qp], &requests) }?)
    }

    /// Posts the receives of messages `sequences`, with their slots if `verb` is a send.
    pub fn expect(
        &self,
        ring: &Ring,
        verb: Verb,
        qp: usize,
        sequences: std::ops::Range<u64>,
    ) -> Result<()> {
        const CHAIN: usize = 32;
        let id = (qp as u64) << SEQUENCE_BITS;
        for first in sequences.clone().step_by(CHAIN) {
            let count = CHAIN.min((sequences.end - first) as usize);
            let mut slots = [Sge::default(); CHAIN];
            let mut requests = [RecvRequest { id, sges: &[] }; CHAIN];
            if verb == Verb::Send {
                let chain = (first..).zip(&mut slots).zip(&mut requests).take(count);
                for ((sequence, slot), request) in chain {
                    *slot = self.target.slot(ring.offset(qp, sequence), ring);
                    request.sges = std::slice::from_ref(slot);
                }
            }
            // SAFETY: as in `post`.
            unsafe { self.verbs().post_recv(&self.qps[qp], &requests[..count]) }?;
        }
        Ok(())
    }

    /// Hands each waiting completion to `take`, and says whether there was one.
    #[inline]
    pub fn poll(&self, mut take: impl FnMut(Finished)) -> Result<bool> {
        let mut completions = [Completion::EMPTY; 16];
        let count = self.verbs().poll(&self.cq, &mut completions)?;
        for completion in &completions[..count] {
            let qp = (completion.id >> SEQUENCE_BITS) as usize;
            let sequence = completion.id & ((1 << SEQUENCE_BITS) - 1);
            take(match completion.outcome {
                Ok(Work::Received { .. } | Work::ReceivedWrite { .. }) => Finished::Receive { qp },
                Ok(_) => Finished::Request { qp, sequence },
                Err(failure) => return Err(anyhow!("{}: {failure}", self.ends())),
            });
        }
        Ok(count > 0)
    }

    /// The two ports, for messages.
    pub fn ends(&self) -> String {
        let peer = self.peer.qps.first().map(|peer| peer.port.to_string());
        format!("from {} to {}", self.nic.port_address(), peer.unwrap_or_default())
    }

    fn verbs(&self) -> &B::Verbs {
        self.nic.backend().verbs()
    }
}
