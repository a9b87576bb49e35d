//! What every [`Host`] promises (H1 to H5). These cases run on any machine.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use super::rig::{Check, PATIENCE, QUIET, Rig};
use crate::backend::Errno;
use crate::backend::gpu::MemoryKind;
use crate::sync::Mutex;
use crate::{Backend, DataType, Host, HostExt, Pattern, ReduceOp, Reduction};

cases! { Host:
    Legal [H1] waits_end_at_their_deadline_or_a_wake;
    Legal [H2] a_lock_excludes_other_threads;
    Legal [H2] a_flag_hands_memory_to_another_thread;
    Legal [H3] the_cpu_fills_copies_and_reduces;
    Legal [H3] a_new_mapped_file_holds_zeros;
    Legal [H4] a_connection_carries_bytes_and_then_its_end;
    Legal [H4] a_port_has_one_listener_and_refuses_without_it;
    Legal [H5] a_poller_lists_sockets_with_news;
}

const LEN: u64 = 40_000;
const LOOPBACK: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

type Socket<B> = <<B as Backend>::Host as Host>::Socket;
type Listener<B> = <<B as Backend>::Host as Host>::Listener;

fn waits_end_at_their_deadline_or_a_wake<B: Backend>(rig: &Rig<B>) -> Check {
    let (host, start) = (rig.host, rig.host.now());
    host.sleep(QUIET);
    rig.confirm("a sleep lasts", host.now() - start >= QUIET);
    host.waker().wake();
    host.park(start + PATIENCE);
    let waker = host.waker();
    let thread = host.spawn("waker", move || waker.wake())?;
    host.park(start + PATIENCE);
    thread.join();
    host.idle(host.now() + QUIET);
    rig.confirm("a wake ends a park, even one that has not begun", host.now() - start < PATIENCE);
    Ok(())
}

fn a_lock_excludes_other_threads<B: Backend>(rig: &Rig<B>) -> Check {
    let count = Arc::new(Mutex::new(rig.host, 0));
    let counter = |_| {
        let (count, host) = (Arc::clone(&count), rig.host.share());
        rig.host.spawn("counter", move || {
            for _ in 0..200 {
                let mut count = count.lock();
                let before = *count;
                host.idle(host.now());
                *count = before + 1;
            }
        })
    };
    let threads: Vec<_> = (0..3).map(counter).collect::<Result<_, _>>()?;
    threads.into_iter().for_each(|thread| thread.join());
    rig.expect("the count", *count.lock(), 600);
    Ok(())
}

fn a_flag_hands_memory_to_another_thread<B: Backend>(rig: &Rig<B>) -> Check {
    let (data, flag) = (rig.alloc(MemoryKind::Host, LEN)?, rig.alloc(MemoryKind::Host, 8)?);
    let host = rig.host.share();
    rig.store(flag, 0);
    // SAFETY: the flag orders the accesses, and the thread is joined before the rig frees.
    let thread = rig.host.spawn("producer", move || unsafe {
        host.sleep(QUIET);
        host.fill(data, &Pattern::seeded(1));
        host.store_flag(flag.ptr, 1);
    })?;
    let flagged = rig.wait_flag(flag, 1).map(|()| rig.holds("the data", data, 1));
    thread.join();
    flagged
}

fn the_cpu_fills_copies_and_reduces<B: Backend>(rig: &Rig<B>) -> Check {
    let alloc = || rig.alloc(MemoryKind::Host, LEN);
    let (spans, host) = ([alloc()?, alloc()?, alloc()?], rig.host);
    rig.expect("an allocation's offset in its page", spans[0].address() % 4096, 0);
    let reduction = Reduction::new(DataType::I32, ReduceOp::Sum);
    let mut sum = Pattern::seeded(1).to_vec(LEN as usize);
    reduction.apply(&mut sum, &Pattern::seeded(2).to_vec(LEN as usize));
    // SAFETY: the memory is the rig's, and only this thread uses it.
    unsafe {
        for target in [spans[0], spans[2]] {
            rig.fill(spans[0], 1);
            rig.fill(spans[1], 2);
            host.reduce(target, spans[0].ptr, spans[1].ptr, reduction);
            rig.confirm("the sum is right", *host.view(target) == sum);
        }
        host.copy(spans[2].ptr, spans[1]);
        host.view_mut(spans[2].slice(6, 4)).iter_mut().for_each(|byte| *byte ^= 1);
        let wrong = [1, 4, 8].map(|size| host.compare(spans[2], &Pattern::seeded(2), size));
        rig.expect("wrong elements of 1, 4 and 8 bytes", wrong, [4, 2, 2]);
    }
    Ok(())
}

