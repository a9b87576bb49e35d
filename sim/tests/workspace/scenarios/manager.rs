//! Nesting, borrowing, moves, debug modes and names.

use std::rc::Rc;

use gdrkit::memory::{MemoryError, MemoryKind};
use gdrkit::prelude::*;
use gdrkit::workspace::{DebugMode, Spill, WorkspaceError};
use gdrkit_sim::{Cluster, Sim, SimBackend};

use super::*;
use crate::on_one_gpu;

type Manager = gdrkit::workspace::Manager<SimBackend>;

fn with(default: Config, test: impl Fn(&Manager)) {
    on_one_gpu(|backend| test(&Manager::new(backend, default.clone())));
}

fn stats(manager: &Manager, name: &str) -> Stats {
    manager.get(name).unwrap().stats()
}

fn current(manager: &Manager) -> Option<String> {
    manager.current().map(|workspace| workspace.name().to_owned())
}

/// A buffer of the current workspace that holds the bytes from 0 up.
fn counting(manager: &Manager, len: u8) -> Buffer {
    let mut buffer = manager.alloc(u64::from(len)).unwrap();
    buffer.write(0, &Vec::from_iter(0..len)).unwrap();
    buffer
}

/// What each move, and a plain copy, says about `source`.
fn refusals(manager: &Manager, source: &Buffer) -> Vec<MemoryError> {
    let moves = [
        manager.leverage(source),
        manager.leverage_to("B", source),
        manager.leverage_to_existing("B", source),
        manager.leverage_or_detach("B", source),
        manager.migrate(source),
        manager.migrate_or_detach(source),
        manager.detach(source),
        source.detached_copy().map(Some),
    ];
    let refusal = |result| match result {
        Err(WorkspaceError::Memory(error)) => error,
        other => panic!("a move gave {other:?}"),
    };
    moves.into_iter().map(refusal).chain(source.to_vec().err()).collect()
}

#[test]
fn w11_nested_and_sibling_scopes_have_their_own_offsets() {
    with(small(), |manager| {
        let outer = manager.enter("A").unwrap();
        let _first = manager.alloc(800).unwrap();
        assert_eq!(stats(manager, "A").capacity_bytes, 90_112);
        for name in ["B", "C"] {
            let _inner = manager.enter(name).unwrap();
            assert_eq!(stats(manager, name).offset, 0);
            let _held = manager.alloc(800).unwrap();
            assert_eq!((stats(manager, name).offset, stats(manager, "A").offset), (800, 800));
        }
        let _second = manager.alloc(800).unwrap();
        assert_eq!(stats(manager, "A").offset, 1600);
        outer.close().unwrap();
        assert_eq!((current(manager), manager.any_open()), (None, false));
    });
}

#[test]
fn w12_entering_the_current_workspace_only_nests() {
    with(small(), |manager| {
        let outer = manager.enter("A").unwrap();
        let _first = manager.alloc(800).unwrap();
        let inner = manager.enter("A").unwrap();
        let second = manager.alloc(800).unwrap();
        inner.close().unwrap();
        let _third = manager.alloc(800).unwrap();
        assert_eq!((stats(manager, "A").offset, second.check_readable().is_ok()), (2400, true));
        outer.close().unwrap();
        assert_eq!(
            (stats(manager, "A").cycles, stats(manager, "A").generation, current(manager)),
            (1, 1, None)
        );
    });
}

#[test]
fn w13_a_borrow_allocates_in_the_outer_workspace() {
    with(small(), |manager| {
        let (_a, _in_a) = (manager.enter("A").unwrap(), manager.alloc(40).unwrap());
        let (_b, _in_b) = (manager.enter("B").unwrap(), manager.alloc(40).unwrap());
        let borrow = manager.borrow("A").unwrap();
        let x = counting(manager, 40);
        assert!(matches!(manager.borrow("A"), Err(WorkspaceError::AlreadyBorrowed(_))));
        borrow.close().unwrap();
        assert_eq!(
            (x.workspace(), stats(manager, "A").offset, stats(manager, "B").offset),
            (Some("A"), 128, 64)
        );
        assert_eq!((current(manager).as_deref(), stats(manager, "A").cycles), (Some("B"), 0));
        assert_eq!(x.to_vec().unwrap(), Vec::from_iter(0..40));
    });
}

