//! The terminal during a run: each table as it is ready, and progress on standard error.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

use crate::bench::{Collector, Event};
use crate::output::{self, Outputs};
use crate::run_file::Run;
use crate::{size, table, wording};

/// How often [`Display::tick`] wants to be called.
pub const TICK: Duration = Duration::from_millis(250);
/// A batch job's log gets a line of progress after this much silence.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

pub struct Display<'a> {
    outputs: &'a Outputs,
    spinner: ProgressBar,
    /// When the log last got a line; `None` on a terminal, and on other ranks than 0.
    logged: Option<Instant>,
    as_they_come: bool,
    /// How many results have been printed, once the heading has.
    printed: Option<usize>,
}

impl<'a> Display<'a> {
    pub fn new(outputs: &'a Outputs, leads: bool, as_they_come: bool) -> Self {
        let spinner = if leads { ProgressBar::new_spinner() } else { ProgressBar::hidden() };
        let style = ProgressStyle::with_template("{spinner} {elapsed} {prefix} {wide_msg}");
        spinner.set_style(style.expect("the template is fixed"));
        spinner.set_prefix("waiting for all ranks");
        Self {
            outputs,
            spinner,
            logged: (leads && !std::io::stderr().is_terminal()).then(Instant::now),
            as_they_come: leads && as_they_come,
            printed: None,
        }
    }

    /// Shows an event that `collector` has yet to take in.
    pub fn before(&mut self, event: &Event, collector: &Collector) {
        if matches!(event, Event::Start(_) | Event::Begin(_))
            && self.as_they_come
            && collector.has_results()
        {
            self.print_new_results(&collector.run);
        }
        match event {
            Event::Start(what) => {
                self.spinner.set_prefix(what.to_string());
                self.spinner.set_message("");
            }
            Event::Point(point) => {
                let (bytes, time) = (size::format(point.bytes), wording::time(point.time_us));
                let simulated = if collector.run.simulated { " (simulated)" } else { "" };
                self.spinner
                    .set_message(format!("{bytes}: {time}, {:.2} GB/s{simulated}", point.gb_per_s));
            }
            Event::Progress(text) => self.spinner.set_message(text.clone()),
            _ => {}
        }
    }

    pub fn tick(&mut self) {
        self.spinner.tick();
        if let Some(logged) = self.logged.as_mut().filter(|logged| logged.elapsed() >= LOG_INTERVAL)
        {
            *logged = Instant::now();
            let (seconds, what) = (self.spinner.elapsed().as_secs(), self.spinner.prefix());
            output::note(format_args!("gdrkit: {seconds} s: {what} {}", self.spinner.message()));
        }
    }

    /// Takes the progress line off the terminal.
    pub fn finish(&self) {
        self.spinner.finish_and_clear();
    }

    pub fn print_new_results(&mut self, run: &Run) {
        self.spinner.suspend(|| {
            if self.printed.is_none() {
                self.outputs.print(table::heading(run));
            }
            for result in &run.results[self.printed.unwrap_or(0)..] {
                self.outputs.print(table::result(run, result));
            }
        });
        self.printed = Some(run.results.len());
    }
}
