//! What can be asked of a workspace beyond a length.

use crate::Backend;
use crate::memory::Stream;

/// A length with options: `Request::bytes(1024).zeroed().on(&stream)`. A `u64` converts to one.
#[derive(Debug)]
#[must_use]
pub struct Request<'a, B: Backend> {
    pub(super) len: u64,
    pub(super) zeroed: bool,
    pub(super) host: bool,
    pub(super) stream: Option<&'a Stream<B>>,
}

impl<'a, B: Backend> Request<'a, B> {
    /// `len` bytes with unspecified contents.
    pub fn bytes(len: u64) -> Self {
        Self { len, zeroed: false, host: false, stream: None }
    }

    /// Clears the bytes, and the padding after them. A GPU does that in a stream's order.
    pub fn zeroed(self) -> Self {
        Self { zeroed: true, ..self }
    }

    /// Asks a GPU workspace for memory of its host mirror.
    pub fn host(self) -> Self {
        Self { host: true, ..self }
    }

    /// Names the stream that uses the buffer first; see [`alloc_on`](super::Workspace::alloc_on).
    pub fn on(self, stream: &'a Stream<B>) -> Self {
        Self { stream: Some(stream), ..self }
    }
}

impl<B: Backend> From<u64> for Request<'_, B> {
    fn from(len: u64) -> Self {
        Self::bytes(len)
    }
}
