//! One async engine, under multi-threaded tokio on hardware and under `block_on` on the simulator.
//!
//! Clients queue tensors for a pool of tasks, each of which has the server echo them on a tag of its
//! own. Only the way to start a task differs between the two runs.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Poll;

use gdrkit::channel::{Channel, Config, Endpoint, Lane};
use gdrkit::memory::{Buffer, MemoryKind};
use gdrkit::workspace::{self, Workspace};
use gdrkit::{Pattern, prelude::*};
use gdrkit_hw::Hardware;
use gdrkit_sim::{Cluster, Sim};
use rstest::rstest;
use tokio::sync::{Mutex, mpsc, oneshot};

const TASKS: u64 = 4;
const TENSORS: u64 = 24;
const BYTES: u64 = 300_000;
/// The tags of the transfer whose future is dropped, and of the word that lets it go ahead.
const DROPPED: u64 = TASKS;
const GO: u64 = TASKS + 1;

type Task = Pin<Box<dyn Future<Output = ()> + Send>>;

struct Engine<'a, B: Backend> {
    channel: Channel<B>,
    workspace: Workspace<B>,
    spawn: &'a dyn Fn(Task),
}

impl<'a, B: Backend> Engine<'a, B> {
    fn new(backend: &B, memory: MemoryKind, channel: Channel<B>, spawn: &'a dyn Fn(Task)) -> Self {
        Self {
            channel,
            workspace: Workspace::new(backend, workspace::Config::on(memory)).unwrap(),
            spawn,
        }
    }

    fn start<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> oneshot::Receiver<T> {
        let (done, result) = oneshot::channel();
        (self.spawn)(Box::pin(async { drop(done.send(task.await)) }));
        result
    }

    fn tensor(&self, len: u64, seed: u64) -> Buffer<B> {
        let mut tensor = self.workspace.alloc(len).unwrap();
        tensor.fill(&Pattern::seeded(seed)).unwrap();
        tensor
    }

    async fn client(&self) {
        let _scope = self.workspace.enter();
        let (queue, jobs) = mpsc::channel::<(Buffer<B>, Buffer<B>, oneshot::Sender<_>)>(2);
        let jobs = Arc::new(Mutex::new(jobs));
        let tasks = Vec::from_iter((0..TASKS).map(|tag| {
            let (channel, jobs) = (self.channel.clone(), Arc::clone(&jobs));
            self.start(async move {
                for _ in 0..TENSORS / TASKS {
                    let (tensor, room, reply) = jobs.lock().await.recv().await.unwrap();
                    let echo = channel.recv_tagged(tag, room, None);
                    channel.send_tagged(tag, tensor, None).await.unwrap();
                    reply.send(echo.await.unwrap()).unwrap();
                }
            })
        }));
        let mut echoes = Vec::new();
        for seed in 0..TENSORS {
            let (reply, echo) = oneshot::channel();
            let job = (self.tensor(BYTES, seed), self.tensor(BYTES, !seed), reply);
            queue.send(job).await.unwrap();
            echoes.push(echo);
        }
        for (seed, echo) in (0..).zip(echoes) {
            assert_holds(&echo.await.unwrap(), seed);
        }
        for task in tasks {
            task.await.unwrap();
        }
        self.drop_a_send().await;
    }

    /// The workspace would hand the tensor's memory out again if dropping the future freed it.
    async fn drop_a_send(&self) {
        let tensor = self.tensor(BYTES, DROPPED);
        let held = tensor.span();
        {
            let mut send = pin!(self.channel.send_tagged(DROPPED, tensor, None));
            let first_poll = poll_fn(|context| Poll::Ready(send.as_mut().poll(context)));
            assert!(first_poll.await.is_pending());
        }
        let others = Vec::from_iter((0..3 * TENSORS).map(|_| self.tensor(BYTES, 0)));
        for other in others.iter().map(Buffer::span) {
            assert!(other.end() <= held.address() || held.end() <= other.address());
        }
        let go = self.channel.send_tagged(GO, self.tensor(1, 0), None);
        let done = self.channel.recv_tagged(GO, go.await.unwrap(), None);
        done.await.unwrap();
    }

    async fn server(&self) {
        let _scope = self.workspace.enter();
        let tasks = Vec::from_iter((0..TASKS).map(|tag| {
            let (channel, mut room) = (self.channel.clone(), self.tensor(BYTES, !0));
            self.start(async move {
                for _ in 0..TENSORS / TASKS {
                    let tensor = channel.recv_tagged(tag, room, None).await.unwrap();
                    room = channel.send_tagged(tag, tensor, None).await.unwrap();
                }
            })
        }));
        for task in tasks {
            task.await.unwrap();
        }
        let go = self.channel.recv_tagged(GO, self.tensor(1, 0), None);
        let (go, room) = (go.await.unwrap(), self.tensor(BYTES, 0));
        let dropped = self.channel.recv_tagged(DROPPED, room, None);
        assert_holds(&dropped.await.unwrap(), DROPPED);
        self.channel.send_tagged(GO, go, None).await.unwrap();
    }

    async fn run(&self, is_client: bool) {
        match is_client {
            true => self.client().await,
            false => self.server().await,
        }
    }
}

#[track_caller]
fn assert_holds<B: Backend>(tensor: &Buffer<B>, seed: u64) {
    assert_eq!(tensor.compare(&Pattern::seeded(seed), 1).unwrap(), 0);
}

#[rstest]
fn it_runs_under_multi_threaded_tokio(#[values(Lane::Tcp, Lane::SameProcess)] lane: Lane) {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    let runtime = builder.worker_threads(4).build().unwrap();
    let hardware = Hardware::new();
    let endpoints = [(); 2].map(|()| Endpoint::new(&hardware, Config::for_host().lane(lane)));
    let endpoints = endpoints.map(Result::unwrap);
    let side = |index: usize| {
        let channel = endpoints[index].channel(&endpoints[1 - index].address());
        let spawn = |task: Task| drop(runtime.spawn(task));
        let engine = Engine::new(&hardware, MemoryKind::Host, channel, &spawn);
        runtime.block_on(engine.run(index == 0));
    };
    std::thread::scope(|threads| {
        threads.spawn(|| side(0));
        side(1);
    });
}

#[rstest]
fn it_runs_under_block_on_in_the_simulator(
    #[values(Lane::Gdr, Lane::StagedRdma, Lane::Tcp)] lane: Lane,
) {
    let sim = Sim::new(Cluster::preset("h100-ndr").nodes(2).gpus_per_node(1));
    sim.explore(0..4, |rank| {
        let (backend, gpu) = (rank.backend(), rank.gpu());
        let config = Config::for_gpu(gpu).interface("eth0").lane(lane);
        let endpoint = Endpoint::new(backend, config).unwrap();
        let channel = endpoint.channel(&rank.all_gather(endpoint.address())[1 - rank.index()]);
        let spawn = |task: Task| {
            let own = backend.clone();
            let thread = (backend.host()).spawn("task", move || own.host().block_on(task));
            drop(thread.unwrap());
        };
        let engine = Engine::new(backend, MemoryKind::Gpu(gpu), channel, &spawn);
        backend.host().block_on(engine.run(rank.index() == 0));
    });
}
