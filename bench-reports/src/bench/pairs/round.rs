//! Measuring one round of pairs. Every rank drives all its ends of the round from one thread.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use gdrkit::backend::gpu::{EventKind, MemoryKind};
use gdrkit::job::Survey;
use gdrkit::memory::{Buffer, Stream};
use gdrkit::nic::{Nic, NicSettings};
use gdrkit::{Backend, Gpu, Host, Pattern};
use serde::{Deserialize, Serialize};

use super::sheet::upper_median;
use crate::bench::What;
use crate::bench::harness::{CounterWatch, Rank, Seat};
use crate::bench::verbs::{Card, Connection, Needs, Ring, Transfer, Verb};
use crate::run_file::PortCounter;

/// Enough bytes for each pair of NICs that starting and stopping do not show.
const BYTES_PER_PAIR: u64 = 96 << 20;
const NVLINK_BYTES: u64 = 64 << 20;
const NVLINK_COPIES: u32 = 4;
/// A dead path fails after seven tries of 67 ms, where the usual setting would take 30 s (V30).
const RETRY_TIMEOUT: u8 = 14;

/// One end of a pair, in the indices of the rank that has it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct End {
    pub rank: usize,
    /// `None` for an end of NVLink.
    pub nic: Option<usize>,
    pub gpu: Option<usize>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Task {
    pub from: End,
    pub to: End,
}

/// What a round gave.
#[derive(Debug, Default)]
pub struct Outcome {
    /// For each task.
    pub gb_per_s: Vec<Result<f64, String>>,
    pub wrong_bytes: u64,
    pub silent_ranks: BTreeSet<usize>,
}

/// A task's index, and whether this is its sending end.
type EndId = (usize, bool);
/// What one end saw: a sender its rate, and a receiver its wrong bytes.
type Report = (EndId, Result<(Option<f64>, u64), String>);

pub struct Worker<'a, B: Backend> {
    rank: &'a Rank<'a, B>,
    seat: &'a Seat,
    survey: Survey<B::Host>,
    nics: BTreeMap<usize, (Nic<B>, CounterWatch<B>)>,
    ring: Ring,
    messages: u64,
    /// On the simulator, what limited rank 0's last round.
    pub bottleneck: Option<String>,
}

struct Live<B: Backend> {
    connection: Connection<B>,
    transfer: Transfer,
}

fn text(error: anyhow::Error) -> String {
    format!("{error:#}")
}

impl<'a, B: Backend> Worker<'a, B> {
    pub fn new(rank: &'a Rank<'a, B>, seat: &'a Seat, survey: Survey<B::Host>) -> Self {
        let options = &rank.session.options;
        let bytes = options.sizes.of(What::Pairs).into_iter().max().unwrap_or(1);
        let depth = (BYTES_PER_PAIR / 6 / bytes).clamp(2, 128);
        Self {
            rank,
            seat,
            survey,
            nics: BTreeMap::new(),
            bottleneck: None,
            ring: Ring::new(bytes, 1, 2, depth),
            messages: options.iterations.unwrap_or((BYTES_PER_PAIR / bytes).clamp(12, 2400)),
        }
    }

    pub fn bytes(&self) -> u64 {
        self.ring.bytes
    }

    pub fn messages_per_pair(&self) -> u64 {
        self.messages
    }

    /// On rank 0: lets the ranks that have nothing to measure go.
    pub fn dismiss_all_but(&mut self, ranks: BTreeSet<usize>) -> Result<()> {
        self.survey.broadcast(&ranks)?;
        Ok(())
    }

    /// On the other ranks: does as rank 0 says, until it has finished.
    pub fn follow(&mut self) -> Result<()> {
        if !self.survey.broadcast(&BTreeSet::<usize>::new())?.contains(&self.survey.rank()) {
            return Ok(());
        }
        while let Some(tasks) = self.survey.broadcast(&None::<Vec<Task>>)? {
            self.measure(&tasks)?;
        }
        self.counters().map(drop)
    }

    /// On rank 0: ends the run, and returns the port counters that rose on any rank.
    pub fn finish(&mut self) -> Result<Vec<PortCounter>> {
        self.survey.broadcast(&None::<Vec<Task>>)?;
        self.counters()
    }

    fn counters(&mut self) -> Result<Vec<PortCounter>> {
        let own: Vec<PortCounter> =
            self.nics.values().flat_map(|(_, watch)| watch.risen()).collect();
        Ok(self.survey.gather(&own)?.into_iter().flatten().flatten().flatten().collect())
    }

