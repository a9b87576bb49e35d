//! A criterion bench in virtual time, to copy: it reports how long the code would take on the
//! simulated cluster, whatever machine runs it.

use criterion::{
    BenchmarkId, Criterion, SamplingMode, Throughput, criterion_group, criterion_main,
};
use gdrkit::Pattern;
use gdrkit::channel::{Config, Endpoint};
use gdrkit::memory::{Buffer, Stream};
use gdrkit_sim::{Cluster, Rank, Sim};
use std::time::Duration;

/// Rank 0 sends `bytes` of GPU memory to rank 1, `iterations` times.
fn transfers(rank: &Rank, bytes: u64, iterations: u64) -> Duration {
    let (backend, gpu) = (rank.backend(), rank.gpu());
    let endpoint = Endpoint::new(backend, Config::for_gpu(gpu).interface("eth0")).unwrap();
    let channel = endpoint.channel(&rank.all_gather(endpoint.address())[1 - rank.index()]);
    let stream = Stream::new(backend, gpu).unwrap();
    let mut buffer = Buffer::gpu(backend, gpu, bytes).unwrap();
    stream.fill(&mut buffer, &Pattern::seeded(1)).unwrap();
    let mut idle = Some(buffer);
    let mut transfer = || {
        let buffer = idle.take().unwrap();
        idle = Some(match rank.index() {
            0 => channel.send(buffer, &stream).wait().unwrap(),
            _ => channel.recv(buffer, &stream).wait().unwrap(),
        });
    };
    transfer(); // connects and registers, which is not to be timed
    rank.time(iterations, transfer)
}

fn simulated(criterion: &mut Criterion) {
    let sim = Sim::new(Cluster::preset("h100-ndr").gpus_per_node(1)).timed();
    let mut group = criterion.benchmark_group("simulated h100-ndr");
    // Virtual time has no noise, so a few short samples are enough.
    let moment = Duration::from_millis(200);
    group.sampling_mode(SamplingMode::Flat).sample_size(10);
    group.warm_up_time(moment).measurement_time(moment);
    for bytes in [4 << 10, 64 << 20] {
        group.throughput(Throughput::BytesDecimal(bytes));
        group.bench_function(BenchmarkId::new("transfer", bytes), |bencher| {
            bencher.iter_custom(|iterations| sim.run(|rank| transfers(rank, bytes, iterations))[0]);
        });
    }
}

criterion_group!(benches, simulated);
criterion_main!(benches);
