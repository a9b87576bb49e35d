//! Run files: what one run measured, and where. Tables, pages and comparisons are made from these.
//!
//! Every later release must open what this one writes. So fields are only ever added, a missing one
//! takes its default, and an unknown one is ignored. Build the types with `..Default::default()`.
//!
//! On the simulator, one seed gives one file, apart from [`Run::wall_clock`] and the allocator's
//! `ns_per_pair` and `samples_ns`, which are real CPU time.
//!
//! ```
//! use gdrkit_bench::run_file::{Measurement, Point, Run};
//!
//! let mut run = Run::default();
//! run.results.push(Measurement {
//!     points: vec![Point::new(1 << 20, 25.0)],
//!     ..Measurement::new("write-bw", 2)
//! });
//! let text = serde_json::to_string(&run)?;
//! assert_eq!(Run::from_json(&text)?, run);
//! # Ok::<(), anyhow::Error>(())
//! ```

mod allocator;
mod machine;
mod measurement;
mod pairs;

use std::collections::BTreeMap;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

pub use allocator::{Allocator, AllocatorPeer, TimelineSample};
pub use machine::{Check, CheckStatus, GpuPlacement, NicPlacement, PortCounter, Topology};
pub use measurement::{Kind, Measurement, Point, bus_factor};
pub use pairs::{Endpoint, Link, Pair, Suspect};

/// The format that this release writes.
pub const FORMAT: u32 = 1;

/// One run of `gdrkit bench` or `gdrkit doctor`, or one imported file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Run {
    /// Always [`FORMAT`].
    pub format: Format,
    /// Whether the figures come from the simulator.
    pub simulated: bool,
    /// The simulator's seed.
    pub seed: Option<u64>,
    /// A digest of everything that the simulator did, in hexadecimal.
    pub trace_hash: Option<String>,
    /// The program that measured.
    pub tool: Tool,
    /// What reports call this run. Reading a file sets it to the file's name if it is empty.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub label: String,
    /// The command that repeats the run, quoted for a shell, without its output files.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub command: String,
    /// The simulated cluster: a preset's name or a file's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster: Option<String>,
    /// What had to be assumed because an input did not say it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub assumptions: Vec<String>,
    /// Whether the run stopped early. The points measured until then are kept.
    pub partial: bool,
    /// Why it stopped early, and any other failure that belongs to no one benchmark.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub errors: Vec<String>,
    /// What the simulator's checker found, each as its full text.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub findings: Vec<String>,
    /// The cluster that the predicted values come from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expectation: Option<Expectation>,
    /// When the run took place.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wall_clock: Option<WallClock>,
    /// Facts about the machine, such as `host`, `cpu`, `gpu` and `nic`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub machine: BTreeMap<String, String>,
    /// Versions by name, such as `gdrkit`, `kernel`, `cuda` and `firmware`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub versions: BTreeMap<String, String>,
    /// The GPUs and NICs of rank 0's node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub topology: Option<Topology>,
    /// What `gdrkit doctor` checked.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub checks: Vec<Check>,
    /// One entry for each benchmark, and for each variant of it.
    pub results: Vec<Measurement>,
    /// In a joined file, the runs that it was made from, without their results.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub runs: Vec<Run>,
}

impl Run {
    /// A run that this process starts now: its command, version and start time are filled in.
    pub fn start() -> Self {
        let arguments = std::env::args_os().skip(1);
        // Under `gdrkit exec`, what passes for hardware has simulated NICs.
        let cluster = std::env::var("GDRKIT_EXEC").ok();
        let under_exec = "under `gdrkit exec` the NICs are simulated, and times are this machine's";
        Self {
            simulated: cluster.is_some(),
            assumptions: cluster.iter().map(|_| under_exec.to_owned()).collect(),
            cluster,
            command: command_line(arguments.map(|word| word.to_string_lossy().into_owned())),
            versions: [("gdrkit".to_owned(), env!("CARGO_PKG_VERSION").to_owned())].into(),
            wall_clock: Some(WallClock { started_unix_s: unix_time_s(), elapsed_s: 0.0 }),
            ..Self::default()
        }
    }

    /// Records how long the run took.
    pub fn finish(&mut self) {
        if let Some(clock) = &mut self.wall_clock {
            clock.elapsed_s = unix_time_s() - clock.started_unix_s;
        }
    }

