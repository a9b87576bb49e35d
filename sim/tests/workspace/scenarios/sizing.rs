//! Allocation, sizing, mirrors and mapped files.

use gdrkit::Pattern;
use gdrkit::memory::MemoryKind;
use gdrkit::workspace::{Location, Mirroring, Request, Reset, Spill, WorkspaceError};
use rstest::rstest;

use super::*;
use crate::on_one_gpu;

fn with(config: Config, test: impl Fn(&Workspace)) {
    on_one_gpu(|backend| test(&Workspace::new(backend, config.clone()).unwrap()));
}

fn on_initialize(spill: Spill) -> Config {
    Config { learning: Learning::OverTime { cycles: 0 }, spill, ..strict() }
}

fn mapped(path: Option<&std::path::Path>, initial_bytes: u64) -> Config {
    let location = Location::File(path.map(Into::into));
    Config {
        memory: MemoryKind::Host,
        location,
        initial_bytes,
        learning: Learning::None,
        ..defaults()
    }
}

#[test]
fn w01_requests_are_rounded() {
    with(fixed(), |workspace| {
        let scope = workspace.enter();
        assert_eq!(scope.stats().offset, 0);
        let first = scope.alloc(40).unwrap();
        assert_eq!(scope.stats().offset, 64);
        let rest = take(&scope, &[80, 1]);
        let offsets: Vec<_> =
            rest.iter().map(|buffer| buffer.span().address() - first.span().address()).collect();
        assert_eq!((offsets, scope.stats().offset), (vec![64, 160], 192));
    });
}

#[test]
fn w02_an_initial_size_gets_headroom() {
    let config = Config {
        initial_bytes: 1024,
        max_bytes: 10 * MIB,
        factor: 1.0,
        learning: Learning::None,
        ..defaults()
    };
    with(config, |workspace| assert_eq!(workspace.stats().capacity_bytes, 2048));
}

#[test]
fn w03_a_learned_size_gets_headroom() {
    with(Config { max_bytes: 10 * MIB, factor: 1.0, ..defaults() }, |workspace| {
        assert_eq!(workspace.stats().capacity_bytes, 0);
        assert_eq!(cycle(workspace, &[800]).capacity_bytes, 1600);
    });
}

#[test]
fn w04_the_first_loop_learns_the_rounded_sum() {
    with(learn(), |workspace| {
        let scope = workspace.enter();
        let held = take(&scope, &[800, 80]);
        let inside = scope.stats();
        assert_eq!((inside.offset, inside.capacity_bytes, inside.external), (0, 0, tally(2, 896)));
        drop((scope, held));
        let after = workspace.stats();
        assert_eq!((after.offset, after.capacity_bytes, after.external), (0, 896, tally(0, 0)));
    });
}

#[test]
fn w05_the_floor_gets_no_headroom() {
    with(Config { min_bytes: 10 * MIB, factor: 1.0, ..defaults() }, |workspace| {
        for capacity in [0, 10 * MIB] {
            let scope = workspace.enter();
            let _held = scope.alloc(800).unwrap();
            assert_eq!(scope.stats().capacity_bytes, capacity);
        }
    });
}

#[test]
fn w06_a_refusal_changes_nothing() {
    with(
        Config { initial_bytes: MIB, max_bytes: MIB, spill: Spill::Fail, ..strict() },
        |workspace| {
            assert!(matches!(workspace.alloc(40), Err(WorkspaceError::NotOpen(_))));
            let scope = workspace.enter();
            let _first = scope.alloc(40).unwrap();
            let before = scope.stats();
            let Err(WorkspaceError::Full(shortage)) = scope.alloc(80_000_000) else {
                panic!("it does not fit")
            };
            assert_eq!((shortage.requested_bytes, shortage.live_bytes), (80_000_000, 64));
            assert_eq!((shortage.reserved_bytes, shortage.largest_free_bytes), (MIB, MIB - 64));
            assert_eq!((scope.stats(), before.offset), (before, 64));
            let _second = scope.alloc(40).unwrap();
            let after = scope.stats();
            assert_eq!((after.offset, after.cycle_bytes, after.external), (128, 128, tally(0, 0)));
        },
    );
}

