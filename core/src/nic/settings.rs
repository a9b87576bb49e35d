//! The choices that a fabric's operator may need to make.

use super::{GpuRoute, NicError};

/// How a [`Nic`](super::Nic) addresses, connects and registers. The defaults cross a routed RoCE
/// fabric, and give up on a dead path after about 30 s.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NicSettings {
    /// The GID table's entry to use, in place of [`best_gid`](super::best_gid).
    pub gid_index: Option<u8>,
    /// The index of the partition key.
    pub pkey_index: u16,
    /// The service level, 0 to 15.
    pub service_level: u8,
    /// The traffic class: on RoCE v2, the DSCP times four.
    pub traffic_class: u8,
    /// How many routers a packet may cross.
    pub hop_limit: u8,
    /// A limit on the path MTU below the port's own: 256, 512, 1024, 2048 or 4096.
    pub max_mtu_bytes: u32,
    /// An unanswered request is repeated after 4.096 µs × 2^timeout; 0 to 31, and 0 is never (V30).
    pub timeout: u8,
    /// How often it is repeated, 0 to 7. Soft-RoCE takes 7 for endless (V30).
    pub retry_count: u8,
    /// How often a request that finds no receive is repeated, 0 to 7; 7 is for ever (V29).
    pub rnr_retry: u8,
    /// How long the peer waits before that, encoded, 0 to 31 (V29).
    pub min_rnr_timer: u8,
    /// A limit on reads and atomics in flight on a queue pair, below the device's own (V19).
    pub max_rd_atomic: u8,
    /// The only way to register GPU memory. `None` tries dma-buf, then a peer-memory module.
    pub gpu_route: Option<GpuRoute>,
}

impl Default for NicSettings {
    fn default() -> Self {
        Self {
            gid_index: None,
            pkey_index: 0,
            service_level: 0,
            traffic_class: 0,
            hop_limit: 255,
            max_mtu_bytes: 4096,
            timeout: 20,
            retry_count: 6,
            rnr_retry: 7,
            min_rnr_timer: 12,
            max_rd_atomic: 16,
            gpu_route: None,
        }
    }
}

impl NicSettings {
    /// Drivers cut these fields down to their width on the wire without a word.
    pub(super) fn check(&self) -> Result<(), NicError> {
        let refuse = |name, value, allowed| Err(NicError::Setting { name, value, allowed });
        for (name, value, most, allowed) in [
            ("service_level", self.service_level, 15, "0 to 15"),
            ("timeout", self.timeout, 31, "0 to 31"),
            ("retry_count", self.retry_count, 7, "0 to 7"),
            ("rnr_retry", self.rnr_retry, 7, "0 to 7"),
            ("min_rnr_timer", self.min_rnr_timer, 31, "0 to 31"),
        ] {
            if value > most {
                return refuse(name, value.into(), allowed);
            }
        }
        if !is_mtu(self.max_mtu_bytes) {
            let allowed = "256, 512, 1024, 2048 or 4096";
            return refuse("max_mtu_bytes", self.max_mtu_bytes, allowed);
        }
        Ok(())
    }
}

pub(super) fn is_mtu(bytes: u32) -> bool {
    bytes.is_power_of_two() && (256..=4096).contains(&bytes)
}
