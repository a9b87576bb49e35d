//! Posting lists of requests.

use std::ffi::c_int;
use std::slice;

use gdrkit::backend::Ptr;
use gdrkit::backend::verbs::{
    Immediate, LocalKey, Operation, Payload, RecvRequest, Remote, RemoteKey, SendFlags,
    SendRequest, Sge,
};
use gdrkit_sim::fabric::Picos;
use gdrkit_sim::nic::{Context, Refusal};
use ibverbs_sys::ibv_wr_opcode::*;
use ibverbs_sys::*;
use smallvec::SmallVec;

use super::{Call, Failure, call, status};
use crate::caller::entries;
use crate::wire::{MICROSECOND, Wire};

const TURN_INTERVAL: Picos = 50 * MICROSECOND;

pub type Sges = SmallVec<[Sge; 2]>;

pub fn sge(address: u64, len: u64, key: u32) -> Sge {
    Sge { span: Ptr::from_address(address).span(len), key: LocalKey(key) }
}

/// # Safety
/// `list` has `count` entries.
pub unsafe fn sges(list: *const ibv_sge, count: usize) -> Sges {
    let list = match count {
        0 => &[],
        // SAFETY: see above.
        _ => unsafe { slice::from_raw_parts(list, count) },
    };
    list.iter().map(|raw| sge(raw.addr, raw.length.into(), raw.lkey)).collect()
}

fn count(entries: c_int) -> Result<usize, Failure> {
    entries.try_into().map_err(|_| Failure::invalid("the number of entries is negative"))
}

pub fn remote(address: u64, key: u32) -> Remote {
    Remote { address, key: RemoteKey(key) }
}

fn operation(raw: &ibv_send_wr) -> Result<Operation, Failure> {
    // SAFETY: the unions hold plain numbers, and the opcode picks the ones that are used.
    let (immediate, rdma, atomic) =
        unsafe { (raw.__bindgen_anon_1.imm_data, raw.wr.rdma, raw.wr.atomic) };
    let (target, word) =
        (remote(rdma.remote_addr, rdma.rkey), remote(atomic.remote_addr, atomic.rkey));
    Ok(match raw.opcode {
        IBV_WR_SEND => Operation::Send,
        IBV_WR_SEND_WITH_IMM => Operation::SendWithImmediate(Immediate::from_raw(immediate)),
        IBV_WR_RDMA_WRITE => Operation::Write(target),
        IBV_WR_RDMA_WRITE_WITH_IMM => {
            Operation::WriteWithImmediate(target, Immediate::from_raw(immediate))
        }
        IBV_WR_RDMA_READ => Operation::Read(target),
        IBV_WR_ATOMIC_FETCH_AND_ADD => Operation::FetchAdd { word, add: atomic.compare_add },
        IBV_WR_ATOMIC_CMP_AND_SWP => {
            Operation::CompareSwap { word, expected: atomic.compare_add, swap: atomic.swap }
        }
        _ => {
            return Err(Failure::unsupported("operations beyond send, write, read and atomics"));
        }
    })
}

impl Call<'_> {
    /// A stream of posts reads its receipts in batches, as it does its completions.
    pub(super) fn begin_posts(&mut self) {
        let streams = self.state.wire.pairs[&(self.id() as u32)].awaits_receipt();
        if !streams || self.state.wire.now > self.state.last_turn + TURN_INTERVAL {
            self.process.take_turn(self.state);
        }
    }

    #[inline]
    pub(super) fn post_send(&mut self, request: &SendRequest<'_>) -> Result<(), Failure> {
        let qp = self.id() as u32;
        let (model, wire) = self.model();
        if let Payload::Registered(sges) = request.payload {
            wire.call.len = sges.iter().map(|sge| sge.span.len).sum::<u64>() as u32;
        }
        model.post_send(wire, qp, request).map_err(Failure::of_misuse)
    }
}

/// Posts a list of receives, and names the one that is refused (V8).
///
/// # Safety
/// The pointers are those of `ibv_post_recv`.
unsafe fn post_receives<Raw>(
    (verb, queue): (&str, *mut Raw),
    mut next: *mut ibv_recv_wr,
    refused: *mut *mut ibv_recv_wr,
    post: impl Fn(&mut Context<Wire>, &mut Wire, usize, &RecvRequest<'_>) -> Result<(), Refusal>,
) -> c_int {
    // SAFETY: see above.
    unsafe {
        let outcome = call(verb, queue, |call| {
            let id = call.id();
            let (model, wire) = call.model();
            while let Some(raw) = next.as_ref() {
                let sges = &sges(raw.sg_list, count(raw.num_sge)?);
                post(model, wire, id, &RecvRequest { id: raw.wr_id, sges })
                    .map_err(Failure::of_misuse)?;
                next = raw.next;
            }
            Ok(())
        });
        if outcome.is_err() && !refused.is_null() {
            refused.write(next);
        }
        status(outcome)
    }
}

entries! {
    fn post_send(qp: *mut ibv_qp, first: *mut ibv_send_wr, refused: *mut *mut ibv_send_wr) -> c_int {
        let mut next = first;
        let outcome = call("ibv_post_send", qp, |call| {
            call.begin_posts();
            while let Some(raw) = next.as_ref() {
                call.post_send(&SendRequest {
                    id: raw.wr_id,
                    operation: operation(raw)?,
                    payload: Payload::Registered(&sges(raw.sg_list, count(raw.num_sge)?)),
                    flags: SendFlags::from_bits_truncate(raw.send_flags),
                })?;
                next = raw.next;
            }
            call.state.wire.announce();
            Ok(())
        });
        if outcome.is_err() && !refused.is_null() {
            refused.write(next);
        }
        status(outcome)
    }

    fn post_recv(qp: *mut ibv_qp, first: *mut ibv_recv_wr, refused: *mut *mut ibv_recv_wr) -> c_int {
        post_receives(("ibv_post_recv", qp), first, refused, |model, wire, qp, request| {
            model.post_recv(wire, qp as u32, request)
        })
    }

    fn post_srq_recv(srq: *mut ibv_srq, first: *mut ibv_recv_wr, refused: *mut *mut ibv_recv_wr) -> c_int {
        post_receives(("ibv_post_srq_recv", srq), first, refused, Context::post_srq_recv)
    }
}
