//! Starting a job on many nodes, and losing its ranks.

use std::time::Duration;

use gdrkit::job::{Failure, Job, JobError, Settings};
use gdrkit::{Backend, Host, HostExt};
use gdrkit_sim::{Defect, Fault, Rank, When};
use rstest::rstest;

use crate::{TIMEOUT, settings, sim};

#[test]
fn nodes_that_share_a_host_name_are_told_apart() {
    sim(3, 2).defect(Defect::SameHostName("n".repeat(1024).leak())).run(|rank| {
        let job = Job::join(rank.backend().host(), &settings()).unwrap();
        let place = (job.node(), job.local_rank(), job.nodes(), job.local_ranks());
        assert_eq!(place, (rank.node(), rank.gpu(), 3, 2));
    });
}

#[test]
fn the_work_of_joining_grows_no_faster_than_n_log_n() {
    let calls_of_each = |nodes: usize| {
        let join = |rank: &Rank| drop(Job::join(rank.backend().host(), &settings()).unwrap());
        let outcome = sim(nodes, 1).timed().check(false).try_run(join);
        assert!(outcome.passed(), "{outcome}");
        outcome.stats.calls / nodes as u64
    };
    let (few, many) = (calls_of_each(16), calls_of_each(256));
    assert!(many <= 2 * few, "{few} calls a rank grew to {many}");
}

#[rstest]
fn a_late_rank_is_waited_for(#[values(0, 3)] rank: usize) {
    let late = Fault::LateStart { rank, by: TIMEOUT / 2 };
    let ranks = sim(4, 1).fault(late, When::START).run(|rank| {
        Job::join(rank.backend().host(), &settings()).unwrap().all_gather(&rank.index()).unwrap()
    });
    assert_eq!(ranks, [[0, 1, 2, 3]; 4]);
}

#[rstest]
#[case(0, "rank 0 is absent")]
#[case(10, "rank 10 did not join")]
fn an_absent_rank_is_named_to_all_by_the_deadline(#[case] absent: usize, #[case] words: &str) {
    sim(20, 1).run(|rank| {
        let host = rank.backend().host();
        if rank.index() != absent {
            let start = host.now();
            let error = Job::join(host, &settings()).unwrap_err().to_string();
            assert!(error.contains(words) && host.now() - start <= TIMEOUT, "{error}");
        }
    });
}

/// Among 20 ranks, rank 1 passes on the messages of others, and rank 2 is one of those.
#[rstest]
fn a_lost_rank_is_named_to_all(#[values(0, 1, 2)] lost: usize, #[values(false, true)] dies: bool) {
    let outcome = sim(20, 1).try_run(|rank| {
        let host = rank.backend().host();
        let job = Job::join(host, &settings()).unwrap();
        rank.barrier();
        match (rank.index() == lost, dies) {
            (true, true) => rank.inject(Fault::Kill { rank: lost }),
            (true, false) => host.sleep(2 * TIMEOUT),
            _ => match job.barrier() {
                Err(JobError::Failed(Failure::Dead { rank, .. })) if dies => assert_eq!(rank, lost),
                Err(JobError::Failed(Failure::Stalled { rank })) if !dies => assert_eq!(rank, lost),
                other => panic!("{other:?}"),
            },
        }
    });
    assert!(outcome.passed() && outcome.results.iter().flatten().count() >= 19, "{outcome}");
}

#[rstest]
#[case::token(Settings { token: Some("another".into()), ..settings() }, "another token")]
#[case::rank(Settings { rank: Some(1), ..settings() }, "two processes claim to be rank 1")]
#[case::size(Settings { ranks: Some(5), ..settings() }, "rank 2 counts 5 ranks")]
#[case::interface(Settings { interface: Some("ib9".into()), ..settings() }, "has eth0, lo")]
#[case::timeout(Settings { timeout: Some(Duration::ZERO), ..settings() }, "positive")]
fn a_rank_with_wrong_settings_is_told_why(#[case] wrong: Settings, #[case] words: &str) {
    let errors = sim(4, 1).run(|rank| {
        let settings = if rank.index() == 2 { wrong.clone() } else { settings() };
        rank.backend().host().sleep(Duration::from_millis(rank.index() as u64 * 10));
        Job::join(rank.backend().host(), &settings).unwrap_err().to_string()
    });
    assert!(errors[2].contains(words), "{errors:?}");
}
