//! Telling a regression from noise.

use std::slice;

use gdrkit_bench::compare::{Comparison, Options, Outcome, Subject, text};
use gdrkit_bench::run_file::Run;
use rstest::rstest;

use crate::samples::{self, FORMAT_1, simulated};

fn compare<'a>(base: &'a Run, new: &'a Run) -> Comparison<'a> {
    Comparison::of_runs(slice::from_ref(base), slice::from_ref(new), Options::default())
}

fn outcomes(comparison: &Comparison) -> Vec<Outcome> {
    comparison.changes().map(|change| change.outcome).collect()
}

#[derive(Clone, Copy, Debug)]
struct Noise {
    samples: usize,
    deviation: f64,
    /// The chance that a sample is three times slower.
    stalls: f64,
}

const QUIET: Noise = Noise { samples: 12, deviation: 0.03, stalls: 0.0 };

impl Noise {
    /// A run of 200 points, of which `slow` takes 10% longer.
    fn run(self, random: &mut fastrand::Rng, slow: Option<usize>) -> Run {
        let mut sample = |time: f64| {
            let radius = (-2.0 * (1.0 - random.f64()).ln()).sqrt();
            let normal = radius * (std::f64::consts::TAU * random.f64()).cos();
            time * (1.0 + self.deviation * normal)
                * if random.f64() < self.stalls { 3.0 } else { 1.0 }
        };
        let times = (0..200).map(|point| if slow == Some(point) { 110.0 } else { 100.0 });
        samples::real(times.map(|time| (0..self.samples).map(|_| sample(time)).collect()).collect())
    }
}

/// `GDRKIT_TRIALS=10000` gives the figures in docs/reports.md.
fn trials() -> usize {
    std::env::var("GDRKIT_TRIALS").map_or(300, |trials| trials.parse().unwrap())
}

#[rstest]
#[case::quiet(QUIET)]
#[case::stalling(Noise { stalls: 0.05, ..QUIET })]
fn the_one_slower_point_of_200_is_named(#[case] noise: Noise) {
    let mut random = fastrand::Rng::with_seed(1);
    let is_named = |trial: &usize| {
        let slow = trial % 200;
        let (base, new) = (noise.run(&mut random, None), noise.run(&mut random, Some(slow)));
        let comparison = compare(&base, &new);
        let named = comparison.changes().filter(|change| change.outcome == Outcome::Regressed);
        named.map(|change| change.subject).eq([Subject::Time((slow as u64 + 1) << 10)])
    };
    let named = (0..trials()).filter(is_named).count();
    println!("{noise:?}: it, and no other, is named in {named} of {} trials", trials());
    let least_pct = if noise.stalls > 0.0 { 90 } else { 95 };
    assert!(100 * named >= least_pct * trials());
}

#[rstest]
#[case::quiet(QUIET)]
#[case::few_samples(Noise { samples: 5, ..QUIET })]
#[case::noisy(Noise { deviation: 0.1, ..QUIET })]
#[case::stalling(Noise { stalls: 0.05, ..QUIET })]
#[case::all_at_once(Noise { samples: 5, deviation: 0.1, stalls: 0.05 })]
fn an_unchanged_run_fails_at_most_once_in_100(#[case] noise: Noise) {
    let mut random = fastrand::Rng::with_seed(2);
    let fails =
        |_: &usize| compare(&noise.run(&mut random, None), &noise.run(&mut random, None)).failed();
    let failed = (0..trials()).filter(fails).count();
    println!("{noise:?}: {failed} of {} trials fail", trials());
    assert!(100 * failed <= trials());
}

#[test]
fn simulated_runs_are_compared_exactly() {
    let (base, new) = (simulated(&[10.0, 10.0, 10.0]), simulated(&[10.0, 10.000_001, 9.999_999]));
    assert_eq!(
        outcomes(&compare(&base, &new)),
        [Outcome::Unchanged, Outcome::Regressed, Outcome::Improved]
    );
    let lenient = Options { threshold_pct: Some(1.0), ..Options::default() };
    assert!(!Comparison::of_runs(&[base], &[new], lenient).failed());
}

#[rstest]
#[case(&[104.0, 104.1, 103.9, 104.0, 104.0], Outcome::Unchanged)]
#[case(&[108.0, 108.1, 107.9, 108.0, 108.0], Outcome::Regressed)]
#[case(&[90.0, 90.1, 89.9, 90.0, 90.0], Outcome::Improved)]
#[case(&[80.0, 140.0, 100.0, 125.0, 110.0], Outcome::Noisy)]
#[case(&[200.0, 200.0, 200.0, 200.0], Outcome::TooFewSamples)]
fn a_real_change_must_pass_the_threshold_and_the_noise(
    #[case] samples: &[f64],
    #[case] outcome: Outcome,
) {
    let base = samples::real(vec![vec![100.0, 100.1, 99.9, 100.0, 100.0]]);
    assert_eq!(outcomes(&compare(&base, &samples::real(vec![samples.to_vec()]))), [outcome]);
}

#[test]
fn what_one_side_lacks_is_listed() {
    let (mut base, new) = (simulated(&[1.0]), simulated(&[1.0, 2.0]));
    base.results.push(samples::pairs(5));
    let comparison = compare(&base, &new);
    assert_eq!(comparison.only_base, ["pairs [40 ranks]"]);
    assert_eq!(comparison.only_new, ["write-bw [2 ranks]: 2 KiB"]);
}

#[test]
fn falling_back_to_a_slower_lane_is_a_regression() {
    let (mut base, mut new) = (simulated(&[1.0]), simulated(&[2.0]));
    base.results[0].lane = Some("gdr".to_owned());
    new.results[0].lane = Some("tcp".to_owned());
    let comparison = compare(&base, &new);
    assert!(comparison.failed());
    assert!(text::terminal(&comparison).contains("tcp lane] (base: gdr lane)"));
}

#[test]
fn a_simulated_run_is_judged_by_its_bytes_and_pairs_but_not_by_cpu_time() {
    let base = Run { simulated: true, ..Run::from_json(FORMAT_1).unwrap() };
    let mut new = base.clone();
    let allocator = new.results[3].allocator.as_mut().unwrap();
    allocator.ns_per_pair *= 2.0;
    allocator.peak_reserved_bytes += 1;
    new.results[4].pairs[0].gb_per_s = Some(48.0);
    let comparison = compare(&base, &new);
    let worse = comparison.changes().filter(|change| change.outcome == Outcome::Regressed);
    let worse: Vec<_> = worse.map(|change| change.subject).collect();
    assert!(matches!(worse[..], [Subject::PeakReserved, Subject::Pair(..)]), "{worse:?}");
}

#[test]
fn names_stay_text_in_markdown() {
    let (mut base, mut new) = (simulated(&[1.0]), simulated(&[2.0]));
    for run in [&mut base, &mut new] {
        run.results[0].name = "a|b\n<img> [x](y) @all".to_owned();
    }
    let markdown = text::markdown(&compare(&base, &new));
    assert!(
        markdown.contains(r"| a\|b &lt;img&gt; \[x\](y) @&#8203;all \[2 ranks\] | 1 KiB |"),
        "{markdown}"
    );
}
