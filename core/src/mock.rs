//! mockall mocks of the three traits (feature `mock`), for code that must meet one exact answer.
//!
//! A mock says what each call returns, so it suits error paths and odd machines. For anything that
//! moves data, use the simulator.
//!
//! ```
//! use gdrkit::backend::{DeviceError, Errno};
//! use gdrkit::mock::{MockBackend, MockGpu, MockHost, MockVerbs};
//! use gdrkit::nic::{Nic, NicError, NicSettings};
//!
//! let mut verbs = MockVerbs::new();
//! verbs
//!     .expect_open()
//!     .withf(|name| name == "mlx5_0")
//!     .once()
//!     .returning(|_| Err(DeviceError::new("ibv_open_device", Errno::EACCES)));
//! let backend = MockBackend::new(MockHost::new(), MockGpu::new(), verbs);
//!
//! let opened = Nic::open(&backend, "mlx5_0", &NicSettings::default());
//! assert!(matches!(opened, Err(NicError::Device(error)) if error.is(Errno::EACCES)));
//! ```

use std::sync::Arc;

use crate::Backend;
pub use crate::backend::gpu::MockGpu;
pub use crate::backend::host::MockHost;
pub use crate::backend::verbs::MockVerbs;

/// Three mocks as one [`Backend`]. Every handle is a `u64`, and the expectations are checked when
/// the last clone is dropped.
#[derive(Clone)]
pub struct MockBackend(Arc<(MockHost, MockGpu, MockVerbs)>);

impl MockBackend {
    /// Takes mocks whose expectations are set.
    pub fn new(host: MockHost, gpu: MockGpu, verbs: MockVerbs) -> Self {
        Self(Arc::new((host, gpu, verbs)))
    }
}

impl Backend for MockBackend {
    type Host = MockHost;
    type Gpu = MockGpu;
    type Verbs = MockVerbs;

    fn host(&self) -> &MockHost {
        &self.0.0
    }

    fn gpu(&self) -> &MockGpu {
        &self.0.1
    }

    fn verbs(&self) -> &MockVerbs {
        &self.0.2
    }
}
