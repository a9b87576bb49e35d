//! `gdrkit bench channel-bw` and `channel-lat`.

use std::process::{Command, Output};

use gdrkit_bench::run_file::{Measurement, Run};
use rstest::rstest;

const SIM: &str = "--sim h100-ndr --gpus-per-node 1";
/// Sizes that are no multiple of anything, below and above a staging slot and a stripe.
const SWEEP: &str = "-b 3 -e 4M -f 1001 -n 7 --depth 5";

fn bench(arguments: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_gdrkit"));
    command.args(["bench", "--json", "-"]);
    command.args(arguments.split_whitespace()).output().unwrap()
}

fn results(arguments: &str) -> Vec<Measurement> {
    let output = bench(arguments);
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{errors}");
    let run: Run = serde_json::from_slice(&output.stdout).unwrap();
    for result in &run.results {
        assert!(!result.points.is_empty() && result.messages > 0);
        assert!(result.points.iter().all(|point| point.wrong == Some(0)));
    }
    run.results
}

#[rstest]
#[case::gdr(SIM, "", "gdr")]
#[case::both_ways(SIM, "--bidirectional", "gdr")]
#[case::pages(SIM, "--pages", "gdr")]
#[case::pages_both_ways(SIM, "--pages --bidirectional --lane staged-rdma", "staged-rdma")]
#[case::two_rails(SIM, "--memory host --rails 2", "rdma")]
#[case::tcp(SIM, "--lane TCP", "tcp")]
#[case::one_node("--sim h100-ndr --nodes 1 --gpus-per-node 2", "", "ipc")]
#[case::real_tcp("--memory host", "--lane tcp", "tcp")]
#[case::real_threads("--memory host", "--pages", "same-process")]
fn every_payload_is_verified_and_the_lane_is_recorded(
    #[case] place: &str,
    #[case] flags: &str,
    #[case] lane: &str,
) {
    let results = results(&format!("channel-bw channel-lat {SWEEP} {place} {flags}"));
    assert_eq!(results.len(), 2);
    for result in results {
        assert_eq!(result.lane.as_deref(), Some(lane));
        assert_eq!(result.points.len(), 3);
    }
}

#[test]
fn the_limit_counts_every_rail() {
    let flags = format!("channel-bw {SIM} --memory host --rails 2 -b 1M -e 1M");
    assert_eq!(results(&flags)[0].limit_gb_per_s, Some(100.0));
}

#[test]
fn the_baseline_is_a_curve_of_its_own_and_is_predicted_as_one() {
    let flags = format!("channel-lat --baseline {SIM} -b 8 -e 8 -n 5 --expect h100-ndr");
    let [ours, theirs] = &results(&flags)[..] else {
        panic!("expected two results");
    };
    assert_eq!(ours.settings.get("protocol"), None);
    assert_eq!(theirs.settings["protocol"], "tensorpipe");
    for result in [ours, theirs] {
        let share = result.points[0].predicted_share_pct().unwrap();
        assert!((share - 100.0).abs() < 5.0, "{share}");
    }
}

#[rstest]
#[case::no_gdr("--defect no-peermem,no-dmabuf", 1, "cannot use GPUDirect RDMA")]
#[case::impossible_lane("--lane ipc", 1, "another machine")]
#[case::unknown_lane("--lane pigeon", 2, "choose from same-process, ipc")]
#[case::no_rail("--rails 0", 2, "--rails")]
#[case::too_large("-b 512G -e 512G", 1, "memory")]
fn what_cannot_be_measured_fails_with_the_cause(
    #[case] flags: &str,
    #[case] status: i32,
    #[case] cause: &str,
) {
    let output = bench(&format!("channel-bw {SIM} {flags}"));
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert_eq!(output.status.code(), Some(status), "{text}");
    assert!(text.contains(cause), "{text}");
}
