//! The three traits of one simulated process.

use std::sync::Arc;

use gdrkit::Backend;

use crate::world::Caller;
use crate::{SimGpu, SimHost, SimVerbs};

/// One simulated process's GPUs, NICs and operating system.
#[derive(Clone)]
pub struct SimBackend(Arc<(SimHost, SimGpu, SimVerbs)>);

impl SimBackend {
    pub(crate) fn new(caller: &Caller) -> Self {
        Self(Arc::new((SimHost(caller.clone()), SimGpu(caller.clone()), SimVerbs(caller.clone()))))
    }
}

impl Backend for SimBackend {
    type Host = SimHost;
    type Gpu = SimGpu;
    type Verbs = SimVerbs;

    fn host(&self) -> &SimHost {
        &self.0.0
    }

    fn gpu(&self) -> &SimGpu {
        &self.0.1
    }

    fn verbs(&self) -> &SimVerbs {
        &self.0.2
    }
}

impl std::fmt::Debug for SimBackend {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("SimBackend")
    }
}
