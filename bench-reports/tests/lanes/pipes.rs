//! The TCP lane's further connections, on the simulator.

use std::time::Duration;

use gdrkit::channel::{Channel, Config, Endpoint, Error, Lane};
use gdrkit::memory::{Buffer, MemoryKind};
use gdrkit::{Pattern, prelude::*};
use gdrkit_sim::{Cluster, Fault, Rank, Sim, SimBackend, When};
use rstest::rstest;

/// Long and short ones take turns, so that both kinds of connection carry bytes at once.
const LENGTHS: [u64; 5] = [(9 << 20) + 1, 100, 1 << 20, 70_000, (3 << 20) - 7];

fn sim() -> Sim {
    Sim::new(Cluster::preset("h100-ndr").nodes(2).gpus_per_node(1))
}

fn open(rank: &Rank, connections: u8) -> (Endpoint<SimBackend>, Channel<SimBackend>) {
    let config = Config::for_gpu(0).interface("eth0").lane(Lane::Tcp);
    let config = config.tcp_connections(connections);
    let endpoint = Endpoint::new(rank.backend(), config.timeout(Duration::from_secs(2))).unwrap();
    let channel = endpoint.channel(&rank.all_gather(endpoint.address())[1 - rank.index()]);
    (endpoint, channel)
}

/// Sends and receives each length at once. Whatever the result, each buffer can be used at once.
fn exchange(
    rank: &Rank,
    channel: &Channel<SimBackend>,
    memory: MemoryKind,
    round: u64,
    meanwhile: impl FnOnce(),
) -> Result<(), Error> {
    let pattern = |len, sender: usize| Pattern::seeded(2 * (len + round) + sender as u64);
    let buffer = |len| {
        let mut buffer = Buffer::new(rank.backend(), memory, len).unwrap();
        buffer.fill(&pattern(len, rank.index())).unwrap();
        buffer
    };
    let buffers = LENGTHS.map(|len| (buffer(len), buffer(len)));
    let transfers = buffers.map(|(ours, theirs)| {
        let received = (1 - rank.index(), channel.recv(theirs, None));
        [(rank.index(), channel.send(ours, None)), received]
    });
    meanwhile();
    let mut result = Ok(());
    for (sender, transfer) in transfers.into_iter().flatten() {
        let mut buffer = match transfer.wait() {
            Ok(buffer) => {
                assert_eq!(buffer.compare(&pattern(buffer.len(), sender), 1).unwrap(), 0);
                buffer
            }
            Err(failed) => {
                result = result.and(Err(failed.error.clone()));
                failed.into_buffer()
            }
        };
        buffer.fill(&Pattern::byte(0)).unwrap();
    }
    result
}

#[rstest]
fn long_transfers_use_the_connections_that_both_ends_allow(
    #[values([4, 4], [1, 3], [3, 2], [0, 4], [4, 0])] connections: [u8; 2],
    #[values(MemoryKind::Host, MemoryKind::Gpu(0))] memory: MemoryKind,
) {
    sim().explore(0..2, |rank| {
        let (endpoint, channel) = open(rank, connections[rank.index()]);
        (0..2).for_each(|round| exchange(rank, &channel, memory, round, || ()).unwrap());
        let piped = endpoint.counters().bytes_piped;
        match connections.contains(&0) {
            true => assert_eq!(piped, 0),
            false => assert!(piped > LENGTHS[0], "{piped}"),
        }
    });
}

#[rstest]
fn closing_takes_the_buffers_back_from_the_threads(
    #[values(MemoryKind::Host, MemoryKind::Gpu(0))] memory: MemoryKind,
) {
    sim().explore(0..4, |rank| {
        let (endpoint, channel) = open(rank, 4);
        exchange(rank, &channel, memory, 0, || ()).unwrap();
        let piped = endpoint.counters().bytes_piped;
        let close_in_mid_transfer = || {
            while rank.index() == 0 && endpoint.counters().bytes_piped == piped {
                endpoint.progress();
                endpoint.idle(rank.backend().host().now() + Duration::from_micros(50));
            }
            (rank.index() == 0).then(|| channel.close());
        };
        match exchange(rank, &channel, memory, 1, close_in_mid_transfer) {
            Err(Error::Closed) if rank.index() == 0 => {}
            Err(Error::PeerClosed { .. }) if rank.index() == 1 => {}
            other => panic!("{other:?}"),
        }
    });
}

#[rstest]
#[case::death(Fault::Kill { rank: 1 })]
#[case::silence(Fault::Partition { a: 0, b: 1 })]
fn a_lost_peer_gives_an_error(#[case] fault: Fault) {
    let sim = sim().fault(fault, When::call(1, "send", 150));
    sim.explore(0..4, |rank| {
        let (endpoint, channel) = open(rank, 4);
        let mut rounds =
            (0..100).map(|round| exchange(rank, &channel, MemoryKind::Host, round, || ()));
        let error = rounds.find_map(Result::err).expect("the fault has struck");
        assert!(matches!(error, Error::PeerLost { .. } | Error::TimedOut), "{error}");
        assert!(endpoint.counters().bytes_piped > 0);
    });
}
