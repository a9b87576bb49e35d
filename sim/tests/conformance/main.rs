//! The conformance suite on the simulator: the cases that also run on Soft-RoCE and on real GPUs.

use gdrkit::conformance::{self, Case, Conduct, Setup, Verdict, cases, serve_partner};
use gdrkit_sim::cluster::Family;
use gdrkit_sim::{Cluster, Defect, Finding, FindingKind, Sim, SimBackend};
use rstest::rstest;

fn node(preset: &str) -> Cluster {
    Cluster::preset(preset).nodes(1).gpus_per_node(2)
}

fn hopper() -> Sim {
    Sim::new(node("h100-ndr").with_gpu(|gpu| gpu.writes_ordering = 100))
}

fn soft_roce() -> Sim {
    Sim::new(
        node("pcie-roce")
            .with_nic(|nic| (nic.family, nic.max_message_bytes) = (Family::Rxe, 1 << 31)),
    )
}

fn grace() -> Sim {
    Sim::new(node("h100-ndr").with_gpu(|gpu| (gpu.split_path, gpu.writes_ordering) = (true, 200)))
}

/// What lets the cases run that a healthy machine skips.
fn cramped() -> Sim {
    let sim = Sim::new(node("a100-hdr")).defect(Defect::NoPeerMemory);
    sim.defect(Defect::Memlock(64 << 20)).defect(Defect::Bar1(256 << 20))
}

/// Runs a case on rank 0, with rank 1 as its second process.
fn run(sim: &Sim, case: &Case<SimBackend>) -> (conformance::Outcome, Vec<Finding>) {
    let mut run = sim.try_run(|rank| {
        if rank.index() == 1 {
            let request: Option<Vec<u8>> = rank.recv(0);
            rank.send(0, serve_partner(rank.backend(), &request?));
            return None;
        }
        let ask = |request: &[u8]| {
            rank.send(1, Some(request.to_vec()));
            rank.recv(1)
        };
        let outcome = case.run(rank.backend(), &Setup { partner: Some(&ask), ..Setup::default() });
        rank.send(1, None::<Vec<u8>>);
        Some(outcome)
    });
    let ended = run.results[0].take().flatten();
    (ended.unwrap_or(conformance::Outcome::failed("it did not end")), run.findings)
}

fn case(name: &str) -> Case<SimBackend> {
    cases().into_iter().find(|case| case.name == name).unwrap()
}

#[rstest]
#[case::hopper(hopper(), &["each_region_is_charged", "roce_resolves", "gpu_memory_needs_a_module", "registration_is_limited"])]
#[case::soft_roce(soft_roce(), &["each_region_is_charged", "gpu_memory_needs_a_module", "registration_is_limited", "a_dmabuf_carries", "a_dmabufs_offset"])]
#[case::grace(grace(), &["each_region_is_charged", "roce_resolves", "gpu_memory_needs_a_module", "registration_is_limited"])]
#[case::cramped(cramped(), &["roce_resolves", "a_peer_memory_module"])]
fn every_case_passes_and_the_legal_ones_raise_no_finding(
    #[case] sim: Sim,
    #[case] skipped: &[&str],
    #[values(0, 1)] seed: u64,
) {
    let (sim, mut wrong) = (sim.seed(seed), Vec::new());
    for case in cases() {
        let (outcome, findings) = run(&sim, &case);
        let is_skipped = skipped.iter().any(|start| case.name.starts_with(start));
        if outcome.verdict != if is_skipped { Verdict::Skipped } else { Verdict::Passed } {
            wrong.push(format!("{} {}: {:#?}", case.name, outcome.verdict, outcome.reasons));
        }
        if case.conduct == Conduct::Legal {
            wrong.extend(findings.iter().map(|finding| format!("{}: {finding}", case.name)));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[rstest]
#[case("a_sender_that_is_ahead_exhausts_its_retries", FindingKind::PsnMismatch)]
#[case("unequal_mtus_break_only_long_writes", FindingKind::MtuMismatch)]
#[case("unsignaled_requests_keep_their_slots_on_mlx5", FindingKind::UnsignaledOverflow)]
#[case("a_receive_that_is_too_small_fails_both_sides", FindingKind::FailedRequest)]
#[case("an_overfilled_completion_queue_raises_an_event", FindingKind::CqOverrun)]
#[case("a_refused_write_with_immediate_fails_its_receive", FindingKind::StaleKey)]
#[case("a_short_atomic_buffer_is_refused_or_overrun", FindingKind::AtomicSize)]
#[case("a_region_keeps_the_pages_of_freed_memory", FindingKind::StaleRegistration)]
#[case("a_small_overrun_does_not_fault", FindingKind::OutOfBounds)]
#[case("parents_refuse_destruction", FindingKind::ResourceBusy)]
#[case("an_unrecorded_event_is_empty", FindingKind::WaitOnUnrecordedEvent)]
fn the_checker_names_the_mistake(
    #[case] name: &str,
    #[case] kind: FindingKind,
    #[values(hopper(), soft_roce())] sim: Sim,
) {
    let (_, findings) = run(&sim, &case(name));
    assert!(findings.iter().any(|finding| finding.kind == kind), "{findings:#?}");
}

#[test]
fn a_machine_that_breaks_a_rule_fails_its_case() {
    let (outcome, _) = run(
        &hopper().defect(Defect::AcsRedirect),
        &case("a_peer_memory_module_carries_a_transfer"),
    );
    assert_eq!(outcome.verdict, Verdict::Failed);
}

#[test]
fn a_missing_device_skips_with_the_reason() {
    let (outcome, _) = run(&hopper().defect(Defect::NoVerbsLibrary), &case("sizes_are_rounded_up"));
    assert_eq!(outcome.verdict, Verdict::Skipped);
    assert!(outcome.reasons[0].contains("libibverbs.so.1"), "{outcome:?}");
}
