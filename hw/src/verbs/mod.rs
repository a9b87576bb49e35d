//! [`Verbs`](gdrkit::Verbs) on libibverbs, which needs the `rdma` feature.
//!
//! The types are those of `ibverbs-sys`, but the functions come from `dlopen`, so a program does not
//! depend on the library to start.

#[cfg(not(feature = "rdma"))]
mod absent;
#[cfg(feature = "rdma")]
mod present;

#[cfg(feature = "rdma")]
pub use present::{Cq, Device, Domain, Notifier, Qp, Region, Srq};

use crate::Errors;

/// libibverbs. Without the `rdma` feature, every call fails with
/// [`Missing::RdmaFeature`](gdrkit::backend::Missing::RdmaFeature).
#[derive(Clone, Debug, Default)]
pub struct Ibverbs {
    pub(crate) errors: Errors,
}
