//! `gdrkit conform`.

mod hardware;
mod report;
mod simulated;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use gdrkit::Backend;
use gdrkit::conformance::{self, Case, Setup, Verdict};
use gdrkit::nic::NicSettings;
use gdrkit_hw::Hardware;
use gdrkit_sim::{Cluster, Defect};

use super::{Status, defect};
use crate::output;
use report::Report;

/// Check that this machine's devices, or the simulator's, follow the rules that gdrkit relies on
///
/// Each case makes raw calls and compares the answers with docs/device-rules.md. Some make mistakes
/// on purpose, which the kernel may log and the NIC may count. All traffic stays on one port of this
/// machine. A case that the machine cannot run is skipped, with the reason.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Which cases: a rule (V31), a group (host, nic, gpu, gdr), a conduct (legal, mistaken, fatal)
    /// or a case's name [default: all]
    what: Vec<String>,
    /// Check a simulated node: a preset, a topology file or a TOML description
    #[arg(long, value_name = "CLUSTER")]
    sim: Option<PathBuf>,
    /// The simulator's seed [default: 0]
    #[arg(long, value_name = "S", requires = "sim")]
    seed: Option<u64>,
    #[arg(long, requires = "sim", value_delimiter = ',', value_parser = defect::parse, help = defect::HELP)]
    defect: Vec<Defect>,
    /// The NIC [default: the GPU's nearest]
    #[arg(long, value_name = "NAME")]
    nic: Option<String>,
    /// The GPU [default: 0]
    #[arg(long, value_name = "INDEX")]
    gpu: Option<usize>,
    /// The entry of the GID table [default: a routable RoCE v2 one]
    #[arg(long, value_name = "I")]
    gid_index: Option<u8>,
    /// Fail a case on hardware that takes longer than this many seconds
    #[arg(long, value_name = "S", default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
    /// List the cases, and run none
    #[arg(long, conflicts_with = "json")]
    list: bool,
    /// Also print what the devices did where the rules leave them a choice
    #[arg(short, long)]
    verbose: bool,
    /// Write every result and note as JSON; `-` puts it alone on standard output
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Play one of the processes that a run on hardware starts
    #[arg(long, hide = true)]
    role: Option<hardware::Role>,
}

impl Args {
    fn setup(&self) -> Setup<'_> {
        Setup {
            nic: self.nic.as_deref(),
            settings: NicSettings { gid_index: self.gid_index, ..NicSettings::default() },
            gpu: self.gpu.unwrap_or(0),
            partner: None,
        }
    }

    /// The cases that any of the words names, in the suite's order.
    fn cases<B: Backend>(&self) -> Result<Vec<Case<B>>> {
        let names = |case: &Case<B>, word: &str| {
            let (group, conduct) = (case.needs.to_string(), case.conduct.to_string());
            let mut names =
                [case.name, &group, &conduct].into_iter().chain(case.rules.iter().copied());
            names.any(|name| name.eq_ignore_ascii_case(word))
        };
        let mut cases = conformance::cases();
        for word in &self.what {
            ensure!(
                cases.iter().any(|case| names(case, word)),
                "no case has the rule, group, conduct or name `{word}`; `gdrkit conform --list` shows them"
            );
        }
        cases.retain(|case| self.what.is_empty() || self.what.iter().any(|word| names(case, word)));
        Ok(cases)
    }
}

/// Runs the cases, and prints each as it ends.
pub fn run(args: Args) -> Result<Status> {
    let cases = args.cases::<Hardware>()?;
    if let Some(role) = args.role {
        return hardware::play(role, &cases, &args);
    }
    if args.list {
        cases.iter().map(report::listing).for_each(output::print);
        return Ok(Status::Fine);
    }
    output::check_all(args.json.as_deref().as_slice(), args.sim.as_slice())?;
    let report = match &args.sim {
        Some(cluster) => simulated::run(Cluster::load(cluster)?, &args)?,
        None => hardware::run(&cases, &args)?,
    };
    report.finish()?;
    ensure!(
        report.count(Verdict::Skipped) < cases.len(),
        "none of these cases can run here; `--sim h100-ndr` runs them on the simulator"
    );
    Ok(Status::failed_if(report.count(Verdict::Failed) > 0))
}
