//! Runs as one HTML page that works offline.

use crate::run_file::Run;
use crate::table;

/// The report of `runs`.
pub fn page(runs: &[Run]) -> String {
    maud::html! { (maud::DOCTYPE) @for run in runs { pre { (table::run(run)) } } }.into_string()
}
