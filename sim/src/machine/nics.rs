//! A node's NICs: what they say of themselves, their addresses, and who can reach whom (V6).

use std::net::{Ipv4Addr, Ipv6Addr};

use gdrkit::backend::Errno;
use gdrkit::backend::verbs::{
    self, DeviceInfo, Gid, GidEntry, GidKind, LinkLayer, PeerAddress, PortInfo, PortState,
};

use super::{Defect, Machine};
use crate::cluster::{Family, Part};
use crate::nic::Limits;

/// 172.16.0.0, so that these addresses are apart from the nodes' TCP ones.
const FIRST_IPV4: u32 = 0xac10_0000;
const LINK_LOCAL: u128 = 0xfe80 << 112;

impl Machine {
    /// What a device can do.
    pub fn limits(&self, device: usize) -> Limits {
        let nic = self.cluster.nic();
        Limits {
            family: match nic.family {
                Family::Mlx5 => verbs::Family::Mlx5,
                Family::Rxe => verbs::Family::Rxe,
            },
            ports: self.ports_of(device).count() as u8,
            max_message_bytes: nic.max_message_bytes,
            max_inline_bytes: nic.max_inline_bytes,
        }
    }

    /// What a device says of itself.
    pub fn device_info(&self, node: usize, device: usize) -> DeviceInfo {
        let Limits { family, ports, .. } = self.limits(device);
        let first = self.ports_of(device).next().unwrap_or_default();
        DeviceInfo {
            name: self.device_names[device].clone(),
            family,
            firmware: "simulated".to_owned(),
            guid: self.serial(node, first).into(),
            ports,
            max_queue_depth: Limits::QUEUE_DEPTH,
            max_sges: Limits::SGES,
            max_cq_entries: Limits::CQ_ENTRIES,
            max_srq_depth: Limits::QUEUE_DEPTH - 1,
            max_rd_atomic: Limits::RD_ATOMIC,
            atomics: true,
        }
    }

    /// The NIC of the topology that is a device's port, which counts from 1.
    pub fn nic_of(&self, device: usize, port: u8) -> Result<usize, Errno> {
        let index = port.checked_sub(1).ok_or(Errno::EINVAL)?;
        self.ports_of(device).nth(index.into()).ok_or(Errno::EINVAL)
    }

    /// A port's number in the cluster, from 1, which its addresses hold.
    fn serial(&self, node: usize, nic: usize) -> u32 {
        (1 + node * self.cluster.topology().nics().len() + nic) as u32
    }

    /// What a port says of itself.
    pub fn port_info(&self, node: usize, nic: usize, is_down: bool) -> PortInfo {
        let (link_layer, serial) = (self.link_layer(node, nic), self.serial(node, nic));
        let lid = u16::try_from(serial)
            .ok()
            .filter(|&lid| lid < 0xc000 && link_layer == LinkLayer::InfiniBand);
        let share = self.cluster.share_left(node, |part| part == Part::Nic(nic));
        PortInfo {
            state: if is_down { PortState::Down } else { PortState::Active },
            link_layer,
            lid: lid.unwrap_or(0),
            mtu_bytes: self.mtu_bytes(node),
            max_message_bytes: self.cluster.nic().max_message_bytes,
            rate_mbps: (self.cluster.nic_gbit_per_s(nic) * share * 1e3) as u32,
            route_required: lid.is_none(),
        }
    }

    /// A port's GID table.
    pub fn gids(&self, node: usize, nic: usize) -> Vec<GidEntry> {
        let serial = self.serial(node, nic);
        let (local, routable) = (
            Ipv6Addr::from(LINK_LOCAL | u128::from(serial)),
            Ipv4Addr::from(FIRST_IPV4 + serial).to_ipv6_mapped(),
        );
        let table: &[_] = match (self.link_layer(node, nic), self.cluster.nic().family) {
            (LinkLayer::InfiniBand, _) => &[(local, GidKind::InfiniBand)],
            (LinkLayer::Ethernet, Family::Rxe) => {
                &[(local, GidKind::RoceV2), (routable, GidKind::RoceV2)]
            }
            (LinkLayer::Ethernet, Family::Mlx5) => &[
                (local, GidKind::RoceV1),
                (local, GidKind::RoceV2),
                (routable, GidKind::RoceV1),
                (routable, GidKind::RoceV2),
            ],
        };
        table
            .iter()
            .zip(0..)
            .map(|(&(ip, kind), index)| GidEntry { index, gid: Gid(ip.octets()), kind })
            .collect()
    }

    /// The node and NIC that an address leads to. `None` is an address that resolves and that nobody
    /// answers, which shows only when requests time out.
    pub fn resolve_peer(
        &self,
        node: usize,
        nic: usize,
        peer: &PeerAddress,
    ) -> Result<Option<(usize, usize)>, Errno> {
        let (own, nics) = (self.port_info(node, nic, false), self.cluster.topology().nics().len());
        let source = match peer.route {
            Some(route) => self.gids(node, nic).get(usize::from(route.source_gid_index)).copied(),
            None if own.route_required => return Err(Errno::EINVAL),
            None => None,
        };
        let serial = match peer.route.map(|route| route.gid.ip()) {
            Some(_) if source.is_none() => return Err(Errno::EINVAL),
            Some(ip) if own.route_required => ip
                .to_ipv4_mapped()
                .map_or(u128::from(ip) as u32, |ip| u32::from(ip).wrapping_sub(FIRST_IPV4)),
            _ => peer.lid.into(),
        };
        let far = (serial as usize).checked_sub(1).map(|index| (index / nics, index % nics));
        let far = far.filter(|&(far_node, far_nic)| {
            far_node < self.cluster.node_count()
                && self.link_layer(far_node, far_nic) == own.link_layer
        });
        if let (LinkLayer::Ethernet, Some(source), Some(route)) =
            (own.link_layer, source, peer.route)
        {
            let (far_node, _) = far.ok_or(Errno::ETIMEDOUT)?;
            let is_routed = far_node != node && self.has(Defect::RoutedEthernet);
            let is_ipv4 = [source.gid, route.gid].map(|gid| gid.ip().to_ipv4_mapped().is_some());
            if is_ipv4[0] != is_ipv4[1] {
                return Err(Errno::EINVAL);
            } else if is_routed && !is_ipv4[0] {
                return Err(Errno::ETIMEDOUT);
            } else if is_routed && source.kind == GidKind::RoceV1 {
                return Ok(None);
            }
        }
        Ok(far)
    }
}
