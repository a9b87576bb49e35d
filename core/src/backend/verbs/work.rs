//! Work requests and their completions.

use serde::{Deserialize, Serialize};

use super::{LocalKey, RemoteKey};
use crate::backend::{DeviceError, Span};

/// A scatter/gather entry: registered local memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sge {
    /// The bytes.
    pub span: Span,
    /// The key of a region that holds them.
    pub key: LocalKey,
}

/// A place in a peer's registered memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Remote {
    /// The peer's address.
    pub address: u64,
    /// The key of a region that holds it.
    pub key: RemoteKey,
}

impl Remote {
    /// The place `bytes` further on.
    #[inline]
    #[must_use]
    pub const fn offset(self, bytes: u64) -> Self {
        Self { address: self.address.wrapping_add(bytes), key: self.key }
    }
}

/// 32 bits that travel with a message, big-endian on the wire whatever the hosts are (V18).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Immediate([u8; 4]);

impl Immediate {
    /// The immediate that carries `value`.
    #[inline]
    pub const fn new(value: u32) -> Self {
        Self(value.to_be_bytes())
    }

    /// The number that it carries.
    #[inline]
    pub const fn value(self) -> u32 {
        u32::from_be_bytes(self.0)
    }

    /// From libibverbs' `imm_data` field, unconverted.
    #[inline]
    pub const fn from_raw(imm_data: u32) -> Self {
        Self(imm_data.to_ne_bytes())
    }

    /// As libibverbs' `imm_data` field.
    #[inline]
    pub const fn to_raw(self) -> u32 {
        u32::from_ne_bytes(self.0)
    }
}

/// What a send-queue request does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Operation {
    /// Fills the peer's oldest receive (V16).
    Send,
    SendWithImmediate(Immediate),
    /// Writes the peer's memory, unnoticed by its CPU (V17).
    Write(Remote),
    /// Writes the peer's memory and uses up one of its receives (V18).
    WriteWithImmediate(Remote, Immediate),
    /// Reads the peer's memory into the payload (V19).
    Read(Remote),
    /// Adds to an aligned 8-byte word; the payload gets the old value (V20).
    FetchAdd {
        word: Remote,
        add: u64,
    },
    /// Replaces an aligned 8-byte word if it is `expected`; the payload gets the old value (V20).
    CompareSwap {
        word: Remote,
        expected: u64,
        swap: u64,
    },
}

/// The local side of a send-queue request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Payload<'a> {
    /// Registered memory, as one byte stream (V13). An empty message has no entries (V14).
    Registered(&'a [Sge]),
    /// Bytes that the post call copies, for sends and writes (V12).
    Inline(&'a [u8]),
}

bitflags::bitflags! {
    /// Options of a send-queue request, with libibverbs' values.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct SendFlags: u32 {
        /// Wait for the queue pair's earlier reads and atomics (V26).
        const FENCE = 1;
        /// Make a completion on success too (V10).
        const SIGNALED = 1 << 1;
        /// Wake a receiver that waits for solicited completions (V36).
        const SOLICITED = 1 << 2;
        /// Copy a [`Payload::Registered`] in host memory during the call, ignoring its keys (V12).
        const INLINE = 1 << 3;
    }
}

/// A request for the send queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SendRequest<'a> {
    /// Comes back in the completion.
    pub id: u64,
    /// What to do.
    pub operation: Operation,
    /// The local side.
    pub payload: Payload<'a>,
    /// Options.
    pub flags: SendFlags,
}

impl<'a> SendRequest<'a> {
    /// A signaled request on registered memory.
    #[inline]
    pub const fn signaled(id: u64, operation: Operation, sges: &'a [Sge]) -> Self {
        Self { id, operation, payload: Payload::Registered(sges), flags: SendFlags::SIGNALED }
    }
}

/// A request for a receive queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecvRequest<'a> {
    /// Comes back in the completion.
    pub id: u64,
    /// Where a send lands. A write with immediate needs none.
    pub sges: &'a [Sge],
}

/// A list of requests was posted only in part (V8).
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{error}, after {posted} requests of the list")]
pub struct PostError {
    /// How many were posted; the next one was refused.
    pub posted: usize,
    /// Why.
    pub error: DeviceError,
}

impl From<PostError> for DeviceError {
    fn from(post: PostError) -> Self {
        post.error
    }
}

/// A finished request. It holds only the fields that devices define (V34).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Completion {
    /// The request's id.
    pub id: u64,
    /// The local queue pair's number.
    pub qp: u32,
    /// What was done, or why not.
    pub outcome: Result<Work, Failure>,
}

impl Completion {
    /// A value to fill an array with before polling into it.
    pub const EMPTY: Self = Self { id: 0, qp: 0, outcome: Ok(Work::Send) };
}

/// What a successful request did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Work {
    Send,
    Write,
    Read,
    FetchAdd,
    CompareSwap,
    /// A send of `len` bytes filled this receive.
    Received {
        len: u32,
        immediate: Option<Immediate>,
    },
    /// A write with immediate, of `len` bytes, used up this receive.
    ReceivedWrite {
        len: u32,
        immediate: Immediate,
    },
}

/// Why a request failed. It may have taken effect all the same (V33).
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{status} (vendor code {vendor_code:#x})")]
pub struct Failure {
    /// The portable status.
    pub status: Status,
    /// The vendor's own.
    pub vendor_code: u32,
}

/// The `ibv_wc_status` of a failed request (V29 to V32), with libibverbs' values.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::FromRepr,
)]
#[repr(u32)]
#[allow(missing_docs)]
pub enum Status {
    #[strum(to_string = "local length error (LOC_LEN_ERR)")]
    LocalLength = 1,
    #[strum(to_string = "local queue pair operation error (LOC_QP_OP_ERR)")]
    LocalOperation = 2,
    #[strum(to_string = "local protection error (LOC_PROT_ERR)")]
    LocalProtection = 4,
    #[strum(to_string = "request flushed (WR_FLUSH_ERR)")]
    Flushed = 5,
    #[strum(to_string = "bad response (BAD_RESP_ERR)")]
    BadResponse = 7,
    #[strum(to_string = "local access error (LOC_ACCESS_ERR)")]
    LocalAccess = 8,
    #[strum(to_string = "remote invalid request (REM_INV_REQ_ERR)")]
    RemoteInvalidRequest = 9,
    #[strum(to_string = "remote access error (REM_ACCESS_ERR)")]
    RemoteAccess = 10,
    #[strum(to_string = "remote operation error (REM_OP_ERR)")]
    RemoteOperation = 11,
    #[strum(to_string = "transport retries exceeded (RETRY_EXC_ERR)")]
    RetryExceeded = 12,
    #[strum(to_string = "receiver-not-ready retries exceeded (RNR_RETRY_EXC_ERR)")]
    RnrRetryExceeded = 13,
    #[strum(to_string = "remote abort (REM_ABORT_ERR)")]
    RemoteAbort = 16,
    #[strum(to_string = "fatal error (FATAL_ERR)")]
    Fatal = 19,
    #[strum(to_string = "response timeout (RESP_TIMEOUT_ERR)")]
    ResponseTimeout = 20,
    /// Also stands for the statuses that reliable-connected queue pairs do not give.
    #[strum(to_string = "general error (GENERAL_ERR)")]
    General = 21,
}
