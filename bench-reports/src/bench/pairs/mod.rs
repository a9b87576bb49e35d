//! `pairs`: the bandwidth of every NIC with its GPU and of every NVLink pair, and which parts are at
//! fault.
//!
//! Rank 0 takes an [`inventory`] of all ranks, plans rounds in which no two pairs share a link
//! ([`plan`]), and has the ranks measure them ([`round`]). What looks slow is tried again with a
//! partner that is known to be good, and only then blamed ([`blame`]). The ranks meet in a
//! [`Survey`], so a node that is absent or dies is one more suspect, not the end of the run.

mod blame;
mod expect;
mod inventory;
mod plan;
mod round;
mod sheet;

use anyhow::Result;
use gdrkit::Backend;
use gdrkit::job::{Settings, Survey};

pub(super) use expect::expect;
use inventory::Inventory;
use round::{Task, Worker};
use sheet::Sheet;

use super::harness::{Rank, Seat};
use super::{Event, Refusal, What};
use crate::run_file::{Measurement, Point};

/// Runs this rank's part. `host_of` names the node of a rank that never came, where that is known.
pub(super) fn run<B: Backend>(
    rank: &Rank<'_, B>,
    settings: &Settings,
    host_of: &dyn Fn(usize) -> Option<String>,
) -> Result<()> {
    let mut survey = Survey::join(rank.backend.host(), settings)?;
    let seat = Seat::take(&rank.backend, rank.session, survey.local_rank())?;
    let options = &rank.session.options;
    let inventory = Inventory::take(&rank.backend, &seat, options, survey.node());
    let inventories = survey.gather(&inventory)?;
    let mut worker = Worker::new(rank, &seat, survey);
    let Some(inventories) = inventories else {
        return worker.follow();
    };

    rank.report_machine(&seat);
    rank.report(Event::Start(What::Pairs));
    let ranks = inventories.len() as u32;
    let mut sheet = Sheet::new(inventories, host_of);
    let first_pass = [plan::nic_pairs(&sheet), plan::nvlink_pairs(&sheet)].concat();
    worker.dismiss_all_but(sheet.working_ranks())?;
    if first_pass.is_empty() && sheet.absent.is_empty() {
        worker.finish()?;
        return nothing_to_measure(rank, &seat, &sheet);
    }

    let result = Measurement {
        nodes: Some((sheet.nodes.len() + sheet.absent.len()) as u32),
        memory: Some(seat.memory.to_string()),
        lane: Some(seat.memory.raw_lane().to_owned()),
        ..Measurement::new(What::Pairs.to_string(), ranks)
    };
    rank.report(Event::Begin(Box::new(result.clone())));
    let mut bottleneck = None;
    let mut measure = |sheet: &mut Sheet, pairs: Vec<plan::Planned>, what: &str| -> Result<()> {
        let rounds = plan::rounds(sheet, pairs);
        for (index, round) in rounds.iter().enumerate() {
            rank.report(Event::Progress(format!(
                "{what}, round {} of {}",
                index + 1,
                rounds.len()
            )));
            let tasks: Vec<Task> = round.iter().map(|pair| sheet.task(pair)).collect();
            sheet.record(round, worker.lead(tasks)?);
            bottleneck = bottleneck.take().or(worker.bottleneck.take());
            rank.report(Event::Edit(Box::new(sheet.fill(result.clone()))));
        }
        Ok(())
    };
    measure(&mut sheet, first_pass, "all pairs")?;
    for _ in 0..2 {
        let pairs = plan::second_opinions(&sheet);
        measure(&mut sheet, pairs, "slow NICs with good partners")?;
    }
    // Those that do well alone raise the norm, and others may then fall below it.
    for _ in 0..2 {
        let pairs = plan::last_chances(&sheet);
        measure(&mut sheet, pairs, "slow NICs alone")?;
    }
    let pairs = plan::repeats(&sheet);
    measure(&mut sheet, pairs, "slow pairs alone")?;

    let mut result = sheet.fill(result);
    (result.suspects, result.notes) = blame::judge(&sheet);
    (result.messages, result.counters) =
        (worker.messages_per_pair() * result.pairs.len() as u64, worker.finish()?);
    let typical = sheet.typical_gb_per_s();
    if typical.is_none() {
        let first = result.pairs.iter().find_map(|pair| pair.error.as_ref());
        result.error = first.map(|error| format!("no pair works; the first: {error}"));
    }
    if let Some(why) = sheet.why_no_nic_works() {
        result.error = Some(why);
    }
    result.points.extend(typical.map(|gb_per_s| Point {
        wrong: Some(sheet.wrong_bytes),
        bottleneck,
        ..Point::new(worker.bytes(), worker.bytes() as f64 / gb_per_s / 1e3)
    }));
    rank.report(Event::Edit(Box::new(result)));
    Ok(())
}

fn nothing_to_measure<B: Backend>(rank: &Rank<'_, B>, seat: &Seat, sheet: &Sheet) -> Result<()> {
    let lacks = seat.lacks(What::WriteBw);
    match sheet.why_no_nic_works() {
        _ if !lacks.is_empty() => rank.report_lack(lacks),
        Some(error) => rank.report(Event::Failed { error, stopped: false }),
        None => return Err(Refusal("--nic and --gpu leave no pair to measure".into()).into()),
    }
    Ok(())
}
