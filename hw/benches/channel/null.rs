//! A backend whose NIC costs next to nothing: it completes each request inside the call, and moves
//! no payload. The host is the real one, so locks and clocks cost what they do.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::Arc;

use gdrkit::backend::gpu::DmaBuf;
use gdrkit::backend::verbs::*;
use gdrkit::backend::{Result, Span};
use gdrkit::{Backend, Time};
use gdrkit_hw::{Cuda, Hardware, Linux};

const NIC: &str = "null_0";

#[derive(Clone)]
pub struct Null(Arc<(Hardware, NullVerbs)>);

impl Null {
    /// # Safety
    /// Only the calling thread uses it.
    pub unsafe fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(root.path().join("sys/class/infiniband").join(NIC)).unwrap();
        let hardware = Hardware::new().with_root(root.path());
        gdrkit::Host::topology(hardware.host()).unwrap();
        Self(Arc::new((hardware, NullVerbs::default())))
    }
}

impl Backend for Null {
    type Host = Linux;
    type Gpu = Cuda;
    type Verbs = NullVerbs;
    #[inline]
    fn host(&self) -> &Linux {
        self.0.0.host()
    }
    #[inline]
    fn gpu(&self) -> &Cuda {
        self.0.0.gpu()
    }
    #[inline]
    fn verbs(&self) -> &NullVerbs {
        &self.0.1
    }
}

#[derive(Default)]
pub struct NullVerbs(RefCell<Queues>);

// SAFETY: the contract of `Null::new`.
unsafe impl Sync for NullVerbs {}

/// Each handle is an index into one of these.
#[derive(Default)]
struct Queues {
    cqs: Vec<VecDeque<Completion>>,
    srqs: Vec<VecDeque<(u64, Span)>>,
    qps: Vec<QueuePair>,
    /// What found no receive, with its sender. That happens only while the channel's pool grows.
    turned_away: Vec<(usize, Work, Vec<u8>)>,
}

impl Queues {
    #[inline]
    fn complete(&mut self, qp: usize, id: u64, work: Work) {
        self.cqs[self.qps[qp].cq].push_back(Completion { id, qp: qp as u32, outcome: Ok(work) });
    }

    #[inline]
    fn arrive(&mut self, from: usize, work: Work, bytes: &[u8]) {
        let to = self.qps[from].peer;
        let Some((id, slot)) = self.srqs[self.qps[to].srq].pop_front() else {
            return self.turned_away.push((from, work, bytes.to_vec()));
        };
        // SAFETY: the slot is posted host memory, and longer than any inline send.
        unsafe {
            (slot.address() as *mut u8).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        };
        self.complete(to, id, work);
    }
}

#[derive(Clone, Copy)]
struct QueuePair {
    cq: usize,
    srq: usize,
    peer: usize,
    capacity: Capacity,
}

impl Verbs for NullVerbs {
    type Device = ();
    type Domain = ();
    type Region = ();
    type Cq = usize;
    type Qp = usize;
    type Srq = usize;
    type Notifier = ();

