//! The raw verbs benchmarks keep to perftest's definitions, and say what limits each point.

use gdrkit_bench::run_file::Point;
use rstest::rstest;

use crate::common::{Folder, folder};
use crate::{assert_near, faulty};

fn point(folder: &Folder, arguments: &str) -> Point {
    let mut run = folder.run_file(0, &format!("bench {arguments}"));
    run.results.remove(0).points.remove(0)
}

#[rstest]
fn every_verb_moves_verified_bytes(
    folder: Folder,
    #[values("gpu", "host")] memory: &str,
    #[values("", "--qps 3 --bidirectional")] flags: &str,
) {
    let all = "write-bw send-bw read-bw write-lat send-lat read-lat";
    let run = folder.run_file(
        0,
        &format!("bench {all} --sim a100-hdr --memory {memory} -b 3 -e 3M -f 1000 -n 20 {flags}"),
    );
    assert_eq!(run.results.len(), 6);
    for result in &run.results {
        let points: Vec<_> = result.points.iter().map(|point| (point.bytes, point.wrong)).collect();
        assert_eq!(points, [(3, Some(0)), (3000, Some(0)), (3_000_000, Some(0))]);
        assert_eq!(result.lane.as_deref(), Some(if memory == "gpu" { "gdr" } else { "rdma" }));
        assert!(result.messages >= 60 && result.notes.is_empty(), "{result:?}");
    }
}

#[rstest]
fn large_messages_fill_the_port(
    folder: Folder,
    #[values("write-bw", "send-bw", "read-bw")] what: &str,
) {
    let point = point(&folder, &format!("{what} --sim a100-hdr --memory host -b 8M"));
    assert_near(point.gb_per_s, 24.6, 2.0);
    assert!(point.bottleneck.unwrap().contains("network link"));
}

#[rstest]
fn the_two_directions_are_added(folder: Folder) {
    let rate = |flag| point(&folder, &format!("write-bw --sim a100-hdr -b 8M {flag}")).gb_per_s;
    assert_near(rate("--bidirectional"), 2.0 * rate(""), 2.0);
}

#[rstest]
#[case::posting("", "post")]
#[case::one_at_a_time("--depth 1 -n 100", "latency")]
fn small_messages_are_limited_by_a_cost_of_each(
    folder: Folder,
    #[case] flags: &str,
    #[case] cost: &str,
) {
    let point = point(&folder, &format!("write-bw --sim h100-ndr -b 8 -e 8 {flags}"));
    assert!(point.bottleneck.as_ref().unwrap().contains(cost), "{point:?}");
}

#[rstest]
fn a_slow_part_is_named_as_the_bottleneck(folder: Folder) {
    folder.write("slow.toml", &faulty("h100-ndr", &["node = 1, nic_pcie = 0, share = 0.5"]));
    let bottleneck = point(&folder, "write-bw --sim slow.toml -b 8M").bottleneck.unwrap();
    assert!(bottleneck.contains("mlx5_0 on node 1") && bottleneck.contains("PCIe"), "{bottleneck}");
}

#[rstest]
fn a_send_counts_half_its_round_trip_and_a_read_all(folder: Folder) {
    // At this size the time is that of the bytes: one crossing for a read, and two for a ping-pong.
    let crossing_us = (8 << 20) as f64 / 24.6e3;
    for what in ["write-lat", "send-lat", "read-lat"] {
        assert_near(
            point(&folder, &format!("{what} --sim a100-hdr --memory host -b 8M")).time_us,
            crossing_us,
            3.0,
        );
    }
    let small_us =
        |what| point(&folder, &format!("{what} --sim a100-hdr --memory host -e 2 -n 20")).time_us;
    assert!(small_us("read-lat") > 1.5 * small_us("write-lat"));
}

#[rstest]
fn without_gdr_it_fails_with_the_reason_and_host_memory_still_works(folder: Folder) {
    let command = "bench write-bw --sim h100-ndr -e 2 -n 20 --defect no-peermem,no-dmabuf";
    let error = folder.run_file(1, command).results.remove(0).error.unwrap();
    assert!(error.contains("nvidia-peermem"), "{error}");
    folder.output(&format!("{command} --memory host"));
}

#[rstest]
fn unequal_ports_agree_on_the_smaller_mtu(folder: Folder) {
    let run =
        folder.run_file(0, "bench send-bw --sim h100-ndr -b 64K -e 64K -n 20 --defect mtu=1:1024");
    assert_eq!(run.results[0].settings["mtu"], "1024");
}
