//! Scoped slices over host memory.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use super::Host;
use crate::backend::Span;

/// What a view may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ViewMode {
    /// Read.
    Read,
    /// Read and write.
    Write,
}

/// An open view, as a backend sees it.
#[derive(Clone, Copy, Debug)]
pub struct RawView {
    /// The bytes.
    pub bytes: NonNull<[u8]>,
    /// The backend's own name for the view.
    pub token: u64,
}

/// Host memory as a slice, until this is dropped.
pub struct View<'a, H: Host> {
    host: &'a H,
    raw: RawView,
}

/// Host memory as a mutable slice, until this is dropped.
pub struct ViewMut<'a, H: Host>(pub(super) View<'a, H>);

impl<'a, H: Host> View<'a, H> {
    /// # Safety
    /// As for [`Host::open_view`].
    #[track_caller]
    pub(super) unsafe fn open(host: &'a H, span: Span, mode: ViewMode) -> Self {
        // SAFETY: passed on to the caller.
        let raw = unsafe { host.open_view(span, mode) };
        Self { host, raw }
    }
}

impl<H: Host> Deref for View<'_, H> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the view is open, and whoever opened it keeps writers away.
        unsafe { self.raw.bytes.as_ref() }
    }
}

impl<H: Host> Deref for ViewMut<'_, H> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl<H: Host> DerefMut for ViewMut<'_, H> {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the view is open for writing, and whoever opened it keeps all others away.
        unsafe { self.0.raw.bytes.as_mut() }
    }
}

impl<H: Host> Drop for View<'_, H> {
    fn drop(&mut self) {
        // SAFETY: every slice borrowed from `self`, so none is left.
        unsafe { self.host.close_view(self.raw) }
    }
}
