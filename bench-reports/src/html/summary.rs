//! The top of a report: the verdict, and every benchmark in one table.

use maud::{Markup, html};

use super::parts::{self, Mood, tile};
use crate::run_file::{CheckStatus, Kind, Point, Run};
use crate::series::{Entry, Series};
use crate::table::Grid;
use crate::verdict::{self, Verdict};
use crate::{size, wording};

/// The most rows of the overview.
const MAX_ROWS: usize = 2000;

pub fn verdict(runs: &[Run], series: &[Series]) -> Markup {
    let verdict = Verdict::of(runs, series);
    let (mood, headline) = match verdict.problems.len() {
        0 => (Mood::Good, "No problem found".to_owned()),
        problems => (Mood::Bad, wording::count(problems, "problem") + " found"),
    };
    let body = html! {
        div.tiles {
            @if series.is_empty() {
                (check_tiles(runs))
            } @else {
                (speed_tile(&verdict))
                (count_tile("Suspects", verdict.suspects.map(|n| n as u64), "slow or dead parts", "gdrkit bench pairs looks for them"))
                (count_tile("Regressions", verdict.regressions.map(|n| n as u64), "against the run before", "no earlier run that can be judged against"))
                (wrong_tile(&verdict, runs))
            }
            (origin_tile(runs))
        }
        (parts::list(&verdict.problems))
    };
    parts::verdict(mood, &headline, body)
}

fn speed_tile(verdict: &Verdict) -> Markup {
    let name = "Share of line rate";
    let Some((Entry { result, .. }, share)) = verdict.line_rate else {
        return tile(name, Mood::Plain, "–", "no limit is known; --expect CLUSTER supplies one");
    };
    let remark = format!(
        "{}: {} of {}",
        result.name,
        wording::figure(verdict::best_rate(result).unwrap_or_default()),
        verdict::limit(result).unwrap_or_default()
    );
    let mood = if share >= 85.0 { Mood::Good } else { Mood::Plain };
    tile(name, mood, &format!("{share:.0}%"), &remark)
}

fn count_tile(name: &str, count: Option<u64>, meaning: &str, if_unknown: &str) -> Markup {
    match count {
        None => tile(name, Mood::Plain, "–", if_unknown),
        Some(0) => tile(name, Mood::Good, "0", meaning),
        Some(count) => tile(name, Mood::Bad, &count.to_string(), meaning),
    }
}

fn wrong_tile(verdict: &Verdict, runs: &[Run]) -> Markup {
    let name = "Wrong results";
    let has_error = Entry::all(runs).any(|entry| entry.result.error.is_some());
    match verdict.wrong {
        // Old nccl-tests says that checks failed, and gives no count of elements.
        Some(0) if has_error => tile(name, Mood::Plain, "–", "a benchmark failed: see below"),
        wrong => {
            count_tile(name, wrong, "elements, in the verified payloads", "no payload was verified")
        }
    }
}

fn check_tiles(runs: &[Run]) -> Markup {
    let checks = || runs.iter().flat_map(|run| &run.checks);
    let count = |status| checks().filter(|check| check.status == status).count();
    let failed = count(CheckStatus::Fail) as u64;
    html! {
        (count_tile("Failed", Some(failed), "checks", ""))
        (tile("Warnings", Mood::Plain, &count(CheckStatus::Warn).to_string(), "may cost speed"))
        (tile("Passed", Mood::Plain, &count(CheckStatus::Pass).to_string(), "checks"))
        (tile("Skipped", Mood::Plain, &count(CheckStatus::Skip).to_string(), "could not be checked"))
    }
}

fn origin_tile(runs: &[Run]) -> Markup {
    let simulated = runs.iter().filter(|run| run.simulated).count();
    let (value, remark) = match simulated {
        0 => ("Real", "measured on hardware".to_owned()),
        all if all == runs.len() => {
            ("Simulated", "from a model; no hardware was measured".to_owned())
        }
        some => ("Mixed", format!("{some} of {} runs are simulated", runs.len())),
    };
    tile("Figures", Mood::Plain, value, &remark)
}

/// The newest result of each series, in a row.
pub fn overview(series: &[Series], has_many_runs: bool) -> Markup {
    let entries: Vec<Entry> = series.iter().map(Series::latest).collect();
    fn fastest<'a>(entry: &Entry<'a>) -> Option<&'a Point> {
        let points = entry.result.points.iter();
        points.max_by(|a, b| a.rate_gb_per_s().total_cmp(&b.rate_gb_per_s()))
    }
    let is_rate = |entry: &Entry| entry.result.kind() != Kind::Latency;
    let grid = Grid::of(&entries)
        .text("Benchmark", |entry| Some(entry.result.name.clone()))
        .number("Best\n(GB/s)", |entry| {
            verdict::best_rate(entry.result).filter(|_| is_rate(entry)).map(wording::figure)
        })
        .number("Of the\nlimit", |entry| {
            let share = verdict::limit_share_pct(entry.result).filter(|_| is_rate(entry))?;
            Some(format!("{share:.0}%"))
        })
        .number("Of predicted,\nat worst", |entry| {
            let shares = entry.result.points.iter().filter_map(Point::predicted_share_pct);
            Some(format!("{:.0}%", shares.reduce(f64::min)?))
        })
        .number("Shortest\ntime", |Entry { result, .. }| match &result.allocator {
            Some(allocator) => {
                Some(format!("{} ns a pair", wording::figure(allocator.ns_per_pair)))
            }
            None => (result.points.iter())
                .min_by(|a, b| a.time_us.total_cmp(&b.time_us))
                .map(|p| format!("{} at {}", wording::time(p.time_us), size::format(p.bytes))),
        })
        .text("Bottleneck at best\n(simulated)", |entry| match is_rate(entry) {
            true => fastest(entry)?.bottleneck.clone(),
            false => entry.result.points.first()?.bottleneck.clone(),
        })
        .text("With", |entry| Some(wording::conditions(entry.result).join(", ")))
        .text("From", |entry| {
            has_many_runs.then(|| format!("{}, {}", entry.run.label, wording::origin(entry.run)))
        })
        .flag(|entry| entry.failed())
        .build();
    parts::table(&grid.truncated(MAX_ROWS))
}
