//! Why a job did not start, or did not go on.

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::backend::DeviceError;

/// Why joining a job, or a call on it, failed on this rank.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum JobError {
    /// The settings or the launcher's variables are wrong or incomplete.
    #[error("{0}")]
    Settings(String),
    /// This rank cannot listen where it should.
    #[error(
        "cannot listen at {address}: {cause}; choose another port (GDRKIT_PORT), rendezvous or interface"
    )]
    Listen {
        /// Where.
        address: SocketAddr,
        /// Why not.
        cause: DeviceError,
    },
    /// Rank 0 could not be reached by the deadline.
    #[error("rank 0 is absent: no answer at {rendezvous} within {waited:?} ({last_attempt})")]
    NoRoot {
        /// Where it was expected.
        rendezvous: String,
        /// For how long.
        waited: Duration,
        /// How the last attempt ended.
        last_attempt: String,
    },
    /// The process at the rendezvous belongs to another job.
    #[error("the job at {0} has another token; check GDRKIT_TOKEN, or choose another port")]
    WrongToken(SocketAddr),
    /// Rank 0 runs a release with another protocol.
    #[error("rank 0 speaks version {theirs} of the job protocol, and this rank version {ours}")]
    WrongVersion {
        /// This rank's.
        ours: u32,
        /// Rank 0's.
        theirs: u32,
    },
    /// A value could not be sent, or did not arrive as the type that this rank expected.
    #[error("cannot exchange a value: {0}")]
    Value(String),
    /// The operating system refused a call.
    #[error(transparent)]
    Host(#[from] DeviceError),
    /// The whole job has failed.
    #[error(transparent)]
    Failed(#[from] Failure),
}

/// What ended a job. The rank that notices it tells all the others.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message explains its fields")]
pub enum Failure {
    /// Some ranks never came to the rendezvous. `ranks` holds the lowest of the `count`.
    #[error("{} did not join the job in time", name_ranks(.ranks, *.count))]
    Absent { ranks: Vec<usize>, count: usize },
    /// Two processes have the same rank.
    #[error("two processes claim to be rank {rank}")]
    DuplicateRank { rank: usize },
    /// Ranks disagree on how many they are.
    #[error("rank {rank} counts {theirs} ranks in the job, and rank 0 counts {ours}")]
    WrongSize { rank: usize, theirs: usize, ours: usize },
    /// A rank's process ended, or the connection to it broke.
    #[error("rank {rank} is dead: rank {witness} lost its connection to it ({cause})")]
    Dead { rank: usize, witness: usize, cause: String },
    /// A rank is connected, but does not answer or has not made the call that the others wait in.
    #[error("rank {rank} is stalled: it did not answer the others by the deadline")]
    Stalled { rank: usize },
    /// A rank left in good order, while the others still needed it.
    #[error("rank {rank} has left the job")]
    Left { rank: usize },
    /// Two ranks made different calls.
    #[error("rank {} called {}, but rank {} called {}", .ranks[0], .calls[0], .ranks[1], .calls[1])]
    Mismatch { ranks: [usize; 2], calls: [String; 2] },
    /// A rank gave up.
    #[error("rank {rank} aborted the job: {reason}")]
    Aborted { rank: usize, reason: String },
}

impl Failure {
    /// The rank at fault, or the first of them.
    pub fn rank(&self) -> Option<usize> {
        match self {
            Self::Absent { ranks, .. } => ranks.first().copied(),
            Self::Mismatch { .. } => None,
            Self::DuplicateRank { rank }
            | Self::WrongSize { rank, .. }
            | Self::Dead { rank, .. }
            | Self::Stalled { rank }
            | Self::Left { rank }
            | Self::Aborted { rank, .. } => Some(*rank),
        }
    }
}

fn name_ranks(ranks: &[usize], count: usize) -> String {
    let names: Vec<String> = ranks.iter().map(usize::to_string).collect();
    let names = names.join(", ");
    match count.saturating_sub(ranks.len()) {
        0 if count == 1 => format!("rank {names}"),
        0 => format!("ranks {names}"),
        more => format!("ranks {names} and {more} more"),
    }
}

impl From<postcard::Error> for JobError {
    fn from(error: postcard::Error) -> Self {
        Self::Value(error.to_string())
    }
}
