//! Badly set-up machines, each in a line, and how their devices fail.

use gdrkit::backend::Errno;
use gdrkit::backend::verbs::{Access, QpAttributes, Status};
use gdrkit::prelude::*;
use gdrkit_sim::{Cluster, Defect, FindingKind, Sim};
use rstest::rstest;

use crate::lab::*;

#[rstest]
#[case::e01_no_peer_memory(Defect::NoPeerMemory, true, Errno::EFAULT, "peer-memory module")]
#[case::e02_memlock(Defect::Memlock(8 << 20), false, Errno::ENOMEM, "locked-memory limit")]
#[case::e07_small_bar1(Defect::Bar1(256 << 20), true, Errno::ENOMEM, "BAR1")]
fn registration_is_refused(
    #[case] defect: Defect,
    #[case] on_gpu: bool,
    #[case] errno: Errno,
    #[case] why: &str,
) {
    let register = |sim: Sim| {
        sim.run(|rank| {
            let lab = Lab::new(rank);
            let span =
                if on_gpu { lab.gpu.alloc(0, 512 << 20) } else { lab.gpu.alloc_pinned(64 << 20) };
            unsafe { lab.verbs.register(&lab.domain, lab.own(span.unwrap()), Access::empty()) }
                .err()
        })
    };
    let error = register(one().defect(defect)).remove(0).unwrap();
    assert!(error.is(errno) && error.to_string().contains(why), "{error}");
    assert_eq!(register(one()), [None]);
}

#[rstest]
#[case::e03_acs(Defect::AcsRedirect, "ACS")]
#[case::e04_iommu(Defect::IommuTranslates, "IOMMU")]
fn gpu_memory_registers_and_cannot_be_reached(#[case] defect: Defect, #[case] why: &str) {
    let finding = caught(one().defect(defect), FindingKind::FailedRequest, |lab| {
        lab.write(&lab.loopback(), lab.on_gpu(LEN), lab.on_host(LEN).remote());
        assert_eq!(lab.next(), Err(Status::LocalProtection));
    });
    says(&finding, &[why]);
}

/// Connects with the GID at `index`, and writes once.
fn write_with_gid(sim: Sim, index: usize) -> Result<(), String> {
    let mut results = sim.run(|rank| {
        let lab = Lab::new(rank);
        let (qp, x, mut address) = (lab.new_qp(&lab.cq, 4), lab.on_host(16), lab.address());
        let gids = lab.verbs.query_gids(&lab.device, 1).unwrap();
        let own = gids[index.min(gids.len() - 1)];
        let (lid, gid, number, target) =
            lab.swap((address.lid, own.gid, lab.verbs.qp_number(&qp), x.remote()));
        address.lid = lid;
        address
            .route
            .iter_mut()
            .for_each(|route| (route.gid, route.source_gid_index) = (gid, own.index));
        let moves = [
            QpAttributes::to_init(1, Access::ALL_RIGHTS),
            QpAttributes::to_ready_to_receive(address, number, 1024),
            QpAttributes::to_ready_to_send(),
        ];
        let connected = moves
            .iter()
            .try_for_each(|step| lab.verbs.modify_qp(&qp, step))
            .map_err(|error| error.to_string());
        lab.swap(());
        let written = connected.and_then(|()| {
            lab.write(&qp, x.part(8, 8), target);
            lab.next().map(drop).map_err(|status| status.to_string())
        });
        lab.swap(());
        written
    });
    results.remove(0)
}

#[test]
fn e05_wrong_gid_index() {
    let routed =
        Sim::new(Cluster::preset("pcie-roce").gpus_per_node(1)).defect(Defect::RoutedEthernet);
    assert!(write_with_gid(routed.clone(), 1).unwrap_err().contains("ETIMEDOUT"));
    assert!(write_with_gid(routed.clone(), 2).unwrap_err().contains("RETRY_EXC_ERR"));
    assert_eq!(write_with_gid(routed, 3), Ok(()));
}

#[test]
fn e06_mtu_differs_between_peers() {
    let sim = two().defect(Defect::PortMtu { node: 1, mtu_bytes: 1024 });
    let finding = caught(sim.clone(), FindingKind::MtuMismatch, |lab| {
        let mtu = lab.verbs.query_port(&lab.device, 1).unwrap().mtu_bytes;
        let (qp, x) = (
            lab.connect_with(lab.new_qp(&lab.cq, 4), |receive, _| receive.mtu_bytes = Some(mtu)),
            lab.on_host(8192),
        );
        let target = lab.swap(x.remote());
        if lab.is_a() {
            [512, 8192].into_iter().for_each(|len| lab.write(&qp, x.part(0, len), target));
            assert_eq!(
                [lab.next().err(), lab.next().err()],
                [None, Some(Status::RemoteInvalidRequest)]
            );
        }
    });
    says(&finding, &["4096", "1024"]);
    assert_eq!(write_with_gid(sim, 0), Ok(()));
}

#[test]
fn e08_infiniband_and_roce_are_paired() {
    let mixed = two().defect(Defect::EthernetPort { node: 1, nic: 0 });
    assert!(write_with_gid(mixed.clone(), 3).is_err());
    assert_eq!(write_with_gid(mixed.defect(Defect::EthernetPort { node: 0, nic: 0 }), 3), Ok(()));
}

#[rstest]
#[case(two().defect(Defect::SameHostName("worker")), false)]
#[case(Sim::new(cluster(1).gpus_per_node(2)).defect(Defect::IsolatedContainers), false)]
#[case(Sim::new(cluster(1).gpus_per_node(2)), true)]
fn e09_host_name_is_not_identity(#[case] sim: Sim, #[case] shares: bool) {
    sim.run(|rank| {
        let lab = Lab::new(rank);
        let (own, (_export, handle)) =
            (lab.host.identity(), lab.gpu.export(lab.on_gpu(LEN).span.ptr).unwrap());
        let (far, handle) = lab.swap((own.clone(), handle));
        assert_eq!((own.host_name == far.host_name, own.can_share_memory(&far)), (true, shares));
        let imported =
            lab.gpu.import(0, &handle).and_then(|span| unsafe { lab.gpu.close_import(span.ptr) });
        assert_eq!(imported.is_ok(), shares);
        lab.swap(());
    });
}

#[rstest]
#[case::e10_no_device_nodes(Defect::DeviceNodes(0), 8, 0)]
#[case::e10_some_device_nodes(Defect::DeviceNodes(2), 8, 2)]
#[case::e11_no_providers(Defect::NoProviders, 0, 0)]
fn the_kernel_lists_nics_that_cannot_be_used(
    #[case] defect: Defect,
    #[case] listed: usize,
    #[case] opened: usize,
) {
    one().defect(defect).run(|rank| {
        let (verbs, facts) = (rank.backend().verbs(), rank.backend().host().facts());
        assert_eq!((facts.nics.len(), verbs.device_names().unwrap().len()), (8, listed));
        assert_eq!(facts.nics.iter().filter(|nic| verbs.open(&nic.name).is_ok()).count(), opened);
    });
}
