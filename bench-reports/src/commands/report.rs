//! `gdrkit report`.

use std::path::PathBuf;

use anyhow::Result;

use super::Status;
use crate::output::{self, Outputs};
use crate::run_file::Run;
use crate::{html, import, table};

/// Join run files and saved perftest or nccl-tests output into one report
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Run files, or saved perftest or nccl-tests output, oldest first; `-` is standard input
    #[arg(value_name = "RUN", required = true)]
    runs: Vec<PathBuf>,
    #[command(flatten)]
    outputs: Outputs,
}

/// Reads the runs, prints them and writes the files that were asked for.
pub fn run(args: Args) -> Result<Status> {
    output::check_all(&args.outputs.paths().collect::<Vec<_>>(), &args.runs)?;
    let mut runs = import::read_all(&args.runs)?;
    // A shell sorts run-10.json before run-2.json; the runs' own clocks know better.
    if runs.iter().all(|run| run.wall_clock.is_some()) {
        let start = |run: &Run| run.wall_clock.unwrap_or_default().started_unix_s;
        runs.sort_by(|a, b| start(a).total_cmp(&start(b)));
    }
    args.outputs.print(table::runs(&runs));
    args.outputs
        .write_with(&Run::join(&runs), || html::page(&runs))?;
    Ok(Status::failed_if(runs.iter().any(Run::failed)))
}
