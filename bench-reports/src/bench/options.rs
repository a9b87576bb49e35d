//! What the flags of `gdrkit bench` ask of the benchmarks.

use std::sync::Arc;
use std::time::Duration;

use gdrkit::nic::NicSettings;

use super::What;
use crate::trace::Trace;

/// Where the buffers are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
#[allow(missing_docs)]
pub enum Memory {
    Gpu,
    Host,
}

impl Memory {
    /// The lane of a benchmark that posts to a NIC itself.
    pub(super) fn raw_lane(self) -> &'static str {
        match self {
            Self::Gpu => "gdr",
            Self::Host => "rdma",
        }
    }
}

/// The sizes to measure at.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Sizes {
    /// From `min` to `max`, each the benchmark's own if it is `None`.
    #[allow(missing_docs)]
    Sweep { min: Option<u64>, max: Option<u64>, factor: u64 },
    /// Exactly these, in rising order.
    List(Vec<u64>),
}

impl Sizes {
    pub(super) fn of(&self, what: What) -> Vec<u64> {
        let (min, max, factor) = match self {
            Self::List(sizes) => return sizes.clone(),
            &Self::Sweep { min, max, factor } => (min, max, factor),
        };
        let (usual_min, usual_max) = what.default_bytes();
        let first = min.unwrap_or(usual_min.min(max.unwrap_or(u64::MAX)));
        let last = max.unwrap_or(usual_max.max(first));
        let next =
            |&size: &u64| size.checked_mul(factor).filter(|&next| next > size && next <= last);
        std::iter::successors(Some(first), next).collect()
    }
}

/// The choices that reach the benchmarks. `None` leaves the choice to the benchmark.
#[derive(Clone, Debug)]
pub struct Options {
    /// `-b`, `-e` and `-f`.
    pub sizes: Sizes,
    /// `-n`: timed operations at each size.
    pub iterations: Option<u64>,
    /// `-w`: untimed operations before them.
    pub warmup: Option<u64>,
    /// `-d`.
    pub data_type: Option<String>,
    /// `-o`.
    pub op: Option<String>,
    /// `--root`.
    pub root: Option<usize>,
    /// `-z`.
    pub blocking: bool,
    /// `--algorithm`.
    pub algorithm: Option<String>,
    /// `--memory`.
    pub memory: Option<Memory>,
    /// `--lane`.
    pub lane: Option<String>,
    /// `--rails`: the most NICs that one channel uses.
    pub rails: Option<usize>,
    /// `--pages`.
    pub pages: bool,
    /// `--baseline`.
    pub baseline: bool,
    /// `--trace`.
    pub trace: Option<Arc<Trace>>,
    /// `--qps`.
    pub qps: Option<u32>,
    /// `--depth`: requests in flight on each queue pair.
    pub depth: Option<u32>,
    /// `--inline`: the longest message that a raw benchmark posts inline.
    pub inline_bytes: Option<u32>,
    /// `--bidirectional`.
    pub bidirectional: bool,
    /// `--iface`.
    pub interface: Option<String>,
    /// `--nic`: the NIC of each local rank, repeated as needed.
    pub nics: Vec<String>,
    /// `--gpu`: the GPU of each local rank, repeated as needed.
    pub gpus: Vec<usize>,
    /// `--gid-index` and `--mtu`.
    pub nic_settings: NicSettings,
    /// `--timeout`: how long any one wait may take.
    pub timeout: Duration,
}

impl Options {
    /// Those of the flags that concern only some benchmarks which were given.
    pub(super) fn given_flags(&self) -> impl Iterator<Item = &'static str> {
        let flags = [
            ("-d", self.data_type.is_some()),
            ("-o", self.op.is_some()),
            ("--root", self.root.is_some()),
            ("--blocking", self.blocking),
            ("--algorithm", self.algorithm.is_some()),
            ("--lane", self.lane.is_some()),
            ("--rails", self.rails.is_some()),
            ("--pages", self.pages),
            ("--baseline", self.baseline),
            ("--trace", self.trace.is_some()),
            ("--qps", self.qps.is_some()),
            ("--depth", self.depth.is_some()),
            ("--inline", self.inline_bytes.is_some()),
            ("--bidirectional", self.bidirectional),
        ];
        flags.into_iter().filter_map(|(flag, given)| given.then_some(flag))
    }
}

impl Default for Options {
    fn default() -> Self {
        Self {
            sizes: Sizes::Sweep { min: None, max: None, factor: 2 },
            iterations: None,
            warmup: None,
            data_type: None,
            op: None,
            root: None,
            blocking: false,
            algorithm: None,
            memory: None,
            lane: None,
            rails: None,
            pages: false,
            baseline: false,
            trace: None,
            qps: None,
            depth: None,
            inline_bytes: None,
            bidirectional: false,
            interface: None,
            nics: Vec::new(),
            gpus: Vec::new(),
            nic_settings: NicSettings::default(),
            timeout: Duration::from_secs(120),
        }
    }
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;

    #[rstest]
    #[case(Some(3), Some(100), 4, &[3, 12, 48])]
    #[case(Some(4 << 20), None, 2, &[4 << 20, 8 << 20])]
    #[case(Some(1 << 30), None, 2, &[1 << 30])]
    #[case(None, Some(1), 2, &[1])]
    #[case(Some(1 << 63), Some(u64::MAX), 2, &[1 << 63])]
    fn a_sweep_keeps_to_the_ends_that_are_given(
        #[case] min: Option<u64>,
        #[case] max: Option<u64>,
        #[case] factor: u64,
        #[case] sizes: &[u64],
    ) {
        assert_eq!(Sizes::Sweep { min, max, factor }.of(What::WriteBw), sizes);
    }
}
