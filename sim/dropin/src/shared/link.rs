//! A queue of messages with payloads, from one process to one other.
//!
//! It is a ring that is never full: where a message does not fit, the writer moves on to a larger
//! ring. So a sender never waits, and what it has sent survives it. Positions count all bytes ever
//! written.

use std::marker::PhantomData;
use std::slice;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use super::{Extent, GRANULE, Mapping, Member, MemberId, Shared};

/// Records start on cache lines.
const LINE: u64 = 64;
/// Enough for a receipt and a short request.
const PREFETCHED_BYTES: u64 = 8 * LINE;

#[repr(C, align(64))]
struct Line<T>(T);

/// The first ring follows it, one granule further on.
#[repr(C)]
struct Control {
    written: Line<AtomicU64>,
    /// It trails `written`, and is the line that a polling reader spins on.
    announced: Line<AtomicU64>,
    read: Line<AtomicU64>,
    landing: Line<Landing>,
    previous_link: AtomicU64,
    writer: AtomicU32,
}

/// How the writer's copies into the reader's memory stand.
#[repr(C)]
pub struct Landing {
    /// Whether one is under way.
    pub busy: AtomicBool,
    /// The position after the message of the last one.
    pub until: AtomicU64,
}

/// What a record starts with. A message and its payload follow.
#[derive(Clone, Copy)]
enum Prefix {
    Message {
        payload_bytes: u64,
    },
    /// The next record is at the start of the ring.
    Wrap,
    /// The next record is at the start of another ring.
    Move(Extent),
}

struct End<M> {
    control: Mapping,
    ring: Mapping,
    /// The position at which the ring was first used.
    base: u64,
    position: u64,
    messages: PhantomData<M>,
}

impl<M> End<M> {
    const HEAD_BYTES: u64 = (size_of::<Prefix>() + size_of::<M>()) as u64;

    fn open(shared: &Shared, offset: u64) -> Self {
        const { assert!(align_of::<M>() <= align_of::<Prefix>()) };
        let granule = |offset| shared.map(Extent { offset, bytes: GRANULE });
        Self {
            control: granule(offset),
            ring: granule(offset + GRANULE),
            base: 0,
            position: 0,
            messages: PhantomData,
        }
    }

    fn control(&self) -> &Control {
        // SAFETY: see `Control`.
        unsafe { self.control.view() }
    }

    fn record_bytes(payload_bytes: u64) -> u64 {
        (Self::HEAD_BYTES + payload_bytes).next_multiple_of(LINE)
    }

    /// A ring's size is a power of two.
    fn index(&self) -> u64 {
        (self.position - self.base) & (self.ring.extent.bytes - 1)
    }

    fn bytes_to_end(&self) -> u64 {
        self.ring.extent.bytes - self.index()
    }

    /// The parts of the record at the present position.
    fn record(&self) -> (*mut Prefix, *mut M, *mut u8) {
        let start = self.ring.start.as_ptr().wrapping_add(self.index() as usize);
        let message = start.wrapping_add(size_of::<Prefix>());
        (start.cast(), message.cast(), start.wrapping_add(Self::HEAD_BYTES as usize))
    }

    /// Starts to fetch the next lines from the other end's core, all at once.
    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
    fn prefetch(&self, bytes: u64, to_write: bool) {
        #[cfg(target_arch = "x86_64")]
        for offset in (0..bytes as usize).step_by(LINE as usize) {
            let line = self.record().0.wrapping_byte_add(offset);
            // SAFETY: a prefetch cannot fault.
            unsafe {
                match to_write {
                    true => {
                        std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, preserves_flags))
                    }
                    false => {
                        std::arch::asm!("prefetcht0 [{}]", in(reg) line, options(nostack, preserves_flags))
                    }
                }
            }
        }
    }

    /// Steps over a record that is no message.
    fn follow(&mut self, shared: &Shared, prefix: Prefix) {
        if let Prefix::Move(extent) = prefix {
            self.position += LINE;
            (self.ring, self.base) = (shared.map(extent), self.position);
        } else {
            self.position += self.bytes_to_end();
        }
    }
}

