//! The names that callers carry between processes: of endpoints, and of regions.

use std::fmt;
use std::net::SocketAddr;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Error, Result};

/// Names one endpoint. It is random, so a restarted process has another.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PeerId(pub(super) u64);

impl fmt::Display for PeerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl fmt::Debug for PeerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// How to reach an endpoint. It holds a secret, without which the endpoint admits nobody.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    pub(super) id: PeerId,
    pub(super) socket: SocketAddr,
    /// A hash of the boot id, which tells whether a loopback address is ours to dial.
    pub(super) machine: Option<u64>,
    pub(super) secret: u128,
}

impl Address {
    const FORMAT: [u8; 2] = [b'A', 1];

    /// The endpoint that it names.
    pub fn id(&self) -> PeerId {
        self.id
    }

    /// Where that endpoint listens.
    pub fn socket(&self) -> SocketAddr {
        self.socket
    }

    /// The same endpoint behind a forwarded port.
    #[must_use]
    pub fn via(&self, socket: SocketAddr) -> Self {
        // The caller vouches for a loopback address.
        let machine = None;
        Self { socket, machine, ..*self }
    }

    /// As bytes, for [`from_bytes`](Self::from_bytes) in another process.
    pub fn to_bytes(&self) -> Vec<u8> {
        encode(Self::FORMAT, self)
    }

    /// The address that [`to_bytes`](Self::to_bytes) wrote.
    ///
    /// # Errors
    /// If the bytes are anything else.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        decode(Self::FORMAT, bytes, "an endpoint address")
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Address({} at {})", self.id, self.socket)
    }
}

/// Names a [`Region`](super::Region) for its owner's peers. It holds no key: a peer gets those
/// from the owner on first use, over a channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Descriptor {
    pub(super) owner: PeerId,
    pub(super) region: u64,
    pub(super) len: u64,
}

impl Descriptor {
    const FORMAT: [u8; 2] = [b'R', 1];

    /// The endpoint that exposes the region.
    pub fn owner(&self) -> PeerId {
        self.owner
    }

    /// The region's length in bytes.
    pub fn region_bytes(&self) -> u64 {
        self.len
    }

    /// As bytes, for [`from_bytes`](Self::from_bytes) in another process.
    pub fn to_bytes(&self) -> Vec<u8> {
        encode(Self::FORMAT, self)
    }

    /// The descriptor that [`to_bytes`](Self::to_bytes) wrote.
    ///
    /// # Errors
    /// If the bytes are anything else.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        decode(Self::FORMAT, bytes, "a region descriptor")
    }
}

fn encode(format: [u8; 2], value: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(value, format.to_vec()).expect("plain data fits a vector")
}

fn decode<T: DeserializeOwned>(format: [u8; 2], bytes: &[u8], what: &'static str) -> Result<T> {
    match bytes.strip_prefix(&format).map(postcard::take_from_bytes) {
        Some(Ok((value, []))) => Ok(value),
        _ => Err(Error::BadBytes { what }),
    }
}
