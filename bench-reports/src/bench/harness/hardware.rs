//! Running benchmarks on this machine.

use std::sync::mpsc::Sender;

use anyhow::{Context, Result};
use gdrkit::job::{Job, Launcher, Rendezvous, Settings};
use gdrkit::{Backend, Host};
use gdrkit_hw::Hardware;

use super::{Event, Rank, Session};
use crate::bench::catalogue::Scope;
use crate::bench::{What, copy, pairs};

pub(super) fn run(session: &Session, settings: &Settings, threads: usize, events: &Sender<Event>) {
    let hardware = Hardware::new();
    let rank = rank(hardware, session, events);
    // `pairs` joins a job of its own, which ranks leave at different times, so it goes last.
    let mut benchmarks = session.planned();
    benchmarks.retain(|&what| what != What::Pairs);
    if !benchmarks.is_empty()
        && let Err(error) = run_in_job(&rank, settings, threads, &benchmarks)
    {
        rank.report_error(&error);
    }
    if session.planned().contains(&What::Pairs)
        && let Err(error) = pairs::run(&rank, settings, &|_| None)
    {
        rank.report_error(&error);
    }
}

fn rank<'a>(
    backend: Hardware,
    session: &'a Session,
    events: &'a Sender<Event>,
) -> Rank<'a, Hardware> {
    Rank { backend, session, events, bottleneck: &|| None, bare_copier: Some(copy::bare_loop) }
}

fn run_in_job(
    rank: &Rank<'_, Hardware>,
    settings: &Settings,
    threads: usize,
    benchmarks: &[What],
) -> Result<()> {
    let job = Job::join(rank.backend.host(), settings)?;
    let needs_peers = benchmarks.iter().any(|what| what.scope() != Scope::One);
    if job.launcher() == Launcher::None && needs_peers && threads > 1 {
        let assumption = format!(
            "no launcher or peer was given, so the {threads} ranks are threads of one process"
        );
        rank.report(Event::Run(Box::new(|run| run.assumptions.push(assumption))));
        run_as_threads(rank, threads, benchmarks)
    } else {
        rank.run(&job, benchmarks)
    }
}

/// The ranks meet over loopback, through a file that only this user can read.
fn run_as_threads(first: &Rank<'_, Hardware>, ranks: usize, benchmarks: &[What]) -> Result<()> {
    let folder = tempfile::tempdir().context("cannot make a folder for the ranks to meet in")?;
    let host = first.backend.host();
    let token = format!("{:016x}{:016x}", host.random(), host.random());
    let settings = |index| Settings {
        rank: Some(index),
        ranks: Some(ranks),
        rendezvous: Some(Rendezvous::File(folder.path().join("rendezvous"))),
        interface: Some("127.0.0.1".to_owned()),
        token: Some(token.clone()),
        timeout: Some(first.session.options.timeout),
    };
    std::thread::scope(|scope| {
        for index in 1..ranks {
            let (backend, settings) = (first.backend.clone(), settings(index));
            let (session, events) = (first.session, first.events);
            // Rank 0 hears of the others' errors through the job.
            scope.spawn(move || {
                rank(backend, session, events).join_and_run(&settings, benchmarks).ok()
            });
        }
        let job = Job::join(host, &settings(0));
        // Ctrl-C ends the process without unwinding, and would leave the folder behind.
        let _ = std::fs::remove_dir(folder.path());
        first.run(&job?, benchmarks)
    })
}
