//! `munmap`, which is where a program can be seen to free registered memory.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use gdrkit_sim::FindingKind;
use gdrkit_sim::nic::{Environment, Violation};

use crate::caller::{Caller, entries};
use crate::memory::keep::{self, Kept};
use crate::process::Process;

/// An allocator or a driver may unmap while it holds what a lock's owner waits for.
const PATIENCE: Duration = Duration::from_millis(200);

pub fn freed_while_registered(
    address: u64,
    len: u64,
    registered: Caller,
    last: (&str, Caller),
) -> Violation<Caller> {
    Violation {
        kind: FindingKind::FreedWhileRegistered,
        summary: format!("{len} bytes at {address:#x} were freed while they were registered"),
        evidence: vec![
            ("the region was registered".to_owned(), registered),
            (last.0.to_owned(), last.1),
        ],
    }
}

/// Unmaps the range if it holds regions, for which it keeps the pages.
///
/// # Safety
/// As for `munmap`.
unsafe fn unmap_registered(address: *mut c_void, len: usize) -> Option<()> {
    let (process, start) = (Process::started()?, address.addr() as u64);
    let range = start..start.checked_add(len as u64)?;
    let regions = keep::within(&*process.registry.try_lock_for(PATIENCE)?, range);
    let first = regions.first()?;
    let mut state = process.try_enter(PATIENCE)?;
    state.settle();
    let unmapped = ("it is unmapped", state.wire.origin());
    state.wire.report(freed_while_registered(start, len as u64, first.caller, unmapped));
    // SAFETY: see above.
    let kept = Arc::new(unsafe { Kept::take(address, len) }?);
    for region in regions {
        region.forwarding.get_or_init(|| Arc::clone(&kept));
    }
    Some(())
}

entries! {
    #[unsafe(no_mangle)]
    fn munmap(address: *mut c_void, len: usize) -> c_int {
        type Munmap = unsafe extern "C" fn(*mut c_void, usize) -> c_int;
        static NEXT: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
        if unmap_registered(address, len).is_some() {
            return 0;
        }
        if NEXT.load(Relaxed).is_null() {
            NEXT.store(crate::loader::next(c"munmap"), Relaxed);
        }
        std::mem::transmute::<*mut c_void, Munmap>(NEXT.load(Relaxed))(address, len)
    }
}
