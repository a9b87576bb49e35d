//! `write-`, `send-` and `read-bw` and `-lat`: raw verbs between two ranks, as perftest defines them.
//!
//! perftest aims every request at one buffer and never looks at it. Here each request in flight has
//! a slot of its own, so that the payload can be verified and no two requests race.

mod bandwidth;
mod connection;
mod latency;
mod ring;
mod transfer;

use std::time::Duration;

use anyhow::Result;
use gdrkit::Backend;
use gdrkit::backend::gpu::MemoryKind;

pub(super) use bandwidth::{DEPTH, bandwidth};
pub(super) use connection::{Card, Connection, Finished, Needs, Request};
pub(super) use latency::{SLOTS, check_rounds, latency};
pub(super) use ring::Ring;
pub(super) use transfer::{Transfer, Waiting};

use super::{Context, Memory};

/// The operation that is measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verb {
    Write,
    Send,
    Read,
}

/// A rank that is written to or read from sees no progress, so it waits for as long as the messages
/// would take at 10 MB/s and a millisecond each.
fn longest_time(messages: u64, bytes: u64) -> Duration {
    let seconds = messages as f64 * (bytes as f64 / 1e7 + 1e-3);
    Duration::from_secs_f64(seconds.min(1e7))
}

/// Connects the two ranks, and starts the result.
pub(super) fn connect<B: Backend>(cx: &mut Context<'_, B>, needs: &Needs) -> Result<Connection<B>> {
    let opened = cx.open_nic();
    let mut connection =
        cx.agree(opened.and_then(|nic| Connection::new(nic, cx.memory(), needs)))?;
    let cards = cx.job.all_gather(&connection.card())?;
    let largest = cx.sizes().into_iter().max().unwrap_or_default();
    let link = cx.agree(connection.connect(&cards[1 - cx.job.rank()], largest))?;
    let options = cx.options;
    let memory = if let MemoryKind::Gpu(_) = cx.memory() { Memory::Gpu } else { Memory::Host };
    cx.begin(|result| {
        result.lane = Some(memory.raw_lane().to_owned());
        result.set("connection", "RC");
        result.set("mtu", link.mtu_bytes);
        result.set("qps", needs.qps);
        if let Some(bytes) = options.inline_bytes {
            result.set("inline", bytes);
        }
    });
    cx.limit_to_line_rate();
    Ok(connection)
}
