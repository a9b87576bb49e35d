//! Latency: half a ping-pong for sends and writes, and the whole round trip for reads.
//!
//! A write carries an immediate, as with perftest's `--write_with_imm`. Polling the last byte is
//! sound only on some NICs (V24), and a CPU cannot poll GPU memory at all.

use std::time::Duration;

use anyhow::Result;
use gdrkit::{Backend, Host, Time};

use super::connection::{Finished, Request};
use super::transfer::Waiting;
use super::{Connection, Needs, Ring, Verb};
use crate::bench::harness::latency_point;
use crate::bench::{Context, Refusal};
use crate::run_file::Point;

/// perftest's, for writes.
const INLINE_BYTES: u32 = 220;
/// With two receives posted, replacing one can wait until the answer is on its way.
pub const SLOTS: u64 = 2;
const SEND_DEPTH: u64 = 16;
/// The time of every iteration is kept.
const MAX_ITERATIONS: u64 = 50_000_000;

struct PingPong<'a, B: Backend> {
    connection: &'a Connection<B>,
    verb: Verb,
    ring: Ring,
    waiting: Waiting,
    completed: u64,
    received: u64,
}

impl<B: Backend> PingPong<'_, B> {
    fn wait(&mut self, goal: impl Fn(&Self) -> bool) -> Result<()> {
        while !goal(self) {
            let progressed = self.connection.poll(|finished| match finished {
                Finished::Request { .. } => self.completed += 1,
                Finished::Receive { .. } => self.received += 1,
            })?;
            self.waiting.after(self.connection, progressed)?;
        }
        Ok(())
    }

    fn post(&mut self, sequence: u64) -> Result<()> {
        self.wait(|this| sequence - this.completed < SEND_DEPTH)?;
        let request = Request { verb: self.verb, qp: 0, sequence, signaled: true, announced: true };
        self.connection.post(&self.ring, request)
    }

    /// Posts the receive of one message, if that is among the `rounds`.
    fn expect(&self, sequence: u64, rounds: u64) -> Result<()> {
        if self.verb == Verb::Read || sequence >= rounds {
            return Ok(());
        }
        self.connection.expect(&self.ring, self.verb, 0, sequence..sequence + 1)
    }

    /// Rank 0's part. It returns the time at the end of each round.
    fn ping(&mut self, rounds: u64) -> Result<Vec<Time>> {
        let mut ends = Vec::with_capacity(rounds as usize);
        for round in 0..rounds {
            self.post(round)?;
            self.expect(round + 1, rounds)?;
            match self.verb {
                Verb::Read => self.wait(|this| this.completed > round)?,
                Verb::Write | Verb::Send => self.wait(|this| this.received > round)?,
            }
            ends.push(self.connection.host().now());
        }
        self.wait(|this| this.completed == rounds)?;
        Ok(ends)
    }

    fn pong(&mut self, rounds: u64) -> Result<()> {
        self.expect(1, rounds)?;
        for round in 0..rounds {
            self.wait(|this| this.received > round)?;
            self.post(round)?;
            self.expect(round + SLOTS, rounds)?;
        }
        self.wait(|this| this.completed == rounds)
    }
}

/// On rank 0, the time of each of `count` round trips. One more goes first, to bring the ranks into step.
fn round_trips<B: Backend>(
    cx: &Context<'_, B>,
    connection: &Connection<B>,
    (verb, ring): (Verb, Ring),
    count: u64,
) -> Result<(Vec<Duration>, Option<String>)> {
    let (rounds, timeout) = (count + 1, cx.options.timeout);
    let mut game = PingPong {
        connection,
        verb,
        ring,
        waiting: Waiting::new(timeout),
        completed: 0,
        received: 0,
    };
    game.expect(0, rounds)?;
    cx.job.barrier()?;
    let (mut ends, mut bottleneck) = (Vec::new(), None);
    match (cx.job.rank(), verb) {
        (0, _) => (ends, bottleneck) = cx.watching(|| game.ping(rounds))?,
        (_, Verb::Read) => {}
        _ => game.pong(rounds)?,
    }
    cx.job.with_timeout(timeout + super::longest_time(rounds, ring.bytes)).barrier()?;
    Ok((ends.windows(2).map(|pair| pair[1] - pair[0]).collect(), bottleneck))
}

/// Refuses more rounds than a ping-pong can keep the times of.
pub fn check_rounds<B: Backend>(cx: &Context<'_, B>) -> Result<()> {
    if cx.options.iterations.max(cx.options.warmup) > Some(MAX_ITERATIONS) {
        return Err(
            Refusal(format!("{} takes at most {MAX_ITERATIONS} iterations", cx.what)).into()
        );
    }
    Ok(())
}

pub fn latency<B: Backend>(cx: &mut Context<'_, B>, verb: Verb) -> Result<()> {
    let (options, rank, sizes) = (cx.options, cx.job.rank() as u64, cx.sizes());
    check_rounds(cx)?;
    let ring_of = |bytes| Ring::new(bytes, 1, SLOTS, SLOTS);
    let needs = Needs {
        qps: 1,
        send_depth: SEND_DEPTH as u32,
        recv_depth: SLOTS as u32,
        inline_bytes: options.inline_bytes.unwrap_or(INLINE_BYTES),
        bytes: ring_of(sizes[sizes.len() - 1]).used_bytes(SLOTS),
        source: verb != Verb::Read || rank == 1,
        target: verb != Verb::Read || rank == 0,
    };
    let mut connection = super::connect(cx, &needs)?;
    let legs = cx.what.turns();
    let mut messages = 0;
    for ring in sizes.into_iter().map(ring_of) {
        let mut run = |connection: &Connection<B>, count| {
            messages += (count + 1) * legs;
            round_trips(cx, connection, (verb, ring), count)
        };
        connection.reset(&ring, &ring.pattern(rank))?;
        let iterations = cx.iterations(|count| Ok(run(&connection, count)?.0.iter().sum()))?;
        if let Some(warmup @ 1..) = options.warmup {
            run(&connection, warmup)?;
        }
        connection.reset(&ring, &ring.pattern(rank))?;
        let (times, bottleneck) = run(&connection, iterations)?;
        let wrong = cx.sum(connection.wrong_bytes(&ring, SLOTS, &ring.pattern(1 - rank))?)?;
        let one_leg_us = |time: &Duration| time.as_secs_f64() * 1e6 / legs as f64;
        let times_us: Vec<f64> = times.iter().map(one_leg_us).collect();
        cx.point(Point { wrong: Some(wrong), bottleneck, ..latency_point(ring.bytes, &times_us) });
        cx.edit(|result| result.messages = messages);
    }
    Ok(())
}
