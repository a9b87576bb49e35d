//! Allocation traces: CSV files, PyTorch memory snapshots, and one that is built in.

mod builtin;
mod snapshot;
mod table;

use std::collections::HashMap;
use std::hash::Hash;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use crate::input;

/// The largest request, far above any GPU's memory.
const MAX_REQUEST_BYTES: u64 = 1 << 44;
/// The most streams that a trace may name.
const MAX_STREAMS: usize = 1024;

/// One thing that a program did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// It allocated a block.
    Alloc {
        /// The block's index among those that are live. Freed indices are used again.
        slot: u32,
        /// Streams count from 0, in the order of their first use.
        stream: u16,
        /// The size, unrounded.
        bytes: u64,
    },
    /// It freed one.
    Free {
        /// As in its allocation.
        slot: u32,
    },
    /// It began a step.
    Step,
}

/// Events in which every free has its allocation. There is at least one allocation.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Trace {
    /// The file's name, or `built-in`.
    pub name: String,
    /// What happened.
    pub events: Vec<Event>,
    /// How many slots the events use.
    pub slots: usize,
    /// How many streams.
    pub streams: usize,
    /// The most bytes that are live at once.
    pub peak_live_bytes: u64,
}

impl Trace {
    /// Reads a CSV trace or a PyTorch snapshot, whichever the file holds.
    pub fn load(path: &Path) -> Result<Self> {
        let name = path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned();
        let bytes =
            input::read_bytes(path).with_context(|| format!("cannot read {}", path.display()))?;
        let trace = Self::parse(bytes)
            .with_context(|| format!("cannot use {} as a trace", path.display()))?;
        Ok(Self { name, ..trace })
    }

    /// The trace in a file's bytes.
    pub fn parse(bytes: Vec<u8>) -> Result<Self> {
        let trace = match bytes[..] {
            [0x80, 2..=5, ..] => snapshot::parse(bytes)?,
            [b'P', b'K', 3, 4, ..] | [0x1f, 0x8b, ..] => {
                bail!("it is compressed, or a workbook; unpack it, or save it as CSV")
            }
            _ => table::parse(&encoding_rs::UTF_8.decode(&bytes).0)?,
        };
        ensure!(trace.allocations() > 0, "it has no allocations");
        Ok(trace)
    }

    /// How many blocks it allocates.
    pub fn allocations(&self) -> usize {
        self.events.iter().filter(|event| matches!(event, Event::Alloc { .. })).count()
    }

    /// The index of the event that starts the second half of the steps, or of the events if there
    /// are no steps.
    pub fn second_half(&self) -> usize {
        let steps: Vec<usize> =
            (0..self.events.len()).filter(|&index| self.events[index] == Event::Step).collect();
        steps.get(steps.len() / 2).copied().unwrap_or(self.events.len() / 2)
    }
}

/// Makes a trace of events whose blocks and streams have names of the source's own.
struct Builder<Id> {
    trace: Trace,
    live: HashMap<Id, (u32, u64)>,
    live_bytes: u64,
    vacant: Vec<u32>,
    streams: HashMap<Id, u16>,
}

impl<Id: Hash + Eq + std::fmt::Display> Builder<Id> {
    fn new() -> Self {
        Self {
            trace: Trace::default(),
            live: HashMap::new(),
            live_bytes: 0,
            vacant: Vec::new(),
            streams: HashMap::new(),
        }
    }

    fn alloc(&mut self, id: Id, bytes: u64, stream: Id) -> Result<()> {
        ensure!(bytes <= MAX_REQUEST_BYTES, "{bytes} bytes is above the limit of 16 TiB");
        ensure!(!self.live.contains_key(&id), "block {id} is allocated again before it is freed");
        let trace = &mut self.trace;
        let stream = *self.streams.entry(stream).or_insert(trace.streams as u16);
        trace.streams = self.streams.len();
        ensure!(trace.streams <= MAX_STREAMS, "there are more than {MAX_STREAMS} streams");
        let slot = self.vacant.pop().unwrap_or(trace.slots as u32);
        self.live.insert(id, (slot, bytes));
        trace.slots = trace.slots.max(self.live.len());
        self.live_bytes = self.live_bytes.checked_add(bytes).context("the live bytes overflow")?;
        trace.peak_live_bytes = trace.peak_live_bytes.max(self.live_bytes);
        trace.events.push(Event::Alloc { slot, stream, bytes });
        Ok(())
    }

    /// Returns the block's size.
    fn free(&mut self, id: &Id) -> Result<u64> {
        let (slot, bytes) = self
            .live
            .remove(id)
            .with_context(|| format!("block {id} is freed, but is not allocated"))?;
        self.live_bytes -= bytes;
        self.vacant.push(slot);
        self.trace.events.push(Event::Free { slot });
        Ok(bytes)
    }

    fn step(&mut self) {
        self.trace.events.push(Event::Step);
    }
}