    /// On rank 0: has a round measured.
    pub fn lead(&mut self, tasks: Vec<Task>) -> Result<Outcome> {
        self.survey.broadcast(&Some(tasks.clone()))?;
        let by_rank = self.measure(&tasks)?;
        let ranks = tasks.iter().flat_map(|task| [task.from.rank, task.to.rank]);
        let mut outcome = Outcome {
            silent_ranks: ranks.filter(|&rank| by_rank[rank].is_none()).collect(),
            gb_per_s: vec![Err("its node stopped answering".to_owned()); tasks.len()],
            wrong_bytes: 0,
        };
        let mut reports: Vec<Report> = by_rank.into_iter().flatten().flatten().collect();
        reports.sort_by_key(|&((_, sending), _)| !sending);
        for ((task, sending), report) in reports {
            let verdict = &mut outcome.gb_per_s[task];
            match report {
                Ok((_, wrong @ 1..)) => {
                    outcome.wrong_bytes += wrong;
                    *verdict = Err(format!("{wrong} bytes arrived wrong"));
                }
                Ok((rate, _)) => rate.into_iter().for_each(|rate| *verdict = Ok(rate)),
                // A sender's error says more than its receiver's wait in vain.
                Err(error) if sending || verdict.is_ok() => *verdict = Err(error),
                Err(_) => {}
            }
        }
        Ok(outcome)
    }

    /// On rank 0 it returns every rank's reports.
    fn measure(&mut self, tasks: &[Task]) -> Result<Vec<Option<Vec<Report>>>> {
        let reports = if tasks.iter().any(|task| task.from.nic.is_some()) {
            self.measure_nics(tasks)?
        } else {
            self.measure_nvlinks(tasks)
        };
        Ok(self.survey.gather(&reports)?.unwrap_or_default())
    }

    fn measure_nics(&mut self, tasks: &[Task]) -> Result<Vec<Report>> {
        let mut opened = Vec::new();
        for (index, task) in tasks.iter().enumerate() {
            for (sending, end) in [(true, task.from), (false, task.to)] {
                if end.rank == self.survey.rank() {
                    opened.push(((index, sending), self.open(end, sending).map_err(text)));
                }
            }
        }
        let card = |end: &Result<Connection<B>, String>| {
            end.as_ref().map(Connection::card).map_err(String::clone)
        };
        let own: Vec<(EndId, Result<Card, String>)> =
            opened.iter().map(|(id, end)| (*id, card(end))).collect();
        let all: BTreeMap<_, _> =
            self.survey.gather(&own)?.into_iter().flatten().flatten().flatten().collect();
        let cards = self.survey.broadcast(&all)?;

        let start = |(id, connection): (EndId, Result<Connection<B>, String>)| {
            let peer = cards.get(&(id.0, !id.1)).cloned();
            let peer =
                peer.unwrap_or_else(|| Err("its partner's node stopped answering".to_owned()));
            (id, connection.and_then(|connection| self.start(connection, &peer?, id).map_err(text)))
        };
        let mut ends: Vec<(EndId, Result<Live<B>, String>)> =
            opened.into_iter().map(start).collect();
        let timeout = self.rank.session.options.timeout / 4;
        self.survey.barrier()?;
        let watch = || (self.survey.rank() == 0).then(self.rank.bottleneck).flatten();
        watch();
        self.drive(&mut ends, Transfer::is_passive, timeout);
        self.bottleneck = watch();
        self.survey.barrier()?;
        // Every sender is done, so a receiver's completion is there by now or will never come.
        self.drive(&mut ends, Transfer::is_done, timeout.min(Duration::from_millis(100)));

        let report = |(id, end): (EndId, Result<Live<B>, String>)| {
            (id, end.and_then(|mut live| self.report(&mut live, id).map_err(text)))
        };
        Ok(ends.into_iter().map(report).collect())
    }

