//! The rig's NIC half: registered memory, and queue pairs that talk through one port.

use std::fmt::{Debug, Display};
use std::time::Duration;

use super::{Check, PATIENCE, QUIET, Rig};
use crate::backend::gpu::MemoryKind;
use crate::backend::verbs::{
    Access, AsyncEvent, Capacity, Completion, Family, Keys, LinkLayer, Operation, Payload,
    PeerAddress, PostError, QpAttributes, QpConfig, QpState, RecvRequest, Remote, Route, SendFlags,
    SendRequest, Sge, Status, Work,
};
use crate::backend::{Result, Span};
use crate::nic::{Cq, Nic, Qp, Srq};
use crate::{Backend, HostExt, Verbs};

/// Registered memory.
#[derive(Clone, Copy)]
pub struct Area {
    pub span: Span,
    pub keys: Keys,
}

impl Area {
    pub fn part(self, offset: u64, len: u64) -> Self {
        let span = self.span.slice(offset, len);
        Self { span, ..self }
    }

    pub fn sge(self) -> Sge {
        let (span, key) = (self.span, self.keys.local);
        Sge { span, key }
    }

    pub fn remote(self) -> Remote {
        let (address, key) = (self.span.address(), self.keys.remote);
        Remote { address, key }
    }
}

/// The three moves that connect a queue pair, for a case to alter.
#[derive(Clone, Copy)]
pub struct Tuning {
    pub init: QpAttributes,
    pub rtr: QpAttributes,
    pub rts: QpAttributes,
}

impl Tuning {
    /// Gives up on a silent peer within a few tenths of a second.
    pub fn impatient(&mut self) {
        (self.rts.timeout, self.rts.retry_count) = (Some(14), Some(1));
    }
}

/// A queue pair with its own completion queue.
pub struct End<'a, B: Backend> {
    pub qp: Qp<B>,
    pub cq: Cq<B>,
    rig: &'a Rig<'a, B>,
}

