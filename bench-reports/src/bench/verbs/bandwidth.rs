//! Bandwidth: rank 0 keeps a window of requests in flight, from the first post to the last completion.

use anyhow::Result;
use gdrkit::Backend;

use super::{Connection, Needs, Ring, Transfer, Verb};
use crate::bench::Context;
use crate::run_file::Point;

/// perftest's.
pub const DEPTH: u32 = 128;

struct Stream {
    verb: Verb,
    qps: u32,
    depth: u64,
    driving: bool,
    driven: bool,
    /// The requests that this rank has posted.
    posted: u64,
}

impl Stream {
    /// A receiver keeps more receives posted than the sender has sends, or it would fall behind.
    fn receives_per_send(&self) -> u64 {
        if self.verb == Verb::Send { 4 } else { 1 }
    }

    fn ring(&self, bytes: u64) -> Ring {
        let spare = self.receives_per_send();
        Ring::new(bytes, self.qps, 2 * spare.min(2), self.depth * spare)
    }

    fn run<B: Backend>(
        &mut self,
        cx: &Context<'_, B>,
        connection: &Connection<B>,
        ring: Ring,
        messages: u64,
    ) -> Result<(Transfer, Option<String>)> {
        let depth = self.depth.min(ring.slots / self.receives_per_send().min(2));
        let roles = (self.driving, self.driven);
        let mut transfer =
            Transfer::prepare(connection, (self.verb, ring, depth), messages, roles)?;
        let timeout = cx.options.timeout;
        cx.job.barrier()?;
        let ((), bottleneck) =
            cx.watching(|| transfer.run(connection, Transfer::is_passive, timeout))?;
        let all = messages * u64::from(self.qps);
        let patience = timeout + super::longest_time(all, ring.bytes);
        cx.job.with_timeout(patience).barrier()?;
        transfer.run(connection, Transfer::is_done, timeout)?;
        self.posted += u64::from(self.driving) * all;
        Ok((transfer, bottleneck))
    }
}

pub fn bandwidth<B: Backend>(cx: &mut Context<'_, B>, verb: Verb) -> Result<()> {
    let (options, rank) = (cx.options, cx.job.rank() as u64);
    let depth = options.depth.unwrap_or(DEPTH);
    let mut stream = Stream {
        verb,
        qps: options.qps.unwrap_or(1),
        depth: depth.into(),
        driving: rank == 0 || options.bidirectional,
        driven: rank == 1 || options.bidirectional,
        posted: 0,
    };
    let (source, target) = match verb {
        Verb::Read => (stream.driven, stream.driving),
        Verb::Write | Verb::Send => (stream.driving, stream.driven),
    };
    let rings: Vec<Ring> = cx.sizes().into_iter().map(|bytes| stream.ring(bytes)).collect();
    let needs = Needs {
        qps: stream.qps,
        send_depth: depth,
        recv_depth: if verb == Verb::Send { rings[0].slots as u32 } else { 1 },
        inline_bytes: options.inline_bytes.unwrap_or(0),
        bytes: rings.iter().map(|ring| ring.used_bytes(u64::MAX)).max().unwrap_or(0),
        source,
        target,
    };
    let mut connection = super::connect(cx, &needs)?;
    cx.edit(|result| {
        if options.bidirectional {
            result.set("bidirectional", true);
        }
        if let Some(depth) = options.depth {
            result.set("depth", depth);
        }
    });

    for ring in rings {
        connection.reset(&ring, &ring.pattern(rank))?;
        let iterations =
            cx.iterations(|count| Ok(stream.run(cx, &connection, ring, count)?.0.elapsed()))?;
        let warmup = options.warmup.unwrap_or(ring.slots.min(iterations));
        if warmup > 0 {
            stream.run(cx, &connection, ring, warmup)?;
        }
        connection.reset(&ring, &ring.pattern(rank))?;
        let (timed, bottleneck) = stream.run(cx, &connection, ring, iterations)?;
        let wrong = connection.wrong_bytes(&ring, iterations, &ring.pattern(1 - rank))?;

        let messages = (iterations * u64::from(stream.qps)) as f64;
        let time_us = (timed.elapsed().as_secs_f64() * 1e6 / messages).max(1e-6);
        let own = Point::new(ring.bytes, time_us);
        let own_rate = if stream.driving { own.gb_per_s } else { 0.0 };
        let add = |a: (f64, u64, u64), b: (f64, u64, u64)| (a.0 + b.0, a.1 + b.1, a.2 + b.2);
        let (gb_per_s, wrong, posted) = cx.job.all_reduce((own_rate, wrong, stream.posted), add)?;
        cx.point(Point {
            gb_per_s,
            wrong: Some(wrong),
            iterations: Some(iterations),
            // In virtual time, batches differ only by when the completions were polled.
            samples_us: if cx.simulated { Vec::new() } else { timed.samples_us() },
            bottleneck,
            ..own
        });
        cx.edit(|result| result.messages = posted);
    }
    Ok(())
}
