//! What an endpoint tells of itself: lanes, rails and counts.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::memory::MemoryKind;

/// The way that bytes take between two buffers.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::VariantArray,
)]
#[strum(serialize_all = "kebab-case", ascii_case_insensitive)]
pub enum Lane {
    /// The receiver copies from the sender's buffer, in one process.
    SameProcess,
    /// The receiver maps the sender's GPU memory and copies from it, on one machine.
    Ipc,
    /// NICs read and write the buffers themselves, of which one at least is GPU memory.
    Gdr,
    /// NICs read and write the buffers themselves, which are both host memory.
    Rdma,
    /// RDMA through pinned memory at one end or both.
    StagedRdma,
    /// TCP, with GPU memory staged through pinned memory.
    Tcp,
}

/// The lane that a channel has used between two kinds of memory, and why.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LaneChoice {
    /// Whether the bytes left this endpoint.
    pub outbound: bool,
    /// Where they came from. A GPU's index is that of its own process.
    pub source: MemoryKind,
    /// Where they went.
    pub target: MemoryKind,
    /// The lane.
    pub lane: Lane,
    /// Why not a better one, or why this one could be had.
    pub reason: String,
}

impl fmt::Display for LaneChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (source, target) = (self.source, self.target);
        write!(f, "{source:?} to {target:?} by {}: {}", self.lane, self.reason)
    }
}

/// One queue pair's place between a NIC here and a NIC of the peer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RailReport {
    /// The NIC here.
    pub nic: String,
    /// The peer's NIC.
    pub peer_nic: String,
    /// Whether it carries traffic now.
    pub up: bool,
    /// The payload that it has delivered for this side's requests.
    pub bytes: u64,
    /// How often it has gone down.
    pub failures: u32,
}

/// What an endpoint has done since it was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Counters {
    /// Sends that succeeded.
    pub sends: u64,
    /// Receives that succeeded.
    pub recvs: u64,
    /// One-sided writes that succeeded.
    pub writes: u64,
    /// One-sided reads that succeeded.
    pub reads: u64,
    /// Operations that ended with an error.
    pub failed: u64,
    /// The bytes of those sends and writes.
    pub bytes_sent: u64,
    /// The bytes of those receives and reads.
    pub bytes_received: u64,
    /// Bytes copied to or from staging memory.
    pub bytes_staged: u64,
    /// Bytes sent over the [further TCP connections](super::Config::tcp_connections).
    pub bytes_piped: u64,
    /// Bytes posted again after a rail failed.
    pub bytes_repeated: u64,
    /// Flushes that made received bytes visible to the GPU.
    pub flushes: u64,
    /// Times that a rail went down, other than by closing.
    pub rail_failures: u64,
    /// Times that one came back.
    pub rail_recoveries: u64,
    /// Uses of a cached registration of foreign memory.
    pub cache_hits: u64,
    /// Registrations of foreign memory.
    pub cache_misses: u64,
    /// Cached registrations dropped for room, or because their memory was freed.
    pub cache_evictions: u64,
    /// The foreign memory that is in the cache now.
    pub cache_bytes: u64,
    /// Connections turned away before they became a channel.
    pub turned_away: u64,
}
