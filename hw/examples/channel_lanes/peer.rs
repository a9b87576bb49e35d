//! The other side of a test: this program again, or a thread where the lane is within one process.

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::{env, io, thread};

use gdrkit::channel::scenarios::{Part, Scenario};
use gdrkit_hw::Hardware;
use nix::sys::signal::{self, Signal};
use nix::unistd::Pid;

use crate::death;
use crate::setup::{PATIENCE, Setup};

/// Makes the program a peer, with this set-up.
const VARIABLE: &str = "CHANNEL_LANES_PEER";

/// The control plane between the two sides.
pub struct Line(UnixStream);

impl Line {
    fn try_swap(&self, ours: &[u8]) -> io::Result<Vec<u8>> {
        let (mut socket, mut len) = (&self.0, [0; size_of::<usize>()]);
        socket.write_all(&[&ours.len().to_le_bytes(), ours].concat())?;
        socket.read_exact(&mut len)?;
        let mut theirs = vec![0; usize::from_le_bytes(len)];
        socket.read_exact(&mut theirs)?;
        Ok(theirs)
    }

    pub fn swap(&self, ours: &[u8]) -> Vec<u8> {
        self.try_swap(ours).expect("the other side has failed")
    }

    /// Plays one part, and returns only once the other has been played without a failure too.
    pub fn play(&self, hardware: &Hardware, part: Part, scenario: &Scenario<Hardware>) -> bool {
        let played = scenario.play(hardware, part, &|bytes| self.swap(&bytes));
        self.swap(&[]);
        played
    }

    /// Plays the second part of whatever the other side names, until it hangs up.
    fn serve(&self, setup: Setup) {
        let (hardware, scenarios) = (Hardware::new(), Scenario::all());
        while let Ok(name) = self.try_swap(&[]) {
            let part = setup.part(&hardware, false);
            match scenarios.iter().find(|it| it.name.as_bytes() == name) {
                Some(scenario) => drop(self.play(&hardware, part, scenario)),
                None => return death::exchange_until_the_end(&hardware, part, self),
            }
        }
    }
}

/// Whether this process was started as a peer, in which case it has done its work on return.
pub fn serve_if_asked() -> bool {
    let Ok(setup) = env::var(VARIABLE) else {
        return false;
    };
    let socket = io::stdin().as_fd().try_clone_to_owned().unwrap();
    Line(socket.into()).serve(setup.parse().unwrap());
    true
}

pub struct Peer {
    pub line: Line,
    process: Option<Child>,
}

impl Peer {
    pub fn start(setup: Setup) -> Self {
        let (ours, theirs) = UnixStream::pair().unwrap();
        ours.set_read_timeout(Some(PATIENCE)).unwrap();
        let process = if setup.has_two_processes() {
            let mut command = Command::new(env::current_exe().unwrap());
            command.env(VARIABLE, setup.to_string());
            Some(command.stdin(OwnedFd::from(theirs)).spawn().unwrap())
        } else {
            thread::spawn(move || Line(theirs).serve(setup));
            None
        };
        let line = Line(ours);
        Self { line, process }
    }

    pub fn signal(&self, signal: Signal) {
        let process = self.process.as_ref().expect("the peer is a process");
        signal::kill(Pid::from_raw(process.id() as i32), signal).unwrap();
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        if let Some(process) = &mut self.process {
            process.kill().and_then(|()| process.wait()).unwrap();
        }
    }
}
