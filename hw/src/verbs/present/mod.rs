//! The NIC half of a build with the `rdma` feature.
//!
//! Unless a comment says more, an `unsafe` block here passes live handles and pointers to locals.

mod device;
mod handles;
mod library;
mod queue_pair;
mod work;

use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::Arc;

use gdrkit::backend::gpu::DmaBuf;
use gdrkit::backend::verbs::{
    Access, AsyncEvent, Capacity, Completion, DeviceInfo, GidEntry, Keys, LocalKey, PortInfo,
    PostError, QpAttributes, QpConfig, QpState, RecvRequest, RemoteKey, SendRequest,
};
use gdrkit::backend::{Errno, Result, Span};
use gdrkit::{Time, Verbs};
use ibverbs_sys as sys;
use nix::poll::{PollFd, PollFlags, ppoll};

use super::Ibverbs;
use crate::host::idle;
use crate::host::memory::pointer;
use device::{DeviceList, never_block};
pub use handles::{Cq, Device, Domain, Notifier, Qp, Region, Srq};
use handles::{Object, Parent};

impl Ibverbs {
    #[track_caller]
    fn region(&self, call: &'static str, domain: &Domain, raw: *mut sys::ibv_mr) -> Result<Region> {
        let (raw, library) = (self.errors.created(call, raw)?, domain.object.library);
        // SAFETY: it has just been made.
        let sys::ibv_mr { lkey, rkey, .. } = *unsafe { raw.as_ref() };
        Ok(Region {
            object: Object::new(raw, library, library.ibv_dereg_mr, vec![domain.object.clone()]),
            keys: Keys { local: LocalKey(lkey), remote: RemoteKey(rkey) },
        })
    }

    /// Destroys the object of a handle that has been given up.
    #[track_caller]
    fn destroy<T>(&self, call: &'static str, object: Arc<Object<T>>) -> Result<()> {
        // SAFETY: handles cannot be cloned, so any other holder is a child.
        self.errors.status(call, unsafe { object.destroy() })
    }
}

impl Verbs for Ibverbs {
    type Device = Device;
    type Domain = Domain;
    type Region = Region;
    type Cq = Cq;
    type Qp = Qp;
    type Srq = Srq;
    type Notifier = Notifier;

    #[track_caller]
    fn device_names(&self) -> Result<Arc<[String]>> {
        Ok(DeviceList::get(self.errors)?.entries().map(|(name, _)| name).collect())
    }

    #[track_caller]
    fn open(&self, name: &str) -> Result<Device> {
        DeviceList::get(self.errors)?.open(self.errors, name)
    }

    #[track_caller]
    fn query_device(&self, device: &Device) -> Result<DeviceInfo> {
        device.info(self.errors)
    }

    #[track_caller]
    fn query_port(&self, device: &Device, port: u8) -> Result<PortInfo> {
        device.port(self.errors, port)
    }

    #[track_caller]
    fn query_gids(&self, device: &Device, port: u8) -> Result<Vec<GidEntry>> {
        device.gids(self.errors, port)
    }

    #[track_caller]
    fn port_counters(&self, device: &Device, port: u8) -> Result<Vec<(String, u64)>> {
        device.error_counters(self.errors, port)
    }

    #[track_caller]
    fn poll_async_event(&self, device: &Device) -> Result<Option<AsyncEvent>> {
        device.next_event(self.errors)
    }

    #[track_caller]
    fn create_domain(&self, device: &Device) -> Result<Domain> {
        let library = device.object.library;
        // SAFETY: see the module's comment.
        let raw = self
            .errors
            .created("ibv_alloc_pd", unsafe { (library.ibv_alloc_pd)(device.as_raw()) })?;
        Ok(Domain {
            object: Object::new(raw, library, library.ibv_dealloc_pd, vec![device.object.clone()]),
        })
    }

    #[track_caller]
    fn destroy_domain(&self, domain: Domain) -> Result<()> {
        self.destroy("ibv_dealloc_pd", domain.object)
    }

    #[track_caller]
    unsafe fn register(&self, domain: &Domain, span: Span, access: Access) -> Result<Region> {
        // Only this form drops optional flags, such as relaxed ordering, that the kernel lacks.
        let register = domain.object.library.ibv_reg_mr_iova2;
        // SAFETY: the caller vouches for the memory.
        let raw = unsafe {
            register(
                domain.as_raw(),
                pointer(span.ptr),
                span.len as usize,
                span.address(),
                access.bits(),
            )
        };
        self.region("ibv_reg_mr", domain, raw)
    }

    #[track_caller]
    unsafe fn register_dmabuf(
        &self,
        domain: &Domain,
        dmabuf: &DmaBuf,
        offset: u64,
        span: Span,
        access: Access,
    ) -> Result<Region> {
        let Some(register) = domain.object.library.ibv_reg_dmabuf_mr else {
            let error = self.errors.of("ibv_reg_dmabuf_mr", Errno::EOPNOTSUPP);
            return Err(error.with_detail("this libibverbs is older than rdma-core 34"));
        };
        // SAFETY: the caller vouches for the memory.
        let raw = unsafe {
            register(
                domain.as_raw(),
                offset,
                span.len as usize,
                span.address(),
                dmabuf.fd,
                access.bits() as c_int,
            )
        };
        self.region("ibv_reg_dmabuf_mr", domain, raw)
    }

