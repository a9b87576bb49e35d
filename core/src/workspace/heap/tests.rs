use proptest::prelude::*;

use super::*;

const CAPACITY: u64 = 2000;

#[derive(Clone, Debug)]
enum Action {
    Alloc { size: u64, pool: Pool, from: Option<u64> },
    Free { index: prop::sample::Index, pool: Pool },
    Settle { pool: Pool, behind: u64 },
}

fn action() -> impl Strategy<Value = Action> {
    prop_oneof![
        4 => (1..300u64, 0..3u16, prop::option::weighted(0.2, 0..CAPACITY))
            .prop_map(|(size, pool, from)| Action::Alloc { size, pool, from }),
        4 => (any::<prop::sample::Index>(), 0..3u16).prop_map(|(index, pool)| Action::Free { index, pool }),
        1 => (1..3u16, 0..10u64).prop_map(|(pool, behind)| Action::Settle { pool, behind }),
    ]
}

/// What one byte is, in the model.
#[derive(Clone, Copy, PartialEq)]
enum Byte {
    Live,
    Free(Pending),
}

fn indices(range: Range<u64>) -> Range<usize> {
    range.start as usize..range.end as usize
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::with_cases(200) })]

    #[test]
    fn a_heap_agrees_with_a_model_of_its_bytes(actions in prop::collection::vec(action(), 0..150)) {
        let (mut heap, mut live) = (Heap::new(CAPACITY), Vec::new());
        let mut bytes = vec![Byte::Free(Pending::default()); CAPACITY as usize];
        prop_assert_eq!([heap.add_pool(), heap.add_pool()], [1, 2]);
        for (action, now) in actions.into_iter().zip(1u64..) {
            match action {
                Action::Alloc { size, pool, from } => {
                    let spot = match from {
                        Some(from) => heap.next_fit(from, size, pool),
                        None => heap.find_anywhere(size, pool),
                    };
                    let Some(spot) = spot else {
                        let overlooked = heap.holes(pool, size).chain(heap.holes(IDLE, size)).count();
                        prop_assert!(from.is_some() || overlooked == 0);
                        continue;
                    };
                    prop_assert!(spot.offset >= from.unwrap_or(0));
                    let (block, inherited) = heap.take(spot, size);
                    prop_assert_eq!(heap.range(block), spot.offset..spot.offset + size);
                    for byte in &mut bytes[indices(heap.range(block))] {
                        let Byte::Free(pending) = std::mem::replace(byte, Byte::Live) else { panic!("an overlap") };
                        let covered = pending.pool == pool && inherited.pool == pool && pending.ticket <= inherited.ticket;
                        prop_assert!(pending.pool == IDLE || covered);
                    }
                    live.push(block);
                }
                Action::Free { index, pool } if !live.is_empty() => {
                    let block = live.swap_remove(index.index(live.len()));
                    let pending = Pending { pool, ticket: if pool == IDLE { 0 } else { now } };
                    bytes[indices(heap.range(block))].fill(Byte::Free(pending));
                    heap.free(block, pending);
                }
                Action::Free { .. } => {}
                Action::Settle { pool, behind } => {
                    let passed = now.saturating_sub(behind);
                    heap.settle(pool, passed);
                    for byte in &mut bytes {
                        if matches!(byte, Byte::Free(pending) if pending.pool == pool && pending.ticket <= passed) {
                            *byte = Byte::Free(Pending::default());
                        }
                    }
                }
            }
            let length = |node| heap.range(node).end - heap.range(node).start;
            prop_assert_eq!(heap.all_holes(1).chain(heap.blocks()).map(length).sum::<u64>(), CAPACITY);
        }
        heap.settle(1, u64::MAX);
        heap.settle(2, u64::MAX);
        live.into_iter().for_each(|block| heap.free(block, Pending::default()));
        prop_assert_eq!(heap.all_holes(1).map(|hole| heap.range(hole)).collect::<Vec<_>>(), [const { 0..CAPACITY }; 1]);
    }

    #[test]
    fn a_higher_class_holds_only_larger_holes(a in 1..MAX_BYTES, b in 1..MAX_BYTES, shift in 0..48u32) {
        let (a, b) = (a >> shift, b >> shift);
        prop_assert!(class_of(a.min(b)) <= class_of(a.max(b)));
        prop_assert!(Bins::new().above(class_of(MAX_BYTES - 1)).is_none());
    }
}