    /// Reads a run file of this release or an earlier one.
    pub fn from_json(text: &str) -> Result<Self> {
        /// What makes JSON a run file, read first because a later format may differ in the rest.
        #[derive(Deserialize)]
        struct Header {
            #[serde(rename = "format")]
            _format: Format,
            #[serde(rename = "simulated")]
            _simulated: bool,
            #[serde(rename = "results")]
            _results: serde::de::IgnoredAny,
        }
        serde_json::from_str::<Header>(text).context("not a run file that this release reads")?;
        let run: Self = serde_json::from_str(text).context("a damaged run file")?;
        for result in &run.results {
            result
                .validate(run.runs.len())
                .with_context(|| format!("a damaged run file: result `{}`", result.name))?;
        }
        Ok(run)
    }

    /// Several runs as one run file, which [`Run::split`] takes apart again.
    pub fn join(runs: &[Run]) -> Self {
        if let [only] = runs {
            return only.clone();
        }
        let mut joined = Self {
            simulated: runs.iter().any(|run| run.simulated),
            partial: runs.iter().any(|run| run.partial),
            runs: runs.to_vec(),
            ..Self::default()
        };
        for (index, run) in joined.runs.iter_mut().enumerate() {
            let results =
                run.results.drain(..).map(|result| Measurement { run: Some(index), ..result });
            joined.results.extend(results);
        }
        joined
    }

    /// The runs of a joined file, or else this one alone.
    pub fn split(mut self) -> Vec<Run> {
        if self.runs.is_empty() {
            return vec![self];
        }
        for mut result in self.results {
            let index = result.run.take().unwrap_or_default();
            self.runs[index].results.push(result);
        }
        self.runs
    }

    /// Whether `point` reaches less than the expected share of its prediction.
    pub fn is_slow(&self, point: &Point) -> bool {
        let shares = point.predicted_share_pct().zip(self.expectation.as_ref());
        shares.is_some_and(|(share, expected)| share < expected.min_share_pct)
    }

    /// The shares, in percent, of the points and pairs of `result` that are below the expected one.
    pub fn shortfalls(&self, result: &Measurement) -> Vec<f64> {
        let least = self.expectation.as_ref().map_or(0.0, |e| e.min_share_pct);
        let points = result.points.iter().filter_map(Point::predicted_share_pct);
        let pairs = result.pairs.iter().filter_map(Pair::predicted_share_pct);
        points.chain(pairs).filter(|&share| share < least).collect()
    }

    /// Whether the run earns exit status 1.
    pub fn failed(&self) -> bool {
        self.partial
            || !self.errors.is_empty()
            || !self.findings.is_empty()
            || self.checks.iter().any(|check| check.status == CheckStatus::Fail)
            || self.results.iter().any(Measurement::failed)
            || self.results.iter().any(|result| !self.shortfalls(result).is_empty())
    }
}

/// The format's number. Only a known one can be read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "u32", try_from = "u32")]
pub struct Format;

impl From<Format> for u32 {
    fn from(Format: Format) -> Self {
        FORMAT
    }
}

impl TryFrom<u32> for Format {
    type Error = anyhow::Error;

    fn try_from(format: u32) -> Result<Self> {
        ensure!(
            format == FORMAT,
            "it has format {format}, and this gdrkit knows format {FORMAT}: use a newer gdrkit"
        );
        Ok(Self)
    }
}

/// The program that measured a run.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Tool {
    /// `gdrkit` itself.
    #[default]
    Gdrkit,
    /// `ib_write_bw` and its kin.
    Perftest,
    /// `all_reduce_perf` and its kin.
    NcclTests,
}

/// What `--expect` and `--min-share` asked for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Expectation {
    /// The simulated cluster that made the predictions.
    pub cluster: String,
    /// A point fails below this share of its predicted speed, in percent.
    pub min_share_pct: f64,
}

/// When a run took place, in real time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WallClock {
    /// The start, in seconds since 1970 (UTC).
    pub started_unix_s: f64,
    /// How long it took.
    pub elapsed_s: f64,
}

fn unix_time_s() -> f64 {
    let elapsed = SystemTime::now().duration_since(UNIX_EPOCH);
    elapsed.unwrap_or_default().as_secs_f64()
}

/// Output files are left out, so that two runs which differ only in those give equal run files.
fn command_line(mut arguments: impl Iterator<Item = String>) -> String {
    let mut words = vec!["gdrkit".to_owned()];
    while let Some(word) = arguments.next() {
        if word == "--json" || word == "--html" {
            arguments.next();
        } else if !word.starts_with("--json=") && !word.starts_with("--html=") {
            words.push(word);
        }
    }
    // Quoting fails only on a NUL byte, which no argument can hold.
    shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default()
}
