//! GPU memory in another process: CUDA IPC for plain allocations, a descriptor for virtual memory.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr;

use cudarc::driver::sys;
use gdrkit::Gpu;
use gdrkit::backend::{CudaCode, Ptr, Result, Span};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::courier::{Offer, Ticket};
use super::driver::call;
use super::{Cuda, Physical, pointer};
use crate::host::memory::pointer as raw_pointer;

const DESCRIPTOR: sys::CUmemAllocationHandleType =
    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// How each import was made, by its address. The driver gives a repeated IPC import the same one.
static IMPORTS: Mutex<BTreeMap<u64, Import>> = Mutex::new(BTreeMap::new());

enum Import {
    Plain { gpu: usize, count: usize },
    Virtual { len: u64 },
}

/// Keeps an exported handle valid.
#[derive(Debug)]
pub struct Export {
    _offer: Option<Offer>,
}

#[derive(Serialize, Deserialize)]
enum Handle {
    Plain { ipc: [[u8; 32]; 2], len: u64 },
    Virtual { ticket: Ticket, len: u64 },
}

impl Cuda {
    #[track_caller]
    pub(super) fn export_memory(&self, ptr: Ptr) -> Result<(Export, Vec<u8>)> {
        let _current = self.enter_owner(&[ptr])?;
        let (info, is_virtual) = pointer::info(self.errors, ptr)?;
        let Span { ptr: start, len } = info.range;
        let (offer, handle) = if is_virtual {
            let (mut raw, mut fd) = (0, -1);
            // SAFETY: the pointers are to live values, and the new descriptor is this call's.
            let fd = unsafe {
                call!(self.errors, cuMemRetainAllocationHandle(&mut raw, raw_pointer(start)))?;
                let physical = Physical { raw, len };
                call!(
                    self.errors,
                    cuMemExportToShareableHandle((&raw mut fd).cast(), physical.raw, DESCRIPTOR, 0)
                )?;
                OwnedFd::from_raw_fd(fd)
            };
            let offer = self.errors.os("listen", Offer::new(fd))?;
            let ticket = offer.0;
            (Some(offer), Handle::Virtual { ticket, len })
        } else {
            let mut ipc = [[0; 32]; 2];
            // SAFETY: a handle is 64 bytes.
            unsafe { call!(self.errors, cuIpcGetMemHandle((&raw mut ipc).cast(), start.address))? };
            (None, Handle::Plain { ipc, len })
        };
        let bytes = postcard::to_stdvec(&handle).expect("plain data serialises");
        Ok((Export { _offer: offer }, bytes))
    }

    #[track_caller]
    pub(super) fn import_memory(&self, gpu: usize, handle: &[u8]) -> Result<Span> {
        let _current = self.enter(gpu)?;
        match self.decode(handle)? {
            Handle::Plain { ipc, len } => Ok(self.import_plain(gpu, ipc)?.span(len)),
            Handle::Virtual { ticket, len } => self.import_virtual(gpu, ticket, len),
        }
    }

    #[track_caller]
    pub(super) fn import_mapped_memory(
        &self,
        gpu: usize,
        handle: &[u8],
    ) -> Result<Option<(Physical, u64)>> {
        let _current = self.enter(gpu)?;
        match self.decode(handle)? {
            Handle::Plain { .. } => Ok(None),
            Handle::Virtual { ticket, len } => Ok(Some((self.fetch_physical(ticket, len)?, len))),
        }
    }

    #[track_caller]
    fn decode(&self, handle: &[u8]) -> Result<Handle> {
        let Ok(handle) = postcard::from_bytes(handle) else {
            let error = (self.errors).of("cuIpcOpenMemHandle", CudaCode::INVALID_VALUE);
            return Err(error.with_detail("the bytes are not an exported handle"));
        };
        Ok(handle)
    }

    #[track_caller]
    fn import_plain(&self, gpu: usize, ipc: [[u8; 32]; 2]) -> Result<Ptr> {
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        let mut address = 0;
        let mut imports = IMPORTS.lock();
        // SAFETY: a handle is any 64 bytes, which the driver checks.
        unsafe {
            let handle: sys::CUipcMemHandle = std::mem::transmute(ipc);
            call!(self.errors, cuIpcOpenMemHandle_v2(&mut address, handle, flags))?;
        }
        if let Import::Plain { count, .. } =
            imports.entry(address).or_insert(Import::Plain { gpu, count: 0 })
        {
            *count += 1;
        }
        Ok(Ptr::from_address(address))
    }

    #[track_caller]
    fn fetch_physical(&self, ticket: Ticket, len: u64) -> Result<Physical> {
        let exporter = "the exporting process, which must share this one's network namespace";
        let fd = self.errors.os_on("connect", exporter, ticket.fetch())?;
        let (mut raw, shareable) = (0, ptr::without_provenance_mut(fd.as_raw_fd() as usize));
        // SAFETY: the driver takes the descriptor's number in place of a pointer.
        unsafe {
            call!(self.errors, cuMemImportFromShareableHandle(&mut raw, shareable, DESCRIPTOR))?
        };
        Ok(Physical { raw, len })
    }

    #[track_caller]
    fn import_virtual(&self, gpu: usize, ticket: Ticket, len: u64) -> Result<Span> {
        let physical = self.fetch_physical(ticket, len)?;
        let span = self.reserve(len)?;
        // SAFETY: the reservation is this call's, and nothing has used it.
        unsafe {
            if let Err(error) = self.map(span.ptr, &physical) {
                return self.unreserve(span).and(Err(error));
            }
            if let Err(error) = self.set_access(span, gpu) {
                return self.unmap(span).and(self.unreserve(span)).and(Err(error));
            }
        }
        IMPORTS.lock().insert(span.address(), Import::Virtual { len });
        Ok(span)
    }

    /// # Safety
    /// As for [`Gpu::close_import`].
    #[track_caller]
    pub(super) unsafe fn close_imported(&self, ptr: Ptr) -> Result<()> {
        self.driver()?;
        let mut imports = IMPORTS.lock();
        let import = imports.remove(&ptr.address);
        if let Some(Import::Plain { gpu, count: count @ 2.. }) = import {
            imports.insert(ptr.address, Import::Plain { gpu, count: count - 1 });
        }
        drop(imports);
        // SAFETY: the address is an import's, and the caller is done with it.
        unsafe {
            match import {
                Some(Import::Plain { gpu, .. }) => {
                    let _current = self.enter(gpu)?;
                    call!(self.errors, cuIpcCloseMemHandle(ptr.address))
                }
                Some(Import::Virtual { len }) => {
                    self.unmap(ptr.span(len)).and(self.unreserve(ptr.span(len)))
                }
                None => Err(self.errors.of("cuIpcCloseMemHandle", CudaCode::INVALID_VALUE)),
            }
        }
    }
}
