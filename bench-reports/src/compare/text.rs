//! A comparison in words and tables, for the terminal and for a pull request.

use strum::IntoEnumIterator;

use super::{Benchmark, Change, Comparison, Outcome};
use crate::statistics::MIN_SAMPLES;
use crate::table::{Grid, escape_markdown};
use crate::wording;

/// The most changes and list items that are written out. A comment on GitHub holds 65,536 characters.
const MAX_ROWS: usize = 100;

/// The outcome in a few words.
pub fn headline(comparison: &Comparison) -> String {
    match comparison.count(Outcome::Regressed) {
        0 if comparison.failed() => "The new run failed".to_owned(),
        0 if comparison.judged() == 0 => "Nothing could be judged".to_owned(),
        0 => "No regression".to_owned(),
        regressions => wording::count(regressions, "regression"),
    }
}

/// How many figures came out which way, and by what method.
pub fn explanation(comparison: &Comparison) -> Vec<String> {
    let Some(first) = comparison.benchmarks.first() else {
        return vec!["The two sides have no benchmark in common.".to_owned()];
    };
    let counts: Vec<String> = Outcome::iter()
        .filter(|&outcome| comparison.count(outcome) > 0)
        .map(|outcome| format!("{} {outcome}", comparison.count(outcome)))
        .collect();
    let (base, new) = (first.base.run, first.new.run);
    let mut lines = vec![
        format!(
            "Base: {}, {}. New: {}, {}.",
            base.label,
            wording::origin(base),
            new.label,
            wording::origin(new)
        ),
        format!(
            "{} compared, with a threshold of {}%: {}.",
            wording::count(comparison.changes().count(), "figure"),
            first.threshold_pct,
            if counts.is_empty() { "the sizes differ".to_owned() } else { counts.join(", ") }
        ),
    ];
    if base.simulated && new.simulated && (&base.cluster, base.seed) != (&new.cluster, new.seed) {
        lines.push("The runs differ in their cluster or seed, which may explain a change.".into());
    }
    if comparison.count(Outcome::TooFewSamples) > 0 {
        lines.push(format!(
            "Figures with too few samples are not judged: telling a change from noise takes at \
             least {MIN_SAMPLES} on each side. Run more iterations, save {MIN_SAMPLES} runs of \
             perftest or nccl-tests in one file, or pass --ignore-noise to use the threshold alone."
        ));
    }
    if comparison.count(Outcome::Noisy) > 0 {
        lines.push("More samples would settle the figures that are too noisy to tell.".into());
    }
    lines
}

/// The lists that follow the table, each with its heading. None is empty.
pub fn lists<'a>(comparison: &'a Comparison) -> impl Iterator<Item = (&'static str, &'a [String])> {
    let lists = [
        ("Failures in the new run", &comparison.failures[..]),
        ("Only in the base, missing from the new run", &comparison.only_base[..]),
        ("Only in the new run, missing from the base", &comparison.only_new[..]),
    ];
    lists.into_iter().filter(|(_, items)| !items.is_empty())
}

/// A benchmark's title, with what it was in the base if that differs.
pub fn title(benchmark: &Benchmark) -> String {
    let (base, new) = (benchmark.base.result, benchmark.new.result);
    let now = wording::conditions(new);
    let mut before = wording::conditions(base);
    before.retain(|phrase| !now.contains(phrase));
    match before.is_empty() {
        true => wording::title(new),
        false => format!("{} (base: {})", wording::title(new), before.join(", ")),
    }
}

/// A table of changes, with a column for the benchmark where `benchmark` gives one.
pub fn grid<'a>(
    rows: &[(&'a Benchmark, &'a Change)],
    benchmark: impl Fn(&Benchmark) -> Option<String>,
) -> Grid {
    Grid::of(rows)
        .text("Benchmark", |row| benchmark(row.0))
        .text("Figure", |(_, change)| Some(change.subject.to_string()))
        .number("Base", |(_, change)| Some(change.subject.show(change.base)))
        .number("New", |(_, change)| Some(change.subject.show(change.new)))
        .number("Cost", |(_, change)| Some(wording::change(change.ratio.value)))
        .number("Interval", |(_, Change { ratio, .. })| {
            let [low, high] = [ratio.low, ratio.high].map(wording::change);
            (ratio.low < ratio.high).then(|| format!("{low} to {high}"))
        })
        .text("Outcome", |(_, change)| Some(change.outcome.to_string()))
        .flag(|(_, change)| change.outcome == Outcome::Regressed)
        .build()
}

/// The changes that deserve a look, the worst first.
pub fn notable(comparison: &Comparison) -> Grid {
    let mut rows: Vec<_> = (comparison.benchmarks.iter())
        .flat_map(|benchmark| benchmark.changes.iter().map(move |change| (benchmark, change)))
        .filter(|(_, change)| !matches!(change.outcome, Outcome::Unchanged | Outcome::NotJudged))
        .collect();
    let size = |change: &Change| change.ratio.value.ln().abs();
    rows.sort_by(|(_, a), (_, b)| a.outcome.cmp(&b.outcome).then(size(b).total_cmp(&size(a))));
    grid(&rows, |benchmark| Some(title(benchmark))).truncated(MAX_ROWS)
}

/// The comparison for a terminal.
pub fn terminal(comparison: &Comparison) -> String {
    let mut parts = vec![notable(comparison).to_text()];
    parts.extend(
        lists(comparison)
            .map(|(heading, items)| format!("{heading}:\n{}", bullets(items, str::to_owned))),
    );
    parts.push(explanation(comparison).join("\n"));
    parts.push(headline(comparison));
    parts.retain(|part| !part.is_empty());
    parts.join("\n\n")
}

/// The comparison as Markdown, for a pull request.
pub fn markdown(comparison: &Comparison) -> String {
    let mut parts = vec![format!("### gdrkit compare: {}", headline(comparison).to_lowercase())];
    parts.extend(explanation(comparison).iter().map(|line| escape_markdown(line)));
    let grid = notable(comparison);
    if !grid.rows.is_empty() {
        parts.push(grid.to_markdown());
        parts.extend(grid.omission());
    }
    parts.extend(
        lists(comparison).map(|(heading, items)| {
            format!("**{heading}**\n\n{}", bullets(items, escape_markdown))
        }),
    );
    parts.join("\n\n") + "\n"
}

fn bullets(items: &[String], show: fn(&str) -> String) -> String {
    let mut lines: Vec<_> = items.iter().take(MAX_ROWS).map(|i| format!("- {}", show(i))).collect();
    if items.len() > MAX_ROWS {
        lines.push(format!("- and {} more", items.len() - MAX_ROWS));
    }
    lines.join("\n")
}
