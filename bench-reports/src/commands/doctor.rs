//! `gdrkit doctor`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Context, Result};
use gdrkit::Backend;
use gdrkit::job::{self, Survey};
use gdrkit::nic::NicSettings;
use gdrkit::viability::{self, Diagnosis, NodeSummary, Verdict, Viability, diagnose_cluster};
use gdrkit_hw::Hardware;
use serde::{Deserialize, Serialize};

use super::Status;
use super::bench::PeerArgs;
use crate::bench::describe_machine;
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

/// What one rank saw.
#[derive(Serialize, Deserialize)]
struct Examination {
    node: usize,
    summary: NodeSummary,
    diagnoses: Vec<Diagnosis>,
}

/// Checks this machine, or with a launcher or `--sim` every node.
pub fn run(args: Args) -> Result<Status> {
    let peers = args.peers.settings();
    let settings = viability::Settings {
        nics: args.nic,
        nic: NicSettings {
            gid_index: args.gid_index,
            ..NicSettings::default()
        },
        ..viability::Settings::default()
    };
    let hardware = Hardware::new();
    if args.sim.is_some() || peers.own_rank(hardware.host())? == 0 {
        output::check_all(
            &args.outputs.paths().collect::<Vec<_>>(),
            args.sim.as_slice(),
        )?;
    }
    let report = match &args.sim {
        Some(_) => anyhow::bail!("this build has no simulator"),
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
    let own = Examination {
        node: survey.node(),
        summary: viability.summary(host),
        diagnoses: viability.diagnose(backend),
    };
    let Some(all) = survey.gather(&own)? else {
        return Ok(None);
    };
    describe_machine(&mut run, &own.summary.identity.host_name, &viability);
    run.checks = merge(all, host_of);
    Ok(Some(run))
}

/// One list for all nodes, in which what several nodes say alike stands once.
fn merge(ranks: Vec<Option<Examination>>, host_of: &dyn Fn(usize) -> Option<String>) -> Vec<Check> {
    let absent = ranks.iter().enumerate().filter(|(_, it)| it.is_none());
    let mut absent: Vec<String> = absent
        .map(|(rank, _)| host_of(rank).unwrap_or(format!("rank {rank}")))
        .collect();
    absent.dedup();

    let mut summaries = BTreeMap::new();
    let mut places = BTreeMap::new();
    let mut said: Vec<(Diagnosis, BTreeSet<usize>)> = Vec::new();
    for examination in ranks.into_iter().flatten() {
        summaries
            .entry(examination.node)
            .or_insert(examination.summary);
        for diagnosis in examination.diagnoses {
            let key = (diagnosis.subject.clone(), diagnosis.evidence.clone());
            let place = *places.entry(key).or_insert(said.len());
            if place == said.len() {
                said.push((diagnosis, Default::default()));
            }
            said[place].1.insert(examination.node);
        }
    }

    let mut checks = Vec::new();
    for (mut diagnosis, nodes) in said {
        if summaries.len() > 1 {
            let names = nodes
                .iter()
                .map(|node| summaries[node].identity.host_name.clone());
            let on = match nodes.len() {
                count if count == summaries.len() => format!("all {count} nodes"),
                _ => names.collect::<Vec<_>>().join(", "),
            };
            diagnosis.evidence = format!("{on}: {}", diagnosis.evidence);
        }
        checks.push(check(diagnosis));
    }
    let summaries: Vec<NodeSummary> = summaries.into_values().collect();
    checks.extend(diagnose_cluster(&summaries).into_iter().map(check));
    if !absent.is_empty() {
        checks.push(Check {
            name: "ranks".to_owned(),
            status: CheckStatus::Fail,
            detail: format!("no answer from {}", absent.join(", ")),
            fix: Some(
                "check that they are up, were started, and reach rank 0's address".to_owned(),
            ),
        });
    }
    checks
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
