//! `gdrkit bench` and `gdrkit doctor` as programs.

#[path = "../common/mod.rs"]
mod common;

mod command_line;
mod doctor;
mod expect;
mod pairs;
mod processes;
mod verbs;

/// A description of a preset with faults, each given as the keys of one `[[fault]]`.
fn faulty(base: &str, faults: &[&str]) -> String {
    let faults = faults.iter().map(|keys| format!("[[fault]]\n{}\n", keys.replace(", ", "\n")));
    format!("format = 1\nbase = \"{base}\"\n{}", faults.collect::<String>())
}

#[track_caller]
fn assert_near(value: f64, expected: f64, tolerance_pct: f64) {
    let error_pct = 100.0 * (value / expected - 1.0).abs();
    assert!(error_pct <= tolerance_pct, "{value} is not within {tolerance_pct}% of {expected}");
}
