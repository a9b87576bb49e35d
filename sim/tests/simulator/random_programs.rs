//! Small random programs, judged by the checker and by a graph search that shares no code with it.
//!
//! The reference makes a node for each call and each device access, adds the edges that the device
//! rules promise, and calls a program racy if two conflicting accesses have no path between them.

use std::sync::Arc;

use gdrkit::backend::gpu::{EventKind, Kernel, UserKernel};
use gdrkit::backend::verbs::{Completion, Operation, RecvRequest, SendFlags, SendRequest};
use gdrkit::backend::{Span, verbs::Payload};
use gdrkit::prelude::*;
use gdrkit::sync::Atomic;
use gdrkit::{Pattern, Time};
use gdrkit_sim::{FindingKind, SimBackend, SimHost};

use crate::lab::*;

const CELLS: u64 = 6;
const CELL_BYTES: u64 = 32;

/// One or two neighbouring cells.
#[derive(Clone, Copy, Debug)]
struct Cells(u64, u64);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Verb {
    Write,
    Read,
    Send,
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Cpu {
        cells: Cells,
        writes: bool,
    },
    Kernel {
        stream: usize,
        cells: Cells,
        writes: bool,
    },
    Copy {
        stream: usize,
        from: Cells,
        to: Cells,
    },
    Synchronize {
        stream: usize,
    },
    /// Records an event on one stream, for the other to wait for.
    Follow {
        later: usize,
    },
    Post {
        verb: Verb,
        local: Cells,
        remote: Cells,
        fenced: bool,
        signaled: bool,
    },
    PollSend,
    PollReceive,
    /// Tells the other thread, or hears from it.
    Tell,
    Hear,
}

/// Each of two threads has two streams and a queue pair of its own, and they share the memory. A
/// step that races is drawn again, so that order is tight; odd seeds may end with one.
fn generate(seed: u64) -> Vec<(usize, Step)> {
    let random = &mut fastrand::Rng::with_seed(seed);
    // For each thread: send completions, receive completions and messages that it has yet to take.
    let (mut program, mut due) = (Vec::new(), [[0; 3]; 2]);
    let (threads, length, waits) = (random.usize(1..=2), random.usize(4..28), random.u8(1..5));
    while program.len() < length {
        let (thread, stream, writes, len) =
            (random.usize(..threads), random.usize(..2), random.u8(..3) == 0, random.u64(1..=2));
        let [a, b] = [(); 2].map(|()| Cells(random.u64(..=CELLS - len), len));
        let apart = a.0.abs_diff(b.0) >= len;
        let step = match (random.u8(..8) < waits, random.u8(..6)) {
            (false, 0) => Step::Cpu { cells: a, writes },
            (false, 1) => Step::Kernel { stream, cells: a, writes },
            (false, 2) if apart => Step::Copy { stream, from: a, to: b },
            (false, _) if apart => {
                let verb = [Verb::Write, Verb::Read, Verb::Send][random.usize(..3)];
                Step::Post {
                    verb,
                    local: a,
                    remote: b,
                    fenced: random.u8(..4) == 0,
                    signaled: random.u8(..4) > 0,
                }
            }
            (true, 0) => Step::Synchronize { stream },
            (true, 1) => Step::Follow { later: stream },
            (true, 2) if due[thread][0] > 0 => Step::PollSend,
            (true, 3) if due[thread][1] > 0 => Step::PollReceive,
            (true, 4) if threads == 2 => Step::Tell,
            (true, 5) if due[thread][2] > 0 => Step::Hear,
            _ => continue,
        };
        if reference_finds_a_race(&[&program[..], &[(thread, step)]].concat()) {
            if seed % 2 == 1 && 2 * program.len() >= length {
                return [program, vec![(thread, step)]].concat();
            }
            continue;
        }
        match step {
            Step::Post { verb, signaled, .. } => {
                due[thread][0] += i32::from(signaled);
                due[thread][1] += i32::from(verb == Verb::Send);
            }
            Step::PollSend => due[thread][0] -= 1,
            Step::PollReceive => due[thread][1] -= 1,
            Step::Tell => due[1 - thread][2] += 1,
            Step::Hear => due[thread][2] -= 1,
            _ => {}
        }
        program.push((thread, step));
    }
    program
}

#[derive(Default)]
struct Graph {
    /// For each node, a bit for every node that has a path to it, itself included.
    before: Vec<u128>,
    accesses: Vec<(usize, Cells, bool)>,
}

impl Graph {
    fn node(&mut self, after: &[&[usize]]) -> usize {
        let own = 1 << self.before.len();
        self.before.push(after.concat().iter().fold(own, |bits, &node| bits | self.before[node]));
        self.before.len() - 1
    }

    fn access(&mut self, after: &[&[usize]], cells: Cells, writes: bool) -> usize {
        let node = self.node(after);
        self.accesses.push((node, cells, writes));
        node
    }

