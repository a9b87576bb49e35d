//! The functions of libibverbs, and their ways of failing.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::NonNull;
use std::sync::LazyLock;

use gdrkit::backend::{DeviceError, Errno, Missing, Result};
use ibverbs_sys::*;

use crate::Errors;
use crate::library::functions;

functions! {
    /// What the library exports. Posting, polling and arming go through a device's own table.
    Library from "libibverbs.so.1" {
        fn ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
        fn ibv_free_device_list(*mut *mut ibv_device);
        fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
        fn ibv_close_device(*mut ibv_context) -> c_int;
        fn ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        fn ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
        fn _ibv_query_gid_ex(*mut ibv_context, u32, u32, *mut ibv_gid_entry, u32, usize) -> c_int;
        fn ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
        fn ibv_ack_async_event(*mut ibv_async_event);
        fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        fn ibv_dealloc_pd(*mut ibv_pd) -> c_int;
        fn ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
        fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
        fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
        fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
        fn ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
        fn ibv_destroy_cq(*mut ibv_cq) -> c_int;
        fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
        fn ibv_ack_cq_events(*mut ibv_cq, c_uint);
        fn ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
        fn ibv_modify_srq(*mut ibv_srq, *mut ibv_srq_attr, c_int) -> c_int;
        fn ibv_destroy_srq(*mut ibv_srq) -> c_int;
        fn ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
        fn ibv_query_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int, *mut ibv_qp_init_attr) -> c_int;
        fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
        optional fn ibv_reg_dmabuf_mr(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;
        optional fn ibv_query_qp_data_in_order(*mut ibv_qp, ibv_wr_opcode::Type, u32) -> c_int;
    }
}

static LIBRARY: LazyLock<Result<Library>> = LazyLock::new(|| {
    Library::load()
        .map_err(|detail| DeviceError::new("dlopen", Missing::VerbsLibrary).with_detail(detail))
});

impl Library {
    #[track_caller]
    pub(super) fn get(errors: Errors) -> Result<&'static Self> {
        errors.stored(&LIBRARY)
    }
}

/// The error that a status stands for. Most calls return it, some negate it, and some return -1.
#[cold]
pub(super) fn errno_of(status: c_int) -> Errno {
    match status {
        -1 => Errno(nix::Error::last_raw().saturating_abs()),
        _ => Errno(status.saturating_abs()),
    }
}

impl Errors {
    #[inline]
    #[track_caller]
    pub(super) fn status(self, call: &'static str, status: c_int) -> Result<()> {
        match status {
            0 => Ok(()),
            _ => Err(self.of(call, errno_of(status))),
        }
    }

    /// The result of a call that gives null and sets `errno` when it fails.
    #[track_caller]
    pub(super) fn created<T>(self, call: &'static str, object: *mut T) -> Result<NonNull<T>> {
        match NonNull::new(object) {
            Some(object) => Ok(object),
            None => Err(self.of(call, errno_of(-1))),
        }
    }
}
