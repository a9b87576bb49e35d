//! Reading topologies, their paths, and the choice of NICs.

mod matching;
mod nccl_xml;
mod smi;
mod sysfs;

use gdrkit::topology::{Device, Topology};

/// The path from a GPU to each NIC, such as `PIX SYS`.
fn nic_paths(topology: &Topology, gpu: usize) -> String {
    let nics = 0..topology.nics().len();
    let paths = nics.map(|nic| topology.path(Device::Nic(nic), Device::Gpu(gpu)).to_string());
    paths.collect::<Vec<_>>().join(" ")
}

fn nic_names(topology: &Topology) -> Vec<&str> {
    topology.nics().iter().map(|nic| &*nic.name).collect()
}

#[track_caller]
fn assert_refused(text: &str, reason: &str) {
    let error = Topology::parse(text).unwrap_err().to_string();
    assert!(error.starts_with(reason), "{error}");
}

/// Properties run on a fixed seed.
fn fixed_seed() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
