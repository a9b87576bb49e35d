//! Preloading reaches programs that link libibverbs. This reaches those that `dlopen` it.
//!
//! The library cannot simply take libibverbs' name: the providers, librdmacm and perftest import
//! private symbols of the real one, which change with its releases.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;

use crate::caller::{Frame, detour};

pub fn next(name: &CStr) -> *mut c_void {
    // SAFETY: the name is a C string.
    unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) }
}

/// # Safety
/// `address` is 0 or that of a C string.
unsafe fn bytes<'a>(address: usize) -> &'a [u8] {
    match address {
        0 => &[],
        // SAFETY: see above.
        _ => unsafe { CStr::from_ptr(ptr::with_exposed_provenance(address)) }.to_bytes(),
    }
}

extern "C" fn route_dlopen(frame: &mut Frame) -> *mut c_void {
    // SAFETY: it is `dlopen`'s path.
    let path = unsafe { bytes(frame.arguments[0]) };
    let name = path.rsplit(|&byte| byte == b'/').next();
    if name.is_some_and(|name| name.starts_with(b"libibverbs.so")) {
        let mut own = MaybeUninit::<libc::Dl_info>::zeroed();
        // SAFETY: the address is in this library, so `dladdr` fills in its file's name.
        frame.arguments[0] = unsafe {
            libc::dladdr(next as *const c_void, own.as_mut_ptr());
            own.assume_init().dli_fname.expose_provenance()
        };
    }
    next(c"dlopen")
}

/// This library's symbols have no versions, and stand for the newest.
extern "C" fn route_dlvsym(frame: &Frame) -> *mut c_void {
    // SAFETY: it is `dlvsym`'s version.
    match unsafe { bytes(frame.arguments[2]) }.starts_with(b"IBVERBS_") {
        true => libc::dlsym as *mut c_void,
        false => next(c"dlvsym"),
    }
}

// These jump on, because the loader takes its search path from the return address.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlopen(_path: *const c_char, _flags: c_int) -> *mut c_void {
    detour!(route_dlopen)
}

#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlvsym(_: *mut c_void, _: *const c_char, _: *const c_char) -> *mut c_void {
    detour!(route_dlvsym)
}

/// Lets `gdrkit exec` tell this library from an empty or outdated build.
#[unsafe(no_mangle)]
extern "C" fn gdrkit_dropin_protocol() -> u32 {
    gdrkit_sim::exec::PROTOCOL
}
