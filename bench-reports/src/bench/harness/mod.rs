//! Starting the ranks, and gathering what they measure.
//!
//! Ranks never touch the run file. Rank 0 sends each point as an [`Event`] the moment it has it, and
//! a [`Collector`] on another thread keeps them, so whatever ends a run loses nothing measured.

mod collector;
mod context;
mod hardware;
mod machine;
mod rank;
mod sampling;
mod seat;
mod simulated;

use std::sync::mpsc::Sender;

use gdrkit::channel::Lane;
use gdrkit::collective::Algorithm;
use gdrkit::{Backend, job};
use gdrkit_hw::Hardware;

pub use collector::{Collector, Event};
pub use context::Context;
pub use machine::describe_machine;
pub(super) use rank::{CounterWatch, Rank};
pub(super) use sampling::{SAMPLES, latency_point};
pub(super) use seat::Seat;
pub use simulated::Simulation;

use super::collective::choose;
use super::{Memory, Options, What};

/// A benchmark cannot start: a flag or an input is bad, or hardware is missing. It exits 2.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(pub String);

/// Where the ranks run.
#[derive(Clone, Debug)]
pub enum Place {
    /// In this process, in virtual time.
    Simulator(Simulation),
    /// On this machine, as one rank of a job, or with no peer given as several threads.
    Hardware {
        /// How to find the other ranks.
        job: job::Settings,
        /// How many ranks there are if there is no peer.
        threads: usize,
    },
}

/// Benchmarks to run, and where.
#[derive(Clone, Debug)]
pub struct Session {
    /// The benchmarks. With none, it is as much of [`What::SUITE`] as the machine can run.
    pub benchmarks: Vec<What>,
    /// What they are asked.
    pub options: Options,
    /// Where they run.
    pub place: Place,
}

impl Session {
    /// Runs the benchmarks. Results and failures alike go to `events`.
    pub fn run(&self, events: &Sender<Event>) {
        match &self.place {
            Place::Simulator(simulation) => simulated::run(self, simulation, events),
            Place::Hardware { job, threads } => hardware::run(self, job, *threads, events),
        }
    }

    /// Whether this process is rank 0, which alone prints tables and writes files.
    pub fn leads(&self) -> bool {
        match &self.place {
            Place::Simulator(_) => true,
            // Settings that are wrong are reported when the job is joined.
            Place::Hardware { job, .. } => job.own_rank(Hardware::new().host()).unwrap_or(0) == 0,
        }
    }

    /// A remark for each flag that was given and that none of the benchmarks reads.
    pub fn unused_flags(&self) -> impl Iterator<Item = String> {
        let planned = self.planned();
        let is_read = move |flag| planned.iter().any(|what| what.reads(flag));
        let unused = self.options.given_flags().filter(move |&flag| !is_read(flag));
        unused.map(|flag| format!("{flag} has no effect on these benchmarks"))
    }

    fn is_suite(&self) -> bool {
        self.benchmarks.is_empty()
    }

    /// The benchmarks that will be tried.
    fn planned(&self) -> Vec<What> {
        if !self.is_suite() {
            return self.benchmarks.clone();
        }
        let suite = What::SUITE.iter().copied();
        suite.filter(|&what| self.takes_lane(what)).collect()
    }

    /// Fails if there is no such lane or algorithm, or a benchmark that is named cannot take the lane.
    pub fn check(&self) -> anyhow::Result<()> {
        let Options { lane, algorithm, .. } = &self.options;
        lane.iter().try_for_each(|name| choose::<Lane>("--lane", name).map(drop))?;
        algorithm.iter().try_for_each(|name| choose::<Algorithm>("--algorithm", name).map(drop))?;
        match self.benchmarks.iter().find(|&&what| !self.takes_lane(what)) {
            Some(what) => anyhow::bail!(
                "{what} posts to a NIC itself, so its lane is gdr, or rdma with --memory host, and not {}",
                lane.as_deref().unwrap_or_default()
            ),
            None => Ok(()),
        }
    }

    fn takes_lane(&self, what: What) -> bool {
        let own = self.options.memory.unwrap_or(Memory::Gpu).raw_lane();
        let lane = self.options.lane.as_deref().unwrap_or(own);
        lane.trim().eq_ignore_ascii_case(own) || !(what.is_raw_verbs() || what == What::Pairs)
    }
}
