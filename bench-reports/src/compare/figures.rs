//! The figures of a result that a comparison looks at.

use std::collections::BTreeMap;
use std::fmt;

use crate::run_file::{Endpoint, Link};
use crate::series::Entry;
use crate::{size, wording};

/// One figure of a benchmark.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject<'a> {
    /// The time at a size, in microseconds.
    Time(u64),
    /// The allocator's CPU time for an allocation and its release, in nanoseconds.
    AllocatorTime,
    /// The allocator's peak, in bytes.
    PeakReserved,
    /// Its peak in the second half of the trace, in bytes.
    SteadyReserved,
    /// The bandwidth of a pair, in GB/s.
    Pair(Link, &'a Endpoint, &'a Endpoint),
}

impl Subject<'_> {
    /// A value of this figure, with its unit.
    pub fn show(self, value: f64) -> String {
        match self {
            Self::Time(_) => wording::time(value),
            Self::AllocatorTime => format!("{} ns", wording::figure(value)),
            Self::PeakReserved | Self::SteadyReserved => size::format(value.round() as u64),
            Self::Pair(..) => format!("{} GB/s", wording::figure(value)),
        }
    }

    pub(super) fn higher_is_better(self) -> bool {
        matches!(self, Self::Pair(..))
    }
}

impl fmt::Display for Subject<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Time(bytes) => f.write_str(&size::format(*bytes)),
            Self::AllocatorTime => f.write_str("time of a pair"),
            Self::PeakReserved => f.write_str("peak reserved"),
            Self::SteadyReserved => f.write_str("steady reserved"),
            Self::Pair(link, from, to) => write!(f, "{link} from {from} to {to}"),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Figure<'a> {
    pub subject: Subject<'a>,
    pub value: f64,
    pub noise: Noise<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Noise<'a> {
    None,
    Samples(&'a [f64]),
    /// The figure depends on the machine that ran the simulator.
    Unrelated,
}

impl Figure<'_> {
    pub fn is_sampled(&self) -> bool {
        matches!(self.noise, Noise::Samples(samples) if !samples.is_empty())
    }
}

pub fn of<'a>(Entry { run, result }: Entry<'a>) -> BTreeMap<Subject<'a>, Figure<'a>> {
    let timed = |samples: &'a [f64], simulated| {
        if run.simulated { simulated } else { Noise::Samples(samples) }
    };
    let mut figures = Vec::new();
    for point in &result.points {
        let noise = timed(&point.samples_us, Noise::None);
        figures.push((Subject::Time(point.bytes), point.time_us, noise));
    }
    if let Some(allocator) = &result.allocator {
        let noise = timed(&allocator.samples_ns, Noise::Unrelated);
        figures.extend([
            (Subject::AllocatorTime, allocator.ns_per_pair, noise),
            (Subject::PeakReserved, allocator.peak_reserved_bytes as f64, Noise::None),
            (Subject::SteadyReserved, allocator.steady_reserved_bytes as f64, Noise::None),
        ]);
    }
    for pair in &result.pairs {
        let (from, to) = result.ends(pair);
        let subject = Subject::Pair(pair.link, from, to);
        figures.extend(pair.gb_per_s.map(|rate| (subject, rate, timed(&[], Noise::None))));
    }
    (figures.into_iter().filter(|&(_, value, _)| value > 0.0))
        .map(|(subject, value, noise)| (subject, Figure { subject, value, noise }))
        .collect()
}
