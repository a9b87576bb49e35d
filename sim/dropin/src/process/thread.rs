//! The thread that runs the NICs while the program makes no verbs call.

use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{io, ptr, thread};

use super::Process;
use crate::wire::picos;

/// How often it looks whether a program that was polling still is.
const NAP: Duration = Duration::from_micros(500);
/// How long it stays awake after a packet, since more tend to follow.
const LINGER: Duration = Duration::from_micros(50);

impl Process {
    pub(super) fn spawn_thread(&'static self) -> io::Result<()> {
        let (alive, is_alive) = mpsc::channel();
        let run = move || {
            self.member.come_alive(self.pid);
            drop::<mpsc::Sender<()>>(alive);
            self.serve()
        };
        let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        // The thread inherits this mask, so that the program's signals go to its own threads.
        // SAFETY: each set is filled in before it is read.
        unsafe {
            libc::sigfillset(all.as_mut_ptr());
            libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
            let spawned = thread::Builder::new().name("gdrkit-nic".to_owned()).spawn(run);
            libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
            spawned?;
        }
        let _closed = is_alive.recv();
        Ok(())
    }

    fn serve(&self) {
        let (mut turns, mut rings) = (0, 0);
        loop {
            let was_rung = std::mem::replace(&mut rings, self.member.rings()) != rings;
            if self.program_polls(&mut turns) {
                if was_rung {
                    self.work();
                }
                self.member.wait(rings, NAP);
            } else if self.work() {
                self.linger(turns);
            } else {
                self.sleep(rings);
            }
        }
    }

    /// Whether the program has taken a turn since this was last asked, and can be left to go on.
    fn program_polls(&self, turns: &mut u64) -> bool {
        std::mem::replace(turns, self.turns.load(Relaxed)) != *turns
            && !self.event_driven.load(Relaxed)
    }

    fn work(&self) -> bool {
        let mut state = self.enter();
        state.wire.sleeps_until = 0;
        state.progress()
    }

    fn linger(&self, turns: u64) {
        let mut last_work = Instant::now();
        while last_work.elapsed() < LINGER && self.turns.load(Relaxed) == turns {
            thread::yield_now();
            if self.work() {
                last_work = Instant::now();
            }
        }
    }

    /// Sleeps until a packet comes or a timer is due.
    fn sleep(&self, rings: u32) {
        self.member.set_asleep(true);
        let mut state = self.enter();
        if !state.progress() {
            let (now, mut until) = (state.wire.now, state.next_deadline());
            if state.wire.faults.has_more_to_come() {
                until = until.min(now + picos(NAP));
            }
            state.wire.sleeps_until = until;
            drop(state);
            self.member.wait(rings, Duration::from_nanos(until.saturating_sub(now) / 1000));
        }
        self.member.set_asleep(false);
    }
}
