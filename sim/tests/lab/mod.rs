//! The raw layer without its boilerplate. Nothing here adds any order of its own, and the
//! wrappers are not `unsafe` because the simulator catches what they allow.

#![allow(dead_code, clippy::undocumented_unsafe_blocks)]

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use gdrkit::backend::gpu::{Condition, EventKind, Kernel, StreamKind, UserKernel};
use gdrkit::backend::verbs::*;
use gdrkit::backend::{Ptr, Span};
use gdrkit::prelude::*;
use gdrkit::{Pattern, Time};
use gdrkit_sim::{Cluster, Finding, FindingKind, Rank, Sim, SimGpu, SimHost, SimVerbs};

pub type Qp = <SimVerbs as Verbs>::Qp;
pub type Cq = <SimVerbs as Verbs>::Cq;
pub type Region = <SimVerbs as Verbs>::Region;
pub type Stream = <SimGpu as Gpu>::Stream;
pub type Event = <SimGpu as Gpu>::Event;

pub const LEN: u64 = 4096;
pub const SLOW: Duration = Duration::from_millis(1);

pub fn cluster(nodes: usize) -> Cluster {
    Cluster::preset("h100-ndr").nodes(nodes).gpus_per_node(1)
}

pub fn one() -> Sim {
    Sim::new(cluster(1))
}

pub fn two() -> Sim {
    Sim::new(cluster(2))
}

/// The finding that the first seed gives, which the next few give too.
#[track_caller]
pub fn caught(sim: Sim, kind: FindingKind, body: impl Fn(&Lab)) -> Finding {
    let run =
        |seed| sim.clone().seed(seed).try_run(|rank| body(&Lab::new(rank))).finding(kind).clone();
    (1..20).for_each(|seed| drop(run(seed)));
    run(0)
}

/// No finding, not even a warning, on a thousand seeds.
#[track_caller]
pub fn silent(sim: Sim, body: impl Fn(&Lab)) {
    for seed in 0..1000 {
        let outcome = sim.clone().seed(seed).try_run(|rank| body(&Lab::new(rank)));
        assert!(outcome.findings.is_empty(), "{outcome}");
    }
}

#[track_caller]
pub fn says(finding: &Finding, phrases: &[&str]) {
    let text = finding.to_string();
    phrases.iter().for_each(|phrase| assert!(text.contains(phrase), "no `{phrase}` in\n{text}"));
}

/// Registered memory.
#[derive(Clone, Copy)]
pub struct Mem {
    pub span: Span,
    pub keys: Keys,
}

impl Mem {
    pub fn part(self, offset: u64, len: u64) -> Self {
        Self { span: self.span.slice(offset, len), ..self }
    }

    pub fn sge(self) -> Sge {
        Sge { span: self.span, key: self.keys.local }
    }

    pub fn remote(self) -> Remote {
        Remote { address: self.span.address(), key: self.keys.remote }
    }
}

/// One rank with its NIC open. It frees what it made once every rank is done.
pub struct Lab<'a> {
    pub rank: &'a Rank,
    pub host: &'a SimHost,
    pub gpu: &'a SimGpu,
    pub verbs: &'a SimVerbs,
    pub device: <SimVerbs as Verbs>::Device,
    pub domain: <SimVerbs as Verbs>::Domain,
    pub cq: Cq,
    qps: RefCell<Vec<Rc<Qp>>>,
    regions: RefCell<Vec<Region>>,
    allocations: RefCell<Vec<Span>>,
}

impl<'a> Lab<'a> {
    pub fn new(rank: &'a Rank) -> Self {
        let (host, gpu, verbs) =
            (rank.backend().host(), rank.backend().gpu(), rank.backend().verbs());
        let device = verbs.open("mlx5_0").unwrap();
        let (domain, cq) =
            (verbs.create_domain(&device).unwrap(), verbs.create_cq(&device, 256, None).unwrap());
        let (qps, regions, allocations) = Default::default();
        Self { rank, host, gpu, verbs, device, domain, cq, qps, regions, allocations }
    }

    /// Whether this is node A, which sends, and not node B.
    pub fn is_a(&self) -> bool {
        self.rank.index() == 0
    }