    fn open(&mut self, end: End, sending: bool) -> Result<Connection<B>> {
        let index = end.nic.context("a round mixes NICs and NVLink")?;
        let (nic, _) = match self.nics.entry(index) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let placed = &self.seat.viability.topology().nics()[index];
                let settings = NicSettings { timeout: RETRY_TIMEOUT, ..self.seat.settings.nic };
                let nic = Nic::open_port(&self.rank.backend, &placed.name, placed.port, &settings)?;
                place.insert((nic.clone(), CounterWatch::start(nic)))
            }
        };
        let needs = Needs {
            qps: 1,
            send_depth: self.ring.slots as u32,
            recv_depth: 1,
            inline_bytes: 0,
            bytes: self.ring.used_bytes(u64::MAX),
            source: sending,
            target: !sending,
        };
        Connection::new(nic.clone(), end.gpu.map_or(MemoryKind::Host, MemoryKind::Gpu), &needs)
    }

    fn start(
        &self,
        mut connection: Connection<B>,
        peer: &Card,
        (task, sending): EndId,
    ) -> Result<Live<B>> {
        connection.connect(peer, self.ring.bytes)?;
        connection.reset(&self.ring, &self.ring.pattern(task as u64))?;
        let stream = (Verb::Write, self.ring, self.ring.slots);
        let transfer = Transfer::prepare(&connection, stream, self.messages, (sending, !sending))?;
        Ok(Live { connection, transfer })
    }

    /// Steps every end until it meets `goal`, fails, or nothing at all has happened for `timeout`.
    fn drive(
        &self,
        ends: &mut [(EndId, Result<Live<B>, String>)],
        goal: fn(&Transfer) -> bool,
        timeout: Duration,
    ) {
        let host = self.rank.backend.host();
        let mut deadline = host.now() + timeout;
        loop {
            let (mut busy, mut progressed, overdue) = (false, false, host.now() >= deadline);
            for (_, end) in ends.iter_mut() {
                let Some(live) = end.as_mut().ok().filter(|live| !goal(&live.transfer)) else {
                    continue;
                };
                match live.transfer.step(&live.connection) {
                    Ok(false) if overdue => {
                        *end = Err(format!(
                            "{}: nothing completed for {timeout:?}",
                            live.connection.ends()
                        ));
                    }
                    Ok(stepped) => (busy, progressed) = (true, progressed || stepped),
                    Err(error) => *end = Err(text(error)),
                }
            }
            match (busy, progressed) {
                (false, _) => return,
                (true, true) => deadline = host.now() + timeout,
                (true, false) => host.idle(deadline),
            }
        }
    }

    fn report(&self, live: &mut Live<B>, (task, sending): EndId) -> Result<(Option<f64>, u64)> {
        if !sending {
            let pattern = self.ring.pattern(task as u64);
            return Ok((None, live.connection.wrong_bytes(&self.ring, self.messages, &pattern)?));
        }
        let time_us =
            upper_median(live.transfer.samples_us()).context("the clock did not advance")?;
        Ok((Some(self.ring.bytes as f64 / time_us / 1e3), 0))
    }

    fn measure_nvlinks(&self, tasks: &[Task]) -> Vec<Report> {
        let own = tasks.iter().enumerate().filter(|(_, task)| task.from.rank == self.survey.rank());
        let measure = |(index, task): (usize, &Task)| {
            let gpus = task
                .from
                .gpu
                .zip(task.to.gpu)
                .ok_or_else(|| anyhow!("an end of NVLink has no GPU"));
            ((index, true), gpus.and_then(|(from, to)| self.copy(from, to, index)).map_err(text))
        };
        own.map(measure).collect()
    }

    fn copy(&self, from: usize, to: usize, task: usize) -> Result<(Option<f64>, u64)> {
        let (backend, driver) = (&self.rank.backend, self.rank.backend.gpu());
        ensure!(driver.enable_peer_access(from, to)?, "GPU {from} cannot reach GPU {to} directly");
        let mut source = Buffer::gpu(backend, from, NVLINK_BYTES)?;
        let mut target = Buffer::gpu(backend, to, NVLINK_BYTES)?;
        let pattern = Pattern::seeded(task as u64);
        source.fill(&pattern)?;
        target.fill(&Pattern::byte(0))?;
        let stream = Stream::new(backend, from)?;
        let (start, end) = (
            driver.create_event(from, EventKind::Timing)?,
            driver.create_event(from, EventKind::Timing)?,
        );
        stream.copy(&mut target, &source)?;
        driver.record_event(&start, stream.raw())?;
        for _ in 0..NVLINK_COPIES {
            stream.copy(&mut target, &source)?;
        }
        driver.record_event(&end, stream.raw())?;
        driver.synchronize_event(&end)?;
        let seconds = (driver.elapsed(&start, &end)? / NVLINK_COPIES).as_secs_f64();
        Ok((Some(NVLINK_BYTES as f64 / seconds / 1e9), target.compare(&pattern, 1)?))
    }
}
