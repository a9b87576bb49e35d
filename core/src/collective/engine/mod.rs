//! The polled state machine that runs the operations of a communicator and its groups.
//!
//! The first failure stops everything: the channels are closed, and each operation ends as soon as
//! no device can touch its buffers.

mod driver;
mod execution;
mod local;
mod peers;
mod porters;
mod watch;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use slab::Slab;

pub(super) use driver::Driver;
pub(super) use execution::Order;
pub(super) use peers::Members;

use super::work::Ledger;
use super::{Cause, Config};
use crate::channel::{self, Endpoint, Event};
use crate::job::{Job, Mailbox, grace};
use crate::memory::Buffer;
use crate::{Backend, Host, Time};
use driver::Inbox;
use execution::{Execution, Means, Token};
use local::Processor;
use peers::Peers;
use porters::Porters;
use watch::{Alarm, Watch};

/// What communicators tell the engine. `id` names a group, and is the same on all its ranks.
pub(super) enum Command<B: Backend> {
    Open {
        id: u64,
        members: Members,
        ledger: Arc<Ledger<B::Host>>,
        flag: Option<Buffer<B>>,
    },
    Run {
        id: u64,
        order: Box<Order<B>>,
    },
    /// Its operations have all ended.
    Close {
        id: u64,
        collectives: u64,
    },
    Fail(Cause),
    Stop,
}

/// One communicator's queue.
struct Group<B: Backend> {
    id: u64,
    members: Members,
    running: Option<Execution<B>>,
    queued: VecDeque<Box<Order<B>>>,
    ended: u64,
    /// What `flag` holds.
    released: u64,
    /// How many collective calls have started.
    collectives: u64,
    /// The first collective call that some rank will never make, and that rank.
    departure: Option<(u64, usize)>,
    /// When the running operation last got anywhere, and what has been done about that since.
    progressed: Time,
    alarm: Alarm,
    ledger: Arc<Ledger<B::Host>>,
    flag: Option<Buffer<B>>,
}

impl<B: Backend> Group<B> {
    fn pending(&self) -> impl Iterator<Item = &Order<B>> {
        let running = self.running.iter().map(|execution| &*execution.order);
        running.chain(self.queued.iter().map(|order| &**order))
    }

    /// Gives the oldest operation's buffers back, and releases its stream.
    fn end(&mut self, host: &B::Host, order: Order<B>) {
        order.release();
        self.ended += 1;
        self.release_streams(host, self.ended);
        self.ledger.end_one();
    }

    /// Lets the streams of the first `count` operations go on.
    fn release_streams(&mut self, host: &B::Host, count: u64) {
        if let Some(flag) = self.flag.as_ref().filter(|_| count > self.released) {
            self.released = count;
            // SAFETY: the group holds the word, which starts an allocation of pinned memory.
            unsafe { host.store_flag(flag.span().ptr, count) };
        }
    }
}

enum Health {
    Well,
    /// A channel has broken. That may be the mere effect of a failure whose news is on its way.
    Doubtful {
        cause: Cause,
        until: Time,
    },
    Failed {
        cause: Cause,
        /// When every device should have let go of the buffers.
        quiet_by: Time,
    },
}

pub(super) struct Engine<B: Backend> {
    backend: B,
    rank: usize,
    timeout: Duration,
    commands: Option<Inbox<B>>,
    groups: Slab<Group<B>>,
    health: Health,
    /// When to give up waiting for other ranks to stop, once this one has been told to.
    stop_by: Option<Time>,
    events: Vec<Event<B>>,
    processor: Processor<B>,
    peers: Peers<B>,
    porters: Porters<B>,
    endpoint: Arc<Endpoint<B>>,
    /// What the endpoint was made with.
    settings: channel::Config,
    watch: Watch<B::Host>,
}

