//! Completion queues, polled the plain way or through `ibv_start_poll`.

use std::ffi::{c_int, c_uint, c_void};
use std::time::{Duration, Instant};

use gdrkit::backend::Errno;
use gdrkit::backend::verbs::{Completion, Immediate, Work};
use gdrkit_sim::nic::Object;
use ibverbs_sys::ibv_wc_opcode::*;
use ibverbs_sys::*;
use parking_lot::RawMutex;
use parking_lot::lock_api::RawMutex as _;

use super::{Call, Failure, call, or_null, set_errno, status};
use crate::caller::entries;

/// After this many empty polls a thread offers its core, which its peer may be waiting for.
const POLLS_BEFORE_YIELDING: u32 = 200;
/// How long another thread may take to acknowledge the events of a queue that is being destroyed.
const ACK_PATIENCE: Duration = Duration::from_secs(1);

/// `ibv_wc`, whose fields the bindings keep private.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct WorkCompletion {
    wr_id: u64,
    status: u32,
    opcode: u32,
    vendor_err: u32,
    byte_len: u32,
    imm_data: u32,
    qp_num: u32,
    src_qp: u32,
    wc_flags: u32,
    datagram_fields: [u16; 3],
}

const _: () = assert!(size_of::<WorkCompletion>() == size_of::<ibv_wc>());

impl WorkCompletion {
    /// What devices leave undefined (V34) is 0.
    fn new(completion: &Completion, request_len: u32) -> Self {
        let known = Self { wr_id: completion.id, qp_num: completion.qp, ..Self::default() };
        let (opcode, byte_len, immediate) = match completion.outcome {
            Err(failure) => {
                return Self {
                    status: failure.status as u32,
                    vendor_err: failure.vendor_code,
                    ..known
                };
            }
            Ok(Work::Send) => (IBV_WC_SEND, 0, None),
            Ok(Work::Write) => (IBV_WC_RDMA_WRITE, 0, None),
            Ok(Work::Read) => (IBV_WC_RDMA_READ, request_len, None),
            Ok(Work::FetchAdd) => (IBV_WC_FETCH_ADD, 8, None),
            Ok(Work::CompareSwap) => (IBV_WC_COMP_SWAP, 8, None),
            Ok(Work::Received { len, immediate }) => (IBV_WC_RECV, len, immediate),
            Ok(Work::ReceivedWrite { len, immediate }) => {
                (IBV_WC_RECV_RDMA_WITH_IMM, len, Some(immediate))
            }
        };
        Self {
            opcode,
            byte_len,
            imm_data: immediate.map_or(0, Immediate::to_raw),
            wc_flags: immediate.map_or(0, |_| ibv_wc_flags::IBV_WC_WITH_IMM.0),
            ..known
        }
    }
}

/// `ibv_cq_ex` starts as `ibv_cq` does, so one object serves as both.
#[repr(C)]
struct Queue {
    raw: ibv_cq_ex,
    /// Held from `ibv_start_poll` to `ibv_end_poll`; it guards `current` and its copies in `raw`.
    batch: RawMutex,
    current: WorkCompletion,
}

impl Call<'_> {
    fn create_cq(&mut self, wanted: &ibv_cq_init_attr_ex) -> Result<*mut ibv_cq_ex, Failure> {
        let notifier = self.optional_sibling(wanted.channel)?;
        let (model, wire) = self.model();
        let (id, capacity) = model.create_cq(wire, wanted.cqe, notifier)?;
        macro_rules! reader {
            (|$completion:pat_param| $value:expr => $type:ty) => {{
                unsafe extern "C" fn read(cq: *mut ibv_cq_ex) -> $type {
                    // SAFETY: the caller is between `ibv_start_poll` and `ibv_end_poll`.
                    let $completion = unsafe { &(*cq.cast::<Queue>()).current };
                    $value
                }
                Some(read)
            }};
        }
        let raw = ibv_cq_ex {
            context: self.context(),
            channel: wanted.channel,
            cq_context: wanted.cq_context,
            handle: id as u32,
            cqe: capacity.cast_signed(),
            start_poll: Some(start_poll),
            next_poll: Some(next_poll),
            end_poll: Some(end_poll),
            read_opcode: reader!(|wc| wc.opcode => u32),
            read_vendor_err: reader!(|wc| wc.vendor_err => u32),
            read_byte_len: reader!(|wc| wc.byte_len => u32),
            read_imm_data: reader!(|wc| wc.imm_data => u32),
            read_qp_num: reader!(|wc| wc.qp_num => u32),
            read_src_qp: reader!(|wc| wc.src_qp => u32),
            read_wc_flags: reader!(|wc| wc.wc_flags => c_uint),
            read_slid: reader!(|_| 0 => u32),
            read_sl: reader!(|_| 0 => u8),
            read_dlid_path_bits: reader!(|_| 0 => u8),
            ..Default::default()
        };
        let queue = Queue { raw, batch: RawMutex::INIT, current: WorkCompletion::default() };
        Ok(self.hand_out(Object::Cq(id), queue))
    }
}

