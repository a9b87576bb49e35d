//! Running a closure in a stream's order (S9).

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};

use cudarc::driver::sys::{self, CUresult};
use gdrkit::backend::{Result, Task};

use super::driver::call;
use super::{Cuda, Stream};
use crate::host::idle;

impl Cuda {
    #[track_caller]
    pub(super) fn add_callback(&self, stream: &Stream, function: Task) -> Result<()> {
        let _current = self.submit(stream)?;
        let task = Box::into_raw(Box::new(function));
        // SAFETY: `run_task` takes the box back, unless the driver refused it. A callback, unlike
        // `cuLaunchHostFunc`, runs exactly once: after a failure too, and never from a graph.
        unsafe {
            call!(self.errors, cuStreamAddCallback(stream.raw, Some(run_task), task.cast(), 0))
                .inspect_err(|_| drop(Box::from_raw(task)))
        }
    }
}

/// # Safety
/// `task` is a boxed [`Task`], which this call takes.
unsafe extern "C" fn run_task(_stream: sys::CUstream, status: CUresult, task: *mut c_void) {
    // SAFETY: see above.
    let task = unsafe { Box::from_raw(task.cast::<Task>()) };
    // A panic has been printed, as a detached thread's is, and must not unwind into the driver.
    let _ = catch_unwind(AssertUnwindSafe(|| {
        if status == CUresult::CUDA_SUCCESS {
            task();
        }
    }));
    idle::wake_all();
}
