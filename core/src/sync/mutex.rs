//! A lock around a value, and waiting for that value to change.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::task::Waker;

use crate::{Host, Time};

/// A mutual-exclusion lock that may be held across backend calls. It is never poisoned.
pub struct Mutex<H: Host, T: ?Sized> {
    host: H,
    lock: H::Lock,
    value: UnsafeCell<T>,
}

// SAFETY: the lock lets one thread at a time reach the value.
unsafe impl<H: Host, T: ?Sized + Send> Sync for Mutex<H, T> {}

impl<H: Host, T> Mutex<H, T> {
    /// An unlocked mutex.
    pub fn new(host: &H, value: T) -> Self {
        Self { host: host.share(), lock: host.new_lock(), value: UnsafeCell::new(value) }
    }

    /// The value.
    pub fn into_inner(self) -> T {
        self.value.into_inner()
    }
}

impl<H: Host, T: ?Sized> Mutex<H, T> {
    /// Waits for the lock and takes it.
    #[inline]
    #[track_caller]
    pub fn lock(&self) -> MutexGuard<'_, H, T> {
        self.host.lock(&self.lock);
        MutexGuard { mutex: self, stays_on_its_thread: PhantomData }
    }

    /// The value, without locking: nobody else has the mutex.
    #[inline]
    pub fn get_mut(&mut self) -> &mut T {
        self.value.get_mut()
    }
}

/// The value of a locked [`Mutex`].
pub struct MutexGuard<'a, H: Host, T: ?Sized> {
    mutex: &'a Mutex<H, T>,
    stays_on_its_thread: PhantomData<*mut T>,
}

impl<H: Host, T: ?Sized> Deref for MutexGuard<'_, H, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: this guard holds the lock.
        unsafe { &*self.mutex.value.get() }
    }
}

impl<H: Host, T: ?Sized> DerefMut for MutexGuard<'_, H, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this guard holds the lock.
        unsafe { &mut *self.mutex.value.get() }
    }
}

impl<H: Host, T: ?Sized> Drop for MutexGuard<'_, H, T> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: this thread took the lock when it made the guard.
        unsafe { self.mutex.host.unlock(&self.mutex.lock) }
    }
}

/// Lets threads sleep until the value of a [`Mutex`] may have changed.
pub struct Condvar<H: Host> {
    sleepers: Mutex<H, Vec<Waker>>,
}

impl<H: Host> Condvar<H> {
    /// A condition that nobody waits for yet.
    pub fn new(host: &H) -> Self {
        Self { sleepers: Mutex::new(host, Vec::new()) }
    }

    /// Unlocks, sleeps until a notification or the deadline, and locks again. It may wake early.
    #[track_caller]
    pub fn wait<'a, T: ?Sized>(
        &self,
        guard: MutexGuard<'a, H, T>,
        deadline: Time,
    ) -> MutexGuard<'a, H, T> {
        let mutex = guard.mutex;
        let waker = mutex.host.waker();
        let mut sleepers = self.sleepers.lock();
        if !sleepers.iter().any(|sleeper| sleeper.will_wake(&waker)) {
            sleepers.push(waker);
        }
        drop((sleepers, guard));
        mutex.host.park(deadline);
        mutex.lock()
    }

    /// Wakes every waiting thread.
    #[track_caller]
    pub fn notify_all(&self) {
        self.sleepers.lock().drain(..).for_each(Waker::wake);
    }
}
