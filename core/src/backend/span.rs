//! Addresses in a process's unified address space, host and GPU alike.

use std::fmt;

/// The backend's name for the allocation or block that a pointer came from.
///
/// It lets the simulator tell a stale pointer from a fresh one with the same address. Hardware
/// leaves it [`Tag::NONE`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Tag(pub u64);

impl Tag {
    /// No origin: the pointer is checked by its address alone.
    pub const NONE: Self = Self(0);
}

/// An address that only the traits can dereference.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Ptr {
    /// The virtual address.
    pub address: u64,
    /// Where the pointer came from.
    pub tag: Tag,
}

impl Ptr {
    /// A pointer rebuilt from an integer.
    #[inline]
    pub const fn from_address(address: u64) -> Self {
        Self { address, tag: Tag::NONE }
    }

    /// The pointer `bytes` further on.
    #[inline]
    #[must_use]
    pub const fn offset(self, bytes: u64) -> Self {
        Self { address: self.address.wrapping_add(bytes), tag: self.tag }
    }

    /// The `len` bytes that start here. Nothing checks that they exist.
    #[inline]
    pub const fn span(self, len: u64) -> Span {
        Span { ptr: self, len }
    }
}

/// A range of bytes. Like a raw pointer, it owns nothing and may dangle.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Span {
    /// The first byte.
    pub ptr: Ptr,
    /// The length in bytes.
    pub len: u64,
}

impl Span {
    /// The address of the first byte.
    #[inline]
    pub const fn address(self) -> u64 {
        self.ptr.address
    }

    /// The address after the last byte.
    #[inline]
    pub const fn end(self) -> u64 {
        self.ptr.address.saturating_add(self.len)
    }

    /// Whether it has no bytes.
    #[inline]
    pub const fn is_empty(self) -> bool {
        self.len == 0
    }

    /// Whether every address of `inner` lies in this span.
    #[inline]
    pub const fn contains(self, inner: Self) -> bool {
        self.address() <= inner.address() && inner.end() <= self.end()
    }

    /// Whether the two share an address.
    #[inline]
    pub const fn overlaps(self, other: Self) -> bool {
        self.address() < other.end() && other.address() < self.end()
    }

    /// The `len` bytes at `offset`.
    ///
    /// # Panics
    /// If they do not lie in this span.
    #[inline]
    #[must_use]
    #[track_caller]
    pub fn slice(self, offset: u64, len: u64) -> Self {
        assert!(
            offset <= self.len && len <= self.len - offset,
            "{len} bytes at offset {offset} do not fit a span of {} bytes",
            self.len
        );
        self.ptr.offset(offset).span(len)
    }
}

impl fmt::Debug for Ptr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.address)
    }
}

impl fmt::Debug for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}..{:#x}", self.address(), self.end())
    }
}