#[test]
fn w07_requests_while_switched_off_are_not_learned() {
    with(learn(), |workspace| {
        for offsets in [[0, 0], [800, 1600]] {
            let scope = workspace.enter();
            let mut held = take(&scope, &[800]);
            scope.set_enabled(false);
            held.extend(take(&scope, &[800]));
            let switched_off = scope.stats().offset;
            scope.set_enabled(true);
            held.extend(take(&scope, &[800]));
            assert_eq!([switched_off, scope.stats().offset], offsets);
            drop((scope, held));
            let after = workspace.stats();
            assert_eq!((after.capacity_bytes, after.offset, after.reserved_bytes), (1600, 0, 1600));
        }
    });
}

#[test]
fn w08_external_never_grows() {
    with(on_initialize(Spill::External), |workspace| {
        assert_eq!(cycle(workspace, &[800]).capacity_bytes, 0);
        for size in [800, 8000] {
            cycle(workspace, &[size]);
            workspace.initialize().unwrap();
            assert_eq!(workspace.stats().capacity_bytes, 800);
        }
    });
}

#[test]
fn w09_reallocate_grows() {
    with(on_initialize(Spill::Reallocate), |workspace| {
        cycle(workspace, &[800]);
        workspace.initialize().unwrap();
        assert_eq!(workspace.stats().capacity_bytes, 800);
        let grown = cycle(workspace, &[8000]);
        assert_eq!((grown.peak_cycle_bytes, grown.capacity_bytes), (8000, 8000));
        let scope = workspace.enter();
        let _held = scope.alloc(4000).unwrap();
        assert_eq!((scope.stats().offset, scope.stats().capacity_bytes), (4000, 8000));
    });
}

#[rstest]
#[case::host_only(Mirroring::HostOnly, true)]
#[case::device(Mirroring::Off, false)]
fn w10_reused_memory_is_zeroed_on_request(#[case] mirroring: Mirroring, #[case] host: bool) {
    with(Config { mirroring, ..defaults() }, |workspace| {
        for _ in 0..10 {
            let scope = workspace.enter();
            let request = Request::bytes(40).zeroed();
            let mut buffer = scope.local(if host { request.host() } else { request }).unwrap();
            assert_eq!(buffer.to_vec().unwrap(), [0; 40]);
            assert!(buffer.reclaim());
            assert_eq!(buffer.to_vec().unwrap(), [0; 64], "the padding is cleared too");
            buffer.fill(&Pattern::byte(7)).unwrap();
        }
        assert_eq!(workspace.stats().external, tally(0, 0));
    });
}

#[test]
fn w23_a_mapped_file_keeps_its_bytes_between_scopes() {
    with(mapped(None, 1_000_000), |workspace| {
        assert_eq!(workspace.stats().capacity_bytes, 1_000_000);
        workspace.enter().local(800).unwrap().fill(&Pattern::byte(7)).unwrap();
        assert_eq!(workspace.enter().local(800).unwrap().to_vec().unwrap(), [7; 800]);
    });
}

#[test]
fn w23_what_does_not_fit_a_file_spills() {
    let file = tempfile::NamedTempFile::new().unwrap();
    with(mapped(Some(file.path()), 209_715_200), |workspace| {
        let scope = workspace.enter();
        let _held = scope.alloc(209_719_200).unwrap();
        assert_eq!(scope.stats().external, tally(1, 209_719_200));
    });
}