    #[inline]
    unsafe fn post_send(&self, &qp: &usize, requests: &[SendRequest<'_>]) -> Result<(), PostError> {
        let queues = &mut *self.0.borrow_mut();
        for request in requests {
            match (request.operation, request.payload) {
                (Operation::Send, Payload::Inline(bytes)) => {
                    let (len, immediate) = (bytes.len() as u32, None);
                    queues.arrive(qp, Work::Received { len, immediate }, bytes);
                }
                (Operation::WriteWithImmediate(_, immediate), Payload::Registered([sge])) => {
                    let len = sge.span.len as u32;
                    queues.arrive(qp, Work::ReceivedWrite { len, immediate }, &[]);
                }
                _ => {}
            }
            if request.flags.contains(SendFlags::SIGNALED) {
                queues.complete(qp, request.id, Work::Write);
            }
        }
        Ok(())
    }

    #[inline]
    unsafe fn post_srq_recv(
        &self,
        &srq: &usize,
        requests: &[RecvRequest<'_>],
    ) -> Result<(), PostError> {
        let queues = &mut *self.0.borrow_mut();
        queues.srqs[srq].extend(requests.iter().map(|request| (request.id, request.sges[0].span)));
        for (qp, work, bytes) in std::mem::take(&mut queues.turned_away) {
            queues.arrive(qp, work, &bytes);
        }
        Ok(())
    }

    #[inline]
    fn poll(&self, &cq: &usize, completions: &mut [Completion]) -> Result<usize> {
        let queue = &mut self.0.borrow_mut().cqs[cq];
        let count = queue.len().min(completions.len());
        completions[..count].fill_with(|| queue.pop_front().unwrap());
        Ok(count)
    }

    fn create_cq(&self, _: &(), _: u32, _: Option<(&(), u64)>) -> Result<usize> {
        Ok(add(&mut self.0.borrow_mut().cqs, VecDeque::new()))
    }
    fn create_srq(&self, _: &(), _: u32, _: u32) -> Result<usize> {
        Ok(add(&mut self.0.borrow_mut().srqs, VecDeque::new()))
    }
    fn create_qp(&self, _: &(), config: &QpConfig<'_, usize, usize>) -> Result<usize> {
        let qp = QueuePair {
            cq: *config.send_cq,
            srq: *config.srq.unwrap(),
            peer: 0,
            capacity: config.capacity,
        };
        Ok(add(&mut self.0.borrow_mut().qps, qp))
    }
    fn modify_qp(&self, &qp: &usize, attributes: &QpAttributes) -> Result<()> {
        if let Some(peer) = attributes.peer_qp {
            self.0.borrow_mut().qps[qp].peer = peer as usize;
        }
        Ok(())
    }
    fn qp_number(&self, &qp: &usize) -> u32 {
        qp as u32
    }
    fn qp_capacity(&self, &qp: &usize) -> Capacity {
        self.0.borrow().qps[qp].capacity
    }
    fn device_names(&self) -> Result<Arc<[String]>> {
        Ok([NIC.to_owned()].into())
    }
    fn open(&self, _: &str) -> Result<()> {
        Ok(())
    }
    fn query_device(&self, _: &()) -> Result<DeviceInfo> {
        Ok(DeviceInfo {
            name: NIC.to_owned(),
            ports: 1,
            max_queue_depth: 1 << 15,
            max_sges: 1,
            max_cq_entries: 1 << 20,
            max_srq_depth: 1 << 15,
            ..DeviceInfo::default()
        })
    }
    fn query_port(&self, _: &(), _: u8) -> Result<PortInfo> {
        Ok(PortInfo {
            state: PortState::Active,
            lid: 1,
            mtu_bytes: 4096,
            max_message_bytes: 1 << 30,
            ..PortInfo::default()
        })
    }
    fn query_gids(&self, _: &(), _: u8) -> Result<Vec<GidEntry>> {
        Ok(vec![GidEntry { index: 0, gid: Gid([1; 16]), kind: GidKind::InfiniBand }])
    }
    fn poll_async_event(&self, _: &()) -> Result<Option<AsyncEvent>> {
        Ok(None)
    }
    fn create_domain(&self, _: &()) -> Result<()> {
        Ok(())
    }
    unsafe fn register(&self, _: &(), _: Span, _: Access) -> Result<()> {
        Ok(())
    }
    fn supports_dmabuf(&self, _: &()) -> bool {
        false
    }
    fn keys(&self, _: &()) -> Keys {
        Keys { local: LocalKey(0x18_2e00), remote: RemoteKey(0x18_2e00) }
    }

    fn port_counters(&self, _: &(), _: u8) -> Result<Vec<(String, u64)>> {
        unused()
    }
    fn destroy_domain(&self, _: ()) -> Result<()> {
        unused()
    }
    unsafe fn register_dmabuf(&self, _: &(), _: &DmaBuf, _: u64, _: Span, _: Access) -> Result<()> {
        unused()
    }
    fn deregister(&self, _: ()) -> Result<()> {
        unused()
    }
    fn create_notifier(&self, _: &()) -> Result<()> {
        unused()
    }
    fn destroy_notifier(&self, _: ()) -> Result<()> {
        unused()
    }
    fn cq_capacity(&self, _: &usize) -> u32 {
        unused()
    }
    fn arm(&self, _: &usize, _: bool) -> Result<()> {
        unused()
    }
    fn wait_cq_event(&self, _: &(), _: Time) -> Result<Option<u64>> {
        unused()
    }
    fn ack_cq_events(&self, _: &usize, _: u32) {
        unused()
    }
    fn destroy_cq(&self, _: usize) -> Result<()> {
        unused()
    }
    fn srq_capacity(&self, _: &usize) -> u32 {
        unused()
    }
    fn arm_srq(&self, _: &usize, _: u32) -> Result<()> {
        unused()
    }
    fn destroy_srq(&self, _: usize) -> Result<()> {
        unused()
    }
    fn qp_state(&self, _: &usize) -> Result<QpState> {
        unused()
    }
    fn writes_land_in_order(&self, _: &usize) -> bool {
        unused()
    }
    unsafe fn post_recv(&self, _: &usize, _: &[RecvRequest<'_>]) -> Result<(), PostError> {
        unused()
    }
}

fn add<T>(list: &mut Vec<T>, item: T) -> usize {
    list.push(item);
    list.len() - 1
}
fn unused() -> ! {
    unreachable!("the channel does not make this call")
}
