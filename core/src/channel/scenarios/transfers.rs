//! Sends, receives and messages, through each way of waiting for them.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use super::side::{Side, holds, slow_down};
use crate::channel::{Channel, Error, Event, Lane, MAX_MESSAGE_BYTES};
use crate::memory::{Buffer, MemoryKind};
use crate::{Backend, HostExt, Pattern};

pub fn a_receive_follows_the_work_that_reads_its_buffer<B: Backend>(side: &Side<B>) -> Option<()> {
    let stream = side.stream()?;
    side.exchange(&side.channel);
    let buffer = side.for_kernels(4096, side.seeds().0);
    if side.is_first() {
        side.channel.send(buffer, None).wait().unwrap();
    } else {
        let mut saved = side.for_kernels(4096, 0);
        slow_down(&stream);
        stream.copy(&mut saved, &buffer).unwrap();
        holds(&side.channel.recv(buffer, None).wait().unwrap(), 1);
        holds(&saved, 2);
    }
    Some(())
}

pub fn tags_pair_out_of_order<B: Backend>(side: &Side<B>) -> Option<()> {
    // Each is a tag and a seed. Those of one tag keep their order.
    let sends = [(7, 1), (u64::MAX, 2), (7, 3), (0, 4), (7, 5)];
    let receives = [(0, 4), (7, 1), (7, 3), (7, 5), (u64::MAX, 2)];
    let channel = &side.channel;
    let transfers = match side.is_first() {
        true => sends.map(|(tag, n)| (channel.send_tagged(tag, side.seeded(64, n), None), n)),
        false => receives.map(|(tag, n)| (channel.recv_tagged(tag, side.blank(64), None), n)),
    };
    for (transfer, seed) in transfers {
        holds(&transfer.wait().unwrap(), seed);
    }
    Some(())
}

pub fn long_transfers_go_in_many_parts<B: Backend>(side: &Side<B>) -> Option<()> {
    const LEN: u64 = (17 << 20) + 3;
    let (own, other) = side.seeds();
    let (sent, received) = (side.send(LEN, own), side.recv(LEN));
    let (sent, received) = (sent.wait().unwrap(), received.wait().unwrap());
    holds(&received, other);
    holds(&sent, own);
    Some(())
}

pub fn more_transfers_than_queues_hold_are_in_flight<B: Backend>(side: &Side<B>) -> Option<()> {
    const COUNT: u64 = 1200;
    let mut whole = side.seeded(COUNT * 24, side.seeds().0);
    let start = |_| match side.is_first() {
        true => side.channel.send(whole.split_to(24), None),
        false => side.channel.recv(whole.split_to(24), None),
    };
    let transfers: Vec<_> = (0..COUNT).map(start).collect();
    for transfer in transfers {
        transfer.wait().unwrap();
    }
    assert!(whole.reclaim());
    holds(&whole, 1);
    Some(())
}

pub fn every_kind_of_memory_reaches_every_other<B: Backend>(side: &Side<B>) -> Option<()> {
    let gpu = side.part.gpu?;
    let mut kinds = vec![MemoryKind::Host, MemoryKind::Pinned];
    // An endpoint for host memory stages a GPU's, which this lane forbids.
    if side.part.lane != Lane::Rdma {
        kinds.push(MemoryKind::Gpu(gpu));
    }
    let pairs = kinds.iter().flat_map(|&a| kinds.iter().map(move |&b| (a, b)));
    for (seed, (source, target)) in (1..).zip(pairs) {
        let kind = if side.is_first() { source } else { target };
        let mut buffer = Buffer::new(side.backend, kind, 600_001).unwrap();
        if side.is_first() {
            buffer.fill(&Pattern::seeded(seed)).unwrap();
            side.channel.send(buffer, None).wait().unwrap();
        } else {
            holds(&side.channel.recv(buffer, None).wait().unwrap(), seed);
        }
    }
    Some(())
}

pub fn foreign_memory_is_sent_and_received<B: Backend>(side: &Side<B>) -> Option<()> {
    for seed in 1..4 {
        let owner = side.seeded(70_000, if side.is_first() { seed } else { 0 });
        // SAFETY: the owner keeps the memory, has no work on it, and is not touched meanwhile.
        let foreign = unsafe { Buffer::foreign(side.backend, owner.span(), owner.kind(), owner) };
        let transfer = match side.is_first() {
            true => side.channel.send(foreign, None),
            false => side.channel.recv(foreign, None),
        };
        let owner: Buffer<B> = transfer.wait().unwrap().into_owner().unwrap();
        holds(&owner, seed);
    }
    Some(())
}