    pub fn tell<T: 'static>(&self, value: T) {
        self.rank.send(1 - self.rank.index(), value);
    }

    #[track_caller]
    pub fn hear<T: 'static>(&self) -> T {
        self.rank.recv(1 - self.rank.index())
    }

    pub fn swap<T: 'static>(&self, value: T) -> T {
        self.tell(value);
        self.hear()
    }

    pub fn address(&self) -> PeerAddress {
        let gid = self.verbs.query_gids(&self.device, 1).unwrap().pop().unwrap();
        let route =
            Route { gid: gid.gid, source_gid_index: gid.index, hop_limit: 64, traffic_class: 0 };
        PeerAddress {
            port: 1,
            lid: self.verbs.query_port(&self.device, 1).unwrap().lid,
            service_level: 0,
            route: Some(route),
        }
    }

    #[track_caller]
    pub fn new_qp(&self, cq: &Cq, depth: u32) -> Qp {
        let mut config = QpConfig::new(cq, depth);
        config.capacity.inline_bytes = 64;
        self.verbs.create_qp(&self.domain, &config).unwrap()
    }

    /// Takes a queue pair from reset to ready-to-send, after `edit` has seen both moves.
    #[track_caller]
    pub fn bring_up(
        &self,
        qp: &Qp,
        (peer, number): (PeerAddress, u32),
        edit: impl Fn(&mut QpAttributes, &mut QpAttributes),
    ) {
        let (mut receive, mut send) = (
            QpAttributes::to_ready_to_receive(peer, number, 4096),
            QpAttributes::to_ready_to_send(),
        );
        (receive.max_dest_rd_atomic, send.max_rd_atomic) = (Some(16), Some(16));
        edit(&mut receive, &mut send);
        for attributes in [QpAttributes::to_init(1, Access::ALL_RIGHTS), receive, send] {
            self.verbs.modify_qp(qp, &attributes).unwrap();
        }
    }

    /// Connects to the queue pair that the other rank connects now.
    #[track_caller]
    pub fn connect_with(
        &self,
        qp: Qp,
        edit: impl Fn(&mut QpAttributes, &mut QpAttributes),
    ) -> Rc<Qp> {
        self.bring_up(&qp, self.swap((self.address(), self.verbs.qp_number(&qp))), edit);
        self.swap(());
        self.keep(qp)
    }

    #[track_caller]
    pub fn connect(&self) -> Rc<Qp> {
        self.connect_with(self.new_qp(&self.cq, 64), |_, _| ())
    }

    pub fn loopback(&self) -> Rc<Qp> {
        let qp = self.new_qp(&self.cq, 64);
        self.bring_up(&qp, (self.address(), self.verbs.qp_number(&qp)), |_, _| ());
        self.keep(qp)
    }

    fn keep(&self, qp: Qp) -> Rc<Qp> {
        let qp = Rc::new(qp);
        self.qps.borrow_mut().push(Rc::clone(&qp));
        qp
    }

    /// Frees `span` at the end.
    pub fn own(&self, span: Span) -> Span {
        self.allocations.borrow_mut().push(span);
        span
    }

    #[track_caller]
    pub fn register(&self, span: Span) -> (Region, Mem) {
        let region =
            unsafe { self.verbs.register(&self.domain, span, Access::ALL_RIGHTS) }.unwrap();
        let keys = self.verbs.keys(&region);
        (region, Mem { span, keys })
    }

    /// Registers until the end.
    #[track_caller]
    pub fn expose(&self, span: Span, access: Access) -> Mem {
        let region = unsafe { self.verbs.register(&self.domain, span, access) }.unwrap();
        let keys = self.verbs.keys(&region);
        self.regions.borrow_mut().push(region);
        Mem { span, keys }
    }

    /// Pinned memory, zeroed.
    #[track_caller]
    pub fn on_host(&self, len: u64) -> Mem {
        let span = self.own(self.gpu.alloc_pinned(len).unwrap());
        self.fill(span, 0);
        self.expose(span, Access::ALL_RIGHTS)
    }

    #[track_caller]
    pub fn on_gpu(&self, len: u64) -> Mem {
        self.expose(self.own(self.gpu.alloc(0, len).unwrap()), Access::ALL_RIGHTS)
    }

    #[track_caller]
    pub fn fill(&self, span: Span, byte: u8) {
        unsafe { self.host.fill(span, &Pattern::byte(byte)) }
    }

    /// Reads host memory, and says whether every byte is this one.
    #[track_caller]
    pub fn holds(&self, span: Span, byte: u8) -> bool {
        unsafe { self.host.compare(span, &Pattern::byte(byte), 1) == 0 }
    }

    #[track_caller]
    pub fn gpu_holds(&self, span: Span, byte: u8) -> bool {
        let mut bytes = vec![!byte; span.len as usize];
        unsafe { self.gpu.download(&mut bytes, span.ptr) }.unwrap();
        bytes == vec![byte; span.len as usize]
    }

    #[track_caller]
    pub fn raise(&self, flag: Ptr, value: u64) {
        unsafe { self.host.store_flag(flag, value) }
    }

    #[track_caller]
    pub fn await_flag(&self, flag: Ptr, value: u64) {
        self.host.poll_until(Time::NEVER, || {
            (unsafe { self.host.load_flag(flag) } == value).then_some(())
        });
    }

    pub fn stream(&self) -> Stream {
        self.gpu.create_stream(0, StreamKind::NonBlocking).unwrap()
    }

    #[track_caller]
    pub fn run(&self, stream: &Stream, kernel: Kernel) {
        unsafe { self.gpu.run(stream, &kernel) }.unwrap();
    }

    #[track_caller]
    pub fn launch_fill(&self, stream: &Stream, target: Span, byte: u8) {
        self.run(stream, Kernel::Fill { target, pattern: Pattern::byte(byte) });
    }

    /// A kernel of the user's own that reads `span`.
    #[track_caller]
    pub fn launch_read(&self, stream: &Stream, span: Span) {
        unsafe { self.gpu.launch(stream, UserKernel::new("consume", |_| Ok(())).reads(span)) }
            .unwrap();
    }

    /// A kernel that waits for a flag to be 1, and then copies.
    #[track_caller]
    pub fn launch_waiting_copy(&self, stream: &Stream, flag: Ptr, target: Span, source: Span) {
        let kernel = UserKernel::new("consume", |_| Ok(()))
            .like(Kernel::WaitFlag { flag, condition: Condition::Equal(1) })
            .like(Kernel::Copy { target: target.ptr, source });
        unsafe { self.gpu.launch(stream, kernel) }.unwrap();
    }

    #[track_caller]
    pub fn copy(&self, stream: &Stream, target: Span, source: Span) {
        unsafe { self.gpu.copy_async(stream, target.ptr, source) }.unwrap();
    }

    #[track_caller]
    pub fn sync(&self, stream: &Stream) {
        self.gpu.synchronize_stream(stream).unwrap();
    }

    pub fn record(&self, stream: &Stream) -> Event {
        let event = self.gpu.create_event(0, EventKind::Ordering).unwrap();
        self.gpu.record_event(&event, stream).unwrap();
        event
    }

    #[track_caller]
    pub fn follow(&self, later: &Stream, earlier: &Stream) {
        self.gpu.wait_event(later, &self.record(earlier)).unwrap();
    }

    #[track_caller]
    pub fn try_post(
        &self,
        qp: &Qp,
        operation: Operation,
        sges: &[Sge],
        flags: SendFlags,
    ) -> Result<(), PostError> {
        unsafe {
            self.verbs.post_send(
                qp,
                &[SendRequest { id: 0, operation, payload: Payload::Registered(sges), flags }],
            )
        }
    }

    #[track_caller]
    pub fn post(&self, qp: &Qp, operation: Operation, local: Mem, flags: SendFlags) {
        self.try_post(qp, operation, &[local.sge()], flags).unwrap();
    }

    #[track_caller]
    pub fn send(&self, qp: &Qp, source: Mem) {
        self.post(qp, Operation::Send, source, SendFlags::SIGNALED);
    }

    #[track_caller]
    pub fn write(&self, qp: &Qp, source: Mem, target: Remote) {
        self.post(qp, Operation::Write(target), source, SendFlags::SIGNALED);
    }

    /// A write that the target hears of.
    #[track_caller]
    pub fn write_and_signal(&self, qp: &Qp, source: Mem, target: Remote) {
        self.post(
            qp,
            Operation::WriteWithImmediate(target, Immediate::new(0)),
            source,
            SendFlags::SIGNALED,
        );
    }

    #[track_caller]
    pub fn read(&self, qp: &Qp, target: Mem, source: Remote) {
        self.post(qp, Operation::Read(source), target, SendFlags::SIGNALED);
    }

    /// Writes a flag's value, inline.
    #[track_caller]
    pub fn write_flag(&self, qp: &Qp, flag: Remote, value: u64) {
        let bytes = value.to_ne_bytes();
        let request = SendRequest {
            id: 0,
            operation: Operation::Write(flag),
            payload: Payload::Inline(&bytes),
            flags: SendFlags::SIGNALED,
        };
        unsafe { self.verbs.post_send(qp, &[request]) }.unwrap();
    }

    #[track_caller]
    pub fn receive(&self, qp: &Qp, targets: &[Sge]) {
        unsafe { self.verbs.post_recv(qp, &[RecvRequest { id: 0, sges: targets }]) }.unwrap();
    }

    /// The next completion of a queue, however long it takes.
    #[track_caller]
    pub fn next_of(&self, cq: &Cq) -> Result<Work, Status> {
        let mut slot = [Completion::EMPTY];
        while self.verbs.poll(cq, &mut slot).unwrap() == 0 {
            self.host.idle(Time::NEVER);
        }
        slot[0].outcome.map_err(|failure| failure.status)
    }

    #[track_caller]
    pub fn next(&self) -> Result<Work, Status> {
        self.next_of(&self.cq)
    }

    /// Polls this many successes.
    #[track_caller]
    pub fn complete(&self, count: usize) {
        for _ in 0..count {
            self.next().unwrap();
        }
    }
}

impl Drop for Lab<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        self.rank.barrier();
        let _ = self.gpu.synchronize_gpu(0);
        self.qps.take();
        self.regions.take();
        for span in self.allocations.take() {
            let _ = unsafe { self.gpu.free(span.ptr) };
        }
    }
}
