//! Setting a run up, and what comes of it.

mod explore;
mod outcome;
mod rank;
mod runner;
mod timeline;
mod watchdog;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use explore::Divergence;
pub use outcome::{Outcome, Stats};
pub use rank::Rank;
pub use timeline::Timeline;
pub(crate) use watchdog::Heartbeat;

use crate::fault::Rehearsal;
use crate::machine::Machine;
use crate::{Cluster, Defect, Fault, FaultKind, When};

const TEST_STEP_LIMIT: u64 = 10_000_000;
const TIMED_STEP_LIMIT: u64 = 1 << 32;

#[derive(Clone)]
pub(crate) struct Settings {
    pub timed: bool,
    pub check: bool,
    pub trace: bool,
    pub warn_remote_visibility: bool,
    pub step_limit: u64,
    pub skipped_call: Option<(String, u32)>,
    pub env: Vec<(String, String)>,
    pub watchdog: Duration,
}

/// A simulated cluster, ready to run a closure on each of its ranks.
///
/// ```
/// use gdrkit_sim::{Cluster, Sim};
///
/// let sim = Sim::new(Cluster::preset("a100-hdr").nodes(2).gpus_per_node(2));
/// let sums = sim.run(|rank| rank.all_gather(rank.index()).into_iter().sum::<usize>());
/// assert_eq!(sums, [6; 4]);
/// ```
///
/// | Variable | Effect |
/// |---|---|
/// | `GDRKIT_SEED=N` | Every run and exploration uses only this seed. |
/// | `GDRKIT_SEEDS=A..B` | Every exploration uses this range. |
/// | `GDRKIT_FAULTS=0,2` | Only these of a seed's faults happen; `none` is none. |
/// | `GDRKIT_TRACE=FILE` | Each run writes its Perfetto trace there. |
/// | `GDRKIT_WATCHDOG=S` | Seconds that a thread may go without a backend call; 0 is for ever. |
#[derive(Clone)]
#[must_use]
pub struct Sim {
    cluster: Cluster,
    defects: Vec<Defect>,
    seed: u64,
    settings: Settings,
    scripted: Vec<(Fault, When)>,
    random_faults: Option<(usize, Vec<FaultKind>)>,
    machine: OnceLock<Arc<Machine>>,
}

/// An environment variable, parsed. A typing mistake must not pass for a green run.
fn variable<T>(name: &str, expected: &str, parse: impl FnOnce(&str) -> Option<T>) -> Option<T> {
    let text = std::env::var(name).ok().filter(|text| !text.trim().is_empty())?;
    Some(parse(text.trim()).unwrap_or_else(|| panic!("{name} is `{text}`, but must be {expected}")))
}

fn replayed_seed() -> Option<u64> {
    variable("GDRKIT_SEED", "a whole number", |text| text.parse().ok())
}

impl Sim {
    /// A test: the checker is on, devices finish late, and the seed is 0.
    pub fn new(cluster: Cluster) -> Self {
        let settings = Settings {
            timed: false,
            check: true,
            trace: false,
            warn_remote_visibility: false,
            step_limit: TEST_STEP_LIMIT,
            skipped_call: None,
            env: Vec::new(),
            watchdog: Duration::from_secs(60),
        };
        Self {
            cluster,
            defects: Vec::new(),
            seed: 0,
            settings,
            scripted: Vec::new(),
            random_faults: None,
            machine: OnceLock::new(),
        }
    }

    fn set(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        change(&mut self.settings);
        self
    }

