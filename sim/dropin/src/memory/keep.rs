//! The pages of a region outlast an `munmap`, as pinned ones do (M7): they move out of the way.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::ops::Range;
use std::ptr;
use std::sync::{Arc, OnceLock};

use crate::caller::Caller;

/// Pages that the program has unmapped.
pub struct Kept {
    from: u64,
    to: u64,
    len: usize,
}

impl Kept {
    /// Unmaps a range by moving it, which fails if it is not one mapping.
    ///
    /// # Safety
    /// The program has given the range up.
    pub unsafe fn take(address: *mut c_void, len: usize) -> Option<Self> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: the new range is this value's own; see above for the old one.
        unsafe {
            let to = libc::mmap(ptr::null_mut(), len, libc::PROT_NONE, flags, -1, 0);
            let kept = (to != libc::MAP_FAILED).then(|| Self {
                from: address.addr() as u64,
                to: to.expose_provenance() as u64,
                len,
            })?;
            let moved =
                libc::mremap(address, len, len, libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED, to);
            (moved == to).then_some(kept)
        }
    }

    pub fn new_address(&self, old: u64) -> u64 {
        old - self.from + self.to
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        // SAFETY: this value owns the range.
        unsafe { libc::syscall(libc::SYS_munmap, self.to, self.len) };
    }
}

/// Where a region's pages have gone, if they have.
pub type Forwarding = Arc<OnceLock<Arc<Kept>>>;

#[derive(Clone)]
pub struct Registered {
    pub len: u64,
    pub caller: Caller,
    pub forwarding: Forwarding,
}

/// The regions in host memory, by their address and key.
pub type Registry = BTreeMap<(u64, u32), Registered>;

/// Those that lie wholly in `range`, and still have their pages there.
pub fn within(registry: &Registry, range: Range<u64>) -> Vec<Registered> {
    let starting = registry.range((range.start, 0)..(range.end, 0));
    starting
        .filter(|((address, _), region)| {
            address + region.len <= range.end && region.forwarding.get().is_none()
        })
        .map(|(_, region)| region.clone())
        .collect()
}
