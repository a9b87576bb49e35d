//! What `gdrkit bench workspace` measures.

use serde::{Deserialize, Serialize};

/// The allocator's figures on one trace. Bytes are those of the first pass over it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Allocator {
    /// Real CPU time for one allocation and its release, on either backend.
    pub ns_per_pair: f64,
    /// The most bytes that the trace holds at once.
    pub peak_live_bytes: u64,
    /// The most bytes taken from the device at once.
    pub peak_reserved_bytes: u64,
    /// The same, in the second half of the trace's steps.
    pub steady_reserved_bytes: u64,
    /// How often memory was mapped, unmapped, allocated or freed in that second half.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub steady_driver_calls: Option<u64>,
    /// How many pages were given up in one place for use in another.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remapped_pages: Option<u64>,
    /// The most bytes taken from the device at once in any pass, the warm ones included.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warm_peak_reserved_bytes: Option<u64>,
    /// The time of a pair in the first pass, which takes the memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_pass_ns_per_pair: Option<f64>,
    /// The time of a warm pair whose buffer is dropped, as any thread may, instead of freed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dropping_ns_per_pair: Option<f64>,
    /// Separate estimates of `ns_per_pair`, for `gdrkit compare`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub samples_ns: Vec<f64>,
    /// Live and reserved bytes along the trace. A few hundred samples are enough.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub timeline: Vec<TimelineSample>,
    /// Other allocators on the same trace, in the same run.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub peers: Vec<AllocatorPeer>,
}

/// The allocator's state after some of a trace's events.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TimelineSample {
    /// How many events have been replayed.
    pub event: u64,
    /// The bytes that the trace holds.
    pub live_bytes: u64,
    /// The bytes taken from the device.
    pub reserved_bytes: u64,
}

/// Another allocator's figures, as far as they are known.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct AllocatorPeer {
    /// Such as `cuMemAllocAsync`.
    pub name: String,
    /// Real CPU time for one allocation and its release.
    pub ns_per_pair: Option<f64>,
    /// The most bytes taken from the device at once.
    pub peak_reserved_bytes: Option<u64>,
    /// The same, in the second half of the trace's steps.
    pub steady_reserved_bytes: Option<u64>,
    /// The time of a pair in the first pass.
    pub first_pass_ns_per_pair: Option<f64>,
    /// The most bytes taken from the device at once in any pass.
    pub warm_peak_reserved_bytes: Option<u64>,
}
