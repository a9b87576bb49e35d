//! Turns a [`Caller`] into a function's name, file and line. The caller can be another process.

use std::borrow::Cow;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use addr2line::{Loader, demangle_auto};

use crate::caller::Caller;
use crate::memory::maps;

struct Place {
    function: Option<String>,
    /// The file and line, or else the object file and the offset in it.
    position: String,
}

impl Place {
    fn is_wrapper(&self) -> bool {
        let function = self.function.as_deref().unwrap_or_default();
        function.trim_start_matches('_').starts_with("ibv_")
    }
}

/// As `main (client.c:12)`, or as much of that as the program's symbols give.
pub fn describe(caller: Caller) -> String {
    let listing = fs::read_to_string(format!("/proc/{}/maps", caller.pid)).unwrap_or_default();
    let mut places = (caller.returns.iter()).flat_map(|&address| places(&listing, address));
    match places.find(|place| !place.is_wrapper()) {
        Some(Place { function, position }) => match function {
            Some(function) => format!("{function} ({position})"),
            None => position,
        },
        None => "a process that has ended".to_owned(),
    }
}

/// The functions that a return address is in, the innermost inlined one first.
fn places(listing: &str, return_address: usize) -> Vec<Place> {
    let call = (return_address as u64).wrapping_sub(1);
    let Some(path) = maps::areas(listing).find(|area| area.range.contains(&call)) else {
        return Vec::new();
    };
    let path = path.path;
    let first = maps::areas(listing).find(|area| area.path == path);
    let base = first.filter(|_| !has_fixed_addresses(path));
    let probe = call - base.map_or(0, |area| area.range.start);
    let name = Path::new(path).file_name().unwrap_or_default().display();
    let offset = format!("{name}+{probe:#x}");
    let loader = Loader::new(path).ok();
    let mut places = Vec::new();
    if let Some(mut frames) = loader.as_ref().and_then(|file| file.find_frames(probe).ok()) {
        while let Ok(Some(frame)) = frames.next() {
            let function = frame.function.as_ref().and_then(|name| name.demangle().ok());
            let line = frame.location.and_then(|at| at.file.zip(at.line));
            places.push(Place {
                function: function.map(Cow::into_owned),
                position: line.map_or(offset.clone(), |(file, line)| format!("{file}:{line}")),
            });
        }
    }
    if places.is_empty() {
        let symbol = loader.as_ref().and_then(|file| file.find_symbol(probe));
        places.push(Place {
            function: symbol.map(|name| demangle_auto(name.into(), None).into_owned()),
            position: offset,
        });
    }
    places
}

/// Whether an ELF file's type is `ET_EXEC`.
fn has_fixed_addresses(path: &str) -> bool {
    let mut kind = [0; 2];
    let read = File::open(path).and_then(|file| file.read_exact_at(&mut kind, 16));
    read.is_ok() && u16::from_ne_bytes(kind) == libc::ET_EXEC
}