    fn has_race(&self) -> bool {
        self.accesses.iter().any(|&(late, a, a_writes)| {
            self.accesses.iter().any(|&(early, b, b_writes)| {
                let overlap = a.0 < b.0 + b.1 && b.0 < a.0 + a.1;
                early < late
                    && overlap
                    && (a_writes || b_writes)
                    && self.before[late] >> early & 1 == 0
            })
        })
    }
}

/// The nodes that one thread's later steps can come after.
#[derive(Default)]
struct History {
    calls: Vec<usize>,
    streams: [Vec<usize>; 2],
    sources: Vec<usize>,
    answers: Vec<usize>,
    placed: Vec<usize>,
    served: Vec<usize>,
    served_before_fence: Vec<usize>,
    send_completions: Vec<usize>,
    receive_completions: Vec<usize>,
    inbox: Vec<usize>,
}

fn reference_finds_a_race(program: &[(usize, Step)]) -> bool {
    let (mut graph, mut threads) = (Graph::default(), <[History; 2]>::default());
    for &(thread, step) in program {
        let own = &mut threads[thread];
        let call = match step {
            Step::Cpu { cells, writes } => graph.access(&[&own.calls], cells, writes),
            Step::Synchronize { stream } => graph.node(&[&own.calls, &own.streams[stream]]),
            Step::PollSend => graph.node(&[&own.calls, &[own.send_completions.remove(0)]]),
            Step::PollReceive => graph.node(&[&own.calls, &[own.receive_completions.remove(0)]]),
            Step::Hear => graph.node(&[&own.calls, &[own.inbox.remove(0)]]),
            _ => graph.node(&[&own.calls]),
        };
        own.calls = vec![call];
        match step {
            Step::Kernel { stream, cells, writes } => {
                own.streams[stream] =
                    vec![graph.access(&[&[call], &own.streams[stream]], cells, writes)]
            }
            Step::Copy { stream, from, to } => {
                let read = graph.access(&[&[call], &own.streams[stream]], from, false);
                own.streams[stream] = vec![graph.access(&[&[read]], to, true)];
            }
            Step::Follow { later } => own.streams[later] = own.streams.concat(),
            Step::Post { verb, local, remote, fenced, signaled } => {
                // V26: only a fence waits for earlier reads.
                let fence = if fenced { own.answers.clone() } else { Vec::new() };
                if fenced {
                    own.served_before_fence = own.served.clone();
                }
                // V23, V25: each request runs at the target after the earlier messages.
                let at_target = graph.access(
                    &[&[call], &own.placed, &own.served_before_fence],
                    remote,
                    verb != Verb::Read,
                );
                if verb == Verb::Read {
                    own.served.push(at_target);
                    own.answers.push(graph.access(
                        &[&[call], &own.sources, &own.answers],
                        local,
                        true,
                    ));
                } else {
                    own.placed.push(at_target);
                    own.sources.push(graph.access(&[&[call], &fence], local, false));
                }
                // V11: a completion covers its request and all before it.
                if signaled {
                    own.send_completions.push(graph.node(&[
                        &own.sources,
                        &own.answers,
                        &own.placed,
                        &own.served,
                    ]));
                }
                own.receive_completions.extend((verb == Verb::Send).then_some(at_target));
            }
            Step::Tell => threads[1 - thread].inbox.push(call),
            _ => {}
        }
    }
    graph.has_race()
}

struct Devices {
    backend: SimBackend,
    memory: Mem,
    streams: [Stream; 2],
    qp: Qp,
    cqs: [Cq; 2],
}

impl Devices {
    fn new(lab: &Lab, memory: Mem) -> Self {
        let cqs = [(); 2].map(|()| lab.verbs.create_cq(&lab.device, 64, None).unwrap());
        let mut config = gdrkit::backend::verbs::QpConfig::new(&cqs[0], 32);
        config.recv_cq = &cqs[1];
        let qp = lab.verbs.create_qp(&lab.domain, &config).unwrap();
        lab.bring_up(&qp, (lab.address(), lab.verbs.qp_number(&qp)), |_, _| ());
        Self {
            backend: lab.rank.backend().clone(),
            memory,
            streams: [lab.stream(), lab.stream()],
            qp,
            cqs,
        }
    }

    fn part(&self, cells: Cells) -> Mem {
        self.memory.part(cells.0 * CELL_BYTES, cells.1 * CELL_BYTES)
    }

