//! Protection domains and memory regions.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr;

use gdrkit::backend::verbs::{Access, Family};
use gdrkit::backend::{Errno, Ptr};
use gdrkit_sim::FindingKind;
use gdrkit_sim::nic::{Environment, Object, Refusal, Violation};
use ibverbs_sys::*;

use super::{Call, Failure, call, or_null, status};
use crate::caller::entries;
use crate::memory::Pin;
use crate::memory::cuda::Allocation;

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
        let iova = if has(ibv_access_flags::IBV_ACCESS_ZERO_BASED) {
            0
        } else {
            iova
        };
        if address.max(iova).checked_add(len as u64).is_none() {
            return Err(Refusal::new(Errno::EINVAL, "the range leaves the address space").into());
        }
        let span = |start| Ptr::from_address(start).span(len as u64);
        let (access, domain) = (Access::from_bits_truncate(flags), self.id());
        let (model, wire) = self.model();
        model
            .check_registration(span(iova), access)
            .map_err(Failure::of_misuse)?;
        let (writable, caller) = (access.contains(Access::LOCAL_WRITE), wire.origin());
        let pin = Pin::new(&mut wire.engines, span(address), iova, writable, caller)?;
        let keys = model.register(
            wire,
            domain,
            wire.shared.new_key(),
            (span(iova), pin),
            access,
        );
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
    fn check_dmabuf(&mut self, iova: u64, fd: c_int) -> Result<(), Failure> {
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
        let lacking =
            || Failure::unsupported("dma-buf regions whose iova is not their CUDA address");
        Allocation::at(iova).map(drop).ok_or_else(lacking)
    }

    fn deregister(&mut self) -> Result<(), Failure> {
        let freed = self
            .destroy()?
            .map(|pin| pin.whole)
            .filter(|whole| whole.check().is_err());
        if let Some(whole) = freed {
            let (wire, len, address) = (&mut self.state.wire, whole.len, whole.address);
            wire.report(Violation {
                kind: FindingKind::FreedWhileRegistered,
                summary: format!(
                    "{len} bytes at {address:#x} were freed while they were registered"
                ),
                evidence: vec![
                    ("the region was registered".to_owned(), whole.registered),
                    ("it is deregistered".to_owned(), wire.origin()),
                ],
            });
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
    or_null(call("ibv_reg_mr", pd, |call| {
        call.register(pd, address, len, iova, flags)
    }))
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
    fn ibv_reg_dmabuf_mr(pd: *mut ibv_pd, _offset: u64, len: usize, iova: u64, fd: c_int, flags: c_uint) -> *mut ibv_mr {
        or_null(call("ibv_reg_dmabuf_mr", pd, |call| {
            call.check_dmabuf(iova, fd)?;
            call.register(pd, iova, len, iova, flags)
        }))
    }

    #[unsafe(no_mangle)]
    fn ibv_dereg_mr(mr: *mut ibv_mr) -> c_int {
        status(call("ibv_dereg_mr", mr, |call| call.deregister()))
    }
}
