//! The NIC half of a build without the `rdma` feature. No handle can exist, since none can be made.

use std::convert::Infallible;
use std::sync::Arc;

use gdrkit::backend::gpu::DmaBuf;
use gdrkit::backend::verbs::*;
use gdrkit::backend::{Missing, Result, Span};
use gdrkit::{Time, Verbs};

use super::Ibverbs;

/// Stands for every handle. It has no value, but is not an empty type to the compiler's lints, so
/// callers' code is the same with and without the feature.
#[derive(Debug)]
pub struct Absent(Infallible);

/// Methods that cannot be called, because their first argument has no value.
macro_rules! uncallable {
    ($($($keyword:ident)+($handle:ty $(, $argument:ty)*) $(-> $result:ty)?;)*) => {$(
        $($keyword)+(&self, handle: $handle $(, _: $argument)*) $(-> $result)? {
            match handle.0 {}
        }
    )*};
}

impl Verbs for Ibverbs {
    type Device = Absent;
    type Domain = Absent;
    type Region = Absent;
    type Cq = Absent;
    type Qp = Absent;
    type Srq = Absent;
    type Notifier = Absent;

    #[track_caller]
    fn device_names(&self) -> Result<Arc<[String]>> {
        Err(self.errors.of("ibv_get_device_list", Missing::RdmaFeature))
    }

    #[track_caller]
    fn open(&self, _name: &str) -> Result<Absent> {
        Err(self.errors.of("ibv_open_device", Missing::RdmaFeature))
    }

    uncallable! {
        fn query_device(&Absent) -> Result<DeviceInfo>;
        fn query_port(&Absent, u8) -> Result<PortInfo>;
        fn query_gids(&Absent, u8) -> Result<Vec<GidEntry>>;
        fn port_counters(&Absent, u8) -> Result<Vec<(String, u64)>>;
        fn poll_async_event(&Absent) -> Result<Option<AsyncEvent>>;
        fn create_domain(&Absent) -> Result<Absent>;
        fn destroy_domain(Absent) -> Result<()>;
        unsafe fn register(&Absent, Span, Access) -> Result<Absent>;
        unsafe fn register_dmabuf(&Absent, &DmaBuf, u64, Span, Access) -> Result<Absent>;
        fn supports_dmabuf(&Absent) -> bool;
        fn keys(&Absent) -> Keys;
        fn deregister(Absent) -> Result<()>;
        fn create_notifier(&Absent) -> Result<Absent>;
        fn destroy_notifier(Absent) -> Result<()>;
        fn create_cq(&Absent, u32, Option<(&Absent, u64)>) -> Result<Absent>;
        fn cq_capacity(&Absent) -> u32;
        fn poll(&Absent, &mut [Completion]) -> Result<usize>;
        fn arm(&Absent, bool) -> Result<()>;
        fn wait_cq_event(&Absent, Time) -> Result<Option<u64>>;
        fn ack_cq_events(&Absent, u32);
        fn destroy_cq(Absent) -> Result<()>;
        fn create_srq(&Absent, u32, u32) -> Result<Absent>;
        fn srq_capacity(&Absent) -> u32;
        fn arm_srq(&Absent, u32) -> Result<()>;
        fn destroy_srq(Absent) -> Result<()>;
        fn create_qp(&Absent, &QpConfig<'_, Absent, Absent>) -> Result<Absent>;
        fn qp_number(&Absent) -> u32;
        fn qp_capacity(&Absent) -> Capacity;
        fn qp_state(&Absent) -> Result<QpState>;
        fn modify_qp(&Absent, &QpAttributes) -> Result<()>;
        fn writes_land_in_order(&Absent) -> bool;
        unsafe fn post_send(&Absent, &[SendRequest<'_>]) -> Result<(), PostError>;
        unsafe fn post_recv(&Absent, &[RecvRequest<'_>]) -> Result<(), PostError>;
        unsafe fn post_srq_recv(&Absent, &[RecvRequest<'_>]) -> Result<(), PostError>;
    }
}
