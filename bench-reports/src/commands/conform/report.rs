//! What `gdrkit conform` prints and writes.

use std::collections::BTreeMap;
use std::fmt::Display;

use anyhow::{Result, ensure};
use gdrkit::conformance::{Case, Outcome, Verdict};
use gdrkit::prelude::*;
use serde::Serialize;

use super::Args;
use crate::output;

/// The entry for the cluster whose NICs `gdrkit exec` stands in for.
const SIMULATED_NICS: &str = "simulated";

/// The devices and versions that a reader needs to place the results.
#[derive(Serialize)]
pub(super) struct Machine(BTreeMap<&'static str, String>);

impl Machine {
    /// Fails if the arguments name a device that is not there.
    pub(super) fn describe<B: Backend>(backend: &B, args: &Args) -> Result<Self> {
        let (facts, setup) = (backend.host().facts(), args.setup());
        let gpus = backend.gpu().devices().unwrap_or_default();
        let names = backend.verbs().device_names().unwrap_or_default();
        ensure!(
            args.gpu.is_none_or(|gpu| gpu < gpus.len()),
            "--gpu {}: this process sees {} GPUs",
            setup.gpu,
            gpus.len()
        );
        let nic = setup.open_nic(backend);
        if let (Err(reason), true) = (&nic, args.nic.is_some() || args.gid_index.is_some()) {
            anyhow::bail!("{reason}; the NICs here are {names:?}");
        }
        let nic = nic.ok().map(|nic| {
            let (info, address) = (nic.info(), nic.port_address());
            format!("{address}, family {}, firmware {}", info.family, info.firmware)
        });
        let known = [
            ("gdrkit", Some(env!("CARGO_PKG_VERSION").to_owned())),
            ("kernel", facts.kernel_release.clone()),
            ("gpu", gpus.get(setup.gpu).map(|gpu| gpu.name.clone())),
            ("gpu driver", facts.gpu_driver_version.clone()),
            ("cuda", facts.cuda_version.clone()),
            ("nic", nic),
            (SIMULATED_NICS, backend.host().env("GDRKIT_EXEC")),
        ];
        Ok(Self(known.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()))
    }
}

#[derive(Serialize)]
pub(super) struct Report<'a> {
    #[serde(skip)]
    args: &'a Args,
    format: u32,
    simulated: bool,
    machine: Machine,
    cases: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    name: &'static str,
    rules: &'static [&'static str],
    #[serde(flatten)]
    outcome: Outcome,
}

pub(super) fn listing<B: Backend>(case: &Case<B>) -> String {
    let rules = case.rules.join(" ");
    format!("{:<5}{:<9}{rules:<16} {}", case.needs, case.conduct, case.name)
}

impl<'a> Report<'a> {
    pub(super) fn start(args: &'a Args, machine: Machine) -> Self {
        let report = Self {
            args,
            format: 1,
            simulated: args.sim.is_some() || machine.0.contains_key(SIMULATED_NICS),
            machine,
            cases: Vec::new(),
        };
        if let Some(cluster) = &args.sim {
            let seed = args.seed.unwrap_or(0);
            report.print(format_args!("simulated   {}, seed {seed}", cluster.display()));
        }
        for (name, value) in &report.machine.0 {
            report.print(format_args!("{name:<12}{value}"));
        }
        report.print("");
        report
    }

    fn print(&self, text: impl Display) {
        output::print_beside(self.args.json.as_deref(), text);
    }

    pub(super) fn add<B: Backend>(&mut self, case: &Case<B>, outcome: Outcome) {
        let (name, rules) = (case.name, case.rules);
        let line = |verdict| format!("{verdict:<8}{:<16} {name}", rules.join(" "));
        match outcome.verdict {
            Verdict::Passed => self.print(line("passed")),
            Verdict::Skipped => {
                self.print(format_args!("{}: {}", line("skipped"), outcome.reasons.join("; ")));
            }
            Verdict::Failed => {
                self.print(line("FAILED"));
                for reason in outcome.reasons.iter().flat_map(|reason| reason.lines()) {
                    self.print(format_args!("        ! {reason}"));
                }
            }
        }
        for note in outcome.notes.iter().filter(|_| self.args.verbose) {
            self.print(format_args!("        - {note}"));
        }
        self.cases.push(Row { name, rules, outcome });
    }

    pub(super) fn count(&self, verdict: Verdict) -> usize {
        self.cases.iter().filter(|row| row.outcome.verdict == verdict).count()
    }

    pub(super) fn finish(&self) -> Result<()> {
        let counts = [Verdict::Passed, Verdict::Failed, Verdict::Skipped]
            .map(|verdict| format!("{} {verdict}", self.count(verdict)));
        let place = if self.simulated { ", simulated" } else { "" };
        self.print(format_args!("\n{}{place}", counts.join(", ")));
        self.args.json.iter().try_for_each(|path| output::write_json(path, self))
    }
}
