//! A stream of messages, as a polled state machine. One end drives it; either end may receive it.

use std::time::Duration;

use anyhow::{Result, bail};
use gdrkit::{Backend, Host, Time};

use super::connection::{Finished, Request};
use super::{Connection, Ring, Verb};
use crate::bench::harness::SAMPLES;

/// One end's part in `messages` messages on each queue pair.
pub struct Transfer {
    verb: Verb,
    ring: Ring,
    depth: u64,
    signal_every: u64,
    requests: Vec<Count>,
    receives: Vec<Count>,
    /// When the first request was posted, then when each batch was seen to be done, with the number
    /// of requests done by then.
    marks: Vec<(Time, u64)>,
}

#[derive(Clone, Copy)]
struct Count {
    posted: u64,
    done: u64,
    total: u64,
}

impl Count {
    fn is_done(&self) -> bool {
        self.done == self.total
    }
}

impl Transfer {
    /// Posts the first receives. The other end must not [`step`](Self::step) before this.
    /// `driving` is whether this end posts the requests, and `driven` whether the other does.
    pub fn prepare<B: Backend>(
        connection: &Connection<B>,
        (verb, ring, depth): (Verb, Ring, u64),
        messages: u64,
        (driving, driven): (bool, bool),
    ) -> Result<Self> {
        // Only the last write is announced, which makes all of them visible (V23, G9).
        let receives = match verb {
            Verb::Send => messages,
            Verb::Write => 1,
            Verb::Read => 0,
        };
        let counts = |total| vec![Count { posted: 0, done: 0, total }; connection.qps()];
        let mut transfer = Self {
            verb,
            ring,
            depth,
            signal_every: (depth / 4).min(messages / SAMPLES / 4).max(1),
            requests: counts(if driving { messages } else { 0 }),
            receives: counts(if driven { receives } else { 0 }),
            marks: Vec::with_capacity(SAMPLES as usize + 1),
        };
        transfer.post_receives(connection)?;
        Ok(transfer)
    }

    fn post_receives<B: Backend>(&mut self, connection: &Connection<B>) -> Result<()> {
        for (qp, count) in self.receives.iter_mut().enumerate() {
            let until = count.total.min(count.done + self.ring.slots);
            if count.posted < until {
                connection.expect(&self.ring, self.verb, qp, count.posted..until)?;
                count.posted = until;
            }
        }
        Ok(())
    }

    /// Posts what there is room for and takes what has completed. Says whether anything had.
    pub fn step<B: Backend>(&mut self, connection: &Connection<B>) -> Result<bool> {
        if self.marks.is_empty() {
            self.marks.push((connection.host().now(), 0));
        }
        for (qp, count) in self.requests.iter_mut().enumerate() {
            let until = count.total.min(count.done + self.depth);
            // Coming back to poll now and then keeps the marks and the other queue pairs fair.
            for sequence in count.posted..until.min(count.posted + self.signal_every) {
                count.posted += 1;
                let last = count.posted == count.total;
                let request = Request {
                    verb: self.verb,
                    qp,
                    sequence,
                    signaled: last || count.posted.is_multiple_of(self.signal_every),
                    announced: last,
                };
                connection.post(&self.ring, request)?;
            }
        }
        let completed = connection.poll(|finished| match finished {
            Finished::Request { qp, sequence } => self.requests[qp].done = sequence + 1,
            Finished::Receive { qp } => self.receives[qp].done += 1,
        })?;
        if completed {
            self.mark(connection.host());
            self.post_receives(connection)?;
        }
        let has_room = |count: &Count| count.posted < count.total.min(count.done + self.depth);
        Ok(completed || self.requests.iter().any(has_room))
    }

    fn mark(&mut self, host: &impl Host) {
        let done: u64 = self.requests.iter().map(|count| count.done).sum();
        let total: u64 = self.requests.iter().map(|count| count.total).sum();
        let marked = self.marks.last().map_or(0, |&(_, done)| done);
        if done > marked && done * SAMPLES / total > marked * SAMPLES / total {
            self.marks.push((host.now(), done));
        }
    }

    /// Whether nothing is left that needs this end's CPU.
    pub fn is_passive(&self) -> bool {
        self.requests.iter().all(Count::is_done)
            && (self.verb != Verb::Send || self.receives.iter().all(Count::is_done))
    }

    pub fn is_done(&self) -> bool {
        self.requests.iter().chain(&self.receives).all(Count::is_done)
    }

    /// Steps until `goal` holds, and fails if nothing happens for `timeout`.
    pub fn run<B: Backend>(
        &mut self,
        connection: &Connection<B>,
        goal: fn(&Self) -> bool,
        timeout: Duration,
    ) -> Result<()> {
        let mut waiting = Waiting::new(timeout);
        while !goal(self) {
            let progressed = self.step(connection)?;
            waiting.after(connection, progressed)?;
        }
        Ok(())
    }

    /// From the first post to the last completion; zero if this end did not drive.
    pub fn elapsed(&self) -> Duration {
        let ends = self.marks.first().zip(self.marks.last());
        ends.map_or(Duration::ZERO, |(first, last)| last.0 - first.0)
    }

    /// The mean time of a message in each batch.
    pub fn samples_us(&self) -> Vec<f64> {
        let batch = |marks: &[(Time, u64)]| {
            (marks[1].0 - marks[0].0).as_secs_f64() * 1e6 / (marks[1].1 - marks[0].1) as f64
        };
        self.marks.windows(2).map(batch).filter(|&us| us > 0.0).collect()
    }
}

/// Idles in a polling loop, which reads the clock only when it finds nothing to do.
pub struct Waiting {
    timeout: Duration,
    deadline: Option<Time>,
}

impl Waiting {
    pub fn new(timeout: Duration) -> Self {
        let deadline = None;
        Self { timeout, deadline }
    }

    #[inline]
    pub fn after<B: Backend>(
        &mut self,
        connection: &Connection<B>,
        progressed: bool,
    ) -> Result<()> {
        if progressed {
            self.deadline = None;
            return Ok(());
        }
        let (host, timeout) = (connection.host(), self.timeout);
        let now = host.now();
        let deadline = *self.deadline.get_or_insert(now + timeout);
        if now >= deadline {
            bail!("{}: nothing completed for {timeout:?}", connection.ends());
        }
        host.idle(deadline);
        Ok(())
    }
}
