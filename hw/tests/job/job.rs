//! Meeting, and exchanging small values.

use std::io::Write;
use std::net::TcpStream;
use std::time::Duration;

use gdrkit::job::{Failure, Job, JobError, Rendezvous, Settings};
use gdrkit_hw::Linux;

use crate::on_threads;

fn join(settings: &Settings) -> Result<Job<Linux>, JobError> {
    Job::join(&Linux::default(), settings)
}

fn file_of(settings: &Settings) -> &std::path::Path {
    match &settings.rendezvous {
        Some(Rendezvous::File(path)) => path,
        _ => unreachable!("these tests meet through a file"),
    }
}

#[test]
fn twelve_ranks_meet_and_exchange_values() {
    on_threads(0..12, 12, |settings| {
        let job = join(&settings).unwrap();
        let rank = job.rank();
        assert_eq!((job.local_rank(), job.local_ranks(), job.nodes()), (rank, 12, 1));
        assert!(job.address().is_loopback() && !file_of(&settings).exists());
        assert_eq!(job.all_gather(&rank).unwrap(), Vec::from_iter(0..12));
        let joined = job.all_reduce(format!("{rank:x}"), |a, b| a + &b).unwrap();
        assert_eq!(joined, "0123456789ab");
        assert_eq!(job.gather(&rank).unwrap().is_some(), rank == 0);
        // More than a socket takes at once.
        let long = |rank: usize| rank.to_string().repeat(if rank == 0 { 6 << 20 } else { 1 });
        assert!(job.broadcast(&long(rank)).unwrap() == long(0));
        let subset = job.subset(&[9, 2]).unwrap();
        assert_eq!(
            subset.map(|it| it.all_gather(&rank).unwrap()),
            [9, 2].contains(&rank).then(|| vec![9, 2])
        );
    });
}

#[test]
fn an_absent_rank_is_named_to_all_who_came() {
    let timeout = Some(Duration::from_secs(3));
    let errors =
        on_threads([0, 1, 3], 4, |settings| join(&Settings { timeout, ..settings }).unwrap_err());
    let absent = JobError::Failed(Failure::Absent { ranks: vec![2], count: 1 });
    assert_eq!(errors, [(); 3].map(|()| absent.clone()));
}

#[test]
fn a_rank_that_leaves_early_is_named() {
    let outcomes = on_threads(0..3, 3, |settings| {
        let job = join(&settings).unwrap();
        (job.rank() != 2).then(|| job.barrier().unwrap_err())
    });
    let left = Some(JobError::Failed(Failure::Left { rank: 2 }));
    assert_eq!(outcomes, [left.clone(), left, None]);
}

#[test]
fn a_program_that_dials_the_wrong_port_does_not_disturb_the_meeting() {
    on_threads(0..2, 2, |settings| {
        let _others = (settings.rank == Some(1)).then(|| {
            let text = loop {
                match std::fs::read_to_string(file_of(&settings)) {
                    Ok(text) => break text,
                    Err(_) => std::thread::sleep(Duration::from_millis(1)),
                }
            };
            let address = text.split(' ').nth(1).unwrap();
            let [mut talks, silent] = [(); 2].map(|()| TcpStream::connect(address).unwrap());
            talks.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
            [talks, silent]
        });
        let job = join(&settings).unwrap();
        assert_eq!(job.all_gather(&job.rank()).unwrap(), [0, 1]);
    });
}

#[test]
fn a_file_that_holds_something_else_is_left_alone() {
    on_threads([0], 2, |settings| {
        std::fs::write(file_of(&settings), "results").unwrap();
        let error = join(&settings).unwrap_err().to_string();
        assert!(error.contains("not a rendezvous file"), "{error}");
        assert_eq!(std::fs::read(file_of(&settings)).unwrap(), b"results");
    });
}
