//! The phrases and number forms that the terminal, the page and Markdown share.

use std::time::{Duration, UNIX_EPOCH};

use crate::run_file::{Measurement, Run, Tool};

/// Said wherever gdrkit's own collectives are shown.
pub const NOT_NCCL: &str = "The collective figures are those of gdrkit's own algorithms, not \
                            NCCL's. Only the columns and their definitions are nccl-tests'.";

/// Where a run's figures come from: `simulated by gdrkit`, or `measured by perftest`.
pub fn origin(run: &Run) -> String {
    let how = if run.simulated { "simulated" } else { "measured" };
    format!("{how} by {}", run.tool)
}

/// Whether a result is a collective of ours, and so needs [`NOT_NCCL`].
pub fn is_own_collective(run: &Run, result: &Measurement) -> bool {
    run.tool == Tool::Gdrkit && result.points.iter().any(|p| p.busbw_gb_per_s.is_some())
}

/// What a result was measured with, a phrase for each fact.
pub fn conditions(result: &Measurement) -> Vec<String> {
    let mut phrases = Vec::new();
    if result.ranks > 1 {
        let nodes = result.nodes.map(|nodes| format!(" on {}", count(nodes, "node")));
        phrases.push(count(result.ranks, "rank") + &nodes.unwrap_or_default());
    }
    phrases.extend(result.memory.iter().map(|memory| match memory.as_str() {
        "gpu" => "GPU memory".to_owned(),
        other => format!("{other} memory"),
    }));
    phrases.extend(result.lane.iter().map(|lane| format!("{lane} lane")));
    phrases.extend(result.settings.iter().map(|(key, value)| {
        match (key.as_str(), value.as_str()) {
            (_, "true") => key.clone(),
            ("type" | "op" | "direction" | "connection" | "algorithm", _) => value.clone(),
            _ => format!("{key} {value}"),
        }
    }));
    phrases.extend(result.place.clone());
    phrases
}

/// A result's name and conditions: `all-reduce [16 ranks on 2 nodes, sum, float]`.
pub fn title(result: &Measurement) -> String {
    match conditions(result).join(", ") {
        conditions if conditions.is_empty() => result.name.clone(),
        conditions => format!("{} [{conditions}]", result.name),
    }
}

/// When a run started, as `2027-01-02 19:30 UTC`.
pub fn started(run: &Run) -> Option<String> {
    // The formatter ends with the year 9999.
    let seconds = Some(run.wall_clock?.started_unix_s).filter(|s| (0.0..2e11).contains(s))?;
    let time = humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs_f64(seconds));
    Some(format!("{} UTC", time.to_string()[..16].replace('T', " ")))
}

/// `1 rank`, `2 ranks`.
pub fn count(number: impl ToString, noun: &str) -> String {
    let number = number.to_string();
    format!("{number} {noun}{}", if number == "1" { "" } else { "s" })
}

/// A figure with at least three significant digits, and no exponent.
pub fn figure(value: f64) -> String {
    let decimals = if value == 0.0 { 0.0 } else { 2.0 - value.abs().log10().floor() };
    format!("{value:.*}", decimals.clamp(0.0, 6.0) as usize)
}

/// A time in the unit that suits it.
pub fn time(us: f64) -> String {
    match us {
        1e6.. => format!("{} s", figure(us / 1e6)),
        1e3.. => format!("{} ms", figure(us / 1e3)),
        _ => format!("{} µs", figure(us)),
    }
}

/// A ratio as a signed percentage: 1.1 is `+10.0%`. A change too small for that still shows.
pub fn change(ratio: f64) -> String {
    match 100.0 * (ratio - 1.0) {
        pct if pct.abs() < 1e-7 => "0%".to_owned(),
        pct if pct.abs() < 0.05 => format!("{pct:+.*}%", -pct.abs().log10().floor() as usize),
        pct => format!("{pct:+.1}%"),
    }
}
