//! Submitting many operations at once, and hearing of them through one queue.

use std::sync::Arc;

use super::Channel;
use super::engine::{Owner, Submission};
use super::shared::{Locked, Shared};
use crate::Backend;
use crate::memory::{Buffer, Intent, Stream};

/// Holds an endpoint's lock, so no other call on the endpoint or its handles may be made meanwhile.
/// What was submitted is posted together when this is dropped.
///
/// An operation has no handle and no deadline. It ends in an [`Event::Done`](super::Event::Done)
/// with its `token`; [`Channel::close`] brings that about in bounded time.
///
/// ```
/// # use gdrkit::{Backend, Time, channel::*, memory::Buffer};
/// fn scatter<B: Backend>(endpoint: &Endpoint<B>, parts: Vec<(Channel<B>, Buffer<B>)>) -> Result<(), Error> {
///     let (mut batch, mut pending) = (endpoint.batch(), parts.len());
///     for (channel, part) in parts {
///         batch.send(&channel, 0, part, None, 0);
///     }
///     drop(batch);
///     while pending > 0 {
///         if let Some(Event::Done { result, .. }) = endpoint.wait_event(Time::NEVER) {
///             result?;
///             pending -= 1;
///         }
///     }
///     Ok(())
/// }
/// ```
///
/// # Panics
/// Each method does if the channel is another endpoint's.
pub struct Batch<'a, B: Backend> {
    engine: Locked<'a, B>,
    shared: &'a Arc<Shared<B>>,
}

impl<'a, B: Backend> Batch<'a, B> {
    #[inline]
    pub(super) fn new(shared: &'a Arc<Shared<B>>) -> Self {
        let engine = shared.lock();
        Self { engine, shared }
    }

    #[inline]
    #[track_caller]
    fn submission<'c>(
        &self,
        channel: &'c Channel<B>,
        intent: Intent,
        tag: u64,
        token: u64,
    ) -> Submission<'c> {
        let ours = Arc::ptr_eq(&channel.shared, self.shared);
        assert!(ours, "the channel belongs to another endpoint");
        channel.submission(intent, tag, Owner::Token(token))
    }

    /// As [`Channel::send_tagged`].
    #[inline]
    #[track_caller]
    pub fn send<'s>(
        &mut self,
        channel: &Channel<B>,
        tag: u64,
        buffer: Buffer<B>,
        stream: impl Into<Option<&'s Stream<B>>>,
        token: u64,
    ) {
        let submission = self.submission(channel, Intent::Read, tag, token);
        self.engine.submit(submission, buffer, stream.into());
    }

    /// As [`Channel::recv_tagged`].
    #[inline]
    #[track_caller]
    pub fn recv<'s>(
        &mut self,
        channel: &Channel<B>,
        tag: u64,
        buffer: Buffer<B>,
        stream: impl Into<Option<&'s Stream<B>>>,
        token: u64,
    ) {
        let submission = self.submission(channel, Intent::Write, tag, token);
        self.engine.submit(submission, buffer, stream.into());
    }

    /// Sends `len` bytes at `offset` from the start of `buffer`, waiting for no stream. They may lie
    /// anywhere in the allocation that it keeps, so a [`hold`](Buffer::hold) will do.
    ///
    /// # Safety
    /// Every write to the bytes is ordered before this call or after the operation's event.
    #[inline]
    #[track_caller]
    pub unsafe fn send_part(
        &mut self,
        channel: &Channel<B>,
        tag: u64,
        buffer: &Buffer<B>,
        offset: u64,
        len: u64,
        token: u64,
    ) {
        let submission = self.submission(channel, Intent::Read, tag, token);
        self.engine.submit_part(submission, buffer, offset, len);
    }

    /// Receives into the bytes that [`send_part`](Self::send_part) would send.
    ///
    /// # Safety
    /// Every other access to the bytes is ordered before this call or after the operation's event.
    #[inline]
    #[track_caller]
    pub unsafe fn recv_part(
        &mut self,
        channel: &Channel<B>,
        tag: u64,
        buffer: &Buffer<B>,
        offset: u64,
        len: u64,
        token: u64,
    ) {
        let submission = self.submission(channel, Intent::Write, tag, token);
        self.engine.submit_part(submission, buffer, offset, len);
    }
}
