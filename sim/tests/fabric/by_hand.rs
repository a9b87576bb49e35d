//! Small cases against rates that were worked out on paper.

use gdrkit_sim::cluster::{Cluster, FabricKind, Part, Routing};
use gdrkit_sim::fabric::{Endpoint, Fabric, Picos, Place};
use rstest::rstest;

use crate::{assert_close, beside_gpu, rates, run_until};

/// GB/s of payload in 4096-byte packets that each cost 67 bytes more.
const NDR: f64 = 50.0 * 4096.0 / 4163.0;
const HDR: f64 = NDR / 2.0;
/// GB/s of 16 lanes at 16 GT/s, after 128b/130b, at the presets' efficiency.
const PCIE4: f64 = 32.0 * 128.0 / 130.0 * 0.865;
const MS: Picos = 1_000_000_000;

/// A preset whose NICs read GPU memory as fast as any other.
fn at_line_rate(preset: &str) -> Cluster {
    Cluster::preset(preset).with_pcie(|pcie| pcie.gdr_read_efficiency = 1.0)
}

fn h100(nodes: usize) -> Cluster {
    at_line_rate("h100-ndr").nodes(nodes)
}

fn tree(oversubscription: f64, routing: Routing) -> Cluster {
    let one_port = h100(8).with_shape(|shape| shape.nics = 1).unwrap();
    one_port.with_network(|network| {
        network.kind = FabricKind::FatTree;
        network.nodes_per_leaf = 4;
        network.oversubscription = oversubscription;
        network.routing = routing;
    })
}

/// The rates of flows between the first GPUs of pairs of nodes.
fn between_nodes(fabric: &mut Fabric, pairs: &[(usize, usize)]) -> Vec<f64> {
    let route = |&(from, to)| fabric.network_route(beside_gpu(from, 0), beside_gpu(to, 0), 0);
    let routes: Vec<_> = pairs.iter().map(route).collect();
    rates(fabric, &routes)
}

#[rstest]
fn an_incast_splits_the_receivers_port(#[values(1, 2, 7, 40)] senders: usize) {
    let mut fabric = Fabric::new(&h100(41));
    let pairs: Vec<_> = (1..=senders).map(|from| (from, 0)).collect();
    assert_close(&between_nodes(&mut fabric, &pairs), &vec![NDR / senders as f64; senders]);
}

#[test]
fn a_sender_held_back_by_an_incast_gives_the_rest_to_its_other_flow() {
    let mut fabric = Fabric::new(&h100(5));
    let found = between_nodes(&mut fabric, &[(1, 0), (2, 0), (3, 0), (3, 4)]);
    assert_close(&found, &[NDR / 3.0, NDR / 3.0, NDR / 3.0, NDR * 2.0 / 3.0]);
    let limiter = fabric.limiter_since_mark().unwrap();
    assert_eq!(limiter.name, "network link to mlx5_0 on node 0");
    assert_close(&[limiter.bytes], &[f64::from(3u32 << 30)]);
    fabric.mark();
    assert_eq!(fabric.limiter_since_mark(), None);
}

#[rstest]
#[case::under_one_switch([0, 1], PCIE4 / 2.0)]
#[case::under_two_switches([0, 2], PCIE4)]
fn copies_from_the_host_share_a_switchs_uplink(#[case] gpus: [usize; 2], #[case] each: f64) {
    let mut fabric = Fabric::new(&at_line_rate("a100-hdr"));
    let routes =
        gpus.map(|gpu| fabric.local_route(0, Place::Host { near_gpu: gpu }, Place::Gpu(gpu)));
    assert_close(&rates(&mut fabric, &routes), &[each; 2]);
}

#[rstest]
#[case::from_gpu_memory(Place::Gpu, HDR)]
#[case::from_host_memory(|near_gpu| Place::Host { near_gpu }, PCIE4 / 2.0)]
fn only_gdr_keeps_two_nics_off_their_switchs_uplink(
    #[case] place: fn(usize) -> Place,
    #[case] each: f64,
) {
    let mut fabric = Fabric::new(&at_line_rate("a100-hdr"));
    let end = |node, nic| Endpoint { node, nic, place: place(nic) };
    let routes = [0, 1].map(|nic| fabric.network_route(end(0, nic), end(1, nic), 0));
    assert_close(&rates(&mut fabric, &routes), &[each; 2]);
}

#[test]
fn the_two_directions_of_a_link_are_apart() {
    let mut fabric = Fabric::new(&h100(2));
    assert_close(&between_nodes(&mut fabric, &[(0, 1), (1, 0)]), &[NDR; 2]);
}

#[rstest]
#[case::all_cross(2.0, Routing::Adaptive, &[(0, 4), (1, 5), (2, 6), (3, 7)], &[NDR / 2.0; 4])]
#[case::three_cross(2.0, Routing::Adaptive, &[(0, 4), (1, 5), (2, 6)], &[NDR * 2.0 / 3.0; 3])]
#[case::within_leaves(2.0, Routing::Adaptive, &[(0, 1), (1, 2), (2, 3), (3, 0)], &[NDR; 4])]
#[case::full_bisection(1.0, Routing::Static, &[(0, 4), (1, 5), (2, 6), (3, 7)], &[NDR; 4])]
#[case::two_spines(2.0, Routing::Static, &[(0, 4), (1, 5)], &[NDR; 2])]
#[case::one_spine(2.0, Routing::Static, &[(0, 4), (1, 6)], &[NDR / 2.0; 2])]
fn a_fat_tree_gives_what_its_uplinks_allow(
    #[case] oversubscription: f64,
    #[case] routing: Routing,
    #[case] pairs: &[(usize, usize)],
    #[case] expected: &[f64],
) {
    let mut fabric = Fabric::new(&tree(oversubscription, routing));
    assert_close(&between_nodes(&mut fabric, pairs), expected);
}

