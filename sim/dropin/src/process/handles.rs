//! The C objects that a program holds, and what each stands for in the model.

use std::any::Any;
use std::collections::VecDeque;
use std::ptr;

use gdrkit_sim::nic::Object;
use rustc_hash::FxHashMap;

use crate::caller::Caller;

/// How many destroyed objects stay readable. `verbs.h` reads one before it calls this library, so
/// only then can a later use be explained.
const REMEMBERED: usize = 4096;

/// An object of an open device, or with `None` the device itself.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Name {
    pub nic: usize,
    pub object: Option<Object>,
}

impl Name {
    /// The index, key or number that the model knows it by.
    pub fn id(self) -> usize {
        match self.object {
            None => self.nic,
            Some(Object::Domain(id) | Object::Notifier(id) | Object::Cq(id) | Object::Srq(id)) => {
                id
            }
            Some(Object::Region(id) | Object::Qp(id)) => id as usize,
        }
    }
}

/// Owns a C object without claiming sole access to it, since the program has a pointer.
struct Memory(*mut dyn Any);

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and the program gave up its pointer long ago.
        drop(unsafe { Box::from_raw(self.0) });
    }
}

#[derive(Default)]
pub struct Handles {
    names: FxHashMap<usize, Name>,
    live: FxHashMap<Name, (usize, Memory)>,
    /// Each with its address, and the call that destroyed it.
    destroyed: VecDeque<(usize, Caller, Memory)>,
}

impl Handles {
    /// Keeps `object`, whose part at `offset` is the program's handle, and returns that.
    pub fn insert<Raw>(&mut self, name: Name, object: impl Any, offset: usize) -> *mut Raw {
        let memory = Box::into_raw(Box::new(object));
        let handle = memory.wrapping_byte_add(offset).cast::<Raw>();
        self.names.insert(handle.expose_provenance(), name);
        self.live.insert(name, (handle.addr(), Memory(memory)));
        handle
    }

    pub fn remove(&mut self, name: Name, caller: Caller) {
        let Some((address, memory)) = self.live.remove(&name) else {
            return;
        };
        self.names.remove(&address);
        if self.destroyed.len() == REMEMBERED {
            self.destroyed.pop_front();
        }
        self.destroyed.push_back((address, caller, memory));
    }

    pub fn name_of<Raw>(&self, handle: *const Raw) -> Option<Name> {
        self.names.get(&handle.addr()).copied()
    }

    pub fn address_of(&self, nic: usize, object: Option<Object>) -> Option<*mut ()> {
        let &(address, _) = self.live.get(&Name { nic, object })?;
        Some(ptr::with_exposed_provenance_mut(address))
    }

    pub fn destroyer_of<Raw>(&self, handle: *const Raw) -> Option<Caller> {
        let found = self.destroyed.iter().rfind(|(address, ..)| *address == handle.addr());
        found.map(|&(_, caller, _)| caller)
    }
}
