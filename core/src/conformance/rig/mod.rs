//! What a case works with: devices, memory that outlives the case, and a record of answers.
//!
//! The rig frees memory only after the case has dropped its queue pairs and the GPU has finished, so
//! its methods can wrap the `unsafe` calls. Ordering the accesses is each case's own business, and
//! the simulator's checker holds the legal ones to it.

mod gpu;
mod nic;

use std::cell::RefCell;
use std::fmt::{Debug, Display};
use std::time::Duration;

pub(super) use gpu::Stream;
pub(super) use nic::{Area, End, Tuning};

use super::{Needs, Outcome, Setup, Verdict};
use crate::backend::gpu::{GpuInfo, MemoryKind};
use crate::backend::verbs::{PostError, Status};
use crate::backend::{Cause, DeviceError, Span};
use crate::nic::{Nic, NicError, Registration};
use crate::{Backend, Gpu, Host, HostExt, Pattern};

/// How long a case waits for what must happen. It covers an emulated, busy machine.
pub(super) const PATIENCE: Duration = Duration::from_secs(10);
/// How long it waits to see that something does not happen.
pub(super) const QUIET: Duration = Duration::from_millis(30);

/// Why a case ended early.
pub(super) enum Stop {
    Skip(String),
    Fail(String),
}

pub(super) type Check<T = ()> = Result<T, Stop>;

macro_rules! failures {
    ($($error:ty),*) => {$(
        impl From<$error> for Stop {
            fn from(error: $error) -> Self {
                Self::Fail(error.to_string())
            }
        }
    )*};
}
failures!(DeviceError, PostError, NicError, Status, crate::TileLengthError);

/// Skips the case unless the machine has what it needs.
pub(super) fn require(present: bool, otherwise: &str) -> Check {
    present.then_some(()).ok_or_else(|| skip(otherwise))
}

pub(super) fn skip(reason: impl Display) -> Stop {
    Stop::Skip(reason.to_string())
}

/// A call's code, or `None` if it worked.
pub(super) fn refusal<T>(result: Result<T, impl Into<DeviceError>>) -> Option<Cause> {
    result.err().map(|error| error.into().cause())
}

pub(super) struct Rig<'a, B: Backend> {
    pub backend: &'a B,
    pub host: &'a B::Host,
    pub cuda: &'a B::Gpu,
    pub verbs: &'a B::Verbs,
    pub setup: &'a Setup<'a>,
    nic: Option<Nic<B>>,
    gpu: Option<GpuInfo>,
    held: RefCell<Held<B>>,
    wrong: RefCell<Vec<String>>,
    notes: RefCell<Vec<String>>,
}

struct Held<B: Backend> {
    registrations: Vec<Registration<B>>,
    memory: Vec<(MemoryKind, Span)>,
    gates: Vec<Span>,
}

impl<'a, B: Backend> Rig<'a, B> {
    pub fn new(backend: &'a B, setup: &'a Setup<'a>) -> Self {
        Self {
            backend,
            host: backend.host(),
            cuda: backend.gpu(),
            verbs: backend.verbs(),
            setup,
            nic: None,
            gpu: None,
            held: RefCell::new(Held {
                registrations: Vec::new(),
                memory: Vec::new(),
                gates: Vec::new(),
            }),
            wrong: RefCell::default(),
            notes: RefCell::default(),
        }
    }

    pub fn provide(&mut self, needs: Needs) -> Check {
        if matches!(needs, Needs::Gpu | Needs::Gdr) {
            self.gpu = Some(self.find_gpu()?);
        }
        if matches!(needs, Needs::Nic | Needs::Gdr) {
            self.nic = Some(self.setup.open_nic(self.backend).map_err(skip)?);
        }
        Ok(())
    }

    pub fn finish(self, ended: Check) -> Outcome {
        self.release();
        let mut reasons = self.wrong.take();
        let verdict = match ended {
            Ok(()) if reasons.is_empty() => Verdict::Passed,
            Err(Stop::Skip(reason)) if reasons.is_empty() => {
                reasons.push(reason);
                Verdict::Skipped
            }
            Err(Stop::Fail(reason)) => {
                reasons.push(reason);
                Verdict::Failed
            }
            _ => Verdict::Failed,
        };
        Outcome { verdict, reasons, notes: self.notes.take() }
    }

    /// After a sticky error the GPU refuses all of this, and the process ends anyway.
    fn release(&self) {
        let mut held = self.held.borrow_mut();
        held.registrations.clear();
        for &gate in &held.gates {
            self.open(gate);
        }
        if self.gpu.is_some() {
            let _ = self.cuda.synchronize_gpu(self.gpu());
        }
        for (kind, span) in held.memory.drain(..) {
            // SAFETY: the devices are done with it, and it is deregistered.
            let _ = unsafe {
                match kind {
                    MemoryKind::Host => self.host.free(span),
                    _ => self.cuda.free(span.ptr),
                }
            };
        }
    }

