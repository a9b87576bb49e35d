//! [`Host`] on Linux: its clock, lock and flags, a wake of an idle thread, and its bulk calls.

use std::hint::black_box;
use std::thread;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use gdrkit::backend::Ptr;
use gdrkit::prelude::*;
use gdrkit::sync::Mutex;
use gdrkit::{DataType, Pattern, ReduceOp, Reduction, Time};
use gdrkit_hw::Linux;

fn calls(criterion: &mut Criterion) {
    let host = Linux::default();
    let mutex = Mutex::new(&host, 0u64);
    criterion.bench_function("host/now", |bencher| bencher.iter(|| host.now()));
    criterion.bench_function("host/lock", |bencher| bencher.iter(|| *mutex.lock() += 1));
}

/// Two threads that wait as progress loops do, by polling a flag and idling.
fn round_trip(criterion: &mut Criterion) {
    let host = Linux::default();
    let ping = host.alloc(4096).unwrap().ptr;
    let pong = ping.offset(128);
    // SAFETY: the words are aligned, and never freed.
    let store = |flag, value| unsafe { host.store_flag(flag, value) };
    let changed = |flag: Ptr, from| {
        // SAFETY: as above.
        let load = || Some(unsafe { host.load_flag(flag) }).filter(|&value| value != from);
        host.poll_until(Time::NEVER, load).unwrap()
    };
    store(ping, 0);
    store(pong, 0);
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut last = 0;
            while last != u64::MAX {
                last = changed(ping, last);
                store(pong, last);
            }
        });
        let mut round = 0;
        criterion.bench_function("host/flag round trip", |bencher| {
            bencher.iter(|| {
                store(ping, round + 1);
                round = changed(pong, round);
            });
        });
        store(ping, u64::MAX);
    });
}

fn bulk(criterion: &mut Criterion) {
    let (host, pattern) = (Linux::default(), Pattern::seeded(1));
    let sum = Reduction::new(DataType::F32, ReduceOp::Sum);
    for len in [4 << 10, 64 << 20] {
        let [left, right, target] = [(); 3].map(|()| host.alloc(len).unwrap());
        let mut group = criterion.benchmark_group(format!("host/{len} bytes"));
        group.throughput(Throughput::Bytes(len)).sample_size(20);
        // SAFETY: only this thread uses the memory, which is never freed.
        unsafe {
            host.fill(left, &Pattern::byte(0x3f));
            host.fill(right, &Pattern::byte(0x3f));
            group.bench_function("copy", |bencher| {
                bencher.iter(|| host.copy(target.ptr, black_box(left)))
            });
            group.bench_function("reduce", |bencher| {
                bencher.iter(|| host.reduce(target, left.ptr, right.ptr, sum))
            });
            group.bench_function("fill", |bencher| bencher.iter(|| host.fill(target, &pattern)));
            host.fill(target, &pattern);
            group.bench_function("compare", |bencher| {
                bencher.iter(|| host.compare(target, &pattern, 4))
            });
        }
    }
}

criterion_group!(benches, calls, round_trip, bulk);
criterion_main!(benches);
