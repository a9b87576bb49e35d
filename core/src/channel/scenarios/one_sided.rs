//! Writes and reads of a peer's region. The first peer acts, and the second owns the region.

use super::side::{Side, holds, slow_down};
use crate::channel::{Descriptor, Error, Notice, Region, Rights, Segment};
use crate::memory::Buffer;
use crate::{Backend, Pattern};

/// This side's region, and the descriptor of the peer's.
fn expose<B: Backend>(
    side: &Side<B>,
    buffer: Buffer<B>,
    rights: Rights,
) -> (Region<B>, Descriptor) {
    let rights = if side.is_first() { Rights::None } else { rights };
    let region = side.endpoint.expose(buffer, rights).unwrap();
    let theirs = side.swap_descriptors(&region);
    (region, theirs)
}

fn whole(len: u64) -> [Segment; 1] {
    [Segment::page(len, 0, 0)]
}

/// Checks that the `len` bytes at `offset` are those of a seed's pattern from `origin` on.
#[track_caller]
fn stretch_holds<B: Backend>(
    region: &mut Region<B>,
    offset: u64,
    len: u64,
    seed: u64,
    origin: u64,
) {
    // SAFETY: each caller has waited for the accesses to these bytes.
    let part = unsafe { region.part(offset, len) };
    let expected = Pattern::seeded(seed).advanced(origin);
    assert_eq!(part.compare(&expected, 1).unwrap(), 0, "at {offset}");
}

pub fn shuffled_pages_are_written_and_counted<B: Backend>(side: &Side<B>) -> Option<()> {
    const PAGE: u64 = 16 << 10;
    const PAGES: u64 = 97;
    let buffer = side.seeded(PAGES * PAGE, side.seeds().0);
    let (mut region, theirs) = expose(side, buffer, Rights::Write);
    let page = |index: u64| Segment::page(PAGE, index * 31 % PAGES, index * 57 % PAGES);
    if side.is_first() {
        let write = |pages: std::ops::Range<u64>| {
            (side.channel).write(&region, &theirs, pages.map(page), Notice::count(5), None)
        };
        for write in [0..70, 70..71, 71..71, 71..90].map(write) {
            write.wait().unwrap();
        }
        assert_eq!(side.endpoint.counters().bytes_sent, 90 * PAGE);
    } else {
        side.endpoint.expect(5, 90).wait().unwrap();
        for (index, Segment { local, remote, .. }) in (0..PAGES).map(page).enumerate() {
            let (seed, origin) = if index < 90 { (1, local) } else { (2, remote) };
            stretch_holds(&mut region, remote, PAGE, seed, origin);
        }
        assert!(!side.endpoint.expect(5, 1).is_done());
    }
    side.meet();
    Some(())
}

pub fn scattered_ranges_are_read<B: Backend>(side: &Side<B>) -> Option<()> {
    let (mut region, theirs) = expose(side, side.seeded(6 << 20, side.seeds().0), Rights::Read);
    if side.is_first() {
        let ranges = [(9, 5000, 1), (100, 0, 0), (1 << 20, 7, 4_500_001), (10, 5001, 333)];
        let segments = ranges.map(|(local, remote, len)| Segment { local, remote, len });
        let read = side.channel.read(&region, &theirs, segments, None);
        read.wait().unwrap();
        for Segment { local, remote, len } in segments {
            stretch_holds(&mut region, local, len, 2, remote);
        }
        stretch_holds(&mut region, 343, 1000, 1, 343);
    }
    side.meet();
    Some(())
}

