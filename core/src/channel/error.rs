//! Why an endpoint, a channel or one operation failed.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{MAX_MESSAGE_BYTES, MAX_SEGMENTS, PeerId};
use crate::backend::DeviceError;
use crate::backend::verbs::Failure;
use crate::memory::MemoryError;
use crate::nic::NicError;

/// What went wrong. An error that [ends the channel](Self::ends_channel) sticks: all its pending
/// and later operations get it. Any other concerns one operation.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    /// The deadline passed, and the operation was cancelled.
    #[error("the operation did not finish by its deadline")]
    TimedOut,
    #[error("the operation was cancelled")]
    Cancelled,
    /// The peer gave up the operation that this one was paired with.
    #[error("the peer cancelled its side of the transfer")]
    PeerCancelled,
    /// A send was paired with a receive of another length. Nothing was moved.
    #[error("a send of {sent} bytes was paired with a receive of {expected}")]
    LengthMismatch { sent: u64, expected: u64 },
    /// The lane that was required cannot be had.
    #[error("the required lane cannot be used: {reason}")]
    LaneUnavailable { reason: Arc<str> },
    /// The region has been revoked, or belongs to another endpoint, such as an earlier life of the peer.
    #[error("the region has been revoked or is another endpoint's; get a new descriptor")]
    StaleRegion,
    #[error("the region's owner does not allow this access")]
    Forbidden,
    #[error("{count} segments are more than the {MAX_SEGMENTS} that one operation takes")]
    TooManySegments { count: usize },
    #[error("a message of {len} bytes is longer than the limit of {MAX_MESSAGE_BYTES}")]
    MessageTooLong { len: usize },
    /// The peer has not taken earlier messages from its endpoint.
    #[error("the peer has too many unread messages; try again once it has taken some")]
    Busy,
    /// Bytes may have arrived that the GPU does not see yet, so it should not use the buffer.
    #[error("the received bytes could not be flushed to the GPU: {0}")]
    Flush(Arc<str>),

    #[error("the channel is closed")]
    Closed,
    #[error("peer {peer} closed the channel")]
    PeerClosed { peer: PeerId },
    /// The peer ended the channel for an error of its own.
    #[error("peer {peer} ended the channel: {cause}")]
    PeerFailed { peer: PeerId, cause: Arc<str> },
    /// The peer died, stopped answering, or has no working rail left.
    #[error("lost peer {peer}: {cause}")]
    PeerLost { peer: PeerId, cause: Arc<str> },
    /// The channel never opened.
    #[error("cannot reach peer {peer}: {cause}")]
    Unreachable { peer: PeerId, cause: Arc<str> },
    #[error("peer {peer} refused the channel: {refusal}")]
    Refused { peer: PeerId, refusal: Refusal },
    #[error("peer {peer} broke the protocol: {what}")]
    Protocol { peer: PeerId, what: &'static str },
    /// A request failed in a way that repeating it cannot mend.
    #[error("a request to peer {peer} failed: {failure}")]
    Request { peer: PeerId, failure: Failure },

    #[error("the endpoint's settings cannot be used: {0}")]
    Config(Arc<str>),
    #[error("these bytes are not {what} of this version of gdrkit")]
    BadBytes { what: &'static str },
    #[error(transparent)]
    Device(#[from] DeviceError),
    #[error(transparent)]
    Memory(Arc<MemoryError>),
}

impl Error {
    /// Whether this kind of error always means that the channel is over.
    pub fn ends_channel(&self) -> bool {
        matches!(self, Self::Closed) || self.peer().is_some()
    }

    /// The peer whose channel has ended, if the error says so.
    pub fn peer(&self) -> Option<PeerId> {
        match *self {
            Self::PeerClosed { peer }
            | Self::PeerFailed { peer, .. }
            | Self::PeerLost { peer, .. }
            | Self::Unreachable { peer, .. }
            | Self::Refused { peer, .. }
            | Self::Protocol { peer, .. }
            | Self::Request { peer, .. } => Some(peer),
            _ => None,
        }
    }
}

impl From<MemoryError> for Error {
    fn from(error: MemoryError) -> Self {
        match error {
            MemoryError::Device(error) => Self::Device(error),
            error => Self::Memory(Arc::new(error)),
        }
    }
}

impl From<NicError> for Error {
    fn from(error: NicError) -> Self {
        MemoryError::from(error).into()
    }
}

/// Why an endpoint did not admit a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Refusal {
    #[error("it speaks version {theirs} of the protocol, and this program version {ours}")]
    Version { ours: u16, theirs: u16 },
    #[error("the job tokens differ; give both ends the same one, or the same GDRKIT_TOKEN")]
    Token,
    #[error("another endpoint listens there now; get its new address")]
    StaleAddress,
}

/// Text as the errors hold it.
pub(super) fn text(what: impl ToString) -> Arc<str> {
    what.to_string().into()
}
