//! The untimed first pass: it watches the memory, and checks every block.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use gdrkit::Backend;
use gdrkit::memory::{Buffer, Stream};
use gdrkit::workspace::Workspace;

use crate::run_file::{Allocator, TimelineSample};
use crate::trace::{Event, Trace};

/// How many stretches of events the timeline has. Each gives its lowest and highest point.
const STRETCHES: usize = 300;
const STAMP_BYTES: u64 = 8;

/// A live block, with the number that is written at both its ends.
struct Stamped<B: Backend> {
    buffer: Buffer<B>,
    stamp: u64,
}

impl<B: Backend> Stamped<B> {
    fn ends(&self) -> impl Iterator<Item = u64> + use<B> {
        let len = self.buffer.len();
        let first = (len >= STAMP_BYTES).then_some(0);
        first.into_iter().chain((len >= 2 * STAMP_BYTES).then(|| len - STAMP_BYTES))
    }

    fn write(&mut self) -> Result<()> {
        for offset in self.ends() {
            self.buffer.write(offset, &self.stamp.to_le_bytes())?;
        }
        Ok(())
    }

    fn check(&self) -> Result<()> {
        for offset in self.ends() {
            let mut read = [0; STAMP_BYTES as usize];
            self.buffer.read(offset, &mut read)?;
            ensure!(
                read == self.stamp.to_le_bytes(),
                "the block of event {} has lost its contents",
                self.stamp
            );
        }
        Ok(())
    }
}

/// Replays the trace on a fresh workspace, and returns its figures about bytes.
pub(super) fn audit<B: Backend>(
    workspace: &Workspace<B>,
    streams: &[Option<Stream<B>>],
    trace: &Trace,
) -> Result<Allocator> {
    let (scope, alignment) = (workspace.enter(), workspace.config().alignment_bytes);
    let mut slots: Vec<Option<Stamped<B>>> = (0..trace.slots).map(|_| None).collect();
    let mut ranges = BTreeMap::new();
    let mut figures = Allocator { peak_live_bytes: trace.peak_live_bytes, ..Allocator::default() };
    let (second_half, stretch) = (trace.second_half(), trace.events.len().div_ceil(STRETCHES));
    let (mut live_bytes, mut calls_before, mut samples) = (0, 0, Vec::with_capacity(stretch));
    for (index, &event) in trace.events.iter().enumerate() {
        match event {
            Event::Alloc { slot, stream, bytes } => {
                let buffer = super::alloc(&scope, streams[usize::from(stream)].as_ref(), bytes)?;
                let span = buffer.span();
                ensure!(
                    span.address().is_multiple_of(alignment),
                    "the block of event {index} is misaligned"
                );
                if bytes > 0 {
                    let below = ranges.range(..span.end()).next_back();
                    ensure!(
                        below.is_none_or(|(_, &end)| end <= span.address()),
                        "the block of event {index} overlaps another"
                    );
                    ranges.insert(span.address(), span.end());
                }
                slots[slot as usize].insert(Stamped { buffer, stamp: index as u64 }).write()?;
                live_bytes += bytes;
            }
            Event::Free { slot } => {
                let block =
                    slots[slot as usize].take().expect("a trace frees what it has allocated");
                block.check()?;
                ranges.remove(&block.buffer.span().address());
                live_bytes -= block.buffer.len();
                scope.free(block.buffer);
            }
            Event::Step => scope.end_step()?,
        }
        let stats = scope.stats();
        if index <= second_half {
            (calls_before, figures.steady_reserved_bytes) = (stats.driver_calls, 0);
        }
        figures.peak_reserved_bytes = stats.peak_reserved_bytes;
        figures.steady_reserved_bytes = figures.steady_reserved_bytes.max(stats.reserved_bytes);
        figures.steady_driver_calls = Some(stats.driver_calls - calls_before);
        figures.remapped_pages = Some(stats.remapped_pages);
        samples.push(TimelineSample {
            event: index as u64 + 1,
            live_bytes,
            reserved_bytes: stats.reserved_bytes,
        });
        if samples.len() == stretch || index + 1 == trace.events.len() {
            samples.sort_by_key(|sample| sample.live_bytes);
            figures.timeline.extend([samples[0], samples[samples.len() - 1]]);
            samples.clear();
        }
    }
    slots.iter().flatten().try_for_each(Stamped::check)?;
    figures.timeline.sort_by_key(|sample| sample.event);
    figures.timeline.dedup();
    Ok(figures)
}
