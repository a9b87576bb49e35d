//! A hash that is the same in every process, release and machine, as `std`'s is not.

use serde::Serialize;

/// XXH3 of a value's postcard form.
pub(crate) fn digest(value: &impl Serialize) -> u64 {
    let bytes = postcard::to_stdvec(value).expect("plain data serialises");
    xxhash_rust::xxh3::xxh3_64(&bytes)
}
