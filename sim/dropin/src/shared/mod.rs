//! What the processes of a run share: one sparse file in memory, which has no name.
//!
//! It starts with the run's [`Header`] and a table of who owns each queue pair. Then each process
//! has a slice, with its [`Member`] record and the links that lead to it. No lock spans processes,
//! so one that is killed leaves nothing half done.

pub mod link;
pub mod member;

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use gdrkit_sim::exec::{MAX_FAULTS, SHARED_BYTES};

pub use member::{Member, MemberId};

/// Mappings start at multiples of the largest page size in use.
const GRANULE: u64 = 64 << 10;
const SLICE_BYTES: u64 = 1 << 40;
const MAX_MEMBERS: u64 = SHARED_BYTES / SLICE_BYTES - 1;
const FIRST_QP: u32 = 0x100;
const QP_LIMIT: u32 = (1 << 24) - 1;

#[repr(C)]
pub struct Header {
    /// When the first process joined, in nanoseconds of the monotonic clock.
    pub started_ns: AtomicU64,
    members: AtomicU32,
    qps: AtomicU32,
    keys: AtomicU32,
    /// Send-queue requests posted. They are counted only if a fault waits for one.
    pub posts: AtomicU64,
    pub faults: [FaultState; MAX_FAULTS],
}

#[repr(C)]
pub struct FaultState {
    /// When a post set it off, or 0.
    pub fired_at: AtomicU64,
    /// How many packets have met it.
    pub victims: AtomicU64,
}

/// A range of the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub offset: u64,
    pub bytes: u64,
}

pub struct Mapping {
    start: NonNull<u8>,
    pub extent: Extent,
}

// SAFETY: it only owns an address range; its users order their accesses.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// # Safety
    /// The mapping starts with a `T`, which is made of atomics and valid when zeroed.
    unsafe fn view<T>(&self) -> &T {
        // SAFETY: see above.
        unsafe { self.start.cast().as_ref() }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this value owns the range.
        unsafe { libc::munmap(self.start.as_ptr().cast(), self.extent.bytes as usize) };
    }
}

/// Where a queue pair lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner {
    pub member: MemberId,
    pub node: u32,
    pub device: u32,
}

pub struct Shared {
    file: File,
    header: Mapping,
}

fn map(file: &File, extent: Extent) -> io::Result<Mapping> {
    let (bytes, rights) = (extent.bytes as usize, libc::PROT_READ | libc::PROT_WRITE);
    let (fd, offset) = (file.as_raw_fd(), extent.offset.cast_signed());
    // SAFETY: the kernel picks the address.
    let start = unsafe { libc::mmap(ptr::null_mut(), bytes, rights, libc::MAP_SHARED, fd, offset) };
    match NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED) {
        Some(start) => Ok(Mapping { start, extent }),
        None => Err(io::Error::last_os_error()),
    }
}

impl Shared {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(path)?;
        let header = map(&file, Extent { offset: 0, bytes: GRANULE })?;
        Ok(Self { file, header })
    }

    pub fn header(&self) -> &Header {
        const { assert!(size_of::<Header>() as u64 <= GRANULE) };
        // SAFETY: see `Header`.
        unsafe { self.header.view() }
    }

    /// Running out of address space ends the process, as it does in any other allocation.
    fn map(&self, extent: Extent) -> Mapping {
        map(&self.file, extent).unwrap_or_else(|error| {
            eprintln!("gdrkit exec: cannot map {} bytes for packets: {error}", extent.bytes);
            std::process::abort()
        })
    }

    /// Gives a range's memory back to the system.
    fn release(&self, extent: Extent) {
        let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
        // SAFETY: it takes no pointer. It is made raw because libc's is a cancellation point.
        unsafe {
            libc::syscall(
                libc::SYS_fallocate,
                self.file.as_raw_fd(),
                mode,
                extent.offset,
                extent.bytes,
            )
        };
    }

    /// A key that no other region of the run has, so that one sent to the wrong peer fails.
    pub fn new_key(&self) -> u32 {
        const FIRST: u32 = 0x1000;
        FIRST + self.header().keys.fetch_add(1, Relaxed) % ((1 << 31) - FIRST)
    }

    /// A number that no queue pair of the run has had.
    pub fn new_qp(&self, owner: Owner) -> Option<u32> {
        let next = |count| (FIRST_QP + count < QP_LIMIT).then_some(count + 1);
        let number = FIRST_QP + self.header().qps.fetch_update(Relaxed, Relaxed, next).ok()?;
        let entry = [owner.member, owner.node, owner.device].map(u32::to_ne_bytes);
        self.file.write_all_at(entry.as_flattened(), owner_offset(number)).ok()?;
        Some(number)
    }

    pub fn owner(&self, qp: u32) -> Option<Owner> {
        let mut entry = [[0; 4]; 3];
        self.file.read_exact_at(entry.as_flattened_mut(), owner_offset(qp)).ok()?;
        let [member, node, device] = entry.map(u32::from_ne_bytes);
        (member != 0).then_some(Owner { member, node, device })
    }
}

fn owner_offset(qp: u32) -> u64 {
    GRANULE + u64::from(qp) * 12
}
