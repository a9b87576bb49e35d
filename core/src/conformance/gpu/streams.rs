//! Streams, events and host functions (S1 to S7, S9, S10).

use std::sync::Arc;

use super::LEN;
use crate::backend::gpu::{EventKind, Kernel, MemoryKind, StreamKind};
use crate::backend::{CudaCode, Ptr};
use crate::conformance::rig::{Check, QUIET, Rig};
use crate::{Backend, Gpu, Host, HostExt};

cases! { Gpu:
    Legal [S1] a_stream_runs_in_order_and_apart_from_others;
    Legal [S2 L10] the_default_stream_and_blocking_streams_wait_for_each_other;
    Legal [S2] a_plain_copy_ignores_a_non_blocking_stream;
    Legal [S3 S4 L10] a_wait_binds_to_what_the_event_held;
    Mistaken [S4] an_unrecorded_event_is_empty;
    Legal [S4] a_wait_works_across_gpus;
    Mistaken [S3] an_event_is_recorded_only_on_its_own_gpu;
    Legal [S5] each_way_of_waiting_shows_the_work;
    Legal [S6 L10] a_destroyed_stream_goes_on;
    Legal [S7] elapsed_time_covers_the_work_between_events;
    Mistaken [S7] elapsed_time_needs_two_finished_timing_events;
    Legal [S9] a_host_function_runs_in_the_streams_order;
    Mistaken [S10] a_refused_call_is_not_sticky;
    Fatal [S9 S10] an_illegal_address_is_sticky;
}

fn a_stream_runs_in_order_and_apart_from_others<B: Backend>(rig: &Rig<B>) -> Check {
    let (data, seen, apart) = (rig.device(LEN)?, rig.pinned(LEN)?, rig.pinned(LEN)?);
    let (held, free, gate) = (rig.stream()?, rig.stream()?, rig.gate()?);
    rig.hold(&held, gate)?;
    rig.produce(&held, data, 1)?;
    rig.produce(&held, data, 2)?;
    rig.copy_async(&held, seen, data)?;
    rig.produce(&free, apart, 3)?;
    rig.drain(&free)?;
    rig.holds("the other stream's output", apart, 3);
    rig.is_held("the first stream", &held)?;
    rig.open(gate);
    rig.drain(&held)?;
    rig.holds("the copy of the second fill", seen, 2);
    Ok(())
}

fn the_default_stream_and_blocking_streams_wait_for_each_other<B: Backend>(rig: &Rig<B>) -> Check {
    let (data, seen) = (rig.device(LEN)?, rig.pinned(LEN)?);
    let default = rig.cuda.default_stream(rig.gpu())?;
    let blocking = rig.cuda.create_stream(rig.gpu(), StreamKind::Blocking)?;
    for (seed, first, second) in [(1, &default, &blocking), (2, &blocking, &default)] {
        rig.delay(first)?;
        rig.produce(first, data, seed)?;
        rig.consume(second, seen, data)?;
        rig.cuda.synchronize_stream(second)?;
        rig.holds("what the later stream saw", seen, seed);
    }
    Ok(())
}

fn a_plain_copy_ignores_a_non_blocking_stream<B: Backend>(rig: &Rig<B>) -> Check {
    let (data, source) = (rig.device(LEN)?, rig.pinned(LEN)?);
    let (held, gate) = (rig.stream()?, rig.gate()?);
    rig.fill(source, 1);
    rig.hold(&held, gate)?;
    rig.copy(data, source)?;
    rig.is_held("the non-blocking stream", &held)
}

fn a_wait_binds_to_what_the_event_held<B: Backend>(rig: &Rig<B>) -> Check {
    let (data, seen) = (rig.device(LEN)?, rig.pinned(LEN)?);
    let (producer, consumer, event) = (rig.stream()?, rig.stream()?, rig.event()?);
    let (first_gate, second_gate) = (rig.gate()?, rig.gate()?);
    rig.hold(&producer, first_gate)?;
    rig.produce(&producer, data, 1)?;
    rig.cuda.record_event(&event, &producer)?;
    rig.cuda.wait_event(&consumer, &event)?;
    rig.consume(&consumer, seen, data)?;
    rig.hold(&producer, second_gate)?;
    rig.cuda.record_event(&event, &producer)?;
    rig.is_held("the consumer", &consumer)?;
    rig.open(first_gate);
    rig.drain(&consumer)?;
    rig.holds("what the consumer saw", seen, 1);
    rig.expect("the second record is done", rig.cuda.query_event(&event)?, false);
    Ok(())
}

