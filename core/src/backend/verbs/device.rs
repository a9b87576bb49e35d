//! NICs, their ports, and memory registration.

use std::fmt;
use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};

/// A kind of NIC. Families answer some mistakes differently (V7, V10, V31).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Family {
    /// NVIDIA ConnectX-4 and later.
    Mlx5,
    /// Soft-RoCE.
    Rxe,
    /// Any other.
    #[default]
    Other,
}

/// A NIC's identity and limits.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceInfo {
    /// The name that it was opened by.
    pub name: String,
    /// Its kind.
    pub family: Family,
    /// Its firmware's version.
    pub firmware: String,
    /// Its node GUID.
    pub guid: u64,
    /// How many ports it has.
    pub ports: u8,
    /// The deepest send or receive queue.
    pub max_queue_depth: u32,
    /// The most scatter/gather entries in a request.
    pub max_sges: u32,
    /// The largest completion queue.
    pub max_cq_entries: u32,
    /// The deepest shared receive queue, or 0 without them.
    pub max_srq_depth: u32,
    /// The most reads and atomics in flight on a queue pair.
    pub max_rd_atomic: u8,
    /// Whether it does fetch-add and compare-swap.
    pub atomics: bool,
}

/// What a port is connected to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
pub enum LinkLayer {
    /// InfiniBand.
    #[default]
    InfiniBand,
    /// Ethernet, so RoCE.
    Ethernet,
}

/// A port's logical state. Only an active port carries traffic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[allow(missing_docs)]
pub enum PortState {
    #[default]
    Down,
    Init,
    Armed,
    Active,
}

/// A port's present state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PortInfo {
    /// Its logical state.
    pub state: PortState,
    /// What it is connected to.
    pub link_layer: LinkLayer,
    /// Its InfiniBand address; 0 on Ethernet.
    pub lid: u16,
    /// The active MTU: 256, 512, 1024, 2048 or 4096.
    pub mtu_bytes: u32,
    /// The longest message (V15).
    pub max_message_bytes: u64,
    /// The data rate, in megabits a second.
    pub rate_mbps: u32,
    /// Whether every address needs a [`Route`](super::Route) (V6).
    pub route_required: bool,
}

/// A port's global address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// As an IPv6 address; RoCE maps IPv4 addresses into them.
    pub fn ip(self) -> Ipv6Addr {
        Ipv6Addr::from(self.0)
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.ip().fmt(f)
    }
}

/// The protocol that a GID speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
pub enum GidKind {
    /// InfiniBand.
    InfiniBand,
    /// Plain Ethernet frames, which no router forwards.
    #[strum(to_string = "RoCE v1")]
    RoceV1,
    /// UDP packets.
    #[strum(to_string = "RoCE v2")]
    RoceV2,
}

/// One entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GidEntry {
    /// Its place in the table.
    pub index: u8,
    /// The address.
    pub gid: Gid,
    /// The protocol.
    pub kind: GidKind,
}

bitflags::bitflags! {
    /// Rights of a region or a queue pair (V38), with libibverbs' values.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Access: u32 {
        /// Receives and reads may land in it.
        const LOCAL_WRITE = 1;
        /// Peers may write it.
        const REMOTE_WRITE = 1 << 1;
        /// Peers may read it.
        const REMOTE_READ = 1 << 2;
        /// Peers may run atomics on it.
        const REMOTE_ATOMIC = 1 << 3;
        /// Writes may land out of order (V25). For regions only; ignored where unsupported.
        const RELAXED_ORDERING = 1 << 20;
    }
}

impl Access {
    /// Every right, with the default ordering.
    pub const ALL_RIGHTS: Self = Self::all().difference(Self::RELAXED_ORDERING);
}

/// Names a region in this process's own requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct LocalKey(pub u32);

/// Names a region in a peer's requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RemoteKey(pub u32);

/// A region's two keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Keys {
    /// For this process.
    pub local: LocalKey,
    /// For peers.
    pub remote: RemoteKey,
}

/// Something that happened outside any request (V37). `qp` is a queue pair's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum AsyncEvent {
    QpFatal {
        qp: u32,
    },
    QpRequestError {
        qp: u32,
    },
    QpAccessError {
        qp: u32,
    },
    CommunicationEstablished {
        qp: u32,
    },
    SendQueueDrained {
        qp: u32,
    },
    /// A failed queue pair will take no more receives from its shared queue.
    LastReceiveReached {
        qp: u32,
    },
    CqError,
    SrqError,
    SrqLimitReached,
    PortActive {
        port: u8,
    },
    PortError {
        port: u8,
    },
    GidChange {
        port: u8,
    },
    DeviceFatal,
    /// Any other `ibv_event_type`.
    Other(u32),
}