#[rstest]
#[case::w23_a_file_that_learns(Config { learning: Learning::FirstLoop, ..mapped(None, 1024) }, "Learning::None")]
#[case::a_file_of_no_size(mapped(None, 0), "initial_bytes")]
#[case::a_missing_file_of_no_size(mapped(Some("absent".as_ref()), 0), "initial_bytes")]
#[case::a_file_on_a_gpu(Config { memory: GPU, ..mapped(None, 1024) }, "host memory")]
#[case::a_ring_with_default_fields(Config { reset: Reset::Ring, ..defaults() }, "extra slots")]
#[case::a_ring_that_grows(Config { reset: Reset::Ring, factor: 1.0, ..Config::default() }, "fixed size")]
#[case::reallocate_without_learning(Config { spill: Spill::Reallocate, ..small() }, "needs learning")]
#[case::an_odd_alignment(Config { alignment_bytes: 48, ..defaults() }, "power of two")]
#[case::a_factor_that_is_no_number(Config { factor: f64::NAN, ..defaults() }, "factor")]
#[case::a_huge_size(Config { initial_bytes: u64::MAX, ..defaults() }, "256 TiB")]
fn a_bad_configuration_is_refused_with_its_reason(#[case] config: Config, #[case] reason: &str) {
    on_one_gpu(|backend| {
        let error = Workspace::new(backend, config.clone()).unwrap_err();
        assert!(matches!(error, WorkspaceError::Config(text) if text.contains(reason)), "{error}");
    });
}

#[test]
fn every_growth_gets_headroom_up_to_the_ceiling() {
    with(
        Config { spill: Spill::Reallocate, factor: 1.0, max_bytes: 10_000, ..defaults() },
        |workspace| {
            let capacities = [800, 1600, 3200, 64_000, 64_000]
                .map(|size| cycle(workspace, &[size]).capacity_bytes);
            assert_eq!(capacities, [1600, 1600, 6400, 10_000, 10_000]);
        },
    );
}

#[test]
fn over_time_sizes_at_the_first_close_with_a_request_once_it_has_watched() {
    with(Config { learning: Learning::OverTime { cycles: 2 }, ..strict() }, |workspace| {
        let capacities = [&[][..], &[], &[800]].map(|sizes| cycle(workspace, sizes).capacity_bytes);
        assert_eq!(capacities, [0, 0, 800]);
    });
}

#[test]
fn learning_counts_freed_room_once_and_holes_too() {
    with(strict(), |workspace| {
        for spills in [2, 0] {
            let scope = workspace.enter();
            let (first, _second) = (scope.alloc(320).unwrap(), scope.alloc(320).unwrap());
            drop(first);
            (0..10).for_each(|_| drop(scope.alloc(640).unwrap()));
            let _last = scope.alloc(640).unwrap();
            assert_eq!(scope.stats().external.count, spills);
        }
        assert_eq!(workspace.stats().capacity_bytes, 1280);
    });
}

#[test]
fn a_miss_leaves_room_for_a_smaller_request() {
    with(Config { initial_bytes: 1024, ..strict() }, |workspace| {
        let scope = workspace.enter();
        let _held = take(&scope, &[512, 1024, 512]);
        assert_eq!((scope.stats().offset, scope.stats().external), (1024, tally(1, 1024)));
    });
}

#[test]
fn a_mirror_has_its_own_offset_and_its_requests_count() {
    with(Config { mirroring: Mirroring::Full, ..fixed() }, |workspace| {
        let scope = workspace.enter();
        let (device, host) =
            (scope.alloc(64).unwrap(), scope.request(Request::bytes(128).host()).unwrap());
        assert_eq!((device.kind(), host.kind()), (GPU, MemoryKind::Pinned));
        let stats = scope.stats();
        assert_eq!(
            (stats.offset, stats.host_offset, stats.cycle_bytes, stats.reserved_bytes),
            (64, 128, 192, 20 * MIB)
        );
    });
}

#[test]
fn a_side_that_is_absent_is_an_error() {
    with(Config { mirroring: Mirroring::HostOnly, ..fixed() }, |workspace| {
        assert!(matches!(workspace.enter().alloc(64), Err(WorkspaceError::NoDeviceSide(_))));
    });
    with(fixed(), |workspace| {
        let refused = workspace.enter().request(Request::bytes(64).host());
        assert!(matches!(refused, Err(WorkspaceError::NoHostSide(_))));
    });
}
