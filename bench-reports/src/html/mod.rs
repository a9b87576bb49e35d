//! Runs as one HTML page that works offline.
//!
//! The page is complete without its script, which only quickens the hover and unfolds the tables for
//! printing. Users' text is escaped by maud, or in a drawing by plotters; nothing else writes markup.

mod axis;
mod benchmarks;
mod canvas;
mod comparison;
mod curves;
mod heat_map;
mod parts;
mod plot;
mod summary;
mod topology;

pub use comparison::comparison_page;
use maud::{Markup, html};

use self::parts::Section;
use crate::run_file::Run;
use crate::series::Series;
use crate::table::grids;
use crate::wording;

/// The most findings, topologies and lists of checks that a page shows.
const MAX_OF_A_KIND: usize = 16;

/// The report of `runs`, which are oldest first.
///
/// ```
/// let run = gdrkit_bench::run_file::Run::default();
/// assert!(gdrkit_bench::html::page(&[run]).starts_with("<!DOCTYPE html>"));
/// ```
pub fn page(runs: &[Run]) -> String {
    let series = Series::of(runs);
    let has_many_runs = runs.len() > 1;
    let section = |title: &str, body: Markup| Section { title: title.to_owned(), body };
    let whose =
        |run: &Run| html! { @if has_many_runs { h3 { (run.label) " " (parts::badge(run)) } } };
    let newest = || runs.iter().rev();

    let mut topologies: Vec<(&Run, _)> = Vec::new();
    for (run, topology) in newest().filter_map(|run| Some((run, run.topology.as_ref()?))) {
        if topologies.len() < MAX_OF_A_KIND && topologies.iter().all(|seen| seen.1 != topology) {
            topologies.push((run, topology));
        }
    }
    let mut checked: Vec<&Run> = newest().filter(|run| !run.checks.is_empty()).collect();
    checked.sort_by_key(|run| !run.failed());
    let mut sections = vec![
        section("Overview", summary::overview(&series, has_many_runs)),
        section(
            "Findings",
            html! {
                @for finding in newest().flat_map(|run| &run.findings).take(MAX_OF_A_KIND) { pre { (finding) } }
            },
        ),
        section(
            "Checks",
            html! {
                @for run in checked.iter().take(MAX_OF_A_KIND) {
                    (whose(run)) (parts::table(&grids::checks(&run.checks)))
                }
                @if checked.len() > MAX_OF_A_KIND {
                    p.note { "The checks of " (checked.len() - MAX_OF_A_KIND) " more runs are in their run files. The verdict lists every failure." }
                }
            },
        ),
    ];
    sections.extend(benchmarks::sections(&series, has_many_runs));
    sections.extend([
        section("Topology", html! {
            @for (run, topology) in topologies { (whose(run)) (topology::render(topology)) }
        }),
        section("Machine and command", html! {
            @for run in runs {
                @if has_many_runs {
                    (parts::folded(&format!("{}, {}", run.label, wording::origin(run)), runs.len() <= 3, provenance(run)))
                } @else {
                    (provenance(run))
                }
            }
        }),
    ]);
    sections.retain(|section| !section.body.0.is_empty());
    parts::document("gdrkit report", subtitle(runs), summary::verdict(runs, &series), &sections)
}

fn subtitle(runs: &[Run]) -> Markup {
    let [run] = runs else {
        return html! {
            @for simulated in [false, true] {
                @if let Some(run) = runs.iter().find(|run| run.simulated == simulated) { (parts::badge(run)) " " }
            }
            (wording::count(runs.len(), "run"))
        };
    };
    let place = run.cluster.as_ref().or(run.machine.get("host")).unwrap_or(&run.label);
    html! {
        (parts::badge(run)) " " (place)
        @if let Some(started) = wording::started(run) { " · " (started) }
        @if run.partial { " " span.badge.partial { "partial" } }
    }
}

/// What it takes to repeat a run.
fn provenance(run: &Run) -> Markup {
    let elapsed = run.wall_clock.map(|clock| wording::time(1e6 * clock.elapsed_s));
    let facts = [
        ("figures", Some(wording::origin(run))),
        ("cluster", run.cluster.clone()),
        ("seed", run.seed.map(|seed| seed.to_string())),
        ("trace hash", run.trace_hash.clone()),
        ("started", wording::started(run)),
        ("took", elapsed),
        (
            "expected",
            run.expectation
                .as_ref()
                .map(|e| format!("{}% of simulated {}", e.min_share_pct, e.cluster)),
        ),
    ];
    html! {
        @if !run.command.is_empty() { pre.command { (run.command) } }
        dl {
            @for (name, value) in facts { @if let Some(value) = value { div { dt { (name) } dd { (value) } } } }
            @for (name, value) in &run.machine { div { dt { (name) } dd { (value) } } }
            @for (name, value) in &run.versions { div { dt { (name) " version" } dd { (value) } } }
        }
        @if !run.assumptions.is_empty() { h3 { "Assumed" } (parts::list(&run.assumptions)) }
    }
}
