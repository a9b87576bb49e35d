//! The CPU time of one message through each of the channel's interfaces, over a NIC that costs next
//! to nothing. One thread drives both ends, so a figure is the sender's and the receiver's together.
//!
//! Before it is timed, each case is checked to allocate nothing. `cargo test` runs that check too.

mod null;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::{Duration, Instant};

use criterion::{Criterion, criterion_group, criterion_main};
use gdrkit::channel::{Channel, Config, Endpoint, Event, Lane, Transfer};
use gdrkit::memory::{Buffer, MemoryKind};
use gdrkit::workspace::{self, Workspace};
use null::Null;

const MESSAGE_BYTES: u64 = 8;
const WINDOWS: [usize; 2] = [1, 64];
/// Enough for every queue to have reached its size.
const WARM_UP_ROUNDS: u32 = 200;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: passed on to the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: passed on to the caller.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct End {
    channel: Channel<Null>,
    endpoint: Endpoint<Null>,
    buffers: Vec<Buffer<Null>>,
    transfers: Vec<Transfer<Null>>,
    events: Vec<Event<Null>>,
}

impl End {
    fn wait_for_handles(&mut self) {
        let finished = self.transfers.drain(..).map(|it| it.wait().unwrap());
        self.buffers.extend(finished);
    }

    fn wait_for_events(&mut self, count: usize) {
        while self.events.len() < count {
            self.endpoint.poll(&mut self.events);
        }
        for event in self.events.drain(..) {
            let Event::Done { result, buffer, .. } = event else {
                panic!("unexpected {event:?}");
            };
            result.unwrap();
            self.buffers.extend(buffer);
        }
    }
}

struct Pair {
    sender: End,
    receiver: End,
    window: usize,
}

impl Pair {
    fn connect(null: &Null, workspace: &Workspace<Null>, window: usize) -> Self {
        let open = || Endpoint::new(null, Config::for_host().lane(Lane::Rdma)).unwrap();
        let (first, second) = (open(), open());
        let addresses = (first.address(), second.address());
        let end = |endpoint: Endpoint<Null>, peer| End {
            channel: endpoint.channel(peer),
            endpoint,
            buffers: Vec::from_iter((0..window).map(|_| workspace.alloc(MESSAGE_BYTES).unwrap())),
            transfers: Vec::new(),
            events: Vec::new(),
        };
        let mut pair =
            Self { sender: end(first, &addresses.1), receiver: end(second, &addresses.0), window };
        pair.drive_until(|channel| channel.rails().iter().any(|rail| rail.up));
        pair
    }

    fn drive_until(&mut self, goal: impl Fn(&Channel<Null>) -> bool) {
        while !goal(&self.sender.channel) || !goal(&self.receiver.channel) {
            for end in [&mut self.sender, &mut self.receiver] {
                end.endpoint.poll(&mut end.events);
                end.events.clear();
            }
        }
    }

    /// `Channel::send` and `recv`, and `wait` on each handle.
    fn by_handles(&mut self) {
        let (sender, receiver) = (&mut self.sender, &mut self.receiver);
        for buffer in receiver.buffers.drain(..) {
            receiver.transfers.push(receiver.channel.recv(buffer, None));
        }
        for buffer in sender.buffers.drain(..) {
            sender.transfers.push(sender.channel.send(buffer, None));
        }
        sender.wait_for_handles();
        receiver.wait_for_handles();
    }

    /// `Batch::send` and `recv`, and `Endpoint::poll`.
    fn by_batch(&mut self) {
        let (sender, receiver) = (&mut self.sender, &mut self.receiver);
        let mut batch = receiver.endpoint.batch();
        for buffer in receiver.buffers.drain(..) {
            batch.recv(&receiver.channel, 0, buffer, None, 0);
        }
        drop(batch);
        let mut batch = sender.endpoint.batch();
        for buffer in sender.buffers.drain(..) {
            batch.send(&sender.channel, 0, buffer, None, 0);
        }
        drop(batch);
        sender.wait_for_events(self.window);
        receiver.wait_for_events(self.window);
    }

    /// The time of `count` messages, which are rounded up to whole windows and scaled back.
    fn time(&mut self, round: fn(&mut Self), count: u64) -> Duration {
        let rounds = count.div_ceil(self.window as u64);
        let start = Instant::now();
        (0..rounds).for_each(|_| round(self));
        let share = count as f64 / (rounds * self.window as u64) as f64;
        start.elapsed().mul_f64(share)
    }
}

impl Drop for Pair {
    /// An endpoint that closes alone would wait for its peer, which this thread also drives.
    fn drop(&mut self) {
        self.sender.channel.close();
        self.drive_until(|channel| channel.error().is_some() && channel.rails().is_empty());
    }
}

fn message(criterion: &mut Criterion) {
    // SAFETY: nothing here starts a thread.
    let null = unsafe { Null::new() };
    let workspace = Workspace::new(&null, workspace::Config::on(MemoryKind::Host)).unwrap();
    let _scope = workspace.enter();
    let mut group = criterion.benchmark_group("channel message, both ends");
    let interfaces: [(_, fn(&mut Pair)); 2] =
        [("handles", Pair::by_handles), ("batch", Pair::by_batch)];
    for (interface, round) in interfaces {
        for window in WINDOWS {
            let name = format!("{interface}, {window} in flight");
            let mut pair = Pair::connect(&null, &workspace, window);
            (0..WARM_UP_ROUNDS).for_each(|_| round(&mut pair));
            let before = ALLOCATIONS.get();
            (0..WARM_UP_ROUNDS).for_each(|_| round(&mut pair));
            assert_eq!(ALLOCATIONS.get() - before, 0, "allocations of {name}");
            group.bench_function(name, |bencher| {
                bencher.iter_custom(|count| pair.time(round, count));
            });
        }
    }
}

criterion_group!(benches, message);
criterion_main!(benches);