    /// Records a wrong answer, and goes on.
    pub fn expect<T: Debug + PartialEq>(&self, what: impl Display, actual: T, expected: T) {
        if actual != expected {
            let wrong = format!("{what}: expected {expected:?}, got {actual:?}");
            self.wrong.borrow_mut().push(wrong);
        }
    }

    /// Like [`expect`](Self::expect), where the rule allows several answers.
    pub fn expect_any<T: Debug + PartialEq>(&self, what: impl Display, actual: T, allowed: &[T]) {
        match allowed {
            [only] => self.expect(what, &actual, only),
            _ if allowed.contains(&actual) => self.note(what, actual),
            _ => self.confirm(format!("{what} is one of {allowed:?}, not {actual:?}"), false),
        }
    }

    pub fn confirm(&self, claim: impl Display, holds: bool) {
        if !holds {
            self.wrong.borrow_mut().push(format!("not so: {claim}"));
        }
    }

    /// Expects a call to have failed with this code.
    pub fn refused<T>(
        &self,
        what: impl Display,
        result: Result<T, impl Into<DeviceError>>,
        code: impl Into<Cause>,
    ) {
        self.expect(what, refusal(result), Some(code.into()));
    }

    /// Expects a call to have failed, where the rule names no code.
    pub fn fails<T>(&self, what: impl Display, result: Result<T, impl Into<DeviceError>>) {
        match refusal(result) {
            Some(cause) => self.note(what, format_args!("{cause}")),
            None => self.confirm(format_args!("{what} is refused"), false),
        }
    }

    /// Records an answer that no rule fixes.
    pub fn note(&self, what: impl Display, answer: impl Debug) {
        self.notes.borrow_mut().push(format!("{what}: {answer:?}"));
    }

    /// Polls for what must come.
    #[track_caller]
    pub fn wait<T>(&self, what: &str, mut poll: impl FnMut() -> Check<Option<T>>) -> Check<T> {
        let deadline = self.host.now() + PATIENCE;
        let came = self.host.poll_until(deadline, || poll().transpose());
        let site = std::panic::Location::caller();
        came.unwrap_or_else(|| Err(Stop::Fail(format!("no {what} in {PATIENCE:?} ({site})"))))
    }

    /// Memory that lasts until the case has ended.
    #[track_caller]
    pub fn alloc(&self, kind: MemoryKind, len: u64) -> Check<Span> {
        let span = match kind {
            MemoryKind::Host => self.host.alloc(len),
            MemoryKind::Pinned => self.cuda.alloc_pinned(len),
            MemoryKind::Gpu(gpu) => self.cuda.alloc(gpu, len),
        }?;
        self.held.borrow_mut().memory.push((kind, span));
        Ok(span)
    }

    /// Writes host memory with the pattern of `seed`.
    #[track_caller]
    pub fn fill(&self, span: Span, seed: u64) {
        // SAFETY: see the module's comment.
        unsafe { self.host.fill(span, &Pattern::seeded(seed)) }
    }

    /// Expects host memory to hold the pattern of `seed`.
    #[track_caller]
    pub fn holds(&self, what: impl Display, span: Span, seed: u64) {
        self.holds_pattern(what, span, &Pattern::seeded(seed));
    }

    #[track_caller]
    pub fn holds_pattern(&self, what: impl Display, span: Span, pattern: &Pattern) {
        // SAFETY: see the module's comment.
        let wrong = unsafe { self.host.compare(span, pattern, 1) };
        self.expect(format_args!("wrong bytes in {what}"), wrong, 0);
    }

    #[track_caller]
    pub fn read(&self, span: Span) -> Vec<u8> {
        let mut bytes = vec![0; span.len as usize];
        // SAFETY: see the module's comment.
        unsafe { self.host.read(span.ptr, &mut bytes) };
        bytes
    }

    #[track_caller]
    pub fn write(&self, span: Span, bytes: &[u8]) {
        // SAFETY: see the module's comment; the slice checks the length.
        unsafe { self.host.write(span.slice(0, bytes.len() as u64).ptr, bytes) }
    }

    /// The first 8 bytes, by a plain read.
    #[track_caller]
    pub fn word(&self, span: Span) -> u64 {
        bytemuck::pod_read_unaligned(&self.read(span.slice(0, 8)))
    }

    #[track_caller]
    pub fn load(&self, flag: Span) -> u64 {
        // SAFETY: see the module's comment; flags start their allocation or lie whole words into it.
        unsafe { self.host.load_flag(flag.ptr) }
    }

    #[track_caller]
    pub fn store(&self, flag: Span, value: u64) {
        // SAFETY: as for `load`.
        unsafe { self.host.store_flag(flag.ptr, value) }
    }

    #[track_caller]
    pub fn wait_flag(&self, flag: Span, value: u64) -> Check {
        self.wait("flag", || Ok((self.load(flag) == value).then_some(())))
    }
}
