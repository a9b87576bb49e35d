//! Runs as text for a terminal.

use std::fmt::Write;

use crate::run_file::{Measurement, Run};

/// A whole run: [`heading`], each [`result`], then [`summary`].
pub fn run(run: &Run) -> String {
    let mut parts = vec![heading(run)];
    parts.extend(run.results.iter().map(|each| result(run, each)));
    parts.push(summary(run));
    parts.join("\n")
}

/// What goes above the results: real or simulated, the assumptions and the checks.
pub fn heading(run: &Run) -> String {
    let origin = if run.simulated {
        "Simulated"
    } else {
        "Measured"
    };
    format!("{origin}: {}\n", run.command)
}

/// One benchmark's table. It need not be in `run.results` yet.
pub fn result(run: &Run, result: &Measurement) -> String {
    let origin = if run.simulated { " (simulated)" } else { "" };
    let mut text = format!("{}{origin}\n", result.name);
    for point in &result.points {
        let (bytes, time, rate) = (point.bytes, point.time_us, point.gb_per_s);
        let _ = writeln!(text, "{bytes:>12} B {time:>12.2} us {rate:>9.2} GB/s");
    }
    text
}

/// What goes below the results: the verdict.
pub fn summary(run: &Run) -> String {
    if run.failed() { "FAILED" } else { "OK" }.to_owned()
}
