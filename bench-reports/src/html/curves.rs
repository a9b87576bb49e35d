//! The plots of benchmarks that sweep a size, of the allocator, and of trends.

use maud::{Markup, html};

use super::axis::Scale;
use super::parts;
use super::plot::{self, Curve, Plot};
use crate::run_file::{Allocator, Kind, Point, TimelineSample};
use crate::series::{Entry, Series};
use crate::table::grids;
use crate::{size, verdict, wording};

/// The most points of an allocator's timeline: about one for each pixel.
const MAX_TIMELINE: usize = 500;

/// Bandwidth and time against size, with a curve for each of `entries`, which is not empty.
pub fn sweep(entries: &[Entry], names: &[String]) -> Markup {
    let kind = entries[0].result.kind();
    let is_simulated = entries.iter().all(|entry| entry.run.simulated);
    // A figure at a point, if that point took the given time.
    let curves = |figure: fn(&Point, f64) -> f64| {
        let mut curves = Vec::new();
        for (style, (entry, name)) in entries.iter().zip(names).enumerate() {
            let at = |time: fn(&Point) -> Option<f64>| -> Vec<(f64, f64)> {
                let points = entry.result.points.iter();
                points.filter_map(|p| Some((p.bytes as f64, figure(p, time(p)?)))).collect()
            };
            let spread = entry.result.points.iter().filter_map(|point| {
                let (fast, slow) = point.min_us.zip(point.p99_us).or(point.sample_range_us())?;
                let (a, b) = (figure(point, fast), figure(point, slow));
                Some((point.bytes as f64, a.min(b), a.max(b)))
            });
            let mut band: Vec<_> = spread.collect();
            if band.iter().all(|&(_, low, high)| high <= 1.001 * low) {
                band.clear();
            }
            curves.push(Curve {
                name: name.clone(),
                style,
                is_dashed: false,
                points: at(|point| Some(point.time_us)),
                band,
            });
            let predicted = at(|point| point.predicted_time_us);
            if let Some(expected) = entry.run.expectation.as_ref().filter(|_| !predicted.is_empty())
            {
                curves.push(Curve {
                    name: format!("predicted: simulated {}", expected.cluster),
                    style,
                    is_dashed: true,
                    points: predicted,
                    band: Vec::new(),
                });
            }
        }
        curves
    };
    let rates = curves(|point, time_us| point.rate_gb_per_s() * point.time_us / time_us);
    let times = curves(|_, time_us| time_us);
    let mut limits: Vec<(f64, String)> = (entries.iter())
        .filter_map(|e| {
            Some((e.result.limit_gb_per_s?, format!("limit: {}", verdict::limit(e.result)?)))
        })
        .collect();
    limits.sort_by(|a, b| b.0.total_cmp(&a.0));
    limits.dedup_by_key(|limit| limit.0);

    let (rate_title, time_title, x_name) = match kind {
        Kind::Collective => ("Bus bandwidth", "Time of one operation", "buffer size"),
        Kind::Latency => ("Size over latency", "Latency", "message size"),
        _ => ("Bandwidth", "Time for each message", "message size"),
    };
    let place = |bytes: f64| size::format(bytes as u64);
    let plot = |title: &str, unit, y_scale, curves, limits| Plot {
        title: title.to_owned(),
        unit,
        is_simulated,
        x_name,
        x_scale: Scale::Bytes,
        y_scale,
        place: &place,
        curves,
        limits,
    };
    let mut plots = [
        plot(rate_title, "GB/s", Scale::Linear, &rates, limits),
        plot(time_title, "µs", Scale::Log, &times, Vec::new()),
    ];
    let band = if kind == Kind::Latency {
        plots.reverse();
        "fastest to 99th percentile"
    } else {
        "slowest to fastest sample"
    };
    html! {
        div.pair { @for plot in &plots { (plot.render()) } }
        (plot::legend(&rates, band))
    }
}

/// Live and reserved memory along the trace, beside the allocator's figures.
pub fn allocator(entry: Entry, allocator: &Allocator) -> Markup {
    let stride = allocator.timeline.len().div_ceil(MAX_TIMELINE).max(1);
    let (unit, unit_bytes) = match allocator.peak_reserved_bytes >> 30 {
        0..4 => ("MiB", f64::from(1 << 20)),
        _ => ("GiB", f64::from(1 << 30)),
    };
    // Each stretch shows its highest value, so that thinning never hides a peak.
    let curve = |name: &str, style, bytes: fn(&TimelineSample) -> u64| Curve {
        name: name.to_owned(),
        style,
        points: (allocator.timeline.chunks(stride))
            .map(|stretch| {
                let most = stretch.iter().map(bytes).max().unwrap_or_default();
                (stretch[0].event as f64, most as f64 / unit_bytes)
            })
            .collect(),
        ..Curve::default()
    };
    let curves = [
        curve("reserved from the device", 1, |sample| sample.reserved_bytes),
        curve("live: held by the trace", 0, |sample| sample.live_bytes),
    ];
    let timeline = Plot {
        title: "Memory along the trace".to_owned(),
        unit,
        is_simulated: entry.run.simulated,
        x_name: "allocations and releases",
        x_scale: Scale::Count,
        y_scale: Scale::Linear,
        place: &|event| format!("after event {event}"),
        curves: &curves,
        limits: Vec::new(),
    };
    html! {
        @if !allocator.timeline.is_empty() {
            div.pair { div { (timeline.render()) (plot::legend(&curves, "")) } }
        }
        (parts::table(&grids::allocator(allocator)))
    }
}

/// A series run by run; nothing if it ran once.
pub fn trend(series: &Series) -> Markup {
    let trends = series.trends();
    let latest = series.latest();
    let place =
        |position: f64| format!("{position}: {}", series.history[position as usize - 1].run.label);
    html! {
        @if !trends.is_empty() {
            h3 { "Trend over " (series.history.len()) " runs " small { (wording::title(latest.result)) } }
            div.pair.trend {
                @for trend in &trends {
                    @let values = (1..).zip(&trend.values);
                    @let points = values.filter_map(|(x, y)| Some((f64::from(x), (*y)?))).collect();
                    (Plot {
                        title: trend.name.clone(),
                        unit: trend.unit,
                        is_simulated: latest.run.simulated,
                        x_name: "run, oldest first",
                        x_scale: Scale::Count,
                        y_scale: Scale::Linear,
                        place: &place,
                        curves: &[Curve { points, ..Curve::default() }],
                        limits: Vec::new(),
                    }.render())
                }
            }
            (parts::folded("Table of the trend", false, parts::table(&grids::trend(series, &trends))))
        }
    }
}
