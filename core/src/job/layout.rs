//! Which ranks share a node.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// One rank's place among the nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Place {
    /// Nodes are numbered in the order of their lowest ranks.
    pub node: usize,
    /// How many lower ranks are on the node.
    pub local_rank: usize,
    pub local_ranks: usize,
}

/// All that a rank learns of the others' places. Its size does not grow with the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Layout {
    pub ranks: usize,
    pub nodes: usize,
    /// `None` if nodes hold unequal numbers of ranks, or in no simple order.
    pub grid: Option<Grid>,
}

/// Nodes with equally many ranks, dealt in blocks or in turns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Grid {
    pub nodes: usize,
    pub per_node: usize,
    pub in_turns: bool,
}

impl Grid {
    pub fn rank(self, node: usize, local_rank: usize) -> usize {
        match self.in_turns {
            true => local_rank * self.nodes + node,
            false => node * self.per_node + local_rank,
        }
    }

    /// The node and local rank of a rank.
    pub fn locate(self, rank: usize) -> (usize, usize) {
        match self.in_turns {
            true => (rank % self.nodes, rank / self.nodes),
            false => (rank / self.per_node, rank % self.per_node),
        }
    }
}

impl Layout {
    /// The layout and every rank's place, from whatever tells each rank's node from the others.
    pub fn of<K: Ord>(node_names: impl IntoIterator<Item = K>) -> (Self, Vec<Place>) {
        let mut numbers = BTreeMap::new();
        let mut sizes: Vec<usize> = Vec::new();
        let mut places = Vec::new();
        for name in node_names {
            let node = *numbers.entry(name).or_insert(sizes.len());
            sizes.resize(numbers.len(), 0);
            places.push((node, sizes[node]));
            sizes[node] += 1;
        }
        let (ranks, nodes) = (places.len(), sizes.len());
        let per_node = ranks / nodes.max(1);
        let grids = [false, true].map(|in_turns| Grid { nodes, per_node, in_turns });
        let grid = grids.into_iter().find(|grid| {
            let fits = |(rank, &(node, local)): (usize, &_)| grid.rank(node, local) == rank;
            sizes.iter().all(|&size| size == per_node) && places.iter().enumerate().all(fits)
        });
        let place = |(node, local_rank)| Place { node, local_rank, local_ranks: sizes[node] };
        let places = places.into_iter().map(place).collect();
        (Self { ranks, nodes, grid }, places)
    }
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;

    #[rstest]
    #[case("ABAAB", &[0, 0, 1, 2, 1], None)]
    #[case("BBBAAA", &[0, 1, 2, 0, 1, 2], Some(false))]
    #[case("ABCABC", &[0, 0, 0, 1, 1, 1], Some(true))]
    #[case("ABBA", &[0, 0, 1, 1], None)]
    fn local_ranks_count_the_lower_ranks_of_a_node(
        #[case] nodes: &str,
        #[case] local_ranks: &[usize],
        #[case] in_turns: Option<bool>,
    ) {
        let (layout, places) = Layout::of(nodes.chars());
        let found: Vec<usize> = places.iter().map(|place| place.local_rank).collect();
        assert_eq!(found, local_ranks);
        assert_eq!(layout.grid.map(|grid| grid.in_turns), in_turns);
    }
}