#[test]
fn w14_the_current_workspace_follows_the_stack() {
    with(Config { initial_bytes: 1_000_000, factor: 0.05, ..small() }, |manager| {
        let mut guards = vec![manager.enter("outer").unwrap(), manager.enter("inner").unwrap()];
        guards.push(manager.borrow("outer").unwrap());
        let mut seen = vec![current(manager)];
        guards.push(manager.scope_out());
        seen.push(current(manager));
        assert_eq!(manager.alloc(8).unwrap().workspace(), None);
        while let Some(guard) = guards.pop() {
            guard.close().unwrap();
            seen.push(current(manager));
        }
        let names: Vec<_> = seen.iter().map(Option::as_deref).collect();
        assert_eq!(names, [Some("outer"), None, Some("outer"), Some("inner"), Some("outer"), None]);
    });
}

#[test]
fn w15_leverage_copies_to_the_parent() {
    with(fixed(), |manager| {
        let (_a, b) = (manager.enter("A").unwrap(), manager.enter("B").unwrap());
        let x = counting(manager, 40);
        assert_eq!(stats(manager, "A").offset, 0);
        let y = manager.leverage(&x).unwrap().unwrap();
        assert_eq!(
            (stats(manager, "A").offset, stats(manager, "B").offset, y.workspace()),
            (64, 64, Some("A"))
        );
        assert!(manager.leverage(&y).unwrap().is_none(), "it is there already");
        drop(b);
        assert_eq!(y.to_vec().unwrap(), Vec::from_iter(0..40));
        assert_eq!(manager.leverage(&y).unwrap().unwrap().workspace(), None, "A has no parent");
    });
}

#[test]
fn w15_a_detached_copy_outlives_the_scope() {
    with(fixed(), |manager| {
        let scope = manager.enter("A").unwrap();
        let x = counting(manager, 40);
        let y = manager.detach(&x).unwrap().unwrap();
        assert_eq!((stats(manager, "A").offset, x.to_vec().unwrap()[39]), (64, 39));
        drop(scope);
        assert_eq!((y.workspace(), y.to_vec().unwrap()), (None, Vec::from_iter(0..40)));
    });
}

#[test]
fn w15_only_migrate_attaches_a_detached_buffer() {
    with(fixed(), |manager| {
        let x = counting(manager, 40).into_slice(8, 4);
        assert!(manager.migrate(&x).unwrap().is_none());
        let _scope = manager.enter("A").unwrap();
        assert!(manager.leverage_to("A", &x).unwrap().is_none());
        assert_eq!(stats(manager, "A").offset, 0);
        let y = manager.migrate(&x).unwrap().unwrap();
        assert_eq!(
            (y.workspace(), y.to_vec().unwrap(), stats(manager, "A").offset),
            (Some("A"), vec![8, 9, 10, 11], 32)
        );
    });
}

#[test]
fn w16_use_after_the_close_is_leaked() {
    with(fixed(), |manager| {
        let in_a = |_| manager.enter("A").map(|_scope| counting(manager, 80)).unwrap();
        let x = (0..10).map(in_a).last().unwrap();
        assert_eq!(x.workspace(), Some("A"));
        let inside = manager.enter("B").map(|_scope| refusals(manager, &x)).unwrap();
        for (errors, expected) in [(inside, &["B"][..]), (refusals(manager, &x), &[])] {
            assert_eq!(errors.len(), 9);
            for error in errors {
                assert!(
                    matches!(&error, MemoryError::Leaked { workspace, open } if workspace == "A" && open == expected),
                    "{error}"
                );
            }
        }
    });
}

#[test]
fn w17_an_old_generation_is_outdated() {
    with(fixed(), |manager| {
        let in_a = |_| manager.enter("A").map(|_scope| counting(manager, 80)).unwrap();
        let x = (0..3).map(in_a).last().unwrap();
        let (_a, _b) = (manager.enter("A").unwrap(), manager.enter("B").unwrap());
        for error in refusals(manager, &x) {
            let expected = r#"the buffer is of generation 3, and workspace A is in generation 4; open workspaces: ["A", "B"]"#;
            assert_eq!(error.to_string(), expected);
        }
    });
}

#[test]
fn w22_spill_everything_leaves_the_arena_unused() {
    with(fixed(), |manager| {
        assert_eq!(manager.debug_mode(), DebugMode::Off);
        manager.set_debug_mode(DebugMode::SpillEverything);
        let _scope = manager.enter("A").unwrap();
        let x = manager.alloc(800).unwrap();
        let spilled = stats(manager, "A");
        assert_eq!(
            (x.workspace(), spilled.capacity_bytes, spilled.offset, spilled.external),
            (Some("A"), 10 * MIB, 0, tally(1, 800))
        );
        manager.set_debug_mode(DebugMode::Off);
        let _y = manager.alloc(800).unwrap();
        assert_eq!(stats(manager, "A").offset, 800);
    });
}

