//! The names of libibverbs' enumerations, for programs that look them up with `dlsym`.

use std::ffi::{CStr, c_char, c_uint};

macro_rules! names {
    ($($function:ident: [$($name:literal),* $(,)?];)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $function(value: c_uint) -> *const c_char {
            const NAMES: &[&CStr] = &[$($name),*];
            NAMES.get(value as usize).unwrap_or(&c"unknown").as_ptr()
        }
    )*};
}

names! {
    ibv_node_type_str: [c"unknown", c"InfiniBand channel adapter"];
    ibv_port_state_str: [
        c"no state change (NOP)", c"down", c"init", c"armed", c"active", c"active defer",
    ];
    ibv_wc_status_str: [
        c"success", c"local length error", c"local QP operation error",
        c"local EE context operation error", c"local protection error",
        c"Work Request Flushed Error", c"memory management operation error", c"bad response error",
        c"local access error", c"remote invalid request error", c"remote access error",
        c"remote operation error", c"transport retry counter exceeded",
        c"RNR retry counter exceeded", c"local RDD violation error", c"remote invalid RD request",
        c"aborted error", c"invalid EE context number", c"invalid EE context state", c"fatal error",
        c"response timeout error", c"general error",
    ];
    ibv_event_type_str: [
        c"CQ error", c"local work queue catastrophic error",
        c"invalid request local work queue error", c"local access violation work queue error",
        c"communication established", c"send queue drained", c"path migrated",
        c"path migration request error", c"local catastrophic error", c"port active", c"port error",
        c"LID change", c"P_Key change", c"SM change", c"SRQ catastrophic error",
        c"SRQ limit reached", c"last WQE reached", c"client reregistration", c"GID table change",
    ];
}
