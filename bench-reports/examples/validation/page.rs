//! The page's text and tables.

use gdrkit_bench::calibration::{Error, percent};
use gdrkit_bench::run_file::{Kind, Point};
use gdrkit_bench::table::{Grid, escape_markdown};
use gdrkit_bench::{size, wording};

use crate::sources::{VARIANTS, sources};
use crate::{MIDDLE_SIZES, MOST_CURVE_ERROR, MOST_MEDIAN_ERROR, Row};

pub fn page(rows: &[Row], overall: Error, left_out: &[String]) -> String {
    let left_out: Vec<String> =
        (left_out.iter()).map(|why| format!("- {}.", escape_markdown(why))).collect();
    let variants = Grid::of(&VARIANTS)
        .text("Description", |hardware| Some(hardware.name.into()))
        .text("Preset", |hardware| Some(hardware.preset.into()))
        .text("But with", |hardware| Some(hardware.difference.into()));
    let sources = sources();
    let origins = Grid::of(&sources)
        .text("File", |source| Some(source.file.into()))
        .text("From", |source| Some(source.origin.into()));
    format!(
        include_str!("page.md"),
        count = rows.len(),
        median = percent(overall.median),
        worst = percent(overall.worst),
        most_median = percent(MOST_MEDIAN_ERROR),
        most_worst = percent(MOST_CURVE_ERROR),
        small = size::format(MIDDLE_SIZES.0),
        large = size::format(MIDDLE_SIZES.1),
        curves = curves(rows).to_markdown(),
        left_out = left_out.join("\n"),
        variants = variants.build().to_markdown(),
        origins = origins.build().to_markdown(),
    )
}

fn curves(rows: &[Row]) -> Grid {
    let largest = |row: &Row, time_us: fn(&Point) -> Option<f64>| {
        let point = row.predicted.last()?;
        let time_us = time_us(point)?;
        Some(match row.curve.result().kind() {
            Kind::Latency => wording::time(time_us),
            _ => {
                format!("{} GB/s", wording::figure(point.rate_gb_per_s() * point.time_us / time_us))
            }
        })
    };
    Grid::of(rows)
        .text("File", |row| Some(row.curve.label().into()))
        .text("Curve", |row| Some(row.curve.name()))
        .text("Description", |row| Some(row.hardware.into()))
        .number("Post, ns", |row| row.post_ns.map(|ns| format!("{ns:.0}")))
        .text("Sizes", |row| Some(row.curve.sizes()))
        .number("Measured", |row| largest(row, |point| Some(point.time_us)))
        .number("Simulated", |row| largest(row, |point| point.predicted_time_us))
        .number("Median error", |row| Some(percent(row.error.median)))
        .number("Worst point", |row| Some(percent(row.error.worst)))
        .build()
}
