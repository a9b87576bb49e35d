//! Working beside cudarc and other CUDA libraries.

use std::ptr;
use std::sync::Arc;

use cudarc::driver::{CudaStream, sys};
use gdrkit::backend::{CudaCode, Result};

use super::driver::call;
use super::{Cuda, Owner, Stream};

impl Cuda {
    /// Another library's stream in the primary context of `gpu`. Dropping the result leaves it be.
    ///
    /// # Safety
    /// `raw` is null or a `CUstream`, and outlives the result.
    #[track_caller]
    pub unsafe fn stream_from_raw(&self, gpu: usize, raw: sys::CUstream) -> Result<Stream> {
        let (context, mut actual) = (self.context(gpu)?, ptr::null_mut());
        let _current = context.enter(self.errors)?;
        // SAFETY: the caller vouches for the stream.
        unsafe { call!(self.errors, cuStreamGetCtx(raw, &mut actual))? };
        if actual != context.raw {
            let detail = format!("the stream is not in the primary context of GPU {gpu}");
            return Err(self
                .errors
                .of("cuStreamGetCtx", CudaCode::INVALID_CONTEXT)
                .with_detail(detail));
        }
        Ok(Stream { raw, context, owner: Owner::Other })
    }

    /// A cudarc stream, which the result keeps alive.
    #[track_caller]
    pub fn stream_from_cudarc(&self, stream: Arc<CudaStream>) -> Result<Stream> {
        // SAFETY: the result holds the stream's owner.
        let mut wrapped =
            unsafe { self.stream_from_raw(stream.context().ordinal(), stream.cu_stream())? };
        wrapped.owner = Owner::Cudarc(stream);
        Ok(wrapped)
    }
}
