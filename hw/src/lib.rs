//! gdrkit's traits on real hardware: Linux, the CUDA driver and libibverbs.
//!
//! Both libraries are loaded by the first call that needs them, so a program starts on any machine,
//! and the half that is absent fails with [`Cause::Missing`](gdrkit::backend::Cause::Missing). The
//! NIC half also needs the `rdma` feature. Nothing here decides anything: a method makes the call
//! that it is named after, and reports what the device said.
//!
//! ```
//! use gdrkit::prelude::*;
//!
//! let hardware = gdrkit_hw::Hardware::new();
//! match hardware.gpu().devices() {
//!     Ok(gpus) => println!("{} GPUs", gpus.len()),
//!     Err(error) => println!("no GPU: {error}"),
//! }
//! ```

pub mod gpu;
pub mod host;
pub mod verbs;

mod errors;
mod library;
mod slices;

use std::path::PathBuf;

pub use cudarc;
use gdrkit::Backend;

use errors::Errors;
pub use gpu::Cuda;
pub use host::Linux;
pub use slices::SharedStream;
pub use verbs::Ibverbs;

/// This machine's GPUs, NICs and operating system.
#[derive(Clone, Debug, Default)]
pub struct Hardware {
    host: Linux,
    gpu: Cuda,
    verbs: Ibverbs,
}

impl Hardware {
    /// Loads nothing and touches no device, so it cannot fail.
    pub fn new() -> Self {
        Self::default()
    }

    /// Names `rank` in every error.
    #[must_use]
    pub fn with_rank(mut self, rank: u32) -> Self {
        let errors = Errors::on_rank(rank);
        self.host.errors = errors;
        self.gpu.errors = errors;
        self.verbs.errors = errors;
        self
    }

    /// Takes [`topology`](gdrkit::Host::topology) and [`facts`](gdrkit::Host::facts) from the `sys`,
    /// `proc` and `dev` folders under `root` alone, without asking any library. It is for tests, and
    /// for a copy of another machine's files.
    #[must_use]
    pub fn with_root(mut self, root: impl Into<PathBuf>) -> Self {
        self.host.describe_from(root.into());
        self
    }
}

impl Backend for Hardware {
    type Host = Linux;
    type Gpu = Cuda;
    type Verbs = Ibverbs;

    #[inline]
    fn host(&self) -> &Linux {
        &self.host
    }

    #[inline]
    fn gpu(&self) -> &Cuda {
        &self.gpu
    }

    #[inline]
    fn verbs(&self) -> &Ibverbs {
        &self.verbs
    }
}
