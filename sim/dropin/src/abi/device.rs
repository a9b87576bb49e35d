//! Listing, opening and closing devices.

use std::ffi::{c_char, c_int, c_void};
use std::mem::offset_of;
use std::ptr;
use std::sync::OnceLock;

use gdrkit::backend::Errno;
use gdrkit_sim::nic::{Context, Object, Violation};
use gdrkit_sim::{FindingKind, Severity};
use ibverbs_sys::*;

use super::{
    Call, Failure, attempt, call, completion, minus_one, or_null, post, queue_pair, text,
    unsupported,
};
use crate::caller::entries;
use crate::process::events::Events;
use crate::process::handles::Name;
use crate::process::{Nic, State};
use crate::setup::Setup;

#[repr(C)]
struct Device {
    raw: ibv_device,
    /// Providers such as libmlx5 look here to see whether a device is theirs.
    private: [usize; 32],
    index: usize,
    guid: u64,
}

// SAFETY: nothing changes it, and its only pointers are absent functions.
unsafe impl Sync for Device {}

/// `verbs_context`, which `verbs.h` finds below an `ibv_context`.
#[repr(C)]
struct ExtendedContext {
    operations: [*const (); 39],
    size: usize,
    raw: ibv_context,
}

/// The places of the extended operations that work.
const CREATE_CQ_EX: usize = 25;
const CREATE_QP_EX: usize = 33;

/// They last for good, and through a fork.
fn devices(setup: &Setup) -> &'static [Device] {
    static DEVICES: OnceLock<Vec<Device>> = OnceLock::new();
    let describe = |(index, name): (usize, &String)| Device {
        raw: ibv_device {
            node_type: IBV_NODE_CA,
            transport_type: IBV_TRANSPORT_IB,
            name: text(name),
            dev_name: text(&format!("uverbs{index}")),
            // Not in sysfs, where a real NIC may have the same name.
            dev_path: text(&format!("/nonexistent/uverbs{index}")),
            ibdev_path: text(&format!("/nonexistent/{name}")),
            ..Default::default()
        },
        private: [0; 32],
        index,
        guid: setup.machine.device_info(setup.node, index).guid,
    };
    DEVICES.get_or_init(|| setup.machine.device_names.iter().enumerate().map(describe).collect())
}

fn open(state: &mut State, raw: *mut ibv_device) -> Result<*mut ibv_context, Failure> {
    let setup = state.wire.setup;
    let device = devices(setup).iter().find(|device| ptr::eq(&device.raw, raw));
    let device =
        device.ok_or_else(|| Failure::invalid("the device is not from ibv_get_device_list"))?.index;
    state.follow_script();
    if setup.machine.ports_of(device).any(|nic| state.wire.faults.is_dead((setup.node, nic))) {
        return Err(Errno::EIO.into());
    }
    let (id, events) = (state.opened, Events::new()?);
    let mut operations = [ptr::null(); 39];
    operations[CREATE_CQ_EX] = completion::create_cq_ex as *const ();
    operations[CREATE_QP_EX] = queue_pair::create_qp_ex as *const ();
    for (place, refusal) in unsupported::EXTENDED {
        operations[place] = refusal;
    }
    let context = ExtendedContext {
        operations,
        size: size_of::<ExtendedContext>(),
        raw: ibv_context {
            device: raw,
            ops: ibv_context_ops {
                alloc_mw: Some(unsupported::alloc_mw),
                poll_cq: Some(completion::poll_cq),
                req_notify_cq: Some(completion::req_notify_cq),
                post_srq_recv: Some(post::post_srq_recv),
                post_send: Some(post::post_send),
                post_recv: Some(post::post_recv),
                ..Default::default()
            },
            cmd_fd: -1,
            async_fd: events.bell.fd(),
            num_comp_vectors: 64,
            // `__VERBS_ABI_IS_EXTENDED`.
            abi_compat: ptr::without_provenance_mut(usize::MAX),
            ..Default::default()
        },
    };
    let model = Context::new(id, setup.machine.limits(device));
    state.opened += 1;
    state.nics.insert(id, Nic { device, model, events });
    let name = Name { nic: id, object: None };
    Ok(state.handles.insert(name, context, offset_of!(ExtendedContext, raw)))
}

impl Call<'_> {
    /// The kernel frees what is left, so a leak is only a warning.
    fn close(&mut self) {
        self.state.settle();
        let left = self.nic().model.objects();
        for &(object, _) in &left {
            self.state.forget(Name { object: Some(object), ..self.name });
        }
        let keys: Vec<Object> = left.iter().map(|&(object, _)| object).collect();
        self.process.registry.lock().retain(|&(_, key), _| !keys.contains(&Object::Region(key)));
        self.state.forget(self.name);
        self.state.nics.remove(&self.name.nic);
        if !left.is_empty() {
            let made = left
                .iter()
                .take(8)
                .map(|(object, made)| (format!("a live {object} was made"), *made));
            let violation = Violation {
                kind: FindingKind::Leak,
                summary: format!(
                    "a device is closed while {} of its objects are alive",
                    left.len()
                ),
                evidence: made.collect(),
            };
            self.state.wire.reporter.violation(violation, Severity::Warning);
        }
    }
}

entries! {
    #[unsafe(no_mangle)]
    fn ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device {
        let devices = Setup::get().map(devices);
        if let Some(count) = count.as_mut() {
            *count = devices.unwrap_or_default().len() as c_int;
        }
        or_null(devices.ok_or(Errno::ENOSYS).and_then(|devices| {
            let list = libc::calloc(devices.len() + 1, size_of::<usize>()).cast::<*mut ibv_device>();
            list.as_ref().ok_or(Errno::ENOMEM)?;
            for (index, device) in devices.iter().enumerate() {
                list.add(index).write(ptr::from_ref(device).cast_mut().cast());
            }
            Ok(list)
        }))
    }

    #[unsafe(no_mangle)]
    fn ibv_free_device_list(list: *mut c_void) {
        libc::free(list);
    }

    #[unsafe(no_mangle)]
    fn ibv_get_device_name(device: *mut ibv_device) -> *const c_char {
        (&raw const (*device).name).cast()
    }

    #[unsafe(no_mangle)]
    fn ibv_get_device_guid(device: *mut ibv_device) -> u64 {
        (*device.cast::<Device>()).guid.to_be()
    }

    #[unsafe(no_mangle)]
    fn ibv_get_device_index(device: *mut ibv_device) -> c_int {
        (*device.cast::<Device>()).index as c_int
    }

    #[unsafe(no_mangle)]
    fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
        or_null(attempt("ibv_open_device", |_, state| open(state, device)))
    }

    #[unsafe(no_mangle)]
    fn ibv_close_device(context: *mut ibv_context) -> c_int {
        minus_one(call("ibv_close_device", context, |call| {
            call.close();
            Ok(())
        }))
    }

    // The NIC follows a process's own pages, so a fork needs no care.
    #[unsafe(no_mangle)]
    fn ibv_fork_init() -> c_int {
        0
    }

    #[unsafe(no_mangle)]
    fn ibv_is_fork_initialized() -> ibv_fork_status {
        IBV_FORK_UNNEEDED
    }
}
