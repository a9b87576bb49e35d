//! An axis: where a value lies on it, and which values get a label.

use std::ops::Range;

use plotters::coord::ranged1d::{KeyPointHint, NoDefaultFormatting, Ranged, ValueFormatter};

use crate::size;

#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    /// Linear, and including 0.
    Linear,
    /// Linear, for whole numbers such as a run's position.
    Count,
    /// Logarithmic, with labels at powers of 10.
    Log,
    /// Logarithmic, with labels at powers of 2.
    Bytes,
}

impl Scale {
    /// Whether `value` can be drawn. The bounds keep a damaged file from making endless labels.
    pub fn holds(self, value: f64) -> bool {
        match self {
            Self::Linear | Self::Count => value.abs() < 1e20,
            Self::Log | Self::Bytes => (1e-9..1e20).contains(&value),
        }
    }
}

#[derive(Clone)]
pub struct Axis {
    scale: Scale,
    low: f64,
    high: f64,
    ticks: Vec<f64>,
}

impl Axis {
    /// An axis that takes in those of `values` that its scale holds.
    pub fn around(scale: Scale, values: impl Iterator<Item = f64>) -> Self {
        let extremes = values.filter(|&value| scale.holds(value)).map(|value| (value, value));
        let (min, max) = extremes.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap_or((1.0, 1.0));
        let (low, high, ticks) = match scale {
            Scale::Linear => {
                let (min, max) = (min.min(0.0), max.max(0.0));
                let span = Some(max - min).filter(|&span| span > 1e-9).unwrap_or(1.0);
                let low = if min < 0.0 { min - 0.1 * span } else { 0.0 };
                let high = min + 1.12 * span;
                (low, high, multiples(round_step(span / 6.0), low, high))
            }
            Scale::Count => {
                let margin = if max > min { 0.02 * (max - min) } else { 1.0 };
                let step = round_step((max - min) / 6.0).max(1.0);
                (min - margin, max + margin, multiples(step, min, max))
            }
            Scale::Log => {
                let (low, high) = (min / 1.5, max * 1.5);
                let decades = (high / low).log10();
                let digits: &[f64] = if decades < 3.0 { &[1.0, 2.0, 5.0] } else { &[1.0] };
                let powers = multiples((decades / 7.0).ceil(), low.log10().floor(), high.log10());
                let ticks =
                    powers.iter().flat_map(|&p| digits.iter().map(move |d| d * 10f64.powf(p)));
                (low, high, ticks.filter(|tick| (low..high).contains(tick)).collect())
            }
            Scale::Bytes => {
                let doublings = (max / min).log2();
                let margin = (0.03 * doublings).max(0.3).exp2();
                let step = [1.0, 2.0, 5.0].into_iter().find(|step| doublings <= 6.6 * step);
                let powers = multiples(step.unwrap_or(10.0), min.log2(), max.log2());
                let mut ticks: Vec<f64> = powers.into_iter().map(f64::exp2).collect();
                if ticks.is_empty() {
                    ticks = vec![min, max];
                }
                (min / margin, max * margin, ticks)
            }
        };
        Self { scale, low, high, ticks }
    }
}

/// The smallest of 1, 2 and 5 times a power of 10 that is at least `step`.
fn round_step(step: f64) -> f64 {
    let power = 10f64.powf(step.max(1e-12).log10().floor());
    let mut steps = [1.0, 2.0, 5.0].into_iter().map(|digit| digit * power);
    steps.find(|&round| round >= step).unwrap_or(10.0 * power)
}

fn multiples(step: f64, low: f64, high: f64) -> Vec<f64> {
    let indices = (low / step).ceil() as i64..=(high / step).floor() as i64;
    indices.take(20).map(|index| index as f64 * step).collect()
}

impl Ranged for Axis {
    type FormatOption = NoDefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, (start, end): (i32, i32)) -> i32 {
        let share = match self.scale {
            Scale::Linear | Scale::Count => (value - self.low) / (self.high - self.low),
            Scale::Log | Scale::Bytes => (value / self.low).ln() / (self.high / self.low).ln(),
        };
        start + (share.clamp(0.0, 1.0) * f64::from(end - start)).round() as i32
    }

    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        if hint.weight().allow_light_points() { Vec::new() } else { self.ticks.clone() }
    }

    fn range(&self) -> Range<f64> {
        self.low..self.high
    }
}

impl ValueFormatter<f64> for Axis {
    fn format_ext(&self, &value: &f64) -> String {
        let short = |value: f64| ((value * 1e6).round() / 1e6).to_string();
        match value {
            _ if self.scale == Scale::Bytes => size::format(value as u64),
            1e6.. => short(value / 1e6) + "M",
            1e4.. => short(value / 1e3) + "k",
            _ => short(value),
        }
    }
}
