//! The threads that turn the engine: its own, or a caller that is waiting in any case.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{Command, Engine};
use crate::backend::Result;
use crate::channel::{Endpoint, LaneChoice};
use crate::sync::{JoinHandle, Mutex, Sender, queue};
use crate::{Backend, Host, HostExt};

/// The callers' side of an [`Engine`]. Dropping it ends the engine and its thread.
pub struct Driver<B: Backend> {
    commands: Sender<B::Host, Command<B>>,
    thread: Option<JoinHandle<B::Host, ()>>,
    /// Set while a caller turns the engine. It orders nothing; the lock does.
    is_borrowed: AtomicBool,
    engine: Arc<Mutex<B::Host, Engine<B>>>,
    endpoint: Arc<Endpoint<B>>,
    host: B::Host,
}

impl<B: Backend> Driver<B> {
    pub fn start(backend: &B, mut engine: Engine<B>) -> Result<Self> {
        let host = backend.host();
        let (commands, inbox) = queue(host);
        engine.commands = Some(inbox);
        let endpoint = Arc::clone(&engine.endpoint);
        let engine = Arc::new(Mutex::new(host, engine));
        let (own_engine, own_endpoint) = (Arc::clone(&engine), Arc::clone(&endpoint));
        let thread = host.spawn("gdrkit-collective", move || {
            // A separate statement, so that the lock is free while the thread idles.
            let turn = || own_engine.lock().turn();
            while let Some(deadline) = turn() {
                own_endpoint.idle(deadline);
            }
        })?;
        Ok(Self {
            commands,
            thread: Some(thread),
            is_borrowed: AtomicBool::new(false),
            engine,
            endpoint,
            host: host.share(),
        })
    }

    pub fn send(&self, command: Command<B>) {
        // The engine takes commands for as long as this lives.
        drop(self.commands.send(command));
    }

    /// Turns the engine on this thread until `is_done`, which saves two hand-overs between threads.
    /// If another caller is doing so, it only sends.
    pub fn send_and_drive(&self, command: Command<B>, is_done: impl Fn() -> bool) {
        if self.is_borrowed.swap(true, Ordering::Relaxed) {
            return self.send(command);
        }
        let mut engine = self.engine.lock();
        engine.take_commands();
        engine.obey(command);
        while let Some(deadline) = engine.turn().filter(|_| !is_done()) {
            self.endpoint.idle(deadline);
        }
        let has_more = engine.is_running();
        drop(engine);
        self.is_borrowed.store(false, Ordering::Relaxed);
        if has_more {
            self.host.wake_idlers();
        }
    }

    pub fn endpoint(&self) -> &Endpoint<B> {
        &self.endpoint
    }

    pub fn lanes(&self) -> Vec<(usize, LaneChoice)> {
        self.engine.lock().peers.lanes()
    }
}

impl<B: Backend> Drop for Driver<B> {
    fn drop(&mut self) {
        self.send(Command::Stop);
        // The rest is dropped on this thread, since freeing GPU memory may wait for streams.
        self.thread.take().map(JoinHandle::try_join);
    }
}
