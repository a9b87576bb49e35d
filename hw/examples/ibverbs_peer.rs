//! Connects a gdrkit queue pair to one made by the safe `ibverbs` crate, and moves data every way.
//!
//! The peer shares no code with gdrkit and opens the NIC itself, so a mistake that both of gdrkit's
//! ends would make alike shows here. It uses the first NIC:
//! `cargo run -p gdrkit-hw --features rdma --example ibverbs_peer`.

use std::error::Error;
use std::time::Duration;

use gdrkit::Pattern;
use gdrkit::backend::gpu::MemoryKind;
use gdrkit::backend::verbs::{
    Access, Completion, Gid, Immediate, Operation, QpConfig, RecvRequest, Remote, RemoteKey,
    SendRequest, Work,
};
use gdrkit::nic::{Nic, NicSettings, PortAddress, QpAddress};
use gdrkit::prelude::*;
use gdrkit_hw::Hardware;

const LEN: usize = 100_000;
const PATIENCE: Duration = Duration::from_secs(20);

fn main() -> Result<(), Box<dyn Error>> {
    let hardware = Hardware::new();
    let (host, verbs) = (hardware.host(), hardware.verbs());
    let names = verbs.device_names()?;
    let nic =
        Nic::open(&hardware, names.first().ok_or("there is no NIC")?, &NicSettings::default())?;
    let buffer = host.alloc(LEN as u64)?;
    // SAFETY: the memory is never freed.
    let registration = unsafe { nic.register(buffer, MemoryKind::Host, Access::ALL_RIGHTS)? };
    let cq = nic.create_cq(8)?;
    let qp = nic.create_qp(&QpConfig::new(&cq, 4), Access::ALL_RIGHTS)?;
    let ours = nic.address(&qp);

    let context = ibverbs::devices()?.get(0).ok_or("there is no NIC")?.open()?;
    let (peer_cq, peer_domain) = (context.create_cq(8, 0)?, context.alloc_pd()?);
    let mut peer_buffer = peer_domain.allocate::<u8>(LEN)?;
    let prepared = peer_domain
        .create_qp(&peer_cq, &peer_cq, ibverbs::ibv_qp_type::IBV_QPT_RC)
        .set_access(ibverbs::ibv_access_flags(Access::ALL_RIGHTS.bits()))
        .set_gid_index(nic.gid().index.into())
        .set_rq_psn(ours.psn)
        .set_timeout(18)
        .build()?;
    let theirs = prepared.endpoint();
    let mut peer = prepared.handshake(ibverbs::QueuePairEndpoint {
        num: ours.qp,
        lid: ours.port.lid,
        gid: Some(ibverbs_sys::ibv_gid { raw: ours.port.gid.0 }.into()),
    })?;
    let gid = theirs.gid.ok_or("the peer has no GID")?;
    let port = PortAddress {
        lid: theirs.lid,
        gid: Gid(
            (u128::from(gid.subnet_prefix()) << 64 | u128::from(gid.interface_id())).to_be_bytes()
        ),
        max_rd_atomic: 1,
        ..ours.port
    };
    nic.connect(&qp, &QpAddress { port, qp: theirs.num, psn: 0 })?;

    let completed = || {
        let mut one = [Completion::EMPTY];
        let polled = || (verbs.poll(&cq, &mut one).unwrap() == 1).then_some(one[0].outcome);
        host.poll_until(host.now() + PATIENCE, polled).expect("gdrkit has a completion").unwrap()
    };
    let peer_completed = || {
        let polled = || peer_cq.poll(&mut [Default::default()]).unwrap().first().copied();
        let done =
            host.poll_until(host.now() + PATIENCE, polled).expect("the peer has a completion");
        assert_eq!(done.error(), None);
        done
    };
    let remote =
        Remote { address: peer_buffer.as_ptr() as u64, key: RemoteKey(peer_buffer.rkey().key) };
    let bytes = |seed| Pattern::seeded(seed).to_vec(LEN);
    let immediate = Immediate::new(0x0102_0304);

    // SAFETY: each request completes before its memory is touched again.
    unsafe {
        let perform = |operation, len| {
            let sges = [registration.sge(buffer.slice(0, len as u64))];
            verbs.post_send(&qp, &[SendRequest::signaled(1, operation, &sges)]).unwrap();
            completed()
        };
        for (seed, operation, expected) in [
            (1, Operation::Send, None),
            (2, Operation::SendWithImmediate(immediate), Some([1, 2, 3, 4])),
            (3, Operation::WriteWithImmediate(remote, immediate), Some([1, 2, 3, 4])),
        ] {
            host.write(buffer.ptr, &bytes(seed));
            peer.post_receive(&mut peer_buffer, .., seed)?;
            perform(operation, LEN);
            let received = peer_completed();
            assert_eq!((received.wr_id(), received.len()), (seed, LEN));
            assert_eq!(received.imm_data().map(u32::to_ne_bytes), expected, "bytes on the wire");
            assert!(peer_buffer[..] == bytes(seed), "{operation:?} delivers its bytes");
        }

        peer_buffer.copy_from_slice(&bytes(4));
        verbs.post_recv(&qp, &[RecvRequest { id: 2, sges: &[registration.sge(buffer)] }])?;
        peer.post_send(&mut peer_buffer, .., 3)?;
        assert_eq!(completed(), Work::Received { len: LEN as u32, immediate: None });
        peer_completed();
        assert!(*host.view(buffer) == bytes(4), "the peer's send delivers its bytes");

        peer_buffer.copy_from_slice(&bytes(5));
        assert_eq!(perform(Operation::Read(remote), LEN), Work::Read);
        assert!(*host.view(buffer) == bytes(5), "a read fetches the peer's bytes");

        peer_buffer[..8].copy_from_slice(&40u64.to_ne_bytes());
        assert_eq!(perform(Operation::FetchAdd { word: remote, add: 2 }, 8), Work::FetchAdd);
        assert_eq!(host.view(buffer)[..8], 40u64.to_ne_bytes());
        assert_eq!(peer_buffer[..8], 42u64.to_ne_bytes());
    }
    println!(
        "sends both ways, immediates, a write, a read and an atomic agree with the ibverbs crate"
    );
    Ok(())
}
