//! Registered memory of this process, and a NIC's copies to and from it.
//!
//! Nothing is pinned, and only some ways of freeing memory can be followed (G7, M7). So each
//! copy first looks whether the memory is still there, and touches nothing if it is not.

pub mod cuda;
pub mod keep;
pub mod maps;

use std::cell::Cell;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{fs, ptr};

use gdrkit::backend::{Errno, Span};
use gdrkit_sim::fabric::Picos;
use gdrkit_sim::nic::Refusal;

use crate::caller::Caller;
use cuda::{Allocation, Engine, Engines};

/// Bytes of this process that a NIC may reach.
#[derive(Clone, Copy)]
pub struct Piece {
    pub address: u64,
    pub len: usize,
    gpu: Option<Gpu>,
    /// Whether they were seen to be mapped a moment ago.
    is_fresh: bool,
    /// The call that registered them.
    pub registered: Caller,
}

#[derive(Clone, Copy)]
struct Gpu {
    engine: Engine,
    /// The registration's first address, and the buffer id there (G5).
    first: (u64, u64),
}

/// What a registration holds.
pub struct Pin {
    pub whole: Piece,
    /// The address that requests use for the first byte.
    pub iova: u64,
    pub forwarding: keep::Forwarding,
    /// When a short copy last looked at a block, and its number.
    looked_at: Cell<Option<(Picos, u64)>>,
}

/// Looking takes longer than all else about a short message, so one look at a block serves for a
/// moment. A block is no larger than a page.
const BLOCK_BYTES: u64 = 4096;
const MOMENT: Picos = 50_000_000;

/// Why a copy did not happen.
#[derive(Clone, Copy, Debug)]
pub enum Unreachable {
    Freed,
    Cuda(cuda::Code),
}

impl Pin {
    pub fn new(
        engines: &mut Engines,
        span: Span,
        iova: u64,
        writable: bool,
        registered: Caller,
    ) -> Result<Self, Refusal> {
        let fault = |reason: String| Refusal::new(Errno::EFAULT, reason);
        let gpu = match Allocation::at(span.address()) {
            Some(allocation) if !allocation.rdma_capable => {
                return Err(fault(format!("the GPU memory at {span:?} is not RDMA-capable")));
            }
            Some(_) if Allocation::at(span.end() - 1).is_none() => {
                return Err(fault(format!("{span:?} leaves its GPU allocation")));
            }
            Some(allocation) => Some(Gpu {
                engine: (engines.of(allocation))
                    .map_err(|code| fault(format!("the CUDA driver gives error {code}")))?,
                first: (span.address(), allocation.buffer_id),
            }),
            None => {
                let listing = fs::read("/proc/self/maps").unwrap_or_default();
                let (right, use_) = if writable { ('w', "writing") } else { ('r', "reading") };
                let range = span.address()..span.end();
                if !maps::covers(&String::from_utf8_lossy(&listing), range, right) {
                    return Err(fault(format!("not all of {span:?} is mapped for {use_}")));
                }
                None
            }
        };
        let whole = Piece {
            address: span.address(),
            len: span.len as usize,
            gpu,
            is_fresh: false,
            registered,
        };
        Ok(Self {
            whole,
            iova,
            forwarding: keep::Forwarding::default(),
            looked_at: Cell::default(),
        })
    }

    /// The bytes that requests know as `span`.
    pub fn piece(&self, span: Span, now: Picos) -> Piece {
        let address = self.whole.address + (span.address() - self.iova);
        let address = self.forwarding.get().map_or(address, |kept| kept.new_address(address));
        let block = address / BLOCK_BYTES;
        let is_short = !self.whole.on_gpu() && address + span.len <= (block + 1) * BLOCK_BYTES;
        let mut is_fresh = (self.looked_at.get())
            .is_some_and(|(at, of)| is_short && of == block && now < at + MOMENT);
        if is_short && !is_fresh && is_mapped(address, 1) {
            self.looked_at.set(Some((now, block)));
            is_fresh = true;
        }
        Piece { address, is_fresh, len: span.len as usize, ..self.whole }
    }
}

/// Whether the CPU can reach every byte of a range.
fn is_mapped(address: u64, len: usize) -> bool {
    // SAFETY: it has no preconditions.
    static PAGE: LazyLock<u64> =
        LazyLock::new(|| unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64);
    let in_page = address & (*PAGE - 1);
    // SAFETY: an asynchronous `msync` only looks at the mappings. It is made raw because libc's
    // is a cancellation point.
    unsafe {
        libc::syscall(libc::SYS_msync, address - in_page, len + in_page as usize, libc::MS_ASYNC)
            == 0
    }
}

impl Piece {
    pub fn on_gpu(&self) -> bool {
        self.gpu.is_some()
    }

    pub fn pointer(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.address as usize)
    }

    pub fn check(&self) -> Result<(), Unreachable> {
        let present = match self.gpu {
            Some(Gpu { first: (address, id), .. }) => {
                Allocation::at(address).is_some_and(|now| now.buffer_id == id)
            }
            None => self.is_fresh || is_mapped(self.address, self.len),
        };
        present.then_some(()).ok_or(Unreachable::Freed)
    }

    pub fn read(&self, into: &mut [u8]) -> Result<(), Unreachable> {
        self.check()?;
        if let Some(gpu) = self.gpu {
            return gpu.engine.download(into, self.address).map_err(Unreachable::Cuda);
        }
        // SAFETY: the program has lent these bytes to the NIC, and they are mapped.
        unsafe { ptr::copy_nonoverlapping(self.pointer(), into.as_mut_ptr(), into.len()) };
        Ok(())
    }

    /// The last word lands last, as on the NICs that programs which poll it were written for.
    pub fn write(&self, from: &[u8]) -> Result<(), Unreachable> {
        self.check()?;
        if let Some(gpu) = self.gpu {
            return gpu.engine.upload(self.address, from).map_err(Unreachable::Cuda);
        }
        let (bulk, last) = from.split_at(from.len().saturating_sub(8));
        // SAFETY: as in `read`.
        unsafe {
            ptr::copy_nonoverlapping(bulk.as_ptr(), self.pointer(), bulk.len());
            std::sync::atomic::fence(Ordering::Release);
            ptr::copy_nonoverlapping(last.as_ptr(), self.pointer().add(bulk.len()), last.len());
        }
        Ok(())
    }

    /// Replaces an 8-byte word, indivisibly against the atomics of this process's NICs (V21).
    pub fn update(&self, change: impl FnOnce(u64) -> u64) -> Result<u64, Unreachable> {
        let mut word = [0; 8];
        self.read(&mut word)?;
        let old = u64::from_ne_bytes(word);
        let new = change(old);
        if new == old {
            return Ok(old);
        }
        if self.gpu.is_none() && self.address.is_multiple_of(8) {
            // SAFETY: as in `read`, and the word is aligned.
            let word = unsafe { AtomicU64::from_ptr(self.pointer().cast()) };
            word.store(new, Ordering::Release);
        } else {
            self.write(&new.to_ne_bytes())?;
        }
        Ok(old)
    }
}
