//! gdrkit's workspace as a `torch.cuda.memory.CUDAPluggableAllocator`. `gdrkit_torch.py` installs it.
//!
//! Each GPU gets one workspace at its first allocation. Every function may be called from any thread.
//! A failure goes to the [error handler](gdrkit_torch_set_error_handler), or else to standard error.

mod device;

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr;

use device::{Device, Error};
use gdrkit_hw::cudarc::driver::sys::CUstream;
use parking_lot::Mutex;

/// Takes a message that lasts for the call. It may throw a C++ exception.
pub type ErrorHandler = unsafe extern "C-unwind" fn(*const c_char);

static ERROR_HANDLER: Mutex<Option<ErrorHandler>> = Mutex::new(None);

/// Call this with no lock held.
fn raise<T>(result: Result<T, Error>) -> Option<T> {
    let error = match result {
        Ok(value) => return Some(value),
        Err(error) => error,
    };
    let handler = *ERROR_HANDLER.lock();
    match (handler, CString::new(format!("gdrkit: {error}"))) {
        // SAFETY: whoever set the handler vouched for it.
        (Some(handler), Ok(message)) => unsafe { handler(message.as_ptr()) },
        _ => eprintln!("gdrkit: {error}"),
    }
    None
}

/// Sets what is called when an operation fails. PyTorch does not check an allocation's result, so
/// the handler should throw.
///
/// # Safety
/// The handler may be called from any thread, from now on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gdrkit_torch_set_error_handler(handler: Option<ErrorHandler>) {
    *ERROR_HANDLER.lock() = handler;
}

/// Limits the workspaces that are created from now on, or with 0 lifts the limit.
#[unsafe(no_mangle)]
pub extern "C" fn gdrkit_torch_set_max_bytes(max_bytes: u64) {
    device::set_max_bytes(max_bytes);
}

/// `size` bytes for work on `stream`. It returns null for no bytes, and after a failure.
///
/// # Safety
/// `stream` is null or a stream of that GPU's primary context, and is never destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn gdrkit_torch_alloc(
    size: usize,
    gpu: c_int,
    stream: CUstream,
) -> *mut c_void {
    if size == 0 {
        return ptr::null_mut();
    }
    // SAFETY: passed on to the caller.
    let address =
        Device::get_or_create(gpu).and_then(|device| unsafe { device.alloc(size as u64, stream) });
    ptr::with_exposed_provenance_mut(raise(address).unwrap_or(0) as usize)
}

/// Frees a block once its streams are done with it. Destructors call this, so it never throws.
#[unsafe(no_mangle)]
pub extern "C" fn gdrkit_torch_free(
    block: *mut c_void,
    _size: usize,
    gpu: c_int,
    _stream: CUstream,
) {
    if let Some(Err(error)) =
        Device::get(gpu).map(|device| device.allocator.free(block.addr() as u64))
    {
        eprintln!("gdrkit: {error}");
    }
}

/// Declares that `stream` uses a block too. Memory from elsewhere is ignored, as PyTorch's own
/// allocator ignores it.
///
/// # Safety
/// `stream` is null or a stream of some GPU's primary context, and is never destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn gdrkit_torch_record_stream(block: *mut c_void, stream: CUstream) {
    // SAFETY: passed on to the caller.
    raise(unsafe { Device::record_stream(block.addr() as u64, stream) });
}

/// Ends a step on every GPU, so that steps that repeat can be planned.
#[unsafe(no_mangle)]
pub extern "C" fn gdrkit_torch_end_step() -> bool {
    succeeded(Device::all().try_for_each(|device| device.allocator.end_step()))
}

/// Gives free memory back to every GPU.
#[unsafe(no_mangle)]
pub extern "C" fn gdrkit_torch_trim() -> bool {
    succeeded(Device::all().try_for_each(|device| device.allocator.trim()))
}

/// For the functions that Python calls directly, through which nothing may be thrown.
fn succeeded(result: Result<(), impl std::fmt::Display>) -> bool {
    result.inspect_err(|error| eprintln!("gdrkit: {error}")).is_ok()
}

/// The fields of [`gdrkit::workspace::Stats`] that apply here.
#[repr(C)]
#[derive(Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Stats {
    pub live_bytes: u64,
    pub peak_live_bytes: u64,
    pub reserved_bytes: u64,
    pub peak_reserved_bytes: u64,
    pub driver_calls: u64,
    pub remapped_pages: u64,
    pub planned_steps: u64,
}

/// One GPU's figures, which are 0 before its first allocation.
#[unsafe(no_mangle)]
pub extern "C" fn gdrkit_torch_stats(gpu: c_int) -> Stats {
    let stats = Device::get(gpu).map(|device| device.allocator.stats()).unwrap_or_default();
    Stats {
        live_bytes: stats.live_bytes,
        peak_live_bytes: stats.peak_live_bytes,
        reserved_bytes: stats.reserved_bytes,
        peak_reserved_bytes: stats.peak_reserved_bytes,
        driver_calls: stats.driver_calls,
        remapped_pages: stats.remapped_pages,
        planned_steps: stats.planned_steps,
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    unsafe extern "C-unwind" fn throw(message: *const c_char) {
        // SAFETY: the library passes a C string.
        let message = unsafe { CStr::from_ptr(message) }.to_string_lossy().into_owned();
        std::panic::resume_unwind(Box::new(message));
    }

    #[test]
    fn a_failure_unwinds_from_the_handler_and_leaves_the_library_usable() {
        // SAFETY: the handler is sound on any thread, and the stream is null.
        unsafe {
            gdrkit_torch_set_error_handler(Some(throw));
            for _ in 0..2 {
                let thrown =
                    std::panic::catch_unwind(|| gdrkit_torch_alloc(1, -1, ptr::null_mut()).addr());
                assert_eq!(
                    thrown.unwrap_err().downcast_ref::<String>().unwrap(),
                    "gdrkit: there is no GPU -1"
                );
            }
            assert!(gdrkit_torch_alloc(0, 0, ptr::null_mut()).is_null());
        }
        assert!(gdrkit_torch_end_step());
        assert_eq!(gdrkit_torch_stats(0).peak_live_bytes, 0);
    }
}
