//! A job for diagnosing a cluster, which goes on without the ranks that are absent or lost.

use std::net::IpAddr;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::link::Link;
use super::rendezvous::{Call, Reception, Start, attend};
use super::settings::Plan;
use super::{Failure, JobError, Launcher, Settings, grace};
use crate::{Host, HostExt};

/// The ranks that came, each connected to rank 0 alone, so that no other's loss matters.
///
/// It starts like a [`Job`](super::Job). A rank that is absent, closes its connection or is silent
/// for the timeout stays absent. Rank 0 holds one socket for each rank.
pub struct Survey<H: Host> {
    host: H,
    plan: Plan,
    start: Start,
    address: IpAddr,
    /// On rank 0, one for each rank; elsewhere, the one to rank 0.
    links: Vec<Option<Link<H>>>,
}

impl<H: Host> Survey<H> {
    /// Meets the other ranks, and returns once all have come or the timeout is nearly over.
    ///
    /// # Errors
    /// If the settings are incomplete or conflict, or rank 0 is absent.
    pub fn join(host: &H, settings: &Settings) -> Result<Self, JobError> {
        let plan = Plan::new(host, settings)?;
        let (start, address, links) = if plan.rank == 0 {
            let reception = Reception::open(host, &plan)?;
            let address = reception.address.ip();
            let (present, start) = reception.receive(host, &plan)?.into_present(host);
            let mut links: Vec<_> = (0..plan.ranks).map(|_| None).collect();
            for (index, (rank, contact)) in (1..).zip(present) {
                let own = start
                    .as_ref()
                    .map(|start| Start { places: vec![start.places[index]], ..*start });
                let (below, start) = (Vec::new(), own.map_err(Failure::clone));
                links[rank] = contact.dial(host, &Call { below, start }).ok();
            }
            flush(host, &mut links, grace(plan.timeout));
            (start?, address, links)
        } else {
            let meeting = attend(host, &plan, 0)?;
            (meeting.call.start?, meeting.address, vec![meeting.parent])
        };
        Ok(Self { host: host.share(), plan, start, address, links })
    }

    /// This process's rank, from 0.
    pub fn rank(&self) -> usize {
        self.plan.rank
    }

    /// How many ranks there should be.
    pub fn ranks(&self) -> usize {
        self.plan.ranks
    }

    /// How many lower ranks that came are on this node.
    pub fn local_rank(&self) -> usize {
        self.start.places[0].local_rank
    }

    /// This node's number among those that came.
    pub fn node(&self) -> usize {
        self.start.places[0].node
    }

    /// Who gave this process its rank.
    pub fn launcher(&self) -> Launcher {
        self.plan.launcher
    }

    /// The address at which the other ranks reach this one.
    pub fn address(&self) -> IpAddr {
        self.address
    }

    /// On rank 0, every rank's value in order, with `None` for those that are absent.
    ///
    /// # Errors
    /// If a value cannot be encoded.
    pub fn gather<T: Serialize + DeserializeOwned>(
        &mut self,
        value: &T,
    ) -> Result<Option<Vec<Option<T>>>, JobError> {
        let own = self.send(value, self.rank() != 0)?;
        if self.rank() != 0 {
            return Ok(None);
        }
        let mut values: Vec<Option<T>> = self.links.iter().map(|_| None).collect();
        values[0] = Some(postcard::from_bytes(&own)?);
        // Waiting for one rank at a time reads each socket once or twice, not once for each wake.
        let deadline = self.host.now() + self.plan.timeout;
        for (slot, value) in self.links.iter_mut().zip(&mut values).skip(1) {
            let Some(link) = slot else { continue };
            let frame = self.host.poll_until(deadline, || link.receive(&self.host).transpose());
            *value =
                frame.and_then(Result::ok).and_then(|((), body)| postcard::from_bytes(&body).ok());
            slot.take_if(|_| value.is_none());
        }
        Ok(Some(values))
    }

    /// Rank 0's value, on every rank that is present.
    ///
    /// # Errors
    /// If rank 0 is lost, or has given this rank up.
    pub fn broadcast<T: Serialize + DeserializeOwned>(&mut self, value: &T) -> Result<T, JobError> {
        let own = self.send(value, self.rank() == 0)?;
        if self.rank() == 0 {
            return Ok(postcard::from_bytes(&own)?);
        }
        // Rank 0 may be a whole timeout behind, and then wait as long again for a silent rank.
        let deadline = self.host.now() + self.plan.timeout.saturating_mul(3);
        let frame = self.links[0].as_mut().and_then(|link| {
            self.host.poll_until(deadline, || link.receive::<()>(&self.host).transpose())
        });
        let frame = frame.ok_or(Failure::Stalled { rank: 0 })?;
        let ((), body) = frame.map_err(|broken| Failure::Dead {
            rank: 0,
            witness: self.rank(),
            cause: broken.to_string(),
        })?;
        Ok(postcard::from_bytes(&body)?)
    }

    /// Returns once every rank that is present has called it.
    ///
    /// # Errors
    /// As for [`broadcast`](Self::broadcast).
    pub fn barrier(&mut self) -> Result<(), JobError> {
        self.gather(&())?;
        self.broadcast(&())
    }

    /// Encodes a value and, if `speaking`, sends it on every link.
    fn send(&mut self, value: &impl Serialize, speaking: bool) -> Result<Vec<u8>, JobError> {
        let bytes = postcard::to_stdvec(value)?;
        if speaking {
            for link in self.links.iter_mut().flatten() {
                link.send(&self.host, &(), &bytes);
            }
            flush(&self.host, &mut self.links, self.plan.timeout);
        }
        Ok(bytes)
    }
}

/// Sends all that is queued, and gives up the links that do not take it in time.
fn flush<H: Host>(host: &H, links: &mut [Option<Link<H>>], within: Duration) {
    host.poll_until(host.now() + within, || {
        let waiting = links.iter_mut().flatten().map(|link| !link.flush(host));
        (waiting.filter(|&waiting| waiting).count() == 0).then_some(())
    });
    for slot in links {
        slot.take_if(|link| !link.flush(host));
    }
}
