//! `channel-lat --baseline`: the protocol of TensorPipe's `cuda_gdr` channel, on raw verbs.
//!
//! The sender announces each transfer. The receiver then waits for its CUDA event, looks up its
//! registration, posts a receive and says that it is ready. Only then does the sender, after its own
//! event and look-up, post the data as a send.
//!
//! It is given every advantage that the protocol allows: both control messages are inline RDMA sends,
//! and there is no hand-over to another thread.

use std::time::Duration;

use anyhow::Result;
use gdrkit::backend::Ptr;
use gdrkit::backend::gpu::{EventKind, MemoryKind, StreamKind};
use gdrkit::memory::Buffer;
use gdrkit::{Backend, Gpu, Host};

use crate::bench::Context;
use crate::bench::verbs::{self, Connection, Finished, Needs, Request, Ring, SLOTS, Verb, Waiting};
use crate::run_file::Point;

/// The control connection's two queue pairs.
const DESCRIPTORS: usize = 0;
const READY: usize = 1;
/// Either message holds the index of a NIC.
const CONTROL_BYTES: u64 = 8;
const SEND_DEPTH: u32 = 16;

/// What the protocol asks of CUDA. The stream stays idle.
struct Cuda<B: Backend> {
    stream: <B::Gpu as Gpu>::Stream,
    /// Of the pending send, and of the pending receive.
    events: [<B::Gpu as Gpu>::Event; 2],
    /// Stands for the tensors in look-ups, whose cost does not depend on the allocation.
    allocation: Buffer<B>,
}

#[derive(Clone, Copy)]
enum Half {
    Send,
    Receive,
}

struct Peer<B: Backend> {
    backend: B,
    control: Connection<B>,
    control_ring: Ring,
    data: Connection<B>,
    cuda: Option<Cuda<B>>,
    waiting: Waiting,
    /// Transfers that this rank has started to send, and to receive.
    sends: u64,
    receives: u64,
    /// Messages that have arrived on each control queue pair, and on the one for data.
    control_arrived: [u64; 2],
    data_arrived: u64,
    /// Requests whose completions have not been polled.
    outstanding: u32,
}

impl<B: Backend> Peer<B> {
    fn open(cx: &mut Context<'_, B>, largest: Ring) -> Result<Self> {
        let needs = |qps, ring: Ring| Needs {
            qps,
            send_depth: SEND_DEPTH,
            recv_depth: SLOTS as u32,
            inline_bytes: 0,
            bytes: ring.used_bytes(SLOTS),
            source: true,
            target: true,
        };
        let data = verbs::connect(cx, &needs(1, largest))?;
        let control_ring = Ring::new(CONTROL_BYTES, 2, SLOTS, SLOTS);
        let inline = Needs { inline_bytes: CONTROL_BYTES as u32, ..needs(2, control_ring) };
        let mut control = cx.agree(Connection::new(data.nic.clone(), MemoryKind::Host, &inline))?;
        let cards = cx.job.all_gather(&control.card())?;
        cx.agree(control.connect(&cards[1 - cx.job.rank()], inline.inline_bytes.into()))?;
        control.reset(&control_ring, &control_ring.pattern(0))?;
        for qp in [DESCRIPTORS, READY] {
            control.expect(&control_ring, Verb::Send, qp, 0..SLOTS)?;
        }
        let cuda = match cx.memory() {
            MemoryKind::Gpu(index) => {
                let gpu = cx.backend.gpu();
                let event = || gpu.create_event(index, EventKind::Ordering);
                Some(Cuda {
                    stream: gpu.create_stream(index, StreamKind::NonBlocking)?,
                    events: [event()?, event()?],
                    allocation: Buffer::gpu(&cx.backend, index, CONTROL_BYTES)?,
                })
            }
            _ => None,
        };
        Ok(Self {
            backend: cx.backend.clone(),
            control,
            control_ring,
            data,
            cuda,
            waiting: Waiting::new(cx.options.timeout),
            sends: 0,
            receives: 0,
            control_arrived: [0; 2],
            data_arrived: 0,
            outstanding: 0,
        })
    }

    fn wait(&mut self, goal: impl Fn(&Self) -> bool) -> Result<()> {
        while !goal(self) {
            let control = self.control.poll(|finished| match finished {
                Finished::Request { .. } => self.outstanding -= 1,
                Finished::Receive { qp } => self.control_arrived[qp] += 1,
            })?;
            let data = self.data.poll(|finished| match finished {
                Finished::Request { .. } => self.outstanding -= 1,
                Finished::Receive { .. } => self.data_arrived += 1,
            })?;
            self.waiting.after(&self.data, control || data)?;
        }
        Ok(())
    }

