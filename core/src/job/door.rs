//! A listening socket and the strangers on it, each of whom has a bounded time to prove itself.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::JobError;
use super::link::{Broken, Link};
use crate::{Host, Time};

/// More connections wait in the kernel's backlog, so that descriptors do not run out.
const MAX_VISITORS: usize = 128;
const VISIT: Duration = Duration::from_secs(5);

pub(super) struct Door<H: Host> {
    listener: H::Listener,
    visitors: Vec<Visitor<H>>,
}

pub(super) struct Visitor<H: Host> {
    pub link: Link<H>,
    pub from: IpAddr,
    /// Whether it has shown the right token.
    pub admitted: bool,
    deadline: Time,
}

/// What becomes of a visitor.
pub(super) enum Verdict<T> {
    Stay,
    Dismiss,
    /// It is the one that was awaited.
    Enter(T),
}

impl<H: Host> Door<H> {
    pub fn open(host: &H, address: SocketAddr) -> Result<Self, JobError> {
        let listener = host.listen(address);
        Ok(Self {
            listener: listener.map_err(|cause| JobError::Listen { address, cause })?,
            visitors: Vec::new(),
        })
    }

    pub fn address(&self, host: &H) -> SocketAddr {
        host.listener_address(&self.listener)
    }

    /// Shows each visitor to `judge` once, or until one enters.
    pub fn sweep<T>(
        &mut self,
        host: &H,
        mut judge: impl FnMut(&mut Visitor<H>) -> Result<Verdict<T>, Broken>,
    ) -> Result<Option<(T, Link<H>)>, JobError> {
        let now = host.now();
        while self.visitors.len() < MAX_VISITORS
            && let Some((socket, from)) = host.accept(&self.listener)?
        {
            self.visitors.push(Visitor {
                link: Link::new(socket),
                from: from.ip(),
                admitted: false,
                deadline: now + VISIT,
            });
        }
        let was_full = self.visitors.len() == MAX_VISITORS;
        let mut index = 0;
        while let Some(visitor) = self.visitors.get_mut(index) {
            match judge(visitor) {
                Ok(Verdict::Enter(value)) => {
                    return Ok(Some((value, self.visitors.swap_remove(index).link)));
                }
                Ok(Verdict::Stay) if now < visitor.deadline => index += 1,
                _ => drop(self.visitors.swap_remove(index)),
            }
        }
        if was_full && self.visitors.len() < MAX_VISITORS {
            host.wake_idlers();
        }
        Ok(None)
    }

    /// Waits for something to happen at the door.
    pub fn idle(&self, host: &H, deadline: Time) {
        let visits = self.visitors.iter().map(|visitor| visitor.deadline);
        host.idle(visits.fold(deadline, Time::min));
    }
}
