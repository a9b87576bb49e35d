//! Channels to other ranks, opened on first use. Nobody keeps a directory: two ranks that need each
//! other send each other their addresses.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::Backend;
use crate::channel::{Address, Channel, Endpoint, LaneChoice};

/// The job's rank of each rank of a communicator.
#[derive(Clone)]
pub enum Members {
    All,
    Listed(Arc<[usize]>),
}

impl Members {
    pub fn in_job(&self, rank: usize) -> usize {
        match self {
            Self::All => rank,
            Self::Listed(ranks) => ranks[rank],
        }
    }
}

/// The channel to one rank, and those of the porters to that rank's.
pub struct Peer<B: Backend> {
    pub channel: Channel<B>,
    porters: Vec<(Address, Option<Channel<B>>)>,
}

impl<B: Backend> Peer<B> {
    pub fn new(channel: Channel<B>, porters: Vec<Address>) -> Self {
        let porters = porters.into_iter().map(|it| (it, None)).collect();
        Self { channel, porters }
    }

    /// The channel of the porter with this number and endpoint.
    pub fn channel_of(&mut self, porter: usize, endpoint: &Endpoint<B>) -> Channel<B> {
        let (address, channel) = &mut self.porters[porter];
        channel.get_or_insert_with(|| endpoint.channel(address)).clone()
    }

    fn channels(&self) -> impl Iterator<Item = &Channel<B>> {
        let of_porters = self.porters.iter().filter_map(|(_, it)| it.as_ref());
        [&self.channel].into_iter().chain(of_porters)
    }
}

/// By the job's ranks.
pub struct Peers<B: Backend> {
    /// `None` while the peer's address is awaited.
    known: BTreeMap<usize, Option<Peer<B>>>,
    /// Those who have yet to be sent this rank's address.
    unintroduced: Vec<usize>,
}

impl<B: Backend> Peers<B> {
    pub fn new() -> Self {
        Self { known: BTreeMap::new(), unintroduced: Vec::new() }
    }

    /// The peer, if its address has come. The first call asks for that.
    pub fn need(&mut self, rank: usize) -> &mut Option<Peer<B>> {
        self.known.entry(rank).or_insert_with(|| {
            self.unintroduced.push(rank);
            None
        })
    }

    pub fn take_unintroduced(&mut self) -> Vec<usize> {
        std::mem::take(&mut self.unintroduced)
    }

    fn channels(&self) -> impl Iterator<Item = (usize, &Channel<B>)> {
        let peers = self.known.iter().filter_map(|(rank, it)| Some((*rank, it.as_ref()?)));
        peers.flat_map(|(rank, peer)| peer.channels().map(move |it| (rank, it)))
    }

    pub fn close_all(&self) {
        self.channels().for_each(|(_, channel)| channel.close());
    }

    pub fn lanes(&self) -> Vec<(usize, LaneChoice)> {
        let mut lanes = Vec::new();
        for (rank, channel) in self.channels() {
            for lane in channel.lanes().into_iter().map(|lane| (rank, lane)) {
                if !lanes.contains(&lane) {
                    lanes.push(lane);
                }
            }
        }
        lanes
    }
}
