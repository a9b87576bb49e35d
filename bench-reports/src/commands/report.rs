//! `gdrkit report`.

use std::path::PathBuf;

use super::Status;
use crate::output::Outputs;
use crate::{import, table};

/// Print a run file as tables
#[derive(Debug, clap::Args)]
pub struct Args {
    /// A run file
    run: PathBuf,
    #[command(flatten)]
    outputs: Outputs,
}

/// Reads the run, prints it and writes the files that were asked for.
pub fn run(args: Args) -> anyhow::Result<Status> {
    args.outputs.check()?;
    let run = import::read(&args.run)?;
    args.outputs.print(table::run(&run));
    args.outputs.write(&run)?;
    Ok(Status::failed_if(run.failed()))
}
