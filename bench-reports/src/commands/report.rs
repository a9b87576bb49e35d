//! `gdrkit report`.

use std::path::PathBuf;

use anyhow::Result;
use gdrkit_sim::Cluster;

use super::{Status, least_share};
use crate::output::{self, Outputs};
use crate::run_file::Run;
use crate::{bench, html, import, table};

/// Join run files and saved perftest or nccl-tests output into one report
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Run files, or saved perftest or nccl-tests output, oldest first; `-` is standard input
    #[arg(value_name = "RUN", required = true)]
    runs: Vec<PathBuf>,
    /// Predict each point on this simulated cluster, and fail those below --min-share of it
    #[arg(long, value_name = "CLUSTER")]
    expect: Option<PathBuf>,
    /// The least share of the predicted speed, in percent
    #[arg(long, value_name = "PCT", requires = "expect", value_parser = least_share, default_value_t = bench::DEFAULT_MIN_SHARE_PCT)]
    min_share: f64,
    #[command(flatten)]
    outputs: Outputs,
}

/// Reads the runs, prints them and writes the files that were asked for.
pub fn run(args: Args) -> Result<Status> {
    let inputs: Vec<&PathBuf> = args.runs.iter().chain(&args.expect).collect();
    output::check_all(&args.outputs.paths().collect::<Vec<_>>(), &inputs)?;
    let expected = args.expect.as_ref().map(Cluster::load).transpose()?;
    let mut runs = import::read_all(&args.runs)?;
    // A shell sorts run-10.json before run-2.json; the runs' own clocks know better.
    if runs.iter().all(|run| run.wall_clock.is_some()) {
        let start = |run: &Run| run.wall_clock.unwrap_or_default().started_unix_s;
        runs.sort_by(|a, b| start(a).total_cmp(&start(b)));
    }
    if let Some(cluster) = &expected {
        for run in &mut runs {
            bench::predict(run, cluster, args.min_share)?;
        }
    }
    args.outputs.print(table::runs(&runs));
    args.outputs.write_with(&Run::join(&runs), || html::page(&runs))?;
    Ok(Status::failed_if(runs.iter().any(Run::failed)))
}
