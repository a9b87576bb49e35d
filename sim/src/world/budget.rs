//! A limited resource: GPU memory, BAR1, locked memory.

use std::cell::Cell;
use std::rc::Rc;

pub(crate) struct Budget {
    pub limit: Cell<u64>,
    pub used: Cell<u64>,
}

/// A share of a [`Budget`], until it is dropped.
pub(crate) struct Claim(Rc<Budget>, u64);

impl Budget {
    pub fn new(limit: u64) -> Rc<Self> {
        Rc::new(Self { limit: Cell::new(limit), used: Cell::new(0) })
    }

    pub fn free(&self) -> u64 {
        self.limit.get().saturating_sub(self.used.get())
    }

    pub fn claim(self: &Rc<Self>, bytes: u64) -> Option<Claim> {
        (bytes <= self.free()).then(|| {
            self.used.set(self.used.get() + bytes);
            Claim(Rc::clone(self), bytes)
        })
    }

    /// Leaves only what is in use now.
    pub fn exhaust(&self) {
        self.limit.set(self.used.get());
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.used.set(self.0.used.get() - self.1);
    }
}
