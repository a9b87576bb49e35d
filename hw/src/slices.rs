//! cudarc's slices as buffers, and buffers as cudarc's views. Neither way copies.

use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtrMut};
use gdrkit::Backend;
use gdrkit::backend::Ptr;
use gdrkit::memory::{Buffer, Intent, MemoryError, MemoryKind, Stream};

use crate::Hardware;

/// A cudarc stream that gdrkit uses too. Work on the memory that passes through it stays in order,
/// whichever library enqueues it.
///
/// ```no_run
/// use gdrkit::channel::Channel;
/// use gdrkit::memory::Buffer;
/// use gdrkit_hw::cudarc::driver::{CudaContext, CudaSlice};
/// use gdrkit_hw::{Hardware, SharedStream};
///
/// # fn both_ways(channel: &Channel<Hardware>) -> Result<(), Box<dyn std::error::Error>> {
/// let (hardware, theirs) = (Hardware::new(), CudaContext::new(0)?.new_stream()?);
/// let shared = SharedStream::new(&hardware, theirs.clone())?;
///
/// let slice = theirs.clone_htod(&[1.0f32; 1024])?;
/// let sent = channel.send(shared.adopt(slice), shared.stream()).wait()?;
/// let slice: CudaSlice<f32> = sent.into_owner().expect("it was adopted");
///
/// let mut buffer = Buffer::gpu(&hardware, 0, 4096)?;
/// shared.with_view_mut(&mut buffer, |mut view| theirs.memcpy_dtod(&slice, &mut view))??;
/// # Ok(())
/// # }
/// ```
pub struct SharedStream {
    theirs: Arc<CudaStream>,
    ours: Stream<Hardware>,
}

impl SharedStream {
    /// # Errors
    /// If the stream is not in its GPU's primary context.
    #[track_caller]
    pub fn new(hardware: &Hardware, stream: Arc<CudaStream>) -> Result<Self, MemoryError> {
        let raw = hardware.gpu().stream_from_cudarc(Arc::clone(&stream))?;
        Ok(Self { theirs: stream, ours: Stream::wrap(hardware, raw) })
    }

    /// The stream, for gdrkit's calls.
    pub fn stream(&self) -> &Stream<Hardware> {
        &self.ours
    }

    /// Makes a slice a buffer, whose next use follows the slice's pending work.
    /// [`Buffer::into_owner`] gives the slice back.
    ///
    /// cudarc allocates from the stream-ordered pool, which neither a NIC nor another process can
    /// reach (G15), so the channel stages such a buffer unless its peer is in this process.
    pub fn adopt<T: Pod>(&self, mut slice: CudaSlice<T>) -> Buffer<Hardware> {
        // This also holds the stream until other streams have finished with the slice.
        let address = slice.device_ptr_mut(&self.theirs).0;
        let span = Ptr::from_address(address).span(slice.num_bytes() as u64);
        let kind = MemoryKind::Gpu(slice.ordinal());
        // SAFETY: the buffer owns the slice, any bytes are a `T`, and the work is declared next.
        let buffer = unsafe { Buffer::foreign(self.ours.backend(), span, kind, slice) };
        buffer.record_use(&self.ours, Intent::Write);
        buffer
    }

    /// Lends a buffer to kernels and library calls that read it. They follow the buffer's pending
    /// work, and its later uses follow them.
    ///
    /// # Errors
    /// If the buffer is not on this stream's GPU, is not made of whole `T`s, or outlived its scope.
    #[track_caller]
    pub fn with_view<T: Pod, R>(
        &self,
        buffer: &Buffer<Hardware>,
        action: impl FnOnce(CudaView<'_, T>) -> R,
    ) -> Result<R, MemoryError> {
        buffer.check_readable()?;
        Ok(action(self.lend(buffer, Intent::Read)?.slice().as_view()))
    }

    /// [`with_view`](Self::with_view), for work that also writes the buffer.
    ///
    /// # Errors
    /// As there, and if the buffer is shared.
    #[track_caller]
    pub fn with_view_mut<T: Pod, R>(
        &self,
        buffer: &mut Buffer<Hardware>,
        action: impl FnOnce(CudaViewMut<'_, T>) -> R,
    ) -> Result<R, MemoryError> {
        buffer.check_writable()?;
        let mut loan = self.lend(buffer, Intent::Write)?;
        Ok(action(loan.slice().as_view_mut()))
    }

    #[track_caller]
    fn lend<'a, T>(
        &'a self,
        buffer: &'a Buffer<Hardware>,
        intent: Intent,
    ) -> Result<Loan<'a, T>, MemoryError> {
        let (span, kind, gpu) = (buffer.span(), buffer.kind(), self.ours.gpu());
        if kind != MemoryKind::Gpu(gpu) {
            return Err(MemoryError::Unreachable { kind, gpu });
        }
        let element_bytes = size_of::<T>() as u64;
        let is_aligned = span.address().is_multiple_of(align_of::<T>() as u64);
        if element_bytes == 0 || !is_aligned || !span.len.is_multiple_of(element_bytes) {
            return Err(MemoryError::Misaligned { span, element_bytes });
        }
        self.ours.wait_buffer(buffer, intent)?;
        let len = (span.len / element_bytes) as usize;
        // SAFETY: the loan borrows the buffer, and gives the slice up without freeing it.
        let mut slice = unsafe { self.theirs.upgrade_device_ptr(span.address(), len) };
        // Counts as a write on this stream, which cudarc makes its other streams wait for.
        drop(slice.device_ptr_mut(&self.theirs));
        Ok(Loan { slice: Some(slice), buffer, stream: &self.ours, intent })
    }
}

/// A slice that does not own its memory. Dropping it tells the buffer of the work that it was given.
struct Loan<'a, T> {
    slice: Option<CudaSlice<T>>,
    buffer: &'a Buffer<Hardware>,
    stream: &'a Stream<Hardware>,
    intent: Intent,
}

impl<T> Loan<'_, T> {
    fn slice(&mut self) -> &mut CudaSlice<T> {
        self.slice.as_mut().expect("only drop takes the slice")
    }
}

impl<T> Drop for Loan<'_, T> {
    fn drop(&mut self) {
        // Leaking holds the slice's stream until the other streams have finished with it.
        self.slice.take().map(CudaSlice::leak);
        self.buffer.record_use(self.stream, self.intent);
    }
}
