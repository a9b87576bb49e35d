//! What one rank does: join the job, then take its part in each benchmark.

use std::sync::mpsc::Sender;
use std::time::Duration;

use anyhow::Result;
use gdrkit::job::{self, Job, JobError};
use gdrkit::nic::Nic;
use gdrkit::{Backend, Host, Verbs};

use super::{Context, Event, Place, Refusal, Seat, Session, describe_machine};
use crate::bench::What;
use crate::bench::catalogue::Scope;
use crate::bench::copy::BareCopier;
use crate::run_file::PortCounter;

/// How long a rank waits for a benchmark that it has no part in. Those that have watch each other.
const BYSTANDER_PATIENCE: Duration = Duration::from_secs(24 * 3600);

/// An error that every rank of a benchmark has met at the same place, so the job is still in step.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Shared(pub String);

/// One process, or one thread that stands for one.
pub struct Rank<'a, B: Backend> {
    pub backend: B,
    pub session: &'a Session,
    pub events: &'a Sender<Event>,
    /// The link that limited the most bytes since the last call, where that can be known.
    pub bottleneck: &'a dyn Fn() -> Option<String>,
    pub bare_copier: Option<BareCopier>,
}

impl<B: Backend> Rank<'_, B> {
    pub fn is_simulated(&self) -> bool {
        matches!(self.session.place, Place::Simulator(_))
    }

    pub fn report(&self, event: Event) {
        // Nobody listens any more once a signal has ended the run.
        let _ = self.events.send(event);
    }

    /// Reports what ended a benchmark, or the job.
    pub fn report_error(&self, error: &anyhow::Error) {
        let bad_settings = matches!(error.downcast_ref(), Some(JobError::Settings(_)));
        self.report(if error.is::<Refusal>() || bad_settings {
            Event::Refused(format!("{error:#}"))
        } else {
            Event::Failed { error: format!("{error:#}"), stopped: !error.is::<Shared>() }
        });
    }

    /// Reports that the machine cannot run a benchmark: a refusal, unless it is part of the suite.
    pub fn report_lack(&self, lines: Vec<String>) {
        for line in lines {
            self.report(if self.session.is_suite() {
                Event::Skipped(line)
            } else {
                Event::Lacking(line)
            });
        }
    }

    pub fn report_machine(&self, seat: &Seat) {
        let (host, viability) = (self.backend.host().identity().host_name, seat.viability.clone());
        let describe = move |run: &mut _| describe_machine(run, &host, &viability);
        self.report(Event::Run(Box::new(describe)));
    }

    /// Joins the job and runs the benchmarks, none of which is `pairs`.
    pub(super) fn join_and_run(&self, settings: &job::Settings, benchmarks: &[What]) -> Result<()> {
        self.run(&Job::join(self.backend.host(), settings)?, benchmarks)
    }

    pub(super) fn run(&self, job: &Job<B::Host>, benchmarks: &[What]) -> Result<()> {
        let seat = agree(job, Seat::take(&self.backend, self.session, job.local_rank()))?;
        seat.pin_thread(self.backend.host());
        if job.rank() == 0 {
            self.report_machine(&seat);
        }
        for &what in benchmarks {
            if job.rank() == 0 {
                self.report(Event::Start(what));
            }
            let outcome = self.take_part(job, &seat, what);
            outcome.inspect_err(|error| job.abort(format_args!("{error:#}")))?;
        }
        Ok(())
    }

    /// An error here has left the ranks out of step.
    fn take_part(&self, job: &Job<B::Host>, seat: &Seat, what: What) -> Result<()> {
        let members = match what.scope() {
            Scope::One => vec![0],
            Scope::Two if job.ranks() == 1 => {
                self.report_lack(vec![format!("{what} needs two ranks, and this job has one")]);
                return Ok(());
            }
            Scope::Two => {
                let on_another_node = (job.node() != 0).then_some(job.rank());
                vec![0, job.all_reduce(on_another_node, Option::or)?.unwrap_or(1)]
            }
            Scope::All => return self.benchmark(job.clone(), seat, what),
        };
        if members.len() == job.ranks() {
            return self.benchmark(job.clone(), seat, what);
        }
        if let Some(own) = job.subset(&members)? {
            self.benchmark(own, seat, what)?;
        }
        Ok(job.with_timeout(BYSTANDER_PATIENCE).barrier()?)
    }

    fn benchmark(&self, job: Job<B::Host>, seat: &Seat, what: What) -> Result<()> {
        let mut lacks = seat.lacks(what);
        if job.rank() != 0 {
            let host = self.backend.host().identity().host_name;
            lacks.iter_mut().for_each(|line| *line = format!("{host}: {line}"));
        }
        let lacks = job.all_reduce(lacks, |a, b| if a.is_empty() { b } else { a })?;
        if !lacks.is_empty() {
            if job.rank() == 0 {
                self.report_lack(lacks);
            }
            return Ok(());
        }
        let nic = (job.ranks() > 1).then(|| seat.open_nic(&self.backend).ok());
        let watch = nic.flatten().map(CounterWatch::start);
        let mut cx = Context::new(self, seat, what, job.clone());
        match what.run(&mut cx) {
            Ok(()) => {}
            Err(error) if error.is::<Shared>() || error.is::<Refusal>() => {
                if job.rank() == 0 {
                    self.report_error(&error);
                }
                // The error may be that a rank has died, which ends the run.
                return Ok(job.barrier()?);
            }
            Err(error) => {
                job.abort(format_args!("{error:#}"));
                let risen = watch.map(|watch| watch.risen()).unwrap_or_default();
                cx.edit(|result| result.counters = risen);
                return Err(error);
            }
        }
        let risen = watch.map(|watch| watch.risen()).unwrap_or_default();
        let mut risen = job.gather(&risen)?.unwrap_or_default().concat();
        // Ranks that share a NIC see the same counters.
        risen.sort_by(|a, b| (&a.host, &a.nic, &a.counter).cmp(&(&b.host, &b.nic, &b.counter)));
        risen.dedup_by(|a, b| (&a.host, &a.nic, &a.counter) == (&b.host, &b.nic, &b.counter));
        if !risen.is_empty() {
            cx.edit(|result| result.counters = risen);
        }
        Ok(())
    }
}