pub fn a_write_follows_its_stream_and_its_notice_follows_its_bytes<B: Backend>(
    side: &Side<B>,
) -> Option<()> {
    const LEN: u64 = 3 << 20;
    let stream = side.stream()?;
    let (mut region, theirs) = expose(side, side.for_kernels(LEN, 0), Rights::Write);
    if side.is_first() {
        // SAFETY: the write is given the stream.
        let mut part = unsafe { region.part(0, LEN) };
        slow_down(&stream);
        stream.fill(&mut part, &Pattern::seeded(4)).unwrap();
        let notice = Notice::message("layer 0");
        let write = (side.channel).write(&region, &theirs, whole(LEN), notice, &stream);
        write.wait().unwrap();
        assert_eq!(side.message(), b"got it");
    } else {
        assert_eq!(side.message(), b"layer 0");
        stretch_holds(&mut region, 0, LEN, 4, 0);
        side.channel.notify(b"got it").unwrap();
    }
    side.meet();
    Some(())
}

pub fn a_region_is_exposed_after_its_streams<B: Backend>(side: &Side<B>) -> Option<()> {
    let stream = side.stream()?;
    let mut buffer = side.for_kernels(4096, 0);
    side.meet();
    if !side.is_first() {
        slow_down(&stream);
        stream.fill(&mut buffer, &Pattern::seeded(6)).unwrap();
    }
    let (mut region, theirs) = expose(side, buffer, Rights::Read);
    if side.is_first() {
        let read = side.channel.read(&region, &theirs, whole(4096), None);
        read.wait().unwrap();
    }
    side.meet();
    stream.synchronize().unwrap();
    side.meet();
    stretch_holds(&mut region, 0, 4096, 6, 0);
    Some(())
}

pub fn bad_accesses_fail_alone<B: Backend>(side: &Side<B>) -> Option<()> {
    let (region, theirs) = expose(side, side.seeded(1000, side.seeds().0), Rights::Read);
    if side.is_first() {
        let channel = &side.channel;
        let write = channel.write(&region, &theirs, whole(8), Notice::NONE, None);
        assert!(matches!(write.wait(), Err(Error::Forbidden)));
        for (local, remote, len) in [(0, 1, 1000), (1, 0, 1000), (0, u64::MAX, 2)] {
            let read = channel.read(&region, &theirs, [Segment { local, remote, len }], None);
            assert!(matches!(read.wait(), Err(Error::Memory(_))));
        }
        let not_theirs = channel.read(&region, &region.descriptor(), whole(8), None);
        assert!(matches!(not_theirs.wait(), Err(Error::StaleRegion)));
        let read = channel.read(&region, &theirs, whole(1000), None);
        read.wait().unwrap();
    }
    side.meet();
    holds(&region.revoke().wait().unwrap(), 2);
    Some(())
}

pub fn a_revoked_region_is_stale<B: Backend>(side: &Side<B>) -> Option<()> {
    for used_before in [true, false] {
        let (region, theirs) = expose(side, side.seeded(512, side.seeds().0), Rights::Write);
        if side.is_first() {
            let write = || (side.channel).write(&region, &theirs, whole(512), Notice::NONE, None);
            if used_before {
                write().wait().unwrap();
            }
            side.meet();
            side.meet();
            for _ in 0..2 {
                assert!(matches!(write().wait(), Err(Error::StaleRegion)));
            }
            side.meet();
        } else {
            side.meet();
            let buffer = region.revoke().wait().unwrap();
            side.meet();
            side.meet();
            holds(&buffer, if used_before { 1 } else { 2 });
        }
    }
    Some(())
}

pub fn revoking_waits_for_writes_in_flight<B: Backend>(side: &Side<B>) -> Option<()> {
    const LEN: u64 = 8 << 20;
    let (region, theirs) = expose(side, side.seeded(LEN, side.seeds().0), Rights::Write);
    if side.is_first() {
        let write = |len| (side.channel).write(&region, &theirs, whole(len), Notice::NONE, None);
        write(8).wait().unwrap();
        let long = write(LEN);
        side.meet();
        let mut buffer = region.revoke().wait().unwrap();
        buffer.fill(&Pattern::seeded(9)).unwrap();
        long.wait().unwrap();
    } else {
        side.meet();
        let mut buffer = region.revoke().wait().unwrap();
        holds(&buffer, 1);
        buffer.fill(&Pattern::seeded(9)).unwrap();
    }
    side.meet();
    Some(())
}
