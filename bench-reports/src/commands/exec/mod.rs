//! `gdrkit exec`: runs a command with the drop-in library in place of libibverbs.

mod library;
mod script;
mod supervisor;

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use std::{env, process};

use anyhow::{Context, Result, ensure};
use clap::builder::PossibleValuesParser;
use gdrkit_sim::exec::{self, Incident, Report, Settings};
use gdrkit_sim::{Cluster, FindingKind};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::stat::{Mode, fchmod};
use strum::VariantArray;

use super::{Status, percentage};
use crate::output;

/// The most that `--seed` alone delays a request.
const SEEDED_DELAY: Duration = Duration::from_micros(200);

/// Run a program that uses libibverbs, and all its children, on simulated NICs
#[derive(Debug, clap::Args)]
#[command(after_help = NOTES)]
pub struct Args {
    /// A preset (h100-ndr, a100-hdr, v100-edr, pcie-roce), NCCL topology XML, saved
    /// `nvidia-smi topo -m` output or a TOML description
    #[arg(long, value_name = "CLUSTER")]
    sim: PathBuf,
    /// How many nodes there are [default: 2]
    #[arg(long, value_name = "N")]
    nodes: Option<usize>,
    /// Delay requests at random, with this seed for delays and losses
    #[arg(long, value_name = "S")]
    seed: Option<u64>,
    /// The most that a request starts late, such as 1ms [default: 200us with --seed, else 0]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    delay: Option<Duration>,
    /// Lose this percentage of messages and of their answers
    #[arg(long, value_name = "PCT", value_parser = percentage)]
    loss: Option<f64>,
    /// One fault, such as "link-down node=0 nic=mlx5_0 after=2s" or "drop node=0 count=3 post=100"
    #[arg(long, value_name = "FAULT")]
    fault: Vec<String>,
    /// A file with one fault on each line
    #[arg(long, value_name = "FILE")]
    faults: Option<PathBuf>,
    /// Pass over findings of these kinds
    #[arg(long, value_name = "KINDS", value_delimiter = ',', value_parser = kinds(), ignore_case = true, hide_possible_values = true)]
    allow: Vec<String>,
    /// Report no broken rules; the NICs answer them all the same
    #[arg(long)]
    no_check: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

const NOTES: &str = "A process sees the NICs of the node in its GDRKIT_NODE, or of node 0.
The exit status is 1 after a finding, 2 if the command cannot be started, and else the command's.";

fn kinds() -> PossibleValuesParser {
    let findings = FindingKind::VARIANTS.iter().map(ToString::to_string);
    let names = findings.chain(Incident::VARIANTS.iter().map(ToString::to_string));
    PossibleValuesParser::new(names.map(|name| &*name.leak()))
}

/// Keeps a descriptor to this user, and gives the path by which the run's processes open it. They
/// cannot inherit it, since many launchers close what they do not know.
fn private_path(fd: &OwnedFd) -> Result<PathBuf> {
    fchmod(fd, Mode::S_IRUSR | Mode::S_IWUSR)?;
    Ok(format!("/proc/{}/fd/{}", process::id(), fd.as_raw_fd()).into())
}

/// A file without a name, which ends with its last user.
fn memory_file(name: &str) -> Result<(File, PathBuf)> {
    let fd = memfd_create(name, MFdFlags::MFD_CLOEXEC).context("cannot make shared memory")?;
    let path = private_path(&fd)?;
    Ok((fd.into(), path))
}

/// Shows each report once, and counts the errors.
struct Findings {
    allowed: Vec<String>,
    seen: HashSet<String>,
    errors: usize,
}

impl Findings {
    fn add(&mut self, line: &[u8]) {
        // A process that is killed can leave half a line.
        let Ok(report) = serde_json::from_slice::<Report>(line) else {
            return;
        };
        let is_allowed = self.allowed.iter().any(|kind| kind.eq_ignore_ascii_case(&report.kind));
        if !is_allowed && self.seen.insert(report.identity) {
            self.errors += usize::from(report.is_error);
            output::note(format_args!("gdrkit exec: {}", report.text.trim_end()));
        }
    }
}

/// Runs the command, and ends as it did unless there was a finding.
pub fn run(args: Args) -> Result<Status> {
    let cluster = Cluster::load(&args.sim)?.with_layout(args.nodes, None)?;
    let faults = script::read(&cluster, &args.fault, args.faults.as_deref())?;
    let loss = args.loss.unwrap_or(0.0) / 100.0;
    ensure!(loss <= 1.0, "--loss is at most 100");
    let library = library::find()?;
    for assumption in cluster.assumptions() {
        output::note(format_args!("gdrkit exec: assumed: {assumption}"));
    }

    let (shared, shared_path) = memory_file("gdrkit-exec")?;
    ensure!(
        getrlimit(Resource::RLIMIT_FSIZE)?.0 >= exec::SHARED_BYTES,
        "the processes share a large sparse file, which needs `ulimit -f unlimited`"
    );
    shared.set_len(exec::SHARED_BYTES).context("cannot make shared memory")?;
    let (reports, report_sink) = io::pipe()?;
    let report_sink = report_sink.into();
    let settings = Settings {
        cluster: cluster.to_toml(|_| None),
        nodes: cluster.node_count(),
        seed: args.seed.unwrap_or(1),
        delay: args.delay.or(args.seed.and(Some(SEEDED_DELAY))).unwrap_or_default(),
        loss,
        faults,
        launcher: process::id(),
        shared: shared_path,
        reports: private_path(&report_sink)?,
    };
    let (mut settings_file, settings_path) = memory_file("gdrkit-exec-settings")?;
    settings_file.write_all(&serde_json::to_vec(&settings)?)?;

    let mut command = Command::new(&args.command[0]);
    command
        .args(&args.command[1..])
        .env(exec::CLUSTER_VARIABLE, cluster.name())
        .env(exec::SETTINGS_VARIABLE, settings_path)
        .env(exec::CHECK_VARIABLE, if args.no_check { "0" } else { "1" })
        .env("LD_PRELOAD", appended("LD_PRELOAD", library.preload_path()))
        // AddressSanitizer would refuse to start behind a preloaded library.
        .env("ASAN_OPTIONS", appended("ASAN_OPTIONS", "verify_asan_link_order=0"));
    let mut findings = Findings { allowed: args.allow, seen: HashSet::new(), errors: 0 };
    let code = supervisor::run(command, reports, |line| findings.add(line))?;
    match (findings.errors, code) {
        (0, 0) => Ok(Status::Fine),
        (0, _) => process::exit(code),
        (errors, _) => {
            let plural = if errors == 1 { "" } else { "s" };
            output::note(format_args!(
                "gdrkit exec: {errors} error{plural}; the command's own exit status was {code}"
            ));
            Ok(Status::Failed)
        }
    }
}

/// A variable that lists things with colons, with one more.
fn appended(variable: &str, item: impl Into<OsString>) -> OsString {
    let items: Vec<_> = env::var_os(variable).into_iter().chain([item.into()]).collect();
    items.join(":".as_ref())
}
