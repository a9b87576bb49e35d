//! Building a run file from what the ranks report.

use crate::bench::What;
use crate::run_file::{Measurement, Point, Run};

/// What rank 0, or the harness around it, has to report.
pub enum Event {
    /// A change to the run outside its results, such as the machine's description.
    Run(Box<dyn FnOnce(&mut Run) + Send>),
    /// A benchmark starts.
    Start(What),
    /// One of its results starts.
    Begin(Box<Measurement>),
    /// The latest result, apart from its points, is now this.
    Edit(Box<Measurement>),
    /// The latest result has one more point.
    Point(Box<Point>),
    /// What the running benchmark is doing, for the progress line.
    Progress(String),
    /// The running benchmark failed, and with `stopped` it left sizes unmeasured.
    #[allow(missing_docs)]
    Failed { error: String, stopped: bool },
    /// It could not start, for a bad flag or input.
    Refused(String),
    /// It could not start, for missing hardware.
    Lacking(String),
    /// It is part of the suite, and this machine cannot run it.
    Skipped(String),
    /// The simulator has run it.
    #[allow(missing_docs)]
    Simulated { trace_hash: u64, errors: Vec<String>, warnings: Vec<String> },
    /// A signal asks the program to stop.
    Interrupted,
    /// Nothing more will come.
    Finished,
}

/// A run in the making.
#[derive(Debug, Default)]
pub struct Collector {
    /// Everything so far.
    pub run: Run,
    /// Why benchmarks could not start, each reason once.
    pub refusals: Vec<String>,
    /// Whether missing hardware is among those reasons.
    pub lacks_hardware: bool,
    /// Whether a signal has ended the run.
    pub interrupted: bool,
    skipped: Vec<String>,
    running: Option<What>,
    /// Where the running benchmark's results start.
    first_result: usize,
    trace_hash: u64,
}

impl Collector {
    /// One that adds to `run`.
    pub fn new(run: Run) -> Self {
        Self { run, ..Self::default() }
    }

    /// Takes in one event.
    pub fn apply(&mut self, event: Event) {
        match event {
            Event::Run(edit) => edit(&mut self.run),
            Event::Start(what) => {
                (self.running, self.first_result) = (Some(what), self.run.results.len());
            }
            Event::Begin(result) => self.run.results.push(*result),
            Event::Edit(mut edited) => {
                let result = self.latest();
                edited.points.splice(..0, std::mem::take(&mut result.points));
                *result = *edited;
            }
            Event::Point(point) => self.latest().points.push(*point),
            Event::Failed { error, stopped } => {
                self.run.partial |= stopped;
                if self.running.is_some() {
                    self.latest().error.get_or_insert(error);
                } else if !self.run.errors.contains(&error) {
                    self.run.errors.push(error);
                }
            }
            Event::Refused(reason) => push_once(&mut self.refusals, reason),
            Event::Lacking(reason) => {
                self.lacks_hardware = true;
                push_once(&mut self.refusals, reason);
            }
            Event::Skipped(reason) => {
                self.latest().notes.push(format!("skipped: {reason}"));
                push_once(&mut self.skipped, reason);
            }
            Event::Simulated { trace_hash, errors, warnings } => {
                self.run.findings.extend(errors);
                warnings.into_iter().for_each(|text| self.latest().notes.push(text));
                self.trace_hash = self.trace_hash.rotate_left(7) ^ trace_hash;
                self.run.trace_hash = Some(format!("{:016x}", self.trace_hash));
            }
            Event::Interrupted => {
                (self.interrupted, self.run.partial) = (true, true);
                let during = self.running.map(|what| format!(" during {what}"));
                let error = format!("interrupted{}", during.unwrap_or_default());
                self.run.errors.push(error);
            }
            Event::Finished => {
                self.running = None;
                // A suite of which nothing could run was refused.
                if !self.has_results() {
                    self.lacks_hardware |= !self.skipped.is_empty();
                    self.refusals.append(&mut self.skipped);
                }
            }
            Event::Progress(_) => {}
        }
    }

    /// Whether anything was measured, or failed while it was.
    pub fn has_results(&self) -> bool {
        let is_more_than_a_note = |result: &Measurement| {
            !result.points.is_empty()
                || !result.pairs.is_empty()
                || result.allocator.is_some()
                || result.failed()
        };
        self.run.results.iter().any(is_more_than_a_note)
    }

    /// The running benchmark's latest result, which is made if it has none yet.
    fn latest(&mut self) -> &mut Measurement {
        let results = &mut self.run.results;
        if results.len() == self.first_result {
            let name = self.running.map(|what| what.to_string());
            results.push(Measurement::new(name.unwrap_or_default(), 0));
        }
        results.last_mut().expect("one was just added")
    }
}

fn push_once(list: &mut Vec<String>, text: String) {
    if !list.contains(&text) {
        list.push(text);
    }
}
