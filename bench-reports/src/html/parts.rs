//! The frame of a page, and the pieces that its sections are made of.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::run_file::Run;
use crate::table::Grid;

/// The page may load nothing, wherever it is opened.
const POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:";

/// A list longer than this is folded after its start.
const OPEN_ITEMS: usize = 12;

/// The most items of a list.
const MAX_ITEMS: usize = 500;

/// A cell with more characters than this may wrap.
const LONG_CELL: usize = 32;

/// A table with more rows than this scrolls within its frame. A sweep from 1 byte to 16 GiB fits.
const TALL_ROWS: usize = 36;

#[derive(Clone, Copy, PartialEq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Mood {
    Good,
    Bad,
    Plain,
}

/// A section of a page, which the links at the top lead to.
pub struct Section {
    pub title: String,
    pub body: Markup,
}

/// A whole page: `verdict` first, then links to the sections, then those.
pub fn document(title: &str, subtitle: Markup, verdict: Markup, sections: &[Section]) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                link rel="icon" href="data:,";
                title { (title) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                header { h1 { (title) } p { (subtitle) } }
                main {
                    (verdict)
                    nav {
                        @for (index, section) in sections.iter().enumerate() {
                            a href={ "#s" (index) } { (section.title) }
                        }
                    }
                    @for (index, section) in sections.iter().enumerate() {
                        section id={ "s" (index) } { h2 { (section.title) } (section.body) }
                    }
                }
                footer { "Made by gdrkit " (env!("CARGO_PKG_VERSION")) ". GB/s is 10⁹ bytes a second; KiB, MiB and GiB are powers of 1024." }
                div #tip hidden {}
                script { (PreEscaped(include_str!("page.js"))) }
            }
        }
    };
    page.into_string()
}

/// The panel that a page opens with.
pub fn verdict(mood: Mood, headline: &str, body: Markup) -> Markup {
    let mark = match mood {
        Mood::Good => "✓",
        Mood::Bad => "✕",
        Mood::Plain => "?",
    };
    html! {
        section #verdict class=(mood) { h2 { span.mark aria-hidden="true" { (mark) } (headline) } (body) }
    }
}

/// One answer of the verdict.
pub fn tile(name: &str, mood: Mood, value: &str, remark: &str) -> Markup {
    html! { div class={ "tile " (mood) } { span { (name) } b { (value) } small { (remark) } } }
}

/// Whether a run is simulated or real.
pub fn badge(run: &Run) -> Markup {
    html! {
        @if run.simulated { span.badge.simulated { "simulated" } } @else { span.badge { "real hardware" } }
    }
}

/// A table that scrolls sideways where it must; nothing if it has no rows.
pub fn table(grid: &Grid) -> Markup {
    html! {
        @if !grid.rows.is_empty() {
            div.scroll.tall[grid.rows.len() > TALL_ROWS] { table {
                thead { tr { @for column in &grid.columns { th class=[(!column.is_number).then_some("t")] { (column.heading) } } } }
                tbody {
                    @for row in &grid.rows {
                        tr class=[row.is_flagged.then_some("bad")] {
                            @for (cell, column) in row.cells.iter().zip(&grid.columns) {
                                @let class = if cell.len() > LONG_CELL { "t long" } else { "t" };
                                td class=[(!column.is_number).then_some(class)] { (cell) }
                            }
                        }
                    }
                }
            } }
            @if let Some(omission) = grid.omission() { p.note { (omission) } }
        }
    }
}

/// Something that opens on a click, and for printing.
pub fn folded(summary: &str, is_open: bool, body: Markup) -> Markup {
    html! { details open[is_open] { summary { (summary) } (body) } }
}

/// A list, folded after its start if it is long.
pub fn list(items: &[String]) -> Markup {
    let (start, rest) = items.split_at(items.len().min(OPEN_ITEMS));
    let bullets = |items: &[String]| {
        html! {
            ul.items {
                @for item in items.iter().take(MAX_ITEMS) { li { (item) } }
                @if items.len() > MAX_ITEMS { li { "and " (items.len() - MAX_ITEMS) " more" } }
            }
        }
    };
    html! {
        @if !start.is_empty() { (bullets(start)) }
        @if !rest.is_empty() { (folded(&format!("{} more", rest.len()), false, bullets(rest))) }
    }
}
