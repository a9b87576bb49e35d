//! One rank's end of the channel that is measured.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use gdrkit::channel::{Channel, Endpoint, Event, Lane};
use gdrkit::memory::{Buffer, MemoryKind, Stream};
use gdrkit::workspace::{self, Workspace};
use gdrkit::{Backend, Host, Time};

use crate::bench::Context;

/// The endpoint is dropped first, which takes the buffers back from the devices.
pub struct Link<B: Backend> {
    pub channel: Channel<B>,
    pub endpoint: Endpoint<B>,
    pub workspace: Workspace<B>,
    /// Transfers of GPU memory follow this stream, as a caller's would. It stays idle.
    pub stream: Option<Stream<B>>,
    pub rank: u64,
    pub timeout: Duration,
    /// The data messages that this rank has sent.
    pub messages: Cell<u64>,
    backend: B,
    events: RefCell<Vec<Event<B>>>,
    /// What the peer has sent from its next calls of [`meet`](Self::meet).
    greetings: RefCell<VecDeque<Vec<u8>>>,
}

impl<B: Backend> Link<B> {
    /// Connects the two ranks, and starts the result.
    pub fn open(cx: &mut Context<'_, B>) -> Result<Self> {
        let (backend, timeout) = (cx.backend.clone(), cx.options.timeout);
        let config = super::config(cx)?.timeout(timeout);
        let config = config.listen(cx.job.address()).token(cx.job.secret());
        let parts = || -> Result<_> {
            let stream = match cx.memory() {
                MemoryKind::Gpu(gpu) => Some(Stream::new(&backend, gpu)?),
                _ => None,
            };
            let workspace = Workspace::new(&backend, workspace::Config::on(cx.memory()))?;
            Ok((Endpoint::new(&backend, config)?, workspace, stream))
        };
        let (endpoint, workspace, stream) = cx.agree(parts())?;
        let addresses = cx.job.all_gather(&endpoint.address())?;
        let link = Self {
            channel: endpoint.channel(&addresses[1 - cx.job.rank()]),
            endpoint,
            workspace,
            stream,
            rank: cx.job.rank() as u64,
            timeout,
            messages: Cell::new(0),
            backend,
            events: RefCell::default(),
            greetings: RefCell::default(),
        };
        cx.agree(link.try_lane())?;
        let rails = cx.options.rails;
        cx.begin(|result| rails.into_iter().for_each(|it| result.set("rails", it)));
        link.describe(cx)?;
        link.limit_to_rails(cx);
        Ok(link)
    }

    /// Swaps a word, so that the lane is known, and one that cannot be had fails both ranks alike.
    fn try_lane(&self) -> Result<()> {
        let scope = self.workspace.enter();
        let mut word = scope.alloc(8)?;
        word.write(0, &[0; 8])?;
        let received = self.channel.recv(scope.alloc(8)?, None);
        let (sent, received) = (self.channel.send(word, None).wait(), received.wait());
        sent.and(received).map_err(|failed| failed.error)?;
        self.meet(&[]).map(drop)
    }

    /// Brings the result's lane and number of messages up to date.
    pub fn describe(&self, cx: &mut Context<'_, B>) -> Result<()> {
        let lanes = self.channel.lanes();
        let names: BTreeSet<_> = lanes.iter().map(|it| it.lane.to_string()).collect();
        let messages = cx.sum(self.messages.get())?;
        cx.edit(|result| {
            result.lane = Some(Vec::from_iter(names).join("+"));
            result.messages = messages;
        });
        Ok(())
    }

    fn limit_to_rails(&self, cx: &mut Context<'_, B>) {
        let on_rails = |lane| matches!(lane, Lane::Gdr | Lane::Rdma | Lane::StagedRdma);
        if !self.channel.lanes().iter().any(|it| on_rails(it.lane)) {
            return;
        }
        cx.limit_to_line_rate();
        let (rails, asked) = (self.channel.rails().len(), cx.options.rails.unwrap_or(0));
        cx.edit(|result| {
            if rails > 1 {
                result.limit_gb_per_s = result.limit_gb_per_s.map(|one| one * rails as f64);
                let one = result.limit_name.take();
                result.limit_name = one.map(|one| format!("{rails} × {one}"));
            }
            if rails < asked {
                let note = format!("--rails {asked}: the two ranks have only {rails}");
                result.notes.push(note);
            }
        });
    }

    pub fn now(&self) -> Time {
        self.backend.host().now()
    }

    /// Waits until something has happened, and hands `done` each operation that has finished.
    #[inline]
    pub fn wait(&self, mut done: impl FnMut(u64, Buffer<B>)) -> Result<()> {
        let (mut events, mut deadline) = (self.events.borrow_mut(), None);
        loop {
            self.endpoint.poll(&mut events);
            if !events.is_empty() {
                break;
            }
            let now = self.now();
            let deadline = *deadline.get_or_insert(now + self.timeout);
            if now >= deadline {
                bail!("nothing completed on the channel for {:?}", self.timeout);
            }
            self.endpoint.idle(deadline);
        }
        for event in events.drain(..) {
            match event {
                Event::Done { token, result, buffer } => {
                    result?;
                    done(token, buffer.context("a transfer has lost its buffer")?);
                }
                Event::Message { bytes, .. } => self.greetings.borrow_mut().push_back(bytes),
                Event::Gone { error, .. } => return Err(error.into()),
                _ => {}
            }
        }
        Ok(())
    }

    /// Swaps a few bytes with the peer. Unlike the job's barrier it keeps the channel going, and it
    /// follows the receives that were submitted before it.
    pub fn meet_handling(
        &self,
        greeting: &[u8],
        mut done: impl FnMut(u64, Buffer<B>),
    ) -> Result<Vec<u8>> {
        self.channel.notify(greeting)?;
        loop {
            if let Some(theirs) = self.greetings.borrow_mut().pop_front() {
                return Ok(theirs);
            }
            self.wait(&mut done)?;
        }
    }

    /// [`meet_handling`](Self::meet_handling), when no transfer of a batch is pending.
    pub fn meet(&self, greeting: &[u8]) -> Result<Vec<u8>> {
        self.meet_handling(greeting, |_, _| {})
    }

    /// Ends a timed run. A rank that only receives takes the sender's time, which ends later.
    pub fn finish(&self, sending: Option<Duration>) -> Result<Duration> {
        let own_ns = sending.map_or(0, |time| time.as_nanos() as u64);
        let theirs = self.meet(&own_ns.to_le_bytes())?;
        let their_ns = u64::from_le_bytes(theirs[..].try_into()?);
        Ok(sending.unwrap_or(Duration::from_nanos(their_ns)))
    }
}
