//! Running the cases on one simulated node. The checker watches those that are legal.

use anyhow::{Context, Result, ensure};
use gdrkit::conformance::{Case, Conduct, Outcome, Setup, Verdict, serve_partner};
use gdrkit_sim::{Cluster, Rank, Sim};

use super::report::Machine;
use super::{Args, Report};

pub(super) fn run<'a>(cluster: Cluster, args: &'a Args) -> Result<Report<'a>> {
    let gpus = cluster.topology().gpus().len();
    // Rank 1 is the second process, which a node with one GPU does not have.
    let cluster = cluster.with_layout(Some(1), Some(gpus.min(2)))?;
    let sim = Sim::new(cluster).seed(args.seed.unwrap_or(0));
    let sim = args.defect.iter().fold(sim, |sim, &defect| sim.defect(defect));
    let described = sim.try_run(|rank| Machine::describe(rank.backend(), args));
    ensure!(described.passed(), "{described}");
    let machine = described.into_results().into_iter().next();
    let mut report = Report::start(args, machine.context("there is no rank")??);
    for case in args.cases()? {
        let sim = sim.clone().check(case.conduct == Conduct::Legal);
        let mut run = sim.try_run(|rank| play(rank, &case, args));
        let ended = run.results[0].take().flatten();
        let mut outcome = ended.unwrap_or_else(|| Outcome::failed("it did not end"));
        for error in run.errors() {
            outcome.verdict = Verdict::Failed;
            outcome.reasons.push(error.to_string());
        }
        report.add(&case, outcome);
    }
    Ok(report)
}

fn play(rank: &Rank, case: &Case<gdrkit_sim::SimBackend>, args: &Args) -> Option<Outcome> {
    type Request = Option<Vec<u8>>;
    if rank.index() == 1 {
        while let Some(request) = rank.recv::<Request>(0) {
            rank.send(0, serve_partner(rank.backend(), &request));
        }
        return None;
    }
    if rank.count() == 1 {
        return Some(case.run(rank.backend(), &args.setup()));
    }
    let ask = |request: &[u8]| {
        rank.send::<Request>(1, Some(request.to_vec()));
        rank.recv(1)
    };
    let outcome = case.run(rank.backend(), &Setup { partner: Some(&ask), ..args.setup() });
    rank.send::<Request>(1, None);
    Some(outcome)
}
