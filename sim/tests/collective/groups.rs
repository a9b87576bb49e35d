//! Splitting a communicator.

use gdrkit::DataType;
use gdrkit::collective::{Algorithm, Op};
use rstest::rstest;

use crate::reference::Case;
use crate::{Member, sim, words_of};

#[test]
fn a_split_orders_by_key_and_knows_its_nodes() {
    let seen = sim(2, 3).run(|rank| {
        let mut it = Member::join(rank);
        let color = (rank.index() != 4).then_some(rank.index() as u64 % 2);
        let group = it.world.split(color, -(rank.index() as i64)).unwrap()?;
        Some((group.members().collect::<Vec<_>>(), group.rank(), group.local_rank(), group.nodes()))
    });
    let even = |rank| Some((vec![2, 0], rank, rank, 1));
    let odd = |rank, local_rank| Some((vec![5, 3, 1], rank, local_rank, 2));
    assert_eq!(seen, [even(1), odd(2, 0), even(0), odd(1, 1), None, odd(0, 0)]);
}

#[test]
fn rows_and_columns_run_side_by_side_and_outlive_the_world() {
    sim(2, 2).explore(0..8, |rank| {
        let mut it = Member::join(rank);
        let [mut first, mut second] = [(); 2].map(|()| it.words(&[1 << rank.index()]));
        let other = gdrkit::memory::Stream::new(&it.backend, rank.gpu()).unwrap();
        let (row, column) = (rank.index() as u64 / 2, rank.index() as u64 % 2);
        let mut rows = it.world.split(Some(row), 0).unwrap().unwrap();
        let mut columns = it.world.split(Some(column), 0).unwrap().unwrap();
        drop(it.world);
        let mut calls = [(&mut rows, &mut first, &it.stream), (&mut columns, &mut second, &other)];
        // Ranks call in different orders, which only independent groups survive.
        calls.rotate_left((row ^ column) as usize);
        for (group, buffer, stream) in calls {
            group.all_reduce(buffer, DataType::U64, Op::Sum, stream).unwrap();
        }
        assert_eq!(words_of(&first), [0b11 << (2 * row)]);
        assert_eq!(words_of(&second), [0b101 << column]);
    });
}

#[rstest]
#[case::uneven_nodes(&[0, 1, 2, 3, 5])]
#[case::dealt_in_turns(&[0, 3, 1, 4, 2, 5])]
#[case::shuffled(&[4, 0, 1, 5])]
fn a_group_in_any_order_matches_the_reference(#[case] members: &[usize]) {
    let cases: Vec<_> = (0..12).map(|seed| Case::random(seed, members.len(), 4096)).collect();
    assert!(cases.iter().any(|it| it.algorithm == Algorithm::Hierarchical));
    sim(2, 3).run(|rank| {
        let mut it = Member::join(rank);
        let Some(group) = it.world.group(members).unwrap() else {
            return assert!(!members.contains(&rank.index()));
        };
        assert_eq!(members[group.rank()], rank.index());
        it.world = group;
        for case in &cases {
            let inputs = case.inputs();
            let output = case.run(&mut it, &inputs).unwrap();
            case.check(&inputs, [(it.world.rank(), &output)]);
        }
    });
}

#[test]
fn a_group_whose_members_give_different_lists_is_refused() {
    let errors = sim(2, 1).run(|rank| {
        let mut it = Member::join(rank);
        assert!(it.world.group(&[0, 0]).unwrap_err().to_string().contains("distinct"));
        it.world.group(&[rank.index(), 1 - rank.index()]).unwrap_err().to_string()
    });
    assert!(errors.iter().all(|it| it.contains("did not all give this list")), "{errors:?}");
}
