//! Telling a change from noise.
//!
//! Times are compared as logarithms, by Welch's t interval, so that a change is a ratio and the two
//! sides may differ in noise.

use std::f64::consts::FRAC_PI_2;

/// With fewer samples than this, a real measurement is not judged.
pub const MIN_SAMPLES: usize = 5;

/// A sample this many times the median is a stall (another job, an interrupt), and is set aside.
const STALL_FACTOR: f64 = 1.5;

/// The value at `share` (0 to 1) of the way through the sorted values; NaN if there are none.
pub fn quantile(values: &[f64], share: f64) -> f64 {
    let Some(last) = values.len().checked_sub(1) else {
        return f64::NAN;
    };
    let index = (last as f64 * share).round() as usize;
    *values.to_vec().select_nth_unstable_by(index, f64::total_cmp).1
}

/// A quantity's logarithm, and how well it is known.
#[derive(Clone, Copy, Debug)]
pub struct Estimate {
    mean: f64,
    /// The variance of `mean`.
    variance: f64,
    /// Its degrees of freedom.
    freedom: f64,
}

impl Estimate {
    /// A value that has no noise.
    pub fn exact(value: f64) -> Self {
        Self { mean: value.ln(), variance: 0.0, freedom: f64::INFINITY }
    }

    /// The quantity itself: the geometric mean of the samples that count.
    pub fn value(self) -> f64 {
        self.mean.exp()
    }

    /// From samples above 0; `None` with fewer than [`MIN_SAMPLES`].
    pub fn from_samples(samples: &[f64]) -> Option<Self> {
        if samples.len() < MIN_SAMPLES {
            return None;
        }
        let stall = STALL_FACTOR * quantile(samples, 0.5);
        let mut kept: Vec<f64> = samples.iter().copied().filter(|&s| s <= stall).collect();
        // When more than a quarter stall, that is how the thing behaves.
        if 4 * kept.len() < 3 * samples.len() {
            kept = samples.to_vec();
        }
        kept.iter_mut().for_each(|sample| *sample = sample.ln());
        let count = kept.len() as f64;
        let mean = kept.iter().sum::<f64>() / count;
        let squares: f64 = kept.iter().map(|log| (log - mean).powi(2)).sum();
        Some(Self { mean, variance: squares / (count - 1.0) / count, freedom: count - 1.0 })
    }
}

/// One quantity over another, with a confidence interval.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ratio {
    /// The best estimate.
    pub value: f64,
    /// The interval's lower end.
    pub low: f64,
    /// Its upper end.
    pub high: f64,
}

/// Makes intervals that each miss the truth, on either side, with a given chance.
#[derive(Debug)]
pub struct Intervals {
    tail: f64,
    /// Student's critical values by degrees of freedom, worked out on first use.
    critical: [Option<f64>; Self::MAX_FREEDOM + 1],
}

impl Intervals {
    /// More degrees of freedom are taken as this many, which widens an interval by very little.
    const MAX_FREEDOM: usize = 200;

    /// `tail` is the chance that the truth lies above an interval, and also that it lies below.
    pub fn new(tail: f64) -> Self {
        Self { tail, critical: [None; Self::MAX_FREEDOM + 1] }
    }

    /// `new / base`.
    pub fn ratio(&mut self, base: Estimate, new: Estimate) -> Ratio {
        let variance = base.variance + new.variance;
        let margin = if variance > 0.0 {
            let parts = [base, new].map(|side| side.variance.powi(2) / side.freedom);
            let freedom = variance.powi(2) / (parts[0] + parts[1]);
            let freedom = (freedom as usize).clamp(1, Self::MAX_FREEDOM);
            let critical =
                self.critical[freedom].get_or_insert_with(|| student(self.tail, freedom));
            *critical * variance.sqrt()
        } else {
            0.0
        };
        let change = new.mean - base.mean;
        Ratio { value: change.exp(), low: (change - margin).exp(), high: (change + margin).exp() }
    }
}

/// The t that Student's distribution exceeds with chance `tail`.
fn student(tail: f64, freedom: usize) -> f64 {
    // With t = sqrt(freedom) tan(angle), the chance of |T| < t is a finite series in the angle
    // (Abramowitz and Stegun, 26.7.3 and 26.7.4), and bisection inverts it.
    let within = |angle: f64| {
        let (sin, cos) = angle.sin_cos();
        let is_odd = freedom % 2 == 1;
        let (mut term, mut sum) = (if is_odd { cos } else { 1.0 }, 0.0);
        for power in (freedom % 2..freedom - 1).step_by(2) {
            sum += term;
            term *= cos * cos * (power + 1) as f64 / (power + 2) as f64;
        }
        if is_odd { (angle + sin * sum) / FRAC_PI_2 } else { sin * sum }
    };
    let (mut low, mut high) = (0.0, FRAC_PI_2);
    for _ in 0..50 {
        let middle = (low + high) / 2.0;
        if within(middle) < 1.0 - 2.0 * tail {
            low = middle;
        } else {
            high = middle;
        }
    }
    (freedom as f64).sqrt() * high.tan()
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    #[rstest]
    #[case(0.025, 1, 12.706)]
    #[case(0.025, 2, 4.303)]
    #[case(0.005, 5, 4.032)]
    #[case(0.0005, 22, 3.792)]
    #[case(0.0005, 120, 3.373)]
    fn critical_values_match_the_tables(#[case] tail: f64, #[case] freedom: usize, #[case] t: f64) {
        assert!((super::student(tail, freedom) - t).abs() < 1e-3);
    }
}