    /// The cluster.
    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// Sets the seed, which decides every choice that hardware leaves open.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = seed;
        self
    }

    /// A benchmark: times come from the cluster's figures alone, with no added delay.
    pub fn timed(self) -> Self {
        self.set(|settings| {
            settings.timed = true;
            if settings.step_limit == TEST_STEP_LIMIT {
                settings.step_limit = TIMED_STEP_LIMIT;
            }
        })
    }

    /// Turns the checker on or off. Panics, hangs and the step limit are reported either way.
    pub fn check(self, check: bool) -> Self {
        self.set(|settings| settings.check = check)
    }

    /// Warns where only the sender's completion orders a write before its use at the target (V27).
    pub fn warn_remote_visibility(self) -> Self {
        self.set(|settings| settings.warn_remote_visibility = true)
    }

    /// Records every event, for [`Outcome::timeline`].
    pub fn trace(self) -> Self {
        self.set(|settings| settings.trace = true)
    }

    /// Sets how many backend calls a process may make: ten million in a test, 2³² in a benchmark.
    pub fn step_limit(self, calls: u64) -> Self {
        self.set(|settings| settings.step_limit = calls)
    }

    /// Sets how long, in real time, a thread may go without a backend call: a minute by default,
    /// and zero is for ever. Such a thread cannot be stopped, so it is named and the process exits.
    pub fn watchdog(self, limit: Duration) -> Self {
        self.set(|settings| settings.watchdog = limit)
    }

    /// Sets an environment variable of every rank.
    pub fn env(self, name: &str, value: &str) -> Self {
        self.set(|settings| settings.env.push((name.to_owned(), value.to_owned())))
    }

    /// Takes out the wait, query or flush that is called on this line of a file whose path ends
    /// with `file`: it succeeds at once and orders nothing. A test that still passes does not
    /// cover that wait.
    pub fn skip_call(self, file: &str, line: u32) -> Self {
        self.set(|settings| settings.skipped_call = Some((file.to_owned(), line)))
    }

    /// Sets the machines up wrongly.
    pub fn defect(mut self, defect: Defect) -> Self {
        self.defects.push(defect);
        self.machine = OnceLock::new();
        self
    }

    /// Scripts a fault.
    ///
    /// # Panics
    /// If the cluster lacks what it names.
    #[track_caller]
    pub fn fault(mut self, fault: Fault, when: When) -> Self {
        fault.assert_fits(&self.cluster);
        self.scripted.push((fault, when));
        self
    }

    /// Lets each seed draw from one to `most` faults of these kinds. The closure first runs once
    /// without them, to learn how long it is and which ports it uses.
    pub fn random_faults(mut self, most: usize, kinds: &[FaultKind]) -> Self {
        self.random_faults = Some((most, kinds.to_vec()));
        self
    }

    /// Runs `body` on each rank, and returns the results of those that finished, in rank order.
    /// Warnings are printed.
    ///
    /// # Panics
    /// With a report and the way to replay it, on any error: a race, a leak, a hang, a rank's panic.
    #[track_caller]
    pub fn run<T>(&self, body: impl Fn(&Rank) -> T) -> Vec<T> {
        self.try_run(body).into_results()
    }

    /// Runs `body` on each rank, and returns the findings as values.
    pub fn try_run<T>(&self, body: impl Fn(&Rank) -> T) -> Outcome<T> {
        let seed = replayed_seed().unwrap_or(self.seed);
        let faults = self.faults_of(seed, &self.rehearse(&body));
        let path = variable("GDRKIT_TRACE", "a path", |path| Some(path.to_owned()));
        let Some(path) = path else {
            return self.run_once(seed, &faults, &body);
        };
        let outcome = self.clone().trace().run_once(seed, &faults, &body);
        if let Err(error) = outcome.timeline.save(&path) {
            panic!("GDRKIT_TRACE: cannot write {path}: {error}");
        }
        outcome
    }

    fn rehearse<T>(&self, body: &dyn Fn(&Rank) -> T) -> Rehearsal {
        match self.random_faults {
            Some(_) => self.run_once(0, &[], body).rehearsal,
            None => Rehearsal::default(),
        }
    }

    /// A seed's faults, each with its place among them.
    fn faults_of(&self, seed: u64, rehearsal: &Rehearsal) -> Vec<(usize, Fault, When)> {
        let drawn = self.random_faults.iter();
        let drawn =
            drawn.flat_map(|(most, kinds)| rehearsal.draw(&self.cluster, seed, *most, kinds));
        let all = self.scripted.iter().copied().chain(drawn).enumerate();
        let mut faults: Vec<_> = all.map(|(index, (fault, when))| (index, fault, when)).collect();
        let parse = |text: &str| match text {
            "none" => Some(Vec::new()),
            _ => text.split(',').map(|index| index.trim().parse::<usize>().ok()).collect(),
        };
        if let Some(kept) = variable("GDRKIT_FAULTS", "a list such as 0,2, or none", parse) {
            faults.retain(|(index, ..)| kept.contains(index));
        }
        faults
    }

    fn machine(&self) -> &Arc<Machine> {
        self.machine.get_or_init(|| Machine::shared(&self.cluster, &self.defects))
    }
}