pub fn a_batch_reports_each_operation_once<B: Backend>(side: &Side<B>) -> Option<()> {
    let (own, other) = side.seeds();
    let parts = side.seeded(3000, own);
    let (source, target) = (side.seeded(500, own), side.blank(500));
    let mut batch = side.endpoint.batch();
    batch.recv(&side.channel, 9, target, None, 0);
    batch.send(&side.channel, 9, source, None, 1);
    for token in 2..5 {
        let offset = (token - 2) * 1000;
        // SAFETY: the parts are apart, and nothing touches them until their events have come.
        unsafe {
            match side.is_first() {
                true => batch.send_part(&side.channel, 0, &parts, offset, 1000, token),
                false => batch.recv_part(&side.channel, 0, &parts, offset, 1000, token),
            }
        }
    }
    drop(batch);
    let mut tokens = Vec::new();
    while tokens.len() < 5 {
        let event = side.endpoint.wait_event(side.after(side.part.config.timeout));
        if let Event::Done { token, result, buffer } = event.unwrap() {
            result.unwrap();
            assert_eq!(buffer.is_some(), token < 2);
            buffer.inspect(|buffer| holds(buffer, if token == 0 { other } else { own }));
            tokens.push(token);
        }
    }
    tokens.sort_unstable();
    assert_eq!(tokens, [0, 1, 2, 3, 4]);
    holds(&parts, 1);
    // Keeps the peer's next message out of the loop above.
    side.exchange(&side.channel);
    Some(())
}

pub fn messages_keep_their_order_under_back_pressure<B: Backend>(side: &Side<B>) -> Option<()> {
    let message = |index: u8| vec![index; MAX_MESSAGE_BYTES - usize::from(index)];
    if side.is_first() {
        let too_long = side.channel.notify(&vec![0; MAX_MESSAGE_BYTES + 1]);
        assert!(matches!(too_long, Err(Error::MessageTooLong { .. })));
        let taken = (0..).find(|&index| side.channel.notify(&message(index)).is_err());
        assert_eq!(taken, Some(15));
        side.swap(b"full");
        while let Err(error) = side.channel.notify(&message(15)) {
            assert!(matches!(error, Error::Busy), "{error}");
            side.linger(Duration::from_millis(1));
        }
    } else {
        side.swap(b"full");
        (0..16).for_each(|index| assert!(side.message() == message(index)));
    }
    Some(())
}

pub fn futures_finish_under_block_on<B: Backend>(side: &Side<B>) -> Option<()> {
    let (own, other) = side.seeds();
    side.backend.host().block_on(async {
        for len in [0, 8, 3 << 20] {
            let (sent, received) = (side.send(len, own), side.recv(len));
            holds(&received.await.unwrap(), other);
            sent.await.unwrap();
        }
        side.channel.notify(b"done").unwrap();
        let message = loop {
            if let Event::Message { bytes, .. } = side.endpoint.next_event().await.unwrap() {
                break bytes;
            }
        };
        assert_eq!(message, b"done");
        let unpaired = side.channel.recv_tagged(1, side.blank(8), None);
        let deadline = side.after(Duration::from_millis(5));
        let failed = unpaired.with_deadline(deadline).await.unwrap_err();
        assert!(matches!(failed.error, Error::TimedOut), "{failed}");
    });
    Some(())
}

pub fn a_dropped_future_frees_nothing_early<B: Backend>(side: &Side<B>) -> Option<()> {
    const LEN: u64 = 5 << 20;
    side.exchange(&side.channel);
    for sender_drops in [true, false] {
        let drops = sender_drops == side.is_first();
        let start = || side.start(LEN, 7);
        if drops {
            let poll = pin!(start()).poll(&mut Context::from_waker(Waker::noop()));
            assert!(poll.is_pending());
        }
        side.meet();
        if drops {
            // Takes the dropped buffer's place, if that has been freed.
            let successor = side.seeded(LEN, 8);
            side.meet();
            holds(&successor, 8);
        } else {
            holds(&start().wait().unwrap(), 7);
            side.meet();
        }
    }
    Some(())
}

pub fn a_waker_may_call_the_endpoint<B: Backend>(side: &Side<B>) -> Option<()> {
    struct Notifier<B: Backend>(Channel<B>);
    impl<B: Backend> Wake for Notifier<B> {
        fn wake(self: Arc<Self>) {
            self.0.notify(b"woken").unwrap();
        }
    }
    if side.is_first() {
        let waker = Waker::from(Arc::new(Notifier(side.channel.clone())));
        let mut transfer = side.recv(64);
        let poll = pin!(&mut transfer).poll(&mut Context::from_waker(&waker));
        assert!(poll.is_pending());
        side.meet();
        assert_eq!(side.message(), b"heard");
        holds(&transfer.wait().unwrap(), 2);
    } else {
        side.meet();
        side.send(64, 2).wait().unwrap();
        assert_eq!(side.message(), b"woken");
        side.channel.notify(b"heard").unwrap();
    }
    Some(())
}
