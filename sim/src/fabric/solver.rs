//! Max-min fair shares, by progressive filling, for the flows that a change can reach.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::sharing::{Flow, LinkId, LinkState, RouteState, Slot};

/// A flow's fair rate, and the link that sets it.
pub(super) struct Share {
    pub slot: Slot,
    pub rate: u64,
    pub limiter: LinkId,
}

/// What is left of a link while shares are handed out.
#[derive(Clone, Copy, Default)]
struct Rest {
    /// The round that this belongs to. A link of an earlier round is not being solved.
    round: u64,
    capacity: u64,
    flows: u64,
}

impl Rest {
    fn share(&self) -> u64 {
        self.capacity / self.flows
    }
}

/// Scratch space, kept so that a solve allocates nothing.
#[derive(Default)]
pub(super) struct Solver {
    round: u64,
    rests: Vec<Rest>,
    /// For each flow, the round in which it still waits for its share.
    waiting: Vec<u64>,
    reached: Vec<LinkId>,
    tightest: BinaryHeap<Reverse<(u64, LinkId)>>,
    shares: Vec<Share>,
}

impl Solver {
    /// The shares of the flows on `changed`, and of all that contended links tie to them.
    pub(super) fn solve(
        &mut self,
        changed: &[LinkId],
        links: &[LinkState],
        routes: &[RouteState],
        flows: &[Flow],
    ) -> &[Share] {
        self.round += 1;
        self.rests.resize(links.len(), Rest::default());
        self.waiting.resize(flows.len(), 0);
        let route_of = |slot: Slot| &routes[flows[slot as usize].route.0 as usize];

        self.reached.clear();
        changed.iter().for_each(|&link| self.reach(link, links));
        let (mut next, mut flow_count) = (0, 0);
        while let Some(&link) = self.reached.get(next) {
            next += 1;
            for &slot in &links[link as usize].flows {
                if std::mem::replace(&mut self.waiting[slot as usize], self.round) == self.round {
                    continue;
                }
                flow_count += 1;
                let route = route_of(slot);
                // Where its narrowest link is not contended, a flow is alone on it.
                for &crossed in &route.links {
                    if crossed == route.narrowest || links[crossed as usize].is_contended() {
                        self.reach(crossed, links);
                    }
                }
            }
        }

        self.shares.clear();
        self.tightest.clear();
        let first_shares = self.reached.iter().map(|&at| (self.rests[at as usize].share(), at));
        self.tightest.extend(first_shares.map(Reverse));
        while self.shares.len() < flow_count {
            let (limiter, rate) = self.pop_tightest();
            for &slot in &links[limiter as usize].flows {
                if std::mem::take(&mut self.waiting[slot as usize]) != self.round {
                    continue;
                }
                self.shares.push(Share { slot, rate: rate.max(1), limiter });
                for &crossed in &route_of(slot).links {
                    let rest = &mut self.rests[crossed as usize];
                    if rest.round == self.round {
                        rest.capacity -= rate;
                        rest.flows -= 1;
                    }
                }
            }
        }
        &self.shares
    }

    fn reach(&mut self, id: LinkId, links: &[LinkState]) {
        let (rest, link) = (&mut self.rests[id as usize], &links[id as usize]);
        if rest.round != self.round && !link.flows.is_empty() {
            *rest =
                Rest { round: self.round, capacity: link.capacity, flows: link.flows.len() as u64 };
            self.reached.push(id);
        }
    }

    /// The link that offers its waiting flows the least. Offers only grow as others are served,
    /// so an entry that is out of date is put back rather than kept current.
    fn pop_tightest(&mut self) -> (LinkId, u64) {
        loop {
            let Reverse((offer, link)) = self.tightest.pop().expect("a waiting flow has a link");
            let rest = &self.rests[link as usize];
            if rest.flows > 0 {
                if rest.share() == offer {
                    return (link, offer);
                }
                self.tightest.push(Reverse((rest.share(), link)));
            }
        }
    }
}
