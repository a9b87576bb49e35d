//! Why a cluster could not be made.

use std::path::{Path, PathBuf};

use gdrkit::topology::TopologyError;

use super::Cluster;

/// Why a cluster could not be made.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ClusterError {
    /// No preset has this name.
    #[error("no preset is named `{0}`: the presets are {presets}", presets = Cluster::PRESETS.join(", "))]
    UnknownPreset(String),
    /// This is neither a preset nor a file.
    #[error("`{}` is neither a file nor a preset ({})", .0.display(), Cluster::PRESETS.join(", "))]
    NotFound(PathBuf),
    /// The text is in none of the three formats.
    #[error(
        "found no NCCL topology XML (a <system> element), `nvidia-smi topo -m` matrix or TOML \
         description (a line `format = 1`)"
    )]
    UnknownFormat,
    /// A description is broken.
    #[error("line {line}: {reason}")]
    Description {
        /// The line, from 1.
        line: usize,
        /// What is wrong there.
        reason: String,
    },
    /// A count or figure that the cluster cannot have.
    #[error("{0}")]
    Invalid(String),
    /// A topology is broken.
    #[error(transparent)]
    Topology(#[from] TopologyError),
    /// A file could not be read.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// One of the other errors, met in a file.
    #[error("{}: {error}", path.display())]
    InFile {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        error: Box<ClusterError>,
    },
}

impl ClusterError {
    pub(super) fn in_file(self, path: &Path) -> Self {
        Self::InFile { path: path.to_owned(), error: Box::new(self) }
    }
}
