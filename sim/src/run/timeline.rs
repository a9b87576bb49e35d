//! A run's events, in the JSON form that Perfetto opens.

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use serde_json::json;

use crate::world::World;
use crate::{TraceEvent, Track};

/// Every event of a run, on a track for each thread, stream and queue pair.
#[derive(Clone, Debug, Default)]
pub struct Timeline {
    /// The events, in the order that the simulator recorded them.
    pub events: Vec<TraceEvent>,
    /// Each track's rank, if it has one, and its name.
    tracks: BTreeMap<Track, (Option<u32>, String)>,
}

impl Timeline {
    pub(super) fn take_from(world: &mut World) -> Self {
        let events = world.trace.events.take().unwrap_or_default();
        let rank = |process: u32| Some(world.processes[process as usize].rank);
        let mut tracks = BTreeMap::new();
        for event in &events {
            tracks.entry(event.track).or_insert_with(|| match event.track {
                Track::Thread(id) => {
                    let thread = &world.threads[id as usize];
                    (rank(thread.process), format!("thread {}", thread.name))
                }
                Track::Stream { process, number: 0 } => {
                    (rank(process), "default stream".to_owned())
                }
                Track::Stream { process, number } => (rank(process), format!("stream {number}")),
                Track::QueuePair { process, number } => {
                    (rank(process), format!("queue pair {number}"))
                }
                Track::Faults => (None, "faults".to_owned()),
            });
        }
        Self { events, tracks }
    }

    /// Writes the trace for <https://ui.perfetto.dev>.
    ///
    /// # Errors
    /// If `out` fails.
    pub fn write_perfetto(&self, out: impl Write) -> io::Result<()> {
        let mut out = BufWriter::new(out);
        let ids: BTreeMap<_, _> = (self.tracks.iter().zip(1u32..))
            .map(|((track, (rank, _)), tid)| (track, (rank.map_or(0, |rank| rank + 1), tid)))
            .collect();
        let names = self.tracks.iter().flat_map(|(track, (rank, name))| {
            let (pid, tid) = ids[track];
            let process = rank.map_or("simulated cluster".to_owned(), |rank| format!("simulated rank {rank}"));
            [
                json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": process}}),
                json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}}),
            ]
        });
        let slices = self.events.iter().map(|event| {
            let (pid, tid) = ids[&event.track];
            let [ts, dur] = [event.start, event.duration].map(|time| time.as_nanos() as f64 / 1e3);
            let site = event.site.map(ToString::to_string);
            json!({"ph": "X", "name": event.name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": {"site": site}})
        });
        out.write_all(br#"{"displayTimeUnit":"ns","traceEvents":["#)?;
        for (index, entry) in names.chain(slices).enumerate() {
            write!(out, "{}\n{entry}", if index == 0 { "" } else { "," })?;
        }
        out.write_all(b"\n]}\n")?;
        out.flush()
    }

    /// [`write_perfetto`](Self::write_perfetto) to a file, which appears whole or not at all.
    ///
    /// # Errors
    /// If the file cannot be written.
    pub fn save(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let path = std::path::absolute(path)?;
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
        self.write_perfetto(&mut file)?;
        file.persist(path).map(drop).map_err(|failure| failure.error)
    }
}