    fn supports_dmabuf(&self, domain: &Domain) -> bool {
        // A stack that has the call gets as far as refusing the arguments.
        // SAFETY: no memory is named.
        let probe = unsafe {
            self.register_dmabuf(domain, &DmaBuf { fd: -1 }, 0, Span::default(), Access::empty())
        };
        let unsupported =
            [Errno::EOPNOTSUPP, Errno::EPROTONOSUPPORT, Errno::ENOSYS, Errno(libc::ENOTTY)];
        !probe.is_err_and(|error| unsupported.iter().any(|&errno| error.is(errno)))
    }

    #[inline]
    fn keys(&self, region: &Region) -> Keys {
        region.keys
    }

    #[track_caller]
    fn deregister(&self, region: Region) -> Result<()> {
        self.destroy("ibv_dereg_mr", region.object)
    }

    #[track_caller]
    fn create_notifier(&self, device: &Device) -> Result<Notifier> {
        let library = device.object.library;
        // SAFETY: see the module's comment.
        unsafe {
            let raw = self.errors.created(
                "ibv_create_comp_channel",
                (library.ibv_create_comp_channel)(device.as_raw()),
            )?;
            let object = Object::new(
                raw,
                library,
                library.ibv_destroy_comp_channel,
                vec![device.object.clone()],
            );
            never_block(self.errors, raw.as_ref().fd)?;
            Ok(Notifier { object })
        }
    }

    #[track_caller]
    fn destroy_notifier(&self, notifier: Notifier) -> Result<()> {
        self.destroy("ibv_destroy_comp_channel", notifier.object)
    }

    #[track_caller]
    fn create_cq(
        &self,
        device: &Device,
        entries: u32,
        notify: Option<(&Notifier, u64)>,
    ) -> Result<Cq> {
        let (library, entries) = (device.object.library, entries.try_into().unwrap_or(c_int::MAX));
        let (channel, number) =
            notify.map_or((ptr::null_mut(), 0), |(notifier, number)| (notifier.as_raw(), number));
        let mut parents: Vec<Parent> = vec![device.object.clone()];
        parents.extend(notify.map(|(notifier, _)| notifier.object.clone() as Parent));
        // SAFETY: the library only hands the number back.
        unsafe {
            let raw = (library.ibv_create_cq)(
                device.as_raw(),
                entries,
                ptr::without_provenance_mut(number as usize),
                channel,
                0,
            );
            let raw = self.errors.created("ibv_create_cq", raw)?;
            Ok(Cq {
                capacity: raw.as_ref().cqe as u32,
                object: Object::new(raw, library, library.ibv_destroy_cq, parents),
            })
        }
    }

    #[inline]
    fn cq_capacity(&self, cq: &Cq) -> u32 {
        cq.capacity
    }

    #[inline]
    #[track_caller]
    fn poll(&self, cq: &Cq, completions: &mut [Completion]) -> Result<usize> {
        // SAFETY: see the module's comment.
        unsafe { work::poll(self.errors, cq.as_raw(), completions) }
    }

    #[inline]
    #[track_caller]
    fn arm(&self, cq: &Cq, solicited_only: bool) -> Result<()> {
        // SAFETY: see the module's comment.
        self.errors.status("ibv_req_notify_cq", unsafe {
            let arm = (*(*cq.as_raw()).context).ops.req_notify_cq.expect("every provider arms");
            arm(cq.as_raw(), solicited_only.into())
        })
    }

    #[track_caller]
    fn wait_cq_event(&self, notifier: &Notifier, deadline: Time) -> Result<Option<u64>> {
        let (channel, mut cq, mut number) = (notifier.as_raw(), ptr::null_mut(), ptr::null_mut());
        loop {
            // SAFETY: see the module's comment.
            let status = unsafe {
                (notifier.object.library.ibv_get_cq_event)(channel, &mut cq, &mut number)
            };
            match self.errors.status("ibv_get_cq_event", status) {
                Err(error) if error.is(Errno::EAGAIN) => {}
                outcome => return outcome.map(|()| Some(number.addr() as u64)),
            }
            let left = deadline - idle::now();
            if left.is_zero() {
                return Ok(None);
            }
            // SAFETY: the channel keeps its descriptor open.
            let fd = unsafe { BorrowedFd::borrow_raw((*channel).fd) };
            match ppoll(&mut [PollFd::new(fd, PollFlags::POLLIN)], Some(left.into()), None) {
                Ok(_) | Err(nix::Error::EINTR) => {}
                Err(error) => return self.errors.os("ppoll", Err(error)),
            }
        }
    }

    fn ack_cq_events(&self, cq: &Cq, count: u32) {
        // SAFETY: see the module's comment.
        unsafe { (cq.object.library.ibv_ack_cq_events)(cq.as_raw(), count) }
    }

    #[track_caller]
    fn destroy_cq(&self, cq: Cq) -> Result<()> {
        self.destroy("ibv_destroy_cq", cq.object)
    }

