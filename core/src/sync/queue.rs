//! An unbounded first-in, first-out queue between threads.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;

use crate::{Host, Time};

struct State<H: Host, T> {
    /// Each message has an edge of its own: receiving one says nothing about later ones.
    messages: VecDeque<(T, H::Edge)>,
    sleeper: Option<Waker>,
    senders: usize,
    receiver_gone: bool,
}

struct Shared<H: Host, T> {
    host: H,
    /// A `std` lock, so that the checker sees the messages' edges alone. Nothing that can switch
    /// threads runs under it.
    state: std::sync::Mutex<State<H, T>>,
}

impl<H: Host, T> Shared<H, T> {
    fn with<R>(&self, action: impl FnOnce(&mut State<H, T>) -> R) -> R {
        action(&mut self.state.lock().unwrap_or_else(std::sync::PoisonError::into_inner))
    }

    fn wake(&self, sleeper: Option<Waker>) {
        if let Some(sleeper) = sleeper {
            sleeper.wake();
        }
        self.host.wake_idlers();
    }
}

/// The sending end of a [`queue`].
pub struct Sender<H: Host, T>(Arc<Shared<H, T>>);

/// The receiving end of a [`queue`]. Share it between workers through a [`Mutex`](super::Mutex).
pub struct Receiver<H: Host, T> {
    shared: Arc<Shared<H, T>>,
    one_thread_at_a_time: std::marker::PhantomData<std::cell::Cell<()>>,
}

/// Why no message was received.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RecvError {
    /// None had come.
    #[error("the queue is empty")]
    Empty,
    /// None will come.
    #[error("the queue is empty and every sender is gone")]
    Closed,
}

/// A queue. Sending a message orders the sender before whoever receives it, and ends a receiving
/// thread's [`idle`](Host::idle).
pub fn queue<H: Host, T>(host: &H) -> (Sender<H, T>, Receiver<H, T>) {
    let shared = Arc::new(Shared {
        host: host.share(),
        state: std::sync::Mutex::new(State {
            messages: VecDeque::new(),
            sleeper: None,
            senders: 1,
            receiver_gone: false,
        }),
    });
    let receiver =
        Receiver { shared: Arc::clone(&shared), one_thread_at_a_time: std::marker::PhantomData };
    (Sender(shared), receiver)
}

impl<H: Host, T> Sender<H, T> {
    /// Adds a message, or hands it back if the receiver is gone.
    #[track_caller]
    pub fn send(&self, message: T) -> Result<(), T> {
        let host = &self.0.host;
        host.checkpoint();
        let edge = host.new_edge();
        host.release(&edge);
        let sleeper = self.0.with(|state| {
            if state.receiver_gone {
                return Err(message);
            }
            state.messages.push_back((message, edge));
            Ok(state.sleeper.take())
        })?;
        self.0.wake(sleeper);
        Ok(())
    }
}

impl<H: Host, T> Receiver<H, T> {
    /// The oldest message, without waiting.
    #[track_caller]
    pub fn try_recv(&self) -> Result<T, RecvError> {
        self.take(None)
    }

    /// The oldest message, waiting for one until the deadline.
    #[track_caller]
    pub fn recv(&self, deadline: Time) -> Result<T, RecvError> {
        let host = &self.shared.host;
        loop {
            match self.take(Some(host.waker())) {
                Err(RecvError::Empty) if host.now() < deadline => host.park(deadline),
                outcome => return outcome,
            }
        }
    }

    #[track_caller]
    fn take(&self, sleeper: Option<Waker>) -> Result<T, RecvError> {
        self.shared.host.checkpoint();
        let (message, edge) = self.shared.with(|state| match state.messages.pop_front() {
            Some(entry) => Ok(entry),
            None if state.senders == 0 => Err(RecvError::Closed),
            None => {
                state.sleeper = sleeper;
                Err(RecvError::Empty)
            }
        })?;
        self.shared.host.acquire(&edge);
        Ok(message)
    }
}

impl<H: Host, T> Clone for Sender<H, T> {
    fn clone(&self) -> Self {
        self.0.with(|state| state.senders += 1);
        Self(Arc::clone(&self.0))
    }
}

impl<H: Host, T> Drop for Sender<H, T> {
    fn drop(&mut self) {
        let sleeper = self.0.with(|state| {
            state.senders -= 1;
            state.sleeper.take_if(|_| state.senders == 0)
        });
        self.0.wake(sleeper);
    }
}

impl<H: Host, T> Drop for Receiver<H, T> {
    fn drop(&mut self) {
        let unread = self.shared.with(|state| {
            state.receiver_gone = true;
            std::mem::take(&mut state.messages)
        });
        for (_message, edge) in unread {
            self.shared.host.acquire(&edge);
        }
    }
}