impl<B: Backend> Rig<'_, B> {
    pub fn nic(&self) -> &Nic<B> {
        self.nic.as_ref().expect("the case needs a NIC")
    }

    /// The answers that this NIC's family may give. Other families may give any of them.
    pub fn by_family<T: Clone>(&self, rxe: &[T], mlx5: &[T]) -> Vec<T> {
        match self.nic().info().family {
            Family::Rxe => rxe.to_vec(),
            Family::Mlx5 => mlx5.to_vec(),
            Family::Other => [rxe, mlx5].concat(),
        }
    }

    /// How long to wait for what must happen on one family, and must not on the other.
    pub fn patience_on(&self, family: Family) -> Duration {
        match [family, Family::Other].contains(&self.nic().info().family) {
            true => PATIENCE,
            false => 20 * QUIET,
        }
    }

    /// Expects the answer of this NIC's family.
    pub fn expect_family<T>(&self, what: impl Display, actual: T, rxe: T, mlx5: T)
    where
        T: Clone + Debug + PartialEq,
    {
        self.expect_any(what, actual, &self.by_family(&[rxe], &[mlx5]));
    }

    /// Registers the rig's memory until the case has ended.
    #[track_caller]
    pub fn register(&self, span: Span, kind: MemoryKind, access: Access) -> Check<Area> {
        // SAFETY: see the module's comment.
        let registration = unsafe { self.nic().register(span, kind, access)? };
        let keys = registration.keys();
        self.held.borrow_mut().registrations.push(registration);
        Ok(Area { span, keys })
    }

    /// Host memory with every right, holding the pattern of `seed`.
    #[track_caller]
    pub fn area(&self, len: u64, seed: u64) -> Check<Area> {
        self.area_with(len, seed, Access::ALL_RIGHTS)
    }

    #[track_caller]
    pub fn area_with(&self, len: u64, seed: u64, access: Access) -> Check<Area> {
        let span = self.alloc(MemoryKind::Host, len)?;
        self.fill(span, seed);
        self.register(span, MemoryKind::Host, access)
    }

    /// A bare registration of the rig's memory, which the case drops.
    #[track_caller]
    pub fn region(
        &self,
        domain: &<B::Verbs as Verbs>::Domain,
        span: Span,
        access: Access,
    ) -> Result<(<B::Verbs as Verbs>::Region, Area)> {
        // SAFETY: see the module's comment.
        let region = unsafe { self.verbs.register(domain, span, access)? };
        let keys = self.verbs.keys(&region);
        Ok((region, Area { span, keys }))
    }

    /// A queue pair in the reset state.
    #[track_caller]
    pub fn end(&self) -> Check<End<'_, B>> {
        self.end_with(self.nic().create_cq(1024)?, None, false)
    }

    #[track_caller]
    pub fn end_with(&self, cq: Cq<B>, srq: Option<&Srq<B>>, signal_all: bool) -> Check<End<'_, B>> {
        let config =
            QpConfig { send_cq: &cq, recv_cq: &cq, srq, capacity: End::<B>::CAPACITY, signal_all };
        let qp = self.verbs.create_qp(self.nic().domain(), &config)?;
        Ok(End { qp, cq, rig: self })
    }

    /// Two connected queue pairs: a requester and its target.
    #[track_caller]
    pub fn pair(&self) -> Check<(End<'_, B>, End<'_, B>)> {
        self.tuned_pair(|_, _| {})
    }

    #[track_caller]
    pub fn tuned_pair(
        &self,
        tune: impl FnOnce(&mut Tuning, &mut Tuning),
    ) -> Check<(End<'_, B>, End<'_, B>)> {
        let (near, far) = (self.end()?, self.end()?);
        let (mut near_tuning, mut far_tuning) = (near.towards(&far), far.towards(&near));
        tune(&mut near_tuning, &mut far_tuning);
        near.connect(&near_tuning)?;
        far.connect(&far_tuning)?;
        Ok((near, far))
    }

    /// Connects `far` to a new requester, and returns that.
    #[track_caller]
    pub fn requester_of(&self, far: &End<'_, B>) -> Check<End<'_, B>> {
        let near = self.end()?;
        near.join(far)?;
        Ok(near)
    }

    /// The asynchronous events of a quiet while.
    #[track_caller]
    pub fn events(&self) -> Check<Vec<AsyncEvent>> {
        self.host.sleep(QUIET);
        let next = || self.verbs.poll_async_event(self.nic().device()).transpose();
        Ok(std::iter::from_fn(next).collect::<Result<_>>()?)
    }

    /// Waits for one asynchronous event, passing over others.
    #[track_caller]
    pub fn wait_event(&self, event: AsyncEvent) -> Check {
        self.wait(&format!("{event:?}"), || {
            while let Some(next) = self.verbs.poll_async_event(self.nic().device())? {
                if next == event {
                    return Ok(Some(()));
                }
            }
            Ok(None)
        })
    }
}

