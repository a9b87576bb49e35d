//! Posting and polling. Requests are translated on the stack, a batch at a time.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr;

use gdrkit::backend::verbs::{
    Completion, Failure, Immediate, Operation, Payload, PostError, RecvRequest, SendFlags,
    SendRequest, Sge, Status, Work,
};
use gdrkit::backend::{Errno, Result};
use ibverbs_sys::ibv_wc_opcode::*;
use ibverbs_sys::ibv_wr_opcode::*;
use ibverbs_sys::{ibv_cq, ibv_recv_wr, ibv_send_wr, ibv_sge, ibv_wc};

use super::library::errno_of;
use crate::Errors;
use crate::host::idle;

/// Requests or completions in one call to the provider.
const BATCH: usize = 32;
/// Entries in one batch. No NIC takes as many in one request.
const BATCH_SGES: usize = 128;

type Room<'a> = &'a mut [MaybeUninit<ibv_sge>];

/// A request that can join one of the library's linked lists.
pub(super) trait Request {
    type Raw;

    /// Writes the library's form, with its entries taken from the start of `room`. `None` if they do
    /// not fit there, or hold 4 GiB or more. Building it in place spares a stalled copy.
    fn translate(&self, room: &mut Room<'_>, raw: &mut MaybeUninit<Self::Raw>) -> Option<()>;
    fn link(raw: &mut Self::Raw, next: *mut Self::Raw);
}

#[inline]
fn place(
    room: &mut Room<'_>,
    entries: impl ExactSizeIterator<Item = (u64, u64, u32)>,
) -> Option<(*mut ibv_sge, c_int)> {
    let (list, mut total) = (room.split_off_mut(..entries.len())?, 0u32);
    for (slot, (addr, len, lkey)) in list.iter_mut().zip(entries) {
        let length = len.try_into().ok()?;
        total = total.checked_add(length)?;
        slot.write(ibv_sge { addr, length, lkey });
    }
    Some((list.as_mut_ptr().cast(), list.len() as c_int))
}

#[inline]
fn place_registered(room: &mut Room<'_>, sges: &[Sge]) -> Option<(*mut ibv_sge, c_int)> {
    place(room, sges.iter().map(|sge| (sge.span.address(), sge.span.len, sge.key.0)))
}

impl Request for RecvRequest<'_> {
    type Raw = ibv_recv_wr;

    #[inline]
    fn translate(&self, room: &mut Room<'_>, raw: &mut MaybeUninit<ibv_recv_wr>) -> Option<()> {
        let (sg_list, num_sge) = place_registered(room, self.sges)?;
        raw.write(ibv_recv_wr { wr_id: self.id, next: ptr::null_mut(), sg_list, num_sge });
        Some(())
    }

    #[inline]
    fn link(raw: &mut ibv_recv_wr, next: *mut ibv_recv_wr) {
        raw.next = next;
    }
}

impl Request for SendRequest<'_> {
    type Raw = ibv_send_wr;

    #[inline]
    fn translate(&self, room: &mut Room<'_>, raw: &mut MaybeUninit<ibv_send_wr>) -> Option<()> {
        let ((sg_list, num_sge), flags) = match self.payload {
            Payload::Registered(sges) => (place_registered(room, sges)?, self.flags),
            // An entry of length 0 is not portable (V14).
            Payload::Inline([]) => ((ptr::null_mut(), 0), self.flags | SendFlags::INLINE),
            Payload::Inline(bytes) => {
                let entry = (bytes.as_ptr().expose_provenance() as u64, bytes.len() as u64, 0);
                (place(room, [entry].into_iter())?, self.flags | SendFlags::INLINE)
            }
        };
        let raw = raw.write(ibv_send_wr::default());
        (raw.wr_id, raw.sg_list, raw.num_sge) = (self.id, sg_list, num_sge);
        raw.send_flags = flags.bits();
        if let Operation::SendWithImmediate(immediate)
        | Operation::WriteWithImmediate(_, immediate) = self.operation
        {
            raw.__bindgen_anon_1.imm_data = immediate.to_raw();
        }
        match self.operation {
            Operation::Send | Operation::SendWithImmediate(_) => {}
            Operation::Write(remote)
            | Operation::WriteWithImmediate(remote, _)
            | Operation::Read(remote) => {
                raw.wr.rdma.remote_addr = remote.address;
                raw.wr.rdma.rkey = remote.key.0;
            }
            Operation::FetchAdd { word, add: operand }
            | Operation::CompareSwap { word, expected: operand, .. } => {
                raw.wr.atomic.remote_addr = word.address;
                raw.wr.atomic.rkey = word.key.0;
                raw.wr.atomic.compare_add = operand;
            }
        }
        raw.opcode = match self.operation {
            Operation::Send => IBV_WR_SEND,
            Operation::SendWithImmediate(_) => IBV_WR_SEND_WITH_IMM,
            Operation::Write(_) => IBV_WR_RDMA_WRITE,
            Operation::WriteWithImmediate(..) => IBV_WR_RDMA_WRITE_WITH_IMM,
            Operation::Read(_) => IBV_WR_RDMA_READ,
            Operation::FetchAdd { .. } => IBV_WR_ATOMIC_FETCH_AND_ADD,
            Operation::CompareSwap { swap, .. } => {
                raw.wr.atomic.swap = swap;
                IBV_WR_ATOMIC_CMP_AND_SWP
            }
        };
        Some(())
    }

    #[inline]
    fn link(raw: &mut ibv_send_wr, next: *mut ibv_send_wr) {
        raw.next = next;
    }
}

