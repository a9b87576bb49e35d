//! Cancelling and closing.

use std::time::Duration;

use super::side::{Gate, Side, holds};
use crate::channel::{Error, Transfer};
use crate::{Backend, Pattern};

/// The error that a channel ends with when the first peer closes it.
#[track_caller]
fn check_closed_by_first<B: Backend>(side: &Side<B>, error: &Error) {
    match error {
        Error::Closed if side.is_first() => {}
        Error::PeerClosed { peer } if !side.is_first() => assert_eq!(*peer, side.peer.id()),
        other => panic!("{other}"),
    }
}

pub fn an_unpaired_operation_is_cancelled_as_if_never_submitted<B: Backend>(
    side: &Side<B>,
) -> Option<()> {
    for sender_cancels in [true, false] {
        if sender_cancels == side.is_first() {
            let transfer = side.start(4000, 9);
            side.linger(Duration::from_millis(2));
            transfer.cancel();
            let failed = transfer.wait().unwrap_err();
            assert!(matches!(failed.error, Error::Cancelled), "{failed}");
            assert_eq!(failed.into_buffer().len(), 4000);
        }
        side.meet();
        side.exchange(&side.channel);
    }
    Some(())
}

pub fn cancelling_a_paired_operation_tells_the_peer<B: Backend>(side: &Side<B>) -> Option<()> {
    let stream = side.stream()?;
    side.exchange(&side.channel);
    for sender_cancels in [true, false] {
        let buffer = side.seeded(4000, side.seeds().0);
        side.meet();
        let gate = side.is_first().then(|| Gate::close(&stream));
        let transfer = match side.is_first() {
            true => side.channel.send(buffer, &stream),
            false => side.channel.recv(buffer, None),
        };
        side.meet();
        side.meet();
        let cancels = sender_cancels == side.is_first();
        if cancels {
            transfer.cancel();
        }
        let failed = transfer.wait().unwrap_err();
        drop(gate);
        match failed.error {
            Error::Cancelled if cancels => {}
            Error::PeerCancelled if !cancels => {}
            _ => panic!("{failed}"),
        }
        holds(&failed.into_buffer(), side.seeds().0);
        side.exchange(&side.channel);
    }
    Some(())
}

pub fn a_cancellation_that_races_the_bytes_agrees_at_both_ends<B: Backend>(
    side: &Side<B>,
) -> Option<()> {
    side.exchange(&side.channel);
    for round in 0..8 {
        let transfer = side.start(1 << (3 * round), round);
        side.linger(Duration::from_micros(round % 3 * 20));
        transfer.cancel();
        let succeeded = match transfer.wait() {
            Ok(buffer) => {
                holds(&buffer, round);
                true
            }
            Err(failed) => {
                let cancelled = matches!(failed.error, Error::Cancelled | Error::PeerCancelled);
                assert!(cancelled, "{failed}");
                failed.into_buffer().fill(&Pattern::byte(0)).unwrap();
                false
            }
        };
        side.channel.notify(&[succeeded.into()]).unwrap();
        assert_eq!(side.message(), [succeeded.into()]);
    }
    side.exchange(&side.channel);
    Some(())
}

pub fn closing_fails_what_is_pending_and_returns_the_buffers<B: Backend>(
    side: &Side<B>,
) -> Option<()> {
    let (own, _) = side.seeds();
    let unpaired = [
        side.channel.send_tagged(own, side.seeded(300, 5), None),
        side.channel.recv_tagged(9, side.seeded(300, 5), None),
    ];
    side.meet();
    if side.is_first() {
        side.channel.notify(b"last words").unwrap();
        side.channel.close();
        side.channel.close();
    } else {
        assert_eq!(side.message(), b"last words");
    }
    check_closed_by_first(side, &side.wait_until_gone());
    for transfer in unpaired.into_iter().chain([side.send(300, 5)]) {
        let failed = transfer.wait().unwrap_err();
        check_closed_by_first(side, &failed.error);
        holds(&failed.into_buffer(), 5);
    }
    check_closed_by_first(side, &side.channel.notify(b"").unwrap_err());
    Some(())
}

pub fn closing_in_mid_transfer_returns_quiet_buffers<B: Backend>(side: &Side<B>) -> Option<()> {
    const LEN: u64 = 24 << 20;
    let (own, other) = side.seeds();
    let (source, target) = (side.seeded(LEN, own), side.blank(LEN));
    side.exchange(&side.channel);
    side.meet();
    let received = side.channel.recv(target, None);
    let sent = side.channel.send(source, None);
    side.meet();
    if side.is_first() {
        side.linger(Duration::from_micros(10));
        side.channel.close();
    }
    let take_back = |(transfer, seed): (Transfer<B>, u64)| {
        let result = transfer.wait().inspect(|buffer| holds(buffer, seed));
        let mut buffer = result.unwrap_or_else(|failed| {
            assert!(failed.error.ends_channel(), "{failed}");
            failed.into_buffer()
        });
        buffer.fill(&Pattern::seeded(3)).unwrap();
        buffer
    };
    let buffers = [(received, other), (sent, own)].map(take_back);
    side.wait_until_gone();
    side.swap(b"quiet");
    buffers.iter().for_each(|buffer| holds(buffer, 3));
    Some(())
}

pub fn a_side_may_close_as_soon_as_it_is_done<B: Backend>(side: &Side<B>) -> Option<()> {
    let transfers = [0, 1 << 20, 8].map(|len| side.start(len, 1));
    let buffers = transfers.map(|transfer| transfer.wait().unwrap());
    side.channel.close();
    buffers.iter().for_each(|buffer| holds(buffer, 1));
    Some(())
}

pub fn a_closed_channel_opens_again<B: Backend>(side: &Side<B>) -> Option<()> {
    side.exchange(&side.channel);
    side.meet();
    if side.is_first() {
        side.channel.close();
    }
    side.wait_until_gone();
    side.exchange(&side.endpoint.channel(&side.peer));
    assert!(side.channel.error().is_some());
    Some(())
}
