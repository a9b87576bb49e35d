//! The library's objects. Each keeps its parents alive, so every drop order is clean.

use std::ffi::c_int;
use std::path::PathBuf;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use gdrkit::backend::verbs::{Capacity, Keys};
use ibverbs_sys::{ibv_comp_channel, ibv_context, ibv_cq, ibv_mr, ibv_pd, ibv_qp, ibv_srq};

use super::library::Library;

/// Anything that an object needs to outlive it.
pub(super) type Parent = Arc<dyn Send + Sync>;

/// An object, destroyed at the latest when this is dropped, and before its parents.
pub(super) struct Object<T> {
    raw: NonNull<T>,
    pub(super) library: &'static Library,
    destructor: unsafe extern "C" fn(*mut T) -> c_int,
    destroyed: AtomicBool,
    _parents: Vec<Parent>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl<T> Send for Object<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Object<T> {}

impl<T> Object<T> {
    pub(super) fn new(
        raw: NonNull<T>,
        library: &'static Library,
        destructor: unsafe extern "C" fn(*mut T) -> c_int,
        parents: Vec<Parent>,
    ) -> Arc<Self> {
        let destroyed = AtomicBool::new(false);
        Arc::new(Self { raw, library, destructor, destroyed, _parents: parents })
    }

    #[inline]
    pub(super) fn raw(&self) -> *mut T {
        self.raw.as_ptr()
    }

    /// Asks the library to destroy it now, which the library refuses while it has children.
    ///
    /// # Safety
    /// Only children, which never use their parent's pointer, are left holding it.
    pub(super) unsafe fn destroy(&self) -> c_int {
        // SAFETY: it is live, and nobody else uses it.
        let status = unsafe { (self.destructor)(self.raw()) };
        self.destroyed.store(status == 0, Ordering::Relaxed);
        status
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        if !*self.destroyed.get_mut() {
            // SAFETY: this is the last holder. With no children left, only a dead device refuses.
            unsafe { self.destroy() };
        }
    }
}

impl<T> std::fmt::Debug for Object<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.raw.fmt(f)
    }
}

macro_rules! handles {
    ($($(#[$doc:meta])* $handle:ident($raw:ty) { $($field:ident: $type:ty),* })*) => {$(
        $(#[$doc])*
        #[derive(Debug)]
        pub struct $handle {
            pub(super) object: Arc<Object<$raw>>,
            $(pub(super) $field: $type,)*
        }

        impl $handle {
            /// The library's own object, for calls that the trait lacks. It is valid while this
            /// handle lives.
            #[inline]
            pub fn as_raw(&self) -> *mut $raw {
                self.object.raw()
            }
        }
    )*};
}

handles! {
    /// An open NIC.
    Device(ibv_context) { name: String, sysfs: PathBuf }
    /// A protection domain.
    Domain(ibv_pd) {}
    /// A memory region.
    Region(ibv_mr) { keys: Keys }
    /// A completion channel.
    Notifier(ibv_comp_channel) {}
    /// A completion queue.
    Cq(ibv_cq) { capacity: u32 }
    /// A shared receive queue.
    Srq(ibv_srq) { capacity: u32 }
    /// A reliable-connected queue pair.
    Qp(ibv_qp) { number: u32, capacity: Capacity }
}
