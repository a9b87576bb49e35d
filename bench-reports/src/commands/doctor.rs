//! `gdrkit doctor`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result};
use gdrkit::job::{self, Survey};
use gdrkit::nic::NicSettings;
use gdrkit::viability::{
    self, Diagnosis, NodeReport, Verdict, Viability, diagnose_cluster, host_list,
};
use gdrkit::{Backend, Host};
use gdrkit_hw::Hardware;
use gdrkit_sim::{Cluster, Defect};

use super::bench::{PeerArgs, seed};
use super::{Status, defect};
use crate::bench::{Simulation, describe_machine};
use crate::output::{self, Outputs};
use crate::run_file::{Check, CheckStatus, Run};
use crate::table;

/// Say whether each GPU can use GPUDirect RDMA, and if not, why not and what to do
///
/// It changes nothing and needs no root. Under a launcher it checks every node, compares them, and
/// rank 0 prints one report.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Check a simulated cluster: a preset, a topology file or a TOML description
    #[arg(long, value_name = "CLUSTER", conflicts_with_all = ["rendezvous", "rank", "ranks"])]
    sim: Option<PathBuf>,
    /// How many nodes to simulate [default: 2]
    #[arg(long, value_name = "N", requires = "sim")]
    nodes: Option<usize>,
    #[arg(long, requires = "sim", value_delimiter = ',', value_parser = defect::parse, help = defect::HELP)]
    defect: Vec<Defect>,
    /// The NIC of each GPU, or one for all [default: each GPU's nearest]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    nic: Vec<String>,
    /// Check this entry of the GID table [default: a routable RoCE v2 one]
    #[arg(long, value_name = "I")]
    gid_index: Option<u8>,
    #[command(flatten)]
    outputs: Outputs,
    #[command(flatten)]
    peers: PeerArgs,
}

/// Checks this machine, or with a launcher or `--sim` every node.
pub fn run(args: Args) -> Result<Status> {
    let peers = args.peers.settings();
    let settings = viability::Settings {
        nics: args.nic,
        nic: NicSettings { gid_index: args.gid_index, ..NicSettings::default() },
        ..viability::Settings::default()
    };
    let hardware = Hardware::new();
    if args.sim.is_some() || peers.own_rank(hardware.host())? == 0 {
        output::check_all(&args.outputs.paths().collect::<Vec<_>>(), args.sim.as_slice())?;
    }
    let report = match &args.sim {
        Some(name) => {
            let cluster = Cluster::load(name)?;
            // Each rank sees its whole node, so more of them matter only if each is in a container.
            let isolated = args.defect.contains(&Defect::IsolatedContainers);
            let simulation = Simulation {
                defects: args.defect,
                seed: seed(None)?,
                ..Simulation::new(cluster.with_layout(args.nodes, (!isolated).then_some(1))?)
            };
            Some(examine_simulated(&simulation, &peers, &settings)?)
        }
        None => examine(&hardware, &peers, &settings, &|_| None)?,
    };
    let Some(mut run) = report else {
        return Ok(Status::Fine);
    };
    run.finish();
    args.outputs.print(table::run(&run));
    args.outputs.write(&run)?;
    Ok(Status::failed_if(run.failed()))
}

fn examine_simulated(
    simulation: &Simulation,
    peers: &job::Settings,
    settings: &viability::Settings,
) -> Result<Run> {
    let host_of = |rank| Some(simulation.host_of(rank));
    let outcome =
        simulation.launch(peers, |rank, peers| examine(rank.backend(), peers, settings, &host_of));
    let findings = outcome.errors().map(ToString::to_string).collect();
    let first = outcome.results.into_iter().next().flatten().transpose()?;
    let mut run = first.flatten().context("no simulated node is up")?;
    simulation.describe(&mut run);
    Ok(Run { findings, ..run })
}

/// This rank's part. Rank 0 returns the report on all nodes.
fn examine<B: Backend>(
    backend: &B,
    peers: &job::Settings,
    settings: &viability::Settings,
    host_of: &dyn Fn(usize) -> Option<String>,
) -> Result<Option<Run>> {
    let mut run = Run::start();
    let host = backend.host();
    let mut survey = Survey::join(host, peers)?;
    let viability = Viability::check(backend, settings).context("--nic")?;
    let Some(all) = survey.gather(&viability.report(backend))? else {
        return Ok(None);
    };
    describe_machine(&mut run, &host.identity().host_name, &viability);
    let absence = absence(&all, host_of);
    let diagnoses = diagnose_cluster(all.into_iter().flatten());
    run.checks = diagnoses.into_iter().map(check).chain(absence).collect();
    Ok(Some(run))
}

fn absence(
    ranks: &[Option<NodeReport>],
    host_of: &dyn Fn(usize) -> Option<String>,
) -> Option<Check> {
    let absent = (0..ranks.len()).filter(|&rank| ranks[rank].is_none());
    let names: BTreeSet<String> =
        absent.map(|rank| host_of(rank).unwrap_or(format!("rank {rank}"))).collect();
    (!names.is_empty()).then(|| Check {
        name: "ranks".to_owned(),
        status: CheckStatus::Fail,
        detail: format!("no answer from {}", host_list(names.iter().map(String::as_str))),
        fix: Some("check that they are up, were started, and reach rank 0's address".to_owned()),
    })
}

fn check(diagnosis: Diagnosis) -> Check {
    Check {
        name: diagnosis.subject,
        status: match diagnosis.verdict {
            Verdict::Pass => CheckStatus::Pass,
            Verdict::Unknown => CheckStatus::Skip,
            Verdict::Warn => CheckStatus::Warn,
            Verdict::Fail => CheckStatus::Fail,
        },
        detail: diagnosis.evidence,
        fix: diagnosis.fix,
    }
}
