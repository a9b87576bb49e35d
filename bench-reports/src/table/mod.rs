//! Runs as text for a terminal, and the tables that the page shares with it.

mod grid;
pub mod grids;

pub use grid::{Column, Grid, GridBuilder, Row, escape_markdown};

use crate::run_file::{CheckStatus, Kind, Measurement, Run};
use crate::series::Series;
use crate::verdict::{self, Verdict};
use crate::wording;

/// The most rows of a list of pairs or counters. The run file has them all.
const MAX_ROWS: usize = 16;

/// A whole run: [`heading`], each [`result`], then [`summary`].
pub fn run(run: &Run) -> String {
    body(run) + &summary(run)
}

/// Several runs, oldest first, then their trends and one verdict.
pub fn runs(runs: &[Run]) -> String {
    let series = Series::of(runs);
    let mut text: String = runs.iter().map(body).collect();
    for series in &series {
        let (trends, latest) = (series.trends(), series.latest());
        if !trends.is_empty() {
            text += &paragraph([
                format!(
                    "Trend of {} ({})",
                    wording::title(latest.result),
                    wording::origin(latest.run)
                ),
                grids::trend(series, &trends).to_text(),
            ]);
            text.push('\n');
        }
    }
    text + &conclusion(runs, &Verdict::of(runs, &series))
}

/// What goes above the results: real or simulated, the assumptions and the checks.
pub fn heading(run: &Run) -> String {
    let mut first = match (run.simulated, run.cluster.as_ref().or(run.machine.get("host"))) {
        (true, Some(cluster)) => format!("SIMULATED cluster {cluster}"),
        (true, None) => "SIMULATED cluster".to_owned(),
        (false, Some(host)) => format!("Real hardware, {host}"),
        (false, None) => "Real hardware".to_owned(),
    };
    if let Some(seed) = run.seed {
        first += &format!(", seed {seed}");
    }
    if !run.label.is_empty() {
        first = format!("{}: {first}", run.label);
    }
    let mut lines = vec![first];
    lines.extend(run.assumptions.iter().map(|text| format!("Assumed: {text}")));
    for check in &run.checks {
        let status = match check.status {
            CheckStatus::Pass | CheckStatus::Skip => check.status.to_string(),
            CheckStatus::Warn | CheckStatus::Fail => check.status.to_string().to_uppercase(),
        };
        lines.push(format!("  {status}  {}: {}", check.name, check.detail));
        lines.extend(check.fix.iter().map(|fix| format!("        fix: {fix}")));
    }
    paragraph(lines)
}

/// One benchmark's table. It need not be in `run.results` yet.
pub fn result(run: &Run, result: &Measurement) -> String {
    let mut lines = vec![format!("{} ({})", wording::title(result), wording::origin(run))];
    if let Some(allocator) = &result.allocator {
        lines.push(grids::allocator(allocator).to_text());
    }
    lines.push(grids::points(run, result).to_text());
    lines.push(grids::links(result).to_text());
    let mut slow_pairs = grids::pairs(result);
    slow_pairs.rows.retain(|row| row.is_flagged);
    lines.push(slow_pairs.truncated(MAX_ROWS).to_text());
    lines.push(grids::counters(result).truncated(MAX_ROWS).to_text());
    if let (Some(share), Some(limit)) = (verdict::limit_share_pct(result), verdict::limit(result))
        && result.kind() != Kind::Latency
    {
        lines.push(format!("Reaches {share:.0}% of the limit of {limit}."));
    }
    lines.extend(result.notes.iter().map(|note| format!("Note: {note}")));
    lines.extend(result.error.iter().map(|error| format!("FAILED: {error}")));
    paragraph(lines)
}

/// What goes below the results: the findings and the verdict.
pub fn summary(run: &Run) -> String {
    let runs = std::slice::from_ref(run);
    conclusion(runs, &Verdict::of(runs, &Series::of(runs)))
}

fn body(run: &Run) -> String {
    let tables = run.results.iter().map(|each| result(run, each));
    [heading(run)].into_iter().chain(tables).map(|part| part + "\n").collect()
}

fn conclusion(runs: &[Run], verdict: &Verdict) -> String {
    let mut lines: Vec<String> = runs.iter().flat_map(|run| run.findings.clone()).collect();
    if (runs.iter()).any(|run| run.results.iter().any(|r| wording::is_own_collective(run, r))) {
        lines.push(wording::NOT_NCCL.to_owned());
    }
    lines.extend(verdict.problems.iter().map(|problem| format!("- {problem}")));
    let simulated = match runs.iter().filter(|run| run.simulated).count() {
        0 => "",
        all if all == runs.len() => " (simulated)",
        _ => " (partly simulated)",
    };
    let problems = wording::count(verdict.problems.len(), "problem");
    lines.push(match verdict.wrong {
        _ if verdict.failed => format!("FAILED{simulated}: {problems}"),
        _ if !verdict.problems.is_empty() => format!("WORSE than before{simulated}: {problems}"),
        Some(_) => format!("OK{simulated}: no wrong results"),
        None => format!("OK{simulated}"),
    });
    lines.join("\n")
}

/// The lines that are not empty, each with its line end.
fn paragraph(lines: impl IntoIterator<Item = String>) -> String {
    let lines = lines.into_iter().filter(|line| !line.is_empty());
    lines.map(|line| line + "\n").collect()
}
