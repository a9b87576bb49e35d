//! Choosing a GID by what it can reach, since index 0 is often link-local (V6).

use std::cmp::Reverse;
use std::fmt;

use crate::backend::verbs::{GidEntry, GidKind};

/// How far packets from a GID get. Further is greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
pub enum GidReach {
    /// RoCE v1 frames stay in their Ethernet segment.
    #[strum(to_string = "not routable")]
    Segment,
    /// RoCE v2 with an address that no router forwards.
    #[strum(to_string = "link-local")]
    LinkLocal,
    /// RoCE v2 with a global IPv6 address.
    #[strum(to_string = "routable")]
    Ipv6,
    /// RoCE v2 with an IPv4 address, which is what most fabrics route.
    #[strum(to_string = "routable")]
    Ipv4,
    /// InfiniBand, where the subnet manager sets the routes.
    #[strum(to_string = "routable")]
    Subnet,
}

impl GidReach {
    /// The reach of one entry.
    pub fn of(entry: &GidEntry) -> Self {
        let ip = entry.gid.ip();
        match (entry.kind, ip.to_ipv4_mapped()) {
            (GidKind::InfiniBand, _) => Self::Subnet,
            (GidKind::RoceV1, _) => Self::Segment,
            (GidKind::RoceV2, Some(ipv4)) if ipv4.is_link_local() => Self::LinkLocal,
            (GidKind::RoceV2, Some(_)) => Self::Ipv4,
            (GidKind::RoceV2, None) if ip.is_unicast_link_local() => Self::LinkLocal,
            (GidKind::RoceV2, None) => Self::Ipv6,
        }
    }

    /// Whether a router forwards its packets.
    pub fn is_routable(self) -> bool {
        self > Self::LinkLocal
    }
}

/// The entry that reaches furthest, and of those the first.
pub fn best_gid(entries: &[GidEntry]) -> Option<GidEntry> {
    let rank = |entry: &&GidEntry| (GidReach::of(entry), Reverse(entry.index));
    entries.iter().max_by_key(rank).copied()
}

/// A port's GID table, which displays each entry's type, address and reach.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GidTable(pub Vec<GidEntry>);

impl GidTable {
    /// The entry at `index`, or without one the [`best_gid`].
    pub fn choose(&self, index: Option<u8>) -> Option<GidEntry> {
        match index {
            Some(index) => self.0.iter().find(|entry| entry.index == index).copied(),
            None => best_gid(&self.0),
        }
    }
}

impl fmt::Display for GidTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return f.write_str("no entries");
        }
        for (place, entry) in self.0.iter().enumerate() {
            let separator = if place == 0 { "" } else { "; " };
            let GidEntry { index, gid, kind } = entry;
            let reach = GidReach::of(entry);
            write!(f, "{separator}{index}: {kind} {gid} ({reach})")?;
        }
        Ok(())
    }
}
