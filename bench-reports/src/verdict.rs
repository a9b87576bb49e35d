//! The answer that a report opens with: is it fast, is it right, and did it get worse.

use crate::compare::{self, Comparison, Outcome};
use crate::run_file::{CheckStatus, Kind, Measurement, Run};
use crate::series::{self, Entry, Series};
use crate::{size, wording};

/// What some runs come to.
#[derive(Debug)]
pub struct Verdict<'a> {
    /// The benchmark that stands for the network's speed, and its share of the limit in percent.
    pub line_rate: Option<(Entry<'a>, f64)>,
    /// The parts that `pairs` named; `None` if it did not run.
    pub suspects: Option<usize>,
    /// The elements that came out wrong; `None` if nothing was verified.
    pub wrong: Option<u64>,
    /// The figures that are worse than in the run before; `None` if none could be judged.
    pub regressions: Option<usize>,
    /// Each failure and each regression, as a sentence.
    pub problems: Vec<String>,
    /// Whether a run failed, regressions aside.
    pub failed: bool,
}

impl<'a> Verdict<'a> {
    /// Judges `runs`, which `series` sorts.
    pub fn of(runs: &'a [Run], series: &[Series<'a>]) -> Self {
        let results = || Entry::all(runs).map(|entry| entry.result);
        let mut problems = Vec::new();
        for run in runs.iter().rev() {
            let label = if runs.len() > 1 { format!("{}: ", run.label) } else { String::new() };
            problems.extend(failures(run).iter().map(|text| format!("{label}{text}")));
        }

        let steps = series.iter().filter_map(|s| Some((s.previous()?, s.latest())));
        let options = compare::Options {
            threshold_pct: Some(compare::REAL_THRESHOLD_PCT),
            ..compare::Options::default()
        };
        let comparison = Comparison::of_pairs(steps.collect(), options);
        for benchmark in &comparison.benchmarks {
            let worse = || benchmark.changes.iter().filter(|c| c.outcome == Outcome::Regressed);
            if let Some(worst) = worse().max_by(|a, b| a.ratio.value.total_cmp(&b.ratio.value)) {
                problems.push(format!(
                    "Regression in {}: {} worse than in {}, by up to {:.1}% ({})",
                    wording::title(benchmark.new.result),
                    wording::count(worse().count(), "figure"),
                    benchmark.base.run.label,
                    100.0 * (worst.ratio.value - 1.0),
                    worst.subject,
                ));
            }
        }

        let is_verified = results().flat_map(|r| &r.points).any(|p| p.wrong.is_some());
        let shares = series.iter().map(Series::latest);
        Self {
            line_rate: shares
                .filter_map(|entry| Some((entry, limit_share_pct(entry.result)?)))
                .filter(|(entry, _)| entry.result.kind() != Kind::Latency)
                .min_by_key(|(entry, _)| match entry.result.name.as_str() {
                    "channel-bw" => 0,
                    "copy" => 2,
                    _ => 1,
                }),
            suspects: (results().filter(|result| result.kind() == Kind::Pairs))
                .map(|result| result.suspects.len())
                .reduce(|a, b| a + b),
            wrong: is_verified
                .then(|| results().map(Measurement::wrong).fold(0, u64::saturating_add)),
            regressions: (comparison.judged() > 0).then(|| comparison.count(Outcome::Regressed)),
            problems,
            failed: runs.iter().any(Run::failed),
        }
    }
}

/// A result's best bandwidth, or its median pair's.
pub fn best_rate(result: &Measurement) -> Option<f64> {
    let rates = result.points.iter().map(|point| point.rate_gb_per_s());
    rates.reduce(f64::max).or_else(|| series::pair_quantile(result, 0.5))
}

/// [`best_rate`] as a percentage of the hardware's limit.
pub fn limit_share_pct(result: &Measurement) -> Option<f64> {
    Some(100.0 * best_rate(result)? / result.limit_gb_per_s.filter(|&limit| limit > 0.0)?)
}

/// The hardware's limit, with its name if it has one.
pub fn limit(result: &Measurement) -> Option<String> {
    let rate = format!("{} GB/s", wording::figure(result.limit_gb_per_s?));
    Some(result.limit_name.as_ref().map_or(rate.clone(), |name| format!("{rate} ({name})")))
}

/// Every reason why [`Run::failed`] holds, the gravest first.
pub fn failures(run: &Run) -> Vec<String> {
    let mut failures = Vec::new();
    for result in &run.results {
        let mut wrong = result.points.iter().filter(|point| point.wrong > Some(0));
        if let Some(first) = wrong.next() {
            failures.push(format!(
                "Wrong results in {}: {}, first at {}",
                wording::title(result),
                wording::count(result.wrong(), "element"),
                size::format(first.bytes)
            ));
        }
    }
    for finding in &run.findings {
        let headline = finding.lines().next().unwrap_or_default();
        failures.push(format!("Finding: {headline}"));
    }
    for result in &run.results {
        let suspects = result.suspects.iter();
        failures.extend(suspects.map(|s| format!("Suspect {}: {}", s.part, s.reason)));
        let failed = result.pairs.iter().filter(|pair| pair.gb_per_s.is_none()).count();
        if failed > 0 && result.suspects.is_empty() {
            failures.push(format!(
                "{} failed, and no one part explains it",
                wording::count(failed, "pair")
            ));
        }
        let errors = result.error.iter();
        failures.extend(errors.map(|error| format!("{} failed: {error}", wording::title(result))));
    }
    if run.partial {
        failures
            .push("Partial run: it stopped early, and shows what was measured until then".into());
    }
    failures.extend(run.errors.iter().cloned());
    let checks = run.checks.iter().filter(|check| check.status == CheckStatus::Fail);
    failures.extend(checks.map(|check| format!("Failed check, {}: {}", check.name, check.detail)));

    for result in &run.results {
        let shortfalls = run.shortfalls(result);
        let worst = shortfalls.iter().copied().reduce(f64::min);
        if let (Some(worst), Some(expected)) = (worst, &run.expectation) {
            let point = result.points.iter().find(|p| p.predicted_share_pct() == Some(worst));
            failures.push(format!(
                "Slow {}: {} below {}% of the speed simulated for {}, down to {worst:.0}%{}",
                wording::title(result),
                wording::count(shortfalls.len(), if point.is_some() { "point" } else { "pair" }),
                expected.min_share_pct,
                expected.cluster,
                point.map_or(String::new(), |p| format!(" at {}", size::format(p.bytes)))
            ));
        }
    }
    failures
}