/// The sending end. `M` is plain data that holds no pointer.
pub struct Writer<M> {
    end: End<M>,
    /// How far the reader was last seen to be.
    read: u64,
    announced: u64,
}

impl<M: Copy> Writer<M> {
    pub fn open(shared: &Shared, from: MemberId, to: &Member) -> Self {
        let offset = to.allocate(2 * GRANULE).offset;
        let end = End::open(shared, offset);
        end.control().writer.store(from, Relaxed);
        let _always = to.newest_link().fetch_update(SeqCst, SeqCst, |previous| {
            end.control().previous_link.store(previous, Relaxed);
            Some(offset)
        });
        Self { end, read: 0, announced: 0 }
    }

    /// Whether `bytes` fit, with a line left for a move.
    fn has_room(&mut self, bytes: u64) -> bool {
        let End { base, position, .. } = self.end;
        let size = self.end.ring.extent.bytes;
        let fits = |read: u64| position - read.max(base) + bytes + LINE <= size;
        fits(self.read) || fits(self.read())
    }

    /// Sends a message, whose payload `fill` writes.
    pub fn push(
        &mut self,
        shared: &Shared,
        to: &Member,
        message: M,
        payload_bytes: u64,
        fill: impl FnOnce(&mut [u8]),
    ) {
        let (bytes, to_end) = (End::<M>::record_bytes(payload_bytes), self.end.bytes_to_end());
        let skipped = if bytes > to_end { to_end } else { 0 };
        let turn = match self.has_room(skipped + bytes) {
            true => (skipped > 0).then_some(Prefix::Wrap),
            false => {
                let size = 2 * self.end.ring.extent.bytes.max(bytes + LINE);
                Some(Prefix::Move(to.allocate(size.next_power_of_two())))
            }
        };
        // SAFETY: the bytes are within the ring, and the reader has left them or not reached them.
        unsafe {
            if let Some(turn) = turn {
                self.end.record().0.write(turn);
                self.end.follow(shared, turn);
            }
            let (prefix, slot, payload) = self.end.record();
            prefix.write(Prefix::Message { payload_bytes });
            slot.write(message);
            fill(slice::from_raw_parts_mut(payload, payload_bytes as usize));
        }
        self.end.position += bytes;
        self.end.control().written.0.store(self.end.position, Release);
        self.end.prefetch(PREFETCHED_BYTES, true);
    }

    pub fn announce(&mut self) {
        if !self.is_announced() {
            self.announced = self.end.position;
            self.end.control().announced.0.store(self.announced, Release);
        }
    }

    pub fn is_announced(&self) -> bool {
        self.announced == self.end.position
    }

    pub fn written(&self) -> u64 {
        self.end.position
    }

    pub fn read(&mut self) -> u64 {
        self.read = self.read.max(self.end.control().read.0.load(Acquire));
        self.read
    }

    pub fn landing(&self) -> &Landing {
        &self.end.control().landing.0
    }
}

/// The receiving end.
pub struct Reader<M>(End<M>);

impl<M: Copy> Reader<M> {
    /// The links to `member` that are newer than `known`, which becomes the newest.
    pub fn accept(shared: &Shared, member: &Member, known: &mut u64) -> Vec<Self> {
        let mut offset = member.newest_link().load(SeqCst);
        let (last, mut readers) = (std::mem::replace(known, offset), Vec::new());
        while offset != last {
            let end = End::open(shared, offset);
            offset = end.control().previous_link.load(Relaxed);
            readers.push(Self(end));
        }
        readers
    }

    pub fn writer(&self) -> MemberId {
        self.0.control().writer.load(Relaxed)
    }

    pub fn written(&self) -> u64 {
        self.0.control().written.0.load(SeqCst)
    }

