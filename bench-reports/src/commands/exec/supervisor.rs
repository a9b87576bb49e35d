//! Runs a command, and leaves none of its descendants behind.

use std::fs;
use std::io::{self, PipeReader, Read};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, SigmaskHow, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

use crate::output;

/// How long descendants may outlast the command, as a server does its client, and then `SIGTERM`.
const GRACE: Duration = Duration::from_secs(2);
const PASSED_ON: [Signal; 4] = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT];

/// Passes each line of `reports` to `on_line`. Returns the command's exit status, as a shell would.
pub(super) fn run(
    mut command: Command,
    mut reports: PipeReader,
    mut on_line: impl FnMut(&[u8]),
) -> Result<i32> {
    // Orphans become this process's children, so that it can find and end them.
    prctl::set_child_subreaper(true)?;
    let watched: SigSet = PASSED_ON.into_iter().chain([Signal::SIGCHLD]).collect();
    let mask = watched.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let signals = SignalFd::with_flags(&watched, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
    fcntl(&reports, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    // SAFETY: these calls are safe between `fork` and `exec`, and no handler is installed.
    unsafe {
        // Inherited as ignored, it would make the kernel discard exit statuses.
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        command.pre_exec(move || {
            mask.thread_set_mask()?;
            Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)
        });
    }
    let child = command
        .spawn()
        .with_context(|| format!("cannot run {}", command.get_program().display()))?;
    let child = Pid::from_raw(child.id().cast_signed());

    let (mut ended, mut pending, mut terminated) = (None, Vec::new(), Vec::new());
    loop {
        let any_left = reap(child, &mut ended);
        match reports.read_to_end(&mut pending) {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error.into()),
            _ => {}
        }
        let whole = pending.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
        pending.drain(..whole).as_slice().split(|&byte| byte == b'\n').for_each(&mut on_line);
        match ended {
            Some((code, _)) if !any_left => return Ok(code),
            Some((_, at)) => end_stragglers(at.elapsed(), &mut terminated),
            None => {}
        }
        let timeout = ended.map_or(PollTimeout::NONE, |_| 50_u8.into());
        let mut sources =
            [reports.as_fd(), signals.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        poll(&mut sources, timeout)?;
        while let Some(info) = signals.read_signal()? {
            let signal = Signal::try_from(info.ssi_signo.cast_signed())?;
            // A terminal has signalled the command itself.
            if signal != Signal::SIGCHLD && info.ssi_code != libc::SI_KERNEL && ended.is_none() {
                kill(child, signal)?;
            }
        }
    }
}

/// Collects the children that have ended, and says whether any is left.
fn reap(command: Pid, ended: &mut Option<(i32, Instant)>) -> bool {
    loop {
        let mut status = 0;
        // SAFETY: the pointer is to a local.
        match unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) } {
            -1 => return false,
            0 => return true,
            pid if pid == command.as_raw() => {
                let code = match libc::WIFSIGNALED(status) {
                    true => 128 + libc::WTERMSIG(status),
                    false => libc::WEXITSTATUS(status),
                };
                *ended = Some((code, Instant::now()));
            }
            _ => {}
        }
    }
}

/// Signals only this process's own children, whose ids cannot be reused until it collects them.
/// Their children follow as they are orphaned.
fn end_stragglers(since_the_command: Duration, terminated: &mut Vec<Pid>) {
    if since_the_command < GRACE {
        return;
    }
    for (pid, name) in children() {
        if !terminated.contains(&pid) {
            output::note(format_args!(
                "gdrkit exec: ending {name} (process {pid}), which outlasted the command"
            ));
            terminated.push(pid);
            let _may_have_ended = kill(pid, Signal::SIGTERM);
        } else if since_the_command > 2 * GRACE {
            let _may_have_ended = kill(pid, Signal::SIGKILL);
        }
    }
}

fn children() -> impl Iterator<Item = (Pid, String)> {
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(|entry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let (name, fields) = stat.split_once('(')?.1.rsplit_once(") ")?;
        let parent: u32 = fields.split(' ').nth(1)?.parse().ok()?;
        (parent == std::process::id()).then(|| (Pid::from_raw(pid), name.to_owned()))
    })
}
