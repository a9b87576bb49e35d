//! The generic conveniences of a [`Host`], written once for every backend.

use std::pin::pin;
use std::task::{Context, Poll};
use std::time::Duration;

use super::{Host, View, ViewMode, ViewMut};
use crate::Time;
use crate::backend::{Result, Span};
use crate::sync::JoinHandle;

/// Threads, futures and slices on any [`Host`].
pub trait HostExt: Host + Sized {
    /// Starts a thread whose result can be joined.
    #[track_caller]
    fn spawn<T: Send + 'static>(
        &self,
        name: &str,
        body: impl FnOnce() -> T + Send + 'static,
    ) -> Result<JoinHandle<Self, T>> {
        JoinHandle::spawn(self, name, body)
    }

    /// Blocks the calling thread for `duration`.
    #[track_caller]
    fn sleep(&self, duration: Duration) {
        let deadline = self.now() + duration;
        while self.now() < deadline {
            self.park(deadline);
        }
    }

    /// Calls `poll`, idling in between, until it gives a value or the deadline has passed.
    #[track_caller]
    fn poll_until<T>(&self, deadline: Time, mut poll: impl FnMut() -> Option<T>) -> Option<T> {
        loop {
            if let Some(value) = poll() {
                return Some(value);
            }
            if deadline != Time::NEVER && self.now() >= deadline {
                return None;
            }
            self.idle(deadline);
        }
    }

    /// Runs a future on the calling thread. Runtime-independent futures, such as those of
    /// `tokio::sync`, work on both backends; a tokio runtime cannot be simulated.
    #[track_caller]
    fn block_on<F: IntoFuture>(&self, future: F) -> F::Output {
        let mut future = pin!(future.into_future());
        let waker = self.waker();
        loop {
            self.checkpoint();
            self.set_polling_futures(true);
            let poll = future.as_mut().poll(&mut Context::from_waker(&waker));
            self.set_polling_futures(false);
            match poll {
                Poll::Ready(output) => return output,
                Poll::Pending => self.park(Time::NEVER),
            }
        }
    }

    /// Host memory as a slice.
    ///
    /// # Safety
    /// [`Host`]'s contract of CPU access, as a read, until the view is dropped.
    #[track_caller]
    unsafe fn view(&self, span: Span) -> View<'_, Self> {
        // SAFETY: passed on to the caller.
        unsafe { View::open(self, span, ViewMode::Read) }
    }

    /// Host memory as a mutable slice.
    ///
    /// # Safety
    /// [`Host`]'s contract of CPU access, as a write, until the view is dropped.
    #[track_caller]
    unsafe fn view_mut(&self, span: Span) -> ViewMut<'_, Self> {
        // SAFETY: passed on to the caller.
        ViewMut(unsafe { View::open(self, span, ViewMode::Write) })
    }
}

impl<H: Host> HostExt for H {}