    pub fn announced(&self) -> u64 {
        self.0.control().announced.0.load(Acquire)
    }

    pub fn position(&self) -> u64 {
        self.0.position
    }

    pub fn landing(&self) -> &Landing {
        &self.0.control().landing.0
    }

    /// The oldest message before position `limit`. Its payload lasts until [`Self::pop`].
    pub fn peek(&mut self, shared: &Shared, limit: u64) -> Option<(M, *const [u8])> {
        while self.0.position < limit {
            self.0.prefetch((limit - self.0.position).min(PREFETCHED_BYTES), false);
            let (prefix, message, payload) = self.0.record();
            // SAFETY: the writer, which is this same library, has finished the record.
            match unsafe { prefix.read() } {
                Prefix::Message { payload_bytes } => {
                    let payload = std::ptr::slice_from_raw_parts(payload, payload_bytes as usize);
                    // SAFETY: as above.
                    return Some((unsafe { message.read() }, payload));
                }
                turn => {
                    if let Prefix::Move(_) = turn {
                        shared.release(self.0.ring.extent);
                    }
                    self.0.follow(shared, turn);
                }
            }
        }
        None
    }

    pub fn pop(&mut self, payload_bytes: usize) {
        self.0.position += End::<M>::record_bytes(payload_bytes as u64);
        self.0.control().read.0.store(self.0.position, Release);
    }

    /// Frees the link, whose writer has ended.
    pub fn close(self, shared: &Shared) {
        shared.release(self.0.ring.extent);
        shared.release(self.0.control.extent);
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::fd::{AsRawFd, FromRawFd};
    use std::os::unix::fs::MetadataExt;

    use super::*;

    fn new_run() -> Shared {
        // SAFETY: the name is a C string, and the descriptor is new.
        let file = unsafe { File::from_raw_fd(libc::memfd_create(c"run".as_ptr(), 0)) };
        file.set_len(gdrkit_sim::exec::SHARED_BYTES).unwrap();
        Shared::open(format!("/proc/self/fd/{}", file.as_raw_fd()).as_ref()).unwrap()
    }

    #[test]
    fn messages_arrive_whole_and_in_order_through_wraps_and_moves() {
        for seed in 0..20 {
            let shared = new_run();
            let member = shared.join().unwrap();
            let mut writer = Writer::open(&shared, member.id, &member);
            let mut reader = Reader::accept(&shared, &member, &mut 0).remove(0);
            let mut random = fastrand::Rng::with_seed(seed);
            let lens: Vec<usize> = (0..2000).map(|_| random.usize(..1 << (seed % 18))).collect();
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    for (index, &len) in lens.iter().enumerate() {
                        writer.push(&shared, &member, index, len as u64, |to| to.fill(index as u8));
                    }
                });
                let mut next = 0;
                while next < lens.len() {
                    let Some((index, payload)): Option<(usize, _)> =
                        reader.peek(&shared, reader.written())
                    else {
                        std::thread::yield_now();
                        continue;
                    };
                    assert_eq!(index, next);
                    // SAFETY: it has not been popped.
                    assert!(unsafe { &*payload } == vec![index as u8; lens[index]]);
                    reader.pop(payload.len());
                    next += 1;
                }
            });
            assert_eq!(writer.read(), writer.written());
            reader.close(&shared);
            let held = shared.file.metadata().unwrap().blocks() * 512;
            assert!(held <= 2 * GRANULE, "{held} bytes are left");
        }
    }

    #[test]
    fn a_member_ends_with_its_thread() {
        let shared = new_run();
        let member = shared.join().unwrap();
        assert!(!member.has_ended());
        std::thread::scope(|scope| {
            let alive = scope.spawn(|| {
                member.come_alive(1);
                member.has_ended()
            });
            assert!(!alive.join().unwrap());
        });
        assert!(member.has_ended() && member.has_ended());
    }
}
