//! Made-up runs.

use gdrkit_bench::run_file::{Endpoint, Link, Measurement, Pair, Point, Run};

/// A run file with every field of format 1, and HTML for its host names.
pub const FORMAT_1: &str = include_str!("data/format-1.json");
pub const WRITE_BW: &str = include_str!("data/write-bw.txt");
pub const ALL_REDUCE: &str = include_str!("data/all-reduce.txt");

/// A simulated run of one benchmark with the given times, at sizes of 1 KiB, 2 KiB and so on.
pub fn simulated(times_us: &[f64]) -> Run {
    let points = (1..).zip(times_us).map(|(kib, &time)| Point::new(kib << 10, time));
    Run {
        simulated: true,
        results: vec![Measurement { points: points.collect(), ..Measurement::new("write-bw", 2) }],
        ..Run::default()
    }
}

/// A real run likewise, with the given samples at each size.
pub fn real(samples: Vec<Vec<f64>>) -> Run {
    let mut run = simulated(&samples.iter().map(|samples| samples[0]).collect::<Vec<_>>());
    run.simulated = false;
    for (point, samples) in run.results[0].points.iter_mut().zip(samples) {
        point.samples_us = samples;
    }
    run
}

/// Ten benchmarks of 24 sizes on `ranks` ranks, with samples and predictions.
pub fn suite(label: usize, ranks: u32) -> Run {
    let point = |doubling: u32| {
        let time_us = (2.0 + f64::from(1 << doubling) / 49e3) * (1.0 + label as f64 / 1e3);
        Point {
            wrong: Some(0),
            iterations: Some(1200),
            samples_us: (0..12).map(|n| time_us * (0.97 + f64::from(n) / 200.0)).collect(),
            predicted_time_us: Some(0.97 * time_us),
            bottleneck: Some("NIC link of node-0000 mlx5_0".to_owned()),
            ..Point::new(1 << doubling, time_us)
        }
    };
    let result = |index| Measurement {
        points: (1..=24).map(point).collect(),
        limit_gb_per_s: Some(50.0),
        ..Measurement::new(format!("benchmark-{index}"), ranks)
    };
    Run {
        label: format!("run-{label}.json"),
        results: (0..10).map(result).collect(),
        ..Run::from_json(FORMAT_1).unwrap()
    }
}

/// `pairs` on nodes of 8 GPUs: every NVLink pair both ways, and each NIC with four partners.
pub fn pairs(nodes: usize) -> Measurement {
    let ranks = 8 * nodes;
    let mut result = Measurement::new("pairs", ranks as u32);
    for from in 0..ranks {
        result.endpoints.push(Endpoint {
            host: format!("gpu-node-{:04}", from / 8),
            gpu: Some(from as u32 % 8),
            nic: Some(format!("mlx5_{}", from % 8)),
            pci: Some(format!("0000:{:02x}:00.0", from % 8)),
        });
        let local = (from / 8 * 8..).take(8).filter(|&to| to != from).map(|to| (to, Link::NvLink));
        let remote = (1..=4).map(|step| ((from + 8 * step) % ranks, Link::Nic));
        result.pairs.extend(local.chain(remote).map(|(to, link)| Pair {
            from,
            to,
            link,
            gb_per_s: Some(if from == 9 || to == 9 { 24.0 } else { 49.0 }),
            ..Pair::default()
        }));
    }
    result
}

/// Settings for a property test that tries the same cases every time.
pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
