//! What real engines are made of: workers, queues, futures, sockets and their own kernels.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use gdrkit::Time;
use gdrkit::backend::gpu::UserKernel;
use gdrkit::backend::verbs::{Completion, Operation, SendRequest};
use gdrkit::prelude::*;
use gdrkit::sync::{RecvError, queue};
use gdrkit_sim::FindingKind;

use crate::lab::*;

#[test]
fn a_submitter_and_a_busy_polling_worker_joined_by_a_queue_stay_silent() {
    silent(one(), |lab| {
        let (cq, source, target) =
            (lab.verbs.create_cq(&lab.device, 8, None).unwrap(), lab.on_host(64), lab.on_host(64));
        let (qp, backend) = (lab.new_qp(&cq, 4), lab.rank.backend().clone());
        lab.bring_up(&qp, (lab.address(), lab.verbs.qp_number(&qp)), |_, _| ());
        let ((submit, jobs), (finish, done)) = (queue::<_, Mem>(lab.host), queue(lab.host));
        let work = move || loop {
            match jobs.try_recv() {
                Ok(job) => unsafe {
                    backend
                        .verbs()
                        .post_send(
                            &qp,
                            &[SendRequest::signaled(
                                0,
                                Operation::Write(target.remote()),
                                &[job.sge()],
                            )],
                        )
                        .unwrap();
                },
                Err(RecvError::Closed) => return,
                Err(RecvError::Empty) => {}
            }
            if backend.verbs().poll(&cq, &mut [Completion::EMPTY]).unwrap() == 1 {
                finish.send(()).unwrap();
            }
        };
        let worker = lab.host.spawn("worker", work).unwrap();
        for round in 1..3 {
            lab.fill(source.span, round);
            assert!(submit.send(source).is_ok());
            done.recv(Time::NEVER).unwrap();
            assert!(lab.holds(target.span, round));
        }
        drop(submit);
        worker.join();
    });
}

fn hand_over_through_a_std_atomic(lab: &Lab, declares: bool) {
    let (x, host, shared) = (
        lab.on_host(64).span,
        lab.host.share(),
        Arc::new((AtomicBool::new(false), lab.host.new_edge())),
    );
    let theirs = Arc::clone(&shared);
    let write = move || {
        unsafe { host.write(x.ptr, &[1; 64]) };
        declares.then(|| host.release(&theirs.1));
        theirs.0.store(true, Ordering::Release);
    };
    let writer = lab.host.spawn("writer", write).unwrap();
    while !shared.0.load(Ordering::Acquire) {
        lab.host.checkpoint();
    }
    lab.host.acquire(&shared.1);
    assert!(lab.holds(x, 1));
    writer.join();
}

#[test]
fn order_that_the_simulator_cannot_see_is_declared_as_an_edge() {
    caught(one(), FindingKind::DataRace, |lab| hand_over_through_a_std_atomic(lab, false));
    silent(one(), |lab| hand_over_through_a_std_atomic(lab, true));
}

#[test]
fn tokio_channels_order_futures_on_different_threads() {
    silent(one(), |lab| {
        let (x, host, (sender, mut receiver)) =
            (lab.on_host(64).span, lab.host.share(), tokio::sync::mpsc::channel(1));
        let produce = move || {
            host.block_on(async {
                for index in 0..4 {
                    unsafe { host.write(x.ptr.offset(16 * index), &[7; 16]) };
                    sender.send(x.slice(16 * index, 16)).await.unwrap();
                }
            });
        };
        let producer = lab.host.spawn("producer", produce).unwrap();
        lab.host.block_on(async {
            while let Some(part) = receiver.recv().await {
                assert!(lab.holds(part, 7));
            }
        });
        producer.join();
    });
}

#[test]
fn a_kernels_closure_computes_real_bytes_in_stream_order() {
    silent(one(), |lab| {
        let (x, y, stream) = (lab.on_gpu(64).span, lab.on_gpu(64).span, lab.stream());
        lab.launch_fill(&stream, x, 20);
        let double =
            UserKernel::new("double", |_| Ok(())).computes(&[x], &[y], |inputs, outputs| {
                outputs[0]
                    .iter_mut()
                    .zip(inputs[0])
                    .for_each(|(output, input)| *output = 2 * input);
            });
        unsafe { lab.gpu.launch(&stream, double) }.unwrap();
        lab.launch_fill(&stream, x, 0);
        lab.sync(&stream);
        assert!(lab.gpu_holds(y, 40));
    });
}

#[test]
fn a_socket_carries_more_than_its_buffer_in_order() {
    let bytes: Vec<u8> = (0..6u32 << 20).map(|index| (index % 251) as u8).collect();
    two().explore(0..10, |rank| {
        let host = rank.backend().host();
        let address = (host.resolve("node-0").unwrap()[0], 80).into();
        let listener = (rank.index() == 0).then(|| host.listen(address).unwrap());
        rank.barrier();
        let Some(listener) = listener else {
            let (socket, mut rest) = (host.connect(address).unwrap(), &bytes[..]);
            let send = || {
                rest.split_off(..host.send(&socket, rest).unwrap())
                    .filter(|_| rest.is_empty())
                    .map(|_| ())
            };
            return host.poll_until(Time::NEVER, send).unwrap();
        };
        let (socket, _) = host.poll_until(Time::NEVER, || host.accept(&listener).unwrap()).unwrap();
        let (mut received, mut part) = (Vec::new(), vec![0; 1 << 20]);
        while let Some(count @ 1..) =
            host.poll_until(Time::NEVER, || host.recv(&socket, &mut part).unwrap())
        {
            received.extend_from_slice(&part[..count]);
        }
        assert!(received == bytes);
    });
}
