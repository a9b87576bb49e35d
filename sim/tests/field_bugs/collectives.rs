//! A peer that dies, and ranks that disagree: both hang other libraries.

use std::time::Duration;

use gdrkit::collective::{Cause, Communicator, Config, Fault as Blame, Op, Result};
use gdrkit::job::{Job, Settings};
use gdrkit::memory::{Buffer, MemoryKind};
use gdrkit::{Backend, DataType, Host, HostExt};
use gdrkit_sim::{Cluster, Fault, Rank, Sim, SimBackend};
use rstest::rstest;

const TIMEOUT: Duration = Duration::from_secs(30);

fn four_nodes() -> Sim {
    Sim::new(Cluster::preset("h100-ndr").nodes(4).gpus_per_node(1))
}

/// A communicator that has been through one call, and so has its connections.
fn world(rank: &Rank) -> Communicator<SimBackend> {
    let job = Job::join(rank.backend().host(), &Settings::default()).unwrap();
    let config = Config::for_gpu(rank.gpu()).timeout(TIMEOUT);
    let mut world = Communicator::new(rank.backend(), &job, config).unwrap();
    world.barrier(None).unwrap();
    rank.barrier();
    world
}

/// An all-reduce, or with no type a broadcast from rank 0, of 4-byte elements.
fn call(
    rank: &Rank,
    world: &mut Communicator<SimBackend>,
    count: usize,
    data_type: Option<DataType>,
) -> Result<Vec<u8>> {
    let bytes = (rank.index() as u32 + 1).to_le_bytes().repeat(count);
    let mut data = Buffer::from_slice(rank.backend(), MemoryKind::Gpu(rank.gpu()), &bytes).unwrap();
    match data_type {
        Some(data_type) => world.all_reduce(&mut data, data_type, Op::Sum, None)?,
        None => world.broadcast(&mut data, 0, None)?,
    };
    Ok(data.to_vec().unwrap())
}

#[rstest]
#[case::killed(Fault::Kill { rank: 0 })]
#[case::cut_off(Fault::LinkDown { node: 0, nic: 0 })]
fn c21_ranks_that_only_receive_get_an_error_when_the_sender_is_lost(#[case] fault: Fault) {
    let outcome = four_nodes().try_run(|rank| {
        let (mut world, host) = (world(rank), rank.backend().host());
        let start = host.now();
        if rank.index() == 0 {
            host.sleep(Duration::from_secs(1));
            rank.inject(fault);
        }
        let error = call(rank, &mut world, 1024, None).unwrap_err();
        assert!(host.now() - start < TIMEOUT + Duration::from_secs(2));
        assert!(error.to_string().contains("rank 0"), "{error}");
    });
    assert!(outcome.passed() && outcome.results[1..].iter().all(Option::is_some), "{outcome}");
}

#[test]
fn c21_twin_a_slow_sender_is_no_error() {
    let received = four_nodes().run(|rank| {
        let mut world = world(rank);
        if rank.index() == 0 {
            rank.backend().host().sleep(TIMEOUT * 2 / 3);
        }
        call(rank, &mut world, 1, None).unwrap()
    });
    assert_eq!(received, [1u32.to_le_bytes(); 4]);
}

#[rstest]
#[case::count(1024, Some(DataType::I32), "count", ["1024 elements", "1022 elements"])]
#[case::element_type(1022, Some(DataType::F32), "type", ["float", "int32"])]
#[case::operation(1022, None, "operation", ["broadcast", "all_reduce"])]
fn c22_ranks_that_disagree_all_learn_how(
    #[case] count: usize,
    #[case] data_type: Option<DataType>,
    #[case] differing: &str,
    #[case] odd_and_usual: [&str; 2],
    #[values(0, 3)] odd: usize,
) {
    four_nodes().explore(0..3, |rank| {
        let (count, data_type) =
            if rank.index() == odd { (count, data_type) } else { (1022, Some(DataType::I32)) };
        let error = call(rank, &mut world(rank), count, data_type).unwrap_err();
        let Cause::Fault(Blame::Mismatch { sequence, field, ranks, values }) = error.cause() else {
            panic!("{error}");
        };
        assert_eq!((*sequence, field.as_str()), (1, differing));
        assert!(ranks.contains(&odd));
        assert_eq!(*values, ranks.map(|it| odd_and_usual[usize::from(it != odd)]));
    });
}

#[test]
fn c22_twin_the_same_call_far_apart_in_time_is_right() {
    let sums = four_nodes().run(|rank| {
        let mut world = world(rank);
        rank.backend().host().sleep(Duration::from_secs(5) * rank.index() as u32);
        call(rank, &mut world, 1022, Some(DataType::I32)).unwrap()
    });
    assert!(sums.iter().all(|sum| *sum == 10u32.to_le_bytes().repeat(1022)));
}
