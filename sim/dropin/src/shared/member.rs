//! One process, as the others see it: whether it lives, and how to wake it.

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64, fence};
use std::time::Duration;

use super::{Extent, GRANULE, MAX_MEMBERS, Mapping, SLICE_BYTES, Shared};

/// Members count from 1, and no number is used twice.
pub type MemberId = u32;

/// How many of its predecessors a new member clears up after.
const SWEPT_ON_JOIN: MemberId = 64;

#[repr(C)]
struct Record {
    /// Set once `life` is held.
    pid: AtomicI32,
    /// Set by the first process that finds `life` released.
    ended: AtomicBool,
    /// A futex that counts wake-ups.
    bell: AtomicU32,
    /// Whether the progress thread wants the bell rung for each packet.
    asleep: AtomicBool,
    /// Windows granted in an earlier epoch are closed.
    epoch: AtomicU64,
    /// The offset of the newest link to this member, which names the one before it.
    newest_link: AtomicU64,
    allocated: AtomicU64,
    life: Life,
}

/// A robust mutex that the progress thread holds for good. The kernel releases it at exit and at
/// `execve`, which a process id would not show. It has its own cache line, since testing it writes.
#[repr(C, align(64))]
struct Life(UnsafeCell<libc::pthread_mutex_t>);

pub struct Member {
    pub id: MemberId,
    mapping: Mapping,
}

impl Shared {
    pub fn member(&self, id: MemberId) -> Member {
        let offset = u64::from(id) * SLICE_BYTES;
        let mapping = self.map(Extent { offset, bytes: GRANULE });
        Member { id, mapping }
    }

    /// A new member, unless the run has had too many.
    pub fn join(&self) -> Option<Member> {
        let id = self.header().members.fetch_add(1, Relaxed) + 1;
        if u64::from(id) > MAX_MEMBERS {
            return None;
        }
        // Peers that end together leave their links to nobody.
        for earlier in id.saturating_sub(SWEPT_ON_JOIN).max(1)..id {
            let earlier = self.member(earlier);
            if earlier.has_ended() {
                self.bury(&earlier);
            }
        }
        Some(self.member(id))
    }

    /// Frees the links that lead to a member that has ended.
    pub fn bury(&self, member: &Member) {
        self.release(Extent {
            offset: member.mapping.extent.offset + GRANULE,
            bytes: SLICE_BYTES - GRANULE,
        });
    }
}

impl Member {
    fn record(&self) -> &Record {
        // SAFETY: see `Record`; only libc touches the mutex.
        unsafe { self.mapping.view() }
    }

    /// Makes the calling thread the member's sign of life.
    pub fn come_alive(&self, pid: i32) {
        let (life, mut kind) = (self.record().life.0.get(), MaybeUninit::uninit());
        // SAFETY: nobody uses the mutex before `pid` is set, and the mapping is never dropped.
        unsafe {
            libc::pthread_mutexattr_init(kind.as_mut_ptr());
            libc::pthread_mutexattr_setpshared(kind.as_mut_ptr(), libc::PTHREAD_PROCESS_SHARED);
            libc::pthread_mutexattr_setrobust(kind.as_mut_ptr(), libc::PTHREAD_MUTEX_ROBUST);
            libc::pthread_mutex_init(life, kind.as_ptr());
            libc::pthread_mutex_lock(life);
        }
        self.record().pid.store(pid, Release);
    }

    pub fn pid(&self) -> i32 {
        self.record().pid.load(Acquire)
    }

    pub fn has_ended(&self) -> bool {
        let Record { ended, life, .. } = self.record();
        // SAFETY: the mutex is initialised once `pid` is set, and unlocked only if it was taken.
        unsafe {
            if self.pid() != 0
                && !ended.load(Relaxed)
                && libc::pthread_mutex_trylock(life.0.get()) == libc::EOWNERDEAD
            {
                ended.store(true, Relaxed);
                libc::pthread_mutex_unlock(life.0.get());
            }
        }
        ended.load(Relaxed)
    }

    pub fn epoch(&self) -> &AtomicU64 {
        &self.record().epoch
    }

    pub(super) fn newest_link(&self) -> &AtomicU64 {
        &self.record().newest_link
    }

    /// A new range of the member's slice.
    pub(super) fn allocate(&self, bytes: u64) -> Extent {
        let start = GRANULE + self.record().allocated.fetch_add(bytes, Relaxed);
        assert!(start + bytes <= SLICE_BYTES, "a process's links have used up 1 TiB");
        let offset = self.mapping.extent.offset + start;
        Extent { offset, bytes }
    }

    pub fn ring(&self) {
        let bell = &self.record().bell;
        bell.fetch_add(1, SeqCst);
        // SAFETY: the word is live.
        unsafe { libc::syscall(libc::SYS_futex, bell.as_ptr(), libc::FUTEX_WAKE, 1) };
    }

    pub fn ring_if_asleep(&self) {
        // What was sent must be visible before the flag is read.
        fence(SeqCst);
        let asleep = &self.record().asleep;
        if asleep.load(SeqCst) && asleep.swap(false, SeqCst) {
            self.ring();
        }
    }

    pub fn set_asleep(&self, asleep: bool) {
        self.record().asleep.store(asleep, SeqCst);
    }

    pub fn rings(&self) -> u32 {
        self.record().bell.load(SeqCst)
    }

    /// Sleeps until the bell has rung more than `rings` times, or for `limit`.
    pub fn wait(&self, rings: u32, limit: Duration) {
        let limit = libc::timespec {
            tv_sec: limit.as_secs().cast_signed(),
            tv_nsec: limit.subsec_nanos().into(),
        };
        let bell = self.record().bell.as_ptr();
        // SAFETY: both pointers are live.
        unsafe {
            libc::syscall(libc::SYS_futex, bell, libc::FUTEX_WAIT, rings, ptr::from_ref(&limit))
        };
    }
}
