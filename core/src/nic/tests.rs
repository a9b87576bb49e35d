//! The calls that a `Nic` makes, seen through the mocks.

use std::sync::{Arc, Mutex};

use rstest::rstest;

use super::{GpuRoute, Nic, NicError, NicSettings, QpAddress, best_gid};
use crate::backend::gpu::{DmaBuf, MemoryKind, PointerInfo};
use crate::backend::host::Memlock;
use crate::backend::verbs::GidKind::{self, RoceV1, RoceV2};
use crate::backend::verbs::{Access, Keys, QpAttributes};
use crate::backend::{DeviceError, Errno, Ptr, Span};
use crate::mock::{MockBackend, MockGpu, MockVerbs};
use crate::viability::tests::machine::{Machine, gid};

const SPAN: Span = Ptr::from_address(0x7000_1200).span(0x1000);

fn open(machine: &Machine, expect: impl FnOnce(&mut MockGpu, &mut MockVerbs)) -> Nic<MockBackend> {
    let (host, mut gpu, mut verbs) = machine.mocks();
    verbs.expect_qp_number().returning(|qp| *qp as u32);
    verbs.expect_keys().return_const(Keys::default());
    expect(&mut gpu, &mut verbs);
    let backend = MockBackend::new(host, gpu, verbs);
    Nic::open(&backend, "mlx5_0", &machine.settings.nic).unwrap()
}

fn address(machine: &Machine, qp: u64) -> QpAddress {
    open(machine, |_, _| {}).address(&qp)
}

/// The attributes of the moves to ready-to-receive and to ready-to-send.
fn connect(machine: &Machine, qp: u64, peer: &QpAddress) -> Result<Vec<QpAttributes>, NicError> {
    let moves = Arc::new(Mutex::new(Vec::new()));
    let seen = Arc::clone(&moves);
    let nic = open(machine, |_, verbs| {
        verbs.expect_modify_qp().returning(move |_, attributes| {
            seen.lock().unwrap().push(*attributes);
            Ok(())
        });
    });
    nic.connect(&qp, peer)?;
    Ok(moves.lock().unwrap().clone())
}

fn gpu_memory(gpu: &mut MockGpu, rdma_capable: bool) {
    gpu.expect_pointer_info().return_const(Ok(PointerInfo {
        kind: MemoryKind::Gpu(0),
        range: SPAN,
        buffer_id: 1,
        rdma_capable,
    }));
}

fn register(nic: &Nic<MockBackend>, kind: MemoryKind) -> Result<Option<GpuRoute>, NicError> {
    // SAFETY: the mocks touch no memory.
    let registration = unsafe { nic.register(SPAN, kind, Access::ALL_RIGHTS) };
    registration.map(|registration| registration.gpu_route())
}

fn refusal(errno: Errno) -> Result<u64, DeviceError> {
    Err(DeviceError::new("ibv_reg_mr", errno))
}

#[rstest]
#[case(&[(RoceV1, "fe80::1"), (RoceV2, "fe80::1"), (RoceV1, "::ffff:10.0.0.1"), (RoceV2, "::ffff:10.0.0.1")], 3)]
#[case(&[(RoceV2, "::ffff:169.254.0.1"), (RoceV2, "fd00::1")], 1)]
#[case(&[(RoceV2, "fd00::1"), (RoceV2, "::ffff:10.0.0.1"), (RoceV2, "::ffff:10.0.0.2")], 1)]
#[case(&[(RoceV1, "fe80::1"), (RoceV2, "fe80::1")], 1)]
fn the_gid_that_reaches_furthest_is_chosen(#[case] table: &[(GidKind, &str)], #[case] best: u8) {
    let entries = (0..).zip(table).map(|(index, &(kind, ip))| gid(index, kind, ip));
    assert_eq!(best_gid(&entries.collect::<Vec<_>>()).unwrap().index, best);
}

#[rstest]
#[case(NicSettings { gid_index: Some(9), ..NicSettings::default() }, "no GID at index 9; its table holds 0: InfiniBand")]
#[case(NicSettings { retry_count: 8, ..NicSettings::default() }, "retry_count is 8")]
#[case(NicSettings { max_mtu_bytes: 1500, ..NicSettings::default() }, "max_mtu_bytes is 1500")]
fn settings_that_do_not_fit_are_refused(#[case] settings: NicSettings, #[case] message: &str) {
    let error = Nic::open(&Machine::healthy().backend(), "mlx5_0", &settings).unwrap_err();
    assert!(error.to_string().contains(message), "{error}");
}

