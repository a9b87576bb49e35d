//! Tests of the channel on every lane of this machine, between real processes.
//!
//! It is a test program, which `cargo test` runs, and an example so that it can be carried to a
//! machine without cargo. A lane whose hardware is missing is ignored; `--include-ignored ipc-gpu`
//! insists on that one, and `--list` names all the tests.

mod death;
mod peer;
mod setup;

use std::sync::{Arc, Mutex};

use gdrkit::channel::scenarios::Scenario;
use gdrkit_hw::Hardware;
use libtest_mimic::{Arguments, Completion, Trial};
use nix::sys::signal::Signal;

use peer::Peer;
use setup::Setup;

/// One peer plays all of a lane's scenarios, since a process takes a second to start CUDA. It is
/// replaced after a failure.
fn scenarios(hardware: &Hardware, setup: Setup) -> impl Iterator<Item = Trial> {
    let spare_peer = Arc::new(Mutex::new(None));
    Scenario::<Hardware>::all().into_iter().map(move |it| {
        let (hardware, spare_peer) = (hardware.clone(), Arc::clone(&spare_peer));
        Trial::ignorable_test(format!("{setup}::{}", it.name), move || {
            let peer = spare_peer.lock().unwrap().take();
            let peer = peer.unwrap_or_else(|| Peer::start(setup));
            peer.line.swap(it.name.as_bytes());
            let played = peer.line.play(&hardware, setup.part(&hardware, true), &it);
            *spare_peer.lock().unwrap() = Some(peer);
            Ok(match played {
                true => Completion::Completed,
                false => Completion::ignored_with("it needs a GPU"),
            })
        })
    })
}

fn deaths(hardware: &Hardware, setup: Setup) -> impl Iterator<Item = Trial> {
    let ends = [("killed", Signal::SIGKILL), ("frozen", Signal::SIGSTOP)];
    let ends = ends.into_iter().filter(move |_| setup.has_two_processes());
    ends.map(move |(end, signal)| {
        let hardware = hardware.clone();
        let name = format!("{setup}::a_peer_{end}_in_mid_transfer_gives_an_error_in_time");
        Trial::test(name, move || {
            death::survive(&hardware, setup, signal);
            Ok(())
        })
    })
}

fn main() {
    if peer::serve_if_asked() {
        return;
    }
    let hardware = Hardware::new();
    let trials = Setup::ALL.iter().flat_map(|&setup| {
        let missing = !setup.is_possible(&hardware);
        let trials = scenarios(&hardware, setup).chain(deaths(&hardware, setup));
        trials.map(move |trial| trial.with_ignored_flag(missing))
    });
    let arguments = Arguments {
        // Some scenarios hold a stream, and freeing GPU memory in another would wait for that.
        test_threads: Some(1),
        ..Arguments::from_args()
    };
    libtest_mimic::run(&arguments, trials.collect()).exit();
}
