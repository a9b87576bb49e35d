//! Completion channels and asynchronous events.

use std::ffi::{c_int, c_uint, c_void};

use gdrkit::backend::Errno;
use gdrkit::backend::verbs::AsyncEvent;
use gdrkit_sim::nic::Object;
use ibverbs_sys::*;

use super::{Call, call, minus_one, or_null, status};
use crate::caller::entries;
use crate::process::events::Bell;

/// Waits without the lock for a token on `fd`, until `take` finds an event for one.
fn wait<Raw, T>(
    verb: &str,
    (handle, fd): (*mut Raw, c_int),
    take: impl Fn(&mut Call<'_>) -> Option<T>,
) -> Result<T, Errno> {
    call(verb, handle, |_| Ok(()))?;
    loop {
        Bell::wait(fd)?;
        if let Some(event) = call(verb, handle, |call| Ok(take(call)))? {
            return Ok(event);
        }
    }
}

fn raw_event(event: AsyncEvent, about: *mut ()) -> ibv_async_event {
    let (event_type, port) = match event {
        AsyncEvent::QpFatal { .. } => (IBV_EVENT_QP_FATAL, None),
        AsyncEvent::QpRequestError { .. } => (IBV_EVENT_QP_REQ_ERR, None),
        AsyncEvent::QpAccessError { .. } => (IBV_EVENT_QP_ACCESS_ERR, None),
        AsyncEvent::CommunicationEstablished { .. } => (IBV_EVENT_COMM_EST, None),
        AsyncEvent::SendQueueDrained { .. } => (IBV_EVENT_SQ_DRAINED, None),
        AsyncEvent::LastReceiveReached { .. } => (IBV_EVENT_QP_LAST_WQE_REACHED, None),
        AsyncEvent::CqError => (IBV_EVENT_CQ_ERR, None),
        AsyncEvent::SrqError => (IBV_EVENT_SRQ_ERR, None),
        AsyncEvent::SrqLimitReached => (IBV_EVENT_SRQ_LIMIT_REACHED, None),
        AsyncEvent::PortActive { port } => (IBV_EVENT_PORT_ACTIVE, Some(port)),
        AsyncEvent::PortError { port } => (IBV_EVENT_PORT_ERR, Some(port)),
        AsyncEvent::GidChange { port } => (IBV_EVENT_GID_CHANGE, Some(port)),
        AsyncEvent::DeviceFatal => (IBV_EVENT_DEVICE_FATAL, Some(0)),
        AsyncEvent::Other(other) => (other, Some(0)),
    };
    let mut raw = ibv_async_event { event_type, ..Default::default() };
    match port {
        Some(port) => raw.element.port_num = port.into(),
        // The union's pointers all lie in one place.
        None => raw.element.qp = about.cast(),
    }
    raw
}

entries! {
    #[unsafe(no_mangle)]
    fn ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel {
        or_null(call("ibv_create_comp_channel", context, |call| {
            let bell = Bell::new()?;
            let channel = ibv_comp_channel { context, fd: bell.fd(), refcnt: 0 };
            let (model, wire) = call.model();
            let id = model.create_notifier(wire)?;
            call.nic().events.channels.insert(id, bell);
            Ok(call.hand_out(Object::Notifier(id), channel))
        }))
    }

    #[unsafe(no_mangle)]
    fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int {
        status(call("ibv_destroy_comp_channel", channel, |call| call.destroy()))
    }

    #[unsafe(no_mangle)]
    fn ibv_get_cq_event(
        channel: *mut ibv_comp_channel,
        cq: *mut *mut ibv_cq,
        cq_context: *mut *mut c_void,
    ) -> c_int {
        minus_one(wait("ibv_get_cq_event", (channel, (*channel).fd), |call| {
            let id = call.id();
            call.nic().events.channels.get_mut(&id)?.spend();
            let (model, wire) = call.model();
            let queue = Object::Cq(model.next_cq_event(wire, id)?);
            let raw = call.state.handles.address_of(call.name.nic, Some(queue))?.cast::<ibv_cq>();
            cq.write(raw);
            cq_context.write((*raw).cq_context);
            Some(())
        }))
    }

    #[unsafe(no_mangle)]
    fn ibv_ack_cq_events(cq: *mut ibv_cq, count: c_uint) {
        status(call("ibv_ack_cq_events", cq, |call| {
            let id = call.id();
            call.nic().model.ack_cq_events(id, count);
            Ok(())
        }));
    }

    #[unsafe(no_mangle)]
    fn ibv_get_async_event(context: *mut ibv_context, event: *mut ibv_async_event) -> c_int {
        minus_one(wait("ibv_get_async_event", (context, (*context).async_fd), |call| {
            let events = &mut call.nic().events;
            events.bell.spend();
            let (next, about) = events.waiting.pop_front()?;
            event.write(raw_event(next, call.state.handles.address_of(call.name.nic, about)?));
            Some(())
        }))
    }

    // Nothing waits for it: a destroyed object stays readable for a thread that holds its event.
    #[unsafe(no_mangle)]
    fn ibv_ack_async_event(_event: *mut ibv_async_event) {}
}