#[test]
fn w22_bypass_everything_detaches() {
    with(learn(), |manager| {
        manager.set_debug_mode(DebugMode::BypassEverything);
        let x = manager.enter("A").map(|_scope| counting(manager, 80)).unwrap();
        assert_eq!(
            (x.workspace(), x.to_vec().unwrap()[79], stats(manager, "A").peak_reserved_bytes),
            (None, 79, 0)
        );
    });
}

#[test]
fn w24_each_thread_has_its_own_default_workspace() {
    on_one_gpu(|backend| {
        let first_buffer = |backend: SimBackend| {
            let manager = Manager::new(&backend, small());
            let workspace = manager.default_workspace().unwrap();
            assert!(Rc::ptr_eq(&workspace, &manager.default_workspace().unwrap()));
            workspace.enter().alloc(8).unwrap()
        };
        let spawn = |backend: SimBackend| {
            backend.clone().host().spawn("user", move || first_buffer(backend)).unwrap()
        };
        let threads: Vec<_> = (0..20).map(|_| spawn(backend.clone())).collect();
        let buffers: Vec<Buffer> = threads.into_iter().map(|thread| thread.join()).collect();
        let addresses: std::collections::BTreeSet<u64> =
            buffers.iter().map(|buffer| buffer.span().address()).collect();
        assert_eq!(addresses.len(), 20);
    });
}

#[test]
fn w24_a_scope_left_by_an_error_leaves_none_current() {
    with(Config { spill: Spill::Fail, ..small() }, |manager| {
        let too_much = || {
            let (_a, _b) = (manager.enter("A")?, manager.enter("B")?);
            manager.alloc(MIB)
        };
        assert!(matches!(too_much(), Err(WorkspaceError::Full(_))));
        assert_eq!((current(manager), manager.any_open()), (None, false));
    });
}

#[test]
fn misused_scopes_are_errors_that_leave_the_stack_sound() {
    with(small(), |manager| {
        drop(manager.enter("closed").unwrap());
        let (a, b) = (manager.enter("A").unwrap(), manager.enter("B").unwrap());
        let x = counting(manager, 8);
        assert!(matches!(manager.enter("A"), Err(WorkspaceError::AlreadyOpen(_))));
        assert!(matches!(manager.borrow("closed"), Err(WorkspaceError::NotOpen(_))));
        assert!(matches!(manager.leverage_to("closed", &x), Err(WorkspaceError::NotOpen(_))));
        assert!(matches!(
            manager.leverage_to_existing("absent", &x),
            Err(WorkspaceError::Unknown(_))
        ));
        assert!(manager.leverage_to("absent", &x).unwrap().is_none());
        assert_eq!(manager.leverage_or_detach("closed", &x).unwrap().unwrap().workspace(), None);
        assert!(matches!(manager.destroy_all(), Err(WorkspaceError::StillOpen(_))));
        assert_eq!(current(manager).as_deref(), Some("B"));
        assert!(matches!(a.close(), Err(WorkspaceError::OutOfOrder)));
        let _again = manager.enter("A").unwrap();
        drop(b);
        assert_eq!((current(manager).as_deref(), manager.is_open("B")), (Some("A"), false));
    });
}

#[test]
fn names_are_per_device_and_conflicts_are_reported() {
    let sim = Sim::new(Cluster::preset("h100-ndr").nodes(1).gpus_per_node(2));
    sim.run(|rank| {
        if rank.index() > 0 {
            return;
        }
        let (manager, second) = (Manager::new(rank.backend(), small()), MemoryKind::Gpu(1));
        manager.get_or_create("A").unwrap();
        assert!(matches!(
            manager.get_or_create_with("A", fixed()),
            Err(WorkspaceError::Conflict(_))
        ));
        let kind =
            manager.enter(("A", second)).map(|_scope| manager.alloc(8).unwrap().kind()).unwrap();
        assert_eq!((kind, manager.report().len()), (second, 2));
        let before = rank.backend().gpu().memory_use(1).unwrap().free_bytes;
        manager.destroy(("A", second)).unwrap();
        assert!(manager.get(("A", second)).is_none() && manager.get("A").is_some());
        assert!(rank.backend().gpu().memory_use(1).unwrap().free_bytes > before);
    });
}
