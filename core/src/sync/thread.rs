//! A thread with a result.

use std::sync::mpsc;

use crate::Host;
use crate::backend::Result;

/// A thread from [`HostExt::spawn`](crate::HostExt::spawn). Dropping this detaches the thread.
pub struct JoinHandle<H: Host, T> {
    host: H,
    thread: H::Thread,
    result: std::sync::Mutex<mpsc::Receiver<T>>,
}

impl<H: Host, T: Send + 'static> JoinHandle<H, T> {
    #[track_caller]
    pub(crate) fn spawn(
        host: &H,
        name: &str,
        body: impl FnOnce() -> T + Send + 'static,
    ) -> Result<Self> {
        let (sender, result) = mpsc::sync_channel(1);
        // Nobody wants the result of a detached thread.
        let body = Box::new(move || drop(sender.send(body())));
        Ok(Self {
            host: host.share(),
            thread: host.start_thread(name, body)?,
            result: std::sync::Mutex::new(result),
        })
    }

    /// Waits for the thread and returns its result. All that it did is ordered before the caller.
    ///
    /// # Panics
    /// If the thread did, or if the caller is unwinding on the simulator, where it cannot wait.
    #[track_caller]
    pub fn join(self) -> T {
        self.try_join().expect("the thread was ended before it finished")
    }

    /// [`join`](Self::join) for destructors: `None` if the caller is unwinding and cannot wait.
    #[track_caller]
    pub fn try_join(self) -> Option<T> {
        self.host.join_thread(self.thread);
        self.result.into_inner().ok()?.try_recv().ok()
    }
}
