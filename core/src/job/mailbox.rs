//! Letters between ranks that have no connection of their own yet, or no more.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Failure, Job};
use crate::{Host, Time};

/// One address on every rank. Letters pass through other ranks, so each must keep polling.
pub(crate) struct Mailbox<H: Host> {
    job: Job<H>,
    number: u64,
}

/// What a look into a [`Mailbox`] found.
pub(crate) struct Delivery<T> {
    pub letters: Vec<T>,
    pub failure: Option<Failure>,
    /// Whether anything came, if only to be passed on.
    pub had_traffic: bool,
    /// When to look again at the latest.
    pub next_look: Time,
}

impl<H: Host> Mailbox<H> {
    /// Every rank opens it at the same point, and makes a call on the job before sending to it.
    pub fn open(job: &Job<H>) -> Self {
        Self { number: job.overlay().open_mailbox(), job: job.clone() }
    }

    pub fn send(&self, to: usize, letter: &impl Serialize) {
        self.job.overlay().mail(to, self.number, encode(letter));
    }

    /// Sends to every rank, this one included. Of the letters with one key, each rank gets one.
    pub fn send_to_all(&self, key: u64, letter: &impl Serialize) {
        let letter = encode(letter);
        self.job.overlay().notify_all(self.number, key, letter);
    }

    /// Fails the job if some rank no longer answers.
    pub fn roll_call(&self, key: u64, grace: Duration) {
        self.job.overlay().roll_call(key ^ self.number, false, grace);
    }

    /// Says that this rank has finished, if all have whose letters pass through it.
    pub fn retire(&self) -> bool {
        let mut overlay = self.job.overlay();
        let may = overlay.is_retired_below(self.number);
        if may {
            overlay.retire(self.number);
        }
        may
    }

    pub fn look<T: DeserializeOwned>(&self) -> Delivery<T> {
        let mut overlay = self.job.overlay();
        let (had_traffic, next_look) = overlay.progress();
        let letters = overlay.take_mail(self.number);
        let decode = |letter: &Vec<u8>| postcard::from_bytes(letter).ok();
        Delivery {
            letters: letters.iter().filter_map(decode).collect(),
            failure: overlay.failure().cloned(),
            had_traffic,
            next_look,
        }
    }
}

fn encode(letter: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(letter).expect("letters are plain data")
}

impl<H: Host> Drop for Mailbox<H> {
    fn drop(&mut self) {
        self.job.overlay().close_mailbox(self.number);
    }
}