impl<B: Backend> Engine<B> {
    /// The job's next call must follow, on every rank, before the engine turns.
    pub fn new(backend: &B, job: &Job<B::Host>, config: &Config) -> Result<Self, Cause> {
        let timeout = config.timeout.unwrap_or(job.timeout());
        let channel = config
            .channel
            .clone()
            .listen(job.address())
            .token(job.secret())
            .flush_for_waiting_work()
            .timeout(timeout)
            // A broken link is then named before the ranks that wait behind it time out.
            .peer_timeout(config.channel.peer_timeout.min(timeout / 2));
        let endpoint = Endpoint::new(backend, channel.clone());
        Ok(Self {
            backend: backend.clone(),
            rank: job.rank(),
            timeout,
            commands: None,
            groups: Slab::new(),
            health: Health::Well,
            stop_by: None,
            events: Vec::new(),
            endpoint: Arc::new(endpoint.map_err(Cause::Endpoint)?),
            processor: Processor::new(backend, config.channel.gpu)?,
            peers: Peers::new(),
            porters: Porters::start(backend, &channel, 0)?,
            settings: channel,
            watch: Watch::new(Mailbox::open(job)),
        })
    }

    pub fn has_nics(&self) -> bool {
        !self.endpoint.nics().is_empty()
    }

    /// All ranks hire equally many. `gpu` is that whose memory they are to carry, if any.
    pub fn hire_porters(&mut self, count: usize, gpu: Option<usize>) -> Result<(), Cause> {
        let mut settings = self.settings.clone();
        settings.gpu = gpu;
        // A stripe needs no further threads.
        settings.tcp_connections = 0;
        self.porters = Porters::start(&self.backend, &settings, count)?;
        Ok(())
    }

    /// Does all that can be done now, and says until when to idle. `None` once it has stopped.
    fn turn(&mut self) -> Option<Time> {
        self.take_commands();
        let now = self.backend.host().now();
        self.take_completions(now);
        let deadline = loop {
            for slot in 0..self.groups.capacity() {
                if let Err(cause) = self.advance(slot, now) {
                    self.fail(cause);
                    self.drain(slot);
                }
            }
            if let Some(deadline) = self.keep_watch(now) {
                break deadline;
            }
        };
        let Some(stop_by) = self.stop_by.filter(|_| !self.is_running()) else {
            return Some(deadline);
        };
        let stays = matches!(self.health, Health::Well) && now < stop_by && !self.watch.may_leave();
        stays.then_some(deadline.min(stop_by))
    }

    fn is_running(&self) -> bool {
        self.groups.iter().any(|(_, group)| group.pending().next().is_some())
    }

    fn take_commands(&mut self) {
        while let Some(command) = self.commands.as_ref().and_then(|it| it.take()) {
            self.obey(command);
        }
    }

    fn slot(&self, id: u64) -> Option<usize> {
        self.groups.iter().find(|(_, it)| it.id == id).map(|(slot, _)| slot)
    }

    fn obey(&mut self, command: Command<B>) {
        let open = "a communicator's commands lie between its opening and its closing";
        match command {
            Command::Open { id, members, ledger, flag } => {
                if let Health::Failed { cause, .. } = &self.health {
                    ledger.fail(cause, None);
                }
                self.groups.insert(Group {
                    id,
                    members,
                    running: None,
                    queued: VecDeque::new(),
                    ended: 0,
                    released: 0,
                    collectives: 0,
                    departure: None,
                    progressed: Time::ZERO,
                    alarm: Alarm::Quiet,
                    ledger,
                    flag,
                });
            }
            Command::Run { id, order } => {
                let slot = self.slot(id).expect(open);
                self.groups[slot].queued.push_back(order);
            }
            Command::Close { id, collectives } => {
                let group = self.groups.remove(self.slot(id).expect(open));
                group.flag.into_iter().for_each(Buffer::drop_elsewhere);
                self.announce_departure(id, collectives);
            }
            Command::Fail(cause) => self.fail(cause),
            Command::Stop => self.stop_by = Some(self.backend.host().now() + self.timeout),
        }
    }

