//! Taking a queue pair from reset to ready-to-send.
//!
//! Everything that both ends must agree on is worked out from the two addresses, by the same rule at
//! each end, so one exchange of addresses is the whole handshake.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::settings::is_mtu;
use super::{Cq, Nic, NicError, Qp, Srq};
use crate::backend::Errno;
use crate::backend::verbs::{
    Access, Gid, GidKind, LinkLayer, PeerAddress, QpAttributes, QpConfig, Route,
};
use crate::{Backend, Verbs};

/// Queue pair numbers and packet sequence numbers have 24 bits (V4).
const NUMBER_MASK: u32 = 0xff_ffff;

/// What a peer must know of a port.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortAddress {
    /// The device's name, for messages.
    pub nic: Arc<str>,
    /// The port's number, for messages.
    pub port: u8,
    /// What it is connected to.
    pub link_layer: LinkLayer,
    /// Its InfiniBand address.
    pub lid: u16,
    /// Its global address.
    pub gid: Gid,
    /// The protocol of that address.
    pub gid_kind: GidKind,
    /// Whether packets to and from it need a global routing header (V6).
    pub route_required: bool,
    /// The largest MTU that it will use.
    pub mtu_bytes: u32,
    /// The longest message that it takes (V15).
    pub max_message_bytes: u64,
    /// The most reads and atomics in flight that it serves or starts (V19).
    pub max_rd_atomic: u8,
}

impl PortAddress {
    /// What it speaks: its link layer, and on Ethernet the versions of RoCE and IP.
    pub fn protocol(&self) -> &'static str {
        match (self.link_layer, self.gid_kind, self.gid.ip().to_ipv4_mapped()) {
            (LinkLayer::InfiniBand, ..) => "InfiniBand",
            (_, GidKind::RoceV2, Some(_)) => "Ethernet (RoCE v2, IPv4)",
            (_, GidKind::RoceV2, None) => "Ethernet (RoCE v2, IPv6)",
            _ => "Ethernet (RoCE v1)",
        }
    }

    /// Whether the two speak one protocol, and so can connect.
    pub fn is_like(&self, other: &Self) -> bool {
        self.protocol() == other.protocol()
    }

    fn needs_route_to(&self, peer: &Self) -> bool {
        let other_subnet = self.gid.0[..8] != peer.gid.0[..8];
        self.link_layer == LinkLayer::Ethernet
            || self.route_required
            || peer.route_required
            || other_subnet
    }
}

impl fmt::Display for PortAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{} ({}, ", self.nic, self.port, self.link_layer)?;
        match self.link_layer {
            LinkLayer::InfiniBand => write!(f, "LID {})", self.lid),
            LinkLayer::Ethernet => write!(f, "{} GID {})", self.gid_kind, self.gid),
        }
    }
}

/// What a peer must know of a queue pair. Send it by any means.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QpAddress {
    /// Its port.
    pub port: PortAddress,
    /// Its number.
    pub qp: u32,
    /// The sequence number of the first packet that it sends (V4).
    pub psn: u32,
}

impl QpAddress {
    fn impossible_field(&self) -> Option<&'static str> {
        let fields = [
            ("MTU", is_mtu(self.port.mtu_bytes)),
            ("message limit", self.port.max_message_bytes > 0),
            ("queue pair number", self.qp <= NUMBER_MASK),
            ("sequence number", self.psn <= NUMBER_MASK),
        ];
        let impossible = fields.into_iter().find(|(_, possible)| !possible);
        impossible.map(|(field, _)| field)
    }
}

/// What the two ends of a connection agreed on: of each limit, the smaller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Link {
    /// The path MTU (V5).
    pub mtu_bytes: u32,
    /// The longest message (V15).
    pub max_message_bytes: u64,
    /// The most reads and atomics in flight in each direction (V19).
    pub max_rd_atomic: u8,
}

impl<B: Backend> Nic<B> {
    /// A queue pair in the init state, so it already takes receives (V7). `access` is what its peer
    /// may do through it.
    ///
    /// # Errors
    /// If the device refuses.
    #[track_caller]
    pub fn create_qp(
        &self,
        config: &QpConfig<'_, Cq<B>, Srq<B>>,
        access: Access,
    ) -> Result<Qp<B>, NicError> {
        let qp = self.verbs().create_qp(self.domain(), config);
        let qp = qp.map_err(|error| self.blame_memlock(error, None))?;
        let init = QpAttributes {
            pkey_index: Some(self.settings().pkey_index),
            ..QpAttributes::to_init(self.port(), access & Access::ALL_RIGHTS)
        };
        self.verbs().modify_qp(&qp, &init)?;
        Ok(qp)
    }

