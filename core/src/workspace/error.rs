//! Why a workspace refused.

use std::fmt;

use crate::backend::{CudaCode, DeviceError, Errno};
use crate::memory::MemoryError;

/// Why an operation on a workspace failed. The workspace stays usable.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum WorkspaceError {
    /// The configuration is refused, for this reason.
    #[error("bad workspace configuration: {0}")]
    Config(&'static str),
    /// The device has no more memory, or a growing workspace has reached its limit.
    #[error("out of memory in {0}")]
    OutOfMemory(Shortage),
    /// A request does not fit, and the policy is [`Spill::Fail`](super::Spill::Fail).
    #[error("no room in {0}")]
    Full(Shortage),
    /// The workspace has no open scope.
    #[error("workspace {0} is not open; enter it first")]
    NotOpen(String),
    /// Host memory was asked of a GPU workspace without a mirror.
    #[error("workspace {0} has no host memory; create it with Mirroring::Full")]
    NoHostSide(String),
    /// GPU memory was asked of a workspace that has only its mirror.
    #[error("workspace {0} has only host memory; ask for that, or create it with Mirroring::Full")]
    NoDeviceSide(String),
    /// The manager has no such workspace.
    #[error("there is no workspace {0}")]
    Unknown(String),
    /// The name belongs to a workspace with another configuration.
    #[error("workspace {0} exists already, with another configuration")]
    Conflict(String),
    /// Entering it again would reset it under its buffers.
    #[error("workspace {0} is open but not current; borrow it instead")]
    AlreadyOpen(String),
    /// A workspace has one borrow at a time.
    #[error("workspace {0} is borrowed already")]
    AlreadyBorrowed(String),
    /// An open workspace cannot be destroyed.
    #[error("workspace {0} is still open")]
    StillOpen(String),
    /// A scope was closed before those inside it, which were closed with it.
    #[error("scopes were not closed from the innermost outwards")]
    OutOfOrder,
    /// An address was freed at which no block starts.
    #[error("no block starts at {0:#x}; it was freed already, or is from elsewhere")]
    NoSuchBlock(u64),
    /// A buffer or the driver failed.
    #[error(transparent)]
    Memory(#[from] MemoryError),
}

/// The figures at a refused request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shortage {
    /// The workspace's name.
    pub workspace: String,
    /// What was asked for.
    pub requested_bytes: u64,
    /// What its buffers hold.
    pub live_bytes: u64,
    /// What it has taken from the device.
    pub reserved_bytes: u64,
    /// The longest free run in that.
    pub largest_free_bytes: u64,
}

impl fmt::Display for Shortage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "workspace {}: {} bytes requested, {} live, {} reserved, largest free {}",
            self.workspace,
            self.requested_bytes,
            self.live_bytes,
            self.reserved_bytes,
            self.largest_free_bytes
        )
    }
}

impl From<DeviceError> for WorkspaceError {
    fn from(error: DeviceError) -> Self {
        Self::Memory(error.into())
    }
}

/// Turns the backend's lack of memory into `None`.
pub(super) fn unless_exhausted<T>(
    result: Result<T, impl Into<MemoryError>>,
) -> Result<Option<T>, MemoryError> {
    match result.map_err(Into::into) {
        Err(MemoryError::Device(error))
            if error.is(CudaCode::OUT_OF_MEMORY) || error.is(Errno::ENOMEM) =>
        {
            Ok(None)
        }
        result => result.map(Some),
    }
}
