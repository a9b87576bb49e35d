//! How the ranks meet.
//!
//! Each rank visits rank 0 once: it shows the version and the token, leaves an address and a random
//! ticket, and hangs up. When all have come, rank 0 calls its children in the [`tree`], who call
//! theirs. A call carries the records of the child's subtree and no others, so the whole start
//! takes O(N) messages and O(N log N) bytes, and no process holds more than a few sockets.

mod member;
mod root;

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub(super) use member::attend;
pub(super) use root::Reception;

use super::layout::{Layout, Place};
use super::link::{Broken, Link};
use super::settings::Plan;
use super::{Failure, JobError, grace, tree};
use crate::digest::digest;
use crate::{Host, HostExt};

const VERSION: u32 = 1;
const MAGIC: [u8; 8] = *b"gdrkitjb";
const FILE_MARK: &str = "gdrkit-rendezvous";

pub(super) type Secret = [u8; 16];

/// A visitor's first frame, whose body is the token. Its form is the same in every version.
#[derive(Serialize, Deserialize)]
struct Hello {
    magic: [u8; 8],
    version: u32,
}

#[derive(Serialize, Deserialize)]
enum Answer {
    WrongVersion(u32),
    WrongToken,
    /// The visitor's own address, as rank 0 sees it: that of the interface which reaches rank 0.
    Welcome(IpAddr),
    Registered,
    Rejected(Failure),
}

#[derive(Serialize, Deserialize)]
struct Registration {
    rank: usize,
    ranks: usize,
    contact: Contact,
    /// A digest of what tells nodes apart.
    node: u64,
    /// How much longer the visitor will wait.
    patience: Duration,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Contact {
    address: SocketAddr,
    /// What a caller must show.
    ticket: Secret,
}

/// What a parent tells a child.
#[derive(Serialize, Deserialize)]
pub(super) struct Call {
    /// The ranks below the child.
    pub below: Vec<Contact>,
    pub start: Result<Start, Failure>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Start {
    pub secret: Secret,
    pub layout: Layout,
    /// The places of this rank and of those below it.
    pub places: Vec<Place>,
}

/// What a rank takes away from the rendezvous.
pub(super) struct Meeting<H: Host> {
    pub call: Call,
    pub address: IpAddr,
    pub parent: Option<Link<H>>,
}

impl Contact {
    /// Starts to connect, and queues the call.
    pub fn dial<H: Host>(&self, host: &H, call: &Call) -> Result<Link<H>, Broken> {
        let mut link = Link::new(host.connect(self.address)?);
        link.trust();
        link.send(host, &self.ticket, &[]);
        link.send(host, call, &[]);
        Ok(link)
    }
}

impl Call {
    /// Gives each child its share, be it the start or the reason why there is none.
    pub fn pass_on<H: Host>(
        self,
        host: &H,
        plan: &Plan,
    ) -> Result<(Start, Vec<Link<H>>), JobError> {
        let mut links = Vec::new();
        for part in tree::children(0..self.below.len() + 1) {
            let start = self
                .start
                .as_ref()
                .map(|start| Start { places: start.places[part.clone()].to_vec(), ..*start });
            let share = Self {
                below: self.below[part.start..part.end - 1].to_vec(),
                start: start.map_err(Failure::clone),
            };
            match self.below[part.start - 1].dial(host, &share) {
                Ok(link) => links.push(link),
                Err(_) if self.start.is_err() => {}
                Err(broken) => {
                    return Err(JobError::Failed(Failure::Dead {
                        rank: plan.rank + part.start,
                        witness: plan.rank,
                        cause: broken.to_string(),
                    }));
                }
            }
        }
        if self.start.is_err() {
            host.poll_until(host.now() + grace(plan.timeout), || {
                links.retain_mut(|link| !link.flush(host));
                links.is_empty().then_some(())
            });
        }
        Ok((self.start?, links))
    }
}

fn random_secret(host: &impl Host) -> Secret {
    bytemuck::cast([host.random(), host.random()])
}

/// Containers may share a host name, and those of one machine share a boot id.
fn node_digest(host: &impl Host) -> u64 {
    let it = host.identity();
    match host.env("GDRKIT_HOST_ID").filter(|id| !id.is_empty()) {
        Some(id) => digest(&id),
        None => digest(&(it.host_name, it.boot_id, it.shared_memory_mount)),
    }
}

/// Rank 0's address, and a key that only those who can read the file know.
fn parse_file(bytes: &[u8]) -> Option<(SocketAddr, &str)> {
    let mut words = str::from_utf8(bytes).ok()?.split_whitespace();
    words.next().filter(|&mark| mark == FILE_MARK)?;
    Some((words.next()?.parse().ok()?, words.next()?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::host::{Identity, MockHost};

    fn node(host_name: String, shared_memory_mount: u64, id: Option<&'static str>) -> u64 {
        let mut host = MockHost::new();
        host.expect_env().returning(move |_| id.map(str::to_owned));
        host.expect_identity().return_const(Identity {
            host_name,
            shared_memory_mount,
            ..Identity::default()
        });
        node_digest(&host)
    }

    #[test]
    fn nodes_differ_by_the_last_of_1024_bytes_or_by_their_container_unless_they_are_named() {
        let name = |last| "n".repeat(1023) + last;
        assert_eq!(node(name("a"), 1, None), node(name("a"), 1, None));
        assert_ne!(node(name("a"), 1, None), node(name("b"), 1, None));
        assert_ne!(node(name("a"), 1, None), node(name("a"), 2, None));
        assert_eq!(node(name("a"), 1, Some("x")), node(name("b"), 2, Some("x")));
    }
}
