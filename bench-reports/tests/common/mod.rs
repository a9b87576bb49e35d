//! Running the `gdrkit` program in a folder of its own.

// Each test target uses a part of this.
#![allow(dead_code)]

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output};

use gdrkit_bench::run_file::Run;
use rstest::fixture;
use tempfile::TempDir;

pub struct Folder(TempDir);

pub struct Outcome {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

#[fixture]
pub fn folder() -> Folder {
    Folder(TempDir::new().unwrap())
}

impl From<Output> for Outcome {
    fn from(output: Output) -> Self {
        Self {
            status: output.status.code(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }
}

impl Outcome {
    #[track_caller]
    pub fn exited(self, status: i32) -> Self {
        let table = Some(&*self.stdout).filter(|text| !text.starts_with('{'));
        assert_eq!(self.status, Some(status), "{}{}", table.unwrap_or_default(), self.stderr);
        self
    }
}

impl Folder {
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_gdrkit"));
        command.args(arguments.split_whitespace()).current_dir(&self.0).env_remove("GDRKIT_SEED");
        command
    }

    pub fn run(&self, arguments: &str) -> Outcome {
        self.command(arguments).output().unwrap().into()
    }

    /// The standard output of a command that must succeed.
    #[track_caller]
    pub fn output(&self, arguments: &str) -> String {
        self.run(arguments).exited(0).stdout
    }

    /// The run file of a command that must exit with `status`.
    #[track_caller]
    pub fn run_file(&self, status: i32, arguments: &str) -> Run {
        Run::from_json(&self.run(&format!("{arguments} --json -")).exited(status).stdout).unwrap()
    }

    #[track_caller]
    pub fn assert_refused(&self, arguments: &str, reason: &str) {
        let outcome = self.run(arguments).exited(2);
        assert!(outcome.stderr.contains(reason), "{}", outcome.stderr);
    }
}
