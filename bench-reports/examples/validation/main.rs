//! Makes `docs/validation.md`: the simulator against published measurements.
//!
//! `cargo run --release --example validation -- FOLDER docs/validation.md`
//!
//! It exits 1 if the errors are past the limits that the page states.

mod page;
mod sources;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use gdrkit_bench::calibration::{self, Curve, Error, POSTING_COST};
use gdrkit_bench::run_file::{Measurement, Point, Run};
use gdrkit_bench::{import, output};
use gdrkit_sim::Cluster;

use sources::{Hardware, Treatment, sources};

const MOST_MEDIAN_ERROR: f64 = 0.05;
const MOST_CURVE_ERROR: f64 = 0.10;
/// Up to the first the message rate sets the time, and from the second the link does.
const MIDDLE_SIZES: (u64, u64) = (2 << 10, 1 << 20);

#[derive(Parser)]
struct Args {
    /// The folder of measurements
    folder: PathBuf,
    /// The page to write; `-` is standard output
    page: PathBuf,
}

/// A curve beside its prediction.
struct Row {
    curve: Curve,
    hardware: &'static str,
    /// The posting cost of the measured host, if the curve shows one.
    post_ns: Option<f64>,
    predicted: Vec<Point>,
    error: Error,
}

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    output::check_writable(&args.page)?;
    let (mut rows, mut left_out) = (Vec::new(), Vec::new());
    for source in sources() {
        let hardware = match source.treatment {
            Treatment::Whole(hardware) | Treatment::RateAndPlateau(hardware) => hardware,
            Treatment::LeftOut(why) => {
                left_out.push(format!("{}: {why}", source.file));
                continue;
            }
        };
        let cluster = describe(hardware)?;
        for mut curve in Curve::all_of(read(&args.folder.join(source.file))?) {
            let name = format!("{} of {}", curve.name(), source.file);
            if let Treatment::RateAndPlateau(_) = source.treatment {
                let is_kept = |bytes| bytes <= MIDDLE_SIZES.0 || bytes >= MIDDLE_SIZES.1;
                curve.result_mut().points.retain(|point| is_kept(point.bytes));
            }
            if let Err(why) = curve.check_usable(&cluster) {
                left_out.push(format!("{name}: {why}"));
                continue;
            }
            let row = compare(curve, hardware.name, &cluster).context(name.clone())?;
            output::note(format_args!("{:>6}  {name}", calibration::percent(row.error.median)));
            rows.push(row);
        }
    }
    let overall = Error::over_curves(&rows.iter().map(|row| row.error).collect::<Vec<_>>());
    output::write(&args.page, &page::page(&rows, overall, &left_out))?;
    let holds = overall.median <= MOST_MEDIAN_ERROR && overall.worst <= MOST_CURVE_ERROR;
    Ok(ExitCode::from(u8::from(!holds)))
}

fn describe(hardware: &Hardware) -> Result<Cluster> {
    let text = format!("format = 1\nbase = \"{}\"\n{}", hardware.preset, hardware.lines);
    Ok(Cluster::parse(hardware.name, &text)?)
}

fn compare(curve: Curve, hardware: &'static str, cluster: &Cluster) -> Result<Row> {
    let is_posted = curve.keys().contains(&POSTING_COST);
    let curves = std::slice::from_ref(&curve);
    let (host, _) = calibration::fit(cluster, curves, |key| key == POSTING_COST)?;
    let predicted = curve.predict(&host)?;
    Ok(Row {
        hardware,
        post_ns: host.figure(POSTING_COST).filter(|_| is_posted),
        error: curve.error(&predicted),
        predicted,
        curve,
    })
}

fn read(path: &Path) -> Result<Run> {
    match path.extension().is_some_and(|extension| extension == "csv") {
        true => read_copies(path).with_context(|| path.display().to_string()),
        false => import::read(path),
    }
}

/// Reads rows of `kind,bytes,time_us`.
fn read_copies(path: &Path) -> Result<Run> {
    let mut results = BTreeMap::new();
    for row in csv::Reader::from_path(path)?.deserialize() {
        let (direction, bytes, time_us): (String, u64, f64) = row?;
        let result =
            results.entry(direction.clone()).or_insert_with(|| Measurement::new("copy", 1));
        result.set("direction", direction);
        result.points.push(Point::new(bytes, time_us));
    }
    Ok(Run {
        label: path.file_name().unwrap_or_default().to_string_lossy().into(),
        results: results.into_values().collect(),
        ..Run::default()
    })
}
