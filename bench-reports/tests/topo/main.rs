//! `gdrkit topo` and `gdrkit calibrate` as programs.

mod topo;

use std::fs;
use std::process::Command;

use rstest::fixture;
use tempfile::TempDir;

struct Folder(TempDir);

struct Outcome {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

#[fixture]
fn folder() -> Folder {
    Folder(TempDir::new().unwrap())
}

impl Folder {
    fn write(&self, name: &str, text: &str) {
        fs::write(self.0.path().join(name), text).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    fn run(&self, arguments: &str) -> Outcome {
        let mut command = Command::new(env!("CARGO_BIN_EXE_gdrkit"));
        let output = command.args(arguments.split(' ')).current_dir(&self.0).output().unwrap();
        Outcome {
            status: output.status.code(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }

    /// The standard output of a command that must succeed.
    #[track_caller]
    fn output(&self, arguments: &str) -> String {
        let outcome = self.run(arguments);
        assert_eq!(outcome.status, Some(0), "{}{}", outcome.stdout, outcome.stderr);
        outcome.stdout
    }

    #[track_caller]
    fn assert_refused(&self, arguments: &str, reason: &str) {
        let outcome = self.run(arguments);
        assert_eq!(outcome.status, Some(2));
        assert!(outcome.stderr.contains(reason), "{}", outcome.stderr);
    }
}
