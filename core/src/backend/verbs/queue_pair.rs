//! Creating and connecting a queue pair.

use super::{Access, Gid};

/// A queue pair's state (V1).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display)]
#[allow(missing_docs)]
pub enum QpState {
    #[default]
    #[strum(to_string = "RESET")]
    Reset,
    #[strum(to_string = "INIT")]
    Init,
    #[strum(to_string = "RTR")]
    ReadyToReceive,
    #[strum(to_string = "RTS")]
    ReadyToSend,
    #[strum(to_string = "SQD")]
    SendQueueDrained,
    #[strum(to_string = "ERR")]
    Error,
}

/// The sizes of a queue pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capacity {
    /// Requests in the send queue.
    pub send_depth: u32,
    /// Requests in the receive queue.
    pub recv_depth: u32,
    /// Scatter/gather entries in a send-queue request.
    pub send_sges: u32,
    /// Scatter/gather entries in a receive.
    pub recv_sges: u32,
    /// Bytes in an inline request.
    pub inline_bytes: u32,
}

/// What a queue pair is made from.
#[derive(Debug)]
pub struct QpConfig<'a, Cq, Srq> {
    /// Where the send queue's completions go.
    pub send_cq: &'a Cq,
    /// Where the receive queue's completions go.
    pub recv_cq: &'a Cq,
    /// A shared queue to take receives from, in place of its own.
    pub srq: Option<&'a Srq>,
    /// The least sizes.
    pub capacity: Capacity,
    /// Whether every request makes a completion, signaled or not (V10).
    pub signal_all: bool,
}

impl<'a, Cq, Srq> QpConfig<'a, Cq, Srq> {
    /// Both queues `depth` deep on one completion queue, with one entry a request and no inline data.
    pub fn new(cq: &'a Cq, depth: u32) -> Self {
        Self {
            send_cq: cq,
            recv_cq: cq,
            srq: None,
            capacity: Capacity {
                send_depth: depth,
                recv_depth: depth,
                send_sges: 1,
                recv_sges: 1,
                inline_bytes: 0,
            },
            signal_all: false,
        }
    }
}

/// How packets reach the peer's port (V6).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PeerAddress {
    /// The local port that they leave by.
    pub port: u8,
    /// The peer's InfiniBand address.
    pub lid: u16,
    /// The service level.
    pub service_level: u8,
    /// The global routing header, which RoCE needs.
    pub route: Option<Route>,
}

/// A global routing header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Route {
    /// The peer's GID.
    pub gid: Gid,
    /// The index of the local GID.
    pub source_gid_index: u8,
    /// How many routers a packet may cross.
    pub hop_limit: u8,
    /// The traffic class.
    pub traffic_class: u8,
}

/// The attributes of `ibv_modify_qp`. Each move needs some and forbids others (V2).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QpAttributes {
    /// The state to move to.
    pub state: Option<QpState>,
    /// The index of the partition key.
    pub pkey_index: Option<u16>,
    /// The local port.
    pub port: Option<u8>,
    /// What the peer may do through this queue pair.
    pub access: Option<Access>,
    /// The peer's port.
    pub peer: Option<PeerAddress>,
    /// The path MTU, which both sides must agree on (V5).
    pub mtu_bytes: Option<u32>,
    /// The peer's queue pair number.
    pub peer_qp: Option<u32>,
    /// The first packet sequence number expected: the peer's `send_psn` (V4).
    pub recv_psn: Option<u32>,
    /// How many of the peer's reads and atomics may be in flight (V19).
    pub max_dest_rd_atomic: Option<u8>,
    /// How long the peer waits after finding no receive, encoded (V29).
    pub min_rnr_timer: Option<u8>,
    /// The first packet sequence number sent.
    pub send_psn: Option<u32>,
    /// A request is repeated after 4.096 µs × 2^timeout; 0 is never (V30).
    pub timeout: Option<u8>,
    /// How often an unanswered request is repeated (V30).
    pub retry_count: Option<u8>,
    /// How often a request that finds no receive is repeated; 7 is for ever (V29).
    pub rnr_retry: Option<u8>,
    /// How many of this side's reads and atomics may be in flight (V19).
    pub max_rd_atomic: Option<u8>,
}

impl QpAttributes {
    /// A move that needs nothing but the state: to reset or to error.
    pub fn to_state(state: QpState) -> Self {
        Self { state: Some(state), ..Self::default() }
    }

    /// The move from reset to init.
    pub fn to_init(port: u8, access: Access) -> Self {
        Self {
            pkey_index: Some(0),
            port: Some(port),
            access: Some(access),
            ..Self::to_state(QpState::Init)
        }
    }

    /// The move to ready-to-receive: sequence number 0, one read at a time, an RNR wait of 0.64 ms.
    pub fn to_ready_to_receive(peer: PeerAddress, peer_qp: u32, mtu_bytes: u32) -> Self {
        Self {
            peer: Some(peer),
            mtu_bytes: Some(mtu_bytes),
            peer_qp: Some(peer_qp),
            recv_psn: Some(0),
            max_dest_rd_atomic: Some(1),
            min_rnr_timer: Some(12),
            ..Self::to_state(QpState::ReadyToReceive)
        }
    }

    /// The move to ready-to-send: sequence number 0, one read at a time, six repeats 67 ms apart,
    /// and endless patience with a missing receive.
    pub fn to_ready_to_send() -> Self {
        Self {
            send_psn: Some(0),
            timeout: Some(14),
            retry_count: Some(6),
            rnr_retry: Some(7),
            max_rd_atomic: Some(1),
            ..Self::to_state(QpState::ReadyToSend)
        }
    }
}
