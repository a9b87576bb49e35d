//! TensorPipe's own tests, and those of its weaknesses that two peers can show.

use std::time::Duration;

use super::side::{Gate, Side, holds, slow_down};
use crate::channel::Error;
use crate::memory::Buffer;
use crate::{Backend, Host, Pattern};

pub fn u35_both_ends_report_the_same_lane<B: Backend>(side: &Side<B>) -> Option<()> {
    side.exchange(&side.channel);
    side.meet();
    let lanes = side.channel.lanes();
    for outbound in [true, false] {
        let choice = lanes.iter().find(|choice| choice.outbound == outbound);
        let choice = choice.expect("each direction has a lane");
        assert_eq!(choice.lane, side.part.lane);
        assert!(!choice.reason.is_empty());
    }
    assert_eq!(side.channel.peer(), side.peer.id());
    Some(())
}

pub fn u36_counting_bytes_go_each_way_and_both_at_once<B: Backend>(side: &Side<B>) -> Option<()> {
    let counting: Vec<u8> = (0..=255).collect();
    let first = side.is_first();
    for (sends, receives) in [(first, !first), (!first, first), (true, true)] {
        let source = || Buffer::from_slice(side.backend, side.part.memory, &counting).unwrap();
        let sent = sends.then(|| side.channel.send(source(), None));
        if receives {
            assert_eq!(side.recv(256).wait().unwrap().to_vec().unwrap(), counting);
        }
        if let Some(sent) = sent {
            sent.wait().unwrap();
        }
    }
    Some(())
}

pub fn u36_one_buffer_is_sent_a_hundred_times<B: Backend>(side: &Side<B>) -> Option<()> {
    const LEN: u64 = 256 << 10;
    let transfers: Vec<_> = if side.is_first() {
        let mut source = side.seeded(LEN, 1);
        let send = |_| side.channel.send(source.share(), None);
        (0..100).map(send).collect()
    } else {
        (0..100).map(|_| side.recv(LEN)).collect()
    };
    for transfer in transfers {
        holds(&transfer.wait().unwrap(), 1);
    }
    let counters = side.endpoint.counters();
    assert_eq!(counters.sends + counters.recvs, 100);
    assert_eq!(counters.bytes_sent + counters.bytes_received, 100 * LEN);
    Some(())
}

pub fn u37_empty_transfers_succeed_among_others<B: Backend>(side: &Side<B>) -> Option<()> {
    let with_a_pointer = side.blank(8).into_slice(4, 0);
    let null = Buffer::empty(side.backend, side.part.memory);
    let byte = |seed| side.seeded(1, if side.is_first() { seed } else { 0 });
    let start = |buffer| match side.is_first() {
        true => side.channel.send(buffer, None),
        false => side.channel.recv(buffer, None),
    };
    let transfers = [with_a_pointer, byte(1), null, byte(2)].map(start);
    let buffers = transfers.map(|transfer| transfer.wait().unwrap());
    assert_eq!(buffers.each_ref().map(Buffer::len), [0, 1, 0, 1]);
    holds(&buffers[1], 1);
    holds(&buffers[3], 2);
    Some(())
}

pub fn u38_a_send_follows_its_stream<B: Backend>(side: &Side<B>) -> Option<()> {
    let stream = side.stream()?;
    let mut buffer = side.for_kernels(1024, 0);
    side.exchange(&side.channel);
    let transfer = if side.is_first() {
        slow_down(&stream);
        stream.fill(&mut buffer, &Pattern::byte(0x42)).unwrap();
        side.channel.send(buffer, &stream)
    } else {
        side.channel.recv(buffer, &stream)
    };
    assert_eq!(transfer.wait().unwrap().to_vec().unwrap(), [0x42; 1024]);
    Some(())
}

pub fn u39_only_the_slice_is_sent<B: Backend>(side: &Side<B>) -> Option<()> {
    let mut before = side.seeded(512, side.seeds().0);
    let mut slice = before.split_off(128);
    let after = slice.split_off(256);
    if side.is_first() {
        slice.fill(&Pattern::seeded(3)).unwrap();
        side.channel.send(slice, None).wait().unwrap();
    } else {
        holds(&side.channel.recv(slice, None).wait().unwrap(), 3);
        holds(&before, 2);
        let untouched = Pattern::seeded(2).advanced(384).to_vec(128);
        assert_eq!(after.to_vec().unwrap(), untouched);
    }
    Some(())
}