/// Gives `requests` to `provider`, which takes a list and a place to name the request it refuses.
#[inline]
#[track_caller]
pub(super) fn post<R: Request>(
    errors: Errors,
    call: &'static str,
    requests: &[R],
    provider: impl Fn(*mut R::Raw, &mut *mut R::Raw) -> c_int,
) -> Result<(), PostError> {
    idle::note_activity();
    let mut batch = [const { MaybeUninit::<R::Raw>::uninit() }; BATCH];
    let mut sges = [const { MaybeUninit::uninit() }; BATCH_SGES];
    let first = batch.as_mut_ptr().cast::<R::Raw>();
    let mut posted = 0;
    while posted < requests.len() {
        let (mut room, mut len) = (&mut sges[..], 0);
        for request in requests[posted..].iter().take(BATCH) {
            // SAFETY: `len` is less than `BATCH`, and the request before this one has been written.
            unsafe {
                if request.translate(&mut room, &mut *first.add(len).cast()).is_none() {
                    break;
                }
                if len > 0 {
                    R::link(&mut *first.add(len - 1), first.add(len));
                }
            }
            len += 1;
        }
        if len == 0 {
            let detail = "the request has 4 GiB or more, or more entries than any NIC takes";
            return Err(PostError {
                posted,
                error: errors.of(call, Errno::EINVAL).with_detail(detail),
            });
        }
        let mut refused = ptr::null_mut();
        let status = provider(first, &mut refused);
        if status != 0 {
            // rxe names no request when it took them all and then could not ring its doorbell.
            posted += (0..len).find(|&index| first.wrapping_add(index) == refused).unwrap_or(len);
            return Err(PostError { posted, error: errors.of(call, errno_of(status)) });
        }
        posted += len;
    }
    Ok(())
}

/// # Safety
/// `cq` is live.
#[inline]
#[track_caller]
pub(super) unsafe fn poll(
    errors: Errors,
    cq: *mut ibv_cq,
    completions: &mut [Completion],
) -> Result<usize> {
    let mut batch = [const { MaybeUninit::<ibv_wc>::uninit() }; BATCH];
    let mut count = 0;
    for part in completions.chunks_mut(BATCH) {
        // SAFETY: the batch has room for the part.
        let polled = unsafe {
            let poll_cq = (*(*cq).context).ops.poll_cq.expect("every provider polls");
            poll_cq(cq, part.len() as c_int, batch.as_mut_ptr().cast())
        };
        let polled = match usize::try_from(polled) {
            Ok(polled @ 1..) => polled,
            Err(_) if count == 0 => return Err(errors.of("ibv_poll_cq", Errno::EIO)),
            // A broken queue fails again, once the caller has had what came before.
            _ => break,
        };
        for (completion, raw) in part.iter_mut().zip(&batch).take(polled) {
            // SAFETY: the provider wrote this many.
            *completion = translate(unsafe { raw.assume_init_ref() });
        }
        idle::note_activity();
        count += polled;
        if polled < BATCH {
            break;
        }
    }
    Ok(count)
}

#[inline]
fn translate(raw: &ibv_wc) -> Completion {
    let failure = |status, vendor_code| Failure {
        status: Status::from_repr(status).unwrap_or(Status::General),
        vendor_code,
    };
    let outcome = match raw.error() {
        Some((status, vendor_code)) => Err(failure(status, vendor_code)),
        None => match raw.opcode() {
            IBV_WC_SEND => Ok(Work::Send),
            IBV_WC_RDMA_WRITE => Ok(Work::Write),
            IBV_WC_RDMA_READ => Ok(Work::Read),
            IBV_WC_FETCH_ADD => Ok(Work::FetchAdd),
            IBV_WC_COMP_SWAP => Ok(Work::CompareSwap),
            IBV_WC_RECV => Ok(Work::Received {
                len: raw.len() as u32,
                immediate: raw.imm_data().map(Immediate::from_raw),
            }),
            IBV_WC_RECV_RDMA_WITH_IMM => Ok(Work::ReceivedWrite {
                len: raw.len() as u32,
                immediate: Immediate::from_raw(raw.imm_data),
            }),
            // Only a request that was posted through `as_raw` has another opcode.
            _ => Err(failure(Status::General as u32, 0)),
        },
    };
    Completion { id: raw.wr_id(), qp: raw.qp_num, outcome }
}
