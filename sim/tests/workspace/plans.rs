//! Steps that repeat, and steps that stop repeating.

use gdrkit::Pattern;
use gdrkit::workspace::{Config, Learning, Wait};
use rstest::rstest;

use crate::*;

/// Best fit needs 14 pages for this, since the first hole is too small for the third block. The most
/// that is live is 9. Returns the block that is left.
fn awkward_step(workspace: &Workspace, stream: &Stream, last_pages: u64) -> Buffer {
    let filled = |pages: u64| {
        let mut buffer = workspace.alloc_on(stream, pages * PAGE).unwrap();
        stream.fill(&mut buffer, &Pattern::seeded(pages)).unwrap();
        buffer
    };
    let (first, second) = (filled(5), filled(1));
    drop(first);
    drop(filled(last_pages));
    second
}

#[rstest]
#[case::planned(Learning::Plan, 9)]
#[case::unplanned(Learning::None, 14)]
fn a_repeating_step_ends_up_without_driver_calls(#[case] learning: Learning, #[case] pages: u64) {
    on_one_gpu(|backend| {
        let config = Config { learning, wait: Wait::BeforeGrowing, ..Config::default() };
        let (workspace, stream) =
            (Workspace::new(backend, config).unwrap(), Stream::new(backend, 0).unwrap());
        let step = |_| {
            drop(awkward_step(&workspace.enter(), &stream, 8));
            workspace.stats()
        };
        let stats: Vec<_> = (0..12).map(step).collect();
        assert_eq!(
            (stats[11].reserved_bytes, stats[11].driver_calls),
            (pages * PAGE, stats[6].driver_calls)
        );
        assert_eq!(stats[11].planned_steps > 6, learning == Learning::Plan);
        stream.synchronize().unwrap();
    });
}

#[rstest]
#[case::a_larger_request(9, false)]
#[case::a_block_that_is_kept(8, true)]
fn a_step_that_differs_falls_back_and_the_plan_returns(
    #[case] last_pages: u64,
    #[case] keep: bool,
) {
    on_one_gpu(|backend| {
        let (workspace, stream) =
            (Workspace::gpu(backend, 0).unwrap(), Stream::new(backend, 0).unwrap());
        let scope = workspace.enter();
        let step = |pages| {
            let block = awkward_step(&scope, &stream, pages);
            assert_eq!(block.compare(&Pattern::seeded(1), 1).unwrap(), 0);
            stream.synchronize().unwrap();
            block
        };
        let usual_steps = |count| {
            for _ in 0..count {
                drop(step(8));
                scope.end_step().unwrap();
            }
            scope.stats().planned_steps
        };
        assert_eq!(usual_steps(4), 2);
        let kept = Some(step(last_pages)).filter(|_| keep);
        scope.end_step().unwrap();
        let planned = usual_steps(2);
        if let Some(kept) = kept {
            assert_eq!(kept.compare(&Pattern::seeded(1), 1).unwrap(), 0);
        }
        assert_eq!(usual_steps(2), planned + 2);
    });
}

#[rstest]
fn blocks_that_live_into_the_next_step_are_planned_too(
    #[values(true, false)] freed_before_successor: bool,
) {
    on_one_gpu(|backend| {
        let config = Config { wait: Wait::BeforeGrowing, ..Config::default() };
        let (workspace, stream) =
            (Workspace::new(backend, config).unwrap(), Stream::new(backend, 0).unwrap());
        let (scope, mut carried) = (workspace.enter(), None);
        let step = |_| {
            carried.take_if(|_| freed_before_successor);
            carried = Some(awkward_step(&scope, &stream, 8));
            scope.end_step().unwrap();
            scope.stats()
        };
        let stats: Vec<_> = (0..20).map(step).collect();
        assert_eq!(
            (stats[19].planned_steps - stats[9].planned_steps, stats[19].driver_calls),
            (10, stats[9].driver_calls)
        );
        assert!(stats[19].reserved_bytes <= stats[19].peak_live_bytes + PAGE, "{:?}", stats[19]);
        stream.synchronize().unwrap();
    });
}
