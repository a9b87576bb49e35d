//! Channels to other ranks, opened on first use. Nobody keeps a directory: two ranks that need each
//! other send each other their addresses.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::Backend;
use crate::channel::{Channel, LaneChoice};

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

/// By the job's ranks.
pub struct Peers<B: Backend> {
    /// `None` while the peer's address is awaited.
    channels: BTreeMap<usize, Option<Channel<B>>>,
    /// Those who have yet to be sent this rank's address.
    unintroduced: Vec<usize>,
}

impl<B: Backend> Peers<B> {
    pub fn new() -> Self {
        Self {
            channels: BTreeMap::new(),
            unintroduced: Vec::new(),
        }
    }

    pub fn channel(&self, rank: usize) -> Option<&Channel<B>> {
        self.channels.get(&rank)?.as_ref()
    }

    /// The peer's channel, if its address has come. The first call asks for that.
    pub fn need(&mut self, rank: usize) -> &mut Option<Channel<B>> {
        self.channels.entry(rank).or_insert_with(|| {
            self.unintroduced.push(rank);
            None
        })
    }

    pub fn take_unintroduced(&mut self) -> Vec<usize> {
        std::mem::take(&mut self.unintroduced)
    }

    pub fn close_all(&self) {
        self.channels.values().flatten().for_each(Channel::close);
    }

    pub fn lanes(&self) -> Vec<(usize, LaneChoice)> {
        let open = self
            .channels
            .iter()
            .filter_map(|(rank, it)| Some((*rank, it.as_ref()?)));
        open.flat_map(|(rank, it)| it.lanes().into_iter().map(move |lane| (rank, lane)))
            .collect()
    }
}
