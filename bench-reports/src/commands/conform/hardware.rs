//! Running the cases on hardware, in a child process.
//!
//! An unfamiliar driver may crash or hang under a case, and a fatal case spoils its process (S10).
//! So a worker runs the cases and reports each on a line, and a new one takes over where it stopped.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result};
use gdrkit::conformance::{Case, Conduct, Outcome, Setup, serve_partner};
use gdrkit_hw::Hardware;

use super::report::Machine;
use super::{Args, Report, Status};
use crate::output;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub(super) enum Role {
    /// Runs cases, and prints each outcome as a line of JSON.
    Worker,
    /// Serves the request on its standard input, and prints what was wrong.
    Partner,
}

pub(super) fn run<'a>(cases: &[Case<Hardware>], args: &'a Args) -> Result<Report<'a>> {
    let mut report = Report::start(args, Machine::describe(&Hardware::new(), args)?);
    let mut running = None;
    for (index, case) in cases.iter().enumerate() {
        let mut worker = match running.take() {
            Some(worker) => worker,
            None => {
                Worker::start(&cases[index..], args).context("cannot start a worker process")?
            }
        };
        let outcome = worker.next(Duration::from_secs(args.timeout.into()));
        if outcome.is_ok() && case.conduct != Conduct::Fatal {
            running = Some(worker);
        }
        report.add(case, outcome.unwrap_or_else(Outcome::failed));
    }
    // It is left to exit by itself, so that a tool which watches it, such as a sanitizer, can report.
    if let Some(mut worker) = running {
        let _ = worker.next(Duration::from_secs(args.timeout.into()));
    }
    Ok(report)
}

pub(super) fn play(role: Role, cases: &[Case<Hardware>], args: &Args) -> Result<Status> {
    let hardware = Hardware::new();
    match role {
        Role::Worker => {
            let setup = Setup {
                partner: Some(&|request| {
                    ask_partner(request).map_err(|error| error.to_string())?
                }),
                ..args.setup()
            };
            for case in cases {
                let outcome = serde_json::to_string(&case.run(&hardware, &setup))?;
                writeln!(io::stdout(), "{outcome}")?;
                if case.conduct == Conduct::Fatal {
                    break;
                }
            }
            Ok(Status::Fine)
        }
        Role::Partner => {
            let mut request = Vec::new();
            io::stdin().read_to_end(&mut request)?;
            let served =
                serve_partner(&hardware, &request).inspect_err(|wrong| output::print(wrong));
            Ok(Status::failed_if(served.is_err()))
        }
    }
}

fn command(role: &str) -> io::Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.args(["conform", "--role", role]);
    // Under `gdrkit exec` the NICs are simulated, and would report the cases' mistakes.
    command.env("GDRKIT_EXEC_CHECK", "0");
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    Ok(command)
}

fn ask_partner(request: &[u8]) -> io::Result<Result<(), String>> {
    let mut partner = command("partner")?.spawn()?;
    partner.stdin.take().expect("it is piped").write_all(request)?;
    let ended = partner.wait_with_output()?;
    let said = String::from_utf8_lossy(&ended.stdout);
    Ok(match ended.status.success() {
        true => Ok(()),
        false => Err(format!("{} ({})", said.trim(), ended.status)),
    })
}

struct Worker {
    process: Child,
    outcomes: Receiver<Outcome>,
}

impl Worker {
    fn start(cases: &[Case<Hardware>], args: &Args) -> io::Result<Self> {
        let mut process = command("worker")?
            .args(cases.iter().map(|case| case.name))
            .args(args.nic.iter().map(|nic| format!("--nic={nic}")))
            .args(args.gpu.map(|gpu| format!("--gpu={gpu}")))
            .args(args.gid_index.map(|index| format!("--gid-index={index}")))
            .spawn()?;
        let lines = BufReader::new(process.stdout.take().expect("it is piped")).lines();
        let (sender, outcomes) = mpsc::channel();
        thread::spawn(move || {
            for line in lines.map_while(Result::ok) {
                match serde_json::from_str(&line) {
                    Ok(outcome) => drop(sender.send(outcome)),
                    // Providers print here too: mlx5 dumps each failed completion.
                    Err(_) => output::note(line),
                }
            }
        });
        Ok(Self { process, outcomes })
    }

    /// The next case's outcome, or what became of the worker.
    fn next(&mut self, timeout: Duration) -> Result<Outcome, String> {
        self.outcomes.recv_timeout(timeout).map_err(|error| match error {
            RecvTimeoutError::Timeout => {
                format!("it did not end within {timeout:?} (--timeout)")
            }
            RecvTimeoutError::Disconnected => match self.process.wait() {
                Ok(status) => format!("its process ended ({status})"),
                Err(error) => format!("its process was lost: {error}"),
            },
        })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // Both fail only if it has already been waited for.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
