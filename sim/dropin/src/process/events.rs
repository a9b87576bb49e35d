//! The descriptors on which programs wait for completion events and asynchronous events.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use gdrkit::backend::Errno;
use gdrkit::backend::verbs::AsyncEvent;
use gdrkit_sim::nic::Object;
use rustc_hash::FxHashMap;

use super::State;

unsafe extern "C-unwind" {
    /// libc's, declared so that a thread can be cancelled in it.
    fn read(fd: c_int, buffer: *mut c_void, len: usize) -> isize;
}

/// A descriptor that holds one token for each waiting event.
pub struct Bell {
    fd: OwnedFd,
    /// The tokens in it, and those that a thread has read and not yet exchanged for an event.
    tokens: usize,
}

impl Bell {
    pub fn new() -> io::Result<Self> {
        // SAFETY: it takes no pointer.
        match unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_SEMAPHORE) } {
            -1 => Err(io::Error::last_os_error()),
            fd => Ok(Self {
                // SAFETY: the descriptor is new.
                fd: unsafe { OwnedFd::from_raw_fd(fd) },
                tokens: 0,
            }),
        }
    }

    pub fn fd(&self) -> RawFd {
        self.fd.as_raw_fd()
    }

    /// Takes a token as the real library's `read` does: it blocks unless the program has set
    /// `O_NONBLOCK`.
    pub fn wait(fd: RawFd) -> Result<(), Errno> {
        let mut token = 0_u64;
        // SAFETY: the buffer is a local of that size.
        match unsafe { read(fd, (&raw mut token).cast(), 8) } {
            8 => Ok(()),
            _ => Err(crate::last_errno()),
        }
    }

    /// Notes that a token from [`Self::wait`] is being exchanged.
    pub fn spend(&mut self) {
        self.tokens = self.tokens.saturating_sub(1);
    }

    /// The calls are made raw because libc's are cancellation points, and the lock is held.
    fn show(&mut self, events: usize) {
        let mut count = events.saturating_sub(self.tokens) as u64;
        let buffer = libc::iovec { iov_base: (&raw mut count).cast(), iov_len: 8 };
        // SAFETY: the buffer is a local of that size.
        unsafe {
            if events > self.tokens {
                libc::syscall(libc::SYS_writev, self.fd(), &buffer, 1);
                self.tokens = events;
            }
            // The events of a destroyed object are withdrawn.
            while self.tokens > events
                && libc::syscall(
                    libc::SYS_preadv2,
                    self.fd(),
                    &buffer,
                    1,
                    -1_i64,
                    -1_i64,
                    libc::RWF_NOWAIT,
                ) == 8
            {
                self.tokens -= 1;
            }
        }
    }
}

/// An open device's.
pub struct Events {
    pub bell: Bell,
    /// Each with the object that it is about.
    pub waiting: VecDeque<(AsyncEvent, Option<Object>)>,
    /// By the model's index of the completion channel.
    pub channels: FxHashMap<usize, Bell>,
}

impl Events {
    pub fn new() -> io::Result<Self> {
        Ok(Self { bell: Bell::new()?, waiting: VecDeque::new(), channels: FxHashMap::default() })
    }
}

fn queue_pair_of(event: AsyncEvent) -> Option<Object> {
    match event {
        AsyncEvent::QpFatal { qp }
        | AsyncEvent::QpRequestError { qp }
        | AsyncEvent::QpAccessError { qp }
        | AsyncEvent::CommunicationEstablished { qp }
        | AsyncEvent::SendQueueDrained { qp }
        | AsyncEvent::LastReceiveReached { qp } => Some(Object::Qp(qp)),
        _ => None,
    }
}

impl State {
    /// Makes the descriptors show the events that the model holds.
    pub fn announce_events(&mut self) {
        for id in self.wire.signalled.drain(..) {
            let Some(nic) = self.nics.get_mut(&id) else {
                continue;
            };
            let Events { bell, waiting, channels } = &mut nic.events;
            let raised = std::iter::from_fn(|| nic.model.next_event_about());
            waiting.extend(raised.map(|(event, queue)| (event, queue.or(queue_pair_of(event)))));
            waiting.retain(|&(_, about)| self.handles.address_of(id, about).is_some());
            bell.show(waiting.len());
            for (&notifier, bell) in channels {
                bell.show(nic.model.cq_event_count(notifier));
            }
        }
    }
}