#[test]
fn two_hashed_flows_collide_on_one_of_four_spines_a_quarter_of_the_time() {
    let collides = |&hash: &u32| {
        let mut fabric = Fabric::new(&tree(1.0, Routing::Ecmp));
        let routes = [0, 1].map(|at| {
            fabric.network_route(beside_gpu(at, 0), beside_gpu(at + 4, 0), 2 * hash + at as u32)
        });
        rates(&mut fabric, &routes)[0] < 0.6 * NDR
    };
    let collisions = (0..1000).filter(collides).count();
    assert!((200..300).contains(&collisions), "{collisions}");
}

#[test]
fn crossing_rails_costs_two_more_switches() {
    let cluster = h100(2);
    let mut fabric = Fabric::new(&cluster);
    let [along, across] =
        [0, 1].map(|to| fabric.network_route(beside_gpu(0, 0), beside_gpu(1, to), 0));
    let extra = fabric.latency(across) - fabric.latency(along);
    assert_eq!(extra, 2 * cluster.network().switch_latency);
}

#[rstest]
#[case::read(Place::Gpu(0), Place::Host { near_gpu: 0 }, 64.0 * 128.0 / 130.0 * 0.5)]
#[case::written(Place::Host { near_gpu: 0 }, Place::Gpu(0), NDR)]
fn only_reads_of_gpu_memory_are_capped(#[case] from: Place, #[case] to: Place, #[case] rate: f64) {
    let mut fabric = Fabric::new(&h100(2).with_pcie(|pcie| pcie.gdr_read_efficiency = 0.5));
    let [from, to] = [(0, from), (1, to)].map(|(node, place)| Endpoint { node, nic: 0, place });
    let route = fabric.network_route(from, to, 0);
    assert_close(&rates(&mut fabric, &[route]), &[rate]);
}

#[test]
fn gdr_across_sockets_is_capped_and_host_memory_is_not() {
    let cluster = at_line_rate("a100-hdr");
    let mut fabric = Fabric::new(&cluster);
    let routes = [Place::Gpu(7), Place::Host { near_gpu: 7 }].map(|place| {
        fabric.network_route(Endpoint { node: 0, nic: 0, place }, beside_gpu(1, 0), 0)
    });
    let (name, rate) = fabric.bottleneck(routes[0]);
    assert_eq!(name, "GDR across sockets from NUMA node 3 on node 0");
    assert_eq!(rate, cluster.pcie().gdr_numa_bytes_per_s);
    assert_close(&[fabric.bottleneck(routes[1]).1 / 1e9], &[HDR]);
}

#[rstest]
#[case::port(Part::Nic(0), HDR / 4.0)]
#[case::another_port(Part::Nic(1), HDR)]
#[case::nic_pcie(Part::NicPcie(0), PCIE4 / 4.0)]
#[case::gpu_pcie(Part::GpuPcie(0), PCIE4 / 4.0)]
#[case::node(Part::Node, HDR / 4.0)]
fn a_slow_part_slows_only_what_crosses_it(#[case] part: Part, #[case] expected: f64) {
    let mut fabric = Fabric::new(&at_line_rate("a100-hdr").nodes(4).slow(1, part, 0.25));
    assert_close(&between_nodes(&mut fabric, &[(0, 1), (2, 3)]), &[expected, HDR]);
}

#[test]
fn a_gpu_without_nvlink_copies_over_pcie() {
    let cluster = at_line_rate("a100-hdr").dead(0, Part::NvLink(1));
    let mut fabric = Fabric::new(&cluster);
    let routes = [0, 1].map(|node| fabric.local_route(node, Place::Gpu(0), Place::Gpu(1)));
    let nvlink = 12.0 * 25.0 * cluster.nvlink().efficiency;
    assert_close(&rates(&mut fabric, &routes), &[PCIE4, nvlink]);
}

#[test]
fn a_port_that_slows_down_delays_the_bytes_that_are_left() {
    let mut fabric = Fabric::new(&h100(2));
    let route = fabric.network_route(beside_gpu(0, 0), beside_gpu(1, 0), 0);
    let alone = fabric.unshared_time(route, 1 << 30);
    fabric.start(0, route, 1 << 30, 0);
    fabric.set_nic_rate(10 * MS, 1, 0, 0.25);
    let expected = 10 * MS + 4 * (alone - 10 * MS);
    let finished = run_until(&mut fabric, Picos::MAX);
    assert_close(&[finished[0].1 as f64], &[expected as f64]);
}

#[rstest]
#[case(0, 67)]
#[case(1, 68)]
#[case(4096, 4163)]
#[case(4097, 4231)]
fn each_packet_pays_its_headers(#[case] payload: u64, #[case] on_the_wire: u64) {
    let mut fabric = Fabric::new(&h100(2));
    let route = fabric.network_route(beside_gpu(0, 0), beside_gpu(1, 0), 0);
    assert_eq!(fabric.unshared_time(route, payload), on_the_wire * 20);
}

#[test]
fn flows_that_finish_together_come_in_the_order_of_starting() {
    let mut fabric = Fabric::new(&h100(2));
    let route = fabric.socket_route(0, 1);
    let flows = [5, 3, 9, 1].map(|token| fabric.start(0, route, 1000, token));
    fabric.cancel(0, flows[2]);
    let tokens: Vec<u64> = run_until(&mut fabric, MS).iter().map(|at| at.0).collect();
    assert_eq!(tokens, [5, 3, 1]);

    fabric.start(MS, route, 1000, 7);
    flows.into_iter().for_each(|ended| fabric.cancel(MS, ended));
    assert_eq!(run_until(&mut fabric, 2 * MS).len(), 1);
}
