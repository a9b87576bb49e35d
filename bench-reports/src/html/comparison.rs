//! The page of `gdrkit compare`.

use maud::{Markup, html};

use super::axis::Scale;
use super::curves;
use super::parts::{self, Mood, Section};
use super::plot::{self, Curve, Plot};
use crate::compare::{Benchmark, Comparison, Outcome, Subject, text};
use crate::{size, wording};

/// The most benchmarks that get a section, and the most rows in each one's table.
const MAX_SECTIONS: usize = 120;
const MAX_ROWS: usize = 100;

/// A comparison as one HTML page that works offline.
pub fn comparison_page(comparison: &Comparison) -> String {
    let mood = match comparison.judged() {
        _ if comparison.failed() => Mood::Bad,
        0 => Mood::Plain,
        _ => Mood::Good,
    };
    let body = html! {
        @for line in text::explanation(comparison) { p { (line) } }
        (parts::table(&text::notable(comparison)))
        @for (heading, items) in text::lists(comparison) { h3 { (heading) } (parts::list(items)) }
    };
    let mut benchmarks: Vec<&Benchmark> = comparison.benchmarks.iter().collect();
    benchmarks.sort_by_key(|benchmark| !has_regressed(benchmark));
    let sections = benchmarks.iter().take(MAX_SECTIONS).map(|benchmark| Section {
        title: benchmark.new.result.name.clone(),
        body: section(benchmark),
    });
    let subtitle = html! {
        @if let Some(Benchmark { base, new, .. }) = benchmarks.first() {
            (base.run.label) " " (parts::badge(base.run)) " → " (new.run.label) " " (parts::badge(new.run))
        }
    };
    let verdict = parts::verdict(mood, &text::headline(comparison), body);
    parts::document("gdrkit comparison", subtitle, verdict, &sections.collect::<Vec<_>>())
}

fn has_regressed(benchmark: &Benchmark) -> bool {
    benchmark.changes.iter().any(|change| change.outcome == Outcome::Regressed)
}

fn section(benchmark: &Benchmark) -> Markup {
    let pct = |ratio: f64| 100.0 * (ratio - 1.0);
    let mut curve = Curve {
        name: "new time over base time; above 0 is slower".to_owned(),
        style: 5,
        ..Curve::default()
    };
    for change in &benchmark.changes {
        if let Subject::Time(bytes) = change.subject {
            let ratio = change.ratio;
            curve.points.push((bytes as f64, pct(ratio.value)));
            if ratio.low < ratio.high {
                curve.band.push((bytes as f64, pct(ratio.low), pct(ratio.high)));
            }
        }
    }
    let sides = [benchmark.new, benchmark.base];
    let names = [("new", sides[0]), ("base", sides[1])].map(|(side, entry)| {
        format!("{side}: {}, {}", entry.run.label, wording::origin(entry.run))
    });
    let threshold = benchmark.threshold_pct;
    let curves = [curve];
    let changes = Plot {
        title: "Change in time".to_owned(),
        unit: "%",
        is_simulated: sides.iter().all(|side| side.run.simulated),
        x_name: "size",
        x_scale: Scale::Bytes,
        y_scale: Scale::Linear,
        place: &|bytes| size::format(bytes as u64),
        curves: &curves,
        limits: vec![(threshold, format!("threshold: {threshold}%"))],
    };
    let mut rows: Vec<_> = benchmark.changes.iter().map(|change| (benchmark, change)).collect();
    if rows.len() > MAX_ROWS {
        rows.sort_by_key(|(_, change)| change.outcome);
    }
    let table = parts::table(&text::grid(&rows, |_| None).truncated(MAX_ROWS));
    html! {
        p.lead { (text::title(benchmark)) }
        @if sides.iter().any(|side| wording::is_own_collective(side.run, side.result)) {
            p.note { (wording::NOT_NCCL) }
        }
        @if !curves[0].points.is_empty() {
            (curves::sweep(&sides, &names))
            div.pair { div { (changes.render()) (plot::legend(&curves, "confidence interval")) } }
        }
        (parts::folded("Table", has_regressed(benchmark) || curves[0].points.is_empty(), table))
    }
}
