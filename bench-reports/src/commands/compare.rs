//! `gdrkit compare`.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::Status;
use crate::compare::{Comparison, Options, Outcome, text};
use crate::{html, import, output};

/// Tell whether a new run is slower than a base run; exit 1 if so
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The earlier run: a run file, or saved perftest or nccl-tests output
    base: PathBuf,
    /// The run to judge
    new: PathBuf,
    /// Pass changes up to this size [default: 5 on real hardware, 0 if simulated]
    #[arg(long, value_name = "PCT", value_parser = super::percentage)]
    threshold: Option<f64>,
    /// Judge real figures by the threshold alone, as is needed for files without samples
    #[arg(long)]
    ignore_noise: bool,
    /// Compare a real run with a simulated one
    #[arg(long)]
    allow_mixed: bool,
    /// Write the comparison as one HTML page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write it as Markdown, for a pull request; `-` puts that alone on standard output
    #[arg(long, value_name = "FILE")]
    markdown: Option<PathBuf>,
}

/// Compares the runs, prints the outcome and writes the files that were asked for.
pub fn run(args: Args) -> Result<Status> {
    let (base, new) = (import::read(&args.base)?, import::read(&args.new)?);
    let files: Vec<_> = args.html.iter().chain(&args.markdown).map(PathBuf::as_path).collect();
    output::check_all(&files, &[&args.base, &args.new])?;
    let mut sides = [base.split(), new.split()];
    if args.base.file_name() == args.new.file_name() {
        for (side, path) in sides.iter_mut().zip([&args.base, &args.new]) {
            side.iter_mut().for_each(|run| run.label = path.display().to_string());
        }
    }
    let options = Options { threshold_pct: args.threshold, ignore_noise: args.ignore_noise };
    let comparison = Comparison::of_runs(&sides[0], &sides[1], options);
    for benchmark in &comparison.benchmarks {
        let (base, new) = (benchmark.base.run, benchmark.new.run);
        let (simulated, real) = if base.simulated { (base, new) } else { (new, base) };
        ensure!(
            args.allow_mixed || base.simulated == new.simulated,
            "{} is simulated and {} is from real hardware: pass --allow-mixed to compare them",
            simulated.label,
            real.label
        );
    }

    let on_stdout = files.iter().copied().find(|path| output::is_stdout(path));
    output::print_beside(on_stdout, text::terminal(&comparison));
    if let Some(path) = &args.markdown {
        output::write(path, &text::markdown(&comparison))?;
    }
    if let Some(path) = &args.html {
        output::write(path, &html::comparison_page(&comparison))?;
    }
    // A gate that judged nothing must not pass.
    ensure!(
        comparison.failed() || comparison.judged() > 0,
        match comparison.count(Outcome::TooFewSamples) {
            0 => "the runs have no figure in common",
            _ => "too few samples to judge any figure",
        }
    );
    Ok(Status::failed_if(comparison.failed()))
}
