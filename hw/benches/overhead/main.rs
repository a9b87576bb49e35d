//! What the traits cost over the bare calls: `cargo bench -p gdrkit-hw --features rdma --bench overhead`.
//!
//! The differences are a few nanoseconds, less than a machine drifts between two criterion runs. So
//! short batches of the two forms alternate, and each figure is a median over the pairs of batches.
//!
//! The arguments `cuda` and `verbs` pick a half. With `--check`, a missed target exits 1.

mod cuda;
mod pairs;
#[cfg(feature = "rdma")]
mod verbs;

use std::error::Error;
use std::process::ExitCode;

use pairs::Table;

type Result<T = (), E = Box<dyn Error>> = std::result::Result<T, E>;

fn main() -> Result<ExitCode> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let given = |word| arguments.iter().any(|argument| argument == word);
    let both = !given("cuda") && !given("verbs");
    let mut table = Table::start();
    if both || given("verbs") {
        #[cfg(feature = "rdma")]
        verbs::measure(&mut table)?;
        #[cfg(not(feature = "rdma"))]
        println!("verbs: skipped, built without `rdma`");
    }
    if both || given("cuda") {
        cuda::measure(&mut table)?;
    }
    Ok(ExitCode::from(u8::from(given("--check") && table.missed())))
}
