//! Calls that fail as on a device without the feature, which the user is told once.

use std::ffi::{c_int, c_void};

use gdrkit::backend::Errno;
use ibverbs_sys::{ibv_mw, ibv_mw_type, ibv_pd};

use super::{Failure, attempt, minus_one, or_null, status};
use crate::caller::entries;

fn refuse<T>(verb: &str, feature: &str) -> Result<*mut T, Errno> {
    attempt(verb, |_, _| Err(Failure::unsupported(feature)))
}

/// They ignore their arguments, so they declare none.
macro_rules! refusals {
    (#[$attribute:meta] $($name:ident -> $type:ty, $way:ident: $feature:literal;)*) => {
        entries! {$(
            #[$attribute]
            fn $name() -> $type {
                $way(refuse::<c_void>(stringify!($name), $feature))
            }
        )*}
    };
}

type Object = *mut c_void;

refusals! {
    #[unsafe(no_mangle)]
    ibv_create_ah -> Object, or_null: "UD queue pairs";
    ibv_create_ah_from_wc -> Object, or_null: "UD queue pairs";
    ibv_init_ah_from_wc -> c_int, minus_one: "UD queue pairs";
    ibv_destroy_ah -> c_int, status: "UD queue pairs";
    ibv_resolve_eth_l2_from_gid -> c_int, status: "Ethernet addresses";
    ibv_attach_mcast -> c_int, status: "multicast";
    ibv_detach_mcast -> c_int, status: "multicast";
    ibv_rereg_mr -> c_int, minus_one: "re-registration";
    ibv_resize_cq -> c_int, status: "resizing of completion queues";
    ibv_query_ece -> c_int, status: "enhanced connection establishment";
    ibv_set_ece -> c_int, status: "enhanced connection establishment";
    ibv_import_device -> Object, or_null: "objects shared between processes";
    ibv_import_pd -> Object, or_null: "objects shared between processes";
    ibv_import_mr -> Object, or_null: "objects shared between processes";
    ibv_import_dm -> Object, or_null: "objects shared between processes";
    ibv_unimport_pd -> c_int, status: "objects shared between processes";
    ibv_unimport_mr -> c_int, status: "objects shared between processes";
    ibv_unimport_dm -> c_int, status: "objects shared between processes";
}

refusals! {
    #[doc = "An extended operation."]
    ibv_advise_mr -> c_int, status: "on-demand paging";
    ibv_alloc_null_mr -> Object, or_null: "null regions";
    ibv_create_counters -> Object, or_null: "flow counters";
    ibv_alloc_dm -> Object, or_null: "device memory";
    ibv_modify_qp_rate_limit -> c_int, status: "rate limits";
    ibv_alloc_parent_domain -> Object, or_null: "thread or parent domains";
    ibv_alloc_td -> Object, or_null: "thread or parent domains";
    ibv_modify_cq -> c_int, status: "moderation of completion events";
    ibv_create_wq -> Object, or_null: "work queues";
    ibv_query_rt_values_ex -> c_int, status: "clock";
    ibv_create_flow -> Object, or_null: "flow steering";
    ibv_create_srq_ex -> Object, or_null: "XRC or tag matching";
    ibv_open_xrcd -> Object, or_null: "XRC or tag matching";
}

/// With their places in `verbs_context`.
pub const EXTENDED: [(usize, *const ()); 13] = [
    (1, ibv_advise_mr as _),
    (2, ibv_alloc_null_mr as _),
    (5, ibv_create_counters as _),
    (8, ibv_alloc_dm as _),
    (13, ibv_modify_qp_rate_limit as _),
    (14, ibv_alloc_parent_domain as _),
    (16, ibv_alloc_td as _),
    (17, ibv_modify_cq as _),
    (23, ibv_create_wq as _),
    (24, ibv_query_rt_values_ex as _),
    (30, ibv_create_flow as _),
    (35, ibv_create_srq_ex as _),
    (36, ibv_open_xrcd as _),
];

/// librdmacm says `ENODEV` on a machine without its device.
fn no_connection_manager(verb: &str) -> Result<Object, Errno> {
    refuse(verb, "connection manager (rdma_cm)").or(Err(Errno::ENODEV))
}

entries! {
    fn alloc_mw(_pd: *mut ibv_pd, _kind: ibv_mw_type) -> *mut ibv_mw {
        or_null(refuse("ibv_alloc_mw", "memory windows"))
    }

    // Every use of librdmacm starts with one of these.
    #[unsafe(no_mangle)]
    fn rdma_create_event_channel() -> Object {
        or_null(no_connection_manager("rdma_create_event_channel"))
    }

    #[unsafe(no_mangle)]
    fn rdma_create_id() -> c_int {
        minus_one(no_connection_manager("rdma_create_id"))
    }

    #[unsafe(no_mangle)]
    fn rdma_getaddrinfo() -> c_int {
        minus_one(no_connection_manager("rdma_getaddrinfo"))
    }

    #[unsafe(no_mangle)]
    fn rdma_get_devices(count: *mut c_int) -> Object {
        if let Some(count) = count.as_mut() {
            *count = 0;
        }
        or_null(no_connection_manager("rdma_get_devices"))
    }
}
