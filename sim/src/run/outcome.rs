//! What a run leaves behind.

use std::fmt::{self, Write};
use std::time::Duration;

use super::Timeline;
use crate::fault::Rehearsal;
use crate::{Fault, Finding, FindingKind, Severity, When};

/// How much a run did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Backend calls, by all ranks.
    pub calls: u64,
    /// Steps of the devices and the scheduler.
    pub events: u64,
    /// Requests that queue pairs sent, repeats included.
    pub requests: u64,
    /// How often the call of [`Sim::skip_call`](crate::Sim::skip_call) was taken out.
    pub skipped_calls: u64,
}

/// The results and findings of one run. It displays as its report.
#[derive(Debug)]
#[must_use]
#[non_exhaustive]
pub struct Outcome<T> {
    /// What each rank returned; `None` if it did not get that far.
    pub results: Vec<Option<T>>,
    /// Errors and warnings, in the order that they were found.
    pub findings: Vec<Finding>,
    /// The seed.
    pub seed: u64,
    /// The faults that happened, with their virtual times.
    pub faults: Vec<(Duration, Fault)>,
    /// A hash of every event and its time. Equal runs have equal hashes.
    pub trace_hash: u64,
    /// The virtual time at which the last rank ended.
    pub elapsed: Duration,
    /// How much was done.
    pub stats: Stats,
    /// Every event, if [`Sim::trace`](crate::Sim::trace) asked for them.
    pub timeline: Timeline,
    pub(super) plan: Vec<(usize, Fault, When)>,
    pub(super) rehearsal: Rehearsal,
}

impl<T> Outcome<T> {
    /// The findings that fail a run.
    pub fn errors(&self) -> impl Iterator<Item = &Finding> {
        self.findings.iter().filter(|finding| finding.severity == Severity::Error)
    }

    /// Whether there was no error.
    pub fn passed(&self) -> bool {
        self.errors().next().is_none()
    }

    /// Whether there is a finding of this kind.
    pub fn has(&self, kind: FindingKind) -> bool {
        self.findings.iter().any(|finding| finding.kind == kind)
    }

    /// The first finding of this kind.
    ///
    /// # Panics
    /// If there is none.
    #[track_caller]
    pub fn finding(&self, kind: FindingKind) -> &Finding {
        match self.findings.iter().find(|finding| finding.kind == kind) {
            Some(finding) => finding,
            None => panic!("there is no {kind} among the findings\n\n{self}"),
        }
    }

    /// The results of the ranks that finished. Warnings are printed.
    ///
    /// # Panics
    /// With the report, if there was an error.
    #[track_caller]
    pub fn into_results(self) -> Vec<T> {
        assert!(self.passed(), "the simulated run failed\n\n{self}");
        self.findings.iter().for_each(|warning| eprintln!("{warning}"));
        self.results.into_iter().flatten().collect()
    }

    /// The command that runs this again.
    pub fn replay_command(&self) -> String {
        let mut command = format!("GDRKIT_SEED={}", self.seed);
        let indices: Vec<String> = self.plan.iter().map(|(index, ..)| index.to_string()).collect();
        if !indices.is_empty() {
            let _ = write!(command, " GDRKIT_FAULTS={}", indices.join(","));
        }
        // The test harness names each thread after its test.
        match std::thread::current().name().filter(|&name| name != "main") {
            Some(test) => format!("{command} cargo test {test}"),
            None => command,
        }
    }
}

impl<T> fmt::Display for Outcome<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let warnings = self.findings.iter().filter(|finding| finding.severity == Severity::Warning);
        self.errors().chain(warnings).try_for_each(|finding| writeln!(f, "{finding}"))?;
        for (at, fault) in &self.faults {
            writeln!(f, "fault: {fault:?} at {at:?}")?;
        }
        writeln!(f, "replay: {}", self.replay_command())
    }
}