#[test]
fn both_ends_agree_on_the_mtu_and_the_sequence_numbers() {
    let a = Machine::with(|m| m.make_roce(0));
    let mut b = a.clone();
    (b.ports[0].info.mtu_bytes, b.ports[0].info.lid) = (1024, 2);
    let at_a = connect(&a, 11, &address(&b, 22)).unwrap();
    let at_b = connect(&b, 22, &address(&a, 11)).unwrap();
    assert_eq!([at_a[0].mtu_bytes, at_b[0].mtu_bytes], [Some(1024); 2]);
    assert_eq!((at_a[1].send_psn, at_b[1].send_psn), (at_b[0].recv_psn, at_a[0].recv_psn));
    assert_ne!(at_a[1].send_psn, at_b[1].send_psn);
    let route = at_a[0].peer.unwrap().route.unwrap();
    assert_eq!((route.source_gid_index, route.hop_limit), (3, 255));
}

#[test]
fn unlike_ports_are_refused_naming_both() {
    let roce = address(&Machine::with(|m| m.make_roce(0)), 1);
    let message = connect(&Machine::healthy(), 2, &roce).unwrap_err().to_string();
    assert!(message.contains("(InfiniBand, LID 1)") && message.contains("(Ethernet, RoCE v2"));
}

#[test]
fn an_impossible_address_reaches_no_device() {
    let mut peer = address(&Machine::healthy(), 1);
    peer.port.max_message_bytes = 0;
    let refused = open(&Machine::healthy(), |_, _| {}).connect(&2, &peer);
    assert!(matches!(refused, Err(NicError::BadPeerAddress { .. })));
}

#[rstest]
#[case(4096, 0x7000_1000, 0x2000)]
#[case(65536, 0x7000_0000, 0x1_0000)]
fn a_dmabuf_covers_whole_host_pages(#[case] page: u64, #[case] first: u64, #[case] len: u64) {
    let machine = Machine::with(|m| m.facts.page_bytes = Some(page));
    let nic = open(&machine, |gpu, verbs| {
        gpu_memory(gpu, true);
        gpu.expect_set_sync_memops().once().return_const(Ok(()));
        gpu.expect_export_dmabuf()
            .withf(move |pages| *pages == Ptr::from_address(first).span(len))
            .returning(|_| Ok(DmaBuf { fd: 5 }));
        verbs
            .expect_register_dmabuf()
            .withf(move |_, _, offset, span, _| first + offset == SPAN.address() && *span == SPAN)
            .return_const(Ok(1));
        gpu.expect_close_dmabuf().once().return_const(());
    });
    assert_eq!(register(&nic, MemoryKind::Gpu(0)), Ok(Some(GpuRoute::DmaBuf)));
}

#[test]
fn a_refused_dmabuf_is_closed_and_peermem_is_tried() {
    let nic = open(&Machine::healthy(), |gpu, verbs| {
        gpu_memory(gpu, true);
        gpu.expect_set_sync_memops().return_const(Ok(()));
        gpu.expect_export_dmabuf().returning(|_| Ok(DmaBuf { fd: 5 }));
        verbs.expect_register_dmabuf().return_const(refusal(Errno::EINVAL));
        gpu.expect_close_dmabuf().once().return_const(());
        verbs.expect_register().once().return_const(Ok(1));
    });
    assert_eq!(register(&nic, MemoryKind::Gpu(0)), Ok(Some(GpuRoute::PeerMemory)));
}

#[test]
fn pool_memory_is_refused_before_the_nic_sees_it() {
    let nic = open(&Machine::healthy(), |gpu, _| gpu_memory(gpu, false));
    let refused = register(&nic, MemoryKind::Gpu(0));
    assert_eq!(refused, Err(NicError::NotRdmaCapable { span: SPAN }));
}

#[rstest]
#[case(MemoryKind::Host, "may lock 1024 bytes in all and asked for 4096 more")]
#[case(MemoryKind::Gpu(0), "BAR1 window of 2048 bytes")]
fn a_refusal_names_the_limit_behind_it(#[case] kind: MemoryKind, #[case] message: &str) {
    let machine = Machine::with(|m| {
        m.facts.memlock = Memlock::Bytes(1024);
        m.facts.gpus[0].bar1_bytes = Some(2048);
        m.ports[0].dmabuf = false;
    });
    let nic = open(&machine, |gpu, verbs| {
        gpu_memory(gpu, true);
        gpu.expect_set_sync_memops().return_const(Ok(()));
        verbs.expect_register().return_const(refusal(Errno::ENOMEM));
    });
    let error = register(&nic, kind).unwrap_err();
    assert!(error.to_string().contains(message), "{error}");
}
