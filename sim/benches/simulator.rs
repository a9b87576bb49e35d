//! What a simulated test costs in real time: whole seeds, and transfers of real bytes.

#![allow(missing_docs)]

use std::hint::black_box;
use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use gdrkit::Pattern;
use gdrkit::channel::{Channel, Config, Endpoint};
use gdrkit::memory::{Buffer, Stream};
use gdrkit_sim::{Cluster, Rank, Sim, SimBackend};

const MIB: usize = 1 << 20;

fn two_nodes() -> Sim {
    Sim::new(Cluster::preset("h100-ndr").nodes(2).gpus_per_node(1))
}

/// Runs `body` with a channel to the other rank, a stream and a GPU buffer.
fn with_channel<T>(
    rank: &Rank,
    len: usize,
    body: impl FnOnce(&Channel<SimBackend>, &Stream<SimBackend>, Buffer<SimBackend>) -> T,
) -> T {
    let endpoint = Endpoint::new(rank.backend(), Config::for_gpu(0).interface("eth0")).unwrap();
    let channel = endpoint.channel(&rank.all_gather(endpoint.address())[1 - rank.index()]);
    let stream = Stream::new(rank.backend(), 0).unwrap();
    body(&channel, &stream, Buffer::gpu(rank.backend(), 0, len as u64).unwrap())
}

fn random_bytes(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

/// The checker is on, and the cluster, the bootstrap and the teardown are inside each seed.
fn seeds(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("seeds");
    group.throughput(Throughput::Elements(1));
    let (bytes, pattern, mut seeds) = (random_bytes(MIB), Pattern::seeded(1), 0..);
    for (name, is_real) in [("1 MiB of real bytes", true), ("1 MiB of a pattern", false)] {
        let transfer = |rank: &Rank| {
            with_channel(rank, MIB, |channel, stream, mut buffer| match (rank.index(), is_real) {
                (0, _) => {
                    if is_real {
                        buffer.write(0, &bytes)
                    } else {
                        stream.fill(&mut buffer, &pattern)
                    }
                    .unwrap();
                    channel.send(buffer, stream).wait().unwrap();
                }
                (_, true) => {
                    assert!(channel.recv(buffer, stream).wait().unwrap().to_vec().unwrap() == bytes)
                }
                (_, false) => assert_eq!(
                    channel.recv(buffer, stream).wait().unwrap().compare(&pattern, 1).unwrap(),
                    0
                ),
            });
        };
        group.bench_function(name, |bencher| {
            bencher.iter(|| two_nodes().seed(seeds.next().unwrap()).run(transfer))
        });
    }
    group.bench_function("nothing", |bencher| bencher.iter(|| two_nodes().run(|_| ())));
}

/// The real time of `rounds` rounds that rewrite a source, transfer it and compare the target.
fn simulated_rounds(bytes: &[u8], rounds: u64) -> Duration {
    let times = two_nodes().step_limit(u64::MAX).run(|rank| {
        with_channel(rank, 1, |channel, stream, _| {
            let mut buffer = Some(Buffer::pinned(rank.backend(), bytes.len() as u64).unwrap());
            let mut round = || {
                let mut own = buffer.take().unwrap();
                if rank.index() == 0 {
                    own.write(0, bytes).unwrap();
                    own = channel.send(own, stream).wait().unwrap();
                } else {
                    own = channel.recv(own, stream).wait().unwrap();
                    assert!(own.view(|received| received == bytes).unwrap());
                }
                buffer = Some(own);
            };
            (0..3).for_each(|_| round());
            let start = Instant::now();
            (0..rounds).for_each(|_| round());
            start.elapsed()
        })
    });
    times[1]
}

fn real_bytes(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("rewrite, transfer and compare");
    group.sample_size(10);
    for mib in [1, 64] {
        let bytes = random_bytes(mib * MIB);
        let (mut source, mut target) = (bytes.clone(), bytes.clone());
        group.throughput(Throughput::Bytes(bytes.len() as u64));
        group.bench_function(format!("{mib} MiB, simulated"), |bencher| {
            bencher.iter_custom(|rounds| simulated_rounds(&bytes, rounds))
        });
        group.bench_function(format!("{mib} MiB, memcpy"), |bencher| {
            bencher.iter(|| {
                black_box(&mut source).copy_from_slice(&bytes);
                black_box(&mut target).copy_from_slice(&source);
                assert!(*black_box(&target) == bytes);
            });
        });
    }
}

criterion_group!(benches, seeds, real_bytes);
criterion_main!(benches);
