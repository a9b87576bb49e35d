//! Why a NIC did not open, register or connect.

use std::sync::Arc;

use super::{GidTable, PortAddress};
use crate::backend::verbs::PortState;
use crate::backend::{DeviceError, Span};

/// A failure of a [`Nic`](super::Nic). Each message holds the cause and what to try.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum NicError {
    /// A call failed, and nothing more is known.
    #[error(transparent)]
    Device(#[from] DeviceError),
    /// A field of [`NicSettings`](super::NicSettings) is out of range.
    #[error("the NIC setting {name} is {value}, but must be {allowed}")]
    Setting { name: &'static str, value: u32, allowed: &'static str },
    /// The port carries no traffic.
    #[error("{nic} has no active port to use: port {port} is {state}")]
    PortNotActive { nic: Arc<str>, port: u8, state: PortState },
    /// The GID table is empty, or lacks the entry that was asked for.
    #[error(
        "{nic}:{port} has no GID{}; its table holds {table}",
        wanted.map(|index| format!(" at index {index}")).unwrap_or_default()
    )]
    NoGid { nic: Arc<str>, port: u8, wanted: Option<u8>, table: GidTable },
    /// The two ports speak different protocols.
    #[error("cannot connect {local} to the peer's {peer}: choose NICs and GIDs of one kind")]
    UnlikePorts { local: Box<PortAddress>, peer: Box<PortAddress> },
    /// The peer's address holds a value that no NIC reports.
    #[error("the address of the peer's {peer} has an impossible {field}")]
    BadPeerAddress { peer: Box<PortAddress>, field: &'static str },
    /// The kernel found no way to the peer (V6).
    #[error("{local} cannot reach the peer's {peer}; check the GID index and the routes: {error}")]
    Unreachable { local: Box<PortAddress>, peer: Box<PortAddress>, error: DeviceError },
    /// Some drivers refuse a region without pages, so all are refused.
    #[error("cannot register 0 bytes; an empty message needs no registration")]
    Empty,
    /// The memory is of a kind that no NIC can register (G15).
    #[error(
        "a NIC cannot register the GPU memory at {span:?}: it comes from a stream-ordered pool, is \
         managed, or was not created RDMA-capable; allocate it with cuMemAlloc or from a workspace"
    )]
    NotRdmaCapable { span: Span },
    /// Neither dma-buf nor a peer-memory module is at hand (G1, G2).
    #[error(
        "{nic} cannot register memory of GPU {gpu}: {no_dmabuf}, and no peer-memory module is \
         loaded; `modprobe nvidia-peermem`, or stage through host memory"
    )]
    NoGpuRoute { nic: Arc<str>, gpu: usize, no_dmabuf: &'static str },
    /// The process's limit on locked memory is the likely cause (V39).
    #[error(
        "{error}; this process may lock {limit_bytes} bytes in all{}: raise that with `ulimit -l \
         unlimited`, or `--ulimit memlock=-1` for a container",
        wanted_bytes.map(|bytes| format!(" and asked for {bytes} more")).unwrap_or_default()
    )]
    Memlock { limit_bytes: u64, wanted_bytes: Option<u64>, error: DeviceError },
    /// The GPU's small BAR1 window is the likely cause (G4).
    #[error(
        "{error}; {wanted_bytes} bytes were asked for, and all that NICs register of GPU {gpu} must \
         fit its BAR1 window of {bar1_bytes} bytes: register less at a time, or stage through host memory"
    )]
    Bar1 { gpu: usize, bar1_bytes: u64, wanted_bytes: u64, error: DeviceError },
}