fn an_unrecorded_event_is_empty<B: Backend>(rig: &Rig<B>) -> Check {
    let (late, waiter) = (rig.stream()?, rig.stream()?);
    let (event, gate) = (rig.event()?, rig.gate()?);
    rig.expect("it is done", rig.cuda.query_event(&event)?, true);
    rig.cuda.synchronize_event(&event)?;
    rig.cuda.wait_event(&waiter, &event)?;
    rig.hold(&late, gate)?;
    rig.cuda.record_event(&event, &late)?;
    rig.drain(&waiter)
}

fn a_wait_works_across_gpus<B: Backend>(rig: &Rig<B>) -> Check {
    let far = rig.cuda.create_stream(rig.second_gpu()?, StreamKind::NonBlocking)?;
    let (near, data, seen) = (rig.stream()?, rig.pinned(LEN)?, rig.pinned(LEN)?);
    rig.delay(&far)?;
    rig.produce(&far, data, 1)?;
    rig.order(&far, &near)?;
    rig.consume(&near, seen, data)?;
    rig.drain(&near)?;
    rig.holds("what the other GPU wrote", seen, 1);
    Ok(())
}

fn an_event_is_recorded_only_on_its_own_gpu<B: Backend>(rig: &Rig<B>) -> Check {
    let far = rig.cuda.create_stream(rig.second_gpu()?, StreamKind::NonBlocking)?;
    let recorded = rig.cuda.record_event(&rig.event()?, &far);
    rig.refused("the record", recorded, CudaCode::INVALID_HANDLE);
    Ok(())
}

fn each_way_of_waiting_shows_the_work<B: Backend>(rig: &Rig<B>) -> Check {
    let (stream, event, seen) = (rig.stream()?, rig.event()?, rig.pinned(LEN)?);
    let ways: [(&str, &dyn Fn() -> Check); 5] = [
        ("synchronize_stream", &|| Ok(rig.cuda.synchronize_stream(&stream)?)),
        ("synchronize_event", &|| Ok(rig.cuda.synchronize_event(&event)?)),
        ("synchronize_gpu", &|| Ok(rig.cuda.synchronize_gpu(rig.gpu())?)),
        ("query_stream", &|| rig.drain(&stream)),
        ("query_event", &|| rig.wait("event", || Ok(rig.cuda.query_event(&event)?.then_some(())))),
    ];
    for (seed, (way, wait)) in (1..).zip(ways) {
        rig.delay(&stream)?;
        rig.produce(&stream, seen, seed)?;
        rig.cuda.record_event(&event, &stream)?;
        wait()?;
        rig.holds(format_args!("the output after {way}"), seen, seed);
    }
    Ok(())
}

fn a_destroyed_stream_goes_on<B: Backend>(rig: &Rig<B>) -> Check {
    let (data, seen, gate) = (rig.device(LEN)?, rig.pinned(LEN)?, rig.gate()?);
    let (doomed, consumer) = (rig.stream()?, rig.stream()?);
    rig.hold(&doomed, gate)?;
    rig.produce(&doomed, data, 1)?;
    rig.order(&doomed, &consumer)?;
    drop(doomed);
    rig.consume(&consumer, seen, data)?;
    rig.is_held("the consumer of a destroyed stream and event", &consumer)?;
    rig.open(gate);
    rig.drain(&consumer)?;
    rig.holds("the destroyed stream's output", seen, 1);
    Ok(())
}

fn elapsed_time_covers_the_work_between_events<B: Backend>(rig: &Rig<B>) -> Check {
    let timing = || rig.cuda.create_event(rig.gpu(), EventKind::Timing);
    let (stream, start, end, before) = (rig.stream()?, timing()?, timing()?, rig.host.now());
    rig.cuda.record_event(&start, &stream)?;
    rig.delay(&stream)?;
    rig.cuda.record_event(&end, &stream)?;
    rig.cuda.synchronize_event(&end)?;
    let (elapsed, waited) = (rig.cuda.elapsed(&start, &end)?, rig.host.now() - before);
    // The GPU's clock is not the CPU's.
    let bounds = QUIET.mul_f64(0.95)..=waited.mul_f64(1.05);
    rig.confirm(format_args!("{elapsed:?} lies in {bounds:?}"), bounds.contains(&elapsed));
    Ok(())
}