    /// What a peer must know of this port.
    pub fn port_address(&self) -> PortAddress {
        let (port, settings) = (self.port_info(), self.settings());
        PortAddress {
            nic: Arc::clone(&self.0.name),
            port: self.port(),
            link_layer: port.link_layer,
            lid: port.lid,
            gid: self.gid().gid,
            gid_kind: self.gid().kind,
            route_required: port.route_required,
            mtu_bytes: port.mtu_bytes.min(settings.max_mtu_bytes),
            max_message_bytes: port.max_message_bytes,
            max_rd_atomic: self.info().max_rd_atomic.min(settings.max_rd_atomic),
        }
    }

    /// What a peer must know of one of this NIC's queue pairs. It is the same at each call.
    pub fn address(&self, qp: &Qp<B>) -> QpAddress {
        let qp = self.verbs().qp_number(qp);
        // The id is random, so late packets for an earlier process's queue pair are out of sequence.
        let psn = (self.id().0 as u32).wrapping_add(qp.wrapping_mul(0x9e37_79b9)) & NUMBER_MASK;
        let port = self.port_address();
        QpAddress { port, qp, psn }
    }

    /// Takes a queue pair from [`create_qp`](Self::create_qp) to ready-to-send. A request posted
    /// before the peer has done the same is repeated only after a whole timeout (V3), so wait for
    /// the peer's word.
    ///
    /// # Errors
    /// If the two ports are unlike, the address is impossible, or the peer cannot be reached.
    #[track_caller]
    pub fn connect(&self, qp: &Qp<B>, peer: &QpAddress) -> Result<Link, NicError> {
        let (local, settings) = (self.address(qp), self.settings());
        let boxed = |address: &QpAddress| Box::new(address.port.clone());
        if let Some(field) = peer.impossible_field() {
            let peer = boxed(peer);
            return Err(NicError::BadPeerAddress { peer, field });
        }
        if !local.port.is_like(&peer.port) {
            let (local, peer) = (boxed(&local), boxed(peer));
            return Err(NicError::UnlikePorts { local, peer });
        }
        let (near, far) = (&local.port, &peer.port);
        let link = Link {
            mtu_bytes: near.mtu_bytes.min(far.mtu_bytes),
            max_message_bytes: near.max_message_bytes.min(far.max_message_bytes),
            max_rd_atomic: near.max_rd_atomic.min(far.max_rd_atomic),
        };
        let path = PeerAddress {
            port: self.port(),
            lid: far.lid,
            service_level: settings.service_level,
            route: near.needs_route_to(far).then_some(Route {
                gid: far.gid,
                source_gid_index: self.gid().index,
                hop_limit: settings.hop_limit,
                traffic_class: settings.traffic_class,
            }),
        };
        let ready_to_receive = QpAttributes {
            recv_psn: Some(peer.psn),
            max_dest_rd_atomic: Some(link.max_rd_atomic),
            min_rnr_timer: Some(settings.min_rnr_timer),
            ..QpAttributes::to_ready_to_receive(path, peer.qp, link.mtu_bytes)
        };
        if let Err(error) = self.verbs().modify_qp(qp, &ready_to_receive) {
            let no_way = [Errno::ETIMEDOUT, Errno::ENETUNREACH, Errno::EHOSTUNREACH];
            if !no_way.into_iter().any(|errno| error.is(errno)) {
                return Err(error.into());
            }
            let (local, peer) = (boxed(&local), boxed(peer));
            return Err(NicError::Unreachable { local, peer, error });
        }
        let ready_to_send = QpAttributes {
            send_psn: Some(local.psn),
            timeout: Some(settings.timeout),
            retry_count: Some(settings.retry_count),
            rnr_retry: Some(settings.rnr_retry),
            max_rd_atomic: Some(link.max_rd_atomic),
            ..QpAttributes::to_ready_to_send()
        };
        self.verbs().modify_qp(qp, &ready_to_send)?;
        Ok(link)
    }
}
