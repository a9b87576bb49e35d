//! [`Verbs`](gdrkit::Verbs) on libibverbs, which needs the `rdma` feature.

mod absent;

use crate::Errors;

/// libibverbs. Without the `rdma` feature, every call fails with
/// [`Missing::RdmaFeature`](gdrkit::backend::Missing::RdmaFeature).
#[derive(Clone, Debug, Default)]
pub struct Ibverbs {
    pub(crate) errors: Errors,
}
