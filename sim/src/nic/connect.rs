//! Moving a queue pair between states (V1 to V6).

use gdrkit::backend::Errno;
use gdrkit::backend::verbs::{QpAttributes, QpState};

use super::context::{Device, require};
use super::queue_pair::QueuePair;
use super::{Context, Environment, Limits, Refusal, Violation};
use crate::FindingKind;

pub(super) const PSN_MASK: u32 = (1 << 24) - 1;

macro_rules! attributes {
    ($($field:ident),*) => {
        fn names_set(attributes: &QpAttributes) -> impl Iterator<Item = &'static str> {
            [$((stringify!($field), attributes.$field.is_some())),*]
                .into_iter()
                .filter_map(|(name, set)| set.then_some(name))
        }

        fn merge(into: &mut QpAttributes, from: &QpAttributes) {
            $(into.$field = from.$field.or(into.$field);)*
        }
    };
}

attributes!(
    pkey_index,
    port,
    access,
    peer,
    mtu_bytes,
    peer_qp,
    recv_psn,
    max_dest_rd_atomic,
    min_rnr_timer,
    send_psn,
    timeout,
    retry_count,
    rnr_retry,
    max_rd_atomic
);

type Names = &'static [&'static str];

/// The required and the optional attributes of a move, if it is allowed.
fn rules(from: QpState, to: QpState) -> Option<(Names, Names)> {
    use QpState::{Error, Init, ReadyToReceive, ReadyToSend, Reset, SendQueueDrained};
    const TO_INIT: Names = &["pkey_index", "port", "access"];
    const TO_RTR: Names =
        &["peer", "mtu_bytes", "peer_qp", "recv_psn", "max_dest_rd_atomic", "min_rnr_timer"];
    const TO_RTS: Names = &["send_psn", "timeout", "retry_count", "rnr_retry", "max_rd_atomic"];
    const WHILE_SENDING: Names = &["access", "min_rnr_timer"];
    Some(match (from, to) {
        (Reset, Error) => return None,
        (_, Reset | Error) | (ReadyToSend, SendQueueDrained) => (&[], &[]),
        (Reset, Init) => (TO_INIT, &[]),
        (Init, Init) => (&[], TO_INIT),
        (Init, ReadyToReceive) => (TO_RTR, &["access", "pkey_index"]),
        (ReadyToReceive, ReadyToSend) => (TO_RTS, WHILE_SENDING),
        (ReadyToSend | SendQueueDrained, ReadyToSend) | (SendQueueDrained, SendQueueDrained) => {
            (&[], WHILE_SENDING)
        }
        _ => return None,
    })
}

fn check_move(from: QpState, to: QpState, attributes: &QpAttributes) -> Result<(), Refusal> {
    let refuse =
        |why| Err(Refusal::new(Errno::EINVAL, format!("the move from {from} to {to} {why}")));
    let Some((required, optional)) = rules(from, to) else {
        return refuse("is not allowed".to_owned());
    };
    let mut set = 0;
    for name in names_set(attributes) {
        if required.contains(&name) {
            set += 1;
        } else if !optional.contains(&name) {
            return refuse(format!("does not take `{name}`"));
        }
    }
    match set == required.len() {
        true => Ok(()),
        false => refuse(format!("needs all of {required:?}")),
    }
}

fn check_values(limits: &Limits, attributes: &QpAttributes) -> Result<(), Refusal> {
    let within = |values: [Option<u8>; 2], max| values.iter().flatten().all(|&value| value <= max);
    let ports = [attributes.port, attributes.peer.map(|peer| peer.port)];
    require(within(ports, limits.ports) && !ports.contains(&Some(0)), "there is no such port")?;
    let mtu_exists = |mtu: u32| mtu.is_power_of_two() && (256..=4096).contains(&mtu);
    require(attributes.mtu_bytes.is_none_or(mtu_exists), "the MTU is none of 256 to 4096")?;
    let reads = [attributes.max_rd_atomic, attributes.max_dest_rd_atomic];
    require(within(reads, Limits::RD_ATOMIC), "more reads in flight than the device allows")?;
    require(within([attributes.timeout, attributes.min_rnr_timer], 31), "a timer is above 31")?;
    require(within([attributes.retry_count, attributes.rnr_retry], 7), "a retry count is above 7")
}

