//! Writes that the sender copies straight into the target's memory.
//!
//! A program that spins on a flag gives its NIC no call to run in, and with two cores no core
//! either. So when the model has accepted a write, the receipt grants a [`Window`]: the model would
//! accept any write like it to that region, until something changes. The sender then copies with
//! `process_vm_writev`, and sends the request without its bytes, for the model to answer as ever.
//! Before anything changes, the target closes all windows and waits for the copies under way.

use std::ptr;
use std::sync::atomic::Ordering::{Release, SeqCst};

use gdrkit::backend::verbs::{Remote, RemoteKey};
use gdrkit::backend::{Errno, Ptr, Span};
use smallvec::SmallVec;

use super::peer::Peer;
use super::{Data, Message, Wire};
use crate::memory::Pin;
use crate::shared::Shared;

const WINDOWS_PER_PAIR: usize = 16;
/// One system call copies less than 2 GiB.
const LONGEST_WRITE: u64 = 1 << 30;

#[derive(Clone, Copy)]
pub struct Window {
    key: RemoteKey,
    /// The region, as requests name it.
    span: Span,
    /// Where it is in the target.
    address: u64,
    /// The accepted write's length. A longer one might be refused (V5).
    longest: u64,
    epoch: u64,
}

impl Window {
    /// The window that an accepted write of `len` bytes opens, if it is to ordinary memory.
    pub fn new(pin: &Pin, key: RemoteKey, len: u64, epoch: u64) -> Option<Self> {
        (!pin.whole.on_gpu() && pin.forwarding.get().is_none()).then_some(Self {
            key,
            span: Ptr::from_address(pin.iova).span(pin.whole.len as u64),
            address: pin.whole.address,
            longest: len.min(LONGEST_WRITE),
            epoch,
        })
    }

    /// Whether the system lets this process reach into the target.
    pub fn is_reachable(&self, pid: i32) -> bool {
        let mut byte = 0_u8;
        let (local, remote) = (range(&raw mut byte as u64, 1), range(self.address, 1));
        // SAFETY: it writes only `byte`.
        unsafe { libc::process_vm_readv(pid, &local, 1, &remote, 1, 0) == 1 }
    }
}

/// The windows that a queue pair holds.
#[derive(Default)]
pub struct Windows(Vec<Window>);

impl Windows {
    pub fn add(&mut self, window: Window) {
        self.0.retain(|held| held.key != window.key && held.epoch == window.epoch);
        if self.0.len() == WINDOWS_PER_PAIR {
            self.0.remove(0);
        }
        self.0.push(window);
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Where a write lands, if a window of the target's present epoch takes it.
    pub fn place(&self, to: Remote, len: u64, epoch: u64) -> Option<Place> {
        let window = self.0.iter().find(|window| window.key == to.key)?;
        let fits = window.span.contains(Ptr::from_address(to.address).span(len));
        (fits && (1..=window.longest).contains(&len) && window.epoch == epoch).then(|| Place {
            target: range(window.address + (to.address - window.span.address()), len as usize),
            epoch,
        })
    }
}

pub struct Place {
    target: libc::iovec,
    epoch: u64,
}

pub type Sources = SmallVec<[libc::iovec; 1]>;

fn range(address: u64, iov_len: usize) -> libc::iovec {
    let iov_base = ptr::with_exposed_provenance_mut(address as usize);
    libc::iovec { iov_base, iov_len }
}

impl Data {
    /// The bytes, if the kernel can copy them.
    pub fn sources(&self) -> Option<Sources> {
        match self {
            Self::Bytes(bytes) => Some([range(bytes.as_ptr() as u64, bytes.len())].into()),
            Self::Registered(pieces) => (pieces.iter())
                .map(|piece| (!piece.on_gpu()).then(|| range(piece.address, piece.len)))
                .collect(),
            Self::Arrived(_) | Self::Landed => None,
        }
    }
}

impl Peer {
    /// Sends `message` and copies its bytes, or does nothing if the window has just closed.
    pub fn land(
        &mut self,
        shared: &Shared,
        message: Message,
        place: &Place,
        sources: &Sources,
    ) -> Option<Result<(), Errno>> {
        self.link.landing().busy.store(true, SeqCst);
        // The process id of a member that has ended may be somebody else's by now.
        let is_open = self.member.epoch().load(SeqCst) == place.epoch && !self.member.has_ended();
        let outcome = is_open.then(|| {
            // The message goes first, so that it is there for a target that sees the bytes. Its
            // answer is taken only after the copy, since this process's lock is held.
            self.link.push(shared, &self.member, message, 0, |_| ());
            self.link.landing().until.store(self.link.written(), Release);
            self.link.announce();
            let (pid, count) = (self.member.pid(), sources.len() as _);
            // SAFETY: it only reads this process's memory, and the target has granted its own.
            let copied = unsafe {
                libc::process_vm_writev(pid, sources.as_ptr(), count, &place.target, 1, 0)
            };
            match usize::try_from(copied) {
                Ok(copied) if copied == place.target.iov_len => Ok(()),
                Ok(_) => Err(Errno::EFAULT),
                Err(_) => Err(crate::last_errno()),
            }
        });
        self.link.landing().busy.store(false, Release);
        outcome
    }
}

impl Wire {
    /// When it returns, no peer writes this process's memory.
    pub fn close_windows(&mut self) {
        self.member.epoch().fetch_add(1, SeqCst);
        for inbox in &self.inboxes {
            while inbox.link.landing().busy.load(SeqCst) && !inbox.writer.has_ended() {
                std::thread::yield_now();
            }
        }
    }
}
