//! Ports: their addresses, their state, and who can reach whom (V6).

use std::net::{Ipv4Addr, Ipv6Addr};

use gdrkit::backend::Errno;
use gdrkit::backend::verbs::{
    AsyncEvent, Gid, GidEntry, GidKind, LinkLayer, PeerAddress, PortInfo, PortState,
};

use super::Network;
use crate::Defect;
use crate::cluster::{Family, Part};
use crate::fabric::Picos;
use crate::nic::Context;
use crate::world::World;

/// 172.16.0.0, so that these addresses are apart from the nodes' TCP ones.
const FIRST_IPV4: u32 = 0xac10_0000;
const LINK_LOCAL: u128 = 0xfe80 << 112;

#[derive(Default)]
pub(crate) struct Port {
    pub(super) node: usize,
    pub(super) nic: usize,
    pub(super) is_down: bool,
    pub(super) has_failed: bool,
    pub(super) has_connected: bool,
    /// When the short packets that it was given have left.
    pub(super) busy_until: Picos,
    pub requests_to_lose: u32,
    pub replies_to_lose: u32,
    pub hold_next_write: Picos,
    times_down: u64,
    pub(super) packets_lost: u64,
}

impl Network {
    pub fn connected_ports(&self) -> Vec<(usize, usize)> {
        self.ports
            .iter()
            .filter(|port| port.has_connected)
            .map(|port| (port.node, port.nic))
            .collect()
    }
}

impl World {
    pub(super) fn port_id(&mut self, node: usize, nic: usize) -> usize {
        let Network {
            port_ids, ports, ..
        } = &mut self.network;
        *port_ids.entry((node, nic)).or_insert_with(|| {
            ports.push(Port {
                node,
                nic,
                is_down: self.cluster.is_nic_dead(node, nic),
                ..Port::default()
            });
            ports.len() - 1
        })
    }

    pub(crate) fn port(&mut self, node: usize, nic: usize) -> &mut Port {
        let id = self.port_id(node, nic);
        &mut self.network.ports[id]
    }

    /// The node and NIC of an open device's port.
    pub(super) fn locate(&self, device: usize, port: u8) -> Result<(usize, usize), Errno> {
        let open = &self.network.devices[device];
        let nic = port
            .checked_sub(1)
            .and_then(|index| self.machine.ports_of(open.device).nth(index.into()));
        Ok((
            self.processes[open.process as usize].node,
            nic.ok_or(Errno::EINVAL)?,
        ))
    }

    /// A port's number in the cluster, from 1, which its addresses hold.
    pub(super) fn serial(&self, node: usize, nic: usize) -> u32 {
        (1 + node * self.cluster.topology().nics().len() + nic) as u32
    }

    pub(super) fn port_info(&mut self, node: usize, nic: usize) -> PortInfo {
        let (link_layer, serial) = (self.machine.link_layer(node, nic), self.serial(node, nic));
        let lid = u16::try_from(serial)
            .ok()
            .filter(|&lid| lid < 0xc000 && link_layer == LinkLayer::InfiniBand);
        let share = self.cluster.share_left(node, |part| part == Part::Nic(nic));
        PortInfo {
            state: if self.port(node, nic).is_down {
                PortState::Down
            } else {
                PortState::Active
            },
            link_layer,
            lid: lid.unwrap_or(0),
            mtu_bytes: self.machine.mtu_bytes(node),
            max_message_bytes: self.cluster.nic().max_message_bytes,
            rate_mbps: (self.cluster.nic_gbit_per_s(nic) * share * 1e3) as u32,
            route_required: lid.is_none(),
        }
    }

