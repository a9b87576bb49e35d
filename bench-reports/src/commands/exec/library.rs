//! Finding the drop-in library.

use std::env;
use std::ffi::{CString, c_void};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use gdrkit_sim::exec::PROTOCOL;
use nix::libc;

const NAME: &str = "libgdrkit_dropin.so";
const ADVICE: &str = "To get it, run `cargo build --release --workspace --features rdma` in gdrkit's \
    sources (it needs cmake and libclang), and keep target/release/libgdrkit_dropin.so in the same \
    folder as gdrkit";

pub(super) struct Library {
    path: PathBuf,
    file: File,
}

impl Library {
    /// `LD_PRELOAD` cannot quote, so a path that it would split is given through a descriptor.
    pub(super) fn preload_path(&self) -> PathBuf {
        match self.path.as_os_str().as_bytes().iter().any(|byte| b" :$".contains(byte)) {
            true => format!("/proc/{}/fd/{}", std::process::id(), self.file.as_raw_fd()).into(),
            false => self.path.clone(),
        }
    }
}

pub(super) fn find() -> Result<Library> {
    let path = env::current_exe()?.with_file_name(NAME);
    let file = match File::open(&path) {
        Ok(file) => file,
        Err(error) => bail!("exec needs the library {}: {error}.\n{ADVICE}", path.display()),
    };
    if protocol(&path) != Some(PROTOCOL) {
        bail!(
            "{} was built without the `rdma` feature, or for another gdrkit or machine.\n{ADVICE}",
            path.display()
        );
    }
    Ok(Library { path, file })
}

fn protocol(path: &Path) -> Option<u32> {
    let path = CString::new(path.as_os_str().as_bytes()).ok()?;
    // SAFETY: loading the library starts nothing, and this is its function's signature.
    unsafe {
        let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW).as_mut()?;
        let symbol = libc::dlsym(library, c"gdrkit_dropin_protocol".as_ptr());
        std::mem::transmute::<*mut c_void, Option<extern "C" fn() -> u32>>(symbol).map(|ask| ask())
    }
}
