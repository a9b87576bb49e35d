//! Collectives on host memory.

use gdrkit::channel::Lane;
use gdrkit::collective::{Algorithm, Communicator, Config, Op};
use gdrkit::job::{Job, Settings};
use gdrkit::memory::{Buffer, MemoryKind};
use gdrkit::{Backend, DataType};
use gdrkit_hw::Hardware;
use rstest::rstest;
use strum::VariantArray;

use crate::on_threads;

fn world(backend: &Hardware, settings: &Settings, lane: Lane) -> Communicator<Hardware> {
    let job = Job::join(backend.host(), settings).unwrap();
    let mut config = Config::for_host().lane(lane);
    config.tcp_threads = Some(2);
    Communicator::new(backend, &job, config).unwrap()
}

#[rstest]
fn each_algorithm_sums_among_three_ranks(#[values(Lane::Tcp, Lane::SameProcess)] lane: Lane) {
    let multiples =
        |factor: u32| Vec::from_iter((0..300_001).flat_map(|it| (it * factor).to_le_bytes()));
    let expected = multiples(6);
    on_threads(0..3, 3, |settings| {
        let backend = Hardware::new();
        let mut world = world(&backend, &settings, lane);
        let own = multiples(world.rank() as u32 + 1);
        for &algorithm in Algorithm::VARIANTS {
            world.set_algorithm(algorithm);
            let mut data = Buffer::from_slice(&backend, MemoryKind::Host, &own).unwrap();
            world.all_reduce(&mut data, DataType::U32, Op::Sum, None).unwrap();
            assert!(data.to_vec().unwrap() == expected, "{algorithm}");
        }
        assert!(world.lanes().iter().all(|(_, choice)| choice.lane == lane));
    });
}

#[test]
fn ranks_that_disagree_all_get_both_sides() {
    let errors = on_threads(0..3, 3, |settings| {
        let backend = Hardware::new();
        let mut world = world(&backend, &settings, Lane::Tcp);
        let count = if world.rank() == 1 { 1024 } else { 1022 };
        let mut data = Buffer::from_slice(&backend, MemoryKind::Host, &vec![0; count]).unwrap();
        world.all_reduce(&mut data, DataType::U8, Op::Sum, None).unwrap_err().to_string()
    });
    for error in errors {
        assert!(
            error.contains("rank 1 has 1024 elements") && error.contains("has 1022 elements"),
            "{error}"
        );
    }
}
