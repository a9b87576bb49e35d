//! The other ranks' side of the rendezvous.

use std::net::SocketAddr;
use std::time::Duration;

use super::{
    Answer, Call, Contact, Hello, MAGIC, Meeting, Registration, Secret, VERSION, node_digest,
    parse_file, random_secret,
};
use crate::job::door::{Door, Verdict};
use crate::job::link::{Broken, Link};
use crate::job::settings::Plan;
use crate::job::{Failure, JobError, Rendezvous, address};
use crate::{Host, HostExt, Time};

const FIRST_RETRY: Duration = Duration::from_millis(1);
const LAST_RETRY: Duration = Duration::from_millis(250);
/// How long one attempt waits for each of rank 0's answers.
const ATTEMPT: Duration = Duration::from_secs(20);

/// Registers with rank 0, and waits to be called by the rank `caller`.
pub(in crate::job) fn attend<H: Host>(
    host: &H,
    plan: &Plan,
    caller: usize,
) -> Result<Meeting<H>, JobError> {
    let rendezvous = plan.rendezvous.as_ref().expect("a rank above 0 is not alone");
    let deadline = host.now() + plan.timeout;
    let (door, ticket) = register(host, plan, rendezvous, deadline)?;
    let address = door.address(host).ip();
    let called = await_call(host, door, ticket, deadline)?;
    let (call, parent) = called.ok_or(Failure::Stalled { rank: caller })?;
    Ok(Meeting { call, address, parent: Some(parent) })
}

/// How one visit to rank 0 went wrong.
enum Setback {
    /// Rank 0 may not be there yet.
    Retry(String),
    Final(JobError),
}

impl From<Broken> for Setback {
    fn from(broken: Broken) -> Self {
        Self::Retry(broken.to_string())
    }
}

impl From<JobError> for Setback {
    fn from(error: JobError) -> Self {
        Self::Final(error)
    }
}

/// Visits until rank 0 has taken this rank's address.
fn register<H: Host>(
    host: &H,
    plan: &Plan,
    rendezvous: &Rendezvous,
    deadline: Time,
) -> Result<(Door<H>, Secret), JobError> {
    let chosen = address::chosen(host, plan)?;
    let ticket = random_secret(host);
    let mut door = None;
    let mut visit = |attempt: usize| -> Result<(), Setback> {
        let (root, key) = locate(host, rendezvous, attempt)?;
        let mut link = Link::<H>::new(host.connect(root).map_err(Broken::from)?);
        let (magic, version) = (MAGIC, VERSION);
        let token = plan.token.clone() + &key;
        link.send(host, &Hello { magic, version }, token.as_bytes());
        loop {
            let patience = deadline.min(host.now() + ATTEMPT);
            let answer = host.poll_until(patience, || link.receive(host).transpose());
            match answer.ok_or(Setback::Retry("no reply".into()))??.0 {
                Answer::Welcome(seen_as) => {
                    let address = SocketAddr::new(chosen.unwrap_or(seen_as), 0);
                    let open = door.take().map_or_else(|| Door::open(host, address), Ok)?;
                    let address = door.insert(open).address(host);
                    let registration = Registration {
                        rank: plan.rank,
                        ranks: plan.ranks,
                        contact: Contact { address, ticket },
                        node: node_digest(host),
                        patience: deadline - host.now(),
                    };
                    link.send(host, &registration, &[]);
                }
                Answer::Registered => return Ok(()),
                // The file is left from an earlier run, and rank 0 will replace it.
                Answer::WrongToken if !key.is_empty() => {
                    return Err(Setback::Retry(JobError::WrongToken(root).to_string()));
                }
                Answer::WrongToken => return Err(JobError::WrongToken(root).into()),
                Answer::WrongVersion(theirs) => {
                    let ours = VERSION;
                    return Err(JobError::WrongVersion { ours, theirs }.into());
                }
                Answer::Rejected(failure) => return Err(JobError::from(failure).into()),
            }
        }
    };
    let mut pause = FIRST_RETRY;
    for attempt in 0.. {
        match visit(attempt) {
            Ok(()) => break,
            Err(Setback::Final(error)) => return Err(error),
            Err(Setback::Retry(last_attempt)) if host.now() + pause >= deadline => {
                return Err(JobError::NoRoot {
                    rendezvous: rendezvous.to_string(),
                    waited: plan.timeout,
                    last_attempt,
                });
            }
            Err(Setback::Retry(_)) => host.sleep(pause),
        }
        pause = LAST_RETRY.min(2 * pause);
    }
    let unwelcomed = || JobError::Value(Broken::Garbled.to_string());
    Ok((door.ok_or_else(unwelcomed)?, ticket))
}

/// Where to try this time, and the file's key if there is one.
fn locate(
    host: &impl Host,
    rendezvous: &Rendezvous,
    attempt: usize,
) -> Result<(SocketAddr, String), Setback> {
    let retry = |error: JobError| Setback::Retry(error.to_string());
    match rendezvous {
        Rendezvous::Address { host: name, port } => {
            let mut addresses = address::resolve(host, name).map_err(retry)?;
            // Rank 0 takes such a name to mean its outward address.
            if addresses[0].is_loopback() && address::means_outward(name) {
                addresses.push(address::outward(host)?);
            }
            let address = addresses[attempt % addresses.len()];
            Ok((SocketAddr::new(address, *port), String::new()))
        }
        Rendezvous::File(path) => {
            let bytes = host.read_file(path).map_err(|error| retry(error.into()))?;
            let bytes = bytes.ok_or(Setback::Retry("there is no such file".into()))?;
            let (address, key) =
                parse_file(&bytes).ok_or(Setback::Retry("it is not a rendezvous file".into()))?;
            Ok((address, key.to_owned()))
        }
    }
}

fn await_call<H: Host>(
    host: &H,
    mut door: Door<H>,
    ticket: Secret,
    deadline: Time,
) -> Result<Option<(Call, Link<H>)>, JobError> {
    loop {
        let entered = door.sweep(host, |visitor| {
            if !visitor.admitted {
                match visitor.link.receive::<Secret>(host)? {
                    None => return Ok(Verdict::Stay),
                    Some((shown, _)) if constant_time_eq::constant_time_eq(&shown, &ticket) => {}
                    Some(_) => return Ok(Verdict::Dismiss),
                }
                visitor.admitted = true;
                visitor.link.trust();
            }
            let call = visitor.link.receive(host)?;
            Ok(call.map_or(Verdict::Stay, |(call, _)| Verdict::Enter(call)))
        })?;
        if entered.is_some() || host.now() >= deadline {
            return Ok(entered);
        }
        door.idle(host, deadline);
    }
}
