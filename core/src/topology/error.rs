//! Why a topology could not be read, or a choice of NICs was refused.

use super::MAX_TEXT_BYTES;

/// Why a topology could not be read, or a choice of NICs was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TopologyError {
    /// The text holds neither of the two formats.
    #[error(
        "found neither NCCL topology XML (a <system> element) nor the matrix of `nvidia-smi topo -m`"
    )]
    UnknownFormat,
    /// The text is longer than [`MAX_TEXT_BYTES`].
    #[error("too large for a topology: the limit is {} MiB", MAX_TEXT_BYTES >> 20)]
    TooLarge,
    /// The text is broken.
    #[error("line {line}: {reason}")]
    Malformed {
        /// The line, from 1.
        line: usize,
        /// What is wrong there.
        reason: String,
    },
    /// An explicit choice does not name one NIC for each GPU.
    #[error("{names} NIC names were given for {gpus} GPUs: give one for each GPU, or one for all")]
    WrongNicCount {
        /// How many names were given.
        names: usize,
        /// How many GPUs the machine has.
        gpus: usize,
    },
    /// An explicit choice names a NIC that the machine lacks.
    #[error("no NIC is named `{name}`: this machine has [{}]", known.join(", "))]
    UnknownNic {
        /// The name that was given.
        name: String,
        /// The names that exist.
        known: Vec<String>,
    },
}

impl TopologyError {
    pub(super) fn at(line: usize, reason: impl Into<String>) -> Self {
        Self::Malformed { line, reason: reason.into() }
    }
}