/// See [`Context::agree`].
pub(super) fn agree<H: Host, T>(job: &Job<H>, result: Result<T>) -> Result<T> {
    let own = result.as_ref().err().map(|error| {
        let text = match job.rank() {
            0 => format!("{error:#}"),
            rank => format!("rank {rank}: {error:#}"),
        };
        (error.is::<Refusal>(), text)
    });
    match job.all_reduce(own, Option::or)? {
        Some((true, text)) => Err(Refusal(text).into()),
        Some((false, text)) => Err(Shared(text).into()),
        None => result,
    }
}

/// A port's error counters as they were before a benchmark.
pub struct CounterWatch<B: Backend> {
    nic: Nic<B>,
    before: Vec<(String, u64)>,
}

impl<B: Backend> CounterWatch<B> {
    pub fn start(nic: Nic<B>) -> Self {
        let before = Self::read(&nic);
        Self { nic, before }
    }

    /// A driver without counters has none that rise.
    fn read(nic: &Nic<B>) -> Vec<(String, u64)> {
        let counters = nic.backend().verbs().port_counters(nic.device(), nic.port());
        counters.unwrap_or_default()
    }

    pub fn risen(&self) -> Vec<PortCounter> {
        let risen = |(counter, now): (String, u64)| {
            let (_, before) = self.before.iter().find(|(name, _)| *name == counter)?;
            (now > *before).then(|| PortCounter {
                host: self.nic.backend().host().identity().host_name,
                nic: self.nic.name().to_owned(),
                counter,
                increase: now - before,
            })
        };
        Self::read(&self.nic).into_iter().filter_map(risen).collect()
    }
}
