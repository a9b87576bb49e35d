//! The published measurements: where each is from, and which description stands for its hardware.

/// A file of measurements.
pub struct Source {
    /// Its name, without the folder.
    pub file: &'static str,
    /// Who published it.
    pub origin: &'static str,
    pub treatment: Treatment,
}

pub enum Treatment {
    /// Every curve is held against this hardware.
    Whole(&'static Hardware),
    /// The same, where the middle sizes show a fault of the measurement.
    RateAndPlateau(&'static Hardware),
    LeftOut(&'static str),
}

/// A preset, and what a kind of machine is known to have instead.
pub struct Hardware {
    pub name: &'static str,
    pub preset: &'static str,
    /// How it differs, in words.
    pub difference: &'static str,
    /// The same as lines of a description.
    pub lines: &'static str,
}

const fn preset(name: &'static str) -> Hardware {
    Hardware { name, preset: name, difference: "", lines: "" }
}

const H100: Hardware = preset("h100-ndr");
const A100: Hardware = preset("a100-hdr");
const EDR: Hardware = preset("v100-edr");
const ROCE: Hardware = preset("pcie-roce");
const NDR200: Hardware = Hardware {
    name: "ndr200",
    preset: "h100-ndr",
    difference: "200 Gb/s ports",
    lines: "[nic]\ngbit_per_s = 200",
};
const IB100: Hardware = Hardware {
    name: "a100-ib100",
    preset: "a100-hdr",
    difference: "a 100 Gb/s port, and the GPU on the other socket",
    lines: "topology = '''
        GPU0  NIC0
GPU0     X    SYS
NIC0    SYS    X
'''
[nic]\ngbit_per_s = 100",
};
const A100_PAIRS: Hardware = Hardware {
    name: "a100-pairs",
    preset: "a100-hdr",
    difference: "4 GPUs in two NVLink pairs, each GPU on a NUMA node of its own",
    lines: "topology = '''
        GPU0  GPU1  GPU2  GPU3
GPU0     X    NV12  SYS   SYS
GPU1    NV12   X    SYS   SYS
GPU2    SYS   SYS    X    NV12
GPU3    SYS   SYS   NV12   X
'''",
};
pub const VARIANTS: [&Hardware; 3] = [&NDR200, &IB100, &A100_PAIRS];

const SUPERBENCH: &str = "github.com/microsoft/superbenchmark at 700d6501, tests/data";
const ACANERU: &str = "github.com/acaneru/installation at d4e0903, network-operator.md";
const XXRJUN: &str = "github.com/xxrjun/nccl-tests-cluster at 455de4f, cluster01";
const ZHANG: &str = "github.com/JingchaoZhang/JingchaoZhang.github.io at 13ee2f2, posts on Azure";
const DSTACK: &str = "github.com/dstackai/dstack at 511c318c8, examples of clusters";
const UNKNOWN: &str = "notes on GitHub; the repository was not identified";

#[rustfmt::skip]
pub fn sources() -> Vec<Source> {
    use Treatment::{LeftOut, RateAndPlateau, Whole};
    let source = |file, treatment, origin| Source { file, origin, treatment };
    vec![
        source("ib_write_bw-hdr200-cx6-host.txt", Whole(&A100), UNKNOWN),
        source("ib_write_bw-hdr200-host-loopback.txt", RateAndPlateau(&A100), SUPERBENCH),
        source("ib_send_bw-ndr200-cx7-host.txt", RateAndPlateau(&NDR200), "github.com/charlie0129/blog at 0eeda93, ib-perf-test"),
        source("ib_write_bw-ib100-cx6-host.txt", Whole(&IB100), ACANERU),
        source("ib_write_bw-ib100-cx6-a100-cuda.txt", Whole(&IB100), ACANERU),
        source("ib_write_bw-roce100-mtu1024-cuda.txt", Whole(&ROCE), "github.com/NVIDIA/cloud-native-docs at 52dcb7b8, gpu-operator-rdma.rst"),
        source("ib_send_lat-edr100-cx5-ud-host.txt", Whole(&EDR), UNKNOWN),
        source("h100-copies.csv", Whole(&H100), "measured by this project"),
        source("nccl-all_reduce-a100-1x8-oldformat.txt", Whole(&A100), SUPERBENCH),
        source("nccl-broadcast-a100-1x8-oldformat.txt", Whole(&A100), SUPERBENCH),
        source("nccl-alltoall-a100-1x8-oldformat.txt", Whole(&A100), SUPERBENCH),
        source("nccl-all_reduce-a100-2x8-hdr200.txt", Whole(&A100), ZHANG),
        source("nccl-all_reduce-a100pcie-1x4.txt", Whole(&A100_PAIRS), ZHANG),
        source("nccl-five-collectives-h100-1x8.txt", Whole(&H100), XXRJUN),
        source("nccl-all_reduce-sendrecv-h100-2x1.txt", Whole(&H100), XXRJUN),
        source("nccl-alltoall-sendrecv-h100-2x8.txt", Whole(&H100), XXRJUN),
        source("nccl-all_reduce-h100-2x8-ndr400.txt", Whole(&H100), DSTACK),
        source("nccl-all_reduce-h200-8x8-ndr400.txt", Whole(&H100), "docs.nebius.com/slurm-soperator/jobs/examples/nccl-all-reduce"),
        source("nccl-all_gather-h100-2x8-tcpxo.txt", LeftOut("it is over GPUDirect-TCPXO, not verbs"), DSTACK),
    ]
}
