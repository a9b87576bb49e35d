//! Threads that carry long messages over TCP in stripes, each on an endpoint of its own.
//!
//! A socket's bytes are copied by the thread that makes the call, so one thread fills neither a fast
//! link nor loopback. Sender and receiver cut a message alike, from its length and strand.

use std::sync::Arc;

use super::execution::Token;
use crate::channel::{self, Channel, Endpoint, Event};
use crate::collective::Cause;
use crate::collective::schedule::{Direction, Transfer, share};
use crate::memory::Buffer;
use crate::sync::{JoinHandle, Receiver, RecvError, Sender, queue};
use crate::{Backend, HostExt, Time};

/// Shorter stripes cost more in frames and hand-overs than they gain.
const LEAST_STRIPE_BYTES: u64 = 128 << 10;

/// One stripe.
pub struct Load<B: Backend> {
    pub channel: Channel<B>,
    pub tag: u64,
    pub buffer: Buffer<B>,
    pub transfer: Transfer,
    pub token: Token,
}

type Receipt = (Token, Result<(), channel::Error>);

pub struct Porters<B: Backend> {
    pub endpoints: Vec<Arc<Endpoint<B>>>,
    loads: Vec<Sender<B::Host, Load<B>>>,
    threads: Vec<JoinHandle<B::Host, ()>>,
    receipts: Receiver<B::Host, Receipt>,
    /// How many receipts are still to come.
    carrying: usize,
}

impl<B: Backend> Porters<B> {
    pub fn start(backend: &B, config: &channel::Config, count: usize) -> Result<Self, Cause> {
        let (report, receipts) = queue(backend.host());
        let mut porters = Self {
            endpoints: Vec::new(),
            loads: Vec::new(),
            threads: Vec::new(),
            receipts,
            carrying: 0,
        };
        for _ in 0..count {
            let endpoint = Endpoint::new(backend, config.clone()).map_err(Cause::Endpoint)?;
            let (endpoint, (loads, inbox)) = (Arc::new(endpoint), queue(backend.host()));
            porters.endpoints.push(Arc::clone(&endpoint));
            porters.loads.push(loads);
            let report = report.clone();
            let work = move || carry(&endpoint, &inbox, &report);
            porters.threads.push(backend.host().spawn("gdrkit-tcp", work)?);
        }
        Ok(porters)
    }

    /// Each stripe of a message, with its porter. A short message has none.
    pub fn stripes(
        &self,
        whole: Transfer,
        strand: u64,
    ) -> impl ExactSizeIterator<Item = (usize, Transfer)> + use<B> {
        let porters = self.endpoints.len();
        let count = porters.min((whole.len / LEAST_STRIPE_BYTES) as usize);
        (0..count).map(move |index| {
            let pitch = share(whole.len, count as u64);
            let offset = index as u64 * pitch;
            let (at, len) = (whole.at.plus(offset), pitch.min(whole.len - offset));
            ((strand as usize * count + index) % porters, Transfer { at, len, ..whole })
        })
    }

    /// # Safety
    /// Nothing conflicts with the stripe's bytes until [`delivered`](Self::delivered) gives its token.
    pub unsafe fn hand_over(&mut self, porter: usize, load: Load<B>) {
        self.carrying += 1;
        // A porter works for as long as this lives.
        drop(self.loads[porter].send(load));
    }

    pub fn delivered(&mut self) -> Option<Receipt> {
        let receipt = (self.carrying > 0).then(|| self.receipts.try_recv().ok())??;
        self.carrying -= 1;
        Some(receipt)
    }
}

fn carry<B: Backend>(
    endpoint: &Endpoint<B>,
    inbox: &Receiver<B::Host, Load<B>>,
    report: &Sender<B::Host, Receipt>,
) {
    let mut events = Vec::new();
    loop {
        let mut batch = None;
        loop {
            let Load { channel, tag, buffer, transfer, token } = match inbox.try_recv() {
                Ok(load) => load,
                Err(RecvError::Empty) => break,
                Err(RecvError::Closed) => return,
            };
            let batch = batch.get_or_insert_with(|| endpoint.batch());
            // SAFETY: the contract of `hand_over`.
            unsafe { post(batch, &channel, tag, &buffer, transfer, token) };
        }
        drop(batch);
        endpoint.poll(&mut events);
        for event in events.drain(..) {
            if let Event::Done { token, result, .. } = event {
                drop(report.send((bytemuck::cast(token), result)));
            }
        }
        endpoint.idle(Time::NEVER);
    }
}

/// # Safety
/// Nothing conflicts with the transfer's bytes of `buffer` until the event with `token`.
pub unsafe fn post<B: Backend>(
    batch: &mut channel::Batch<'_, B>,
    channel: &Channel<B>,
    tag: u64,
    buffer: &Buffer<B>,
    transfer: Transfer,
    token: Token,
) {
    let (offset, len, token) = (transfer.at.offset, transfer.len, bytemuck::cast(token));
    // SAFETY: passed on to the caller.
    unsafe {
        match transfer.direction {
            Direction::Send => batch.send_part(channel, tag, buffer, offset, len, token),
            Direction::Receive => batch.recv_part(channel, tag, buffer, offset, len, token),
        }
    }
}

impl<B: Backend> Drop for Porters<B> {
    fn drop(&mut self) {
        // Each thread then closes its endpoint, side by side with the others.
        self.endpoints.clear();
        self.loads.clear();
        for thread in self.threads.drain(..) {
            thread.try_join();
        }
    }
}
