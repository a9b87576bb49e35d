//! What `torch.cuda.memory._dump_snapshot` writes. The pickle is read as data, and one that names a
//! class or a function is refused.

use std::collections::HashSet;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;

use super::{Builder, Trace};

/// A short pickle can stand for a huge or very deep value, and the reader has no limits of its own.
const PATIENCE: Duration = Duration::from_secs(60);
const STACK_BYTES: usize = 1 << 30;

#[derive(Deserialize)]
struct Snapshot {
    #[serde(default)]
    segments: Vec<Segment>,
    device_traces: Vec<Vec<Entry>>,
    #[serde(default)]
    external_annotations: Vec<Annotation>,
}

#[derive(Deserialize)]
struct Segment {
    #[serde(default)]
    device: usize,
    #[serde(default)]
    stream: u64,
    blocks: Vec<Block>,
}

#[derive(Deserialize)]
struct Block {
    address: Option<u64>,
    #[serde(default)]
    requested_size: u64,
    state: String,
}

#[derive(Deserialize)]
struct Entry {
    action: String,
    #[serde(default)]
    addr: u64,
    #[serde(default)]
    size: u64,
    #[serde(default)]
    stream: u64,
    #[serde(default)]
    time_us: i64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Annotation {
    name: String,
    stage: String,
    time_us: i64,
}

pub(super) fn parse(bytes: Vec<u8>) -> Result<Trace> {
    let (sender, receiver) = mpsc::channel();
    let read = move || {
        drop(
            sender
                .send(serde_pickle::from_slice::<Snapshot>(&bytes, serde_pickle::DeOptions::new())),
        )
    };
    std::thread::Builder::new().stack_size(STACK_BYTES).spawn(read)?;
    let snapshot = receiver
        .recv_timeout(PATIENCE)
        .map_err(|_| anyhow!("the pickle could not be read in {PATIENCE:?}"))?;
    snapshot
        .context("the pickle is damaged, or is not a PyTorch memory snapshot of plain data")?
        .into_trace()
}

impl Snapshot {
    /// The history of the device that has the longest.
    fn into_trace(self) -> Result<Trace> {
        let longest =
            self.device_traces.iter().enumerate().rev().max_by_key(|(_, entries)| entries.len());
        let (device, entries) = longest.map_or((0, &[][..]), |(device, entries)| (device, entries));
        ensure!(
            entries.iter().any(|entry| entry.action == "alloc"),
            "the snapshot has no history; call torch.cuda.memory._record_memory_history() before the work"
        );
        let ends = self
            .external_annotations
            .iter()
            .filter(|note| note.stage == "END" && note.name.starts_with("Optimizer.step"));
        let mut step_ends: Vec<i64> =
            ends.map(|note| note.time_us).filter(|&time| time >= entries[0].time_us).collect();
        step_ends.sort_unstable();
        let mut step_ends = step_ends.into_iter().peekable();

        let mut builder = Builder::new();
        for (address, bytes, stream) in self.live_at_start(device, entries) {
            builder.alloc(address, bytes, stream)?;
        }
        for (index, entry) in entries.iter().enumerate() {
            while step_ends.next_if(|&end| end < entry.time_us).is_some() {
                builder.step();
            }
            match entry.action.as_str() {
                "alloc" => builder.alloc(entry.addr, entry.size, entry.stream),
                "free_completed" => builder.free(&entry.addr).map(drop),
                _ => Ok(()),
            }
            .with_context(|| format!("event {index} of device {device}"))?;
        }
        Ok(builder.trace)
    }

    /// The blocks from before the history, which may have started late or lost its oldest events.
    fn live_at_start(&self, device: usize, entries: &[Entry]) -> Vec<(u64, u64, u64)> {
        let mut seen = HashSet::new();
        let changes = entries
            .iter()
            .filter(|entry| entry.action == "alloc" || entry.action == "free_completed");
        let freed = changes.filter(|entry| seen.insert(entry.addr) && entry.action != "alloc");
        let freed: Vec<_> = freed.map(|entry| (entry.addr, entry.size, entry.stream)).collect();
        let segments = self.segments.iter().filter(|segment| segment.device == device);
        let blocks =
            segments.flat_map(|segment| segment.blocks.iter().map(|block| (block, segment.stream)));
        let kept = blocks.filter(|(block, _)| block.state.starts_with("active"));
        let kept =
            kept.filter_map(|(block, stream)| Some((block.address?, block.requested_size, stream)));
        kept.filter(|(address, ..)| !seen.contains(address)).chain(freed).collect()
    }
}
