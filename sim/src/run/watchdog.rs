//! Naming a thread that has stopped making backend calls, which the simulator cannot interrupt.

use std::io::Write;
use std::panic::Location;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU64};
use std::sync::{Arc, Mutex, Once, Weak};
use std::time::Duration;

use super::variable;
use crate::finding::Site;

const INTERVAL_MS: u64 = 250;
const NOBODY: u64 = u64::MAX;

/// Each OS thread's heartbeat, its count when last seen, and for how long it has had that.
static WATCHED: Mutex<Vec<(Weak<Heartbeat>, u64, u64)>> = Mutex::new(Vec::new());

thread_local! {
    static OWN: Arc<Heartbeat> = Heartbeat::watched();
}

/// What the runs on one OS thread are doing. Only that thread writes it.
#[derive(Default)]
pub(crate) struct Heartbeat {
    count: AtomicU64,
    site: AtomicPtr<Location<'static>>,
    /// The rank whose code is running.
    rank: AtomicU64,
    seed: AtomicU64,
    limit_ms: AtomicU64,
}

impl Heartbeat {
    pub(super) fn of_this_thread(seed: u64, limit: Duration) -> Arc<Self> {
        let parse = |text: &str| Duration::try_from_secs_f64(text.parse().ok()?).ok();
        let limit = variable("GDRKIT_WATCHDOG", "a number of seconds", parse).unwrap_or(limit);
        let heartbeat = OWN.with(Arc::clone);
        heartbeat.seed.store(seed, Relaxed);
        heartbeat.limit_ms.store(limit.as_millis() as u64, Relaxed);
        heartbeat
    }

    fn watched() -> Arc<Self> {
        static START: Once = Once::new();
        START.call_once(|| drop(std::thread::spawn(watch)));
        let heartbeat = Arc::new(Self::default());
        heartbeat.running(None, None);
        WATCHED.lock().expect("the watchdog exits rather than panics").push((
            Arc::downgrade(&heartbeat),
            0,
            0,
        ));
        heartbeat
    }

    #[inline]
    pub fn beat(&self, site: Option<Site>) {
        self.count.store(self.count.load(Relaxed) + 1, Relaxed);
        self.site.store(site.map_or(std::ptr::null(), std::ptr::from_ref).cast_mut(), Relaxed);
    }

    /// A rank's thread goes on from `site`, or with `None` the simulator does.
    #[inline]
    pub fn running(&self, rank: Option<u32>, site: Option<Site>) {
        self.rank.store(rank.map_or(NOBODY, u64::from), Relaxed);
        self.beat(site);
    }

    fn give_up(&self, quiet_ms: u64) -> ! {
        // SAFETY: the pointer is null or came from a `&'static Location`.
        let last_call = match unsafe { self.site.load(Relaxed).as_ref() } {
            Some(site) => format!("  --> {site}\n      its last backend call\n"),
            None => String::new(),
        };
        // Straight to the descriptor: a test harness would swallow `eprintln!` on exit.
        let _ = writeln!(
            std::io::stderr(),
            "error[Watchdog]: a thread of rank {} has made no backend call for {:?} of real time\n{last_call}   \
             = help: it spins, or blocks on a std lock or channel. Use gdrkit::sync, and call \
             Host::checkpoint in long loops\nreplay: GDRKIT_SEED={} (GDRKIT_WATCHDOG=0 waits for ever)",
            self.rank.load(Relaxed),
            Duration::from_millis(quiet_ms),
            self.seed.load(Relaxed),
        );
        std::process::exit(101)
    }
}

fn watch() {
    loop {
        std::thread::sleep(Duration::from_millis(INTERVAL_MS));
        WATCHED.lock().expect("the watchdog exits rather than panics").retain_mut(
            |(heartbeat, seen, quiet_ms)| {
                let Some(heartbeat) = heartbeat.upgrade() else {
                    return false;
                };
                let count = heartbeat.count.load(Relaxed);
                let stuck = std::mem::replace(seen, count) == count
                    && heartbeat.rank.load(Relaxed) != NOBODY;
                *quiet_ms = if stuck { *quiet_ms + INTERVAL_MS } else { 0 };
                if (1..=*quiet_ms).contains(&heartbeat.limit_ms.load(Relaxed)) {
                    heartbeat.give_up(*quiet_ms);
                }
                true
            },
        );
    }
}
