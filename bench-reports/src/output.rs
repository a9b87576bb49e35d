//! Writing to the terminal and to files.
//!
//! A closed pipe never stops a command, so `gdrkit bench --html report.html | head` still writes
//! its report. Escape codes in users' text never reach the terminal. A file is replaced in one step
//! or not at all.

use std::fmt::Display;
use std::fs::{self, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anstream::adapter::strip_str;
use anyhow::{Context, Result, ensure};
use serde::Serialize;
use tempfile::NamedTempFile;

use crate::html;
use crate::run_file::Run;

/// Prints a line on standard output. Use it in place of `println!`, which panics on a closed pipe.
pub fn print(text: impl Display) {
    let _ = writeln!(io::stdout().lock(), "{}", strip_str(&text.to_string()));
}

/// Prints a line on standard error.
pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr().lock(), "{}", strip_str(&text.to_string()));
}

/// Whether `path` is `-`, which stands for standard output.
pub fn is_stdout(path: &Path) -> bool {
    path == Path::new("-")
}

/// Prints a line for people: on standard error if `file` claims standard output, else there.
pub fn print_beside(file: Option<&Path>, text: impl Display) {
    if file.is_some_and(is_stdout) {
        note(text);
    } else {
        print(text);
    }
}

/// Fails if [`write()`] could not write `path`. Call it before any long work; it changes nothing.
pub fn check_writable(path: &Path) -> Result<()> {
    Sink::open(path).map(drop).with_context(|| cannot_write(path))
}

/// Fails if one of `files` cannot be written, or would overwrite another of them or an input.
pub fn check_all(files: &[&Path], inputs: &[impl AsRef<Path>]) -> Result<()> {
    let inputs: Vec<_> = inputs.iter().filter_map(|path| fs::canonicalize(path).ok()).collect();
    for (index, file) in files.iter().enumerate() {
        check_writable(file)?;
        ensure!(!files[..index].contains(file), "{}: two outputs name it", cannot_write(file));
        ensure!(
            !fs::canonicalize(file).is_ok_and(|file| file.is_file() && inputs.contains(&file)),
            "{}: it is also an input",
            cannot_write(file)
        );
    }
    Ok(())
}

/// Writes a file atomically, or standard output for `-`.
pub fn write(path: &Path, contents: &str) -> Result<()> {
    Sink::open(path)
        .and_then(|sink| sink.write(contents.as_bytes()))
        .with_context(|| cannot_write(path))
}

/// Writes `value` as JSON, as [`write()`] does.
pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    write(path, &(serde_json::to_string_pretty(value)? + "\n"))
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

/// The `--json` and `--html` flags, for `#[command(flatten)]`.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Outputs {
    /// Write the results as JSON; `-` puts it alone on standard output
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Write a report: one HTML page that works offline
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
}

impl Outputs {
    /// The files that were asked for.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.json.iter().chain(&self.html).map(PathBuf::as_path)
    }

    /// Fails if a file cannot be written. Call it before the run starts.
    pub fn check(&self) -> Result<()> {
        check_all(&self.paths().collect::<Vec<_>>(), &[] as &[&Path])
    }

    /// Prints a line for people, out of the way of `--json -`.
    pub fn print(&self, text: impl Display) {
        print_beside(self.paths().find(|path| is_stdout(path)), text);
    }

    /// Writes the run file and the page of one run.
    pub fn write(&self, run: &Run) -> Result<()> {
        self.write_with(run, || html::page(std::slice::from_ref(run)))
    }

    /// Writes `json` and `page`, each if it was asked for, and even if the other fails.
    pub fn write_with(&self, json: &impl Serialize, page: impl FnOnce() -> String) -> Result<()> {
        let json = self.json.iter().try_for_each(|path| write_json(path, json));
        let html = self.html.as_ref().map_or(Ok(()), |path| write(path, &page()));
        json.and(html)
    }
}

enum Sink {
    Stdout,
    /// A device or a pipe, such as `/dev/null`, which a rename would destroy.
    Stream(PathBuf),
    Replace {
        draft: NamedTempFile,
        target: PathBuf,
    },
}

impl Sink {
    fn open(path: &Path) -> Result<Self> {
        if is_stdout(path) {
            return Ok(Self::Stdout);
        }
        let existing = match fs::metadata(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            other => Some(other?),
        };
        ensure!(
            !existing.as_ref().is_some_and(fs::Metadata::is_dir)
                && !path.as_os_str().as_encoded_bytes().ends_with(b"/"),
            "it names a folder"
        );
        let (target, permissions) = match existing {
            Some(metadata) if !metadata.is_file() => return Ok(Self::Stream(path.to_owned())),
            Some(metadata) => {
                // A rename would replace a read-only file, or a link in place of its target.
                OpenOptions::new().append(true).open(path)?;
                (fs::canonicalize(path)?, metadata.permissions())
            }
            None => (std::path::absolute(path)?, Permissions::from_mode(0o666)),
        };
        let folder = target.parent().context("it names a folder")?;
        ensure!(folder.is_dir(), "there is no folder {}", folder.display());
        let draft = tempfile::Builder::new()
            .prefix(".gdrkit-")
            .permissions(permissions)
            .tempfile_in(folder)
            // The error's own text would name the temporary file.
            .map_err(|error| io::Error::from(error.kind()))?;
        Ok(Self::Replace { draft, target })
    }

    fn write(self, contents: &[u8]) -> Result<()> {
        let written = match self {
            Self::Stdout => io::stdout().lock().write_all(contents),
            Self::Stream(path) => fs::write(path, contents),
            Self::Replace { draft, target } => {
                draft.as_file().write_all(contents)?;
                draft.as_file().sync_all()?;
                draft.persist(target).map(drop).map_err(io::Error::from)
            }
        };
        match written {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            other => Ok(other?),
        }
    }
}
