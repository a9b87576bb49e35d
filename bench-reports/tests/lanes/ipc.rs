//! The IPC lane on workspace memory, whose pages the receiver maps side by side.

use std::time::Duration;

use gdrkit::channel::{Config, Endpoint, Lane};
use gdrkit::workspace::Workspace;
use gdrkit::{Pattern, prelude::*};
use gdrkit_sim::{Cluster, Sim};

/// Each starts and ends within a page. The last is longer than a stretch that is mirrored as one.
const LENGTHS: [u64; 3] = [1000, (7 << 20) + 300, (520 << 20) + 5];

#[test]
fn new_pages_at_old_addresses_are_mapped_anew() {
    let sim = Sim::new(Cluster::preset("h100-ndr").nodes(1).gpus_per_node(2));
    sim.explore(0..3, |rank| {
        let (backend, gpu) = (rank.backend(), rank.gpu());
        let endpoint = Endpoint::new(backend, Config::for_gpu(gpu).lane(Lane::Ipc)).unwrap();
        let channel = endpoint.channel(&rank.all_gather(endpoint.address())[1 - rank.index()]);
        let workspace = Workspace::gpu(backend, gpu).unwrap();
        let mut first_addresses = Vec::new();
        for round in 0..3 {
            let scope = workspace.enter();
            let buffers = LENGTHS.map(|len| scope.alloc(len).unwrap());
            first_addresses.push(buffers[1].span().address());
            for mut buffer in buffers {
                let pattern = Pattern::seeded(round + buffer.len());
                if rank.index() == 0 {
                    buffer.fill(&pattern).unwrap();
                    channel.send(buffer, None).wait().unwrap();
                } else {
                    let buffer = channel.recv(buffer, None).wait().unwrap();
                    assert_eq!(buffer.compare(&pattern, 1).unwrap(), 0, "round {round}");
                }
            }
            scope.close().unwrap();
            workspace.trim().unwrap();
            assert_eq!(workspace.stats().reserved_bytes, 0);
            // The old mappings are still there in one round, and have been swept in the next.
            let pause = Duration::from_secs(3 * round);
            let until = backend.host().now() + pause;
            while endpoint.wait_event(until).is_some() && backend.host().now() < until {}
        }
        assert_eq!(first_addresses[0], first_addresses[1]);
    });
}
