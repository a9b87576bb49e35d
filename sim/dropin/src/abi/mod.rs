//! libibverbs' functions. Each translates its arguments, asks the model, and fails as C expects.
//!
//! Every function of the real library that takes a verbs object is here, since one left out would
//! hand the real library a simulated object.

mod attributes;
mod batch;
mod completion;
mod device;
mod events;
mod memory;
mod names;
mod post;
mod query;
mod queue_pair;
mod unmap;
mod unsupported;

use std::borrow::Cow;
use std::ffi::{c_char, c_int};
use std::{io, ptr};

use gdrkit::backend::Errno;
use gdrkit_sim::exec::Incident;
use gdrkit_sim::nic::{Context, Object, Refusal};
use ibverbs_sys::ibv_context;

use crate::memory::Pin;
use crate::process::handles::Name;
use crate::process::{Nic, Process, State};
use crate::symbols::describe;
use crate::wire::Wire;

/// A call that fails, and what the user is told of it.
struct Failure {
    errno: Errno,
    report: Option<(Incident, Cow<'static, str>)>,
}

impl Failure {
    fn invalid(reason: impl Into<Cow<'static, str>>) -> Self {
        Self::of_misuse(Refusal::new(Errno::EINVAL, reason))
    }

    /// A refusal that a correct program meets only if a queue is full or the network is broken.
    fn of_misuse(refusal: Refusal) -> Self {
        match refusal.errno {
            _ if refusal.queue_full => refusal.errno.into(),
            Errno::EINVAL | Errno::ENOMEM => Self::told(Incident::InvalidCall, refusal),
            _ => refusal.into(),
        }
    }

    fn told(incident: Incident, Refusal { errno, reason, .. }: Refusal) -> Self {
        let report = Some((incident, format!("{errno:?}: {reason}").into()));
        Self { errno, report }
    }

    fn unsupported(feature: &str) -> Self {
        let summary = format!("the simulated NIC has no {feature}");
        Self { errno: Errno::EOPNOTSUPP, report: Some((Incident::Unsupported, summary.into())) }
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self::told(Incident::RefusedCall, refusal)
    }
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        Self { errno, report: None }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        error.raw_os_error().map_or(Errno::EIO, Errno).into()
    }
}

/// A call on a live handle, with the process's lock held.
struct Call<'a> {
    process: &'a Process,
    state: &'a mut State,
    name: Name,
}

/// Runs a call under the process's lock, and reports its failure.
#[inline]
fn attempt<T>(
    verb: &str,
    action: impl FnOnce(&Process, &mut State) -> Result<T, Failure>,
) -> Result<T, Errno> {
    let process = Process::get().ok_or(Errno::ENODEV)?;
    let state = &mut *process.enter();
    let outcome = action(process, state);
    state.announce_events();
    outcome.map_err(|Failure { errno, report }| {
        if let Some((incident, summary)) = report {
            let caller = state.wire.call.caller;
            state.wire.reporter.incident(incident, verb, &summary, caller);
        }
        errno
    })
}

/// As [`attempt`], once `handle` has been found to be live.
#[inline]
fn call<Raw, T>(
    verb: &str,
    handle: *const Raw,
    action: impl FnOnce(&mut Call<'_>) -> Result<T, Failure>,
) -> Result<T, Errno> {
    attempt(verb, |process, state| {
        let name = find(state, handle)?;
        action(&mut Call { process, state, name })
    })
}

#[inline]
fn find<Raw>(state: &State, handle: *const Raw) -> Result<Name, Failure> {
    let name = state.handles.name_of(handle);
    name.ok_or_else(|| {
        Failure::invalid(match state.handles.destroyer_of(handle) {
            Some(caller) => format!("the object was destroyed, in {}", describe(caller)),
            None => format!("{handle:p} is no verbs object of this process; none survives a fork"),
        })
    })
}

impl Call<'_> {
    /// What the model knows the call's object by.
    fn id(&self) -> usize {
        self.name.id()
    }

    /// The same of another object, which must belong to the same open device.
    fn sibling<Raw>(&self, handle: *const Raw) -> Result<usize, Failure> {
        let name = find(self.state, handle)?;
        match name.nic == self.name.nic {
            true => Ok(name.id()),
            false => Err(Failure::invalid("the objects belong to different contexts")),
        }
    }

    fn optional_sibling<Raw>(&self, handle: *const Raw) -> Result<Option<usize>, Failure> {
        (!handle.is_null()).then(|| self.sibling(handle)).transpose()
    }

    fn context(&self) -> *mut ibv_context {
        let context = self.state.handles.address_of(self.name.nic, None);
        context.expect("it is open").cast()
    }

    fn nic(&mut self) -> &mut Nic {
        self.state.nics.get_mut(&self.name.nic).expect("its handles end with it")
    }

    #[inline]
    fn model(&mut self) -> (&mut Context<Wire>, &mut Wire) {
        let nic = self.state.nics.get_mut(&self.name.nic).expect("its handles end with it");
        (&mut nic.model, &mut self.state.wire)
    }

    /// Makes the handle of a new object. `memory` starts with its C form.
    fn hand_out<Raw>(&mut self, object: Object, memory: impl std::any::Any) -> *mut Raw {
        let name = Name { object: Some(object), ..self.name };
        self.state.handles.insert(name, memory, 0)
    }

    /// Destroys the call's object, unless it has children (V41).
    fn destroy(&mut self) -> Result<Option<Pin>, Failure> {
        let object = self.name.object.expect("devices are closed, not destroyed");
        match object {
            // Requests that are still in a link are to find the key gone (V40).
            Object::Region(_) => self.state.settle(),
            Object::Qp(_) => {
                self.state.progress();
                self.state.settle();
            }
            _ => {
                let (model, wire) = self.model();
                model.check_childless(wire, object).map_err(|busy| busy.errno)?;
            }
        }
        let (model, wire) = self.model();
        let pin = model.destroy(wire, object);
        self.state.forget(self.name);
        Ok(pin)
    }
}

/// A C string in a buffer, cut short if it must be.
fn text<const N: usize>(text: &str) -> [c_char; N] {
    let mut buffer = [0; N];
    for (slot, byte) in buffer[..N - 1].iter_mut().zip(text.bytes()) {
        *slot = byte as c_char;
    }
    buffer
}

fn set_errno(errno: Errno) -> c_int {
    // SAFETY: it is this thread's own.
    unsafe { libc::__errno_location().write(errno.0) };
    errno.0
}

/// For the calls that return the error number.
fn status<T>(outcome: Result<T, Errno>) -> c_int {
    outcome.map_or_else(set_errno, |_| 0)
}

/// For those that return -1.
fn minus_one<T>(outcome: Result<T, Errno>) -> c_int {
    -status(outcome).signum()
}

/// For those that return null.
fn or_null<T>(outcome: Result<*mut T, Errno>) -> *mut T {
    outcome.map_err(set_errno).unwrap_or(ptr::null_mut())
}