pub fn cw07_unequal_lengths_fail_both_ends_and_shift_nothing<B: Backend>(
    side: &Side<B>,
) -> Option<()> {
    for lengths in [(100, 200), (200, 100), (0, 8), (8, 0), (3 << 20, 5 << 20)] {
        let transfer = match side.is_first() {
            true => side.send(lengths.0, 1),
            false => side.channel.recv(side.seeded(lengths.1, 2), None),
        };
        let failed = transfer.wait().unwrap_err();
        let Error::LengthMismatch { sent, expected } = failed.error else {
            panic!("{failed}");
        };
        assert_eq!((sent, expected), lengths);
        holds(&failed.into_buffer(), side.seeds().0);
    }
    side.exchange(&side.channel);
    Some(())
}

pub fn cw08_a_slow_stream_does_not_swap_payloads<B: Backend>(side: &Side<B>) -> Option<()> {
    let (slow, ready) = (side.stream()?, side.stream()?);
    side.exchange(&side.channel);
    for slow_sender in [true, false] {
        let (mut a, mut b) = (side.for_kernels(512, 0), side.for_kernels(512, 0));
        let empty = Buffer::empty(side.backend, a.kind());
        if slow_sender == side.is_first() {
            slow_down(&slow);
        }
        let (own, _) = side.seeds();
        slow.fill(&mut a, &Pattern::seeded(10 + own)).unwrap();
        ready.fill(&mut b, &Pattern::seeded(20 + own)).unwrap();
        let start = |(buffer, stream)| match side.is_first() {
            true => side.channel.send(buffer, stream),
            false => side.channel.recv(buffer, stream),
        };
        let transfers = [(a, &slow), (empty, &ready), (b, &ready)].map(start);
        let [a, _, b] = transfers.map(|transfer| transfer.wait().unwrap());
        holds(&a, 11);
        holds(&b, 21);
    }
    Some(())
}

pub fn cw09_a_stuck_stream_holds_up_no_other_transfer<B: Backend>(side: &Side<B>) -> Option<()> {
    let stream = side.stream()?;
    side.exchange(&side.channel);
    for stuck_sender in [true, false] {
        let (own, _) = side.seeds();
        let [a, b] = [10, 20].map(|seed| side.for_kernels(512, seed + own));
        side.meet();
        let gate = (stuck_sender == side.is_first()).then(|| Gate::close(&stream));
        let start = |(buffer, stream)| match side.is_first() {
            true => side.channel.send(buffer, stream),
            false => side.channel.recv(buffer, stream),
        };
        let [a, b] = [(a, Some(&stream)), (b, None)].map(start);
        let b = b.wait().unwrap();
        assert!(!a.is_done());
        side.meet();
        drop(gate);
        holds(&a.wait().unwrap(), 11);
        holds(&b, 21);
    }
    Some(())
}

pub fn cw11_every_wait_ends_at_its_deadline<B: Backend>(side: &Side<B>) -> Option<()> {
    const PATIENCE: Duration = Duration::from_millis(30);
    side.exchange(&side.channel);
    let stream = side.stream();
    let [unanswered, unpaired, stuck] = [(); 3].map(|()| side.seeded(64, 5));
    side.meet();
    let mut buffers = Vec::new();
    if side.is_first() {
        let gate = stream.as_ref().map(Gate::close);
        for (receives, buffer, stream) in
            [(true, unanswered, None), (false, unpaired, None), (true, stuck, stream.as_ref())]
        {
            let transfer = match receives {
                true => side.channel.recv(buffer, stream),
                false => side.channel.send(buffer, stream),
            };
            let deadline = side.after(PATIENCE);
            let failed = transfer.wait_until(deadline).unwrap_err();
            assert!(matches!(failed.error, Error::TimedOut), "{failed}");
            let now = side.backend.host().now();
            assert!(now >= deadline && now - deadline < 20 * PATIENCE);
            buffers.push(failed.into_buffer());
        }
        drop(gate);
    }
    side.meet();
    buffers.iter().for_each(|buffer| holds(buffer, 5));
    side.exchange(&side.channel);
    Some(())
}

pub fn cw13_later_work_on_the_stream_is_not_waited_for<B: Backend>(side: &Side<B>) -> Option<()> {
    let stream = side.stream()?;
    let mut buffer = side.for_kernels(1024, 0);
    side.exchange(&side.channel);
    side.meet();
    slow_down(&stream);
    let pattern = Pattern::seeded(side.seeds().0);
    stream.fill(&mut buffer, &pattern).unwrap();
    let transfer = match side.is_first() {
        true => side.channel.send(buffer, &stream),
        false => side.channel.recv(buffer, &stream),
    };
    let gate = Gate::close(&stream);
    let buffer = transfer.wait().unwrap();
    side.meet();
    drop(gate);
    holds(&buffer, 1);
    Some(())
}
