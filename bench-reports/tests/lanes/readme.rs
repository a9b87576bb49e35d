use gdrkit::channel::{Config, Endpoint};
use gdrkit::{Pattern, memory::Stream, workspace::Workspace};
use gdrkit_sim::{Cluster, Sim};

#[test]
fn a_tensor_crosses_two_nodes() {
    // `run` panics with a report on any race, stale registration, hang or leak.
    Sim::new(Cluster::preset("h100-ndr").nodes(2).gpus_per_node(1)).run(|rank| {
        let (backend, gpu) = (rank.backend(), rank.gpu()); // on a cluster: gdrkit_hw::Hardware
        let config = Config::for_gpu(gpu).interface("eth0").require_gdr();
        let endpoint = Endpoint::new(backend, config).unwrap();
        let channel = endpoint.channel(&rank.all_gather(endpoint.address())[1 - rank.index()]);

        let stream = Stream::new(backend, gpu).unwrap();
        let workspace = Workspace::gpu(backend, gpu).unwrap();
        let scope = workspace.enter();
        let (mut tensor, values) = (scope.alloc(64 << 20).unwrap(), Pattern::seeded(7));
        if rank.index() == 0 {
            stream.fill(&mut tensor, &values).unwrap(); // a kernel, which the send waits for
            channel.send(tensor, &stream).wait().unwrap();
        } else {
            let tensor = channel.recv(tensor, &stream).wait().unwrap();
            assert_eq!(tensor.compare(&values, 1).unwrap(), 0, "wrong bytes");
        }
    });
}