    /// `messages` has a word for each message to each thread.
    fn run(&self, thread: usize, program: &[(usize, Step)], messages: &[Vec<Atomic<SimHost>>; 2]) {
        let (host, gpu, verbs) = (self.backend.host(), self.backend.gpu(), self.backend.verbs());
        let span = |cells| -> Span { self.part(cells).span };
        let poll = |cq| {
            host.poll_until(Time::NEVER, || {
                (verbs.poll(cq, &mut [Completion::EMPTY]).unwrap() == 1).then_some(())
            })
        };
        let (mut inbox, mut outbox) = (messages[thread].iter(), messages[1 - thread].iter());
        for &(_, step) in program.iter().filter(|(owner, _)| *owner == thread) {
            match step {
                Step::Cpu { cells, writes: true } => unsafe {
                    host.fill(span(cells), &Pattern::byte(1))
                },
                Step::Cpu { cells, .. } => drop(unsafe { host.view(span(cells)) }),
                Step::Kernel { stream, cells, writes } => {
                    let kernel = UserKernel::new("step", |_| Ok(()));
                    let fill = Kernel::Fill { target: span(cells), pattern: Pattern::byte(2) };
                    unsafe {
                        gpu.launch(
                            &self.streams[stream],
                            if writes { kernel.like(fill) } else { kernel.reads(span(cells)) },
                        )
                    }
                    .unwrap();
                }
                Step::Copy { stream, from, to } => {
                    unsafe {
                        gpu.run(
                            &self.streams[stream],
                            &Kernel::Copy { target: span(to).ptr, source: span(from) },
                        )
                    }
                    .unwrap();
                }
                Step::Synchronize { stream } => {
                    gpu.synchronize_stream(&self.streams[stream]).unwrap()
                }
                Step::Follow { later } => {
                    let event = gpu.create_event(0, EventKind::Ordering).unwrap();
                    gpu.record_event(&event, &self.streams[1 - later]).unwrap();
                    gpu.wait_event(&self.streams[later], &event).unwrap();
                }
                Step::Post { verb, local, remote, fenced, signaled } => {
                    let operation = match verb {
                        Verb::Write => Operation::Write(self.part(remote).remote()),
                        Verb::Read => Operation::Read(self.part(remote).remote()),
                        Verb::Send => {
                            unsafe {
                                verbs.post_recv(
                                    &self.qp,
                                    &[RecvRequest { id: 0, sges: &[self.part(remote).sge()] }],
                                )
                            }
                            .unwrap();
                            Operation::Send
                        }
                    };
                    let mut flags = SendFlags::empty();
                    flags.set(SendFlags::FENCE, fenced);
                    flags.set(SendFlags::SIGNALED, signaled);
                    let request = SendRequest {
                        id: 0,
                        operation,
                        payload: Payload::Registered(&[self.part(local).sge()]),
                        flags,
                    };
                    unsafe { verbs.post_send(&self.qp, &[request]) }.unwrap();
                }
                Step::PollSend => poll(&self.cqs[0]).unwrap(),
                Step::PollReceive => poll(&self.cqs[1]).unwrap(),
                Step::Tell => outbox.next().unwrap().store(1),
                Step::Hear => {
                    let word = inbox.next().unwrap();
                    host.poll_until(Time::NEVER, || (word.load() == 1).then_some(()));
                }
            }
        }
        // Long enough for all that is in flight to happen.
        host.sleep(100 * SLOW);
    }
}

#[test]
fn the_checker_agrees_with_a_graph_search() {
    let programs = std::env::var("GDRKIT_PROGRAMS").map_or(3000, |count| count.parse().unwrap());
    let (sim, mut racy) = (one(), 0);
    for seed in 0..programs {
        let program = Arc::new(generate(seed));
        let outcome = sim.clone().seed(seed).try_run(|rank| {
            let lab = Lab::new(rank);
            let memory = lab.on_host(CELLS * CELL_BYTES);
            let tells = program.iter().filter(|(_, step)| matches!(step, Step::Tell));
            let messages = Arc::new(
                [(); 2].map(|()| tells.clone().map(|_| Atomic::new(lab.host, 0)).collect()),
            );
            let threads = [0, 1].map(|thread| {
                let (devices, program, messages) =
                    (Devices::new(&lab, memory), Arc::clone(&program), Arc::clone(&messages));
                lab.host.spawn("worker", move || devices.run(thread, &program, &messages)).unwrap()
            });
            threads.into_iter().for_each(|thread| thread.join());
        });
        let is_race = |kind| {
            matches!(
                kind,
                FindingKind::DataRace | FindingKind::BufferInFlight | FindingKind::MissingFence
            )
        };
        let expected = reference_finds_a_race(&program);
        let agrees = outcome.findings.iter().all(|finding| is_race(finding.kind))
            && outcome.findings.is_empty() != expected;
        assert!(agrees, "program {seed} is racy: {expected}\n{program:#?}\n{outcome}");
        racy += u64::from(expected);
    }
    assert!(
        (programs / 4..programs * 3 / 4).contains(&racy),
        "{racy} of {programs} programs are racy"
    );
}