    #[track_caller]
    fn create_srq(&self, domain: &Domain, depth: u32, sges: u32) -> Result<Srq> {
        let library = domain.object.library;
        let attr = sys::ibv_srq_attr { max_wr: depth, max_sge: sges, srq_limit: 0 };
        let mut attributes = sys::ibv_srq_init_attr { srq_context: ptr::null_mut(), attr };
        // SAFETY: see the module's comment.
        let raw = self.errors.created("ibv_create_srq", unsafe {
            (library.ibv_create_srq)(domain.as_raw(), &mut attributes)
        })?;
        Ok(Srq {
            object: Object::new(raw, library, library.ibv_destroy_srq, vec![domain.object.clone()]),
            capacity: attributes.attr.max_wr,
        })
    }

    #[inline]
    fn srq_capacity(&self, srq: &Srq) -> u32 {
        srq.capacity
    }

    #[track_caller]
    fn arm_srq(&self, srq: &Srq, limit: u32) -> Result<()> {
        let mut attributes = sys::ibv_srq_attr { srq_limit: limit, ..Default::default() };
        // SAFETY: see the module's comment.
        let status = unsafe {
            (srq.object.library.ibv_modify_srq)(
                srq.as_raw(),
                &mut attributes,
                sys::IBV_SRQ_LIMIT as c_int,
            )
        };
        self.errors.status("ibv_modify_srq", status)
    }

    #[track_caller]
    fn destroy_srq(&self, srq: Srq) -> Result<()> {
        self.destroy("ibv_destroy_srq", srq.object)
    }

    #[track_caller]
    fn create_qp(&self, domain: &Domain, config: &QpConfig<'_, Cq, Srq>) -> Result<Qp> {
        queue_pair::create(self.errors, domain, config)
    }

    #[inline]
    fn qp_number(&self, qp: &Qp) -> u32 {
        qp.number
    }

    #[inline]
    fn qp_capacity(&self, qp: &Qp) -> Capacity {
        qp.capacity
    }

    #[track_caller]
    fn qp_state(&self, qp: &Qp) -> Result<QpState> {
        let (mut attributes, mut initial) =
            (sys::ibv_qp_attr::default(), sys::ibv_qp_init_attr::default());
        let mask = sys::ibv_qp_attr_mask::IBV_QP_STATE.0 as c_int;
        // SAFETY: see the module's comment.
        let status = unsafe {
            (qp.object.library.ibv_query_qp)(qp.as_raw(), &mut attributes, mask, &mut initial)
        };
        self.errors.status("ibv_query_qp", status)?;
        Ok(queue_pair::state_of(attributes.qp_state))
    }

    #[track_caller]
    fn modify_qp(&self, qp: &Qp, attributes: &QpAttributes) -> Result<()> {
        let Some((mut raw, mask)) = queue_pair::raw_attributes(attributes) else {
            let error = self.errors.of("ibv_modify_qp", Errno::EINVAL);
            return Err(error.with_detail("an MTU is 256, 512, 1024, 2048 or 4096 bytes"));
        };
        // SAFETY: see the module's comment.
        self.errors.status("ibv_modify_qp", unsafe {
            (qp.object.library.ibv_modify_qp)(qp.as_raw(), &mut raw, mask)
        })
    }

    fn writes_land_in_order(&self, qp: &Qp) -> bool {
        let query = qp.object.library.ibv_query_qp_data_in_order;
        // SAFETY: see the module's comment.
        query.is_some_and(
            |query| unsafe { query(qp.as_raw(), sys::ibv_wr_opcode::IBV_WR_RDMA_WRITE, 0) } == 1,
        )
    }

    #[inline]
    #[track_caller]
    unsafe fn post_send(&self, qp: &Qp, requests: &[SendRequest<'_>]) -> Result<(), PostError> {
        let qp = qp.as_raw();
        // SAFETY: the caller vouches for the memory.
        work::post(self.errors, "ibv_post_send", requests, |list, refused| unsafe {
            (*(*qp).context).ops.post_send.expect("every provider posts")(qp, list, refused)
        })
    }

    #[inline]
    #[track_caller]
    unsafe fn post_recv(&self, qp: &Qp, requests: &[RecvRequest<'_>]) -> Result<(), PostError> {
        let qp = qp.as_raw();
        // SAFETY: the caller vouches for the memory.
        work::post(self.errors, "ibv_post_recv", requests, |list, refused| unsafe {
            (*(*qp).context).ops.post_recv.expect("every provider posts")(qp, list, refused)
        })
    }

    #[inline]
    #[track_caller]
    unsafe fn post_srq_recv(
        &self,
        srq: &Srq,
        requests: &[RecvRequest<'_>],
    ) -> Result<(), PostError> {
        let srq = srq.as_raw();
        // SAFETY: the caller vouches for the memory.
        work::post(self.errors, "ibv_post_srq_recv", requests, |list, refused| unsafe {
            (*(*srq).context).ops.post_srq_recv.expect("a provider that made one posts to it")(
                srq, list, refused,
            )
        })
    }
}
