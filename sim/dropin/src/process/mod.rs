//! This process's NICs, behind one lock.

pub mod events;
pub mod handles;
mod progress;
mod thread;

use std::io;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};
use std::sync::{Once, OnceLock};
use std::time::Duration;

use gdrkit_sim::fabric::Picos;
use gdrkit_sim::nic::{Context, Environment, Object};
use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;

use crate::caller::Caller;
use crate::memory::keep::Registry;
use crate::report;
use crate::setup::Setup;
use crate::shared::{Member, Shared};
use crate::wire::Wire;
use crate::wire::peer::Inbox;
use events::Events;
use handles::{Handles, Name};

/// An open device.
pub struct Nic {
    /// Its place in the node's list.
    pub device: usize,
    pub model: Context<Wire>,
    pub events: Events,
}

pub struct State {
    pub nics: FxHashMap<usize, Nic>,
    pub opened: usize,
    pub handles: Handles,
    pub wire: Wire,
    /// The newest link to this process that has been accepted.
    known_link: u64,
    next_sweep: Picos,
    pub last_turn: Picos,
    /// While it is set, no window is granted.
    settling: bool,
    /// How many polls in a row have found nothing.
    pub idle_polls: u32,
}

impl State {
    /// Drops all that is kept beside the model for an object that has been destroyed.
    pub fn forget(&mut self, name: Name) {
        self.handles.remove(name, self.wire.call.caller);
        match (name.object, self.nics.get_mut(&name.nic)) {
            (Some(Object::Qp(number)), _) => drop(self.wire.pairs.remove(&number)),
            (Some(Object::Notifier(id)), Some(nic)) => drop(nic.events.channels.remove(&id)),
            _ => {}
        }
        self.wire.signal(name.nic);
    }
}

// SAFETY: its pointers are to C objects and shared memory, which belong to no thread.
unsafe impl Send for State {}

pub struct Process {
    state: Mutex<State>,
    /// It has its own lock, so that an `munmap` of other memory waits for no NIC.
    pub registry: Mutex<Registry>,
    member: &'static Member,
    pid: i32,
    /// Counts the calls in which the program has done the progress thread's work.
    turns: AtomicU64,
    /// Whether the program sleeps on completion channels, and so needs the thread at once.
    event_driven: AtomicBool,
}

type Slot = OnceLock<Option<&'static Process>>;

/// A forked child has none of its parent's threads, so it starts with an empty slot.
static SLOT: AtomicPtr<Slot> = AtomicPtr::new(ptr::null_mut());

extern "C" fn forget_parent() {
    SLOT.store(ptr::null_mut(), Release);
}

/// Answers what has arrived. The program may exit on seeing the bytes of a write.
extern "C" fn before_exit() {
    // A signal handler may call `exit` on a thread that holds the lock.
    let patience = Duration::from_millis(100);
    if let Some(mut state) = Process::started().and_then(|process| process.try_enter(patience)) {
        state.progress();
        state.settle();
    }
}

impl Process {
    /// It is absent outside a run, or if it could not start, which has then been reported.
    pub fn get() -> Option<&'static Self> {
        if SLOT.load(Acquire).is_null() {
            let slot = Box::into_raw(Box::default());
            let _first_wins = SLOT.compare_exchange(ptr::null_mut(), slot, AcqRel, Acquire);
        }
        // SAFETY: it has been set, and slots are never freed.
        *unsafe { &*SLOT.load(Acquire) }.get_or_init(|| {
            let setup = Setup::get()?;
            let explain = |error: &io::Error| {
                report::broken(&setup.settings, &format!("a process cannot join the run: {error}"));
            };
            Self::start(setup).inspect_err(explain).ok()
        })
    }

    /// The same, if some call has already asked for it.
    pub fn started() -> Option<&'static Self> {
        // SAFETY: slots are never freed.
        *unsafe { SLOT.load(Acquire).as_ref() }?.get()?
    }

    fn start(setup: &'static Setup) -> io::Result<&'static Self> {
        static HOOKS: Once = Once::new();
        // SAFETY: the hooks are in a library that is never unloaded.
        HOOKS.call_once(|| unsafe {
            libc::pthread_atfork(None, None, Some(forget_parent));
            libc::atexit(before_exit);
        });
        // Under Yama, this lets the run's other processes, and no others, land writes here.
        // SAFETY: it takes no pointer.
        unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::c_ulong::from(setup.settings.launcher)) };
        let shared = &*Box::leak(Box::new(Shared::open(&setup.settings.shared)?));
        let member = shared.join().ok_or_else(|| io::Error::other("it has had too many"))?;
        let member = &*Box::leak(Box::new(member));
        let state = State {
            nics: FxHashMap::default(),
            opened: 0,
            handles: Handles::default(),
            wire: Wire::new(setup, shared, member),
            known_link: 0,
            next_sweep: 0,
            last_turn: 0,
            settling: false,
            idle_polls: 0,
        };
        let process = &*Box::leak(Box::new(Self {
            state: Mutex::new(state),
            registry: Mutex::default(),
            member,
            pid: std::process::id().cast_signed(),
            turns: AtomicU64::new(0),
            event_driven: AtomicBool::new(false),
        }));
        process.spawn_thread()?;
        Ok(process)
    }

    /// Takes the lock for this thread's present call.
    pub fn enter(&self) -> MutexGuard<'_, State> {
        self.begin(self.state.lock())
    }

    pub fn try_enter(&self, patience: Duration) -> Option<MutexGuard<'_, State>> {
        Some(self.begin(self.state.try_lock_for(patience)?))
    }

    fn begin<'a>(&self, mut state: MutexGuard<'a, State>) -> MutexGuard<'a, State> {
        state.wire.call.caller = Caller::current(self.pid);
        state.wire.read_clock();
        state
    }

    /// Does the progress thread's work in a call of the program's, which is then to announce.
    pub fn take_turn(&self, state: &mut State) {
        self.turns.store(self.turns.load(Relaxed) + 1, Relaxed);
        state.last_turn = state.wire.now;
        if state.advance(Inbox::limit) {
            state.idle_polls = 0;
        }
    }

    pub fn expect_sleeps(&self) {
        if !self.event_driven.swap(true, Relaxed) {
            self.member.ring();
        }
    }
}
