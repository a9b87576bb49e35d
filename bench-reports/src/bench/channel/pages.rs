//! `channel-bw --pages`: one-sided writes of scattered pages, as a paged KV cache needs.
//!
//! Only every other page of a region is used, so no two are adjacent and none can be merged. Each
//! side goes through its pages in a shuffled order, and the source has one more than the target, so
//! a target's contents change with every write.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::Result;
use gdrkit::channel::{Descriptor, Notice, Operation, Region, Rights, Segment};
use gdrkit::memory::Buffer;
use gdrkit::{Backend, Pattern};

use super::Link;
use crate::bench::Context;
use crate::bench::verbs::{DEPTH, Ring};
use crate::run_file::Point;

/// The pages in flight are divided among this many writes.
const WRITES_IN_FLIGHT: u64 = 4;
/// Each side has this many times the pages that are in flight, if there is room.
const POOL_FACTOR: u64 = 8;
const COUNTER: u32 = 0;

struct Pages<'a, B: Backend> {
    link: &'a Link<B>,
    ring: Ring,
    depth: u64,
    source: Option<(Region<B>, Descriptor)>,
    target: Option<Region<B>>,
    source_order: Vec<u64>,
    target_order: Vec<u64>,
    written: u64,
}

/// The first `count` even numbers, in an order that only `seed` decides.
fn shuffled(count: u64, seed: u64) -> Vec<u64> {
    let mut pages: Vec<u64> = (0..count).map(|page| 2 * page).collect();
    fastrand::Rng::with_seed(seed).shuffle(&mut pages);
    pages
}

/// Visits a buffer page by page.
fn each_page<B: Backend>(
    buffer: &mut Buffer<B>,
    page_bytes: u64,
    mut visit: impl FnMut(u64, &mut Buffer<B>) -> Result<()>,
) -> Result<()> {
    let mut rest = buffer.split_off(0);
    for index in 0..rest.len() / page_bytes {
        let mut page = rest.split_to(page_bytes);
        visit(index, &mut page)?;
        buffer.join(page).expect("the parts are adjacent");
    }
    Ok(())
}

impl<'a, B: Backend> Pages<'a, B> {
    /// A region of `used` pages and as many gaps, in which `contents` says what each holds.
    fn expose(
        link: &Link<B>,
        (used, page_bytes): (u64, u64),
        contents: impl Fn(u64) -> Pattern,
    ) -> Result<Region<B>> {
        let mut buffer = link.workspace.alloc(2 * used * page_bytes)?;
        each_page(&mut buffer, page_bytes, |index, page| Ok(page.fill(&contents(index))?))?;
        Ok(link.endpoint.expose(buffer, Rights::Write)?)
    }

    fn new(
        cx: &Context<'_, B>,
        link: &'a Link<B>,
        bytes: u64,
        (sends, receives): (bool, bool),
    ) -> Result<Self> {
        let depth = u64::from(cx.options.depth.unwrap_or(DEPTH));
        let ring = Ring::new(bytes, 1, 2, POOL_FACTOR * depth);
        let payload = |page| ring.pattern(2 * page + link.rank);
        let source = sends.then(|| Self::expose(link, (ring.slots + 1, bytes), payload));
        let source = cx.agree(source.transpose())?;
        let target =
            receives.then(|| Self::expose(link, (ring.slots, bytes), |_| Pattern::byte(0)));
        let target = cx.agree(target.transpose())?;
        let targets = cx.job.all_gather(&target.as_ref().map(Region::descriptor))?;
        Ok(Self {
            link,
            ring,
            depth: depth.min(ring.slots),
            source: source.zip(targets[1 - cx.job.rank()]),
            target,
            source_order: shuffled(ring.slots + 1, 1),
            target_order: shuffled(ring.slots, 2),
            written: 0,
        })
    }

    /// Where page number `sequence` comes from, and where it goes.
    fn route(&self, sequence: u64) -> (u64, u64) {
        let pick = |order: &[u64]| order[(sequence % order.len() as u64) as usize];
        (pick(&self.source_order), pick(&self.target_order))
    }

    /// The time of `count` pages, from the first write to the end of the last.
    fn write(&mut self, count: u64) -> Result<Duration> {
        let (link, end) = (self.link, self.written + count);
        link.meet(&[])?;
        let start = link.now();
        let mut time = None;
        if let Some((source, target)) = &self.source {
            let per_write = (self.depth / WRITES_IN_FLIGHT).max(1);
            let mut in_flight = VecDeque::new();
            for first in (self.written..end).step_by(per_write as usize) {
                if in_flight.len() as u64 == self.depth / per_write {
                    in_flight.pop_front().map_or(Ok(()), Operation::wait)?;
                }
                let pages = (first..end.min(first + per_write)).map(|sequence| {
                    let (from, to) = self.route(sequence);
                    Segment::page(self.ring.bytes, from, to)
                });
                let notice = Notice::count(COUNTER);
                in_flight.push_back((link.channel).write(
                    source,
                    target,
                    pages,
                    notice,
                    &link.stream,
                ));
            }
            in_flight.into_iter().try_for_each(Operation::wait)?;
            time = Some(link.now() - start);
            link.messages.update(|messages| messages + count);
        }
        if self.target.is_some() {
            link.endpoint.expect(COUNTER, count).wait()?;
        }
        self.written = end;
        link.finish(time)
    }

    /// The bytes in which the target differs from the last page that each place was to get, or from
    /// zero in the gaps.
    fn wrong_bytes(mut self) -> Result<u64> {
        let mut wrong = 0;
        if let Some(target) = self.target.take() {
            let mut sources = vec![None; 2 * self.target_order.len()];
            for sequence in self.written.saturating_sub(self.ring.slots)..self.written {
                let (from, to) = self.route(sequence);
                sources[to as usize] = Some(from);
            }
            let mut buffer = target.revoke().wait().map_err(|failed| failed.error)?;
            each_page(&mut buffer, self.ring.bytes, |index, page| {
                let sent = |from: u64| self.ring.pattern(2 * from + 1 - self.link.rank);
                let expected = sources[index as usize].map_or(Pattern::byte(0), sent);
                wrong += page.compare(&expected, 1)?;
                Ok(())
            })?;
        }
        if let Some((source, _)) = self.source.take() {
            source.revoke().wait().map_err(|failed| failed.error)?;
        }
        // A revocation needs the peer's answer.
        self.link.meet(&[])?;
        Ok(wrong)
    }
}

/// The point of pages of `bytes` each.
pub fn point<B: Backend>(
    cx: &Context<'_, B>,
    link: &Link<B>,
    bytes: u64,
    roles: (bool, bool),
) -> Result<Point> {
    let mut pages = Pages::new(cx, link, bytes, roles)?;
    // The first write fetches the keys.
    pages.write(1)?;
    let point = cx.measure(bytes, |count| pages.write(count))?;
    let wrong = Some(cx.sum(pages.wrong_bytes()?)?);
    Ok(Point { wrong, ..point })
}
