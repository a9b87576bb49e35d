//! A section for each benchmark: its plots, and the tables under them.

use std::collections::BTreeMap;

use maud::{Markup, html};

use super::canvas::PALETTE;
use super::parts::{self, Section};
use super::{curves, heat_map};
use crate::run_file::Kind;
use crate::series::{Entry, Series};
use crate::table::grids;
use crate::{verdict, wording};

/// How many series a page draws, over all its sections. The overview lists the rest.
const MAX_SERIES: usize = 120;

/// How many of those may be heat maps, each of which can take a megabyte.
const MAX_HEAT_MAPS: usize = 2;

/// How many runs before the newest get a curve. The trend has them all.
const MAX_EARLIER_RUNS: usize = 3;

/// The most rows of a table of points, and of pairs or counters.
const MAX_POINTS: usize = 200;
const MAX_PAIRS: usize = 64;

pub fn sections(series: &[Series], has_many_runs: bool) -> Vec<Section> {
    let mut families: Vec<Vec<&Series>> = Vec::new();
    let mut indices = BTreeMap::new();
    for series in series {
        let index = *indices.entry(&series.latest().result.name).or_insert(families.len());
        families.resize(families.len().max(index + 1), Vec::new());
        families[index].push(series);
    }
    let fair_share = match series.len() {
        0..=MAX_SERIES => MAX_SERIES,
        _ => (MAX_SERIES / families.len()).max(1),
    };
    let sections = families.into_iter().take(MAX_SERIES).map(|mut family| {
        let result = family[0].latest().result;
        let most = if result.kind() == Kind::Pairs { MAX_HEAT_MAPS } else { fair_share };
        let omitted = family.len().saturating_sub(most);
        if omitted > 0 {
            family.sort_by_key(|series| !series.latest().failed());
            family.truncate(most);
        }
        Section {
            title: result.name.clone(),
            body: html! {
                (section(&family, has_many_runs))
                @if omitted > 0 {
                    p.note { (omitted) " more variants are only in the overview. A report of fewer runs draws them." }
                }
            },
        }
    });
    sections.collect()
}

fn section(family: &[&Series], has_many_runs: bool) -> Markup {
    let mut entries: Vec<Entry> = family.iter().map(|series| series.latest()).collect();
    // Earlier runs of a sweep are drawn too, as long as there are colours left.
    for age in 1..=MAX_EARLIER_RUNS {
        let older = family.iter().filter_map(|series| series.history.iter().rev().nth(age));
        let room = PALETTE.len().saturating_sub(entries.len());
        entries.extend(older.filter(|entry| !entry.result.points.is_empty()).take(room));
    }
    let (shared, names) = names(&entries, has_many_runs);
    html! {
        p.lead { (shared) }
        @if entries.iter().any(|entry| wording::is_own_collective(entry.run, entry.result)) {
            p.note { (wording::NOT_NCCL) }
        }
        (sweeps(&entries, &names))
        @for (&entry, name) in entries.iter().zip(&names) { (details(entry, name, entries.len() == 1)) }
        @for series in family { (curves::trend(series)) }
    }
}

/// The plots of the entries that sweep a size.
fn sweeps(entries: &[Entry], names: &[String]) -> Markup {
    let limits = entries.iter().filter_map(|entry| entry.result.limit_gb_per_s);
    let limit = limits.reduce(f64::max).unwrap_or(f64::INFINITY);
    // A curve far above the limit is on another path, and would flatten those that it bounds.
    let is_bounded = |entry: &Entry| verdict::best_rate(entry.result) <= Some(2.0 * limit);
    let (bounded, others): (Vec<_>, Vec<_>) = (entries.iter().copied().zip(names.to_vec()))
        .filter(|(entry, _)| !entry.result.points.is_empty() && entry.result.kind() != Kind::Pairs)
        .partition(|(entry, _)| is_bounded(entry));
    html! {
        @for together in bounded.chunks(PALETTE.len()).chain(others.chunks(PALETTE.len())) {
            @let (entries, names): (Vec<Entry>, Vec<String>) = together.iter().cloned().unzip();
            (curves::sweep(&entries, &names))
        }
    }
}

/// What all entries have in common, and for each what sets it apart.
fn names(entries: &[Entry], has_many_runs: bool) -> (String, Vec<String>) {
    let phrases: Vec<Vec<String>> = (entries.iter())
        .map(|&Entry { run, result }| {
            let mut phrases = wording::conditions(result);
            phrases.push(wording::origin(run));
            phrases.extend(has_many_runs.then(|| run.label.clone()));
            phrases
        })
        .collect();
    let is_shared = |phrase: &&String| phrases.iter().all(|others| others.contains(phrase));
    let join = |phrases: Vec<&String>| phrases.into_iter().cloned().collect::<Vec<_>>().join(", ");
    let own = phrases.iter().zip(entries).map(|(own, entry)| {
        let name = join(own.iter().filter(|phrase| !is_shared(phrase)).collect());
        if name.is_empty() { wording::origin(entry.run) } else { name }
    });
    (join(phrases[0].iter().filter(is_shared).collect()), own.collect())
}

/// All of a result but its curve.
fn details(entry @ Entry { run, result }: Entry, name: &str, is_alone: bool) -> Markup {
    let prefix = if is_alone { String::new() } else { format!("{name}: ") };
    html! {
        @if !is_alone && result.points.is_empty() { h3 { (name) } }
        @if let Some(error) = &result.error { p.error { (prefix) "Failed: " (error) } }
        @if let Some(allocator) = &result.allocator { (curves::allocator(entry, allocator)) }
        (parts::table(&grids::suspects(result).truncated(MAX_POINTS)))
        @if !result.pairs.is_empty() {
            @for link in result.links() { (heat_map::render(result, link, run.simulated)) }
            p.note {
                "Each GPU has a cell for each pair that it is in. A slow part darkens all its \
                 cells; a healthy partner shows only one dark cell."
            }
            (parts::table(&grids::links(result)))
            (parts::folded("Table of pairs, slowest first", false, parts::table(&grids::pairs(result).truncated(MAX_PAIRS))))
        }
        @if !result.points.is_empty() {
            @let table = parts::table(&grids::points(run, result).truncated(MAX_POINTS));
            (parts::folded(&format!("{prefix}Table of figures"), is_alone || entry.failed(), table))
        }
        @if !result.counters.is_empty() {
            @let table = parts::table(&grids::counters(result).truncated(MAX_PAIRS));
            (parts::folded(&format!("{prefix}Port counters that rose"), true, table))
        }
        @for note in &result.notes { p.note { (prefix) (note) } }
    }
}