impl<E: Environment> QueuePair<E> {
    fn modify(
        &mut self,
        device: &mut Device<E>,
        env: &mut E,
        attributes: &QpAttributes,
    ) -> Result<(), Refusal> {
        let to = attributes.state.unwrap_or(self.state);
        check_move(self.state, to, attributes)?;
        check_values(&device.limits, attributes)?;
        if let (Some(peer), Some(peer_qp)) = (&attributes.peer, attributes.peer_qp) {
            let unresolved = |errno| Refusal::new(errno, "the peer's address cannot be resolved");
            env.connect(self.number, peer, peer_qp).map_err(unresolved)?;
        }
        match to {
            QpState::Reset => self.reset(device, env),
            QpState::Error => self.fail(device, env),
            _ => {
                device.alive()?;
                self.state = to;
                merge(&mut self.attributes, attributes);
                self.transmit(device, env);
            }
        }
        Ok(())
    }
}

/// What the two ends of a connection must agree on.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Connection {
    pub qp: u32,
    pub peer_qp: u32,
    pub mtu_bytes: u32,
    pub recv_psn: u32,
    /// Absent before ready-to-send.
    pub send_psn: Option<u32>,
}

impl Connection {
    /// What is wrong between two queue pairs that point at each other (V4, V5).
    pub fn mismatch<Origin>(&self, peer: &Self) -> Option<Violation<Origin>> {
        if (self.peer_qp, peer.peer_qp) != (peer.qp, self.qp) {
            return None;
        }
        if self.mtu_bytes != peer.mtu_bytes {
            let summary = format!(
                "queue pair {} has a path MTU of {} and its peer {} of {}",
                self.qp, self.mtu_bytes, peer.qp, peer.mtu_bytes
            );
            return Some(Violation::new(FindingKind::MtuMismatch, summary));
        }
        [(self, peer), (peer, self)].into_iter().find_map(|(from, to)| {
            let sent = from.send_psn.filter(|&psn| psn != to.recv_psn)?;
            let summary = format!(
                "queue pair {} sends from sequence number {sent}, but its peer {} expects {}",
                from.qp, to.qp, to.recv_psn
            );
            Some(Violation::new(FindingKind::PsnMismatch, summary))
        })
    }
}

impl<E: Environment> Context<E> {
    /// `ibv_modify_qp`. A refused call changes nothing.
    pub fn modify_qp(
        &mut self,
        env: &mut E,
        qp: u32,
        attributes: &QpAttributes,
    ) -> Result<(), Refusal> {
        self.drive(env, qp, |qp, device, env| qp.modify(device, env, attributes))
            .unwrap_or_else(|| require(false, "there is no such queue pair"))
    }

    /// A queue pair's state, and every attribute set since its last reset.
    pub fn query_qp(&self, qp: u32) -> Option<QpAttributes> {
        self.qps.get(&qp).map(|qp| QpAttributes { state: Some(qp.state), ..qp.attributes })
    }

    /// The settings of a connected queue pair that has carried nothing yet. One that has may be
    /// half of an earlier connection, which proves nothing about its peer's new settings.
    pub fn fresh_connection(&self, qp: u32) -> Option<Connection> {
        let pair = self.qps.get(&qp)?;
        let fresh = pair.state != QpState::Error
            && pair.requester.packets_posted + pair.responder.packets_received == 0;
        fresh.then_some(Connection {
            qp,
            peer_qp: pair.attributes.peer_qp?,
            mtu_bytes: pair.attributes.mtu_bytes?,
            recv_psn: pair.attributes.recv_psn? & PSN_MASK,
            send_psn: pair.attributes.send_psn.map(|psn| psn & PSN_MASK),
        })
    }
}
