//! Protection domains and memory regions.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr;

use gdrkit::backend::verbs::{Access, Family};
use gdrkit::backend::{Errno, Ptr};

use gdrkit_sim::nic::{Environment, Object, Refusal};
use ibverbs_sys::*;

use super::unmap::freed_while_registered;
use super::{Call, Failure, call, or_null, status};
use crate::caller::entries;
use crate::memory::Pin;
use crate::memory::cuda::Allocation;
use crate::memory::keep::Registered;

impl Call<'_> {
    fn register(
        &mut self,
        pd: *mut ibv_pd,
        address: u64,
        len: usize,
        iova: u64,
        flags: c_uint,
    ) -> Result<*mut ibv_mr, Failure> {
        let has = |flag: ibv_access_flags| flags & flag.0 != 0;
        if has(ibv_access_flags::IBV_ACCESS_ON_DEMAND) {
            return Err(Failure::unsupported("on-demand paging"));
        }
        let iova = if has(ibv_access_flags::IBV_ACCESS_ZERO_BASED) { 0 } else { iova };
        if address.max(iova).checked_add(len as u64).is_none() {
            return Err(Refusal::new(Errno::EINVAL, "the range leaves the address space").into());
        }
        let span = |start| Ptr::from_address(start).span(len as u64);
        let (access, domain) = (Access::from_bits_truncate(flags), self.id());
        let (model, wire) = self.model();
        model.check_registration(span(iova), access).map_err(Failure::of_misuse)?;
        let (writable, caller) = (access.contains(Access::LOCAL_WRITE), wire.origin());
        let pin = Pin::new(&mut wire.engines, span(address), iova, writable, caller)?;
        let forwarding = (!pin.whole.on_gpu()).then(|| pin.forwarding.clone());
        let keys = model.register(wire, domain, wire.shared.new_key(), (span(iova), pin), access);
        if let Some(forwarding) = forwarding {
            let registered = Registered { len: len as u64, caller, forwarding };
            self.process.registry.lock().insert((address, keys.local.0), registered);
        }
        let region = ibv_mr {
            context: self.context(),
            pd,
            addr: ptr::with_exposed_provenance_mut(address as usize),
            length: len,
            handle: keys.local.0,
            lkey: keys.local.0,
            rkey: keys.remote.0,
        };
        Ok(self.hand_out(Object::Region(keys.local.0), region))
    }

    /// The descriptor's pages cannot be reached without a kernel, so they are taken to be those at
    /// `iova`, as the users of CUDA's dma-bufs have them.
    fn check_dmabuf(&mut self, offset: u64, iova: u64, fd: c_int) -> Result<(), Failure> {
        let machine = &self.state.wire.setup.machine;
        if machine.limits(self.nic().device).family == Family::Rxe || !machine.cluster.gpu().dmabuf
        {
            return Err(Errno::EOPNOTSUPP.into());
        }
        // Programs probe for the call with a descriptor of -1.
        // SAFETY: it takes no pointer.
        if unsafe { libc::fcntl(fd, libc::F_GETFD) } == -1 {
            return Err(Errno::EBADF.into());
        }
        if offset % 4096 != iova % 4096 {
            return Err(Failure::invalid("the offset and the iova lie differently in a page (G2)"));
        }
        let lacking =
            || Failure::unsupported("dma-buf regions whose iova is not their CUDA address");
        Allocation::at(iova).map(drop).ok_or_else(lacking)
    }

    fn deregister(&mut self) -> Result<(), Failure> {
        let Some(Pin { whole, forwarding, .. }) = self.destroy()? else {
            return Ok(());
        };
        self.process.registry.lock().remove(&(whole.address, self.id() as u32));
        // A cache that compares buffer ids may keep freed GPU memory's region (G5): only a use is wrong.
        if !whole.on_gpu() && forwarding.get().is_none() && whole.check().is_err() {
            let (wire, len) = (&mut self.state.wire, whole.len as u64);
            let last = ("it is deregistered", wire.origin());
            wire.report(freed_while_registered(whole.address, len, whole.registered, last));
        }
        Ok(())
    }
}

fn register(
    pd: *mut ibv_pd,
    address: *mut c_void,
    len: usize,
    iova: u64,
    flags: c_uint,
) -> *mut ibv_mr {
    let address = address.expose_provenance() as u64;
    or_null(call("ibv_reg_mr", pd, |call| call.register(pd, address, len, iova, flags)))
}

entries! {
    #[unsafe(no_mangle)]
    fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
        or_null(call("ibv_alloc_pd", context, |call| {
            let (model, wire) = call.model();
            let id = model.create_domain(wire)?;
            Ok(call.hand_out(Object::Domain(id), ibv_pd { context, handle: id as u32 }))
        }))
    }

    #[unsafe(no_mangle)]
    fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int {
        status(call("ibv_dealloc_pd", pd, |call| call.destroy()))
    }

    #[unsafe(no_mangle)]
    fn ibv_reg_mr(pd: *mut ibv_pd, address: *mut c_void, len: usize, flags: c_uint) -> *mut ibv_mr {
        register(pd, address, len, address as u64, flags)
    }

    #[unsafe(no_mangle)]
    fn ibv_reg_mr_iova(pd: *mut ibv_pd, address: *mut c_void, len: usize, iova: u64, flags: c_uint) -> *mut ibv_mr {
        register(pd, address, len, iova, flags)
    }

    #[unsafe(no_mangle)]
    fn ibv_reg_mr_iova2(pd: *mut ibv_pd, address: *mut c_void, len: usize, iova: u64, flags: c_uint) -> *mut ibv_mr {
        register(pd, address, len, iova, flags)
    }

    #[unsafe(no_mangle)]
    fn ibv_reg_dmabuf_mr(pd: *mut ibv_pd, offset: u64, len: usize, iova: u64, fd: c_int, flags: c_uint) -> *mut ibv_mr {
        or_null(call("ibv_reg_dmabuf_mr", pd, |call| {
            call.check_dmabuf(offset, iova, fd)?;
            call.register(pd, iova, len, iova, flags)
        }))
    }

    #[unsafe(no_mangle)]
    fn ibv_dereg_mr(mr: *mut ibv_mr) -> c_int {
        status(call("ibv_dereg_mr", mr, |call| call.deregister()))
    }
}