    pub(super) fn gids(&self, node: usize, nic: usize) -> Vec<GidEntry> {
        let serial = self.serial(node, nic);
        let (local, routable) = (
            Ipv6Addr::from(LINK_LOCAL | u128::from(serial)),
            Ipv4Addr::from(FIRST_IPV4 + serial).to_ipv6_mapped(),
        );
        let table: &[_] = match (
            self.machine.link_layer(node, nic),
            self.cluster.nic().family,
        ) {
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
            .map(|(&(ip, kind), index)| GidEntry {
                index,
                gid: Gid(ip.octets()),
                kind,
            })
            .collect()
    }

    pub(super) fn port_counters(&mut self, node: usize, nic: usize) -> Vec<(String, u64)> {
        let port = self.port(node, nic);
        vec![
            ("link_downed".to_owned(), port.times_down),
            ("port_xmit_discards".to_owned(), port.packets_lost),
        ]
    }

    /// The port that an address leads to. `None` is an address that resolves and that nobody
    /// answers, which shows only when requests time out.
    pub(super) fn resolve_peer(
        &mut self,
        node: usize,
        nic: usize,
        peer: &PeerAddress,
    ) -> Result<Option<usize>, Errno> {
        let (own, nics) = (
            self.port_info(node, nic),
            self.cluster.topology().nics().len(),
        );
        let source = match peer.route {
            Some(route) => self
                .gids(node, nic)
                .get(usize::from(route.source_gid_index))
                .copied(),
            None if own.route_required => return Err(Errno::EINVAL),
            None => None,
        };
        let serial = match peer.route.map(|route| route.gid.ip()) {
            Some(_) if source.is_none() => return Err(Errno::EINVAL),
            Some(ip) if own.route_required => {
                ip.to_ipv4_mapped().map_or(u128::from(ip) as u32, |ip| {
                    u32::from(ip).wrapping_sub(FIRST_IPV4)
                })
            }
            _ => peer.lid.into(),
        };
        let far = (serial as usize)
            .checked_sub(1)
            .map(|index| (index / nics, index % nics));
        let far = far.filter(|&(far_node, far_nic)| {
            far_node < self.cluster.node_count()
                && self.machine.link_layer(far_node, far_nic) == own.link_layer
        });
        if let (LinkLayer::Ethernet, Some(source), Some(route)) =
            (own.link_layer, source, peer.route)
        {
            let (far_node, _) = far.ok_or(Errno::ETIMEDOUT)?;
            let is_routed = far_node != node && self.machine.has(Defect::RoutedEthernet);
            let is_ipv4 = [source.gid, route.gid].map(|gid| gid.ip().to_ipv4_mapped().is_some());
            if is_ipv4[0] != is_ipv4[1] {
                return Err(Errno::EINVAL);
            } else if is_routed && !is_ipv4[0] {
                return Err(Errno::ETIMEDOUT);
            } else if is_routed && source.kind == GidKind::RoceV1 {
                return Ok(None);
            }
        }
        Ok(far.map(|(node, nic)| self.port_id(node, nic)))
    }

    /// Acts on every process's context of the device that has this port.
    fn for_each_user(
        &mut self,
        node: usize,
        nic: usize,
        action: impl Fn(&mut Context<Self>, &mut Self, u8),
    ) {
        let users = self.network.devices.iter().filter_map(|(id, open)| {
            let port = self
                .machine
                .ports_of(open.device)
                .position(|own| own == nic)?;
            (self.processes[open.process as usize].node == node).then_some((id, port as u8 + 1))
        });
        for (device, port) in users.collect::<Vec<_>>() {
            self.drive(device, |model, world| action(model, world, port));
        }
    }

    pub(crate) fn set_link(&mut self, node: usize, nic: usize, up: bool) {
        let port = self.port(node, nic);
        if port.is_down == up && !port.has_failed {
            port.is_down = !up;
            port.times_down += u64::from(!up);
            self.for_each_user(node, nic, |model, world, port| {
                model.raise(
                    world,
                    if up {
                        AsyncEvent::PortActive { port }
                    } else {
                        AsyncEvent::PortError { port }
                    },
                );
            });
        }
    }

    pub(crate) fn fail_nic(&mut self, node: usize, nic: usize) {
        let port = self.port(node, nic);
        port.is_down = true;
        if !std::mem::replace(&mut port.has_failed, true) {
            self.for_each_user(node, nic, |model, world, _| model.die(world));
        }
    }
}