    fn take_completions(&mut self, now: Time) {
        let mut events = std::mem::take(&mut self.events);
        self.endpoint.poll(&mut events);
        for event in events.drain(..) {
            if let Event::Done { token, result, .. } = event {
                self.transfer_ended(bytemuck::cast(token), result, now);
            }
        }
        self.events = events;
        while let Some((token, result)) = self.porters.delivered() {
            self.transfer_ended(token, result, now);
        }
        while let Some((token, result)) = self.processor.finished() {
            self.progressed(token, now).local_steps_ended(token);
            if let Err(error) = result {
                self.fail(error.into());
            }
        }
    }

    fn transfer_ended(&mut self, token: Token, result: Result<(), channel::Error>, now: Time) {
        let peer = self.progressed(token, now).transfer_ended(token);
        if let Err(error) = result {
            self.transfer_failed(peer, error, now);
        }
    }

    fn progressed(&mut self, token: Token, now: Time) -> &mut Execution<B> {
        let group = &mut self.groups[token.group.into()];
        group.progressed = now;
        group.running.as_mut().expect("an operation outlives its steps")
    }

    /// Runs a group's operations, one after another, as far as they go.
    fn advance(&mut self, slot: usize, now: Time) -> Result<(), Cause> {
        let group = match (&self.health, self.groups.get_mut(slot)) {
            (Health::Well, Some(group)) => group,
            (Health::Failed { .. }, Some(_)) => {
                self.drain(slot);
                return Ok(());
            }
            _ => return Ok(()),
        };
        let mut means = Means {
            endpoint: &self.endpoint,
            peers: &mut self.peers,
            porters: &mut self.porters,
            processor: &mut self.processor,
        };
        loop {
            if let Some(execution) = &mut group.running {
                execution.advance(&mut means)?;
                let Some(finished) = group.running.take_if(|it| it.is_finished()) else {
                    return Ok(());
                };
                group.end(self.backend.host(), *finished.order);
            }
            let is_due = match group.queued.front() {
                Some(order) => order.fence.as_ref().map_or(Ok(true), |fence| fence.poll())?,
                None => false,
            };
            let Some(order) = group.queued.pop_front_if(|_| is_due) else {
                return Ok(());
            };
            group.collectives += u64::from(order.call.is_some());
            (group.progressed, group.alarm) = (now, Alarm::Quiet);
            group.running = Some(Execution::new(order, group.members.clone(), slot as u16));
        }
    }

    /// After a failure, ends a group's operations once no device touches their buffers.
    fn drain(&mut self, slot: usize) {
        let group = &mut self.groups[slot];
        if group.running.as_ref().is_none_or(Execution::is_quiet) {
            let running = group.running.take().map(|execution| execution.order);
            for order in running.into_iter().chain(std::mem::take(&mut group.queued)) {
                group.end(self.backend.host(), *order);
            }
        }
    }

    /// Fails for a cause that this rank has found, and tells the others.
    fn fail(&mut self, cause: Cause) {
        if !matches!(self.health, Health::Failed { .. }) {
            let fault = cause.told_by(self.rank);
            // The news goes ahead of the broken channels that it explains.
            self.watch.announce(fault);
            self.stop_for(cause);
        }
    }

    fn stop_for(&mut self, cause: Cause) {
        if matches!(self.health, Health::Failed { .. }) {
            return;
        }
        tracing::warn!(rank = self.rank, %cause, "the communicator has failed");
        for (_, group) in &self.groups {
            group.ledger.fail(&cause, group.pending().next().map(|order| order.origin));
        }
        self.peers.close_all();
        let quiet_by = self.backend.host().now() + self.settings.peer_timeout + grace(self.timeout);
        self.health = Health::Failed { cause, quiet_by };
        // Groups that this turn has passed already must be drained in the next.
        self.backend.host().wake_idlers();
    }
}
