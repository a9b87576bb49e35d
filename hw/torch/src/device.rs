//! The process's workspaces, and PyTorch's streams as gdrkit's.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{LazyLock, OnceLock};

use gdrkit::backend::Ptr;
use gdrkit::memory::{MemoryKind, Stream};
use gdrkit::workspace::{AddressAllocator, Config, Wait};
use gdrkit::{Backend, Gpu};
use gdrkit_hw::Hardware;
use gdrkit_hw::cudarc::driver::sys::CUstream;
use parking_lot::Mutex;

pub type Error = Box<dyn std::error::Error>;

const MOST_GPUS: usize = 128;
/// What PyTorch's own allocator gives. Kernels are chosen by alignment, and with them the rounding.
const ALIGNMENT_BYTES: u64 = 512;

static HARDWARE: LazyLock<Hardware> = LazyLock::new(Hardware::new);
static DEVICES: [OnceLock<Box<Device>>; MOST_GPUS] = [const { OnceLock::new() }; MOST_GPUS];
static MAX_BYTES: AtomicU64 = AtomicU64::new(0);
/// By the GPU that they were used for, and their handle.
static STREAMS: Mutex<BTreeMap<(usize, usize), Stream<Hardware>>> = Mutex::new(BTreeMap::new());

pub fn set_max_bytes(max_bytes: u64) {
    MAX_BYTES.store(max_bytes, Ordering::Relaxed);
}

pub struct Device {
    gpu: usize,
    pub allocator: AddressAllocator<Hardware>,
}

impl Device {
    pub fn get(gpu: c_int) -> Option<&'static Self> {
        Some(DEVICES.get(usize::try_from(gpu).ok()?)?.get()?)
    }

    pub fn all() -> impl Iterator<Item = &'static Self> {
        (0..MOST_GPUS as c_int).filter_map(Self::get)
    }

    pub fn get_or_create(gpu: c_int) -> Result<&'static Self, Error> {
        if let Some(device) = Self::get(gpu) {
            return Ok(device);
        }
        let gpu = (usize::try_from(gpu).ok().filter(|&gpu| gpu < MOST_GPUS))
            .ok_or_else(|| format!("there is no GPU {gpu}"))?;
        let config = Config {
            alignment_bytes: ALIGNMENT_BYTES,
            max_bytes: MAX_BYTES.load(Ordering::Relaxed),
            // The CPU runs far ahead of the GPU here, and PyTorch's own allocator may block too.
            wait: Wait::BeforeGrowing,
            ..Config::on(MemoryKind::Gpu(gpu))
        };
        let allocator = AddressAllocator::new(&*HARDWARE, &format!("cuda:{gpu}"), config)?;
        Ok(DEVICES[gpu].get_or_init(|| Box::new(Self { gpu, allocator })))
    }

    /// # Safety
    /// `raw` is null or a stream that is never destroyed.
    pub unsafe fn alloc(&self, len: u64, raw: CUstream) -> Result<u64, Error> {
        // SAFETY: passed on to the caller.
        let stream = unsafe { self.stream(raw) }?;
        // A replay would write to blocks that have long been handed to others.
        if !raw.is_null() && HARDWARE.gpu().is_capturing(stream.raw())? {
            return Err("allocating while a CUDA graph is captured is not supported".into());
        }
        Ok(self.allocator.alloc(&stream, len)?.address())
    }

    /// # Safety
    /// As for [`alloc`](Self::alloc).
    pub unsafe fn record_stream(address: u64, raw: CUstream) -> Result<(), Error> {
        if let MemoryKind::Gpu(gpu) = HARDWARE.gpu().pointer_info(Ptr::from_address(address))?.kind
            && let Some(device) = Self::get(gpu as c_int)
        {
            // SAFETY: passed on to the caller.
            device.allocator.record_stream(address, &unsafe { device.stream(raw) }?);
        }
        Ok(())
    }

    /// A null handle is this GPU's default stream. Any other may be of another GPU that reads here.
    ///
    /// # Safety
    /// As for [`alloc`](Self::alloc).
    unsafe fn stream(&self, raw: CUstream) -> Result<Stream<Hardware>, Error> {
        let (mut streams, key) = (STREAMS.lock(), (self.gpu, raw.addr()));
        if let Some(stream) = streams.get(&key) {
            return Ok(stream.clone());
        }
        // SAFETY: passed on to the caller.
        let on = |gpu| unsafe { HARDWARE.gpu().stream_from_raw(gpu, raw) };
        let wrapped = on(self.gpu)
            .or_else(|error| Self::all().find_map(|other| on(other.gpu).ok()).ok_or(error))?;
        Ok(streams.entry(key).or_insert(Stream::wrap(&*HARDWARE, wrapped)).clone())
    }
}
