//! Pages: growing, moving, trimming and running out.

use gdrkit::Pattern;
use gdrkit::prelude::*;
use gdrkit::workspace::{Config, Shortage, WorkspaceError};
use gdrkit_sim::Fault;
use rstest::rstest;

use crate::*;

/// Eight pages, of which every second one is then freed.
fn comb(workspace: &Workspace) -> Vec<Buffer> {
    let mut blocks: Vec<Buffer> = (0..8).map(|_| workspace.alloc(PAGE).unwrap()).collect();
    blocks
        .iter_mut()
        .for_each(|block| block.fill(&Pattern::seeded(block.span().address())).unwrap());
    blocks.into_iter().skip(1).step_by(2).collect()
}

fn assert_intact(blocks: &[Buffer]) {
    for block in blocks {
        assert_eq!(block.compare(&Pattern::seeded(block.span().address()), 1).unwrap(), 0);
    }
}

#[rstest]
#[case::moves(true, 8)]
#[case::grows(false, 12)]
fn scattered_free_pages_serve_a_large_request(#[case] remap: bool, #[case] pages: u64) {
    on_one_gpu(|backend| {
        let at_first = backend.gpu().memory_use(0).unwrap().free_bytes;
        let workspace = Workspace::new(backend, Config { remap, ..Config::default() }).unwrap();
        let scope = workspace.enter();
        let kept = comb(&scope);
        let mut large = scope.alloc(4 * PAGE).unwrap();
        large.fill(&Pattern::byte(1)).unwrap();
        assert_intact(&kept);
        assert_eq!(scope.stats().peak_reserved_bytes, pages * PAGE);
        assert_eq!(at_first - backend.gpu().memory_use(0).unwrap().free_bytes, pages * PAGE);
    });
}

#[test]
fn a_shortage_that_keeps_coming_back_stops_moving_pages() {
    on_one_gpu(|backend| {
        let workspace = Workspace::gpu(backend, 0).unwrap();
        let scope = workspace.enter();
        let turn = |_| {
            drop((comb(&scope), scope.alloc(4 * PAGE).unwrap()));
            scope.stats().driver_calls
        };
        let calls: Vec<u64> = (0..8).map(turn).collect();
        assert!(calls[1] > calls[0]);
        assert_eq!(calls[7], calls[4]);
    });
}

#[rstest]
fn trimming_keeps_only_live_memory_and_the_floor(
    #[values(GPU, MemoryKind::Pinned, MemoryKind::Host)] memory: MemoryKind,
) {
    on_one_gpu(|backend| {
        let workspace =
            Workspace::new(backend, Config { min_bytes: PAGE, ..Config::on(memory) }).unwrap();
        let scope = workspace.enter();
        let kept = comb(&scope);
        let before = scope.stats().reserved_bytes;
        scope.trim().unwrap();
        assert_intact(&kept);
        assert!((4 * PAGE..before * 2 / 3).contains(&scope.stats().reserved_bytes));
        drop(kept);
        scope.trim().unwrap();
        assert!((PAGE..2 * PAGE).contains(&scope.stats().reserved_bytes));
    });
}

#[test]
fn out_of_memory_gives_the_figures_and_leaves_it_usable() {
    on_one_gpu(|backend| {
        let workspace = Workspace::new(
            backend,
            Config { max_bytes: 8 * PAGE, remap: false, ..Config::default() },
        )
        .unwrap();
        let scope = workspace.enter();
        let kept = comb(&scope);
        for requested_bytes in [5 * PAGE, 1 << 40, u64::MAX] {
            let Err(WorkspaceError::OutOfMemory(shortage)) = scope.alloc(requested_bytes) else {
                panic!("it is over the limit")
            };
            let workspace = "default".to_owned();
            let (live_bytes, reserved_bytes, largest_free_bytes) = (4 * PAGE, 8 * PAGE, PAGE);
            assert_eq!(
                shortage,
                Shortage {
                    workspace,
                    requested_bytes,
                    live_bytes,
                    reserved_bytes,
                    largest_free_bytes
                }
            );
        }
        scope.alloc(4 * PAGE).unwrap().fill(&Pattern::byte(1)).unwrap();
        assert_intact(&kept);
    });
}

#[test]
fn a_full_gpu_is_out_of_memory_but_free_pages_still_serve() {
    nodes(1).run(|rank| {
        let workspace =
            Workspace::new(rank.backend(), Config { remap: false, ..Config::default() }).unwrap();
        let scope = workspace.enter();
        let _kept = comb(&scope);
        rank.inject(Fault::GpuOutOfMemory { rank: 0 });
        let _large = scope.alloc(3 * PAGE).unwrap();
        assert!(matches!(scope.alloc(2 * PAGE), Err(WorkspaceError::OutOfMemory(_))));
        scope.alloc(PAGE).unwrap();
    });
}

#[test]
fn an_initial_size_is_mapped_at_once() {
    on_one_gpu(|backend| {
        let workspace =
            Workspace::new(backend, Config { initial_bytes: 10 * PAGE, ..Config::default() })
                .unwrap();
        let at_first = workspace.stats();
        workspace.enter().alloc(13 * PAGE).unwrap();
        assert_eq!(
            (at_first.reserved_bytes, at_first.driver_calls),
            (13 * PAGE, workspace.stats().driver_calls)
        );
        let too_much =
            Workspace::new(backend, Config { initial_bytes: 1 << 40, ..Config::default() });
        assert!(matches!(too_much, Err(WorkspaceError::OutOfMemory(_))));
    });
}

#[test]
fn a_buffer_that_outlives_its_workspace_keeps_only_its_own_pages() {
    on_one_gpu(|backend| {
        let at_first = backend.gpu().memory_use(0).unwrap().free_bytes;
        let kept = comb(&Workspace::gpu(backend, 0).unwrap().enter());
        assert_eq!(at_first - backend.gpu().memory_use(0).unwrap().free_bytes, 4 * PAGE);
        assert!(kept[0].to_vec().is_err());
    });
}
