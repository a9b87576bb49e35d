//! Waiting without costing latency or a core.
//!
//! Completions and finished stream work wake nobody, so an idle thread must keep returning to poll.
//! How often depends on how long it has been quiet, that is, since it last gave a device or a socket
//! work or got any back: first it spins, then it yields, then it naps for a small share of the quiet
//! time. Wakers, [`wake_all`] and sockets cut a nap short.

use std::cell::Cell;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, OnceLock};
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use gdrkit::Time;
use nix::poll::{PollFd, PollFlags, PollTimeout, ppoll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::Mutex;

/// Covers a round trip over a NIC or to a GPU.
const SPIN: Duration = Duration::from_micros(20);
const YIELD: Duration = Duration::from_millis(2);
/// A yield that takes this long ran another thread, so spinning here would hold that one up.
const CONTENDED_YIELD: Duration = Duration::from_micros(3);
/// A nap lengthens a wait by at most this fraction of it.
const NAPS_PER_QUIET_TIME: u32 = 64;
const LONGEST_NAP: Duration = Duration::from_millis(1);

thread_local! {
    /// When this thread first idled after its last activity; `NEVER` if it has not yet.
    static QUIET_SINCE: Cell<Time> = const { Cell::new(Time::NEVER) };
    static SHARES_ITS_CORE: Cell<bool> = const { Cell::new(false) };
    static SLEEPER: Arc<Sleeper> = Sleeper::of_this_thread();
}

/// The threads that may be napping. The flag spares [`wake_all`] the lock while there are none.
static DROWSY: Mutex<Vec<Arc<Sleeper>>> = Mutex::new(Vec::new());
static ANY_DROWSY: AtomicBool = AtomicBool::new(false);

/// Every socket of the process. Without it, or a thread's bell, naps merely run their length.
static SOCKETS: LazyLock<Option<Epoll>> =
    LazyLock::new(|| Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).ok());

struct Sleeper {
    thread: Thread,
    woken: AtomicBool,
    /// Whether it is in [`DROWSY`].
    drowsy: AtomicBool,
    napping: AtomicBool,
    bell: OnceLock<Option<EventFd>>,
}

impl Sleeper {
    fn of_this_thread() -> Arc<Self> {
        Arc::new(Self {
            thread: thread::current(),
            woken: AtomicBool::new(false),
            drowsy: AtomicBool::new(false),
            napping: AtomicBool::new(false),
            bell: OnceLock::new(),
        })
    }

    /// The calling thread's, or a stand-in while its thread-locals are being destroyed.
    fn current() -> Arc<Self> {
        SLEEPER.try_with(Arc::clone).unwrap_or_else(|_| Self::of_this_thread())
    }

    fn take_wake(&self) -> bool {
        self.woken.load(Ordering::Relaxed) && self.woken.swap(false, Ordering::Acquire)
    }

    fn ring(&self) {
        self.woken.store(true, Ordering::SeqCst);
        if self.napping.load(Ordering::SeqCst)
            && let Some(Some(bell)) = self.bell.get()
        {
            // It fails only when the bell is already ringing.
            let _ = bell.write(1);
        }
    }

    fn nap(self: Arc<Self>, length: Duration) {
        if !self.drowsy.swap(true, Ordering::AcqRel) {
            // The caller polls once more, and so sees what `wake_all` announced before this point.
            let mut drowsy = DROWSY.lock();
            drowsy.retain(|sleeper| Arc::strong_count(sleeper) > 1);
            drowsy.push(self);
            ANY_DROWSY.store(true, Ordering::SeqCst);
            return;
        }
        let flags = EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK;
        let bell = self.bell.get_or_init(|| EventFd::from_flags(flags).ok());
        let (Some(bell), Some(sockets)) = (bell, &*SOCKETS) else {
            return thread::sleep(length);
        };
        let mut sources =
            [bell.as_fd(), sockets.0.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        self.napping.store(true, Ordering::SeqCst);
        if !self.woken.load(Ordering::SeqCst) {
            // A signal only ends the nap early.
            let _ = ppoll(&mut sources, Some(length.into()), None);
        }
        self.napping.store(false, Ordering::Relaxed);
        let [rang, socket_activity] = sources.map(|source| source.any() == Some(true));
        if rang {
            let _ = bell.read();
        }
        if socket_activity {
            let _ = sockets.wait(&mut [EpollEvent::empty(); 64], PollTimeout::ZERO);
            // This thread took the news, but the socket may be another's.
            wake_all();
        }
    }
}

impl Wake for Sleeper {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.ring();
        self.thread.unpark();
    }
}

#[inline]
pub(crate) fn now() -> Time {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a live `timespec`.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    Time::from_nanos(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

/// Notes that this thread gave or got work, so that more is likely to follow soon.
#[inline]
pub(crate) fn note_activity() {
    QUIET_SINCE.set(Time::NEVER);
}

pub(super) fn idle(deadline: Time) {
    if SLEEPER.try_with(|sleeper| sleeper.take_wake()) == Ok(true) {
        return note_activity();
    }
    let start = now();
    QUIET_SINCE.set(QUIET_SINCE.get().min(start));
    let quiet = start - QUIET_SINCE.get();
    if start >= deadline || quiet < SPIN && !SHARES_ITS_CORE.get() {
        std::hint::spin_loop();
    } else if quiet < YIELD {
        thread::yield_now();
        SHARES_ITS_CORE.set(now() - start > CONTENDED_YIELD);
    } else {
        let length = (quiet / NAPS_PER_QUIET_TIME).min(LONGEST_NAP);
        Sleeper::current().nap(length.min(deadline - start));
    }
}

/// There is no fence before the load, so a wake can cross with a thread that is just growing drowsy.
/// That costs it one short nap, where a fence would cost every caller.
#[inline]
pub(crate) fn wake_all() {
    note_activity();
    if ANY_DROWSY.load(Ordering::Relaxed) {
        wake_drowsy();
    }
}

#[cold]
fn wake_drowsy() {
    let mut drowsy = DROWSY.lock();
    ANY_DROWSY.store(false, Ordering::Relaxed);
    for sleeper in drowsy.drain(..) {
        sleeper.drowsy.store(false, Ordering::Release);
        sleeper.ring();
    }
}

pub(super) fn park(deadline: Time) {
    let sleeper = Sleeper::current();
    if sleeper.take_wake() {
        return;
    }
    match deadline {
        Time::NEVER => thread::park(),
        _ => thread::park_timeout(deadline - now()),
    }
    sleeper.take_wake();
}

pub(super) fn waker() -> Waker {
    Sleeper::current().into()
}

/// Lets activity on a socket end naps, until it is closed.
pub(super) fn watch(socket: impl AsFd) {
    let changes =
        EpollFlags::EPOLLIN | EpollFlags::EPOLLOUT | EpollFlags::EPOLLRDHUP | EpollFlags::EPOLLET;
    if let Some(sockets) = &*SOCKETS {
        // An unwatched socket is still polled after each nap.
        let _ = sockets.add(socket, EpollEvent::new(changes, 0));
    }
}
