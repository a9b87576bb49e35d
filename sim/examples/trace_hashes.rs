//! Prints the trace hashes of 1,000 seeds of a channel transfer under network faults.
//! `trace_hashes THREADS` gives the same lines in any build, on any number of threads.

use gdrkit::Pattern;
use gdrkit::channel::{Config, Endpoint};
use gdrkit::memory::{Buffer, Stream};
use gdrkit_sim::{Cluster, FaultKind, Rank, Sim};

fn swap_tensors(rank: &Rank) -> Result<(), Box<dyn std::error::Error>> {
    let backend = rank.backend();
    let endpoint = Endpoint::new(backend, Config::for_gpu(0).interface("eth0"));
    let addresses = rank.all_gather(endpoint.as_ref().ok().map(Endpoint::address));
    let (endpoint, stream) = (endpoint?, Stream::new(backend, 0)?);
    endpoint.start_progress_thread()?;
    let channel =
        endpoint.channel(addresses[1 - rank.index()].as_ref().ok_or("the peer has no endpoint")?);
    let mut ours = Buffer::gpu(backend, 0, 1 << 20)?;
    stream.fill(&mut ours, &Pattern::seeded(1))?;
    let theirs = channel.recv(Buffer::gpu(backend, 0, 1 << 20)?, &stream);
    channel.send(ours, &stream).wait()?;
    theirs.wait()?;
    Ok(())
}

fn main() {
    let threads =
        std::env::args().nth(1).map_or(1, |count| count.parse().expect("a number of threads"));
    let sim = Sim::new(Cluster::preset("h100-ndr").nodes(2).gpus_per_node(1))
        .random_faults(2, FaultKind::NETWORK);
    let hash = |&seed: &u64| {
        format!("{seed} {:016x}\n", sim.clone().seed(seed).try_run(swap_tensors).trace_hash)
    };
    let seeds: Vec<u64> = (0..1000).collect();
    std::thread::scope(|scope| {
        let parts = seeds.chunks(seeds.len().div_ceil(threads));
        let workers: Vec<_> =
            parts.map(|part| scope.spawn(|| part.iter().map(hash).collect::<String>())).collect();
        for worker in workers {
            print!("{}", worker.join().expect("a run reports rather than panics"));
        }
    });
}