/// # Safety
/// `out` has room for `room` completions.
unsafe fn poll(cq: *mut ibv_cq, room: usize, out: *mut WorkCompletion) -> Result<usize, Errno> {
    let (count, should_yield) = call("ibv_poll_cq", cq, |call| {
        call.state.wire.is_polling = true;
        call.process.take_turn(call.state);
        call.state.wire.is_polling = false;
        let id = call.id();
        let (model, wire) = call.model();
        let (mut count, mut one) = (0, [Completion::EMPTY]);
        while count < room && model.poll(wire, id, &mut one).map_err(|overrun| overrun.errno)? == 1
        {
            // SAFETY: see above.
            unsafe { out.add(count).write(WorkCompletion::new(&one[0], wire.polled.len)) };
            count += 1;
        }
        match count {
            0 => wire.announce(),
            _ => wire.announce_unawaited(),
        }
        let idle = &mut call.state.idle_polls;
        *idle = if count == 0 { idle.saturating_add(1) } else { 0 };
        Ok((count, *idle > POLLS_BEFORE_YIELDING))
    })?;
    if should_yield {
        std::thread::yield_now();
    }
    Ok(count)
}

/// # Safety
/// The caller holds the queue's `batch`.
unsafe fn advance(cq: *mut ibv_cq_ex) -> c_int {
    let queue = cq.cast::<Queue>();
    // SAFETY: see above.
    unsafe {
        match poll(cq.cast(), 1, &raw mut (*queue).current) {
            Ok(0) => libc::ENOENT,
            Ok(_) => {
                ((*cq).wr_id, (*cq).status) = ((*queue).current.wr_id, (*queue).current.status);
                0
            }
            Err(errno) => errno.0,
        }
    }
}

entries! {
    #[unsafe(no_mangle)]
    fn ibv_create_cq(
        context: *mut ibv_context,
        entries: u32,
        cq_context: *mut c_void,
        channel: *mut ibv_comp_channel,
    ) -> *mut ibv_cq {
        let wanted = ibv_cq_init_attr_ex { cqe: entries, cq_context, channel, ..Default::default() };
        or_null(call("ibv_create_cq", context, |call| call.create_cq(&wanted))).cast()
    }

    fn create_cq_ex(context: *mut ibv_context, wanted: *mut ibv_cq_init_attr_ex) -> *mut ibv_cq_ex {
        or_null(call("ibv_create_cq_ex", context, |call| {
            let wanted = &*wanted;
            if wanted.wc_flags >= IBV_WC_EX_WITH_COMPLETION_TIMESTAMP.into() {
                return Err(Failure::unsupported("timestamps or tags in completions"));
            }
            let has_flags = wanted.comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS != 0;
            if has_flags && wanted.flags & IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN != 0 {
                return Err(Failure::unsupported("completion queues that ignore overruns"));
            }
            call.create_cq(wanted)
        }))
    }

    #[unsafe(no_mangle)]
    fn ibv_destroy_cq(cq: *mut ibv_cq) -> c_int {
        let deadline = Instant::now() + ACK_PATIENCE;
        loop {
            let done = call("ibv_destroy_cq", cq, |call| {
                let id = call.id();
                let waits = call.nic().model.unacknowledged_events(id) > 0 && Instant::now() < deadline;
                (!waits).then(|| call.destroy()).transpose()
            });
            match done.transpose() {
                Some(outcome) => return status(outcome),
                None => std::thread::sleep(Duration::from_millis(1)),
            }
        }
    }

    fn poll_cq(cq: *mut ibv_cq, room: c_int, out: *mut ibv_wc) -> c_int {
        let count = poll(cq, room.try_into().unwrap_or(0), out.cast());
        count.map_or_else(|errno| -set_errno(errno), |count| count as c_int)
    }

    fn req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
        status(call("ibv_req_notify_cq", cq, |call| {
            call.process.expect_sleeps();
            let id = call.id();
            let (model, wire) = call.model();
            model.arm(wire, id, solicited_only != 0);
            Ok(())
        }))
    }

    fn start_poll(cq: *mut ibv_cq_ex, _attributes: *mut ibv_poll_cq_attr) -> c_int {
        let batch = &(*cq.cast::<Queue>()).batch;
        batch.lock();
        let status = advance(cq);
        if status != 0 {
            batch.unlock();
        }
        status
    }

    fn next_poll(cq: *mut ibv_cq_ex) -> c_int {
        advance(cq)
    }

    fn end_poll(cq: *mut ibv_cq_ex) {
        (*cq.cast::<Queue>()).batch.unlock();
    }
}