fn a_new_mapped_file_holds_zeros<B: Backend>(rig: &Rig<B>) -> Check {
    let span = rig.host.map_file(None, LEN)?;
    rig.expect("its length", span.len, LEN);
    rig.holds_pattern("the file", span, &Pattern::byte(0));
    // SAFETY: nothing else knows of it.
    Ok(unsafe { rig.host.free(span) }?)
}

fn connection<B: Backend>(rig: &Rig<B>, listener: &Listener<B>) -> Check<(Socket<B>, Socket<B>)> {
    let caller = rig.host.connect(rig.host.listener_address(listener))?;
    Ok((caller, rig.wait("connection", || Ok(rig.host.accept(listener)?))?.0))
}

fn a_connection_carries_bytes_and_then_its_end<B: Backend>(rig: &Rig<B>) -> Check {
    let (host, message) = (rig.host, Pattern::seeded(1).to_vec(1 << 20));
    let (caller, callee) = connection(rig, &host.listen(LOOPBACK)?)?;
    let (mut caller, mut sent, mut received, mut room) =
        (Some(caller), 0, Vec::<u8>::new(), [0; 9000]);
    rig.expect("a receive before any send", host.recv(&callee, &mut room)?, None);
    rig.wait("end of the connection", || {
        if let Some(socket) = &caller {
            sent += host.send(socket, &message[sent..])?;
        }
        caller.take_if(|_| sent == message.len());
        while let Some(len) = host.recv(&callee, &mut room)? {
            received.extend(&room[..len]);
            if len == 0 {
                return Ok(Some(()));
            }
        }
        Ok(None)
    })?;
    rig.confirm("the bytes arrived in order", received == message);
    Ok(())
}

fn a_port_has_one_listener_and_refuses_without_it<B: Backend>(rig: &Rig<B>) -> Check {
    let (host, listener) = (rig.host, rig.host.listen(LOOPBACK)?);
    let address = host.listener_address(&listener);
    rig.refused("a second listener", host.listen(address), Errno::EADDRINUSE);
    drop(listener);
    let refusal = match host.connect(address) {
        Ok(socket) => rig.wait("refusal", || Ok(host.recv(&socket, &mut [0]).err()))?,
        Err(error) => error,
    };
    rig.expect("the connection", refusal.cause(), Errno::ECONNREFUSED.into());
    Ok(())
}

fn a_poller_lists_sockets_with_news<B: Backend>(rig: &Rig<B>) -> Check {
    let (host, listener, poller) = (rig.host, rig.host.listen(LOOPBACK)?, rig.host.new_poller()?);
    let (caller, callee) = connection(rig, &listener)?;
    let listed = || {
        let mut keys = [0; 4];
        let count = host.poll_sockets(&poller, &mut keys);
        keys[..count].to_vec()
    };
    let lists = |key| rig.wait("listed socket", || Ok((listed() == [key]).then_some(())));
    host.watch_listener(&poller, &listener, 1)?;
    host.watch_socket(&poller, &callee, 2)?;
    host.watch_socket(&poller, &callee, 3)?;
    rig.expect("keys while nothing happens", listed(), Vec::new());
    rig.wait("room to send", || Ok((host.send(&caller, b"x")? == 1).then_some(())))?;
    lists(3)?;
    rig.expect("keys until it is read", listed(), vec![3]);
    drop(callee);
    let _second = host.connect(host.listener_address(&listener))?;
    lists(1)
}
