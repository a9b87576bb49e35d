//! libibverbs with reliable-connected queue pairs, as a trait.

mod device;
mod queue_pair;
mod work;

use std::sync::Arc;

pub use device::{
    Access, AsyncEvent, DeviceInfo, Family, Gid, GidEntry, GidKind, Keys, LinkLayer, LocalKey,
    PortInfo, PortState, RemoteKey,
};
pub use queue_pair::{Capacity, PeerAddress, QpAttributes, QpConfig, QpState, Route};
pub use work::{
    Completion, Failure, Immediate, Operation, Payload, PostError, RecvRequest, Remote, SendFlags,
    SendRequest, Sge, Status, Work,
};

use super::gpu::DmaBuf;
use super::{Result, Span};
use crate::Time;

/// Every RDMA NIC that a process sees.
///
/// Dropping a handle destroys its object once its children are gone. The `destroy_*` calls insist
/// on doing so now, and fail with `EBUSY` if a child lives (V41); the handle is then just dropped.
#[cfg_attr(any(test, feature = "mock"), mockall::automock(
    type Device = u64; type Domain = u64; type Region = u64; type Cq = u64; type Qp = u64;
    type Srq = u64; type Notifier = u64;
))]
pub trait Verbs: Send + Sync + 'static {
    /// An open NIC.
    type Device: Send + Sync + 'static;
    /// A protection domain.
    type Domain: Send + Sync + 'static;
    /// A memory region. Dropping it deregisters, without waiting for posted requests (V40).
    type Region: Send + Sync + 'static;
    /// A completion queue.
    type Cq: Send + Sync + 'static;
    /// A queue pair. Dropping it discards its requests and frees their buffers for reuse (V42).
    type Qp: Send + Sync + 'static;
    /// A shared receive queue.
    type Srq: Send + Sync + 'static;
    /// A completion channel.
    type Notifier: Send + Sync + 'static;

    /// The names of the NICs that the library lists, which may be none.
    fn device_names(&self) -> Result<Arc<[String]>>;
    /// Opens a NIC by name.
    fn open(&self, name: &str) -> Result<Self::Device>;
    /// A NIC's identity and limits.
    fn query_device(&self, device: &Self::Device) -> Result<DeviceInfo>;
    /// A port's present state. Ports count from 1.
    fn query_port(&self, device: &Self::Device, port: u8) -> Result<PortInfo>;
    /// The entries of a port's GID table that are in use.
    fn query_gids(&self, device: &Self::Device, port: u8) -> Result<Vec<GidEntry>>;
    /// A port's error counters, by their sysfs names.
    fn port_counters(&self, device: &Self::Device, port: u8) -> Result<Vec<(String, u64)>>;
    /// The next asynchronous event, already acknowledged, if there is one (V37).
    fn poll_async_event(&self, device: &Self::Device) -> Result<Option<AsyncEvent>>;

    /// A new protection domain.
    fn create_domain(&self, device: &Self::Device) -> Result<Self::Domain>;
    /// Destroys a protection domain now.
    fn destroy_domain(&self, domain: Self::Domain) -> Result<()>;

    /// `ibv_reg_mr`. GPU memory needs a peer-memory module (G1).
    ///
    /// # Safety
    /// The memory stays allocated until the region is dropped (G7, M7). Whoever has the remote key
    /// can use the remote rights at any time until then.
    unsafe fn register(
        &self,
        domain: &Self::Domain,
        span: Span,
        access: Access,
    ) -> Result<Self::Region>;
    /// `ibv_reg_dmabuf_mr` of the bytes at `offset` in `dmabuf`, which requests then name by the
    /// addresses of `span` (G2).
    ///
    /// # Safety
    /// As for [`register`](Self::register).
    unsafe fn register_dmabuf(
        &self,
        domain: &Self::Domain,
        dmabuf: &DmaBuf,
        offset: u64,
        span: Span,
        access: Access,
    ) -> Result<Self::Region>;
    /// Whether the library, the kernel and the NIC all take dma-buf registrations.
    fn supports_dmabuf(&self, domain: &Self::Domain) -> bool;
    /// A region's keys.
    fn keys(&self, region: &Self::Region) -> Keys;
    /// Deregisters a region, as dropping it does, and names the call site in findings.
    fn deregister(&self, region: Self::Region) -> Result<()>;

    /// A new completion channel.
    fn create_notifier(&self, device: &Self::Device) -> Result<Self::Notifier>;
    /// Destroys a completion channel now.
    fn destroy_notifier(&self, notifier: Self::Notifier) -> Result<()>;
    /// A queue of at least `entries` completions. Its events go to the notifier, with the number.
    fn create_cq<'a>(
        &self,
        device: &Self::Device,
        entries: u32,
        notify: Option<(&'a Self::Notifier, u64)>,
    ) -> Result<Self::Cq>;
    /// How many completions the queue really holds (V9).
    fn cq_capacity(&self, cq: &Self::Cq) -> u32;
    /// Moves completions into the start of `completions`, oldest first, and counts them.
    fn poll(&self, cq: &Self::Cq, completions: &mut [Completion]) -> Result<usize>;
    /// Asks for one event at the next completion, or the next solicited or failed one (V36).
    fn arm(&self, cq: &Self::Cq, solicited_only: bool) -> Result<()>;
    /// Waits for an event and returns its queue's number, or `None` at the deadline.
    fn wait_cq_event(&self, notifier: &Self::Notifier, deadline: Time) -> Result<Option<u64>>;
    /// Acknowledges events. Destroying a queue blocks until all of its are acknowledged (V41).
    fn ack_cq_events(&self, cq: &Self::Cq, count: u32);
    /// Destroys a completion queue now.
    fn destroy_cq(&self, cq: Self::Cq) -> Result<()>;

    /// A queue of at least `depth` receives of up to `sges` entries, for several queue pairs.
    fn create_srq(&self, domain: &Self::Domain, depth: u32, sges: u32) -> Result<Self::Srq>;
    /// How many receives the queue really holds.
    fn srq_capacity(&self, srq: &Self::Srq) -> u32;
    /// Asks for one [`AsyncEvent::SrqLimitReached`] when fewer than `limit` receives are left.
    fn arm_srq(&self, srq: &Self::Srq, limit: u32) -> Result<()>;
    /// Destroys a shared receive queue now.
    fn destroy_srq(&self, srq: Self::Srq) -> Result<()>;

    /// A new queue pair, in the reset state.
    fn create_qp<'a>(
        &self,
        domain: &Self::Domain,
        config: &QpConfig<'a, Self::Cq, Self::Srq>,
    ) -> Result<Self::Qp>;
    /// The number that the peer and completions know a queue pair by.
    fn qp_number(&self, qp: &Self::Qp) -> u32;
    /// What the queue pair really holds, which can exceed what was asked for (V9).
    fn qp_capacity(&self, qp: &Self::Qp) -> Capacity;
    /// The queue pair's present state.
    fn qp_state(&self, qp: &Self::Qp) -> Result<QpState>;
    /// `ibv_modify_qp`; the attributes that are set form the mask (V1, V2).
    fn modify_qp(&self, qp: &Self::Qp, attributes: &QpAttributes) -> Result<()>;
    /// Whether the bytes of one write land in host memory in order (V24).
    fn writes_land_in_order(&self, qp: &Self::Qp) -> bool;

    /// Posts to the send queue, stopping at the first request that is refused (V8). A request of
    /// 4 GiB or more is refused with `EINVAL`, never cut short.
    ///
    /// # Safety
    /// A request's local memory is the NIC's until its completion, or a later one of this queue, is
    /// polled, or the queue pair is dropped (V11). Until then it stays allocated and registered,
    /// nobody writes a source, and nobody touches a destination. GPU work on it has finished (G8).
    unsafe fn post_send<'a>(
        &self,
        qp: &Self::Qp,
        requests: &[SendRequest<'a>],
    ) -> Result<(), PostError>;
    /// Posts to the receive queue, stopping at the first request that is refused (V8).
    ///
    /// # Safety
    /// As for a destination in [`post_send`](Self::post_send).
    unsafe fn post_recv<'a>(
        &self,
        qp: &Self::Qp,
        requests: &[RecvRequest<'a>],
    ) -> Result<(), PostError>;
    /// Posts to a shared receive queue, stopping at the first request that is refused (V8).
    ///
    /// # Safety
    /// As for [`post_recv`](Self::post_recv), until the shared queue is destroyed.
    unsafe fn post_srq_recv<'a>(
        &self,
        srq: &Self::Srq,
        requests: &[RecvRequest<'a>],
    ) -> Result<(), PostError>;
}
