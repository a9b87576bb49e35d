//! Sends and receives of one size, as a stream or as a ping-pong.
//!
//! Both sides use their buffers in turn, and there is one source more than there are targets. So a
//! target's contents change with every message, and a stale or misplaced payload shows at the end.

use std::time::Duration;

use anyhow::Result;
use gdrkit::memory::Buffer;
use gdrkit::{Backend, Pattern};

use super::Link;
use crate::bench::verbs::Ring;

/// Marks a receive's token. The other bits are the buffer's place.
const RECEIVE: u64 = 1 << 63;

/// The buffers of one direction. One that is in flight leaves its place empty.
struct Turns<B: Backend> {
    buffers: Vec<Option<Buffer<B>>>,
    submitted: u64,
    finished: u64,
}

impl<B: Backend> Turns<B> {
    fn new(link: &Link<B>, bytes: u64, contents: impl Iterator<Item = Pattern>) -> Result<Self> {
        let filled = |pattern| {
            let mut buffer = link.workspace.alloc(bytes)?;
            buffer.fill(&pattern)?;
            Ok(Some(buffer))
        };
        Ok(Self {
            buffers: contents.map(filled).collect::<Result<_>>()?,
            submitted: 0,
            finished: 0,
        })
    }

    /// The next message's buffer and its place, unless `until` are submitted or that is in flight.
    #[inline]
    fn next(&mut self, until: u64) -> Option<(Buffer<B>, u64)> {
        let place = (self.submitted).checked_rem(self.buffers.len() as u64)?;
        let buffer = self.buffers[place as usize].take_if(|_| self.submitted < until)?;
        self.submitted += 1;
        Some((buffer, place))
    }

    /// How many will have been submitted after `count` more, if this rank has a part in them.
    fn after(&self, count: u64) -> u64 {
        self.submitted + if self.buffers.is_empty() { 0 } else { count }
    }
}

pub struct Traffic<'a, B: Backend> {
    link: &'a Link<B>,
    ring: Ring,
    sources: Turns<B>,
    targets: Turns<B>,
}

impl<'a, B: Backend> Traffic<'a, B> {
    pub fn new(link: &'a Link<B>, ring: Ring, (sends, receives): (bool, bool)) -> Result<Self> {
        let sources = (0..=ring.slots).filter(|_| sends);
        let sources = sources.map(|place| ring.pattern(2 * place + link.rank));
        let targets = (0..ring.slots).filter(|_| receives);
        Ok(Self {
            link,
            ring,
            sources: Turns::new(link, ring.bytes, sources)?,
            targets: Turns::new(link, ring.bytes, targets.map(|_| Pattern::byte(0)))?,
        })
    }

    /// Keeps the cost of a buffer's first use, such as its registration, out of what is timed.
    pub fn use_each_buffer(&mut self) -> Result<()> {
        self.stream(self.ring.slots + 1).map(drop)
    }

    /// Submits what there is room for, of the messages up to these numbers.
    #[inline]
    fn submit(&mut self, sends: u64, receives: u64) {
        let Link { channel, stream, .. } = self.link;
        let sends = sends.min(self.sources.finished + self.ring.slots);
        let mut batch = self.link.endpoint.batch();
        while let Some((buffer, place)) = self.sources.next(sends) {
            batch.send(channel, 0, buffer, stream, place);
        }
        while let Some((buffer, place)) = self.targets.next(receives) {
            batch.recv(channel, 0, buffer, stream, RECEIVE | place);
        }
    }

    #[inline]
    fn put_back(&mut self, token: u64, buffer: Buffer<B>) {
        let turns = match token & RECEIVE {
            0 => &mut self.sources,
            _ => &mut self.targets,
        };
        turns.buffers[(token & !RECEIVE) as usize] = Some(buffer);
        turns.finished += 1;
    }

    #[inline]
    fn wait(&mut self) -> Result<()> {
        (self.link).wait(|token, buffer| self.put_back(token, buffer))
    }

    /// Submits the first receives of `count` more messages, and waits until the peer has too.
    /// Returns the number of sends and of receives that there will have been at the end.
    fn start(&mut self, count: u64) -> Result<(u64, u64)> {
        let (link, sent) = (self.link, self.sources.submitted);
        let (sends, receives) = (self.sources.after(count), self.targets.after(count));
        link.messages.update(|messages| messages + sends - sent);
        self.submit(0, receives);
        link.meet_handling(&[], |token, buffer| self.put_back(token, buffer))?;
        Ok((sends, receives))
    }

    /// The time of `count` messages, from the first send to the end of the last.
    pub fn stream(&mut self, count: u64) -> Result<Duration> {
        let (sends, receives) = self.start(count)?;
        let start = self.link.now();
        while self.sources.finished < sends || self.targets.finished < receives {
            self.submit(sends, receives);
            self.wait()?;
        }
        let time = self.link.now() - start;
        let is_sender = !self.sources.buffers.is_empty();
        self.link.finish(is_sender.then_some(time))
    }

    /// On rank 0, the time of each of `count` round trips. One more goes first, to bring the ranks
    /// into step. A receive is replaced once the answer is on its way.
    pub fn ping_pong(&mut self, count: u64) -> Result<Vec<Duration>> {
        let (last, _) = self.start(count + 1)?;
        let serves = self.link.rank == 0;
        let mut ends = Vec::with_capacity(count as usize + 1);
        while self.sources.finished < last || self.targets.finished < last {
            let answered = self.targets.finished;
            self.submit(last.min(answered + u64::from(serves)), last);
            self.wait()?;
            if serves && self.targets.finished > answered {
                ends.push(self.link.now());
            }
        }
        self.link.meet(&[])?;
        Ok(ends.windows(2).map(|pair| pair[1] - pair[0]).collect())
    }

    /// The bytes in which the targets differ from the last message that each was to get.
    pub fn wrong_bytes(&self) -> Result<u64> {
        let (slots, end) = (self.ring.slots, self.targets.finished);
        let wrong_in = |message: u64| {
            let sent = self.ring.pattern(2 * (message % (slots + 1)) + 1 - self.link.rank);
            let target = self.targets.buffers[(message % slots) as usize].as_ref();
            Ok(target.expect("nothing is in flight").compare(&sent, 1)?)
        };
        (end.saturating_sub(slots)..end).map(wrong_in).sum()
    }
}
