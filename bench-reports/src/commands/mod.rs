//! The command line: one file for each subcommand, each with its `Args` and its `run`.

pub mod bench;
pub mod calibrate;
pub mod compare;
pub mod conform;
mod defect;
pub mod doctor;
pub mod exec;
pub mod report;
pub mod topo;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::output;

/// GPUDirect RDMA benchmarks, diagnosis and reports, on real hardware or a simulated cluster.
#[derive(Debug, Parser)]
#[command(name = "gdrkit", version, after_help = EXIT_STATUSES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

const EXIT_STATUSES: &str = "Exit status:
  0  fine
  1  a wrong result, a finding, a regression, a failed check or a point below the expected share
  2  bad usage or input, or hardware that a benchmark needs is missing";

#[derive(Debug, Subcommand)]
enum Command {
    Bench(Box<bench::Args>),
    Doctor(doctor::Args),
    Conform(conform::Args),
    Topo(topo::Args),
    Report(report::Args),
    Compare(compare::Args),
    Calibrate(calibrate::Args),
    Exec(exec::Args),
}

impl Command {
    fn run(self) -> anyhow::Result<Status> {
        match self {
            Self::Bench(args) => bench::run(*args),
            Self::Doctor(args) => doctor::run(args),
            Self::Conform(args) => conform::run(args),
            Self::Topo(args) => topo::run(args),
            Self::Report(args) => report::run(args),
            Self::Compare(args) => compare::run(args),
            Self::Calibrate(args) => calibrate::run(args),
            Self::Exec(args) => exec::run(args),
        }
    }
}

/// How a command that did its job ends. One that could not returns an error, and exits 2.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// Exit status 0.
    Fine,
    /// Exit status 1: a wrong result, a finding, a regression, a failed check or a slow point.
    Failed,
}

impl Status {
    /// `Failed` if `failed`, and otherwise `Fine`.
    pub fn failed_if(failed: bool) -> Self {
        if failed { Self::Failed } else { Self::Fine }
    }
}

/// Reads a percentage, with or without its sign. It fits clap's `value_parser`.
pub fn percentage(text: &str) -> Result<f64, &'static str> {
    let value = text.trim().trim_end_matches('%').parse().ok();
    (value.filter(|value| (0.0..=1000.0).contains(value)))
        .ok_or("expected a percentage from 0 to 1000")
}

/// A [`percentage`] for `--min-share`, where `0.8` would pass everything and is surely meant as 80.
pub fn least_share(text: &str) -> Result<f64, &'static str> {
    match percentage(text)? {
        share if share > 0.0 && share <= 1.0 => {
            Err("expected a percentage such as 80, not a fraction")
        }
        share => Ok(share),
    }
}

/// Runs the command that this process's arguments name.
pub fn main() -> ExitCode {
    match Cli::parse().command.run() {
        Ok(Status::Fine) => ExitCode::SUCCESS,
        Ok(Status::Failed) => ExitCode::from(1),
        Err(error) => {
            output::note(format_args!("gdrkit: {error:#}"));
            ExitCode::from(2)
        }
    }
}