impl<B: Backend> End<'_, B> {
    pub const CAPACITY: Capacity =
        Capacity { send_depth: 20, recv_depth: 20, send_sges: 3, recv_sges: 3, inline_bytes: 60 };

    pub fn number(&self) -> u32 {
        self.rig.verbs.qp_number(&self.qp)
    }

    pub fn capacity(&self) -> Capacity {
        self.rig.verbs.qp_capacity(&self.qp)
    }

    #[track_caller]
    pub fn state(&self) -> Result<QpState> {
        self.rig.verbs.qp_state(&self.qp)
    }

    #[track_caller]
    pub fn modify(&self, attributes: &QpAttributes) -> Result<()> {
        self.rig.verbs.modify_qp(&self.qp, attributes)
    }

    #[track_caller]
    pub fn move_to(&self, state: QpState) -> Result<()> {
        self.modify(&QpAttributes::to_state(state))
    }

    /// The moves of a sound connection to `peer`.
    pub fn towards(&self, peer: &End<'_, B>) -> Tuning {
        let nic = self.rig.nic();
        let (port, settings) = (nic.port_info(), nic.settings());
        let routed = port.link_layer == LinkLayer::Ethernet || port.route_required;
        let address = PeerAddress {
            port: nic.port(),
            lid: port.lid,
            service_level: settings.service_level,
            route: routed.then_some(Route {
                gid: nic.gid().gid,
                source_gid_index: nic.gid().index,
                hop_limit: settings.hop_limit,
                traffic_class: settings.traffic_class,
            }),
        };
        Tuning {
            init: QpAttributes::to_init(nic.port(), Access::ALL_RIGHTS),
            rtr: QpAttributes::to_ready_to_receive(
                address,
                peer.number(),
                port.mtu_bytes.min(1024),
            ),
            rts: QpAttributes { timeout: Some(17), ..QpAttributes::to_ready_to_send() },
        }
    }

    #[track_caller]
    pub fn connect(&self, tuning: &Tuning) -> Result<()> {
        self.modify(&tuning.init)?;
        self.modify(&tuning.rtr)?;
        self.modify(&tuning.rts)
    }

    /// Connects both ends soundly.
    #[track_caller]
    pub fn join(&self, peer: &End<'_, B>) -> Result<()> {
        self.connect(&self.towards(peer))?;
        peer.connect(&peer.towards(self))
    }

    #[track_caller]
    pub fn post_list(&self, requests: &[SendRequest<'_>]) -> Result<(), PostError> {
        // SAFETY: see the module's comment.
        unsafe { self.rig.verbs.post_send(&self.qp, requests) }
    }

    #[track_caller]
    pub fn post_with(
        &self,
        id: u64,
        operation: Operation,
        sges: &[Sge],
        flags: SendFlags,
    ) -> Result<(), PostError> {
        let payload = Payload::Registered(sges);
        self.post_list(&[SendRequest { id, operation, payload, flags }])
    }

    /// Posts a signaled request.
    #[track_caller]
    pub fn post(&self, id: u64, operation: Operation, local: Area) -> Result<(), PostError> {
        self.post_with(id, operation, &[local.sge()], SendFlags::SIGNALED)
    }

    /// Posts a signaled request, and waits for its outcome.
    #[track_caller]
    pub fn perform(&self, operation: Operation, local: Area) -> Check<Result<Work, Status>> {
        self.post(0, operation, local)?;
        self.outcome()
    }

    #[track_caller]
    pub fn recv(&self, id: u64, sges: &[Sge]) -> Result<(), PostError> {
        // SAFETY: see the module's comment.
        unsafe { self.rig.verbs.post_recv(&self.qp, &[RecvRequest { id, sges }]) }
    }

    #[track_caller]
    pub fn poll(&self) -> Result<Option<Completion>> {
        let mut one = [Completion::EMPTY];
        Ok((self.rig.verbs.poll(&self.cq, &mut one)? == 1).then_some(one[0]))
    }

    /// The next completion's id and outcome. It must name this queue pair, even if it failed (V34).
    #[track_caller]
    pub fn next(&self) -> Check<(u64, Result<Work, Status>)> {
        let next = self.rig.wait("completion", || Ok(self.poll()?))?;
        self.rig.expect("a completion's queue pair", next.qp, self.number());
        Ok((next.id, next.outcome.map_err(|failure| failure.status)))
    }

    #[track_caller]
    pub fn outcome(&self) -> Check<Result<Work, Status>> {
        Ok(self.next()?.1)
    }

    /// Expects the next completion to be this success.
    #[track_caller]
    pub fn completes(&self, id: u64, work: Work) -> Check {
        let site = std::panic::Location::caller();
        self.rig.expect(format_args!("the completion at {site}"), self.next()?, (id, Ok(work)));
        Ok(())
    }

    /// Expects the next completion to be a plain receive of `len` bytes.
    #[track_caller]
    pub fn receives(&self, id: u64, len: u32) -> Check {
        self.completes(id, Work::Received { len, immediate: None })
    }

    /// Expects no completion.
    #[track_caller]
    pub fn is_quiet(&self, when: &str) -> Check {
        self.rig.host.sleep(QUIET);
        self.rig.expect(format_args!("a completion {when}"), self.poll()?, None);
        Ok(())
    }
}
