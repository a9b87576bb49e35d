//! Rank 0's side of the rendezvous.

use std::net::SocketAddr;

use super::{
    Answer, Call, Contact, FILE_MARK, Hello, MAGIC, Registration, Start, VERSION, node_digest,
    parse_file, random_secret,
};
use crate::job::door::{Door, Verdict, Visitor};
use crate::job::link::Broken;
use crate::job::settings::Plan;
use crate::job::{Failure, JobError, Layout, Rendezvous, address, grace};
use crate::{Host, Time};

const MAX_ABSENT_NAMED: usize = 32;

/// Where rank 0 awaits the others. A rank that is alone has no door.
pub(in crate::job) struct Reception<H: Host> {
    pub address: SocketAddr,
    door: Option<Door<H>>,
}

impl<H: Host> Reception<H> {
    pub fn open(host: &H, plan: &Plan) -> Result<Self, JobError> {
        let address = address::of_root(host, plan)?;
        let door = (plan.ranks > 1).then(|| Door::open(host, address));
        let door = door.transpose()?;
        Ok(Self { address: door.as_ref().map_or(address, |door| door.address(host)), door })
    }

    /// Takes registrations until all have come, two conflict, or time is nearly up.
    pub fn receive(self, host: &H, plan: &Plan) -> Result<Roster, JobError> {
        let mut roster = Roster {
            token: plan.token.clone(),
            others: (1..plan.ranks).map(|_| None).collect(),
            missing: plan.ranks - 1,
            deadline: host.now() + plan.timeout,
            conflict: None,
        };
        let Some(mut door) = self.door else {
            return Ok(roster);
        };
        let Some(Rendezvous::File(path)) = &plan.rendezvous else {
            return roster.fill(host, plan, &mut door).map(|()| roster);
        };
        let old = host.read_file(path)?.unwrap_or_default();
        if !old.is_empty() && parse_file(&old).is_none() {
            return Err(JobError::Settings(format!(
                "{} exists and is not a rendezvous file; give the path of a new file",
                path.display()
            )));
        }
        let key = format!("{:032x}", u128::from_le_bytes(random_secret(host)));
        let contents = format!("{FILE_MARK} {} {key}\n", self.address);
        host.publish_file(path, contents.as_bytes())?;
        roster.token += &key;
        let filled = roster.fill(host, plan, &mut door);
        host.remove_file(path)?;
        filled.map(|()| roster)
    }
}

/// Who has come.
pub(in crate::job) struct Roster {
    token: String,
    /// Ranks 1 and up.
    others: Vec<Option<Registration>>,
    missing: usize,
    /// The earliest of everyone's deadlines.
    deadline: Time,
    conflict: Option<Failure>,
}

impl Roster {
    fn fill<H: Host>(&mut self, host: &H, plan: &Plan, door: &mut Door<H>) -> Result<(), JobError> {
        loop {
            door.sweep(host, |visitor| self.serve(host, visitor))?;
            // Early enough that the news reaches the others before their own deadlines.
            let now = host.now();
            let left = (self.deadline - now).saturating_sub(grace(plan.timeout));
            if self.missing == 0 || self.conflict.is_some() || left.is_zero() {
                return Ok(());
            }
            door.idle(host, now + left);
        }
    }

    fn serve<H: Host>(
        &mut self,
        host: &H,
        visitor: &mut Visitor<H>,
    ) -> Result<Verdict<()>, Broken> {
        if !visitor.admitted {
            let Some((hello, token)) = visitor.link.receive::<Hello>(host)? else {
                return Ok(Verdict::Stay);
            };
            let answer = match hello {
                Hello { magic, .. } if magic != MAGIC => return Err(Broken::Garbled),
                Hello { version, .. } if version != VERSION => Answer::WrongVersion(VERSION),
                _ if !constant_time_eq::constant_time_eq(&token, self.token.as_bytes()) => {
                    Answer::WrongToken
                }
                _ => Answer::Welcome(visitor.from),
            };
            visitor.link.send(host, &answer, &[]);
            visitor.admitted = matches!(answer, Answer::Welcome(_));
            if !visitor.admitted {
                return Ok(Verdict::Dismiss);
            }
        }
        let Some((registration, _)) = visitor.link.receive(host)? else {
            return Ok(Verdict::Stay);
        };
        let answer = match self.enter(registration, host.now()) {
            Ok(()) => Answer::Registered,
            Err(conflict) => Answer::Rejected(self.conflict.get_or_insert(conflict).clone()),
        };
        visitor.link.send(host, &answer, &[]);
        Ok(Verdict::Dismiss)
    }

    fn enter(&mut self, registration: Registration, now: Time) -> Result<(), Failure> {
        let (rank, theirs, ours) = (registration.rank, registration.ranks, self.others.len() + 1);
        if theirs != ours || !(1..ours).contains(&rank) {
            return Err(Failure::WrongSize { rank, theirs, ours });
        }
        match &self.others[rank - 1] {
            None => self.missing -= 1,
            // It tries again, having missed the answer.
            Some(known) if known.contact.ticket == registration.contact.ticket => {}
            Some(_) => return Err(Failure::DuplicateRank { rank }),
        }
        self.deadline = self.deadline.min(now + registration.patience);
        self.others[rank - 1] = Some(registration);
        Ok(())
    }

    /// The rank and contact of each that came, and their start, whose places begin with rank 0's.
    pub fn into_present(self, host: &impl Host) -> (Vec<(usize, Contact)>, Result<Start, Failure>) {
        let present = || self.others.iter().flatten();
        let nodes = present().map(|other| other.node);
        let (layout, places) = Layout::of([node_digest(host)].into_iter().chain(nodes));
        let start = Start { secret: random_secret(host), layout, places };
        let contacts = present().map(|other| (other.rank, other.contact.clone()));
        (contacts.collect(), self.conflict.map_or(Ok(start), Err))
    }

    /// The call that starts the job, or that names those who are absent.
    pub fn into_call(self, host: &impl Host) -> Call {
        let absent = (1..).zip(&self.others).filter(|(_, it)| it.is_none());
        let absent = (self.missing > 0).then(|| Failure::Absent {
            ranks: absent.map(|it| it.0).take(MAX_ABSENT_NAMED).collect(),
            count: self.missing,
        });
        let (present, start) = self.into_present(host);
        Call {
            below: present.into_iter().map(|(_, contact)| contact).collect(),
            start: start.and_then(|start| absent.map_or(Ok(start), Err)),
        }
    }
}
