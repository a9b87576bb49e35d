//! Many seeds, the fewest faults that still fail, and whether a seed replays.

use std::fmt;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use super::{Outcome, Rank, Sim, replayed_seed, variable};
use crate::{Finding, TraceEvent};

/// Up to this many faults, every subset is tried.
const EXHAUSTIVE_FAULTS: usize = 8;

/// The first event at which two runs of one seed differ. `None` is a run that had ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Divergence {
    /// How many events were equal before it.
    pub index: usize,
    /// The event in each run.
    pub events: [Option<TraceEvent>; 2],
}

impl fmt::Display for Divergence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "two runs of one seed differ at event {}", self.index)?;
        for (run, event) in ["first", "second"].iter().zip(&self.events) {
            match event {
                Some(TraceEvent { track, name, start, site, .. }) => {
                    let site = site.map(|site| format!(", at {site}")).unwrap_or_default();
                    writeln!(f, "  {run} run: {name} on {track:?} after {start:?}{site}")?;
                }
                None => writeln!(f, "  {run} run: it had ended")?,
            }
        }
        write!(
            f,
            "   = help: look for std's clock, threads or HashMap order, or state that outlives a run"
        )
    }
}

impl std::error::Error for Divergence {}

impl Sim {
    /// Runs `body` with each seed, on all cores. Each kind of warning is printed once.
    ///
    /// # Panics
    /// With the report of [`try_explore`](Self::try_explore)'s failure.
    #[track_caller]
    pub fn explore<T>(&self, seeds: Range<u64>, body: impl Fn(&Rank) -> T + Sync) {
        if let Some(failure) = self.try_explore(seeds, body) {
            panic!("the simulated run failed with seed {}\n\n{failure}", failure.seed);
        }
    }

    /// Runs `body` with each seed, on all cores, and returns the lowest that fails, with the
    /// fewest of its faults that still cause the same kind of error.
    pub fn try_explore<T>(
        &self,
        seeds: Range<u64>,
        body: impl Fn(&Rank) -> T + Sync,
    ) -> Option<Outcome<T>> {
        if replayed_seed().is_some() {
            return Some(self.try_run(body)).filter(|outcome| !outcome.passed());
        }
        let parse = |text: &str| {
            let (start, end) = text.split_once("..")?;
            Some(start.trim().parse().ok()?..end.trim().parse().ok()?)
                .filter(|range| !range.is_empty())
        };
        let seeds = variable("GDRKIT_SEEDS", "a range such as 0..1000", parse).unwrap_or(seeds);
        let rehearsal = self.rehearse(&body);
        let (next, lowest_failure) = (AtomicU64::new(seeds.start), AtomicU64::new(seeds.end));
        let warnings = Mutex::new(Vec::<Finding>::new());
        let work = || {
            let claim = || Some(next.fetch_add(1, Ordering::Relaxed));
            for seed in std::iter::from_fn(claim)
                .take_while(|&seed| seed < lowest_failure.load(Ordering::Relaxed))
            {
                let outcome = self.run_once(seed, &self.faults_of(seed, &rehearsal), &body);
                if !outcome.passed() {
                    lowest_failure.fetch_min(seed, Ordering::Relaxed);
                    continue;
                }
                for warning in outcome.findings {
                    let mut known = warnings.lock().expect("nothing panics under this lock");
                    if !known.iter().any(|known| known.repeats(&warning)) {
                        eprintln!("{warning}");
                        known.push(warning);
                    }
                }
            }
        };
        std::thread::scope(|scope| {
            let cores = std::thread::available_parallelism().map_or(1, usize::from);
            (1..cores).for_each(|_| drop(scope.spawn(work)));
            work();
        });
        let seed = Some(lowest_failure.into_inner()).filter(|&seed| seed < seeds.end)?;
        let failure = self.run_once(seed, &self.faults_of(seed, &rehearsal), &body);
        assert!(
            !failure.passed(),
            "seed {seed} failed once and passed the second time; Sim::check_replay finds where the runs part"
        );
        Some(self.shrink(failure, &body))
    }

    fn shrink<T>(&self, mut failure: Outcome<T>, body: &dyn Fn(&Rank) -> T) -> Outcome<T> {
        let (seed, kind) = (failure.seed, failure.errors().next().map(|error| error.kind));
        let fails = |plan: &[_]| {
            let outcome = self.run_once(seed, plan, body);
            let same = outcome.errors().next().map(|error| error.kind) == kind;
            same.then_some(outcome)
        };
        for index in (0..failure.plan.len()).rev() {
            let mut plan = failure.plan.clone();
            plan.remove(index);
            failure = fails(&plan).unwrap_or(failure);
        }
        let plan = failure.plan.clone();
        if plan.len() > EXHAUSTIVE_FAULTS {
            return failure;
        }
        let mut subsets: Vec<u32> = (0..(1 << plan.len()) - 1).collect();
        subsets.sort_by_key(|subset| subset.count_ones());
        let smaller = subsets.into_iter().find_map(|subset| {
            let kept = plan.iter().enumerate().filter(|(index, _)| subset >> index & 1 == 1);
            fails(&kept.map(|(_, &fault)| fault).collect::<Vec<_>>())
        });
        smaller.unwrap_or(failure)
    }

    /// Runs the seed twice, to find what makes a program unrepeatable.
    ///
    /// # Errors
    /// With the first event that differs.
    pub fn check_replay<T>(&self, body: impl Fn(&Rank) -> T) -> Result<(), Box<Divergence>> {
        let traced = self.clone().trace();
        let runs = [(); 2].map(|()| traced.try_run(&body).timeline.events);
        let events_at = |index: usize| [0, 1].map(|run| runs[run].get(index));
        let differs =
            |&index: &usize| matches!(events_at(index), [first, second] if first != second);
        match (0..runs[0].len().max(runs[1].len())).find(differs) {
            Some(index) => Err(Box::new(Divergence {
                index,
                events: events_at(index).map(Option::<&_>::cloned),
            })),
            None => Ok(()),
        }
    }
}