    /// Posts a send on a control queue pair, or with none the data.
    fn post(&mut self, control_qp: Option<usize>, ring: &Ring, sequence: u64) -> Result<()> {
        self.wait(|this| this.outstanding < SEND_DEPTH)?;
        self.outstanding += 1;
        let request = Request {
            verb: Verb::Send,
            qp: control_qp.unwrap_or(0),
            sequence,
            signaled: true,
            announced: false,
        };
        match control_qp {
            Some(_) => self.control.post(&self.control_ring, request),
            None => self.data.post(ring, request),
        }
    }

    /// Posts the receive that takes the place of a control message's.
    fn replace(&self, qp: usize, sequence: u64) -> Result<()> {
        let next = sequence + SLOTS;
        (self.control).expect(&self.control_ring, Verb::Send, qp, next..next + 1)
    }

    /// What picking an operation up takes: finding its GPU, and recording its event.
    fn pick_up(&self, half: Half) -> Result<()> {
        let Some(cuda) = &self.cuda else {
            return Ok(());
        };
        self.backend.gpu().pointer_info(cuda.tensor())?;
        Ok((self.backend.gpu()).record_event(&cuda.events[half as usize], &cuda.stream)?)
    }

    /// Waits for an operation's event, and looks up the buffer id that keys the registration cache.
    fn prepare(&self, half: Half) -> Result<()> {
        let Some(cuda) = &self.cuda else {
            return Ok(());
        };
        while !self.backend.gpu().query_event(&cuda.events[half as usize])? {}
        self.backend.gpu().buffer_id(cuda.tensor())?;
        Ok(())
    }

    fn send(&mut self, ring: &Ring) -> Result<()> {
        let sequence = self.sends;
        self.sends += 1;
        self.pick_up(Half::Send)?;
        self.post(Some(DESCRIPTORS), ring, sequence)?;
        // The next receive is submitted while the descriptor is on its way.
        self.pick_up(Half::Receive)?;
        self.wait(|this| this.control_arrived[READY] > sequence)?;
        self.prepare(Half::Send)?;
        self.post(None, ring, sequence)?;
        self.replace(READY, sequence)
    }

    fn receive(&mut self, ring: &Ring) -> Result<()> {
        let sequence = self.receives;
        self.receives += 1;
        self.wait(|this| this.control_arrived[DESCRIPTORS] > sequence)?;
        self.prepare(Half::Receive)?;
        (self.data).expect(ring, Verb::Send, 0, sequence..sequence + 1)?;
        self.post(Some(READY), ring, sequence)?;
        self.replace(DESCRIPTORS, sequence)?;
        self.wait(|this| this.data_arrived > sequence)
    }

    /// On rank 0, the time of each of `count` round trips, after one that is not timed.
    fn ping_pong(&mut self, serves: bool, ring: &Ring, count: u64) -> Result<Vec<Duration>> {
        let mut ends = Vec::with_capacity(count as usize + 1);
        self.pick_up(Half::Receive)?;
        for _ in 0..=count {
            if serves {
                self.send(ring)?;
                self.receive(ring)?;
                ends.push(self.backend.host().now());
            } else {
                self.receive(ring)?;
                self.send(ring)?;
            }
        }
        self.wait(|this| this.outstanding == 0)?;
        Ok(ends.windows(2).map(|pair| pair[1] - pair[0]).collect())
    }
}

impl<B: Backend> Cuda<B> {
    fn tensor(&self) -> Ptr {
        self.allocation.span().ptr
    }
}

pub fn latency<B: Backend>(cx: &mut Context<'_, B>) -> Result<()> {
    let (rank, sizes) = (cx.job.rank() as u64, cx.sizes());
    let ring_of = |bytes| Ring::new(bytes, 1, SLOTS, SLOTS);
    let mut peer = Peer::open(cx, ring_of(sizes[sizes.len() - 1]))?;
    cx.edit(|result| result.set("protocol", "tensorpipe"));
    for ring in sizes.into_iter().map(ring_of) {
        peer.data.reset(&ring, &ring.pattern(rank))?;
        cx.job.barrier()?;
        let play = |count| peer.ping_pong(rank == 0, &ring, count);
        let point = super::half_round_trip(cx, ring.bytes, play)?;
        let wrong = (peer.data).wrong_bytes(&ring, SLOTS, &ring.pattern(1 - rank))?;
        let wrong = Some(cx.sum(wrong)?);
        cx.point(Point { wrong, ..point });
        cx.edit(|result| result.messages = 2 * peer.sends);
    }
    Ok(())
}