fn elapsed_time_needs_two_finished_timing_events<B: Backend>(rig: &Rig<B>) -> Check {
    let timing = || rig.cuda.create_event(rig.gpu(), EventKind::Timing);
    let (start, end, untimed) = (timing()?, timing()?, rig.event()?);
    let (stream, gate) = (rig.stream()?, rig.gate()?);
    rig.cuda.record_event(&start, &stream)?;
    rig.cuda.record_event(&untimed, &stream)?;
    rig.drain(&stream)?;
    let until = |event| rig.cuda.elapsed(&start, event);
    rig.refused("an unrecorded event", until(&end), CudaCode::INVALID_HANDLE);
    rig.refused("an event without timing", until(&untimed), CudaCode::INVALID_HANDLE);
    rig.hold(&stream, gate)?;
    rig.cuda.record_event(&end, &stream)?;
    rig.refused("an unfinished event", until(&end), CudaCode::NOT_READY);
    Ok(())
}

fn a_host_function_runs_in_the_streams_order<B: Backend>(rig: &Rig<B>) -> Check {
    let (before, after, seen) = (rig.pinned(LEN)?, rig.pinned(LEN)?, rig.pinned(LEN)?);
    let (stream, host) = (rig.stream()?, rig.host.share());
    rig.delay(&stream)?;
    rig.produce(&stream, before, 1)?;
    let relay = move || {
        host.sleep(QUIET);
        // SAFETY: the stream orders the accesses, and the rig waits for it before it frees.
        unsafe { host.copy(after.ptr, before) };
    };
    rig.cuda.host_function(&stream, Box::new(relay))?;
    rig.consume(&stream, seen, after)?;
    rig.drain(&stream)?;
    rig.holds("what the function passed on", seen, 1);
    Ok(())
}

fn a_refused_call_is_not_sticky<B: Backend>(rig: &Rig<B>) -> Check {
    let alloc = |len| rig.cuda.alloc(rig.gpu(), len);
    rig.refused("no bytes", alloc(0), CudaCode::INVALID_VALUE);
    rig.refused("twice the GPU", alloc(2 * rig.gpu_info().memory_bytes), CudaCode::OUT_OF_MEMORY);
    let (stream, data) = (rig.stream()?, rig.device(LEN)?);
    rig.produce(&stream, data, 1)?;
    rig.gpu_holds("later work's output", &stream, data, 1)
}

fn an_illegal_address_is_sticky<B: Backend>(rig: &Rig<B>) -> Check {
    let (stream, other) = (rig.stream()?, rig.stream()?);
    let (gate, called) = (rig.gate()?, rig.alloc(MemoryKind::Host, 8)?);
    let (host, token) = (rig.host.share(), Arc::new(()));
    let captured = Arc::clone(&token);
    rig.store(called, 0);
    rig.hold(&stream, gate)?;
    rig.run(&stream, Kernel::SetFlag { flag: Ptr::from_address(8), value: 1 })?;
    let function = move || {
        // SAFETY: the word is the rig's, which waits for the GPU before it frees.
        unsafe { host.store_flag(called.ptr, 1) };
        drop(captured);
    };
    rig.cuda.host_function(&stream, Box::new(function))?;
    rig.open(gate);
    let sticky = CudaCode::ILLEGAL_ADDRESS;
    rig.refused("waiting for the stream", rig.cuda.synchronize_stream(&stream), sticky);
    rig.refused("a launch on another stream", rig.delay(&other), sticky);
    rig.refused("an allocation", rig.cuda.alloc(rig.gpu(), LEN), sticky);
    rig.wait("drop of the host function", || Ok((Arc::strong_count(&token) == 1).then_some(())))?;
    rig.expect("calls of the host function", rig.load(called), 0);
    Ok(())
}
