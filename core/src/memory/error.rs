//! Why an operation on a buffer was refused.

use super::MemoryKind;
use crate::backend::{DeviceError, Span};
use crate::nic::NicError;

/// Why an operation on a [`Buffer`](super::Buffer) failed. A refused operation changes nothing.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum MemoryError {
    /// The driver or the operating system failed.
    #[error(transparent)]
    Device(#[from] DeviceError),
    /// A NIC could not register the memory.
    #[error(transparent)]
    Registration(Box<NicError>),
    /// A range does not lie in the buffer.
    #[error("{len} bytes at offset {offset} do not fit a buffer of {buffer_len} bytes")]
    OutOfBounds { offset: u64, len: u64, buffer_len: u64 },
    /// Two buffers had to be equally long.
    #[error("the target has {target_len} bytes and the source has {source_len}")]
    LengthMismatch { target_len: u64, source_len: u64 },
    /// A buffer is not made of whole, aligned elements.
    #[error("{span:?} is not a whole number of aligned {element_bytes}-byte elements")]
    Misaligned { span: Span, element_bytes: u64 },
    /// Only elements of 1, 2, 4 or 8 bytes can be compared.
    #[error("elements have 1, 2, 4 or 8 bytes, not {0}")]
    ElementSize(u32),
    /// A write to a buffer that others may be reading.
    #[error("the buffer is shared, and so read-only until its shares are joined or dropped")]
    Shared,
    /// A kernel was given memory that its GPU does not reach.
    #[error("a kernel on GPU {gpu} cannot reach {kind:?} memory; copy it there first")]
    Unreachable { kind: MemoryKind, gpu: usize },
    /// The CPU was asked for a slice of GPU memory.
    #[error("the CPU cannot view the memory of GPU {gpu}; use `read` or `to_vec`")]
    NotHostMemory { gpu: usize },
    /// A kernel's model touches memory outside the buffers that it was launched with.
    #[error("kernel {kernel} touches {span:?}, which is in no buffer that it was given for that")]
    Undeclared { kernel: &'static str, span: Span },
    /// The buffer belongs to a workspace scope that has closed.
    #[error("the buffer outlived its scope in workspace {workspace}; open workspaces: {open:?}")]
    Leaked { workspace: String, open: Vec<String> },
    /// The buffer belongs to an earlier scope of a workspace that is open again.
    #[error(
        "the buffer is of generation {buffer_generation}, and workspace {workspace} is in \
         generation {generation}; open workspaces: {open:?}"
    )]
    Outdated { workspace: String, buffer_generation: u64, generation: u64, open: Vec<String> },
}

impl From<NicError> for MemoryError {
    fn from(error: NicError) -> Self {
        Self::Registration(Box::new(error))
    }
}
