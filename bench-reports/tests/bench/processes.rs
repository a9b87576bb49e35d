//! Real processes on this machine, which talk over loopback TCP and need no device.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};

use gdrkit_bench::run_file::{CheckStatus, Run};
use rstest::rstest;

use crate::common::{Folder, Outcome, folder};

/// The first benchmark ends at once, and the second has sizes enough to be caught in the middle.
const LONG_RUN: &str = "bench broadcast all-reduce --memory host --lane tcp -b 1K -e 64K -f 2";

/// Each rank is told to write a file of its own.
fn start(folder: &Folder, arguments: &str, rank: usize, ranks: usize) -> Child {
    let peers = format!("--rank {rank} --ranks {ranks} --rendezvous meet --iface 127.0.0.1");
    let mut command = folder.command(&format!("{arguments} {peers} --json {rank}.json"));
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

fn finish(child: Child) -> Outcome {
    child.wait_with_output().unwrap().into()
}

#[rstest]
fn only_rank_0_prints_and_writes(folder: Folder) {
    let command = "bench all-reduce --memory host --lane tcp -b 4K -e 4K -n 12";
    let [first, others @ ..] = [0, 1, 2].map(|rank| start(&folder, command, rank, 3)).map(finish);
    assert!(first.exited(0).stdout.contains("3 ranks on 1 node"));
    assert!(others.into_iter().all(|other| other.exited(0).stdout.is_empty()));
    let run = Run::from_json(&folder.read("0.json")).unwrap();
    assert_eq!((run.simulated, run.results[0].points[0].samples_us.len()), (false, 12));
    assert!(!folder.path("1.json").exists());
}

#[rstest]
#[case::ctrl_c(0, "-INT", "interrupted")]
#[case::the_launcher_ends_the_job(0, "-TERM", "interrupted")]
#[case::a_rank_dies(1, "-KILL", "rank 1")]
fn a_run_that_is_cut_short_keeps_its_points(
    folder: Folder,
    #[case] victim: usize,
    #[case] signal: &str,
    #[case] cause: &str,
) {
    let mut ranks = [0, 1].map(|rank| start(&folder, LONG_RUN, rank, 2));
    // The first table is printed when the second benchmark starts.
    let mut table = BufReader::new(ranks[0].stdout.take().unwrap());
    table.read_line(&mut String::new()).unwrap();
    let kill = format!("kill {signal} {}", ranks[victim].id());
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    let mut rest = String::new();
    table.read_to_string(&mut rest).unwrap();
    let [first, _] = ranks.map(finish);
    first.exited(1);
    assert!(rest.contains("Partial run") && rest.contains(cause), "{rest}");
    let run = Run::from_json(&folder.read("0.json")).unwrap();
    assert_eq!((run.partial, run.results[0].points.len()), (true, 7));
}

#[rstest]
fn an_absent_rank_is_named(folder: Folder) {
    let outcome =
        finish(start(&folder, "bench all-reduce --memory host --timeout 0.3", 0, 2)).exited(1);
    assert!(outcome.stdout.contains("rank 1"), "{}", outcome.stdout);
}

#[rstest]
fn doctor_writes_one_file_for_the_ranks_that_came(folder: Folder) {
    let [first, second] =
        [0, 2].map(|rank| start(&folder, "doctor --timeout 3", rank, 3)).map(finish);
    assert!(second.exited(0).stdout.is_empty() && !folder.path("2.json").exists());
    first.exited(1);
    let run = Run::from_json(&folder.read("0.json")).unwrap();
    let named = |name| Vec::from_iter(run.checks.iter().filter(|check| check.name == name));
    assert_eq!(named("kernel").len(), 1);
    assert_eq!(
        (named("ranks")[0].status, &*named("ranks")[0].detail),
        (CheckStatus::Fail, "no answer from rank 1")
    );
}
